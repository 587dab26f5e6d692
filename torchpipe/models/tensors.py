"""Statistics of weights and pruning masks."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchpipe.utils.errors import whole_number

Dims = int | Sequence[int] | None


def _slices(tensor: Tensor, dim: Dims) -> Tensor:
    """Move the dimensions ``dim`` to the front, in that order, and flatten the others into one last dimension."""
    kept = () if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    moved = tensor.detach().movedim(kept, tuple(range(len(kept))))
    return moved.reshape(*moved.shape[: len(kept)], math.prod(moved.shape[len(kept) :]))


def sparsity(tensor: Tensor | Iterable[Tensor], dim: Dims = None) -> Tensor:
    """The fraction of zeros in a tensor, or in several tensors together, such as ``module.parameters()``.

    With ``dim``, there is a fraction for each index of those dimensions: ``dim=0`` gives one per output channel.
    """
    parts = [_slices(part, dim) for part in ([tensor] if isinstance(tensor, Tensor) else tensor)]
    if not parts:
        raise ValueError("There are no tensors to measure.")
    zeros = torch.stack([(part == 0).sum(-1).to(parts[0].device) for part in parts]).sum(0)
    return zeros / sum(part.shape[-1] for part in parts)


def density(tensor: Tensor | Iterable[Tensor], dim: Dims = None) -> Tensor:
    """The fraction of values that are not zero: ``1 - sparsity(tensor, dim)``."""
    return 1 - sparsity(tensor, dim)


def mask_difference(old: Tensor, new: Tensor) -> Tensor:
    """Compare two pruning masks: 1 where only ``new`` keeps a weight, -1 where only ``old`` does, and 0 elsewhere."""
    if old.shape != new.shape:
        raise ValueError(f"The masks must have one shape, not {tuple(old.shape)} and {tuple(new.shape)}.")
    dtype = old.dtype if old.dtype.is_signed else torch.int8
    return (new != 0).to(dtype) - (old != 0).to(dtype)


def sample(tensor: Tensor, size: int, dim: Dims = None, *, generator: torch.Generator | None = None) -> Tensor:
    """Draw ``size`` values of a tensor, with replacement: overall, or for each index of the dimensions ``dim``."""
    slices = _slices(tensor, dim)
    if not slices.shape[-1]:
        raise ValueError(f"A tensor of shape {tuple(tensor.shape)} has no values to draw.")
    shape = (*slices.shape[:-1], whole_number("size", size))
    device = tensor.device if generator is None else generator.device
    picks = torch.randint(slices.shape[-1], shape, generator=generator, device=device)
    return slices.gather(-1, picks.to(tensor.device))
