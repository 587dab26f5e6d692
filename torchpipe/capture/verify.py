"""Trying a compiled function out, beside the eager one, without leaving a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.base import generators
from torchpipe.base.nested import detach

Kernel = Callable[..., Any]
TOLERANCE = 0.1  # of a tensor's norm: it is there to catch gross faults, also in half precision


def dry_run(function: Kernel, inputs: Sequence[Any]) -> Any:
    """Call ``function``, then undo its random draws and what it wrote to its inputs, such as running statistics."""
    before = [(value, value.detach().clone()) for value in inputs if isinstance(value, Tensor)]
    try:
        with generators.preserved():
            return function(*inputs)
    finally:
        for value, earlier in before:
            if value.layout is torch.strided and not torch.equal(value, earlier):
                value.data.copy_(earlier)


class Trial:
    """What an eager step gives for one batch: first ``outputs`` outputs, then gradients."""

    def __init__(self, eager: Kernel, inputs: Sequence[Any], outputs: int) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.expected = self.run(eager)

    def run(self, kernel: Kernel) -> list[Any]:
        results: list[Any] = dry_run(lambda *given: detach(list(kernel(*given))), self.inputs)
        return results

    def accepts(self, results: Sequence[Any]) -> bool:
        pairs = list(zip(results, self.expected, strict=True))
        return _alike(pairs[: self.outputs]) and _alike(pairs[self.outputs :])


def _alike(pairs: list[tuple[Any, Any]]) -> bool:
    # An overflow, as under a gradient scaler that has yet to settle, leaves nothing to compare.
    pairs = [(a, b) for a, b in pairs if isinstance(b, Tensor) and b.is_floating_point() and b.isfinite().all()]
    sizes = [float(wanted.double().norm()) for _, wanted in pairs]
    # Some gradients are nothing but rounding, such as that of a bias before a BatchNorm.
    floor = TOLERANCE * max(sizes, default=0) + 1e-6
    errors = [float((got.double() - wanted.double()).norm()) for got, wanted in pairs]
    return all(error <= TOLERANCE * (size + floor) for error, size in zip(errors, sizes))
