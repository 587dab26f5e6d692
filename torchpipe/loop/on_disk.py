"""Connecting a Loop to its run folder: resuming or branching, describing the run, and waiting for uploads."""

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchpipe.distributed import ranks
from torchpipe.loop.checkpointer import prepare_for_disk
from torchpipe.loop.runner import Runner
from torchpipe.ops.save import SaveNode, saves_among
from torchpipe.optim.schedule import schedules_among
from torchpipe.state.entries import full_name, numbered
from torchpipe.storage import frozen, manifest, reading
from torchpipe.storage.checkpoint_files import LoadedCheckpoint, State, list_checkpoints
from torchpipe.storage.layout import CHECKPOINTS
from torchpipe.storage.remote import url_of
from torchpipe.storage.run_folder import RunDir, RunFolder
from torchpipe.storage.uploads import UploadRefused
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import plain_weights


class _Preloaded(NamedTuple):
    """What ``load`` leaves for the next run: the checkpoint's file name, the script's changes, and the RNG state."""

    name: str
    changes: list[str]
    rng_state: dict[str, Any]


class OnDisk:
    """Opens the run folder of one Loop, and resumes from it. All ranks call each method that touches the folder.

    Make it when the Loop is built: the seed at that time is the one that made the model.

    Attributes:
        sweep: The run's place in a sweep, or None.
    """

    def __init__(self, runner: Runner) -> None:
        self.sweep: dict[str, Any] | None = None
        self._runner = runner
        self._run_files = runner.run.files
        self._folder: RunFolder | None = None
        self._preloaded: _Preloaded | None = None
        self._seed = torch.initial_seed()
        self.note_start()

    def note_start(self) -> None:
        """Record the state of torch's generator. It also tells of numbers that were drawn after the seed was set."""
        self._random_state = f"{zlib.crc32(torch.get_rng_state().numpy().data):08x}"

    def entries(self, runner: Runner, run_dir: RunDir | None) -> dict[str, Any]:
        """What ``run.json`` and ``tp.diff`` know of the script. ``runner`` is prepared, and may be a dry run's."""
        snapshot = runner.snapshot
        settings = {name: part for name, part in snapshot.describe().items() if name != "hparams"}
        counts: collections.Counter[str] = collections.Counter()
        for node in schedules_among(snapshot.nodes):
            if node.settings is not None:  # those of a `rate` function, or of the scheduler that a factory has made
                counts[name := full_name(node, "schedule")] += 1
                settings[numbered(name, counts[name])] = node.settings.describe()
        return {
            "hparams": dict(self._runner.snapshot.hparams),
            "start_from": None if run_dir is None or run_dir.start_from is None else str(run_dir.start_from),
            "seed": self._seed,
            "random_state": self._random_state,
            "limits": {"epochs": runner.run.epoch_limit, "updates": runner.run.update_limit},
            **({} if self.sweep is None else {"sweep": self.sweep}),
            "data": {name: dict(description.checksums) for name, description in snapshot.data.items()},
            "settings": settings,
        }

    @contextlib.contextmanager
    def opened(self, run_dir: RunDir | None, pipeline: Callable[[], str]) -> Iterator[RunFolder | None]:
        """Lock the run folder during the block, and wait for the uploads at its end. The first call also resumes."""
        folder = self._use(run_dir)
        with contextlib.ExitStack() as stack:
            if folder is not None:
                stack.enter_context(folder.locked())
            stack.enter_context(self._run_files.uploads.in_background())
            if folder is not None:
                self._open(folder, stack, pipeline)
            if any(node.url for node in self._saves()):
                ranks.on_main(self._open_saves)
            try:
                yield folder
            except Exception as error:
                # The other ranks may be gone, and the run's own error is the one to raise.
                try:
                    self._finish_uploads(folder)
                except UploadRefused:
                    pass  # the run has failed for that very reason, or will fail when it continues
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
            checkpoint = reading.read_on_all_ranks(run_dir, runner.snapshot.objects.tensors())
        except FileNotFoundError as error:
            raise CheckpointError(f"{run_dir} holds no checkpoint: there is no such folder. Run first.") from error
        state = self._with_frozen_weights(checkpoint, run_dir)
        runner.start_over()
        runner.prepare(epochs, updates)
        changes = runner.resume(state, run_dir.allow_changes)
        self._preloaded = _Preloaded(checkpoint.path.name, changes, rng_state.get_state())
        folder.claimed = False
        folder.may_resume = True

    def stored_states(self, run_dir: RunDir, runner: Runner) -> Iterator[State]:
        """The intact checkpoints for another Runner of the same stages, the newest first. At a URL, only the newest."""
        sources: list[Any] = [run_dir]
        if url_of(run_dir) is None:
            sources = ranks.on_main(lambda: list_checkpoints(Path(run_dir).expanduser() / CHECKPOINTS))
        for source in reversed(sources):
            try:
                checkpoint = reading.read_on_all_ranks(source, runner.snapshot.objects.tensors())
            except (CheckpointError, FileNotFoundError):
                continue
            yield frozen.restore_from_modules(checkpoint.state, runner.snapshot.objects.modules())

    def _use(self, run_dir: RunDir | None) -> RunFolder | None:
        """Point the checkpointer and the Saves at ``run_dir``."""
        runner, run_files = self._runner, self._run_files
        if run_dir is None:
            run_files.folder = None
            runner.checkpointer.use(None)
            return None
        if self._folder is None or self._folder.settings is not run_dir:
            runner.snapshot.check_storable()  # now, and not an epoch later
            # Not a bound method: a reference cycle would keep the models in memory until the next garbage collection.
            self._folder = RunFolder(run_dir, run_files, functools.partial(prepare_for_disk, runner.snapshot))
            self._preloaded = None
            runner.checkpointer.forget_saved()
            if not run_dir.save_frozen and ranks.rank() == 0:
                run_files.frozen.note(runner.snapshot.objects.modules().values())
        run_files.folder = self._folder.path
        run_files.is_mirrored = self._folder.mirror is not None
        run_files.saves_frozen = run_dir.save_frozen
        runner.checkpointer.use(self._folder.checkpoints, run_dir.every)
        return self._folder

    def _open(self, folder: RunFolder, stack: contextlib.ExitStack, pipeline: Callable[[], str]) -> None:
        """Resume, branch or start from scratch, and write the files that describe the run."""
        settings = folder.settings
        line = "running"
        changes: list[str] = []
        is_first = not folder.claimed
        checkpoint = folder.read_newest(self._runner.snapshot.objects.tensors()) if is_first else None
        is_new = is_first and checkpoint is None
        if checkpoint is not None:
            self._note_frozen(folder)  # before loading: a target network has other values in the checkpoint
            changes = self._resume(checkpoint, settings)
            line = f"resumed from {checkpoint.path.name}"
        elif is_new and settings.start_from is not None:
            name, changes = self._branch(settings)
            line = f"started from {name} of {settings.start_from}"
        if is_new:
            self._note_frozen(folder)
        if is_first:
            folder.claim(checkpoint)

        def describe() -> None:
            stack.enter_context(folder.logs.text_log_open())
            for text in (line, *(f"changed: {change}" for change in changes)):
                folder.logs.note(text)
            modules = self._runner.snapshot.objects.modules()
            entries = self.entries(self._runner, settings)
            description = manifest.RunDescription(pipeline(), modules, settings.source, entries)
            if is_new:
                weights = {name: plain_weights(module) for name, module in modules.items()}
                manifest.describe_new_run(folder.path, description, folder.frozen.select(weights, modules))
            else:
                manifest.repair(folder.path, description)
                manifest.update(folder.path, **{key: entries[key] for key in ("limits", "sweep") if key in entries})
            if changes:
                manifest.add_changes(folder.path, self._runner.run.step, changes, entries)
            if is_first and not is_new:
                for node in self._saves():
                    node.check_files()

        folder.claimed = not is_new  # after a full disk, the next run() has to describe a new run again
        ranks.on_main(describe)
        folder.claimed = True

    def _note_frozen(self, folder: RunFolder) -> None:
        if folder.settings.save_frozen and ranks.rank() == 0:
            folder.frozen.note_initial_values(self._runner.snapshot.objects.modules().values())

    def _with_frozen_weights(self, checkpoint: LoadedCheckpoint, settings: RunDir) -> State:
        """A checkpoint's state with all weights. After ``save_frozen=False`` the script supplies the frozen ones."""
        if checkpoint.frozen_error and settings.save_frozen:
            raise CheckpointError(checkpoint.frozen_error)
        return frozen.restore_from_modules(checkpoint.state, self._runner.snapshot.objects.modules())

    def _resume(self, checkpoint: LoadedCheckpoint, settings: RunDir) -> list[str]:
        loaded = self._preloaded
        self._preloaded = None
        if loaded is not None and loaded.name == checkpoint.path.name:
            rng_state.set_state(loaded.rng_state)
            return loaded.changes
        state = self._with_frozen_weights(checkpoint, settings)
        return self._runner.resume(state, settings.allow_changes)

    def _branch(self, settings: RunDir) -> tuple[str, list[str]]:
        """Load ``start_from``, without its stop reason or best weights. Returns the file's name and the changes."""
        assert settings.start_from is not None
        runner = self._runner
        try:
            checkpoint = reading.read_on_all_ranks(settings.start_from, runner.snapshot.objects.tensors())
        except FileNotFoundError as error:
            raise CheckpointError(
                f"start_from={str(settings.start_from)!r} does not exist. Name a checkpoint or a run folder."
            ) from error
        state = self._with_frozen_weights(checkpoint, settings)
        if "script" in state and not settings.allow_changes:
            # Compare only the validation data: new validation data may contain samples that were trained on.
            evaluated = {epoch.plan.scope.name for epoch in runner.epochs.values() if not epoch.op.train}
            digests = {name: each for name, each in state["script"].get("data", {}).items() if name in evaluated}
            state = {**state, "script": {**state["script"], "data": digests}}
        position = {**state["position"], "stop_reason": None}
        changes = runner.resume({**state, "position": position}, settings.allow_changes)
        for node in self._saves():
            node.forget()
        runner.checkpointer.forget_saved()
        return checkpoint.path.name, changes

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
            mirror.queue_push()
        self._run_files.uploads.finish()
        if mirror is not None:
            mirror.note_complete()
