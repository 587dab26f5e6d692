"""Comparing an exported model with the module that it came from."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.export.subject import Subject, resized, sizes
from torchpipe.utils import nested

# A last-bit difference before a rounding moves a quantized value by a whole step, and later layers pass that on.
_QUANTIZED_TOLERANCE = 0.05


class ExportError(RuntimeError):
    """A model that could not be exported as asked, or whose export gave other results. Nothing was written."""


def check(
    subject: Subject, run: Callable[[Sequence[Tensor]], Any], axes: list[dict[int, str]], tolerance: float | None
) -> None:
    """Raise unless ``run`` gives the module's outputs, on the sample, on other values and at other dynamic sizes."""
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
    if any(tensor.is_floating_point() for tensor in subject.inputs):
        inputs = [tensor / 2 if tensor.is_floating_point() else tensor for tensor in subject.inputs]
        repair = "The export took values of the sample for constants. If this is rounding, raise tolerance=."
        if (expected := _expected(subject, inputs)) is not None:
            yield "on half the sample's values", repair, inputs, expected
    repair = "The export took this size for a constant. Look for Python code that depends on it, or set dynamic=False."
    for name, size in sizes(subject.example(axes), axes).items():
        is_checked = False
        # A model may take only multiples of its stride, or no more than its longest position.
        for other in sorted({1, size // 2, size + 1, 2 * size} - {0, size}):
            if other == 2 * size > 128 and is_checked:
                break  # it takes much memory
            inputs = resized(subject.inputs, axes, {name: other})
            if (expected := _expected(subject, inputs)) is not None:
                is_checked = True
                yield f"at {name}={other}", repair, inputs, expected


def _expected(subject: Subject, inputs: list[Tensor]) -> list[Tensor] | None:
    """None where the module itself fails, so that its export may too."""
    try:
        return nested.tensors(subject.call(inputs))
    except Exception:
        return None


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
