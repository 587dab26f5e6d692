"""Grouping a chain's nodes into updates, and refusing the groupings that cannot be right."""

from typing import Any

from torchpipe.core.loss_path import LossPath, is_step
from torchpipe.core.node import Branch, Node, Role, owners, upstream
from torchpipe.core.scaling import Scaling
from torchpipe.core.update import Accumulation, Update, UpdateNode, is_backward, is_update_node
from torchpipe.core.update_segments import ApplySegment, GradsSegment
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import overlap

_SHARE_A_BRANCH = (
    "The operators of one update share one If or Every branch, and no accumulator stands between them. "
    "To step on every nth batch, write Optimize(optimizer, accumulate=n)."
)


def link(all_nodes: list[Node[Any]]) -> list[Update]:
    """Check a chain's nodes, and return its updates in running order."""
    nodes = [node for node in filter(is_update_node, all_nodes) if not _is_nested(node)]
    for node in nodes:
        if node.by_position:
            node.role = _role_by_position(node, nodes)
        if is_backward(node):
            node.path = LossPath(node)
    updates = _open_updates(nodes)
    for node in nodes:
        if node.role is Role.ZERO_GRAD:
            _add_zero_grad(node, updates)
        elif node.role in (Role.POST_STEP, Role.SCALER):
            _add_post_step(node, updates)
    for update in updates:
        _configure(update, updates)
    _share_scalers(updates, nodes)
    for each in reversed(all_nodes):  # so that a node can rely on the nodes in its branches
        each.check()
    return updates


def _is_nested(node: UpdateNode[Any]) -> bool:
    """Whether a node stands inside another node of an update, such as PerUpdate. Only a read-only one may."""
    outer = next(filter(is_update_node, owners(node)), None)
    if outer is not None and not node.is_read_only:
        raise PipelineError(
            f"{node} is a member of an update, and stands inside {type(outer.op).__name__}.",
            "Put it beside that in the chain: it acts once per update as it is.",
        )
    return outer is not None


def _role_by_position(node: UpdateNode[Any], nodes: list[UpdateNode[Any]]) -> Role:
    """PRE_STEP after a Backward or before another Optimize of the same update, and POST_STEP after the last."""
    marks = [each for each in nodes if each.condition is node.condition and each.role in (Role.BACKWARD, Role.OPTIMIZE)]
    before = [mark.role for mark in marks if mark.number < node.number]
    after = [mark.role for mark in marks if mark.number > node.number]
    if not before or node.is_reduced:
        raise PipelineError(
            f"{node} is in no update.",
            "Put it between Backward and Optimize, or after Optimize, in their own If or Every branch. "
            "To act on every nth update, write tp.PerUpdate(tp.Every(n, op)), or in a subclass count the calls of op.",
        )
    return Role.PRE_STEP if before[-1] is Role.BACKWARD or after[:1] == [Role.OPTIMIZE] else Role.POST_STEP


def _open_updates(nodes: list[UpdateNode[Any]]) -> list[Update]:
    """A Backward that comes first, or after an Optimize, opens an update. The nodes that use its gradients join it."""
    updates: list[Update] = []
    latest: dict[Branch | None, Update] = {}
    for node in nodes:
        if node.role not in (Role.BACKWARD, Role.PRE_STEP, Role.OPTIMIZE):
            continue
        condition = node.condition
        while node.is_read_only and condition not in latest and condition is not None and condition.owner is not None:
            condition = condition.owner.condition  # as in Every(100, GradNorm())
        update = None if node.is_reduced else latest.get(condition)
        if node.role is Role.BACKWARD:
            _check_graph(node)
            if update is not None and update.optimizes:
                update = None
        elif update is None and not node.has_own_closure:
            is_elsewhere = any(other.role is Role.BACKWARD and other.number < node.number for other in nodes)
            raise PipelineError(
                f"{node} has no Backward before it, so it has no gradients to work on.",
                _SHARE_A_BRANCH if is_elsewhere else "Write ... ** tp.Backward() ** tp.Optimize(optimizer).",
            )
        if update is None:
            update = latest[node.condition] = Update(node.scope)
            updates.append(update)
        update.add_node(node)
    return updates


def _check_graph(backward: UpdateNode[Any]) -> None:
    for node in upstream(backward):
        if is_step(node):
            if node.gradient is False:
                raise PipelineError(
                    f"{node} has gradient=False, so {backward} has no graph to follow.",
                    "Leave gradient unset, or take Backward out of this chain.",
                )
            return
        if node.traits.cuts_graph or node.traits.reduces:
            raise PipelineError(
                f"{node} cuts the graph between the Step and {backward}.",
                "Move it after Backward, or into its own branch of a tp.Split.",
            )


