"""Giving an optimizer the rates that an edited script has for the tick at which its run stands."""

import contextlib
import heapq
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchpipe.checkpoint.edits import Edits
from torchpipe.checkpoint.entries import prefix_of
from torchpipe.checkpoint.objects import Objects
from torchpipe.checkpoint.optimizers import Group, TrackedOptimizer, copy_of, reset
from torchpipe.checkpoint.tracked import Saved, Tracked, TrackedScheduler, report_scheduler
from torchpipe.core.place import Place
from torchpipe.pytorch.schedule import SchedulePlace, set_rate, watches_a_value
from torchpipe.pytorch.settings import TYPE, Edit, Settings
from torchpipe.pytorch.states import schedulers_in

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

    def __init__(self, optimizer: TrackedOptimizer, objects: Objects, places: Sequence[Place[Any]]) -> None:
        self.optimizer = optimizer
        self.places = [each for each in places if isinstance(each, SchedulePlace) and self._is_own(each.optimizer)]
        ready = [each for each in objects.of_kind(TrackedScheduler) if self._is_own(each.value.optimizer)]
        outermost = [*(each.value for each in ready), *(place.scheduler for place in self.places if place.scheduler)]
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
        settings = [*(each.settings for each in self.ready), *(place.settings for place in self.places)]
        return sorted(each.built[TYPE] for each in settings if each is not None)

    def plan(self, sources: dict[Tracked, Saved], recorded: list[str] | None, joining: set[Place[Any]]) -> None:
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
            or any(place.edits or place in joining for place in self.places)
        )
        if not self.is_edited:
            return
        for each in self.ready:
            self._plan_ready(each, sources)
        for place in self.places:
            is_same_kind = not any(edit.key == TYPE for edit in place.edits)
            if place.settings is not None and place.op.use_data and is_same_kind and place.ticks:
                self._with_history.append((place.scheduler, place.settings, place.edits))

    def _plan_ready(self, tracked: TrackedScheduler, sources: dict[Tracked, Saved]) -> None:
        if tracked not in sources:
            return
        scheduler, state = tracked.value, sources[tracked]["state"]
        place = next((place for place in self.places if place.scheduler is scheduler), None)
        ticks = state.get("last_epoch") if isinstance(state, dict) else None
        if watches_a_value(scheduler) or (ticks is None if place is None else place.op.use_data):
            self._with_history.append((scheduler, tracked.settings, tracked.edits))
            return
        for each in (tracked, *self._held):
            sources.pop(each, None)
        if place is None:
            self._by_hand[scheduler] = ticks - scheduler.last_epoch
        elif ticks is not None and not place.ticks:
            place.ticks = ticks  # the first release kept no count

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
        places = [place for place in self.places if not any(place.scheduler is each for each in kept)]
        for place in places:
            if place.op.use_data:
                place.ticks = 0  # it is new, or of another kind, and has heard no value yet
        turns = [(place.ticks, place.replay()) for place in places]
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
        if not added or not (self.ready or self.places):
            return
        first = self.optimizer.value.param_groups[0]
        for group in added:
            initial = float(group.setdefault("initial_lr", float(group["lr"])))
            if first.get("initial_lr"):
                set_rate(group, initial * float(first["lr"]) / float(first["initial_lr"]))
            group |= {key: first[key] for key in _SCHEDULED if key in first and key not in group}
        outermost = [*(each.value for each in self.ready), *(place.scheduler for place in self.places if place.total)]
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


def rates_of(objects: Objects, places: Sequence[Place[Any]]) -> list[Rates]:
    """One for each list of groups."""
    optimizers = {id(each.value.param_groups): each for each in reversed(objects.of_kind(TrackedOptimizer))}
    return [Rates(optimizer, objects, places) for optimizer in reversed(optimizers.values())]


def replan(place: SchedulePlace, is_new: bool, position: Mapping[str, Any], edits: Edits) -> bool:
    """Follow the script with a Schedule that is loaded, or new. Says whether it has to be advanced."""
    name = f"{prefix_of(place)}Schedule"
    if is_new:
        place.edits = []
    report_scheduler(name, place.edits, edits)
    if not edits.are_allowed or place.leader is not place:
        return False
    place.progress.planned = None  # the script wins, also if it runs past the schedule's end
    joins = is_new or place.progress.had_another_unit(place.pace)
    if joins:
        if not is_new:
            edits.conflict(f"{name} now ticks {place.pace}")
        _join(place, position)
    elif place.wants_total and place.scope.run.update_limit is None and not place.is_stage:
        place.progress.replan(place.pace, place.ticks, starts_over=not place.scope.batch)
    total = place.wanted_total
    if place.total is None or total in (None, place.total) or place.keeps_total:
        return joins
    edits.conflict(f"{name} is made for {total} ticks (was {place.total})")
    place.total = total
    return True


def _join(place: SchedulePlace, position: Mapping[str, Any]) -> None:
    """Count the ticks that it would have had."""
    passes, counts = position["epoch"], place.pace.counts or []
    place.ticks = sum(counts[:passes])
    if place.op.use_data:
        place.ticks = 0
    elif place.updates and place.gate is place.updates[0].gate:
        place.ticks = place.scope.run.updates[place.follows[0].subject]
    place.progress.join(place.pace, passes, place.ticks)
