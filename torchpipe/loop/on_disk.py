"""A Loop's dealings with the disk: what it carries on from, its folder, and its uploads."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from torchpipe.distributed import ranks
from torchpipe.loop.runner import Runner
from torchpipe.ops.save import SaveNode, saves_among
from torchpipe.state.snapshot import Snapshot
from torchpipe.storage import frozen, manifest, reading
from torchpipe.storage.checkpoint_files import Found
from torchpipe.storage.frozen_files import FrozenFiles
from torchpipe.storage.run_folder import RunDir, RunFolder, State
from torchpipe.storage.uploads import Refused
from torchpipe.storage.weight_files import tie
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import overlap, plain_weights


class _Loaded(NamedTuple):
    """What ``load`` left for the next run: the checkpoint's name, the edits that it let in, and the generators."""

    name: str
    changes: list[str]
    generators: dict[str, Any]


class OnDisk:
    """All ranks call each method."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._shared = runner.run.files
        self._folder: RunFolder | None = None
        self._loaded: _Loaded | None = None

    @contextlib.contextmanager
    def opened(self, run_dir: RunDir | None, pipeline: str, hparams: Mapping[str, Any]) -> Iterator[RunFolder | None]:
        """Hold the run folder for the block, and wait for the uploads at its end. The first time, resume."""
        folder = self._use(run_dir)
        with contextlib.ExitStack() as stack:
            if folder is not None:
                stack.enter_context(folder.locked())
            stack.enter_context(self._shared.uploads.in_background())
            if folder is not None:
                self._open(folder, stack, pipeline, hparams)
            if any(node.url for node in self._saves()):
                ranks.on_main(self._open_saves)
            try:
                yield folder
            except Exception as error:
                # The other ranks may be gone, and the run's own error is the one to raise.
                try:
                    self._finish_uploads(folder)
                except Refused:
                    pass  # the run has failed for that very reason, or will when it carries on
                except CheckpointError as failure:
                    error.add_note(f"torchpipe: {failure}")
                raise
            if (folder is not None and folder.mirror is not None) or any(node.url for node in self._saves()):
                ranks.on_main(lambda: self._finish_uploads(folder))

    def load(self, run_dir: RunDir, epochs: int | None, updates: int | None) -> None:
        """Load the newest checkpoint. The folder is only read, so another process may be training in it."""
        runner = self._runner
        runner.set_limits(epochs, updates)
        runner.ready()
        folder = self._use(run_dir)
        assert folder is not None
        try:
            found = reading.read_on_all_ranks(run_dir, runner.snapshot.objects.tensors())
        except FileNotFoundError as error:
            raise CheckpointError(f"{run_dir} holds no checkpoint: there is no such folder. Run first.") from error
        state = self._whole(found, run_dir)
        runner.start_over()
        runner.prepare(epochs, updates)
        changes = runner.resume(state, run_dir.allow_changes)
        self._loaded = _Loaded(found.path.name, changes, rng_state.get_state())
        folder.claimed = False
        folder.may_resume = True

    def _use(self, run_dir: RunDir | None) -> RunFolder | None:
        runner, shared = self._runner, self._shared
        if run_dir is None:
            shared.folder = None
            runner.checkpointer.use(None)
            return None
        if self._folder is None or self._folder.settings is not run_dir:
            runner.snapshot.check_storable()  # now, and not an epoch later
            # Not a method, or the Runner would refer to itself, and hold the models until the collector came.
            self._folder = RunFolder(run_dir, shared, functools.partial(_to_disk, runner.snapshot))
            self._loaded = None
            runner.checkpointer.forget_saved()
            if not run_dir.save_frozen and ranks.rank() == 0:
                shared.frozen.note(runner.snapshot.objects.modules().values())
        shared.folder = self._folder.path
        shared.is_mirrored = self._folder.mirror is not None
        shared.saves_frozen = run_dir.save_frozen
        runner.checkpointer.use(self._folder, run_dir.every)
        return self._folder

    def _open(self, folder: RunFolder, stack: contextlib.ExitStack, pipeline: str, hparams: Mapping[str, Any]) -> None:
        settings = folder.settings
        line = "running"
        changes: list[str] = []
        is_first = not folder.claimed
        found = folder.newest(self._runner.snapshot.objects.tensors()) if is_first else None
        is_fresh = is_first and found is None
        if found is not None:
            self._note_frozen(folder)  # the script's values: a checkpoint's may be those of a moving target network
            changes = self._resume(found, settings)
            line = f"resumed from {found.path.name}"
        elif is_fresh and settings.start_from is not None:
            name, changes = self._branch(settings)
            line = f"started from {name} of {settings.start_from}"
        if is_fresh:
            self._note_frozen(folder)
        if is_first:
            folder.claim(found)

        def describe() -> None:
            stack.enter_context(folder.logs.text_open())
            for text in (line, *(f"changed: {change}" for change in changes)):
                folder.logs.note(text)
            modules = self._runner.snapshot.objects.modules()
            description = manifest.Description(pipeline, modules, hparams, settings.source, settings.start_from)
            if is_fresh:
                manifest.describe(folder.path, description, self._left_out_at_start(folder, modules))
            else:
                manifest.mend(folder.path, description)
            if changes:
                manifest.add_changes(folder.path, self._runner.run.step, changes, hparams)
            if is_first and not is_fresh:
                for node in self._saves():
                    node.warn_if_missing()

        ranks.on_main(describe)

    def _note_frozen(self, folder: RunFolder) -> None:
        if folder.settings.save_frozen and ranks.rank() == 0:
            folder.frozen.note(self._runner.snapshot.objects.modules().values())

    def _left_out_at_start(self, folder: RunFolder, modules: Mapping[str, nn.Module]) -> dict[str, dict[str, str]]:
        """The frozen weights that ``initial_weights.pt`` goes without, by module."""
        weights = {name: plain_weights(module) for name, module in modules.items()}
        if folder.settings.save_frozen:
            return folder.frozen.store(weights, modules)
        return {name: self._shared.frozen.unchanged(module, weights[name]) for name, module in modules.items()}

    def _whole(self, found: Found, settings: RunDir) -> State:
        """A checkpoint's state with all weights. After ``save_frozen=False`` the script supplies the frozen ones."""
        if found.unfilled and settings.save_frozen:
            raise CheckpointError(found.unfilled)
        return frozen.put_back(found.state, self._runner.snapshot.objects.modules())

    def _resume(self, found: Found, settings: RunDir) -> list[str]:
        loaded = self._loaded
        self._loaded = None
        if loaded is not None and loaded.name == found.path.name:
            rng_state.set_state(loaded.generators)
            return loaded.changes
        state = self._whole(found, settings)
        return self._runner.resume(state, settings.allow_changes)

    def _branch(self, settings: RunDir) -> tuple[str, list[str]]:
        """Take another run's state, but not its reason to stop, nor its files. Returns its name and the edits."""
        assert settings.start_from is not None
        runner = self._runner
        try:
            found = reading.read_on_all_ranks(settings.start_from, runner.snapshot.objects.tensors())
        except FileNotFoundError as error:
            raise CheckpointError(
                f"start_from={str(settings.start_from)!r} does not exist. Name a checkpoint or a run folder."
            ) from error
        state = self._whole(found, settings)
        if "script" in state and not settings.allow_changes:
            # A branch may train on other data. Other validation data may hold rows that its source was trained on.
            evaluated = {epoch.plan.scope.name for epoch in runner.epochs.values() if not epoch.op.train}
            digests = {name: each for name, each in state["script"].get("data", {}).items() if name in evaluated}
            state = {**state, "script": {**state["script"], "data": digests}}
        position = {**state["position"], "stop_reason": None}
        changes = runner.resume({**state, "position": position}, settings.allow_changes)
        for node in self._saves():
            node.forget()
        runner.checkpointer.forget_saved()
        return found.path.name, changes

    def _saves(self) -> list[SaveNode]:
        return saves_among(node for plan in self._runner.plans for node in plan.nodes)

    def _open_saves(self) -> None:
        for node in self._saves():
            node.open()

    def _finish_uploads(self, folder: RunFolder | None) -> None:
        if ranks.rank() != 0:
            return
        mirror = None if folder is None else folder.mirror
        if mirror is not None:
            mirror.send()
        self._shared.uploads.finish()
        if mirror is not None:
            mirror.close()


def _to_disk(snapshot: Snapshot, state: State, stored: FrozenFiles) -> State:
    """``state`` with tied weights once, and without frozen ones that are stored apart or not at all."""
    modules = snapshot.objects.modules()
    objects = dict(state["objects"])
    for name, module in modules.items():
        objects[name] = {**objects[name], "weights": tie(objects[name]["weights"], module)}
    # Two models of one shape have optimizers of one shape, which load_checkpoint has to tell apart.
    trains = {
        name: [other for other, module in modules.items() if overlap(tracked.value, module)]
        for name, tracked in snapshot.objects.named.items()
        if "shapes" in objects[name]
    }
    state = {**state, "objects": objects, "trains": trains}
    shared = snapshot.run.files
    return stored.leave_out(state, modules) if shared.saves_frozen else frozen.leave_out(state, modules, shared.frozen)
