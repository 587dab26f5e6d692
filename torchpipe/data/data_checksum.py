"""Detecting within one process that data has changed, fast enough to check before each pass."""

import collections
import logging
import pickle
import types
import zlib
from typing import Any

import numpy as np
import torch

from torchpipe.data import introspection
from torchpipe.data.table import is_feed
from torchpipe.state import reach
from torchpipe.utils.torch_private import tensor_version
from torchpipe.utils.user_code import is_users


class DataChecksum:
    """A checksum of all objects reachable from ``data``. A tensor counts by its version, an array by its bytes."""

    def __init__(self, data: Any) -> None:
        self.value: object
        self._crc = 0
        # pickle is used only to walk lists and dicts at the speed of C. Nothing is ever unpickled.
        pickler = _ChecksumPickler(self)
        self._keep_alive = pickler.counted_by_id  # so that no new object gets one of their ids
        try:
            pickler.dump(data)
            self.value = self._crc
        except Exception:
            self.value = object()  # data that cannot be walked counts as changed

    def write(self, content: Any) -> None:
        self._crc = zlib.crc32(content, self._crc)


class _ChecksumPickler(pickle.Pickler):
    def __init__(self, file: DataChecksum) -> None:
        super().__init__(file, protocol=4)
        self.counted_by_id: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        return tuple, (), self._parts(value)  # given as the state, the parts may refer back to the value

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            self.counted_by_id.append(value)
            return [id(value), _array_crc(value.cpu().numpy()) if value.is_inference() else tensor_version(value)]
        if isinstance(value, (np.ndarray, np.generic)):
            return [str(value.dtype), value.shape, value.tolist() if value.dtype.kind in "OT" else _array_crc(value)]
        if isinstance(value, (slice, range)):
            return [repr(value)]
        if introspection.is_pandas(value):
            return [list(value.items()) if value.ndim > 1 else value.to_numpy(), getattr(value, "index", None)]
        if parts := introspection.bound_parts(value):
            return parts
        if isinstance(value, types.FunctionType):
            named = list(introspection.named_globals(value)) if is_users(value) else []
            return [value.__code__, value.__defaults__, list(introspection.closure_values(value)), named]
        if isinstance(value, type) and is_users(value):
            return [value.__bases__, {name: part for name, part in vars(value).items() if name != "__slotnames__"}]
        if is_feed(value):
            return [id(value)]  # its position changes, and is not data
        is_opaque = isinstance(value, (type, types.ModuleType, logging.Logger))
        attributes = {} if is_opaque else reach.attributes(value)
        if isinstance(value, (dict, list, tuple, set, collections.deque)):
            return [type(value), attributes, list(value.items() if isinstance(value, dict) else value)]
        if attributes:
            return [type(value), attributes]
        self.counted_by_id.append(value)
        return [id(value)]


def _array_crc(array: Any) -> int:
    if _is_memory_mapped(array):
        return int(array.ctypes.data)  # its address: it may be larger than memory, and workers see the same file
    crc = 0
    for chunk in introspection.byte_chunks(array):
        crc = zlib.crc32(chunk, crc)
    return crc


def _is_memory_mapped(array: Any) -> bool:
    if isinstance(array, np.memmap):
        return array.mode != "c"
    return isinstance(array.base, np.ndarray) and _is_memory_mapped(array.base)
