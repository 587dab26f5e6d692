"""Checksums of the data's columns, with which a resume detects that the data is not what the run began with.

Rows are sampled, so the cost does not grow with the data.
No sample is loaded: a dataset counts by the attributes and variables that its loading code reads and does not change.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from torchpipe.data import hugging_face
from torchpipe.data.feed import Feed
from torchpipe.data.introspection import methods_from, name_use
from torchpipe.data.table import Table, cpu_tensors, is_array, is_indexed, is_sparse_matrix, length_of
from torchpipe.distributed import ranks
from torchpipe.state import reach
from torchpipe.utils.state_dicts import has_state, is_sharded
from torchpipe.utils.user_code import is_built_in, is_users

_MAX_NUMBERS = 1 << 15  # about this many are read from one column
_RUNS = 64  # in this many runs of consecutive rows, since a memory-mapped file is read by pages
_FEW = 32
_MAX_SORTED_KEYS = 10_000
_MAX_DEPTH = 8
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "set_epoch")
_NUMPY_DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool}
_SCALARS = (int, float, np.number, np.bool_)
# The (path, checksum) of columns that runs in this process have changed, as those runs left them.
# A later run, as from a notebook cell, gets the changed column in a new Feed, and must not take that for an edit.
# Lists cannot be weakly referenced, so this cannot be tied to the data. It is bounded, and holds only short strings.
_changed_by_runs: collections.deque[tuple[str, str]] = collections.deque(maxlen=1024)


class DataDescription:
    """The checksums of a Feed's columns, without the columns that the run changes, such as a replay buffer."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        # No column of a tuple of tensors can be replaced, so one walk is enough.
        is_fixed = cpu_tensors(feed._settings.columns) and not feed._settings.samplers
        self._columns = list(_columns(feed, "", {})) if is_fixed else None
        self._initial = describe(feed, self._columns)
        self._is_stored = False
        self.checksums = dict(entry for entry in self._initial.items() if entry not in _changed_by_runs)

    def unchanged(self) -> dict[str, str]:
        """The checksums of the columns that the run has never been seen to change."""
        self._is_stored = True
        self._drop_changed()
        return dict(self.checksums)

    def _drop_changed(self) -> dict[str, str]:
        """Remove the columns that have changed from ``checksums``. Return the current checksums of all columns."""
        now = describe(self._feed, self._columns)
        for path in [path for path, checksum in self.checksums.items() if now.get(path) != checksum]:
            del self.checksums[path]
        return now

    def end_run(self) -> None:
        """Remember the changed columns for later runs in this process, which may resume from this run's state."""
        if self._is_stored:
            _changed_by_runs.extend(self._drop_changed().items() - self._initial.items() - set(_changed_by_runs))


def describe(data: Any, columns: Iterable[tuple[str, Any]] | None = None) -> dict[str, str]:
    """A checksum of each column, list of files and list of indices in ``data``, by path. ``columns`` skips the walk."""
    checksums = {}
    for path, column in _columns(data, "", {}) if columns is None else columns:
        with contextlib.suppress(Exception):  # an unreadable column is not compared, and must not stop a run
            checksums[path.lstrip(".")] = column_checksum(column)
    return checksums


