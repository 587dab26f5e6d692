"""Loading a checkpoint's operators and objects: first all that can be refused and undone, and then the rest."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torchpipe.core.node import Node
from torchpipe.core.update import Update
from torchpipe.distributed import ranks
from torchpipe.optim.schedule import schedules_among
from torchpipe.state.edits import OPTION, Edits
from torchpipe.state.entries import Entry, match
from torchpipe.state.epochs import PassNode, is_pass
from torchpipe.state.learning_rates import Rates, rates_of, replan
from torchpipe.state.objects import Objects
from torchpipe.state.storing import Reader
from torchpipe.state.tracked import Saved, Tracked
from torchpipe.state.tracked_modules import TrackedModule
from torchpipe.state.tracked_optimizers import TrackedOptimizer
from torchpipe.utils.codec import decode, encode
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.nested import snapshot


class Loading:
    """One checkpoint on its way into a run. Making it refuses what cannot fit, and changes nothing.

    Attributes:
        has_same_modules: No module has come or gone.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        objects: Objects,
        nodes: Sequence[Node[Any]],
        entries: Sequence[Entry],
        edits: Edits,
        copy: bool,
    ) -> None:
        self._state = state
        self._script = state.get("script", {})
        self._objects = objects
        self._nodes = nodes
        self._entries = entries
        self._edits = edits
        self.reader = Reader(state.get("shards", {}), [], copy)
        self._chain = [(name, report) for name, report in state["chain"]]
        blank = {index for index, saved in enumerate(state["ranks"][0]["operators"]) if saved is None}
        self._continues = match(self._chain, [(entry.name, entry.report) for entry in entries], blank, edits)
        self._sources = objects.match(self._saved_objects(), edits, knows_found="script" in state)
        modules = objects.of_kind(TrackedModule)
        saved_modules = sum("weights" in saved for saved in state["objects"].values())
        self.has_same_modules = "script" not in state or (
            len(modules) == saved_modules and all(module in self._sources for module in modules)
        )
        self._to_advance: set[Node[Any]] = set()
        self._rates: list[Rates] = []

    def _saved_objects(self) -> dict[str, Saved]:
        shares = self._state["ranks"]
        saved = {**self._state["objects"], **shares[ranks.rank() % len(shares)].get("objects", {})}
        return {name: self.reader.read(each, self._objects.device) for name, each in saved.items()}

    def begin(self, undo: contextlib.ExitStack) -> None:
        """Give the modules and optimizers the structure that they had, and load the operators."""
        for optimizer in self._objects.of_kind(TrackedOptimizer):
            optimizer.keep_groups(undo)  # undone last, since loading a Schedule may change them
        self._keep_entries(undo)
        for tracked, saved in self._sources.items():
            tracked.reshape(saved, undo)
        self._objects.name_parameters()
        names = self._script.get("parameters")
        parameters = self._objects.parameters() if names is None else list(map(self._objects.called, names))
        self.reader = self.reader._replace(parameters=parameters)
        self._load_entries()
        for tracked in [each for each in self._sources if type(each) is Tracked and each.is_found]:
            self._load_found(tracked, undo)

    def _keep_entries(self, undo: contextlib.ExitStack) -> None:
        parameters = self._objects.parameters()
        numbered = {parameter: number for number, parameter in enumerate(parameters)}
        for entry in reversed(self._entries):
            earlier = snapshot(encode(entry.holder.state_dict(), entry.name, numbered=numbered))
            if earlier is not None:
                undo.callback(entry.holder.load_state_dict, decode(earlier, numbered=parameters))

    def _load_entries(self) -> None:
        starting_over: list[PassNode[Any]] = []
        for index, entry in enumerate(self._entries):
            if (source := self._continues.get(index)) is None:
                continue
            shares = [saved["operators"][source] for saved in self._state["ranks"]]
            if not isinstance(entry.holder, Update) and is_pass(entry.holder):
                starting_over += [] if self._load_epoch(entry, entry.holder, shares) else [entry.holder]
            elif isinstance(entry.holder, Update):
                self._load_update(entry, entry.holder, shares, is_resized=self._chain[source][0] != entry.name)
            else:
                self._load(entry, shares)
        for epoch in starting_over:
            epoch.drop_pass()
            for update in epoch.plan.updates:
                update.drop_gradients()
        for index, entry in enumerate(self._entries):
            for node in [] if isinstance(entry.holder, Update) else schedules_among([entry.holder]):
                if replan(node, index not in self._continues, self._state["position"], self._edits):
                    self._to_advance.add(node)

    def _load(self, entry: Entry, shares: list[Any]) -> None:
        """Load an entry from what each rank saved of it. A rank that saved nothing had rank 0's state."""
        if shares[0] is None:
            return
        shares = [shares[0] if share is None else share for share in shares]
        read = functools.partial(self.reader.read, device=entry.scope.device)
        if not entry.per_rank:
            entry.holder.load_state_dict(read(shares[0]))
        elif len(shares) == ranks.world_size():
            entry.holder.load_state_dict(read(shares[ranks.rank()]))
        else:
            of_all_ranks = list(map(read, shares))
            entry.holder.load_state_dict(of_all_ranks[ranks.rank() % len(shares)], of_all_ranks)

    def _load_epoch(self, entry: Entry, epoch: PassNode[Any], shares: list[Any]) -> bool:
        """False if the data is another, so that a pass in progress has to start over."""
        misfit = ranks.share(self._other_data(epoch))
        try:
            self._load(entry, shares)
        except CheckpointError as error:
            if not self._edits.are_allowed:
                repair = f"{error.repair} Or resume with {OPTION}, which starts the pass over."
                raise CheckpointError(error.problem, repair) from error
            misfit = error.problem
        if self._edits.are_allowed:
            misfit = next(filter(None, ranks.gather(misfit)), None)  # one rank's part of the data may be the same
        if misfit is None:
            return True
        if not self._edits.are_allowed:
            self._edits.conflict(f"{epoch.plan.scope.name} has other data ({misfit})")
            return True
        own = shares[ranks.rank() % len(shares)]
        epoch.start_over_from(self.reader.read(shares[0] if own is None else own, entry.scope.device))
        scope = epoch.plan.scope
        detail = misfit.removesuffix(".").replace("The saved position is from different data: its", "the saved", 1)
        self._edits.conflict(
            f"{scope.name} has other data{', and starts its pass over' * bool(scope.batch)} ({detail})"
        )
        return not scope.batch

    def _other_data(self, epoch: PassNode[Any]) -> str | None:
        saved, own = self._script.get("data", {}).get(epoch.plan.scope.name, {}), epoch.cursor.describe()
        differing = [path for path, digest in own.items() if saved.get(path, digest) != digest]
        return f"it differs in {', '.join(differing[:3])}" if differing else None

    def _load_update(self, entry: Entry, update: Update, shares: list[Any], is_resized: bool) -> None:
        optimizers = [self._objects.tracked(optimizer) for optimizer in update.optimizers()]
        known = [each for each in optimizers if isinstance(each, TrackedOptimizer)]
        if any(each not in self._sources or each.is_regrouped for each in known):
            update.drop_gradients()  # its gradients are those of other parameters
            return
        self._load(entry, shares)
        if is_resized:
            if update.accumulation.is_open:
                self._edits.conflict(f"the open window of {entry.scope.name} is dropped")
            update.drop_gradients()

    def _load_found(self, tracked: Tracked, undo: contextlib.ExitStack) -> None:
        """Nobody has promised that an object which was only found is the same in each launch."""
        earlier = decode(snapshot(encode(tracked.state(), tracked.name)))
        undo.callback(tracked.load, earlier)
        try:
            tracked.load(self._sources.pop(tracked))
        except (MemoryError, OSError):
            raise
        except Exception as error:
            tracked.load(earlier)
            self._edits.conflict(f"{tracked.name} refuses its saved state, and starts afresh ({error})")

    def plan_rates(self) -> None:
        """All Schedules have their schedulers."""
        schedules = self._script.get("schedules", {})
        for rates in rates_of(self._objects, self._nodes):
            name, recorded = rates.optimizer.name, schedules.get(rates.optimizer.name)
            if self._edits.are_allowed:
                rates.plan(self._sources, recorded, self._to_advance)
                self._rates.append(rates)
            elif recorded not in (None, rates.record()):
                self._edits.conflict(f"{name} has the schedules {rates.record()} (was {recorded})")

    def finish(self) -> None:
        """Load the objects. That comes last, since making a scheduler, as loading its operator may, changes them."""
        optimizers = [each for each in self._objects.of_kind(TrackedOptimizer) if each in self._sources]
        states = [getattr(optimizer.value, "state", None) for optimizer in optimizers]
        modules = [each for each in self._objects.of_kind(TrackedModule) if each in self._sources]
        recast = set().union(*(module.recast(self._sources[module]) for module in modules))
        with self._objects.groups_kept():
            for optimizer, state in zip(optimizers, states):
                # Loading replaces `state`. A wrapper that has done so for its inner optimizer knows best how.
                if getattr(optimizer.value, "state", None) is state:
                    optimizer.recast = recast
                    optimizer.load(self._sources[optimizer])
        for tracked, saved in self._sources.items():
            if not isinstance(tracked, TrackedOptimizer):
                tracked.load(saved)
        for optimizer in optimizers:
            if self._edits.are_allowed:
                optimizer.take_edits()
            else:
                optimizer.keep_saved_settings(self._sources[optimizer])
        for rates in self._rates:
            rates.apply()

    def join_late(self) -> bool:
        """Tell the operators that were added that the weights are loaded. Says whether there are any."""
        added = [entry.holder for index, entry in enumerate(self._entries) if index not in self._continues]
        for node in added:
            if not isinstance(node, Update):
                node.scope.node = node
                with node.scope.entered(), node.scope.process_group.shared_rng():
                    node.start()  # a reset() may copy the weights
        return bool(added)
