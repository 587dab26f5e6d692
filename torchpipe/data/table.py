"""Table: tensors and arrays as a source, read with one gather per column per batch. Also tests for kinds of source."""

import itertools
import os
from collections.abc import Callable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from torchpipe.data import hugging_face
from torchpipe.data.collate import collate, collate_columns, fits_tensor, to_tensor
from torchpipe.utils import nested
from torchpipe.utils.devices import upload
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import copied

Rows = NDArray[np.int64]


def is_array(value: Any) -> bool:
    """Whether ``value`` is a tensor, an array, a SciPy sparse matrix, or a pandas Series, Index or DataFrame."""
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim > 0
    return is_sparse_matrix(value) or (hasattr(type(value), "to_numpy") and hasattr(value, "shape"))


def is_sparse_matrix(value: Any) -> bool:
    return hasattr(type(value), "tocsr")


def is_feed(value: Any) -> bool:
    """``isinstance(value, Feed)``, for the modules that feed.py imports."""
    return any(kind.__module__ == "torchpipe.data.feed" for kind in type(value).__mro__)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def defining_class(value: Any, method: str) -> type | None:
    """The class from which ``value`` inherits ``method``."""
    return next((kind for kind in type(value).__mro__ if method in vars(kind)), None)


def is_indexed(value: Any) -> bool:
    """Whether ``value`` is map-style: it has a length, and its items have integer indices."""
    kind = type(value)
    if issubclass(kind, (str, bytes, os.PathLike, Mapping, IterableDataset)) or getattr(value, "ndim", 1) == 0:
        return False
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__")


def is_table(value: Any) -> bool:
    """Whether ``value`` is an array, or a tuple or mapping of columns, and not a sequence of samples."""
    return is_array(value) or (isinstance(value, (tuple, Mapping)) and _holds_columns(value))


def _holds_columns(value: Any) -> bool:
    return all(is_indexed(part) or is_sparse_matrix(part) for part in _parts(value))


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the leaves of nested tuples and mappings. An empty container gives None, which is not a column."""
    if depth > nested.MAX_DEPTH:
        raise PipelineError(
            f"This source's columns are nested more than {nested.MAX_DEPTH} deep, or contain themselves.",
            "Give them as one flat tuple or mapping.",
        )
    if is_sparse_matrix(value) or not isinstance(value, (tuple, Mapping)):
        yield value
    elif not value:
        yield None
    else:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(part, depth + 1)


def with_iterators_read(source: Any) -> Any:
    """Read columns that are iterators, as in ``(generator, labels)``, into lists. Return other sources unchanged."""
    if not isinstance(source, (tuple, Mapping)):
        return source
    lazy = (Iterator, KeysView, ValuesView)
    sized = []
    has_iterators = False
    for part in _parts(source):
        if isinstance(part, lazy):
            has_iterators = True
        elif is_indexed(part) or is_sparse_matrix(part):
            sized.append(part)
        else:
            return source
    if not has_iterators:
        return source
    if not sized:
        raise PipelineError("All of this source's columns are iterators.", "Give their samples as zip(*columns).")
    # One extra item is enough to show a mismatch of lengths, and an endless iterator is not read forever.
    most = len(_as_column(sized[0])) + 1
    return map_columns(lambda part: list(itertools.islice(part, most)) if isinstance(part, lazy) else part, source)


def cpu_tensors(columns: Any) -> tuple[Tensor, ...]:
    """Return ``columns`` if it is a plain tuple of CPU tensors, and else an empty tuple."""
    is_plain = type(columns) is tuple and all(type(column) is Tensor and column.is_cpu for column in columns)
    return columns if is_plain else ()


def as_table(source: Any) -> "Table | None":
    """Wrap a source that holds columns in a Table. Return None for any other source."""
    if type(source) is TensorDataset:
        return Table(tuple(source.tensors))
    return Table(source) if is_table(source) else None


def map_columns(fn: Callable[[Any], Any], columns: Any) -> Any:
    """Apply ``fn`` to each column. Unlike in a batch, a list here is one column and not a container."""
    if type(columns) is tuple:
        return tuple([map_columns(fn, part) for part in columns])
    if isinstance(columns, (tuple, Mapping)) and not is_sparse_matrix(columns):  # a DOK matrix is a dict
        parts = columns.values() if isinstance(columns, Mapping) else columns
        return nested.rebuild(columns, [map_columns(fn, part) for part in parts])
    return fn(columns)


class SparseRows:
    """A SciPy sparse matrix as a column. Only the rows that are read become dense."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix.tocsr()

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def __getitem__(self, rows: Any) -> Any:
        return self.matrix[[rows]].toarray()[0] if isinstance(rows, (int, np.integer)) else self.matrix[rows].toarray()


