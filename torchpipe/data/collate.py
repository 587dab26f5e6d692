"""Collating samples into a batch."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from torchpipe.utils import nested


class UnevenSamples(ValueError):
    """Samples that cannot be stacked, because they differ in shape or in their fields."""


def fits_tensor(dtype: np.dtype[Any]) -> bool:
    """Whether torch has an equivalent of this NumPy dtype."""
    return dtype.kind in "biufc" and dtype.char not in "gG"


def to_tensor(array: Any) -> Tensor:
    """Convert an array to a tensor of the same dtype, sharing its memory where possible."""
    plain = np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A", "E"])
    if min(plain.strides, default=0) < 0:  # reversed along a size of 1, which NumPy still calls contiguous
        plain = plain.copy()
    return torch.from_numpy(plain.view(plain.dtype.str))  # torch knows only one of the two names of uint64


def collate(samples: Sequence[Any]) -> Any:
    """Stack tensors, arrays, numbers and lists of numbers field by field. Anything else becomes a list."""
    return _join(samples, _stack)


def collate_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return what ``collate`` would make of the rows of these columns. A column that is a tensor stays as it is."""

    def joined(name: str, column: Any) -> Any:
        if isinstance(column, np.ndarray) and fits_tensor(column.dtype):
            return to_tensor(column)
        return column if isinstance(column, Tensor) else _join(list(column), _stack, name, 1)

    return {name: joined(name, column) for name, column in columns.items()}


def pad_collate(samples: Sequence[Any], value: float | Mapping[str, float] = 0, *, lengths: bool = False) -> Any:
    """Join samples of different lengths, padding each field at the end to the batch's longest.

    Give it to a Feed as ``collate=pad_collate``, or with :func:`functools.partial` to set the options.

    Args:
        samples: Tensors, arrays or lists of numbers, or tuples or mappings of them.
        value: What to pad with. A mapping gives it by key, such as ``{"labels": -100}``; other keys get 0.
            A field whose dtype cannot hold it, as uint8 cannot hold -100, becomes int64, or float32 for a fraction.
        lengths: Return ``(batch, lengths)``, with each sample's length in its first padded field. The lengths stay
            on the CPU when the batch moves, since ``pack_padded_sequence`` takes them there.
    """
    found: list[list[int]] = []

    def pad(tensors: list[Tensor], key: Any) -> Tensor:
        if len({tensor.ndim for tensor in tensors}) > 1 or not tensors[0].ndim:
            return _stack(tensors, key)
        found.append([len(tensor) for tensor in tensors])
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors))]
        fill = value.get(key, 0) if isinstance(value, Mapping) else value
        # An empty list has no dtype of its own.
        kinds = [tensor.dtype for tensor in tensors if tensor.numel()] or [tensors[0].dtype]
        dtype = next(
            (kind for kind in kinds if kind.is_floating_point), kinds[0] if len({*kinds}) == 1 else torch.int64
        )
        padded = tensors[0].new_full((len(tensors), *shape), fill, dtype=nested.dtype_holding(fill, dtype))
        for row, tensor in zip(padded, tensors):
            row[tuple(map(slice, tensor.shape))] = tensor
        return padded

    batch = _join(samples, pad)
    if not lengths:
        return batch
    if not found:
        raise ValueError("pad_collate(lengths=True) found no sequence in these samples.")
    return nested.Padded(batch, torch.tensor(found[0], device="cpu"))


def _join(values: Sequence[Any], stack: Callable[[list[Tensor], Any], Tensor], key: Any = None, depth: int = 0) -> Any:
    first = values[0]
    kinds = set(map(type, values))
    if kinds == {Tensor}:
        return stack(list(values), key)
    if kinds == {int} and (array := np.array(values)).dtype == np.int64:  # the usual label
        return torch.from_numpy(array)
    if depth >= nested.MAX_DEPTH:
        nested.leaves(first)  # raises the usual error
    if kinds == {tuple} and len(set(map(len, values))) == 1:  # the usual sample, without the cost of the general case
        return tuple([_join(column, stack, key, depth + 1) for column in zip(*values)])
    if all(map(_is_number, kinds)):
        return to_tensor(np.array(values))
    if _is_numeric(first) and all(map(_is_numeric, values)):
        return stack([value if isinstance(value, Tensor) else _from_numbers(value) for value in values], key)
    fields = [_fields(value) for value in values]
    if not fields[0]:
        return list(values)
    for other in fields:
        if other.keys() != fields[0].keys():
            raise UnevenSamples(
                f"Samples in one batch have different fields: {list(fields[0])} and {list(other)}. "
                "Give all the same ones, or write a collate= function; collate=list keeps them apart."
            )
    inner = [key if isinstance(first, (tuple, list)) else name for name in fields[0]]
    joined = [_join([each[name] for each in fields], stack, at, depth + 1) for name, at in zip(fields[0], inner)]
    return nested.rebuild(first, joined)


def _is_number(kind: type) -> bool:
    """NumPy calls a duration a number, but no tensor holds one."""
    return issubclass(kind, (numbers.Number, np.bool_)) and not issubclass(kind, np.timedelta64)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        while isinstance(value, list) and value and isinstance(value[0], list) and value[0] is not value:
            value = value[0]
        return all(map(_is_number, set(map(type, value))))
    if isinstance(value, (np.ndarray, np.generic)):
        return fits_tensor(value.dtype)
    return isinstance(value, (Tensor, numbers.Number))


def _from_numbers(value: Any) -> Tensor:
    return to_tensor(np.zeros(0, np.int64) if isinstance(value, list) and not value else np.asarray(value))


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return {}
    return nested.parts_of(value) or {}


def _stack(tensors: list[Tensor], key: Any) -> Tensor:
    try:
        # In a worker, default_collate stacks straight into shared memory. It also refuses sparse tensors.
        is_plain = get_worker_info() is None and tensors[0].layout is torch.strided and not tensors[0].is_nested
        stacked: Tensor = torch.stack(tensors) if is_plain else default_collate(tensors)
    except RuntimeError:
        other = next((tensor for tensor in tensors if tensor.shape != tensors[0].shape), None)
        if other is None:
            raise
        raise UnevenSamples(
            f"Samples in one batch have different shapes{'' if key is None else f' under {key!r}'}: "
            f"{tuple(tensors[0].shape)} and {tuple(other.shape)}. Give images one size= or resize them in the "
            "transform; pad sequences with collate=tp.data.pad_collate; or keep them apart with collate=list."
        ) from None
    return stacked
