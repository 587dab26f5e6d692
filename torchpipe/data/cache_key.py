"""Cache keys: a hash of data and code that is the same in every process. Stored caches depend on its exact value."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import hashlib
import io
import itertools
import logging
import os
import re
import stat
import sys
import threading
import types
import weakref
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np
import torch

from torchpipe.data import introspection
from torchpipe.data.table import is_array
from torchpipe.upgrade.pickles import as_digested, digested_module
from torchpipe.utils.rng_state import is_generator

_PLAIN = (type(None), bool, int, float, complex, range, slice, torch.dtype, torch.device, np.dtype, enum.Enum)
# These are written in C, and hold nothing beyond their attributes that could change a sample.
_WITHOUT_DATA = (
    *(type(threading.Lock()), type(threading.RLock()), threading.local, contextvars.ContextVar, weakref.ref),
    *(types.SimpleNamespace, types.GetSetDescriptorType, types.MemberDescriptorType, types.EllipsisType),
    type(collections.namedtuple("Any", "field").field),  # type: ignore[attr-defined]
)
# Hashed in place of torchpipe's version. Change it only when torchpipe's own code starts to give different samples.
_OWN_VERSION = "0.1.0"
_MAX_DEPTH = 32
_SHALLOW_LIST_ITEMS, _SHALLOW_PARTS = 32, 256


@dataclasses.dataclass
class WalkReport:
    """What a walk found. ``unreadable`` describes each object whose contents could not be hashed."""

    unreadable: set[str] = dataclasses.field(default_factory=set)
    files: set[str] = dataclasses.field(default_factory=set)
    folders: set[str] = dataclasses.field(default_factory=set)
    generators: list[Any] = dataclasses.field(default_factory=list)


def stable_hash(value: Any, *, files: bool = True, code: bool = True, found: WalkReport | None = None) -> str:
    """Hash ``value`` and all that it holds.

    With ``files``, a path also counts by its file's size and modification time.
    With ``code``, the user's own functions and classes count by their bytecode and the values that it refers to.
    Those of installed packages count by name and version.
    """
    walk = _HashWalk(files, code, found or WalkReport())
    walk.add(value, 0)
    return walk.digest.hexdigest()


def shallow_walk(value: Any) -> WalkReport:
    """Report what ``value`` and its code hold, without reading arrays or more than the start of a list."""
    _ShallowWalk(False, True, found := WalkReport()).add(value, 0)
    return found


class _HashWalk:
    def __init__(self, files: bool, code: bool, found: WalkReport) -> None:
        self._found = found
        self.digest = hashlib.blake2b(digest_size=20)
        self._files, self._code = files, code
        self._seen: dict[int, tuple[int, Any]] = {}  # keeps each value alive, so that its id is not reused

    def _text(self, *words: Any) -> None:
        self.digest.update(ascii(words).encode())

    def add(self, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            self._text(value)
        elif isinstance(value, (str, os.PathLike)):
            self._path(os.fspath(value))
        elif isinstance(value, (bytes, bytearray)):
            self._text(len(value))
            self.digest.update(value)
        elif isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            self._array(value, depth)
        elif isinstance(value, (tuple, frozenset)) or id(value) not in self._seen:
            if not isinstance(value, (tuple, frozenset)):  # whether equal tuples are one object is up to Python
                self._seen[id(value)] = len(self._seen), value
            if is_generator(value):
                self._found.generators.append(value)
            if depth < _MAX_DEPTH:
                for part in self._parts(value):
                    self.add(part, depth + 1)
            elif not callable(value):
                self._found.unreadable.add(f"values that are nested more than {_MAX_DEPTH} deep")
            self._text("end")
        else:
            self._text("seen", self._seen[id(value)][0])

    def _path(self, text: Any) -> None:
        self._text(text)
        if self._files and len(text) < 4096:
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG((found := os.stat(text)).st_mode):
                    self._text(found.st_size, found.st_mtime_ns)
                    self._found.files.add(os.fsdecode(text))
                elif stat.S_ISDIR(found.st_mode):
                    self._found.folders.add(os.fsdecode(text))

    def _array(self, array: Any, depth: int) -> None:
        self._text(array.dtype, tuple(array.shape))
        if isinstance(array, torch.Tensor):
            if array.is_meta:
                return
            array = array.dequantize() if array.is_quantized else array.detach().to_dense()
        elif array.dtype.kind in "OSUT":
            return self.add(np.asarray(array).tolist(), depth + 1)
        for chunk in introspection.byte_chunks(array):
            self.digest.update(chunk)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, np.ufunc)):
            yield from self._definition(value)
            return
        yield type(value)
        if isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif parts := introspection.bound_parts(value):
            yield from parts
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, re.Pattern):
            yield from (value.pattern, value.flags)
        elif isinstance(value, (set, frozenset)):
            yield from sorted(stable_hash(item, files=self._files, code=False, found=self._found) for item in value)
        elif isinstance(value, (list, tuple)):
            yield from value
            yield from getattr(value, "__dict__", {}).items()
        elif isinstance(value, dict) or (isinstance(value, Mapping) and not hasattr(value, "__dict__")):
            yield from value.items()
            yield from getattr(value, "__dict__", {}).items()
        elif isinstance(value, logging.Logger):
            yield value.name
        elif isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            yield from _image_parts(value)
        elif introspection.is_pandas(value):
            yield from (value.to_numpy(), list(getattr(value, "columns", ())))
            if hasattr(value, "index") and not np.array_equal(value.index, np.arange(len(value))):
                yield value.index.to_numpy()
        elif isinstance(getattr(value, "__dict__", {}).get("_fingerprint"), str):
            yield value._fingerprint  # a Hugging Face dataset has its own hash
        else:
            yield from as_digested(_attributes(value))
            if _has_state_in_c(value):
                yield from self._state_in_c(value)

    def _state_in_c(self, value: Any) -> Iterator[Any]:
        """Yield what pickle would store of a date, a decimal, a fast tokenizer and the like."""
        if isinstance(value, io.IOBase) and hasattr(value, "name"):
            yield value.name if value.readable() else None  # a write-only file is a log, not data
        elif isinstance(value, (memoryview, KeysView, ValuesView, ItemsView)):
            yield list(value)
        else:
            try:
                reduced = value.__reduce_ex__(4)
            except Exception:  # each library has its own way to refuse
                self._found.unreadable.add(f"a {type(value).__module__}.{type(value).__qualname__}")
                return
            if isinstance(reduced, str):
                yield reduced
            else:
                yield from (list(part) if isinstance(part, Iterator) else part for part in reduced[1:])

    def _definition(self, value: Any) -> Iterator[Any]:
        module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or ""
        self._text(getattr(value, "__qualname__", value.__name__))
        if not self._code:
            return
        is_function = isinstance(value, types.FunctionType)
        if is_function:
            yield from (value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None))
            yield from introspection.closure_values(value)
        if introspection.is_installed(module):
            package = sys.modules.get(module.partition(".")[0])
            version = getattr(package, "__dict__", {}).get("__version__")
            self._text(
                digested_module(module), _OWN_VERSION if module.partition(".")[0] == "torchpipe" else str(version)
            )
        elif is_function:
            yield value.__code__
            yield from introspection.named_globals(value, load=self._files)
        elif isinstance(value, type):
            yield from value.__bases__
            for name, member in vars(value).items():
                if not name.startswith(("__", "_abc_")) or isinstance(member, types.FunctionType):
                    yield name, getattr(member, "__func__", member)


class _ShallowWalk(_HashWalk):
    def add(self, value: Any, depth: int) -> None:
        with contextlib.suppress(Exception):  # such as the KeyError of a configuration's __getattr__
            if not (isinstance(value, (*_PLAIN, str, bytes, torch.Tensor)) or is_array(value)):
                super().add(value, depth)

    def _parts(self, value: Any) -> Iterator[Any]:
        return itertools.islice(super()._parts(value), _SHALLOW_LIST_ITEMS if type(value) is list else _SHALLOW_PARTS)


def _attributes(value: Any) -> dict[str, Any]:
    """In the order of stored keys: first those in ``__slots__``, then those in ``__dict__``."""
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    in_slots = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return {**in_slots, **getattr(value, "__dict__", {})}


def _has_state_in_c(value: Any) -> bool:
    """Whether the object is of an extension type that may hold data outside its attributes."""
    # An RNG's state is not part of the key. A wrapped function is hashed among the attributes.
    if isinstance(value, _WITHOUT_DATA) or is_generator(value) or hasattr(value, "__wrapped__"):
        return False
    kinds = type(value).__mro__[:-1]
    if any(isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) for kind in kinds):
        return True
    return bool(kinds) and not hasattr(value, "__dict__") and not hasattr(value, "__slots__")


def _image_parts(image: Any) -> Iterator[Any]:
    if getattr(image, "filename", None) and getattr(image, "tile", None):
        yield from (image.filename, image.tell())  # avoid decoding the file
    else:
        yield from (image.mode, image.size, image.tobytes(), image.getpalette(), image.info)
