"""A digest of data and code that is the same in every process, to tell when a cache is stale."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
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

from torchpipe.data.table import is_array
from torchpipe.upgrade.pickles import as_digested, digested_module
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.user_code import is_users_module

_PLAIN = (type(None), bool, int, float, complex, range, slice, torch.dtype, torch.device, np.dtype, enum.Enum)
# These are written in C, and hold nothing beyond their attributes that could change a sample.
_WITHOUT_DATA = (
    *(type(threading.Lock()), type(threading.RLock()), threading.local, contextvars.ContextVar, weakref.ref),
    *(types.SimpleNamespace, types.GetSetDescriptorType, types.MemberDescriptorType, types.EllipsisType),
    type(collections.namedtuple("Any", "field").field),  # type: ignore[attr-defined]
)
# It stands for torchpipe's version. It changes only when something of ours gives other samples than it did.
_OWN_VERSION = "0.1.0"
_MAX_DEPTH = 32
_CHUNK_BYTES = 1 << 24
_GLANCED_ITEMS, _GLANCED_PARTS = 32, 256


@dataclasses.dataclass
class Found:
    """What a walk came across. ``unseen`` has a few words for each thing whose contents could not be read."""

    unseen: set[str] = dataclasses.field(default_factory=set)
    files: set[str] = dataclasses.field(default_factory=set)
    folders: set[str] = dataclasses.field(default_factory=set)
    generators: list[Any] = dataclasses.field(default_factory=list)


def fingerprint(value: Any, *, files: bool = True, code: bool = True, found: Found | None = None) -> str:
    """Digest ``value`` and all that it holds.

    With ``files``, a path counts with its file's size and time. With ``code``, the user's own functions and classes
    count with their code and the values that it refers to; those of installed packages count by name and version.
    """
    walk = _Walk(files, code, found or Found())
    walk.add(value, 0)
    return walk.digest.hexdigest()


def glance(value: Any) -> Found:
    """What ``value`` and its code hold, without reading arrays or going far into lists."""
    _Glance(False, True, found := Found()).add(value, 0)
    return found


class _Walk:
    def __init__(self, files: bool, code: bool, found: Found) -> None:
        self._found = found
        self.digest = hashlib.blake2b(digest_size=20)
        self._files, self._code = files, code
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that no id is used twice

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
            if not isinstance(value, (tuple, frozenset)):  # Python shares equal ones as it likes
                self._seen[id(value)] = len(self._seen), value
            if is_generator(value):
                self._found.generators.append(value)
            if depth < _MAX_DEPTH:
                for part in self._parts(value):
                    self.add(part, depth + 1)
            elif not callable(value):
                self._found.unseen.add(f"values that are nested more than {_MAX_DEPTH} deep")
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
        rows = array.reshape(1) if not array.ndim else array
        step = max(1, _CHUNK_BYTES * len(rows) // max(1, rows.nbytes))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            if isinstance(part, torch.Tensor):
                flat = torch.empty(part.numel(), dtype=part.dtype, device="cpu").copy_(part.reshape(-1))
                part = flat.view(torch.uint8).numpy()
            self.digest.update(part.tobytes())

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, np.ufunc)):
            yield from self._definition(value)
            return
        yield type(value)
        if isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, re.Pattern):
            yield from (value.pattern, value.flags)
        elif isinstance(value, (set, frozenset)):
            yield from sorted(fingerprint(item, files=self._files, code=False, found=self._found) for item in value)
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
        elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            yield from (value.to_numpy(), list(getattr(value, "columns", ())))
            if hasattr(value, "index") and not np.array_equal(value.index, np.arange(len(value))):
                yield value.index.to_numpy()
        elif isinstance(getattr(value, "__dict__", {}).get("_fingerprint"), str):
            yield value._fingerprint  # Hugging Face's data sets keep their own
        else:
            yield from as_digested(attributes_of(value))
            if _has_state_in_c(value):
                yield from self._state_in_c(value)

    def _state_in_c(self, value: Any) -> Iterator[Any]:
        """What pickle would store of a date, a decimal, a fast tokenizer and the like."""
        if isinstance(value, io.IOBase) and hasattr(value, "name"):
            yield value.name if value.readable() else None  # a log grows, and is no data
        elif isinstance(value, (memoryview, KeysView, ValuesView, ItemsView)):
            yield list(value)
        else:
            try:
                reduced = value.__reduce_ex__(4)
            except Exception:  # each library has its own way to refuse
                self._found.unseen.add(f"a {type(value).__module__}.{type(value).__qualname__}")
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
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):
                    yield cell.cell_contents
        if _is_installed(module):
            package = sys.modules.get(module.partition(".")[0])
            version = getattr(package, "__dict__", {}).get("__version__")
            self._text(
                digested_module(module), _OWN_VERSION if module.partition(".")[0] == "torchpipe" else str(version)
            )
        elif is_function:
            yield value.__code__
            yield from named_globals(value)
        elif isinstance(value, type):
            yield from value.__bases__
            for name, member in vars(value).items():
                if not name.startswith(("__", "_abc_")) or isinstance(member, types.FunctionType):
                    yield name, getattr(member, "__func__", member)


class _Glance(_Walk):
    def add(self, value: Any, depth: int) -> None:
        with contextlib.suppress(Exception):  # such as the KeyError of a configuration's __getattr__
            if not (isinstance(value, (*_PLAIN, str, bytes, torch.Tensor)) or is_array(value)):
                super().add(value, depth)

    def _parts(self, value: Any) -> Iterator[Any]:
        return itertools.islice(super()._parts(value), _GLANCED_ITEMS if type(value) is list else _GLANCED_PARTS)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in slots, and then those in ``__dict__``."""
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    in_slots = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return {**in_slots, **getattr(value, "__dict__", {})}


def _has_state_in_c(value: Any) -> bool:
    # A random transform is frozen whatever its seed, and a wrapped function counts among the attributes.
    if isinstance(value, _WITHOUT_DATA) or is_generator(value) or hasattr(value, "__wrapped__"):
        return False
    kinds = type(value).__mro__[:-1]
    if any(isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) for kind in kinds):
        return True
    return bool(kinds) and not hasattr(value, "__dict__") and not hasattr(value, "__slots__")


def _image_parts(image: Any) -> Iterator[Any]:
    if getattr(image, "filename", None) and getattr(image, "tile", None):
        yield from (image.filename, image.tell())  # not decoded yet, and so it should stay
    else:
        yield from (image.mode, image.size, image.tobytes(), image.getpalette(), image.info)


def named_globals(function: types.FunctionType) -> Iterator[Any]:
    """The global values that a function names, and what it names in the user's own modules."""
    names = sorted(_names(function.__code__))
    for name in names:
        if name in function.__globals__:
            yield (found := function.__globals__[name])
            if isinstance(found, types.ModuleType) and not _is_installed(found.__name__):
                yield from (vars(found)[inner] for inner in names if inner in vars(found))


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in ("torchpipe", *sys.builtin_module_names):
        return True
    return bool(getattr(sys.modules.get(module), "__file__", None)) and not is_users_module(module)