class Table:
    """Columns of one length, in any nesting of tuples and mappings. Nothing is copied until it is read."""

    def __init__(self, columns: Any) -> None:
        self.columns = map_columns(_as_column, columns)
        self.flat: list[Any] = []
        map_columns(self.flat.append, self.columns)
        self._length = len(self.flat[0])
        for column in self.flat:
            if len(column) != self._length:
                raise PipelineError(
                    f"The source's columns have different lengths: {self._length} and {len(column)}. "
                    "Each needs one row per sample. If these are samples and not columns, give them as a list."
                )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int | slice) -> Any:
        return map_columns(lambda column: _copy_of_row(column, row), self.columns)

    def _gatherer(self) -> Callable[[Any], Any] | None:
        if not all(isinstance(column, Tensor) or _is_regular(column) for column in self.flat):
            return None
        columns = self.columns
        if cpu_tensors(columns):
            # The usual source skips `map_columns`, which takes microseconds.
            def gather(rows: Rows) -> tuple[Tensor, ...]:
                index = torch.from_numpy(rows)
                return tuple([column.index_select(0, index) for column in columns])

            return gather
        devices = {column.device for column in self.flat if isinstance(column, Tensor)}

        def gather_anywhere(rows: Rows | Tensor) -> Any:
            indices = {device: _index_on(device, rows) for device in devices}
            return map_columns(lambda column: _take(column, rows, indices), columns)

        return gather_anywhere

    @property
    def device(self) -> torch.device:
        """The device of all columns, or the CPU if they are on different devices."""
        devices = {column.device if isinstance(column, Tensor) else torch.device("cpu") for column in self.flat}
        return devices.pop() if len(devices) == 1 else torch.device("cpu")

    def numeric_bytes(self) -> int | None:
        """The size of all columns, if each of them can be a tensor."""
        if all(isinstance(c, Tensor) or (isinstance(c, np.ndarray) and fits_tensor(c.dtype)) for c in self.flat):
            return sum(column.nbytes for column in self.flat)
        return None

    def to(self, device: torch.device) -> "Table":
        return Table(map_columns(lambda c: (c if isinstance(c, Tensor) else to_tensor(c)).to(device), self.columns))


def gatherer(source: Any) -> Callable[[Any], Any] | None:
    """The function from row indices to a whole batch, if the source has that fast path. It draws no random numbers."""
    # A subclass with its own __getitem__ must not inherit its parent's fast path.
    owner = defining_class(source, "__getitem__")
    if owner is Subset and (inner := gatherer(source.dataset)) is not None:
        indices = np.array(source.indices, np.int64)
        indices = np.where(indices < 0, indices + len(source.dataset), indices)
        return lambda rows: inner(indices[rows])
    if hugging_face.is_dataset(source) and hugging_face.gives_columns(source):
        return lambda rows: collate_columns(source[rows.tolist()])
    if owner is TensorDataset:
        return Table(tuple(source.tensors))._gatherer()
    return source._gatherer() if owner is not None and "_gatherer" in vars(owner) else None


def _as_column(column: Any) -> Any:
    if is_sparse_matrix(column):
        return SparseRows(column)
    if isinstance(column, (np.matrix, np.ma.MaskedArray)):  # a row of the first would keep two dimensions
        if np.ma.is_masked(column):
            raise PipelineError("A tensor cannot hold this array's mask.", "Write array.filled(value).")
        return np.asarray(column)
    if is_array(column) and not isinstance(column, (Tensor, np.ndarray)):
        array = column.to_numpy()
        if array.ndim > 1 and array.dtype.kind == "O":
            raise PipelineError(
                "This DataFrame's columns have no numeric dtype in common.",
                'Write pandas.get_dummies(frame).astype("float32") before you split it, to one-hot encode categories '
                "and strings. Or write dict(frame), whose batches map each name to its column, with strings in lists.",
            )
        return array
    if isinstance(column, (list, range)):
        are_numbers = all(issubclass(kind, (int, float, np.number)) for kind in set(map(type, column)))
        return np.asarray(column) if are_numbers else column
    return column


def _is_regular(column: Any) -> bool:
    return isinstance(column, SparseRows) or (isinstance(column, np.ndarray) and column.dtype.kind != "O")


def _copy_of_row(column: Any, row: int | slice) -> Any:
    item = column[row]
    if isinstance(item, np.ndarray) and fits_tensor(item.dtype):
        return np.array(item, item.dtype.newbyteorder("="), order="C")
    return copied(item)


def _index_on(device: torch.device, rows: Rows | Tensor) -> Tensor:
    """Row indices as a tensor on ``device``. Indices that are already a tensor are already there."""
    return rows if isinstance(rows, Tensor) else upload(torch.from_numpy(rows), device)


def _take(column: Any, rows: Any, indices: Mapping[torch.device, Tensor]) -> Any:
    if isinstance(column, Tensor):
        return column.index_select(0, indices[column.device])
    taken = column[rows]
    return to_tensor(taken) if fits_tensor(taken.dtype) else collate(list(taken))