def _add_zero_grad(zero_grad: UpdateNode[Any], updates: list[Update]) -> None:
    """A ZeroGrad joins each update whose gradients it clears."""
    for update in updates:
        cleared = [optimize for optimize in update.optimizes if overlap(zero_grad.subject, optimize.subject)]
        for optimize in cleared:
            if update.backwards and update.first.number < zero_grad.number < optimize.number:
                raise PipelineError(
                    f"{zero_grad} erases the gradients between Backward and {optimize}.",
                    "Move it before Backward or after Optimize.",
                )
        if cleared or not update.optimizes:
            update.add_node(zero_grad)


def _add_post_step(node: UpdateNode[Any], updates: list[Update]) -> None:
    """A node joins the update that it follows. If it follows none, it acts on every input."""
    in_branch = [update for update in updates if update.condition is node.condition and update.optimizes]
    begun = [update for update in in_branch if update.first.number < node.number]
    if node.is_reduced or not begun:
        return
    candidates = begun[-1].optimizes
    if node.subject is not None:
        served = [each for update in begun for each in update.optimizes if overlap(node.subject, each.subject)]
        candidates = served or candidates
    earlier = [optimize for optimize in candidates if optimize.number < node.number]
    if not earlier:
        raise PipelineError(f"{node} follows an optimizer's step, but stands before it.", "Move it after Optimize.")
    node.follows = earlier if node.by_position else earlier[-1:]
    earlier[-1].updates[0].add_node(node)


def _shared_argument(update: Update, name: str, default: Any) -> Any:
    """An argument that any node may give for the whole update."""
    giving = [node for node in update.nodes if getattr(node, name) not in (default, None)]
    for node in giving[1:]:
        if getattr(node, name) != getattr(giving[0], name):
            raise PipelineError(
                f"{giving[0]} and {node} belong to one update but disagree on {name}.",
                f"Give {name} once, on Optimize: it holds for the whole update.",
            )
    return getattr(giving[0], name) if giving else default


def _configure(update: Update, updates: list[Update]) -> None:
    if not update.optimizes and len(updates) > 1:
        raise PipelineError(f"{update.first} has no Optimize after it.", _SHARE_A_BRANCH)
    for node in update.nodes if update.optimizes else ():
        if node.role is Role.PRE_STEP and not update.last_backward < node.number < update.optimizes[-1].number:
            raise PipelineError(f"{node} works on finished gradients.", "Move it between Backward and Optimize.")
    update.accumulation = Accumulation(_shared_argument(update, "accumulate", 1))
    update.is_only_update = len(updates) == 1
    update.steps_on_empty_batch = any(hasattr(optimizer, "noise_multiplier") for optimizer in update.optimizers())
    for backward in update.backwards:
        steps = set(backward.path.steps)
        backward.sums_loss = any(step.sums_loss for step in steps)
        later = [other for each in updates for other in each.backwards if other.number > backward.number]
        is_shared = any(not steps.isdisjoint(other.path.steps) for other in later)
        backward.retains_graph = is_shared or any(owner.traits.repeats for owner in owners(backward))
    scaler = _shared_argument(update, "scaler", None)
    in_fp16 = any(step.precision == "fp16" for backward in update.backwards for step in backward.path.steps)
    update.scaling = Scaling(scaler, is_owned=scaler is None and in_fp16)
    if update.accumulation.length > 1:
        _check_accumulation(update, updates)
    update.grads = GradsSegment(update)
    update.apply = ApplySegment(update)


def _share_scalers(updates: list[Update], nodes: list[UpdateNode[Any]]) -> None:
    """A scaler is updated at an UpdateGradScaler that names it, or else after the last Optimize that uses it."""
    for update in updates:
        scaler = update.scaling.scaler
        if scaler is None:
            continue
        peers = [other for other in updates if other.scaling.scaler is scaler]
        naming = [node for node in nodes if node.role is Role.SCALER and node.scaler is scaler]
        update.scaling = peers[0].scaling
        update.updates_scaler = not naming and update is peers[-1]
        for node in naming:
            node.scaling = update.scaling


def _check_accumulation(update: Update, updates: list[Update]) -> None:
    if len({backward.sums_loss for backward in update.backwards}) > 1:
        raise PipelineError(
            f"The update of {update.first} accumulates losses with reduction='sum' and losses that are means.",
            "Give all its criteria the same reduction.",
        )
    for other in updates:
        if other is not update and not set(update.parameters()).isdisjoint(other.parameters()):
            raise PipelineError(
                f"{update.optimizes[0]} accumulates gradients of parameters that {other.optimizes[0]} also steps, so "
                "their gradients would mix.",
                "Sum the losses into one update, or drop accumulate.",
            )
