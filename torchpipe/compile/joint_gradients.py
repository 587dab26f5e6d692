"""Gradients that were worked out along with their loss, on their way to the parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.core.update import LossNode


def even_share(backward: LossNode[Any]) -> int:
    """What a loss is divided by in a window of equal batches. The true divisor is known only at Backward."""
    return 1 if backward.sums_loss else backward.updates[0].accumulation.length


class Computed:
    """The gradients of ``loss * seed`` for ``leaves``, each in its own memory and in its leaf's layout."""

    __slots__ = ("gradients", "leaves", "loss", "seed")

    def __init__(self, loss: Tensor, seed: Tensor, leaves: list[Tensor], gradients: Sequence[Tensor]) -> None:
        self.loss, self.seed, self.leaves, self.gradients = loss, seed, leaves, gradients

    def deposit(self, backward: LossNode[Any]) -> bool:
        """Add them to each ``grad`` and return True, unless someone has to see them pass through autograd."""
        if backward.scope.process_group.size > 1:
            return False
        for leaf in self.leaves:
            if not leaf.is_leaf or torch_private.has_gradient_hooks(leaf):
                return False
        factor = even_share(backward) / backward.updates[0].divisor(backward)
        if (share := backward.updates[0].counted_fraction) is not None:
            for gradient in self.gradients:
                gradient.mul_(share.to(gradient.device))
        totals, parts = [], []
        for leaf, gradient in zip(self.leaves, self.gradients):
            if leaf.grad is None:
                leaf.grad = gradient if factor == 1 else gradient.mul_(factor)
            else:
                totals.append(leaf.grad)
                parts.append(gradient)
        if totals:
            torch_private.add_to_each(totals, parts, alpha=factor)
        return True

    def attached(self) -> Tensor:
        """The loss with a graph of one node, for hooks, other processes and operators left of the Step."""
        with torch.enable_grad():
            loss: Tensor = _Known.apply(self.loss, self.seed, self.gradients, *self.leaves)
        return loss


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, seed: Tensor, gradients: Sequence[Tensor], *leaves: Tensor) -> Tensor:
        ctx.seed, ctx.gradients = seed, gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        factor = incoming.reshape(()).to(ctx.seed.device) / ctx.seed
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(gradient.mul_(factor.to(gradient.device)) for gradient in gradients)
