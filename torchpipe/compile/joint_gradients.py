"""Gradients that a joint graph has computed along with the loss, and how they reach the parameters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.compile.gradient_buffers import GradientBuffers
from torchpipe.core.update import LossNode
from torchpipe.utils.gradients import gradients_of, multiply
from torchpipe.utils.torch_private import foreach


def equal_batch_divisor(backward: LossNode[Any]) -> int:
    """What a loss is divided by in an accumulation of equal batches. The true divisor is known only at Backward."""
    return 1 if backward.sums_loss else backward.updates[0].accumulation.length


class JointGradients:
    """The gradients of ``loss * grad_output`` for ``leaves``, each in its own memory and in its leaf's layout."""

    __slots__ = ("grad_output", "gradients", "leaves", "loss", "squared_norm")

    def __init__(self, loss: Tensor, grad_output: Tensor, leaves: list[Tensor], gradients: Sequence[Tensor]) -> None:
        self.loss, self.grad_output, self.leaves, self.gradients = loss, grad_output, leaves, gradients
        self.squared_norm: Tensor | None = None

    def deposit(self, backward: LossNode[Any], buffers: GradientBuffers | None) -> bool:
        """Add the gradients to each ``grad``. Returns False if they have to pass through autograd, as for a hook."""
        if backward.scope.process_group.size > 1:
            return False
        for leaf in self.leaves:
            if not leaf.is_leaf or torch_private.has_gradient_hooks(leaf):
                return False
        update = backward.updates[0]
        factor = equal_batch_divisor(backward) / update.divisor()
        fraction = [] if update.counted_fraction is None else [update.counted_fraction]
        if update.accumulation.length == 1 and all(leaf.grad is None for leaf in self.leaves) and factor == 1:
            for leaf, gradient in zip(self.leaves, self.gradients):
                leaf.grad = gradient
            if self.squared_norm is not None and _are_same(gradients_of(update.parameters()), self.gradients):
                update.known_norm = math.sqrt(self.squared_norm.item())
            return True
        first: list[Tensor] = []
        later: list[Tensor] = []
        totals: list[Tensor] = []
        for leaf, gradient in zip(self.leaves, self.gradients):
            (first if leaf.grad is None else later).append(gradient)
            if leaf.grad is None:
                leaf.grad = gradient if buffers is None else buffers.sum(leaf)
                totals.insert(len(first) - 1, leaf.grad)
            else:
                totals.append(leaf.grad)
        backward.scope.launch(_accumulate, totals, first, later, inputs=fraction, numbers=[factor])
        return True

    def attached(self) -> Tensor:
        """The loss with a graph of one node, for hooks, other processes and operators left of the Step."""
        with torch.enable_grad():
            loss: Tensor = _PrecomputedGradients.apply(self.loss, self.grad_output, self.gradients, *self.leaves)
        return loss


def _are_same(one: Sequence[Tensor], other: Sequence[Tensor]) -> bool:
    return set(map(id, one)) == set(map(id, other))


def _accumulate(totals: list[Tensor], first: list[Tensor], later: list[Tensor], *factors: Any) -> None:
    """Give each total its weighted gradient: ``first`` has those of the totals that are empty, then ``later``."""
    for factor in factors:
        if isinstance(factor, Tensor) or factor != 1:
            multiply(first + later, factor)
    if first and first[0] is not totals[0]:
        foreach("copy_", totals[: len(first)], first)
    if later:
        foreach("add_", totals[len(first) :], later)


class _PrecomputedGradients(torch.autograd.Function):
    """Returns the loss, and in backward the gradients that are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grad_output: Tensor, gradients: Sequence[Tensor], *leaves: Tensor) -> Tensor:
        ctx.grad_output, ctx.gradients = grad_output, gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        factor = incoming.reshape(()).to(ctx.grad_output.device) / ctx.grad_output
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(gradient.mul_(factor.to(gradient.device)) for gradient in gradients)
