"""Compare a compiled function with the eager one, in dry runs that leave the inputs and the RNG state unchanged.

Memory is scarce on a GPU, so a dry run copies no weight matrix that it only reads, and keeps no set of gradients.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchpipe.utils import rng_state

Kernel = Callable[..., Any]
ROUNDING = 1e-5  # the largest in-place change that may be a rounding error
SKETCH_SIZE = 4099  # a prime, so that the rows and columns of a weight do not line up with it


class Fallback(Exception):
    """Raised where a Step cannot be compiled and has to run eagerly. The message is the fallback reason."""


class NeedsTorchKernels(Exception):
    """Raised while lowering a graph that has to run as it was traced, as cuDNN's recurrent layers do."""


class Mismatch(Exception):
    """Raised where a faster form of a graph gives other results than the traced graph."""


class Precision(NamedTuple):
    """How exactly a graph computes.

    Attributes:
        tolerance: The error, relative to a tensor's norm, that needs no explanation.
        nudge: A relative change of a parameter that is large enough to change how the results are rounded.
    """

    tolerance: float
    nudge: float


FULL = Precision(1e-3, 1e-5)
TF32 = Precision(2e-2, 2**-10)
HALF = Precision(1e-1, 2**-7)


def first_line(error: BaseException) -> str:
    """The first line of an error's message, for use inside a warning."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def detached(values: Sequence[Any]) -> list[Any]:
    """``values`` with each tensor detached."""
    return [value.detach() if isinstance(value, Tensor) else value for value in values]


def is_strided(value: Any) -> bool:
    """Whether ``value`` is a tensor that is not sparse."""
    return isinstance(value, Tensor) and value.layout is torch.strided


def precision_of(tensors: Collection[Tensor]) -> Precision:
    """The lowest precision in a graph that computes ``tensors``. On CUDA, convolutions use TF32 by default."""
    cpu_products = getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", None)
    if cpu_products == "bf16" or any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors):
        return HALF
    return FULL if all(tensor.is_cpu for tensor in tensors) else TF32


class _Outcome(NamedTuple):
    """Sketches of what one run returned, and of the changes that it made to its inputs, by index."""

    results: list[Tensor | None]
    changes: dict[int, Tensor]


class Verifier:
    """Makes the dry runs of one graph.

    Args:
        written: The indices of the inputs that the trace writes to.
        bounds: Where, among a function's results, the outputs end, the item counts, and the norm. Gradients follow.
        precision: That of the trace.
    """

    def __init__(self, written: Collection[int], bounds: tuple[int, ...], precision: Precision) -> None:
        self._written = written
        self._bounds = bounds
        self._precision = precision

    def dry_run(self, function: Kernel, inputs: Sequence[Any]) -> Any:
        """Call ``function``, then restore the RNG state and the inputs that it changed, such as running statistics."""
        with self._undone(inputs):
            return function(*inputs)

    def compare(self, name: str, kernel: Kernel, eager: Kernel, inputs: Sequence[Any]) -> None:
        """Raise Mismatch if the results or the writes of ``kernel`` differ from eager's. ``name`` is for the message.

        A deep network in 16 bits magnifies rounding errors, and so does a ReLU whose input is close to 0. So a kernel
        that fails is compared again with nudged parameters, and may then differ as much as the nudge moved eager mode.
        """
        actual, expected = self._outcome(kernel, inputs), self._outcome(eager, inputs)
        if self._agree(actual, expected, expected):
            return
        with self._nudged(inputs):
            actual, nudged = self._outcome(kernel, inputs), self._outcome(eager, inputs)
        if not self._agree(actual, nudged, expected):
            raise Mismatch(f"{name} gave other results than an eager step")

    @contextlib.contextmanager
    def _undone(self, inputs: Sequence[Any]) -> Iterator[dict[int, Tensor]]:
        """Undo a block's writes. Yields a dict, which then gets a sketch of the change to each input."""
        # A trace does not show that BatchNorm writes to its statistics, so every vector is saved.
        saved = {
            index: value.detach().clone()
            for index, value in enumerate(inputs)
            if is_strided(value) and (index in self._written or value.ndim < 2 or not isinstance(value, nn.Parameter))
        }
        changes: dict[int, Tensor] = {}
        try:
            with rng_state.preserved():
                yield changes
        finally:
            changed = {index: before for index, before in saved.items() if not torch.equal(inputs[index].data, before)}
            for index, before in changed.items():
                after = inputs[index].data
                try:
                    dtype = torch.promote_types(after.dtype, torch.float64)
                    changes[index] = _sketch((after.to(dtype) - before.to(dtype)).nan_to_num(0, 0, 0))
                finally:
                    after.copy_(before)

    @contextlib.contextmanager
    def _nudged(self, inputs: Sequence[Any]) -> Iterator[None]:
        """Within a block, slightly change the parameters that are vectors, or else the smallest parameter."""
        parameters = [each.data for each in inputs if isinstance(each, nn.Parameter) and each.is_floating_point()]
        chosen = [each for each in parameters if each.ndim < 2] or sorted(parameters, key=Tensor.numel)[:1]
        saved = [(each, each.clone()) for each in chosen]
        try:
            for parameter, before in saved:
                signs = _signs(before.numel(), before.device).view_as(before)
                parameter.copy_(before + self._precision.nudge * (before.abs() + 0.1) * signs)
            yield
        finally:
            for parameter, before in saved:
                parameter.copy_(before)

    def _outcome(self, function: Kernel, inputs: Sequence[Any]) -> _Outcome:
        with self._undone(inputs) as changes:
            results = [
                _sketch(each.detach()) if is_strided(each) and each.is_floating_point() else None
                for each in function(*inputs)
            ]
        return _Outcome(results, changes)

    def _agree(self, actual: _Outcome, expected: _Outcome, nearby: _Outcome) -> bool:
        """``nearby`` is a second eager run. Its distance from ``expected`` shows how far rounding can move a value."""
        # A write that only one side makes is an error, however small it is compared with the other writes.
        changes = actual.changes | expected.changes
        if any(changes[index].abs().max() > ROUNDING for index in actual.changes.keys() ^ expected.changes.keys()):
            return False
        results = list(zip(actual.results, expected.results, nearby.results, strict=True))
        writes = [
            (actual.changes[index], change, nearby.changes.get(index, change))
            for index, change in expected.changes.items()
            if index in actual.changes
        ]
        # A change is a difference of two larger numbers, so it is less exact than they are.
        return _are_close(writes, HALF.tolerance) and all(
            _are_close(results[start:end], self._precision.tolerance)
            for start, end in itertools.pairwise((0, *self._bounds, None))
        )


