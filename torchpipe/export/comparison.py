"""Compare an exported model's outputs with the original module's."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.export.model_copy import ModelCopy
from torchpipe.utils import nested

# A tiny difference before rounding can move a quantized value by a whole step, which later layers propagate.
_QUANTIZED_TOLERANCE = 0.05


class ExportError(RuntimeError):
    """The model could not be exported as requested, or the export gave different outputs. Nothing was written."""


@contextlib.contextmanager
def explained(message: str) -> Iterator[None]:
    """Turn a failure of torch's exporter into an ExportError, which has that failure as its cause."""
    try:
        yield
    except (OSError, ExportError):
        raise
    except Exception as error:
        raise ExportError(message) from error


def check_outputs(model: ModelCopy, run: Callable[[Sequence[Tensor]], Any], tolerance: float | None) -> None:
    """Raise unless ``run`` gives the module's outputs, on the sample, on other values and at other dynamic sizes."""
    for case, repair, inputs, expected in _cases(model):
        try:
            actual = nested.tensors(run(inputs))
        except Exception as error:
            raise ExportError(f"The exported model fails {case}: {error}\n{repair}") from error
        if len(actual) != len(expected):
            raise ExportError(f"The exported model gives {len(actual)} outputs {case}, not {len(expected)}.\n{repair}")
        for name, output, reference in zip(model.output_names, actual, expected):
            allowed = _tolerance(model, reference) if tolerance is None else tolerance
            if difference := _difference(output, reference, allowed):
                raise ExportError(f"The exported model's {name!r} differs {case}: {difference}.\n{repair}")


def _cases(model: ModelCopy) -> Iterator[tuple[str, str, list[Tensor], list[Tensor]]]:
    """Yield each test case as ``(description, repair hint, inputs, expected outputs)``."""
    repair = "Look for randomness or changing state in the module's eval mode. If this is rounding, raise tolerance=."
    yield "on the sample", repair, model.inputs, model.outputs
    if any(tensor.is_floating_point() for tensor in model.inputs):
        inputs = [tensor / 2 if tensor.is_floating_point() else tensor for tensor in model.inputs]
        repair = "The export stored values of the sample as constants. If this is rounding, raise tolerance=."
        if (expected := _expected(model, inputs)) is not None:
            yield "on half the sample's values", repair, inputs, expected
    repair = "The export stored this size as a constant. Look for Python code that depends on it, or set dynamic=False."
    for name, size in model.sizes.items():
        is_checked = False
        # Try several sizes: a model may accept only multiples of its stride, or have a maximum sequence length.
        for other in sorted({1, size // 2, size + 1, 2 * size} - {0, size}):
            if other == 2 * size > 128 and is_checked:
                break  # doubling a large size takes too much memory
            inputs = model.resized({name: other})
            if (expected := _expected(model, inputs)) is not None:
                is_checked = True
                yield f"at {name}={other}", repair, inputs, expected


def _expected(model: ModelCopy, inputs: list[Tensor]) -> list[Tensor] | None:
    """The original module's outputs, or None if it fails on these inputs. The export may then fail too."""
    try:
        return nested.tensors(model.call(inputs))
    except Exception:
        return None


def _tolerance(model: ModelCopy, output: Tensor) -> float:
    rounding = 10 * torch.finfo(output.dtype).eps if output.is_floating_point() else 0
    return max(rounding, _QUANTIZED_TOLERANCE if model.quantized else 1e-4)


def _difference(actual: Tensor, reference: Tensor, tolerance: float) -> str:
    """Describe how two outputs differ, or return an empty string if they agree."""
    if actual.shape != reference.shape:
        return f"its shape is {tuple(actual.shape)}, not {tuple(reference.shape)}"
    actual, exact = actual.double(), reference.double()
    finite = exact[exact.isfinite()].abs()
    # The tolerance is relative to the largest value, because values near zero have large relative errors.
    allowed = tolerance * max(float(finite.max()), 1e-2) if reference.is_floating_point() and len(finite) else 0
    wrong = ~torch.isclose(actual, exact, rtol=0, atol=allowed, equal_nan=True)
    return f"by {float((actual - exact)[wrong].abs().max()):.3g}, where {allowed:.3g} is allowed" if wrong.any() else ""
