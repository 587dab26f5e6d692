"""Joining the batches of a pass, part by part."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.utils.batches import holds_samples
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import dtype_holding, rebuild

Padding = Callable[[Tensor], float]
"""Gives the value to pad a tensor with."""


def joined(parts: list[Any], sizes: list[int | None], padding: Padding | None = None) -> Any:
    """Join ``parts``, the outputs of the batches. ``sizes`` has each batch's number of samples, where that is known."""
    last = parts[-1]  # batches from before a restart may have lost their class
    if last is None:
        return None
    if isinstance(last, Tensor):
        return _joined_tensors([torch.atleast_1d(part) for part in parts], sizes, padding)
    if isinstance(last, np.ndarray):
        return _joined_arrays([np.atleast_1d(part) for part in parts], sizes, padding)
    if isinstance(last, Mapping):
        return rebuild(last, [joined([part[key] for part in parts], sizes, padding) for key in last])
    if not isinstance(last, (tuple, list)):
        return torch.tensor(np.array(parts)) if isinstance(last, numbers.Real) else parts
    if _are_samples(parts, sizes):
        return [sample for part in parts for sample in part]
    fields = [joined(list(column), sizes, padding) for column in zip(*parts, strict=True)]
    return tuple(fields) if isinstance(last, list) else rebuild(last, fields)


def _are_samples(parts: list[Any], sizes: list[int | None]) -> bool:
    if any(isinstance(part, tuple) for part in parts):
        return all(type(item) is str for part in parts for item in part) and any(parts)
    if len(set(map(len, parts))) > 1 or not any(sizes):
        return True
    readings = {holds_samples(part, size) for part, size in zip(parts, sizes) if size}
    if readings == {None}:
        raise PipelineError(
            f"Each batch of {len(parts[0])} samples gave a list of {len(parts[0])} tensors, each with that many rows. "
            "They could be the samples, or several outputs.",
            "Return several outputs as a tuple, or choose another batch size.",
        )
    return True in readings


def _dimension_of_samples(shapes: list[tuple[int, ...]], sizes: list[int | None]) -> int:
    """The batch dimension: the first, unless the samples plainly lie along the second, as in an RNN's state."""
    known = [(shape, size) for shape, size in zip(shapes, sizes) if size is not None]
    if len(shapes) < 2 or all(shape[0] == size for shape, size in known):
        return 0
    if not all(shape[1:2] == (size,) for shape, size in known):
        return 0
    if len({size for _, size in known}) > 1:
        return 1
    # With batches of one size, the second dimension may match by chance, and the first hold each sample's tokens.
    shape, size = known[0]
    if len({each[0] for each in shapes}) > 1 or (len(shape) == 2 and size and shape[0] % size == 0):
        return 0
    if size and shape[0] % size:
        return 1
    if size == 1:
        return 0  # each sample's own rows, as in (rows, 1, height, width), or the layers of its state
    raise PipelineError(
        f"Each batch of {size} samples gave a tensor of shape {shape}, whose samples could lie along either of its "
        "first two dimensions.",
        "Return it with the samples first, or choose another batch size.",
    )


def _joined_tensors(parts: list[Tensor], sizes: list[int | None], padding: Padding | None) -> Tensor:
    dim = _dimension_of_samples([tuple(part.shape) for part in parts], sizes)
    parts = [part.movedim(dim, 0) for part in parts]
    shapes = {tuple(part.shape[1:]) for part in parts}
    if len(shapes) == 1:
        return torch.cat([part.movedim(0, dim) for part in parts], dim)
    if padding is None or len(set(map(len, shapes))) > 1:
        raise _ragged(shapes)
    shape, fill = (sum(map(len, parts)), *map(max, zip(*shapes))), padding(parts[0])
    whole = parts[0].new_full(shape, fill, dtype=dtype_holding(fill, parts[0].dtype))
    for rows, part in zip(whole.split(list(map(len, parts))), parts):
        rows[tuple(map(slice, part.shape))] = part
    return whole.movedim(0, dim)


def _joined_arrays(parts: list[Any], sizes: list[int | None], padding: Padding | None) -> Any:
    if parts[0].dtype.kind in "biufc":
        return _joined_tensors(
            [torch.from_numpy(np.array(part, part.dtype.newbyteorder("="))) for part in parts], sizes, padding
        ).numpy()
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise _ragged(shapes)
    return np.concatenate(parts)


def _ragged(shapes: set[tuple[int, ...]]) -> PipelineError:
    problem = f"The batches cannot be joined, since their samples differ in shape: {sorted(shapes)[:3]}."
    return PipelineError(
        problem,
        "Pass pad=0 to tp.Collect or tp.predict, or keep the samples apart: with stream=True in predict, "
        "or with ... ** list ** tp.Collect().",
    )
