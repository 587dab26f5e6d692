"""Telling whether data has changed within one process, fast enough to ask before each pass."""

import collections
import functools
import logging
import pickle
import types
import zlib
from typing import Any

import numpy as np
import torch

from torchpipe.data.fingerprint import attributes_of, named_globals
from torchpipe.data.table import is_feed
from torchpipe.utils.user_code import is_users

_CHUNK_BYTES = 1 << 24


class Stamp:
    """A checksum of all that can be reached from ``value``. A tensor counts by its version, an array by its bytes."""

    def __init__(self, value: Any) -> None:
        self.checksum: object = None
        self._sum = 0
        # pickle serves only to walk lists and dicts at the speed of C. Nothing is ever loaded.
        walk = _Walk(self)
        self._kept = walk.kept
        try:
            walk.dump(value)
            self.checksum = self._sum
        except Exception:
            self.checksum = object()  # what cannot be walked may have changed

    def write(self, content: Any) -> None:
        self._sum = zlib.crc32(content, self._sum)


class _Walk(pickle.Pickler):
    def __init__(self, file: Stamp) -> None:
        super().__init__(file, protocol=4)
        self.kept: list[Any] = []  # what counts by its address, which nothing else may be given

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        return tuple, (), self._parts(value)  # as a state, the parts may refer back to the value

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            self.kept.append(value)
            return [id(value), _checksum(value.cpu().numpy()) if value.is_inference() else value._version]
        if isinstance(value, (np.ndarray, np.generic)):
            return [str(value.dtype), value.shape, value.tolist() if value.dtype.kind in "OT" else _checksum(value)]
        if isinstance(value, (slice, range)):
            return [repr(value)]
        if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            columns = list(value.items()) if value.ndim > 1 else value.to_numpy()
            return [columns, getattr(value, "index", None)]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            return [value.__code__, value.__defaults__, cells, list(named_globals(value)) if is_users(value) else []]
        if isinstance(value, type) and is_users(value):
            return [value.__bases__, {name: part for name, part in vars(value).items() if name != "__slotnames__"}]
        if is_feed(value):
            return [id(value)]  # its position moves, and is no part of the data
        is_shut = isinstance(value, (type, types.ModuleType, logging.Logger))
        parts = [] if is_shut else [attributes_of(value)]
        if isinstance(value, (dict, list, tuple, set, collections.deque)):
            return [type(value), parts, list(value.items() if isinstance(value, dict) else value)]
        if any(parts):
            return [type(value), parts]
        self.kept.append(value)
        return [id(value)]


def _checksum(array: Any) -> int:
    if _is_mapped(array):
        return int(array.ctypes.data)  # it may be larger than memory, and all processes see the same file
    rows = np.atleast_1d(array)
    step = max(1, _CHUNK_BYTES * len(rows) // max(1, rows.nbytes))
    checksum = 0
    for start in range(0, len(rows), step):
        checksum = zlib.crc32(rows[start : start + step].tobytes(), checksum)
    return checksum


def _is_mapped(array: Any) -> bool:
    if isinstance(array, np.memmap):
        return array.mode != "c"
    return isinstance(array.base, np.ndarray) and _is_mapped(array.base)
