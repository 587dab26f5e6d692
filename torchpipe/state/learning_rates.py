"""Giving an optimizer the rates that an edited script has for the tick at which its run stands."""

import contextlib
import heapq
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchpipe.core.node import Node
from torchpipe.optim.schedule import ScheduleNode, schedules_among, set_rate, watches_a_value
from torchpipe.state.edits import Edits
from torchpipe.state.entries import prefix_of
from torchpipe.state.objects import Objects
from torchpipe.state.scheduler_states import schedulers_in
from torchpipe.state.settings import TYPE, Edit, Settings
from torchpipe.state.tracked import Saved, Tracked, TrackedScheduler, report_scheduler
from torchpipe.state.tracked_optimizers import Group, TrackedOptimizer, copy_of, reset

# What torch's schedulers set in a group.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")
# The lists in which torch's and timm's schedulers have an item for each group.
_BASES = ("base_lrs", "base_values")
_PER_GROUP = (*_BASES, "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class Rates:
    """One optimizer and all that sets its rates.

    Attributes:
        places: Its Schedules.
        ready: The schedulers that the script has built for it, whether a Schedule or the user's code ticks them.
        is_edited: The script has other rates for it than the checkpoint's had.
    """

    def __init__(self, optimizer: TrackedOptimizer, objects: Objects, nodes: Sequence[Node[Any]]) -> None:
        self.optimizer = optimizer
        self.nodes = [each for each in schedules_among(nodes) if self._is_own(each.optimizer)]
        ready = [each for each in objects.of_kind(TrackedScheduler) if self._is_own(each.value.optimizer)]
        outermost = [*(each.value for each in ready), *(node.scheduler for node in self.nodes if node.scheduler)]
        held = {id(inner) for outer in outermost for inner in schedulers_in(outer)[1:]}
        self.ready = [each for each in ready if id(each.value) not in held]
        self._held = [each for each in ready if id(each.value) in held]
        self.is_edited = False
        self._with_history: list[tuple[Any, Settings, list[Edit]]] = []
        self._by_hand: dict[Any, int] = {}

    def _is_own(self, optimizer: Any) -> bool:
        """A wrapper and its inner optimizer have the same groups."""
        return getattr(optimizer, "param_groups", None) is self.optimizer.value.param_groups

    def record(self) -> list[str]:
        """What sets the rates, so that a later script can see that one of them has gone."""
        settings = [*(each.settings for each in self.ready), *(node.settings for node in self.nodes)]
        return sorted(each.built[TYPE] for each in settings if each is not None)

    def plan(self, sources: dict[Tracked, Saved], recorded: list[str] | None, joining: set[Node[Any]]) -> None:
        """Decide whether the script's rates take over. Those schedulers that are then advanced leave ``sources``.

        Args:
            sources: What each object is to load.
            recorded: What ``record`` gave for the checkpoint.
            joining: The places that were added, or whose total has changed.
        """
        optimizer = self.optimizer
        self.is_edited = (
            optimizer not in sources
            or optimizer.is_regrouped
            or any(edit.key == "lr" for found in optimizer.edits for edit in found)
            or recorded not in (None, self.record())
            or any(each.edits or each not in sources for each in self.ready)
            or any(node.edits or node in joining for node in self.nodes)
        )
        if not self.is_edited:
            return
        for each in self.ready:
            self._plan_ready(each, sources)
        for node in self.nodes:
            is_same_kind = not any(edit.key == TYPE for edit in node.edits)
            if node.settings is not None and node.op.use_data and is_same_kind and node.steps:
                self._with_history.append((node.scheduler, node.settings, node.edits))

    def _plan_ready(self, tracked: TrackedScheduler, sources: dict[Tracked, Saved]) -> None:
        if tracked not in sources:
            return
        scheduler, state = tracked.value, sources[tracked]["state"]
        node = next((node for node in self.nodes if node.scheduler is scheduler), None)
        ticks = state.get("last_epoch") if isinstance(state, dict) else None
        if watches_a_value(scheduler) or (ticks is None if node is None else node.op.use_data):
            self._with_history.append((scheduler, tracked.settings, tracked.edits))
            return
        for each in (tracked, *self._held):
            sources.pop(each, None)
        if node is None:
            self._by_hand[scheduler] = ticks - scheduler.last_epoch
        elif ticks is not None and not node.steps:
            node.steps = ticks  # the first release kept no count

    def apply(self) -> None:
        """All is loaded. Advance the schedules from the script's first rates, and give the optimizer the result."""
        if not self.is_edited:
            return
        groups = self.optimizer.value.param_groups
        loaded = [copy_of(group) for group in groups]
        with self._as_launched():
            self._advance()
            scheduled = [copy_of(group) for group in groups]
        for group, before, after, launched in zip(groups, loaded, scheduled, self.optimizer.launched):
            changed = {key: value for key, value in after.items() if launched.get(key) is not value and key != "params"}
            kept = {key: value for key, value in before.items() if key not in _SCHEDULED}
            reset(group, kept | {key: after[key] for key in _SCHEDULED if key in after} | changed)
        if self._with_history:
            self._keep_history(loaded)
        else:
            self._follow_with_added_groups(groups[len(scheduled) :])

    @contextlib.contextmanager
    def _as_launched(self) -> Iterator[None]:
        """The groups as the script built them, without those that the run has added."""
        groups, launched = self.optimizer.value.param_groups, self.optimizer.launched
        added = groups[len(launched) :]
        del groups[len(launched) :]
        for group, copy in zip(groups, launched):
            reset(group, copy | {"params": list(group["params"])})
            if not self.ready and "initial_lr" in group:  # an earlier Loop's schedule has left it so
                set_rate(group, float(group.pop("initial_lr")))
        try:
            yield
        finally:
            groups += added

    def _advance(self) -> None:
        """Schedules that share an optimizer take turns in proportion to their ticks."""
        kept = [scheduler for scheduler, *_ in self._with_history]
        nodes = [node for node in self.nodes if not any(node.scheduler is each for each in kept)]
        for node in nodes:
            if node.op.use_data:
                node.steps = 0  # it is new, or of another kind, and has heard no value yet
        turns = [(node.steps, node.replay()) for node in nodes]
        turns += [(ticks, _steps(scheduler, ticks)) for scheduler, ticks in self._by_hand.items()]
        moments = [_moments(ticks, number) for number, (ticks, _) in enumerate(turns)]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the optimizer has not stepped
            for _, number in heapq.merge(*moments):
                next(turns[number][1])

    def _keep_history(self, loaded: list[Group]) -> None:
        """A scheduler that watches values cannot be advanced. It keeps its state, and the rates keep its cuts."""
        for scheduler, settings, edits in self._with_history:
            for edit in edits:
                if edit.key in vars(scheduler):
                    setattr(scheduler, edit.key, edit.new)
                    settings.built[edit.key] = edit.new
        for group, before, found in zip(self.optimizer.value.param_groups, loaded, self.optimizer.edits):
            factor = next((edit.new / edit.old for edit in found if edit.key == "lr" and edit.old), 1)
            set_rate(group, before["lr"] * factor)
            if "initial_lr" in before:
                group["initial_lr"] = before["initial_lr"] * factor

    def _follow_with_added_groups(self, added: list[Group]) -> None:
        """The schedulers were built without them. Each keeps its first rate, and goes along with the first group."""
        if not added or not (self.ready or self.nodes):
            return
        first = self.optimizer.value.param_groups[0]
        for group in added:
            initial = float(group.setdefault("initial_lr", float(group["lr"])))
            if first.get("initial_lr"):
                set_rate(group, initial * float(first["lr"]) / float(first["initial_lr"]))
            group |= {key: first[key] for key in _SCHEDULED if key in first and key not in group}
        outermost = [*(each.value for each in self.ready), *(node.scheduler for node in self.nodes if node.total)]
        for scheduler in (inner for outer in outermost for inner in schedulers_in(outer)):
            for name in _PER_GROUP:
                if isinstance(items := getattr(scheduler, name, None), list) and len(items) == len(
                    self.optimizer.launched
                ):
                    more = [group["initial_lr"] if name in _BASES else items[-1] for group in added]
                    setattr(scheduler, name, [*items, *more])


def _steps(scheduler: Any, ticks: int) -> Iterator[None]:
    for _ in range(ticks):
        yield scheduler.step()


def _moments(ticks: int, number: int) -> Iterator[tuple[float, int]]:
    return ((tick / ticks, number) for tick in range(1, ticks + 1))


def rates_of(objects: Objects, nodes: Sequence[Node[Any]]) -> list[Rates]:
    """One for each list of groups."""
    optimizers = {id(each.value.param_groups): each for each in reversed(objects.of_kind(TrackedOptimizer))}
    return [Rates(optimizer, objects, nodes) for optimizer in reversed(optimizers.values())]


def replan(node: ScheduleNode, is_new: bool, position: Mapping[str, Any], edits: Edits) -> bool:
    """Follow the script with a Schedule that is loaded, or new. Says whether it has to be advanced."""
    name = f"{prefix_of(node)}Schedule"
    if is_new:
        node.edits = []
    report_scheduler(name, node.edits, edits)
    if not edits.are_allowed or node.leader is not node:
        return False
    node.progress.planned = None  # the script wins, also if it runs past the schedule's end
    joins = is_new or node.progress.had_another_unit(node.frequency)
    if joins:
        if not is_new:
            edits.conflict(f"{name} now ticks {node.frequency}")
        _join(node, position)
    elif node.has_factory and node.scope.run.update_limit is None and not node.is_stage:
        node.progress.replan(node.frequency, node.steps, starts_over=not node.scope.batch)
    total = node.wanted_total
    if node.total is None or total in (None, node.total) or node.keeps_total:
        return joins
    edits.conflict(f"{name} is made for {total} ticks (was {node.total})")
    node.total = total
    return True


def _join(node: ScheduleNode, position: Mapping[str, Any]) -> None:
    """Count the ticks that it would have had."""
    passes, counts = position["epoch"], node.frequency.counts or []
    node.steps = sum(counts[:passes])
    if node.op.use_data:
        node.steps = 0
    elif node.updates and node.condition is node.updates[0].condition:
        node.steps = node.scope.run.updates[node.follows[0].subject]
    node.progress.join(node.frequency, passes, node.steps)
