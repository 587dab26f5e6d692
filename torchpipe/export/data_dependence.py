"""Detect data-dependent Python code, such as ``if x.sum() > 0``, which ``torch.jit.trace`` would make a constant."""

import ast
import contextlib
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchpipe.export.comparison import ExportError
from torchpipe.utils import nested
from torchpipe.utils.torch_private import all_keywords, view_base

_TO_PYTHON = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__array__"}
_TO_PYTHON |= {"item", "tolist", "numpy", "is_nonzero", "equal", "allclose"}
_SHAPE_QUERIES = {"size", "shape", "numel", "nelement", "__len__"}
_USES_SHAPE_ONLY = re.compile(r"new_(zeros|ones|empty|full)|(zeros|ones|empty|full)_like")
_TAKES_VALUES_FROM_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"}
_PRINTING_FUNCTIONS = {"print", "warn", "warning", "warning_once", "info", "debug", "error"}


class DependsOnData(ExportError):
    """The model's Python code reads tensor values, so a trace would be correct only for the sample."""


@contextlib.contextmanager
def forbid_data_reads(inputs: Iterable[Tensor], repair: str) -> Iterator[None]:
    """Raise if the model that is traced in the block branches on ``inputs``, or takes Python numbers from them."""
    with _DataReadTracker(inputs) as reads:
        yield
    if reads.first is not None:
        raise DependsOnData(
            f"The model reads its data in Python, in {reads.first}. A trace would keep the branch or the value that "
            f"the sample gave, for all inputs. {repair}"
        )


class _DataReadTracker(TorchFunctionMode):
    """Tracks the tensors computed from ``inputs``, and records the first time that Python reads the value of one.

    Reading shapes, weights and buffers is allowed. So is reading the data in a statement that only raises or prints.

    Attributes:
        first: The file, line number and source text of the first forbidden read.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.first: str | None = None
        # Maps each tensor whose values depend on the inputs to whether its shape depends on their values too.
        self._data: Any = WeakIdKeyDictionary(dict.fromkeys(inputs, False))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = all_keywords(func, kwargs)
        result = func(*args, **kwargs)
        if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return result
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        given = args[:1] if name in _TAKES_VALUES_FROM_FIRST else [args, kwargs]
        sources = [tensor for tensor in nested.tensors(given) if self._is_data(tensor)]
        shape_varies = any(self._data.get(tensor) for tensor in sources)
        if not sources or (not shape_varies and (name in _SHAPE_QUERIES or _USES_SHAPE_ONLY.fullmatch(name))):
            return result
        if name in _TO_PYTHON or (shape_varies and name in ("__len__", "unbind")):  # a loop over a tensor unbinds it
            self._record_read()
        elif name == "__setitem__" or (args and result is args[0]):  # in place
            for tensor in nested.tensors([args[0], view_base(args[0]) if isinstance(args[0], Tensor) else None]):
                self._data.setdefault(tensor, False)
        else:
            is_masked = name == "__getitem__" and any(it.dtype == torch.bool and it is not args[0] for it in sources)
            is_sized = is_masked or name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1 and not kwargs)
            for tensor in nested.tensors(tuple(result) if isinstance(result, tuple) else result):
                self._data[tensor] = (shape_varies or is_sized) and tensor.ndim > 0
        return result

    def _is_data(self, tensor: Tensor) -> bool:
        return tensor in self._data or ((base := view_base(tensor)) is not None and base in self._data)

    def _record_read(self) -> None:
        frame = sys._getframe(2)  # the loop skips torch's dispatch code and Tensor's methods
        while frame.f_back and frame.f_globals.get("__name__") in ("torch.overrides", Tensor.__len__.__module__):
            frame = frame.f_back
        file, line = frame.f_code.co_filename, frame.f_lineno
        if self.first is None and not _only_raises_or_prints(file, line):
            self.first = f"{file}, line {line}: `{linecache.getline(file, line).strip()}`"


def _only_raises_or_prints(file: str, line: int) -> bool:
    """Whether the innermost statement at that line can do nothing but raise or print."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    around = [it for it in ast.walk(tree) if isinstance(it, ast.stmt) and it.lineno <= line <= (it.end_lineno or 0)]
    # If `if x.any(): print(...)` is on one line, `max` picks the outer statement, which comes first.
    return bool(around) and _is_raise_or_print(max(around, key=lambda statement: statement.lineno))


def _is_raise_or_print(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assert() | ast.Raise() | ast.If(body=[*_, ast.Raise()]):
            return True
        case ast.If(body=body, orelse=others):
            return all(map(_is_raise_or_print, [*body, *others]))
        case ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))):
            return name in _PRINTING_FUNCTIONS
    return False
