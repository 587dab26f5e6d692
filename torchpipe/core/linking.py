"""Grouping a chain's operators into updates, and refusing the chains that cannot be right."""

from typing import TYPE_CHECKING, Any

from torchpipe.core.errors import PipelineError
from torchpipe.core.update import Member, Update, overlap

if TYPE_CHECKING:
    from torchpipe.core.plan import Chain, Place, Plan

_SHARE_A_BRANCH = (
    "The operators of one update share one If or Every branch, and no accumulator stands between them. "
    "To step on every nth batch, write Optimize(optimizer, accumulate=n)."
)


def link_updates(plan: "Plan") -> list[Update]:
    """The plan's updates, in running order."""
    members = [place.live for place in plan.places if isinstance(place.live, Member)]
    updates: list[Update] = []
    latest: dict[Chain | None, Update] = {}
    for member in members:
        place = member._at
        gate = place.chain.gate
        while member._only_looks and gate not in latest and gate is not None and gate.owner is not None:
            gate = gate.owner.chain.gate  # as in Every(100, GradNorm())
        update = None if place.gathered else latest.get(gate)
        if member._role == "backward":
            _check_graph(place)
            if update is None or update.optimizes:
                update = latest[place.chain.gate] = Update(plan)
                updates.append(update)
        elif member._role == "optimize" and update is None and member._brings_gradients:
            update = latest[place.chain.gate] = Update(plan)
            updates.append(update)
        elif member._role in ("optimize", "gradient") and update is None:
            elsewhere = any(other._role == "backward" and other._at.number < place.number for other in members)
            raise PipelineError(
                f"{place} has no Backward before it, so it has no gradients to work on. "
                + (_SHARE_A_BRANCH if elsewhere else "Write ... ** tp.Backward() ** tp.Optimize(optimizer).")
            )
        if update is not None and member._role in ("backward", "optimize", "gradient"):
            update.join(member)
    for member in members:
        if member._role == "zero":
            _join_zero(member, updates)
        elif member._role in ("follow", "scaler"):
            _join_follower(member, updates)
    for update in updates:
        _settle(update, updates, members)
    return updates


def _steps_before(place: "Place") -> "list[Place]":
    return [inner for outer in place.upstream() for inner in outer.inside() if inner.op._role == "step"]


def _check_graph(backward: "Place") -> None:
    for place in backward.upstream():
        if place.op._role == "step":
            if place.live.gradient is False:  # type: ignore[attr-defined]
                raise PipelineError(
                    f"{place} has gradient=False, so {backward} has no graph to follow. "
                    "Leave gradient unset, or take Backward out of this chain."
                )
            return
        if place.op._role == "detach" or place.gathers:
            raise PipelineError(
                f"{place} cuts the graph between the Step and {backward}. "
                "Move it after Backward, or into its own branch of a tp.Split."
            )


def _join_zero(zero: Member, updates: list[Update]) -> None:
    number = zero._at.number
    cleared = [
        u
        for u in updates
        if not u.optimizes or any(overlap(zero._subject, optimize.optimizer) for optimize in u.optimizes)
    ]
    for update in cleared:
        for optimize in update.optimizes:
            if (
                update.backwards
                and update.backwards[0]._at.number < number < optimize._at.number
                and overlap(zero._subject, optimize.optimizer)
            ):
                raise PipelineError(
                    f"{zero._at} erases the gradients between Backward and {optimize._at}. "
                    "Move it before Backward or after Optimize."
                )
        update.join(zero)


def _join_follower(member: Member, updates: list[Update]) -> None:
    """Schedule, EMA and UpdateGradScaler join the update they follow. Anywhere else they act on every value."""
    place = member._at
    begun = [u for u in updates if u.gate is place.chain.gate and u.optimizes and u.first < place.number]
    if place.gathered or not begun:
        return
    subject = member._subject
    served = [
        (u, o) for u in begun for o in u.optimizes if subject is not None and overlap(member._subject, o.optimizer)
    ]
    done = [(u, o) for u, o in served or [(begun[-1], o) for o in begun[-1].optimizes] if o._at.number < place.number]
    if not done:
        raise PipelineError(f"{place} follows an optimizer's step, but stands before it. Move it after Optimize.")
    update, member._follows = done[-1]
    update.join(member)


def _agreed(update: Update, name: str, unset: Any) -> Any:
    given = [member for member in update.members if getattr(member, name) not in (unset, None)]
    for member in given[1:]:
        if getattr(member, name) != getattr(given[0], name):
            raise PipelineError(
                f"{given[0]._at} and {member._at} belong to one update but disagree on {name}. "
                f"Give {name} once, on Optimize: it holds for the whole update."
            )
    return getattr(given[0], name) if given else unset


def _settle(update: Update, updates: list[Update], members: list[Member]) -> None:
    update.members.sort(key=lambda member: member._at.number)
    if not update.optimizes and len(updates) > 1:
        raise PipelineError(f"{update.backwards[0]._at} has no Optimize after it. {_SHARE_A_BRANCH}")
    for member in update.members:
        if (
            member._role == "gradient"
            and update.optimizes
            and not update.last < member._at.number < update.optimizes[-1]._at.number
        ):
            raise PipelineError(f"{member._at} works on finished gradients. Move it between Backward and Optimize.")
    update.accumulate = _agreed(update, "accumulate", 1)
    update.scaler = _agreed(update, "scaler", None)
    update.alone = len(updates) == 1
    steps: list[Any] = []
    for backward in update.backwards:
        own = _steps_before(backward._at)
        steps += [place.live for place in own]
        backward._adds = any(getattr(place.live.criterion, "reduction", None) == "sum" for place in own)  # type: ignore[attr-defined]
        later = [m._at for m in members if m._role == "backward" and m._at.number > backward._at.number]
        backward._keeps_graph = any(not set(own).isdisjoint(_steps_before(place)) for place in later) or any(
            owner.op._repeats for owner in _owners(backward._at)
        )
    update.owns_scaler = update.scaler is None and any(step.precision == "fp16" for step in steps)
    _settle_scaler(update, updates, members)
    if update.accumulate > 1:
        _check_window(update, updates)
    for optimize in update.optimizes:
        optimize._linked()


def _owners(place: "Place") -> "list[Place]":
    owner = place.chain.owner
    return [] if owner is None else [owner, *_owners(owner)]


def _settle_scaler(update: Update, updates: list[Update], members: list[Member]) -> None:
    """Say who updates the scaler: an UpdateGradScaler that names it, or else its last Optimize."""
    if update.scaler is None:
        update.scaler_peers = [update]
        update.updates_scaler = True
        return
    peers = [u for u in updates if any(member.scaler is update.scaler for member in u.members)]
    named = any(member._role == "scaler" and member.scaler is update.scaler for member in members)
    update.scaler_peers = peers
    update.updates_scaler = not named and update is peers[-1]


def _check_window(update: Update, updates: list[Update]) -> None:
    if len({backward._adds for backward in update.backwards}) > 1:
        raise PipelineError(
            f"The update of {update.backwards[0]._at} accumulates losses with reduction='sum' and losses that are "
            "means. Give all its criteria the same reduction."
        )
    for other in updates:
        if other is not update and not set(update.parameters()).isdisjoint(other.parameters()):
            raise PipelineError(
                f"{update.optimizes[0]._at} accumulates gradients of parameters that {other.optimizes[0]._at} also "
                "steps, so their windows would mix. Sum the losses into one update, or drop accumulate."
            )
