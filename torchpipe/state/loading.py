"""Loading a checkpoint into a run, all or nothing: first what may be refused and can be undone, then the rest."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from torchpipe.core.node import Node
from torchpipe.core.update import Update
from torchpipe.distributed import ranks
from torchpipe.state.edits import OPTION, Edits
from torchpipe.state.entries import Entry, PassNode, is_pass
from torchpipe.state.matching import match_entries, match_stage
from torchpipe.state.rollback import Rollback
from torchpipe.state.snapshot import POSITION, Snapshot, check_format, header_of
from torchpipe.state.tracked import Saved, Tracked
from torchpipe.state.tracked_modules import TrackedModule
from torchpipe.state.tracked_optimizers import TrackedOptimizer
from torchpipe.upgrade.checkpoints import upgraded
from torchpipe.utils import nested, rng_state
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.state_dicts import TAG, decode


class Rescheduler(Protocol):
    """Recomputes the learning rates after an edit. ``optim/learning_rates.py`` documents the methods."""

    def replan(self, new: list[Node[Any]], epoch: int, edits: Edits) -> None: ...

    def compare(self, saved: Mapping[str, list[str]], sources: dict[Tracked, Saved], edits: Edits) -> None: ...

    def apply(self) -> None: ...


class CheckpointLoader:
    """Loads one checkpoint. The constructor raises for what cannot fit, and changes nothing.

    Args:
        snapshot: The run.
        state: The checkpoint.
        allow_changes: The script wins where it differs from the checkpoint's.
        copy: The run gets copies of the checkpoint's tensors.
    """

    def __init__(self, snapshot: Snapshot, state: Mapping[str, Any], allow_changes: bool, copy: bool = False) -> None:
        check_format(state)
        if state.get("leaves out frozen"):
            raise CheckpointError(
                "This checkpoint does not hold its frozen weights.", "Give its path to tp.RunDir(..., start_from=path)."
            )
        self._snapshot = snapshot
        self._objects = objects = snapshot.objects
        self._state = state = upgraded(state, _facts_for_upgrade(snapshot))
        self._script = state["script"]
        self._rank = snapshot.process_group.data_rank % len(state["ranks"])
        self._of_this_rank = state["ranks"][self._rank]
        self._edits = edits = Edits(allow_changes)
        self._copy = copy
        self._parameters: list[Any] = []  # those that an operator's state refers to by number

        labels = [(name, log) for name, log in state["chain"]]
        stateless = {index for index, saved in enumerate(state["ranks"][0]["operators"]) if saved is None}
        self._saved_index = match_entries(labels, [entry[:2] for entry in snapshot.entries], stateless, edits)
        added = [entry.holder for index, entry in enumerate(snapshot.entries) if index not in self._saved_index]
        self._new_nodes = [holder for holder in added if not isinstance(holder, Update)]

        saved = {
            name: self._decode(each, objects.device) | {"built": self._script["settings"].get(name)}
            for name, each in (state["objects"] | self._of_this_rank["objects"]).items()
        }
        self._sources = objects.match(saved, edits)
        modules = [each for each in objects.of_kind(TrackedModule) if "left out" not in saved.get(each.name, ())]
        saved_modules = sum("weights" in each for each in saved.values())
        self._has_same_modules = len(modules) == saved_modules and all(each in self._sources for each in modules)

    def load(self, rates: Rescheduler, verify: Callable[[], Any]) -> list[str]:
        """Load everything, or raise and change nothing. Returns the script's edits.

        ``verify`` is called when the operators are loaded and the modules are not, and may still raise.
        """
        snapshot, edits, settings = self._snapshot, self._edits, self._script["settings"]
        with Rollback(self._objects.parameters()) as rollback:
            self._reshape_objects(rollback)
            self._load_entries()
            rates.replan(self._new_nodes, self._state["position"]["epoch"], edits)
            for tracked in [each for each in self._sources if type(each) is Tracked and each.is_found]:
                self._load_found(tracked, rollback)
            verify()
            rates.compare(self._script["schedules"], self._sources, edits)
            edited = snapshot.script.compare_operators(settings, edits)
            restorers = snapshot.script.compare_modules(settings, edits)
            snapshot.script.compare_hparams(settings, edits)
            position = self._position(edited)
            edits.check()
            rollback.pop_all()
        self._load_objects()  # only now, since loading a Schedule may make a scheduler, which changes its optimizer
        rates.apply()
        for restore_setting in restorers:
            restore_setting()
        self._load_run(position)
        for node in self._new_nodes:
            node.scope.node = node
            with node.scope.entered(), node.scope.process_group.shared_rng():
                node.start()  # again, since a reset() may copy the weights
        if self._new_nodes:
            self._objects.find(snapshot.nodes)
        rng_state.set_state(self._of_this_rank["generators"])
        return ranks.share(edits.found)

    def _decode(self, value: Any, device: torch.device | str = "cpu") -> Any:
        def tensor(tagged: dict[str, Any]) -> Tensor:
            if tagged[TAG] != "shard":
                on_device: Tensor = tagged["value"].to(device)
                return on_device
            shard: Tensor = self._state["shards"][tagged["key"]]
            return shard.clone() if self._copy else shard

        return decode(nested.snapshot(value) if self._copy else value, tensor, self._parameters)

    def _reshape_objects(self, rollback: Rollback) -> None:
        """Take the snapshots, and give the modules and optimizers the structure that they had in the saved run."""
        for optimizer in self._objects.of_kind(TrackedOptimizer):
            optimizer.snapshot_groups(rollback)  # restored last, since restoring a Schedule may change the groups
        for entry in reversed(self._snapshot.entries):
            rollback.snapshot_state(entry.holder, entry.name)
        for tracked, saved in self._sources.items():
            tracked.reshape(saved, rollback)
        self._parameters = list(map(self._objects.parameter_names().parameter, self._script["parameters"]))

    def _load_entries(self) -> None:
        starting_over: list[PassNode[Any]] = []
        # Evaluations load first. If their data shares a generator with training's, training's position has to win.
        first = {id(node) for node in self._snapshot.nodes if is_pass(node) and not node.plan.scope.training}
        entries = [(self._snapshot.entries[index], source) for index, source in sorted(self._saved_index.items())]
        for entry, source in sorted(entries, key=lambda pair: id(pair[0].holder) not in first):
            states = [rank["operators"][source] for rank in self._state["ranks"]]
            states = [states[0] if state is None else state for state in states]  # None stands for rank 0's state
            if isinstance(entry.holder, Update):
                self._load_update(entry, entry.holder, states, self._state["chain"][source][0] != entry.name)
            elif not is_pass(entry.holder):
                self._load_entry(entry, states)
            elif not self._load_epoch(entry, entry.holder, states):
                starting_over.append(entry.holder)
        for epoch in starting_over:
            epoch.drop_pass()
            for update in epoch.plan.updates:
                update.drop_gradients()

    def _load_entry(self, entry: Entry, states: list[Any]) -> None:
        """``states`` has what each rank saved for the entry."""
        if states[0] is None:
            return
        if not entry.per_rank or len(states) == self._snapshot.process_group.data_size:
            own = states[self._rank if entry.per_rank else 0]
            entry.holder.load_state_dict(self._decode(own, entry.scope.device))
        else:
            of_all_ranks = [self._decode(state, entry.scope.device) for state in states]
            entry.holder.load_state_dict(of_all_ranks[self._rank], of_all_ranks)

    def _load_epoch(self, entry: Entry, epoch: PassNode[Any], states: list[Any]) -> bool:
        """Returns False if the data has changed, so that the pass in progress has to start over."""
        scope, edits = epoch.plan.scope, self._edits
        saved = self._script["data"].get(scope.name, {})
        own = epoch.cursor.describe().checksums
        paths = [path for path, checksum in own.items() if saved.get(path, checksum) != checksum]
        if not scope.training and not states[0]["batch"]:  # an evaluation that has not begun may be batched anew
            paths = [path for path in paths if not re.search(r"batch_sampler(?!\.sampler)|batch_size", path)]
        difference = ranks.share(f"it differs in {', '.join(paths[:3])}" if paths else None)
        try:
            self._load_entry(entry, states)
        except CheckpointError as error:
            if not edits.are_allowed:
                repair = f"{error.repair} Or resume with {OPTION}, which starts the pass over."
                raise CheckpointError(error.problem, repair) from error
            difference = error.problem
        if edits.are_allowed:
            difference = next(filter(None, ranks.gather(difference)), None)  # one rank's shard may be unchanged
        if difference is None:
            return True
        starts_over = False
        if edits.are_allowed:
            epoch.start_over_from(self._decode(states[self._rank], entry.scope.device))
            starts_over = scope.batch > 0
        detail = difference.removesuffix(".").replace("The saved position is from different data: its", "the saved", 1)
        edits.conflict(f"{scope.name} has other data{', and starts its pass over' * starts_over} ({detail})")
        return not starts_over

    def _load_update(self, entry: Entry, update: Update, states: list[Any], has_new_length: bool) -> None:
        for tracked in (self._objects.by_id.get(id(optimizer)) for optimizer in update.optimizers()):
            if isinstance(tracked, TrackedOptimizer) and (tracked not in self._sources or tracked.groups.is_regrouped):
                update.drop_gradients()  # the saved gradients belong to other parameters
                return
        self._load_entry(entry, states)
        if has_new_length:
            if update.accumulation.is_open:
                self._edits.conflict(f"the accumulated gradients of {entry.scope.name} are dropped")
            update.drop_gradients()

    def _load_found(self, tracked: Tracked, rollback: Rollback) -> None:
        """An object from a closure or a container may differ between processes, so loading its state may fail."""
        earlier = rollback.enter_context(Rollback())
        earlier.snapshot_state(tracked.value, tracked.name)
        try:
            tracked.load(self._sources.pop(tracked))
        except (MemoryError, OSError):
            raise
        except Exception as error:
            earlier.restore()
            self._edits.conflict(f"{tracked.name} refuses its saved state, and starts afresh ({error})")

    def _position(self, edited: set[str]) -> dict[str, Any]:
        """The saved position in the script's stages. ``edited`` names the operators that are edited or gone."""
        position, stages = dict(self._state["position"]), (self._script["stages"], self._snapshot.stage_names)
        if position["cut_stage"] is not None:
            position["cut_stage"] = min(match_stage(position["cut_stage"], *stages), len(stages[1]) - 1)
        if position["stage"]:
            position["stage"] = match_stage(position["stage"], *stages)
        stopped_by: list[str] = next(filter(None, (rank["stopped by"] for rank in self._state["ranks"])), [])
        if position["stop_reason"] is not None and not edited.isdisjoint(stopped_by):
            self._edits.note(f"the run continues past its stop ({position['stop_reason']})")
            position["stop_reason"] = None
        return position | {"stopped by": [] if position["stop_reason"] is None else stopped_by}

    def _load_objects(self) -> None:
        sources = self._sources
        optimizers = [each for each in sources if isinstance(each, TrackedOptimizer)]
        states = [getattr(optimizer.value, "state", None) for optimizer in optimizers]
        modules = [each for each in sources if isinstance(each, TrackedModule)]
        with_new_dtype = set().union(*(module.with_new_dtype(sources[module]) for module in modules))
        with contextlib.ExitStack() as stack:
            for optimizer in self._objects.of_kind(TrackedOptimizer):
                stack.enter_context(optimizer.same_group_objects())
            for optimizer, state in zip(optimizers, states):
                # Loading replaces `state`. An inner optimizer that its wrapper has loaded is not loaded again.
                if getattr(optimizer.value, "state", None) is state:
                    optimizer.with_new_dtype = with_new_dtype
                    optimizer.load(sources[optimizer])
        for tracked, saved in sources.items():
            if not isinstance(tracked, TrackedOptimizer):
                tracked.load(saved)
        for optimizer in optimizers:
            if self._edits.are_allowed:
                optimizer.apply_edits()
            else:
                optimizer.keep_saved_settings(sources[optimizer])

    def _load_run(self, position: Mapping[str, Any]) -> None:
        snapshot, state, run, device = self._snapshot, self._state, self._snapshot.run, self._objects.device
        for name in POSITION:
            setattr(run, name, position[name])
        run.earlier_seconds = position["seconds"]
        run.first_dropped = position.get("first_dropped")
        run.evaluations = self._of_this_rank["evaluations"]
        run.stopping = run.stop_reason is not None
        run.stopped_by = [node for name, node in snapshot.script.nodes.items() if name in position["stopped by"]]
        run.metrics_buffer.epoch_values = self._decode(state["round"])
        if run.stage and run.stage >= len(snapshot.stage_names):  # the script no longer has the rest of this epoch
            run.stage = 0
            run.epoch += 1
            run.metrics_buffer.epoch_values = {}
        for key, extra in snapshot.extras.items():
            extra.load_state_dict(self._decode(state[key], device))
        snapshot.recorder.load_directions(state["directions"])
        snapshot.recorder.history.stop_reason = run.stop_reason
        if "ending" in state:
            # Its weights are listed by the positions of the modules.
            ending = self._decode(state["ending"]) | ({} if self._has_same_modules else {"weights": None})
            snapshot.ending.load_state_dict(ending)
        snapshot.variables.load_state_dict(self._decode(self._of_this_rank["variables"], device))


def _facts_for_upgrade(snapshot: Snapshot) -> dict[str, Any]:
    """Plain facts about the script, which stand in for what an earlier format did not record."""
    objects = {name: header_of(each) for name, each in snapshot.objects.named.items()}
    parameters = list(map(snapshot.objects.parameter_names().of.get, snapshot.objects.parameters()))
    for each in snapshot.objects.of_kind(TrackedOptimizer):
        defaults = getattr(each.value, "defaults", {})
        objects[each.name] |= {"defaults": defaults, "settings": each.built_settings, "loose at": list(each.loose())}
    plans_updates = snapshot.run.update_limit is not None
    return {
        "stages": snapshot.stage_names,
        "parameters": parameters,
        "objects": objects,
        "plans updates": plans_updates,
    }
