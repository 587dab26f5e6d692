"""Recomputing the learning rates when a run resumes with edited hyperparameters."""

import contextlib
import heapq
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchpipe.core.node import Node
from torchpipe.optim.schedule import ScheduleNode, schedules_among, set_rate, watches_a_value
from torchpipe.state.description import TYPE, BuiltSettings, Edit
from torchpipe.state.edits import Edits
from torchpipe.state.entries import full_name
from torchpipe.state.objects import Objects
from torchpipe.state.parameter_groups import Group, copy_group
from torchpipe.state.rollback import refill
from torchpipe.state.tracked import Saved, Tracked
from torchpipe.state.tracked_optimizers import TrackedOptimizer, TrackedScheduler, report_scheduler_edits
from torchpipe.utils.state_dicts import schedulers_in

# What torch's schedulers set in a parameter group.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")
# The lists in which torch's and timm's schedulers have an item for each group.
_BASES = ("base_lrs", "base_values")
_PER_GROUP = (*_BASES, "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class LearningRates:
    """The optimizers of a run and their schedulers. Loading calls ``replan``, ``compare`` and ``apply``, in order."""

    def __init__(self, objects: Objects, nodes: Sequence[Node[Any]]) -> None:
        self._objects = objects
        self._nodes = schedules_among(nodes)
        self._replanned: list[ScheduleNode] = []
        self._edited: list[_ScheduledOptimizer] = []

    def _optimizers(self) -> "list[_ScheduledOptimizer]":
        """A wrapper and its inner optimizer share their groups, and count as one."""
        optimizers: dict[int, TrackedOptimizer] = {}
        for each in self._objects.of_kind(TrackedOptimizer):
            optimizers.setdefault(id(each.value.param_groups), each)
        return [_ScheduledOptimizer(each, self._objects, self._nodes) for each in optimizers.values()]

    def scheduler_classes(self) -> dict[str, list[str]]:
        """The classes of each optimizer's schedulers. A checkpoint records them, to notice that one is gone."""
        return {each.optimizer.name: each.scheduler_classes() for each in self._optimizers()}

    def replan(self, new: list[Node[Any]], epoch: int, edits: Edits) -> None:
        """The operators are loaded. Give each Schedule the number of steps that the script plans."""
        self._replanned = [node for node in self._nodes if _replan(node, node in new, epoch, edits)]

    def compare(self, saved: Mapping[str, list[str]], sources: dict[Tracked, Saved], edits: Edits) -> None:
        """All Schedules have their schedulers. Find the optimizers whose learning rates were edited.

        Args:
            saved: What ``scheduler_classes`` returned for the checkpoint.
            sources: What each object is to load. The schedulers that will be replayed are removed from it.
            edits: The differences so far.
        """
        for each in self._optimizers():
            name, classes = each.optimizer.name, each.scheduler_classes()
            has_other_classes = saved.get(name, classes) != classes
            if not edits.are_allowed and has_other_classes:
                edits.conflict(f"{name} has the schedules {classes} (was {saved[name]})")
            elif edits.are_allowed and (has_other_classes or each.is_edited(sources, self._replanned)):
                each.plan_replay(sources)
                self._edited.append(each)

    def apply(self) -> None:
        """Everything is loaded. Give the edited optimizers the script's learning rates for the present step."""
        for each in self._edited:
            each.replay()


class _ScheduledOptimizer:
    """One optimizer and everything that sets its learning rates.

    Attributes:
        nodes: Its Schedules.
        schedulers: The schedulers that the script has built for it. A Schedule or the user's code steps them.
    """

    def __init__(self, optimizer: TrackedOptimizer, objects: Objects, nodes: Sequence[ScheduleNode]) -> None:
        def is_own(other: Any) -> bool:
            return getattr(other, "param_groups", None) is optimizer.value.param_groups

        self.optimizer = optimizer
        self.nodes = [node for node in nodes if is_own(node.optimizer)]
        built = [each for each in objects.of_kind(TrackedScheduler) if is_own(each.value.optimizer)]
        outermost = [*(each.value for each in built), *(node.scheduler for node in self.nodes if node.scheduler)]
        inner = {id(each) for outer in outermost for each in schedulers_in(outer)[1:]}
        self.schedulers = [each for each in built if id(each.value) not in inner]
        self._inner = [each for each in built if id(each.value) in inner]
        self._not_replayable: list[tuple[Any, BuiltSettings, list[Edit]]] = []
        self._manual_steps: dict[Any, int] = {}

    def scheduler_classes(self) -> list[str]:
        settings = [*(each.settings for each in self.schedulers), *(node.settings for node in self.nodes)]
        return sorted(each.built[TYPE] for each in settings if each is not None)

    def is_edited(self, sources: dict[Tracked, Saved], replanned: list[ScheduleNode]) -> bool:
        return (
            self.optimizer not in sources
            or self.optimizer.groups.is_regrouped
            or any(edit.key == "lr" for found in self.optimizer.edits for edit in found)
            or any(each.edits or each not in sources for each in self.schedulers)
            or any(node.edits or node in replanned for node in self.nodes)
        )

    def plan_replay(self, sources: dict[Tracked, Saved]) -> None:
        """Decide which schedulers are replayed from their start. Those do not load their saved state."""
        for tracked in filter(sources.__contains__, self.schedulers):
            scheduler, state = tracked.value, sources[tracked]["state"]
            node = next((node for node in self.nodes if node.scheduler is scheduler), None)
            steps = state.get("last_epoch") if isinstance(state, dict) else None
            if watches_a_value(scheduler) or (steps is None if node is None else node.op.use_data):
                self._not_replayable.append((scheduler, tracked.settings, tracked.edits))
                continue
            for each in (tracked, *self._inner):
                sources.pop(each, None)
            if node is None:
                self._manual_steps[scheduler] = steps - scheduler.last_epoch
            else:
                node.steps = node.steps or steps or 0  # if the Schedule has no count, the scheduler's own serves
        for node in self.nodes:
            is_same_class = not any(edit.key == TYPE for edit in node.edits)
            if node.settings is not None and node.op.use_data and is_same_class and node.steps:
                self._not_replayable.append((node.scheduler, node.settings, node.edits))

    def replay(self) -> None:
        """Step the schedulers from the script's initial learning rates to the present, and keep the result."""
        groups = self.optimizer.value.param_groups
        loaded = [copy_group(group) for group in groups]
        with self._groups_as_built():
            self._step_schedulers()
            replayed = [copy_group(group) for group in groups]
        for group, before, after, built in zip(groups, loaded, replayed, self.optimizer.built_groups):
            changed = {key: value for key, value in after.items() if built.get(key) is not value and key != "params"}
            kept = {key: value for key, value in before.items() if key not in _SCHEDULED}
            _set_group(group, kept | {key: after[key] for key in _SCHEDULED if key in after} | changed)
        if self._not_replayable:
            self._rescale(loaded)
        else:
            self._schedule_added_groups(groups[len(replayed) :])

    @contextlib.contextmanager
    def _groups_as_built(self) -> Iterator[None]:
        """Give the optimizer the groups that the script built, without those that the run has added."""
        groups, built = self.optimizer.value.param_groups, self.optimizer.built_groups
        added = groups[len(built) :]
        del groups[len(built) :]
        for group, copy in zip(groups, built):
            _set_group(group, copy)
            if not self.schedulers and "initial_lr" in group:  # left by the schedule of an earlier Loop
                set_rate(group, float(group.pop("initial_lr")))
        try:
            yield
        finally:
            groups += added

    def _step_schedulers(self) -> None:
        """Schedulers that share an optimizer take turns, in proportion to their numbers of steps."""
        nodes = [node for node in self.nodes if not any(node.scheduler is each for each, *_ in self._not_replayable)]
        for node in nodes:
            if node.op.use_data:
                node.steps = 0  # it is new, or of another class, and has had no value yet
        replays = [(node.steps, node.replay()) for node in nodes]
        replays += [(steps, _stepping(scheduler, steps)) for scheduler, steps in self._manual_steps.items()]
        turns = [_turns(steps, number) for number, (steps, _) in enumerate(replays)]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the optimizer has not stepped
            for _, number in heapq.merge(*turns):
                next(replays[number][1])

    def _rescale(self, loaded: list[Group]) -> None:
        """ReduceLROnPlateau cannot be replayed: keep its state, and rescale the learning rate."""
        for scheduler, settings, edits in self._not_replayable:
            for edit in edits:
                if edit.key in vars(scheduler):
                    setattr(scheduler, edit.key, edit.new)
                    settings.built[edit.key] = edit.new
        for group, before, found in zip(self.optimizer.value.param_groups, loaded, self.optimizer.edits):
            factor = next((edit.new / edit.old for edit in found if edit.key == "lr" and edit.old), 1)
            set_rate(group, before["lr"] * factor)
            if "initial_lr" in before:
                group["initial_lr"] = before["initial_lr"] * factor

    def _schedule_added_groups(self, added: list[Group]) -> None:
        """The schedulers were built without these groups. Each keeps its initial rate, and follows the first group."""
        if not added or not (self.schedulers or self.nodes):
            return
        first, built = self.optimizer.value.param_groups[0], len(self.optimizer.built_groups)
        for group in added:
            initial = float(group.setdefault("initial_lr", float(group["lr"])))
            if first.get("initial_lr"):
                set_rate(group, initial * float(first["lr"]) / float(first["initial_lr"]))
            group |= {key: first[key] for key in _SCHEDULED if key in first and key not in group}
        outermost = [*(each.value for each in self.schedulers), *(node.scheduler for node in self.nodes if node.total)]
        for scheduler in (inner for outer in outermost for inner in schedulers_in(outer)):
            for name in _PER_GROUP:
                if isinstance(items := getattr(scheduler, name, None), list) and len(items) == built:
                    more = [group["initial_lr"] if name in _BASES else items[-1] for group in added]
                    setattr(scheduler, name, [*items, *more])


def _set_group(group: Group, values: Group) -> None:
    """Replace a group's settings. Its parameters stay, and so does a tensor that holds its learning rate."""
    refill(group, values | {key: group[key] for key in ("params", "lr") if key in group})
    if "lr" in values:
        set_rate(group, values["lr"])


def _stepping(scheduler: Any, steps: int) -> Iterator[None]:
    return (scheduler.step() for _ in range(steps))


def _turns(steps: int, number: int) -> Iterator[tuple[float, int]]:
    return ((step / steps, number) for step in range(1, steps + 1))


def _replan(node: ScheduleNode, is_new: bool, epoch: int, edits: Edits) -> bool:
    """Adapt a loaded or new Schedule to the script's plan. Returns whether it has to be replayed."""
    name = full_name(node, "Schedule")
    if is_new:
        node.edits = []
    report_scheduler_edits(name, node.edits, edits)
    if not edits.are_allowed or node.leader is not node:
        return False
    node.progress.planned = None  # the script wins, even if it runs past the schedule's end
    joins = is_new or node.progress.had_another_unit(node.frequency)
    if joins:
        if not is_new:
            edits.conflict(f"{name} now steps {node.frequency}")
        node.steps = _steps_so_far(node, epoch)
        node.progress.join(node.frequency, epoch, node.steps)
    elif node.has_factory and node.scope.run.update_limit is None and not node.is_stage:
        node.progress.replan(node.frequency, node.steps, starts_over=not node.scope.batch)
    total = node.wanted_total
    if node.total is None or total in (None, node.total) or node.keeps_total:
        return joins
    edits.conflict(f"{name} is made for {total} steps (was {node.total})")
    node.total = total
    return True


def _steps_so_far(node: ScheduleNode, epoch: int) -> int:
    """The steps that a Schedule would have taken if it had been there from the start."""
    if node.op.use_data:
        return 0
    if node.updates and node.condition is node.updates[0].condition:
        return node.scope.run.updates[node.follows[0].subject]
    return sum((node.frequency.counts or [])[:epoch])
