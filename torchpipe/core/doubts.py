"""Chains that run, but most likely not as their author meant."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchpipe.core.operation import Lambda
from torchpipe.core.update import Member, Update, overlap

if TYPE_CHECKING:
    from torchpipe.core.plan import Place, Plan


def doubts(plan: "Plan") -> Iterator[str]:
    """What to warn about, once, when a chain is first built."""
    for update in plan.updates:
        yield from _missing_zeros(update)
        yield from _missing_optimize(update)
        yield from _unfinished_gradients(update)
    yield from _stray_followers(plan)
    for place in plan.places:
        yield from place.op._doubts(place)


def _missing_zeros(update: Update) -> Iterator[str]:
    for optimize in update.optimizes if update.backwards else ():
        if not any(overlap(zero._subject, optimize.optimizer) for zero in update.zeros):
            yield (
                f"Nothing clears the gradients of {optimize._at}, so they add up over the whole run. "
                "Put tp.ZeroGrad(optimizer) before Backward."
            )


def _runs_users_code(place: "Place") -> bool:
    return isinstance(place.op, Lambda) or not type(place.op).__module__.startswith("torchpipe.")


def _missing_optimize(update: Update) -> Iterator[str]:
    if update.zeros and not update.optimizes and not any(map(_runs_users_code, update.plan.places[update.last :])):
        yield (
            f"No Optimize follows {update.backwards[-1]._at}, so this chain changes no weight. "
            "Add ** tp.Optimize(optimizer) after it."
        )


def _unfinished_gradients(update: Update) -> Iterator[str]:
    if not update.optimizes or (update.accumulate == 1 and update.scaler is None and not update.owns_scaler):
        return
    optimize = update.optimizes[0]._at
    for place in optimize.chain.places[: optimize.index]:
        if place.number > update.last and _runs_users_code(place):
            seen = "a part of the window's gradients" if update.accumulate > 1 else "gradients that are still scaled"
            yield (
                f"{place} runs on every batch between Backward and Optimize, where it sees {seen}. To work on finished "
                "gradients, use tp.ClipGrad or optimizer.register_step_pre_hook; otherwise move it after Optimize."
            )


def _stray_followers(plan: "Plan") -> Iterator[str]:
    for place in plan.places:
        follower, gate = place.live, place.chain.gate
        if not isinstance(follower, Member) or follower._role != "follow" or follower._updates or place.gathered:
            continue
        if follower._subject is None or (gate is not None and hasattr(gate.owner and gate.owner.op, "n")):
            continue  # an Every states its own pace
        for update in plan.updates:
            rarer = update.accumulate > 1 or (update.gate is not None and gate is None)
            if rarer and any(overlap(follower._subject, optimize.optimizer) for optimize in update.optimizes):
                yield (
                    f"{place} is not part of the update of {update.optimizes[0]._at}, so it acts on every batch and "
                    "not once per step. Put it after that Optimize, in the same branch."
                )
