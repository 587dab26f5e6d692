"""Comparing an exported model with the module that it came from."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.base import nested
from torchpipe.base.errors import warn
from torchpipe.export.subject import Subject, resized, sizes

# A last-bit difference before a rounding moves a quantized value by a whole step, and later layers pass that on.
_QUANTIZED_TOLERANCE = 0.05


class ExportError(RuntimeError):
    """A model that could not be exported as asked, or whose export gave other results. Nothing was written."""


def check(
    subject: Subject, run: Callable[[Sequence[Tensor]], Any], axes: list[dict[int, str]], tolerance: float | None
) -> None:
    """Raise unless ``run`` gives the module's outputs, on the sample and at other sizes of each dynamic dimension."""
    for case, repair, inputs, expected in _cases(subject, axes):
        try:
            actual = nested.tensors(run(inputs))
        except Exception as error:
            raise ExportError(f"The exported model fails {case}: {error}\n{repair}") from error
        if len(actual) != len(expected):
            raise ExportError(f"The exported model gives {len(actual)} outputs {case}, not {len(expected)}.\n{repair}")
        for name, got, wanted in zip(subject.output_names, actual, expected):
            if difference := _difference(got, wanted, _tolerance(subject, wanted) if tolerance is None else tolerance):
                raise ExportError(f"The exported model's {name!r} differs {case}: {difference}.\n{repair}")


def _cases(subject: Subject, axes: list[dict[int, str]]) -> Iterator[tuple[str, str, list[Tensor], list[Tensor]]]:
    yield (
        "on the sample",
        "Look for randomness or changing state in the module's eval mode. If this is rounding, raise tolerance=.",
        subject.inputs,
        subject.outputs,
    )
    repair = "The export took this size for a constant. Look for Python code that depends on it, or set dynamic=False."
    for name, size in sizes(subject.example(axes), axes).items():
        refused = []
        # A model may take only multiples of its stride, or no more than its longest position.
        others = sorted({1, size // 2, size + 1, 2 * size if size <= 64 else 1} - {0, size})
        for other in others:
            inputs = resized(subject.inputs, axes, {name: other})
            try:
                expected = nested.tensors(subject.call(inputs))
            except Exception:
                refused.append(other)
            else:
                yield f"at {name}={other}", repair, inputs, expected
        if refused == others:
            warn(f"The module itself fails at {name} sizes {refused}, so the export was checked at {name}={size} only.")


def _tolerance(subject: Subject, output: Tensor) -> float:
    rounding = 10 * torch.finfo(output.dtype).eps if output.is_floating_point() else 0
    return max(rounding, _QUANTIZED_TOLERANCE if subject.quantized else 1e-4)


def _difference(got: Tensor, wanted: Tensor, tolerance: float) -> str:
    if got.shape != wanted.shape:
        return f"its shape is {tuple(got.shape)}, not {tuple(wanted.shape)}"
    got, exact = got.double(), wanted.double()
    finite = exact[exact.isfinite()].abs()
    # Against the largest value, since values near zero keep none of their digits.
    allowed = tolerance * max(float(finite.max()), 1e-2) if wanted.is_floating_point() and len(finite) else 0
    wrong = ~torch.isclose(got, exact, rtol=0, atol=allowed, equal_nan=True)
    return f"by {float((got - exact)[wrong].abs().max()):.3g}, where {allowed:.3g} is allowed" if wrong.any() else ""
