"""Sliding windows over sequences."""

import bisect
import itertools
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchpipe.data.collate import collate, fits_tensor, to_tensor
from torchpipe.data.table import Rows, Table, is_table, map_columns
from torchpipe.utils import nested
from torchpipe.utils.errors import PipelineError, whole_number


class Windows(Dataset[Any]):
    """Every window of ``size`` steps that starts at a multiple of ``stride``. None crosses between two sequences.

    Args:
        series: One sequence or a list of them. A sequence is a tensor or array with time first, or a tuple or
            mapping of such, as inputs and labels, which are cut at the same points.
            A sequence shorter than ``size`` gives no window.
        size: The steps in a window.
        stride: The steps from one window's start to the next.
    """

    def __init__(self, series: Any, size: int, stride: int = 1) -> None:
        self.size, self.stride = whole_number("size", size), whole_number("stride", stride)
        self._tables = [Table(sequence) for sequence in _sequences(series)]
        counts = (max(0, (len(table) - self.size) // self.stride + 1) for table in self._tables)
        self._firsts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"There are {len(self)} windows, so none has the index {index}.")
        index %= len(self)
        number = bisect.bisect_right(self._firsts, index) - 1
        start = (index - self._firsts[number]) * self.stride
        return nested.map_leaves(_as_tensor, self._tables[number][start : start + self.size])

    def _gatherer(self) -> Callable[[Rows], Any]:
        only = self._tables[0] if len(self._tables) == 1 else None
        if only is None or only.numeric_bytes() is None or (gather := only._gatherer()) is None:
            return lambda rows: collate([self[row] for row in rows.tolist()])

        def windows(rows: Rows) -> Any:
            steps = (rows[:, None] * self.stride + np.arange(self.size)).reshape(-1)
            return nested.map_tensors(lambda column: column.unflatten(0, (len(rows), self.size)), gather(steps))

        return windows


def _as_tensor(leaf: Any) -> Any:
    return to_tensor(leaf) if isinstance(leaf, np.ndarray) and fits_tensor(leaf.dtype) else leaf


def _is_many(value: Any) -> bool:
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "O")
    return is_list and not any(isinstance(item, (numbers.Number, str)) for item in value[:1])


def _sequences(series: Any) -> list[Any]:
    if _is_many(series):
        return [np.asarray(sequence) if isinstance(sequence, list) else sequence for sequence in series]
    if not (is_table(series) or isinstance(series, (list, range))):
        raise PipelineError(
            f"Windows needs a tensor or array, or a list of them, not a {type(series).__name__}.",
            "For windows within each item of a Dataset, or of a stream that ends, write Windows(list(source), size). "
            "For windows across documents, write Windows(torch.cat(documents), size) without pack.",
        )
    parts = list(series.values()) if isinstance(series, Mapping) else series if isinstance(series, tuple) else []
    if parts and all(map(_is_many, parts)):  # (list of inputs, list of labels)
        count = len(Table(series))
        return [map_columns(operator.itemgetter(number), series) for number in range(count)]
    return [series]
