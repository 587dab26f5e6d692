"""The gradients of a batch's slices: summed as the slices run, or computed by running them again (GradCache)."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.update import Update
from torchpipe.utils.devices import is_free_to_read
from torchpipe.utils.gradients import multiply
from torchpipe.utils.nested import map_tensors, tensors


class SummedGradients:
    """The gradients of a loss that goes straight to Backward. They stay apart until that Backward is reached.

    Attributes:
        loss: The whole batch's loss, by which Backward knows them.
    """

    def __init__(self, update: Update, parameters: list[Tensor]) -> None:
        self.loss: Any = None
        self._update = update
        self._parameters = parameters
        self._gradients: dict[Tensor, Tensor] = {}
        self._total: Any = 0  # of the slices' weights
        self._unit: float | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Take the gradients that a block makes out of the parameters."""
        is_overwritten = self._update.scope.queue is not None and not self._update.accumulation.is_open
        earlier = {
            each: each.grad.clone() if is_overwritten else each.grad for each in _with_gradient(self._parameters)
        }
        for parameter in earlier:
            parameter.grad = None
        try:
            yield
            own = self._parameters if self._update.is_only_update else self._update.parameters()
            self._gradients = {parameter: parameter.grad for parameter in _with_gradient(own)}
        finally:
            for parameter in self._parameters:
                parameter.grad = earlier.get(parameter)

    def add(self, loss: Tensor, weight: Any, expected_total: float) -> None:
        """Backpropagate one slice. ``weight`` is None for a sum. The expected total keeps fp16 in its range."""
        if weight is not None:
            self._unit = self._unit or expected_total or 1
            self._total = self._total + weight
            share = weight / self._unit
            if isinstance(share, Tensor):
                share = share.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
            elif not share:
                return
            loss = loss * share
        self._update.scaling.scale(loss).backward()

    def deposit(self) -> None:
        """Add them to the parameters' gradients, weighted as Backward weights a loss."""
        update, gradients, self._gradients = self._update, self._gradients, {}
        factor: Any = 1 / update.divisor()
        if isinstance(self._total, Tensor):
            factor = (factor * (self._unit or 1) / self._total).nan_to_num(0, 0, 0)
        elif self._total:
            factor = factor * self._unit / self._total
        if update.counted_fraction is not None:
            factor = factor * update.counted_fraction
        if (isinstance(factor, Tensor) and not is_free_to_read(factor)) or factor != 1:
            multiply(list(gradients.values()), factor)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _with_gradient(parameters: Sequence[Tensor]) -> list[Any]:
    return [parameter for parameter in parameters if parameter.grad is not None]


def cached(outputs: list[Any], leaves: list[Tensor], differentiate: Callable[[int, list[Any]], Sequence[Any]]) -> Any:
    """The slices' outputs, with an autograd graph of one node that leads to ``leaves``.

    Args:
        outputs: For each slice its output, in which each tensor that had a graph is now a leaf that requires a
            gradient.
        leaves: The parameters.
        differentiate: Runs one slice again. It gets the gradients of those tensors, and returns those of ``leaves``.
    """
    groups = [[each for each in tensors(output) if each.requires_grad] for output in outputs]
    values = [each.detach() for group in groups for each in group]
    if not values:
        return outputs
    linked = iter(_Replayed.apply(values, list(map(len, groups)), differentiate, *leaves))
    return [map_tensors(lambda each: next(linked) if each.requires_grad else each, output) for output in outputs]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], counts: list[int], differentiate: Any, *leaves: Tensor) -> Any:
        ctx.counts, ctx.differentiate = counts, differentiate
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "A Step that runs on slices cannot be differentiated twice. Leave micro_batch out."
            )
        totals: list[Any] = [None] * (len(ctx.needs_input_grad) - 3)
        start = 0
        for number, count in enumerate(ctx.counts):
            own, start = list(incoming[start : start + count]), start + count
            if any(each is not None for each in own):
                for index, gradient in enumerate(ctx.differentiate(number, own)):
                    if gradient is not None:
                        totals[index] = gradient.clone() if totals[index] is None else totals[index].add_(gradient)
        return None, None, None, *totals
