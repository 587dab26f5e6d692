"""Grouping a chain's places into updates, and refusing the chains that cannot be right."""

from typing import Any

from torchpipe.core.accumulation import Accumulation
from torchpipe.core.node import Branch, Node, StepNode
from torchpipe.core.scaling import Scaling
from torchpipe.core.update import Role, Update, UpdateNode
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import overlap

_SHARE_A_BRANCH = (
    "The operators of one update share one If or Every branch, and no accumulator stands between them. "
    "To step on every nth batch, write Optimize(optimizer, accumulate=n)."
)


def link(nodes: list[Node[Any]]) -> list[Update]:
    """Check a chain's places, and return its updates in running order."""
    members = [node for node in nodes if isinstance(node, UpdateNode) and not _is_inside_a_member(node)]
    for member in members:
        if member.by_position:
            member.role = _role_by_position(member, members)
    updates = _open_updates(members)
    for member in members:
        if member.role is Role.ZERO:
            _join_zero(member, updates)
        elif member.role in (Role.FOLLOW, Role.SCALER):
            _join_follower(member, updates)
    for update in updates:
        _settle(update, updates, members)
    _share_scalers(updates, members)
    for node in reversed(nodes):  # so that a place can ask those in its branches
        node.check()
    return updates


def steps_before(node: Node[Any]) -> list[StepNode[Any]]:
    """The Steps that the value at a place comes from."""
    candidates = (inner for outer in node.upstream() for inner in (outer, *outer.inside()))
    return [inner for inner in candidates if isinstance(inner, StepNode)]


def _is_inside_a_member(member: UpdateNode[Any]) -> bool:
    outer = next((owner for owner in member.owners() if isinstance(owner, UpdateNode)), None)
    if outer is not None and not member.only_looks:
        raise PipelineError(
            f"{member} is a member of an update, and stands inside {type(outer.op).__name__}.",
            "Put it beside that in the chain: it acts once per update as it is.",
        )
    return outer is not None


def _role_by_position(member: UpdateNode[Any], members: list[UpdateNode[Any]]) -> Role:
    """GRADIENTS after a Backward or before a further Optimize of the same update, and FOLLOW after its last."""
    marks = [m for m in members if m.condition is member.condition and m.role in (Role.BACKWARD, Role.OPTIMIZE)]
    before = [mark.role for mark in marks if mark.number < member.number]
    after = [mark for mark in marks if mark.number > member.number]
    if not before or member.is_reduced:
        raise PipelineError(
            f"{member} is in no update.",
            "Put it between Backward and Optimize, or after Optimize, in their own If or Every branch. "
            "To act on every nth update, write tp.PerUpdate(tp.Every(n, op)), or in a subclass count the calls of op.",
        )
    if before[-1] is Role.BACKWARD or (after and after[0].role is Role.OPTIMIZE):
        return Role.GRADIENTS
    return Role.FOLLOW


def _open_updates(members: list[UpdateNode[Any]]) -> list[Update]:
    """A Backward that comes first, or after an Optimize, opens an update. What works on its gradients joins it."""
    updates: list[Update] = []
    latest: dict[Branch | None, Update] = {}
    for member in members:
        if member.role not in (Role.BACKWARD, Role.GRADIENTS, Role.OPTIMIZE):
            continue
        condition = member.condition
        while member.only_looks and condition not in latest and condition is not None and condition.owner is not None:
            condition = condition.owner.condition  # as in Every(100, GradNorm())
        update = None if member.is_reduced else latest.get(condition)
        if member.role is Role.BACKWARD:
            _check_graph(member)
            if update is not None and update.optimizes:
                update = None
        elif update is None and not member.brings_gradients:
            elsewhere = any(other.role is Role.BACKWARD and other.number < member.number for other in members)
            raise PipelineError(
                f"{member} has no Backward before it, so it has no gradients to work on.",
                _SHARE_A_BRANCH if elsewhere else "Write ... ** tp.Backward() ** tp.Optimize(optimizer).",
            )
        if update is None:
            update = latest[member.condition] = Update(member.scope)
            updates.append(update)
        update.join(member)
    return updates


def _check_graph(backward: UpdateNode[Any]) -> None:
    for node in backward.upstream():
        if isinstance(node, StepNode):
            if node.gradient is False:
                raise PipelineError(
                    f"{node} has gradient=False, so {backward} has no graph to follow.",
                    "Leave gradient unset, or take Backward out of this chain.",
                )
            return
        if node.cuts_graph or node.gathers:
            raise PipelineError(
                f"{node} cuts the graph between the Step and {backward}.",
                "Move it after Backward, or into its own branch of a tp.Split.",
            )


