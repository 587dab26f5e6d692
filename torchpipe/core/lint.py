"""Chains that run, but most likely not as their author meant."""

from collections.abc import Iterator
from typing import Any

from torchpipe.base.errors import warn
from torchpipe.base.modules import overlap
from torchpipe.core.place import Doubt, Operator, Place, operators_in
from torchpipe.core.plan import Plan
from torchpipe.core.update import Member, Role, Update


def doubts(plan: Plan) -> Iterator[Doubt]:
    for update in plan.updates:
        yield from _missing_zeros(update)
        yield from _missing_optimize(update, plan)
        yield from _unfinished_gradients(update)
    for place in plan.places:
        yield from _stray_follower(place, plan)
        yield from _hidden_state(place)
        yield from _too_late(place)
        yield from place.doubts()


def warn_of_doubts(plan: Plan) -> None:
    for doubt in doubts(plan):
        warn(" ".join(doubt))


def _missing_zeros(update: Update) -> Iterator[Doubt]:
    if not update.backwards:
        return
    for optimize in update.optimizes:
        if not any(overlap(zero.subject, optimize.subject) for zero in update.zeros):
            yield Doubt(
                f"Nothing clears the gradients of {optimize}, so they add up over the whole run.",
                "Put tp.ZeroGrad(optimizer) before Backward.",
            )


def _missing_optimize(update: Update, plan: Plan) -> Iterator[Doubt]:
    if update.zeros and not update.optimizes and not any(place.runs_users_code for place in plan.places[update.last :]):
        yield Doubt(
            f"No Optimize follows {update.backwards[-1]}, so this chain changes no weight.",
            "Add ** tp.Optimize(optimizer) after it.",
        )


def _unfinished_gradients(update: Update) -> Iterator[Doubt]:
    accumulates = update.window.length > 1
    if not update.optimizes or not (accumulates or update.scaling.present):
        return
    optimize = update.optimizes[0]
    for place in optimize.chain.places[: optimize.index]:
        if place.number > update.last and place.runs_users_code and not isinstance(place, Member):
            seen = "a part of the window's gradients" if accumulates else "gradients that are still scaled"
            yield Doubt(
                f"{place} runs on every batch between Backward and Optimize, where it sees {seen}.",
                "To work on finished gradients, use tp.PerUpdate; otherwise move it after Optimize.",
            )


def _stray_follower(place: Place[Any], plan: Plan) -> Iterator[Doubt]:
    if not isinstance(place, Member) or place.role is not Role.FOLLOW or place.updates or place.gathered:
        return
    gate = place.gate
    if place.subject is None or (gate is not None and gate.owner is not None and gate.owner.counts_values):
        return
    for update in plan.updates:
        is_rarer = update.window.length > 1 or (update.gate is not None and gate is None)
        if is_rarer and any(overlap(place.subject, optimizer) for optimizer in update.optimizers()):
            yield Doubt(
                f"{place} is not part of the update of {update.optimizes[0]}, so it acts on every batch and not once "
                "per step.",
                "Put it after that Optimize, in the same branch.",
            )


def _too_late(place: Place[Any]) -> Iterator[Doubt]:
    gatherer = next((each for each in place.upstream() if each.gathers), None)
    if place.follows_series and gatherer is not None and place.pace.unit == "run":
        yield Doubt(
            f"{gatherer} gathers all the rounds, so {place} gets its first value when the run is over.",
            "Take that accumulator out: an Epoch's summary already holds what its chain logs for each pass.",
        )


def _hidden_state(place: Place[Any]) -> Iterator[Doubt]:
    if not place.runs_users_code:
        return
    for name, value in vars(place.op).items():
        if name not in place.branch_names and any(map(_keeps_state, operators_in(value))):
            yield Doubt(
                f"{place} holds a chain with running state in {name!r}. That chain is neither ended when a pass ends "
                "nor checkpointed.",
                "Hold it in a subclass of tp.Stateful, where it is a branch.",
            )


def _keeps_state(op: Operator) -> bool:
    places = [part.__make_place__() for part in op.__parts__()]
    return any(place.keeps_state or any(map(_keeps_state, place.branch_operators())) for place in places)
