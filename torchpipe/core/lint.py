"""Refusing chains that would run, but give a wrong result or none."""

from typing import Any

from torchpipe.core.node import Node, Role, upstream
from torchpipe.core.plan import Plan
from torchpipe.core.update import Update, is_update_node, never_cleared
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import overlap
from torchpipe.utils.torch_private import has_step_post_hooks


def check_update_order(plan: Plan) -> None:
    """Refuse a Schedule or an EMA that stands outside its update, and would act more often than the optimizer steps."""
    for node in filter(is_update_node, plan.nodes):
        if node.role is not Role.POST_STEP or node.updates or node.is_reduced or node.subject is None:
            continue
        condition = node.condition
        if condition is not None and condition.owner is not None and condition.owner.traits.counts_inputs:
            continue
        for update in plan.updates:
            is_rarer = update.accumulation.length > 1 or (update.condition is not None and condition is None)
            if is_rarer and any(overlap(node.subject, optimizer) for optimizer in update.optimizers()):
                raise PipelineError(
                    f"{node} is not part of the update of {update.optimizes[0]}, so it would act on every batch and "
                    "not once per step.",
                    "Put it after that Optimize, in the same branch. If every batch is meant, write tp.Every(1, ...).",
                )


def check_complete(plan: Plan) -> None:
    """Check the chain of an Epoch or a stage. Unlike with direct calls, no outside code completes its work."""
    check_update_order(plan)
    if not any(node.role is Role.ZERO_GRAD or node.traits.is_opaque for node in plan.nodes):
        for update in plan.updates:
            _check_cleared(update)
    for node in plan.nodes:
        _check_result_is_used(node)
        _check_gets_several_values(node)


def lacks_optimize(update: Update, plan: Plan) -> bool:
    """Whether gradients are cleared and computed, and no operator could use them."""
    may_use_them = any(node.traits.is_opaque for node in plan.nodes[update.last_backward :])
    return bool(update.zero_grads) and not update.optimizes and not may_use_them


def _check_cleared(update: Update) -> None:
    """Another library's optimizer, or a hook, may clear the gradients. The second update shows whether it has."""
    for optimize in update.optimizes if update.backwards else ():
        is_torchs = type(optimize.subject).__module__.startswith("torch.")
        if is_torchs and not has_step_post_hooks(optimize.subject):
            raise never_cleared(optimize)


def _check_result_is_used(node: Node[Any]) -> None:
    if node.role is Role.ACCUMULATOR and not (node.traits.is_opaque or node.traits.counts_inputs or _has_reader(node)):
        raise PipelineError(f"Nothing gets the result of {node}.", 'Add ** tp.Log("name") after it.')


def _has_reader(node: Node[Any]) -> bool:
    """Whether any operator gets what a node emits at the end of a pass."""
    if node is not node.segment.nodes[-1]:
        return True
    owner = node.segment.owner
    return owner is not None and owner.traits.returns_branch_output and _has_reader(owner)


def _check_gets_several_values(node: Node[Any]) -> None:
    reducing = next((each for each in upstream(node) if each.traits.reduces), None)
    if node.traits.needs_history and reducing is not None and node.frequency.unit == "run":
        raise PipelineError(
            f"{reducing} accumulates over all epochs, so {node} would get its first value when the run is over.",
            "Take that accumulator out: an Epoch's summary already holds what its chain logs for each pass.",
        )