def _join_zero(zero: UpdateNode[Any], updates: list[Update]) -> None:
    for update in updates:
        cleared = [optimize for optimize in update.optimizes if overlap(zero.subject, optimize.subject)]
        for optimize in cleared:
            if update.backwards and update.opener.number < zero.number < optimize.number:
                raise PipelineError(
                    f"{zero} erases the gradients between Backward and {optimize}.",
                    "Move it before Backward or after Optimize.",
                )
        if cleared or not update.optimizes:
            update.join(zero)


def _join_follower(member: UpdateNode[Any], updates: list[Update]) -> None:
    """It joins the update that it follows. Anywhere else it acts on every value."""
    begun = [u for u in updates if u.condition is member.condition and u.optimizes and u.opener.number < member.number]
    if member.is_reduced or not begun:
        return
    candidates = begun[-1].optimizes
    if member.subject is not None:
        served = [o for update in begun for o in update.optimizes if overlap(member.subject, o.subject)]
        candidates = served or candidates
    done = [optimize for optimize in candidates if optimize.number < member.number]
    if not done:
        raise PipelineError(f"{member} follows an optimizer's step, but stands before it.", "Move it after Optimize.")
    member.follows = done if member.by_position else done[-1:]
    done[-1].updates[0].join(member)


def _agreed(update: Update, name: str, unset: Any) -> Any:
    given = [member for member in update.members if getattr(member, name) not in (unset, None)]
    for member in given[1:]:
        if getattr(member, name) != getattr(given[0], name):
            raise PipelineError(
                f"{given[0]} and {member} belong to one update but disagree on {name}.",
                f"Give {name} once, on Optimize: it holds for the whole update.",
            )
    return getattr(given[0], name) if given else unset


def _settle(update: Update, updates: list[Update], members: list[UpdateNode[Any]]) -> None:
    if not update.optimizes and len(updates) > 1:
        raise PipelineError(f"{update.opener} has no Optimize after it.", _SHARE_A_BRANCH)
    for member in update.members:
        is_bounded = member.role is Role.GRADIENTS and update.optimizes
        if is_bounded and not update.last < member.number < update.optimizes[-1].number:
            raise PipelineError(f"{member} works on finished gradients.", "Move it between Backward and Optimize.")
    update.accumulation = Accumulation(_agreed(update, "accumulate", 1))
    update.alone = len(updates) == 1
    update.steps_on_nothing = any(hasattr(optimizer, "noise_multiplier") for optimizer in update.optimizers())
    in_fp16 = False
    for backward in update.backwards:
        steps = steps_before(backward)
        in_fp16 = in_fp16 or any(step.precision == "fp16" for step in steps)
        backward.adds = any(step.adds for step in steps)
        later = [other for other in members if other.role is Role.BACKWARD and other.number > backward.number]
        is_shared = any(not set(steps).isdisjoint(steps_before(other)) for other in later)
        backward.keeps_graph = is_shared or any(owner.repeats for owner in backward.owners())
    scaler = _agreed(update, "scaler", None)
    update.scaling = Scaling(scaler, owned=scaler is None and in_fp16)
    if update.accumulation.length > 1:
        _check_window(update, updates)


def _share_scalers(updates: list[Update], members: list[UpdateNode[Any]]) -> None:
    """A scaler adapts at an UpdateGradScaler that names it, or else after the last Optimize that uses it."""
    for update in updates:
        scaler = update.scaling.scaler
        if scaler is None:
            continue
        peers = [other for other in updates if other.scaling.scaler is scaler]
        naming = [member for member in members if member.role is Role.SCALER and member.scaler is scaler]
        update.scaling = peers[0].scaling
        update.adapts_scaler = not naming and update is peers[-1]
        for member in naming:
            member.scaling = update.scaling


def _check_window(update: Update, updates: list[Update]) -> None:
    if len({backward.adds for backward in update.backwards}) > 1:
        raise PipelineError(
            f"The update of {update.opener} accumulates losses with reduction='sum' and losses that are means.",
            "Give all its criteria the same reduction.",
        )
    for other in updates:
        if other is not update and not set(update.parameters()).isdisjoint(other.parameters()):
            raise PipelineError(
                f"{update.optimizes[0]} accumulates gradients of parameters that {other.optimizes[0]} also steps, so "
                "their windows would mix.",
                "Sum the losses into one update, or drop accumulate.",
            )
