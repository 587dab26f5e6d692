"""Finding where a model's Python code reads its data while it is traced. A trace keeps what it read as a constant."""

import ast
import contextlib
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchpipe.export.checking import ExportError
from torchpipe.utils import nested

_READS = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__array__"}
_READS |= {"item", "tolist", "numpy", "is_nonzero", "equal", "allclose"}
_SIZES = {"size", "shape", "numel", "nelement", "__len__"}
_BLANK = re.compile(r"new_(zeros|ones|empty|full)|(zeros|ones|empty|full)_like")
_TAKES_VALUES_FROM_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"}
_REPORTS = {"print", "warn", "warning", "warning_once", "info", "debug", "error"}


class DependsOnData(ExportError):
    """A trace that would be right for the sample only."""


@contextlib.contextmanager
def refusing_data_reads(inputs: Iterable[Tensor], repair: str) -> Iterator[None]:
    """Raise if the model that is traced in the block branches on ``inputs``, or takes Python numbers from them."""
    with _DataReads(inputs) as reads:
        yield
    if reads.first is not None:
        raise DependsOnData(
            f"The model reads its data in Python, in {reads.first}. A trace would keep the branch or the value that "
            f"the sample gave, for all inputs. {repair}"
        )


class _DataReads(TorchFunctionMode):
    """Follows which tensors are computed from ``inputs``, and notes the first whose value reaches Python.

    Sizes, weights and buffers may be read. So may the data, by a statement that only raises or prints.

    Attributes:
        first: The file, line and text of that read.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.first: str | None = None
        # For each tensor that depends on the data: whether its shape does too.
        self._data: Any = WeakIdKeyDictionary(dict.fromkeys(inputs, False))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return result
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        given = args[:1] if name in _TAKES_VALUES_FROM_FIRST else [args, kwargs]
        sources = [tensor for tensor in nested.tensors(given) if self._is_data(tensor)]
        shape_varies = any(self._data.get(tensor) for tensor in sources)
        if not sources or (not shape_varies and (name in _SIZES or _BLANK.fullmatch(name))):
            return result
        if name in _READS or (shape_varies and name in ("__len__", "unbind")):  # a loop over a tensor unbinds it
            self._note_read()
        elif name == "__setitem__" or (args and result is args[0]):  # in place
            for tensor in nested.tensors([args[0], getattr(args[0], "_base", None)]):
                self._data.setdefault(tensor, False)
        else:
            is_masked = name == "__getitem__" and any(it.dtype == torch.bool and it is not args[0] for it in sources)
            is_sized = is_masked or name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1 and not kwargs)
            for tensor in nested.tensors(tuple(result) if isinstance(result, tuple) else result):
                self._data[tensor] = (shape_varies or is_sized) and tensor.ndim > 0
        return result

    def _is_data(self, tensor: Tensor) -> bool:
        return tensor in self._data or (tensor._base is not None and tensor._base in self._data)

    def _note_read(self) -> None:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("torch.overrides", "torch._tensor"):
            frame = frame.f_back
        file, line = frame.f_code.co_filename, frame.f_lineno
        if self.first is None and not _only_reports(file, line):
            self.first = f"{file}, line {line}: `{linecache.getline(file, line).strip()}`"


def _only_reports(file: str, line: int) -> bool:
    """Whether the innermost statement at that line can do nothing but raise or print."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    around = [it for it in ast.walk(tree) if isinstance(it, ast.stmt) and it.lineno <= line <= (it.end_lineno or 0)]
    # `if x.any(): print(...)` may be on one line, where the outer statement counts.
    return bool(around) and _is_report(max(around, key=lambda statement: statement.lineno))


def _is_report(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assert() | ast.Raise() | ast.If(body=[*_, ast.Raise()]):
            return True
        case ast.If(body=body, orelse=others):
            return all(map(_is_report, [*body, *others]))
        case ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))):
            return name in _REPORTS
    return False
