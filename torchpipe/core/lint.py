"""Refusing the chains that would run, and give a wrong result or none."""

from typing import Any

from torchpipe.core.node import Node, StepNode
from torchpipe.core.plan import Plan
from torchpipe.core.update import Role, Update, UpdateNode, never_cleared
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import overlap


def check_update_order(plan: Plan) -> None:
    """A Schedule or an EMA that stands outside its update would act more often than the optimizer steps."""
    for node in plan.nodes:
        if not isinstance(node, UpdateNode) or node.role is not Role.FOLLOW or node.updates or node.is_reduced:
            continue
        condition = node.condition
        if node.subject is None or (
            condition is not None and condition.owner is not None and condition.owner.counts_values
        ):
            continue
        for update in plan.updates:
            is_rarer = update.accumulation.length > 1 or (update.condition is not None and condition is None)
            if is_rarer and any(overlap(node.subject, optimizer) for optimizer in update.optimizers()):
                raise PipelineError(
                    f"{node} is not part of the update of {update.optimizes[0]}, so it would act on every batch and "
                    "not once per step.",
                    "Put it after that Optimize, in the same branch. If every batch is meant, write tp.Every(1, ...).",
                )


def check_whole(plan: Plan) -> None:
    """Check the chain of an Epoch or a stage. Unlike with direct calls, no code outside it completes its work."""
    check_update_order(plan)
    has_zero_grad = any(isinstance(node, UpdateNode) and node.role is Role.ZERO for node in plan.nodes)
    if not has_zero_grad and not any(map(_may_do_anything, plan.nodes)):
        for update in plan.updates:
            _check_zeroed(update)
    for node in plan.nodes:
        node.check_result_is_used()
        _check_in_time(node)


def lacks_optimize(update: Update, plan: Plan) -> bool:
    """Whether gradients are cleared and made, and nothing could use them."""
    return bool(update.zeros) and not update.optimizes and not any(map(_may_do_anything, plan.nodes[update.last :]))


def _may_do_anything(node: Node[Any]) -> bool:
    return node.runs_users_code or (isinstance(node, StepNode) and not node.is_default)


def _check_zeroed(update: Update) -> None:
    """Where other code might clear the gradients, Backward finds out in the second update."""
    for optimize in update.optimizes if update.backwards else ():
        is_torchs = type(optimize.subject).__module__.startswith("torch.")
        if is_torchs and not getattr(optimize.subject, "_optimizer_step_post_hooks", None):
            raise never_cleared(optimize)


def _check_in_time(node: Node[Any]) -> None:
    gatherer = next((each for each in node.upstream() if each.gathers), None)
    if node.follows_series and gatherer is not None and node.frequency.unit == "run":
        raise PipelineError(
            f"{gatherer} gathers all the rounds, so {node} would get its first value when the run is over.",
            "Take that accumulator out: an Epoch's summary already holds what its chain logs for each pass.",
        )
