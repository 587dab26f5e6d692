"""Samples as bytes, for ``preload`` and ``cache``: one buffer, and each sample's start and layout.

A layout is JSON. A leaf is ``[kind, dtype, shape]`` and takes the next bytes, padded to a multiple of 8. A
container is ``[kind, detail, children]``.
"""

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchpipe.data.collate import fits_tensor
from torchpipe.data.introspection import tensor_bytes
from torchpipe.data.table import Table
from torchpipe.utils import nested

EncodedSample = tuple[str | None, Any]  # (layout, bytes), or (None, sample) if only pickle could store it
_CONTAINERS = ("tuple", "list", "dict", "class", "none")
_NUMPY_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_TEXTS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": lambda content: content.decode(errors="surrogatepass"),
    "path": lambda content: Path(content.decode(errors="surrogatepass")),
}


class UnencodableSample(TypeError):
    """A sample that only pickle could store."""


def encode(sample: Any) -> EncodedSample:
    parts: list[bytes] = []
    return json.dumps(_layout(sample, parts, 0)), b"".join(parts)


def encode_or_keep(sample: Any) -> EncodedSample:
    try:
        return encode(sample)
    except UnencodableSample:
        return None, sample


def _layout(value: Any, parts: list[bytes], depth: int) -> list[Any]:
    """Return the layout of ``value``, and append its bytes to ``parts``."""

    def leaf(kind: str, dtype: str, shape: Iterable[int], content: bytes) -> list[Any]:
        parts.extend((content, bytes(-len(content) % 8)))
        return [kind, dtype, list(shape)]

    def container(kind: str, detail: Any, items: Iterable[Any]) -> list[Any]:
        if depth >= nested.MAX_DEPTH:
            nested.leaves(value)  # raises the usual error
        return [kind, detail, [_layout(item, parts, depth + 1) for item in items]]

    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        return leaf("tensor", str(value.dtype).removeprefix("torch."), value.shape, tensor_bytes(value))
    if isinstance(value, (str, bytes, Path)):
        kind = "bytes" if isinstance(value, bytes) else "str" if isinstance(value, str) else "path"
        text = str(value) if isinstance(value, Path) else value  # str() of an enum would give its name
        content = bytes(text) if isinstance(text, bytes) else text.encode(errors="surrogatepass")
        return leaf(kind, "|u1", [len(content)], content)
    is_numbers = type(value) is list and {type(item) for item in value} in ({int}, {float}, {bool})
    if isinstance(value, (np.ndarray, np.generic, int, float)) or is_numbers:
        array = np.asarray(value)
        if array.dtype.kind not in "OVT":
            kind = "array" if isinstance(value, np.ndarray) else "scalar" if isinstance(value, np.generic) else "python"
            return leaf(kind, array.dtype.str, array.shape, array.tobytes())
    kind_of: Any = type(value)
    if value is None or kind_of in (tuple, list):
        return container("none" if value is None else kind_of.__name__, None, value or ())
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return container("dict", list(value), value.values())
    if (fields := _fields_of(kind_of)) and _find(kind_of.__module__, kind_of.__qualname__) is kind_of:
        return container("class", [kind_of.__module__, kind_of.__qualname__], (getattr(value, f) for f in fields))
    raise UnencodableSample(
        f"A cache cannot hold a {kind_of.__name__}. Let the transform return tensors, arrays, numbers and strings, "
        "in tuples, lists, dicts, or named tuples and dataclasses from the top level of a module. Or use preload=True."
    )


def _fields_of(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ())) if isinstance(kind, type) and issubclass(kind, tuple) else []


def _find(module: str, name: str) -> Any:
    """Look up a class by name. Nothing is imported, so a cache file cannot run code."""
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _assemble(layout: list[Any], read: Callable[[str, str, list[int]], Any]) -> Any:
    """Rebuild a sample from its layout. ``read`` returns each leaf in turn."""
    kind, detail, children = layout
    if kind not in _CONTAINERS:
        return read(kind, detail, children)
    items = [_assemble(child, read) for child in children]
    if kind == "dict":
        return dict(zip(detail, items))
    if kind != "class":
        return {"tuple": tuple(items), "list": items, "none": None}[kind]
    found = _find(*detail)
    if len(fields := _fields_of(found)) != len(items):
        raise TypeError(f"The cache holds a {detail[1]}, which is not defined now or has changed. Delete the cache.")
    if issubclass(found, tuple):
        return tuple.__new__(found, items)
    made = object.__new__(found)
    for name, item in zip(fields, items):
        object.__setattr__(made, name, item)
    return made


