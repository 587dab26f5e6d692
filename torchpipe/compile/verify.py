"""Trying a compiled function out, beside the eager one, without leaving a trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.utils import rng_state
from torchpipe.utils.nested import detach

Kernel = Callable[..., Any]
TOLERANCE = 0.1  # of a tensor's norm: it is there to catch gross faults, also in half precision
ROUNDING = 1e-5


class Fallback(Exception):
    """A Step that was traced, and still has to run eagerly. The message says why."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def dry_run(function: Kernel, inputs: Sequence[Any]) -> Any:
    """Call ``function``, then undo its random draws and what it wrote to its inputs, such as running statistics."""
    with _undone(inputs):
        return function(*inputs)


@contextlib.contextmanager
def _undone(inputs: Sequence[Any]) -> Iterator[dict[int, Tensor]]:
    """After the block, the dict holds the changes that were undone."""
    before = {
        number: value.detach().clone()
        for number, value in enumerate(inputs)
        if isinstance(value, Tensor) and value.layout is torch.strided
    }
    changes: dict[int, Tensor] = {}
    try:
        with rng_state.preserved():
            yield changes
    finally:
        for number, earlier in before.items():
            value = inputs[number].data
            if not torch.equal(value, earlier):
                dtype = torch.promote_types(value.dtype, torch.float64)
                changes[number] = (value.to(dtype) - earlier.to(dtype)).nan_to_num(0, 0, 0)
                value.copy_(earlier)


class Outcome(NamedTuple):
    """All that a function did: its results, and how much each input that it wrote to has changed."""

    results: list[Any]
    changes: dict[int, Tensor]


class Trial:
    """What an eager step does with one batch. Its results are ``outputs`` outputs, and then gradients."""

    def __init__(self, eager: Kernel, inputs: Sequence[Any], outputs: int) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._eager = eager

    @functools.cached_property
    def expected(self) -> Outcome:
        return self.run(self._eager)

    def run(self, kernel: Kernel) -> Outcome:
        with _undone(self.inputs) as changes:
            results = detach(list(kernel(*self.inputs)))
        return Outcome(results, changes)

    def accepts(self, outcome: Outcome) -> bool:
        pairs = list(zip(outcome.results, self.expected.results, strict=True))
        if not _alike(pairs[: self.outputs]) or not _alike(pairs[self.outputs :]):
            return False
        got, wanted = outcome.changes, self.expected.changes
        # A write that only one of them makes is a fault, however small it is beside the other writes.
        for number in got.keys() ^ wanted.keys():
            if (got | wanted)[number].abs().max() > ROUNDING:
                return False
        return _alike([(got[number], wanted[number]) for number in got.keys() & wanted.keys()])


def _alike(pairs: list[tuple[Any, Any]]) -> bool:
    # An overflow, as under a gradient scaler that has yet to settle, leaves nothing to compare.
    pairs = [(a, b) for a, b in pairs if isinstance(b, Tensor) and b.is_floating_point() and b.isfinite().all()]
    sizes = [float(wanted.double().norm()) for _, wanted in pairs]
    # Some gradients are nothing but rounding, such as that of a bias before a BatchNorm.
    floor = TOLERANCE * max(sizes, default=0) + 1e-6
    errors = [float((got.double() - wanted.double()).norm()) for got, wanted in pairs]
    return all(error <= TOLERANCE * (size + floor) for error, size in zip(errors, sizes))
