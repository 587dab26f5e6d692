"""Compare a compiled function with the eager one, in dry runs that leave the inputs and the RNG state unchanged."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.utils import rng_state

Kernel = Callable[..., Any]
TOLERANCE = 0.1  # relative to a tensor's norm: the comparison is for gross errors, also in half precision
ROUNDING = 1e-5  # the largest in-place change that may be a rounding error


class Fallback(Exception):
    """Raised where a Step cannot be compiled and has to run eagerly. The message is the fallback reason."""


def first_line(error: BaseException) -> str:
    """The first line of an error's message, for use inside a warning."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def detached(values: Sequence[Any]) -> list[Any]:
    """``values`` with each tensor detached."""
    return [value.detach() if isinstance(value, Tensor) else value for value in values]


def is_strided(value: Any) -> bool:
    """Whether ``value`` is a tensor that is not sparse."""
    return isinstance(value, Tensor) and value.layout is torch.strided


def dry_run(function: Kernel, inputs: Sequence[Any]) -> tuple[Any, dict[int, Tensor]]:
    """Call ``function``, then restore the RNG state and the inputs that it changed, such as running statistics.

    Returns its result, and the difference that it made to each changed input, by index.
    """
    saved = {index: value.detach().clone() for index, value in enumerate(inputs) if is_strided(value)}
    changes: dict[int, Tensor] = {}
    try:
        with rng_state.preserved():
            return function(*inputs), changes
    finally:
        for index, before in saved.items():
            after = inputs[index].data
            if not torch.equal(after, before):
                dtype = torch.promote_types(after.dtype, torch.float64)
                changes[index] = (after.to(dtype) - before.to(dtype)).nan_to_num(0, 0, 0)
                after.copy_(before)


def compare_with_eager(name: str, kernel: Kernel, eager: Kernel, inputs: Sequence[Any], num_outputs: int) -> Any:
    """Return the results of a dry run of ``kernel``. Raise Fallback if they or its writes differ from eager's.

    Both functions return ``num_outputs`` outputs, and then gradients. ``name`` describes the kernel in the message.
    """
    results, changes = dry_run(lambda *args: detached(kernel(*args)), inputs)
    expected, eager_changes = dry_run(lambda *args: detached(eager(*args)), inputs)
    pairs = list(zip(results, expected, strict=True))
    writes = [(changes[index], eager_changes[index]) for index in changes.keys() & eager_changes.keys()]
    # A write that only one side makes is an error, however small it is compared with the other writes.
    one_sided = [(changes | eager_changes)[index] for index in changes.keys() ^ eager_changes.keys()]
    is_close = all(map(_are_close, (pairs[:num_outputs], pairs[num_outputs:], writes)))
    if not is_close or any(change.abs().max() > ROUNDING for change in one_sided):
        raise Fallback(f"{name} gave other results than an eager step")
    return results


def _are_close(pairs: list[tuple[Any, Any]]) -> bool:
    # An eager result that overflowed, as in a GradScaler's first steps, cannot be compared.
    pairs = [(a, b) for a, b in pairs if isinstance(b, Tensor) and b.is_floating_point() and b.isfinite().all()]
    norms = [float(expected.double().norm()) for _, expected in pairs]
    # Some gradients are only rounding error, such as that of a bias before a BatchNorm.
    floor = TOLERANCE * max(norms, default=0) + 1e-6
    errors = [float((actual.double() - expected.double()).norm()) for actual, expected in pairs]
    return all(error <= TOLERANCE * (norm + floor) for error, norm in zip(errors, norms))
