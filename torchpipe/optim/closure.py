"""The closure for ``optimizer.step``, which computes the update's gradients again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.node import Role, with_inside
from torchpipe.core.update import UpdateNode
from torchpipe.utils.errors import PipelineError


def check_closure(optimize: UpdateNode[Any]) -> None:
    """Refuse an update that cannot run several times on one batch."""
    update = optimize.updates[0]
    if update.scaling.is_present:
        raise PipelineError(
            f"{optimize} steps with a closure, which a GradScaler cannot do.",
            'Drop the scaler; precision="bf16" needs none.',
        )
    if update.accumulation.length > 1:
        raise PipelineError(
            f"{optimize} steps with a closure, which runs one batch again and so cannot accumulate.",
            "Drop accumulate and use a larger batch.",
        )
    for node in update.nodes:
        if node.by_position and node.role is Role.PRE_STEP and node.number < optimize.number:
            raise PipelineError(
                f"{node} would work on gradients that the closure of {optimize} then makes anew.",
                "Move it after Optimize, or put that work into the loss.",
            )
    for backward in () if optimize.has_own_closure else update.backwards:
        if not backward.path.nodes:
            raise PipelineError(f"{optimize} needs a closure, and this chain has no Step to run again.", "Add one.")
        for inner in with_inside(backward.path.nodes):
            if inner.traits.keeps_state and not (inner.traits.passes_input or inner.traits.reduces):
                raise PipelineError(
                    f"The closure of {optimize} would run {inner} several times for one batch, and change its "
                    "state each time.",
                    "Move it after Optimize or into a branch of a tp.Split of its own.",
                )


def make_closure(optimize: UpdateNode[Any], reuses_first: bool) -> Callable[[], Tensor]:
    """The closure for this batch. With ``reuses_first``, its first call returns the chain's own loss."""
    update = optimize.updates[0]
    computed = [[backward.latest_loss for backward in update.backwards]] if reuses_first else []
    # A line search may try a point at which the gradient is not finite.
    searches = any(group.get("line_search_fn") for group in optimize.subject.param_groups)

    def closure() -> Tensor:
        if computed:
            return _total(optimize, computed.pop())
        losses = update.grads()
        with update.scope.closure():
            update.apply.before(optimize)
        if not searches:
            update.known_norm = None
            update.scope.guard.check(update, update.optimizers(), can_hold_back=False)
        return _total(optimize, losses)

    return closure


def _total(optimize: UpdateNode[Any], losses: list[Tensor]) -> Tensor:
    update, process_group = optimize.updates[0], optimize.scope.process_group
    values: list[Tensor] = [loss.detach() for loss in losses]
    if process_group.size == 1:
        return sum(values[1:], values[0])
    # A line search must see the same loss in every process.
    own = 0.0
    fraction = 1.0 if update.counted_fraction is None else float(update.counted_fraction)
    if update.items and fraction:
        for value in values:
            own += float(value) * fraction / update.divisor() / process_group.data_size
    return torch.tensor(process_group.all_reduce(optimize.number, own), dtype=values[0].dtype).squeeze()