def _are_close(triples: Sequence[tuple[Any, Any, Any]], tolerance: float) -> bool:
    # An eager result that overflowed, as in a GradScaler's first steps, cannot be compared.
    triples = [each for each in triples if all(eager is not None and eager.isfinite().all() for eager in each[1:])]
    # Some gradients are only rounding error, such as that of a bias before a BatchNorm.
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float64)
    floor = 0.1 * max((norm(expected) for _, expected, _ in triples), default=0) + 1e-5
    return all(
        norm(actual - expected) <= tolerance * (norm(expected) + floor) + 2 * norm(nearby - expected)
        for actual, expected, nearby in triples
    )


def _sketch(tensor: Tensor) -> Tensor:
    """A short vector on the CPU. Its norm, and its distance from another tensor's sketch, are about the tensor's."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    whole = len(values) - len(values) % SKETCH_SIZE
    sketch = values[whole:].double()
    if whole:
        rows = values[:whole].view(-1, SKETCH_SIZE)
        height = min(64, 1 + len(rows) // 8)  # of the part that is copied to float64 at a time
        parts = zip(_signs(len(rows), rows.device).double().split(height), rows.split(height))
        sketch = torch.cat([sketch, functools.reduce(torch.add, (signs @ part.double() for signs, part in parts))])
    return sketch.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True)


def _signs(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2, (count,), generator=generator, device="cpu") * 2 - 1).to(device)