def _bytes_of(kind: str, dtype: str, shape: list[int]) -> int:
    return math.prod(shape) * int((getattr(torch, dtype) if kind == "tensor" else np.dtype(dtype)).itemsize)


class SampleStore:
    """A sequence of samples that reads from one buffer. Every read is a copy, so nothing can change the buffer."""

    def __init__(self, buffer: NDArray[np.uint8], index: NDArray[np.int64], layouts: list[str]) -> None:
        self.buffer, self.index, self.layouts = buffer, index, layouts
        self.kept: dict[int, Any] = {}  # the samples that could not be encoded, by row
        self.reopen: tuple[Any, ...] | None = None  # how a spawned worker opens the same file
        self._parsed: dict[int, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen or (SampleStore, (self.buffer, self.index, self.layouts), {"kept": self.kept})

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> Any:
        if row in self.kept:
            return self.kept[row]
        start, number = self.index[row].tolist()

        def read(kind: str, dtype: str, shape: list[int]) -> Any:
            nonlocal start
            size = _bytes_of(kind, dtype, shape)
            content, start = self.buffer[start : start + size].copy(), start + size + -size % 8
            if kind == "tensor":
                flat = torch.from_numpy(content) if size else torch.empty(0, dtype=torch.uint8)
                return flat.view(getattr(torch, dtype)).reshape(shape)
            if kind in _TEXTS:
                return _TEXTS[kind](content.tobytes())
            array = content.view(dtype).reshape(shape)
            return array if kind == "array" else array[()] if kind == "scalar" else array.tolist()

        if number not in self._parsed:
            self._parsed[number] = json.loads(self.layouts[number])
        return _assemble(self._parsed[number], read)

    @functools.cached_property
    def table(self) -> Table | None:
        """The samples as columns over the same buffer, if all have one layout of plain numbers."""
        if len(self.layouts) != 1 or self.kept or not _is_columnar(layout := json.loads(self.layouts[0])):
            return None
        start, stride = 0, len(self.buffer) // len(self)

        def column(kind: str, dtype: str, shape: list[int]) -> Any:
            nonlocal start
            size = _bytes_of(kind, dtype, shape)
            rows, start = self.buffer.reshape(len(self), stride)[:, start : start + size], start + size + -size % 8
            return rows.view(dtype).reshape(len(self), *shape)

        return Table(_assemble(layout, column))

    def _gatherer(self) -> Callable[[Any], Any] | None:
        return None if self.table is None else self.table._gatherer()

    def preloaded(self) -> "SampleStore":
        return SampleStore(np.array(self.buffer), np.array(self.index), self.layouts)


def _is_columnar(layout: list[Any]) -> bool:
    kind, detail, children = layout
    if kind in _CONTAINERS:
        return kind in ("tuple", "dict") and bool(children) and all(map(_is_columnar, children))
    known = kind != "tensor" or detail in _NUMPY_DTYPES
    return kind not in _TEXTS and known and fits_tensor(np.dtype(detail)) and 0 not in children


def write(
    encoded: Iterable[EncodedSample], out: Callable[[bytes], Any]
) -> tuple[NDArray[np.int64], list[str], dict[int, Any]]:
    """Send the samples' bytes to ``out``. Return the index, the layouts, and the samples that have no layout."""
    numbers: dict[str, int] = {}
    index: list[int] = []
    kept, start = {}, 0
    for row, (layout, content) in enumerate(encoded):
        if layout is None:
            kept[row] = content
            index += (start, -1)
        else:
            index += (start, numbers.setdefault(layout, len(numbers)))
            out(content)
            start += len(content)
    return np.array(index, "<i8").reshape(-1, 2), list(numbers), kept


def in_memory(encoded: Iterable[EncodedSample]) -> SampleStore:
    buffer = bytearray()
    index, layouts, kept = write(encoded, buffer.extend)
    samples = SampleStore(np.frombuffer(buffer, np.uint8), index, layouts)
    samples.kept = kept
    return samples