def _columns(value: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each column that is reachable from ``value``, with its path."""
    if id(value) in seen or isinstance(value, (str, bytes, torch.nn.Module)) or hugging_face.is_stream(value):
        return
    seen[id(value)] = value
    name = path if path and not path.endswith(".") else f"{path}samples"
    if isinstance(value, (Feed, DataLoader)):
        parts = _parts_of_loader(value, path.rstrip("."))
    elif isinstance(value, Table):
        parts = [(name, value.columns)]
    elif hugging_face.is_dataset(value):
        yield name, [len(value), *value.with_format("arrow")[_rows(len(value), _FEW).tolist()].to_pylist()]
        return
    elif is_array(value) or (isinstance(value, (list, tuple, range)) and not _holds_columns(value)):
        if len(value.shape if is_sparse_matrix(value) else value):
            yield name, value
        return
    elif isinstance(value, (list, tuple)):
        parts = [(f"{name}[{row}]", value[row]) for row in _rows(len(value), _FEW)]
    elif isinstance(value, (dict, collections.UserDict)):
        parts = [(f"{name}[{key!r}]", part) for key, part in value.items() if isinstance(key, (str, int))]
    elif isinstance(value, (Dataset, Sampler)) or is_indexed(value) or hasattr(type(value), "__iter__"):
        parts = [(f"{path.rstrip('.')}.{key}", part) for key, part in _attributes(value)]
    else:
        return
    for inner, part in parts:
        with contextlib.suppress(Exception):
            yield from _columns(part, inner, seen)


def _holds_columns(value: Any) -> bool:
    """Whether a list or tuple holds datasets or columns, and not samples."""
    if len(value) and isinstance(value[0], (Dataset, Feed, DataLoader, Table)):
        return True
    are_columns = (is_array(part) or isinstance(part, (list, tuple, dict)) or is_indexed(part) for part in value)
    return isinstance(value, tuple) and len(value) <= _FEW and any(are_columns)


def _parts_of_loader(loader: Any, path: str) -> list[tuple[str, Any]]:
    owner = loader._settings if isinstance(loader, Feed) else loader
    source = owner.source if isinstance(loader, Feed) else loader.dataset
    if isinstance(loader, Feed):
        if owner.sharded and not isinstance(source, Feed):  # comparable only with the same shard
            path = "{}.rank {} of {}".format(path, *owner.place)
        if isinstance(source, Mapping):
            return [(f"{path}.{key}", member) for key, member in source.items()]
        source = source if owner.columns is None else owner.columns
    batch_sampler = owner.batch_sampler if owner.batch_size is None else None  # not one that a DataLoader has made
    return [(f"{path}.", source), (f"{path}.sampler", owner.sampler), (f"{path}.batch_sampler", batch_sampler)]


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    """What loading reads in a dataset or sampler and in its variables, if neither loading nor a resume changes it."""
    kind = type(owner)
    use = name_use(functions := methods_from(kind, _LOADING_METHODS))
    restored = name_use(methods_from(kind, ["state_dict", "load_state_dict"] if has_state(owner) else [])).named
    if not restored.isdisjoint(("__dict__", "vars", "getattr", "setattr")):
        return
    count = (length_of(owner) if is_indexed(owner) else None) or sys.maxsize
    kept = use.named - use.assigned - use.changed - restored
    values = {name: value for name, value in reach.attributes(owner).items() if name in kept}
    for function in filter(is_users, functions):
        values |= {f"{function.__name__}().{name}": value for name, value in reach.variables(function).items()}
    # A number counts if it says how the data is cut. Others may be a transform's settings, or say how to read files.
    sizes = name_use(methods_from(kind, ["__len__"])).named
    for name, value in values.items():
        if isinstance(value, _SCALARS):
            if name in sizes or (type(value) is int and is_built_in(kind)):
                yield name + f" on {ranks.world_size()} processes" * (ranks.world_size() > 1), [value]
        elif not isinstance(value, (dict, collections.UserDict)):
            yield name, value
        elif len(value) <= min(count - 1, 8 * _FEW):  # columns, perhaps among settings
            yield name, {key: part for key, part in value.items() if is_indexed(part) and len(part) >= count}
        elif count <= len(value) <= _MAX_SORTED_KEYS and {type(key) for key in value} in ({str}, {int}):
            yield name, [(key, value[key]) for key in sorted(value)]


def _runs(length: int, most: int) -> list[slice]:
    """Slices that cover at most ``most`` rows, spread from the first row to the last."""
    if length <= most:
        return [slice(0, length)]
    runs = min(_RUNS, most)
    starts = (run * (length - most // runs) // max(1, runs - 1) for run in range(runs))
    return [slice(start, start + most // runs) for start in starts]


@functools.lru_cache(maxsize=16)
def _rows(length: int, most: int) -> Any:
    return np.concatenate([np.arange(run.start, run.stop) for run in _runs(length, most)])


def column_checksum(column: Any) -> str:
    fields: dict[str, list[Any]] = collections.defaultdict(list)
    _flatten(column, "", _MAX_NUMBERS, fields)
    digest = hashlib.blake2b(digest_size=6)
    for field, leaves in sorted(fields.items()):
        # The common folder of a field's file names is left out, so that moving the folder changes nothing.
        texts = [leaf for leaf in leaves if isinstance(leaf, str) and leaf]
        cut = os.path.commonprefix(texts).rfind(os.sep) + 1  # noqa: RUF071
        digest.update(ascii((field, [leaf[cut:] if isinstance(leaf, str) else leaf for leaf in leaves])).encode())
    return digest.hexdigest()


def _flatten(value: Any, field: str, budget: int, fields: dict[str, list[Any]]) -> None:
    """Add about ``budget`` of the numbers in ``value`` to ``fields``, as plain values."""
    if type(value) is tuple and len(value) <= _FEW and field.count("/") <= _MAX_DEPTH:  # the usual batch or sample
        for number, part in enumerate(value):
            _flatten(part, f"{field}/{number}", budget, fields)
    elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OUTV"):
        fields[field].append((tuple(value.shape), _hash_if_bytes(_sampled(value, budget))))
    elif isinstance(value, (str, os.PathLike)):
        fields[field].append(str(os.fspath(value))[:4096])
    elif isinstance(value, (bytes, *_SCALARS)):
        fields[field].append(value.item() if isinstance(value, np.generic) else _hash_if_bytes(value))
    elif field.count("/") > _MAX_DEPTH:
        return
    elif is_sparse_matrix(value):
        rows = value.tocsr()
        _flatten((value.shape, rows.indptr, rows.indices, rows.data), field, budget, fields)
    elif is_array(value) and hasattr(value, "to_numpy"):
        rows = getattr(value, "iloc", value)[_rows(len(value), budget // _FEW or 1)]
        parts = [part for _, part in rows.items()] if hasattr(rows, "items") and rows.ndim > 1 else [rows]
        for number, part in enumerate([[len(value)], *(part.to_numpy() for part in parts[: 8 * _FEW])]):
            _flatten(part, f"{field}/{number}", budget, fields)
    elif isinstance(value, (list, range)) or (isinstance(value, (tuple, np.ndarray)) and _is_rows(value)):
        _flatten_rows(value, field, budget, fields)
    elif isinstance(value, (tuple, Mapping)) or dataclasses.is_dataclass(type(value)):
        items = enumerate(value) if isinstance(value, tuple) else value.items() if isinstance(value, Mapping) else None
        for key, part in itertools.islice(items or reach.attributes(value).items(), 8 * _FEW):
            if isinstance(key, (str, int)):
                _flatten(part, f"{field}/{key}", budget, fields)


def _is_rows(value: Any) -> bool:
    return len(value) > _FEW if isinstance(value, tuple) else value.ndim > 0


def _flatten_rows(rows: Any, field: str, budget: int, fields: dict[str, list[Any]]) -> None:
    if len(rows) and isinstance(rows[0], _SCALARS):
        numbers = list(itertools.chain.from_iterable(rows[run] for run in _runs(len(rows), budget)))
        if all(issubclass(kind, _SCALARS) for kind in set(map(type, numbers))):
            array = np.array(numbers)
            fields[field].append(
                ((len(rows),), numbers if array.dtype.kind == "O" else _hash_if_bytes(array.tobytes()))
            )
            return
    fields[field].append(len(rows))
    are_texts = len(rows) and isinstance(rows[0], (str, os.PathLike))
    picked = _rows(len(rows), max(2, budget // (_FEW if are_texts else 8 * _FEW))).tolist()
    for row in picked:
        _flatten(rows[row], f"{field}/", max(4, budget // len(picked)), fields)


def _sampled(array: Any, budget: int) -> bytes:
    """The bytes of some runs of consecutive elements. Device and memory layout make no difference."""
    if type(array) is torch.Tensor and array.is_cpu and array.dtype in _NUMPY_DTYPES and array.layout is torch.strided:
        array = array.numpy(force=True)  # no copy, and NumPy indexes several times as fast
    if isinstance(array, torch.Tensor):
        if array.is_meta or array.layout != torch.strided or array.is_quantized or is_sharded(array):
            return b""
        array = array.detach().as_subclass(torch.Tensor)
        if array.numel() > budget:
            array = array.take(torch.as_tensor(_rows(array.numel(), budget), device=array.device))
        array = (array.float() if array.is_floating_point() and array.itemsize < 4 else array).numpy(force=True)
    elif array.size > budget:
        picked = _rows(array.size, budget)
        array = array.take(picked) if array.flags.c_contiguous else array.flat[picked]  # `take` would copy the others
    return np.asarray(array, array.dtype.newbyteorder("<")).tobytes()


def _hash_if_bytes(value: Any) -> Any:
    return hashlib.sha1(value, usedforsecurity=False).digest() if isinstance(value, bytes) else value
