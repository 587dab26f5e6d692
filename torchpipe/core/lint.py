"""Refusing the chains that would run, and give a wrong result or none."""

from typing import Any

from torchpipe.base.errors import PipelineError
from torchpipe.base.modules import overlap
from torchpipe.core.place import Place, StepPlace
from torchpipe.core.plan import Plan
from torchpipe.core.update import Member, Role, Update, never_cleared


def check_update_order(plan: Plan) -> None:
    """A Schedule or an EMA that stands outside its update would act more often than the optimizer steps."""
    for place in plan.places:
        if not isinstance(place, Member) or place.role is not Role.FOLLOW or place.updates or place.gathered:
            continue
        gate = place.gate
        if place.subject is None or (gate is not None and gate.owner is not None and gate.owner.counts_values):
            continue
        for update in plan.updates:
            is_rarer = update.window.length > 1 or (update.gate is not None and gate is None)
            if is_rarer and any(overlap(place.subject, optimizer) for optimizer in update.optimizers()):
                raise PipelineError(
                    f"{place} is not part of the update of {update.optimizes[0]}, so it would act on every batch and "
                    "not once per step.",
                    "Put it after that Optimize, in the same branch. If every batch is meant, write tp.Every(1, ...).",
                )


def check_whole(plan: Plan) -> None:
    """Check the chain of an Epoch or a stage. Unlike with direct calls, no code outside it completes its work."""
    check_update_order(plan)
    has_zero_grad = any(isinstance(place, Member) and place.role is Role.ZERO for place in plan.places)
    if not has_zero_grad and not any(map(_may_do_anything, plan.places)):
        for update in plan.updates:
            _check_zeroed(update)
    for place in plan.places:
        place.check_result_is_used()
        _check_in_time(place)


def lacks_optimize(update: Update, plan: Plan) -> bool:
    """Whether gradients are cleared and made, and nothing could use them."""
    return bool(update.zeros) and not update.optimizes and not any(map(_may_do_anything, plan.places[update.last :]))


def _may_do_anything(place: Place[Any]) -> bool:
    return place.runs_users_code or (isinstance(place, StepPlace) and not place.is_default)


def _check_zeroed(update: Update) -> None:
    """Where other code might clear the gradients, Backward finds out in the second update."""
    for optimize in update.optimizes if update.backwards else ():
        is_torchs = type(optimize.subject).__module__.startswith("torch.")
        if is_torchs and not getattr(optimize.subject, "_optimizer_step_post_hooks", None):
            raise never_cleared(optimize)


def _check_in_time(place: Place[Any]) -> None:
    gatherer = next((each for each in place.upstream() if each.gathers), None)
    if place.follows_series and gatherer is not None and place.pace.unit == "run":
        raise PipelineError(
            f"{gatherer} gathers all the rounds, so {place} would get its first value when the run is over.",
            "Take that accumulator out: an Epoch's summary already holds what its chain logs for each pass.",
        )
