"""A digest of data and code that is the same in every process, to tell when a cache is stale."""

import contextlib
import enum
import functools
import hashlib
import os
import re
import stat
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchpipe.base.stored import as_digested

_PLAIN = (type(None), bool, int, float, complex, range, slice, torch.dtype, torch.device, np.dtype, enum.Enum)
_MAX_DEPTH = 32
_CHUNK_BYTES = 1 << 24


def fingerprint(value: Any, *, files: bool = True, code: bool = True) -> str:
    """Digest ``value`` and all that it holds.

    With ``files``, a path counts with its file's size and time. With ``code``, the user's own functions and classes
    count with their code and the values that it refers to; those of installed packages count by name and version.
    """
    walk = _Walk(files, code)
    walk.add(value, 0)
    return walk.digest.hexdigest()


class _Walk:
    def __init__(self, files: bool, code: bool) -> None:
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
            if depth < _MAX_DEPTH:
                for part in self._parts(value):
                    self.add(part, depth + 1)
            self._text("end")
        else:
            self._text("seen", self._seen[id(value)][0])

    def _path(self, text: Any) -> None:
        self._text(text)
        if self._files and len(text) < 4096:
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG((found := os.stat(text)).st_mode):
                    self._text(found.st_size, found.st_mtime_ns)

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
            yield from sorted(fingerprint(item, files=self._files, code=False) for item in value)
        elif isinstance(value, (list, tuple)):
            yield from value
        elif isinstance(value, dict) or (isinstance(value, Mapping) and not hasattr(value, "__dict__")):
            yield from value.items()
        elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            yield from (value.to_numpy(), list(getattr(value, "columns", ())))
        elif isinstance(getattr(value, "__dict__", {}).get("_fingerprint"), str):
            yield value._fingerprint  # Hugging Face's data sets keep their own
        else:
            slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
            yield from ((name, getattr(value, name, None)) for name in slots if not name.startswith("__"))
            yield from as_digested(getattr(value, "__dict__", {}))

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
            self._text(module, str(getattr(package, "__dict__", {}).get("__version__")))
        elif is_function:
            yield value.__code__
            yield from _referred(value)
        elif isinstance(value, type):
            yield from value.__bases__
            for name, member in vars(value).items():
                if not name.startswith(("__", "_abc_")) or isinstance(member, types.FunctionType):
                    yield name, getattr(member, "__func__", member)


def _referred(function: types.FunctionType) -> Iterator[Any]:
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
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and ("-packages" in file or file.startswith(sysconfig.get_path("stdlib")))
