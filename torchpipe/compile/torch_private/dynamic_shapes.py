"""Symbolic sizes for a trace with dynamic shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.torch_private.lookup import require

_SHAPES = "torch.fx.experimental.symbolic_shapes"


class SymbolicInputs:
    """A trace's inputs as fake tensors, with a new symbol for each dynamic size and ``hints`` as their typical values.

    Inductor chooses kernels by the hints, and may add conditions that Dynamo's guards do not check.
    Dynamo's own symbols cannot be used: their hints come from the first batch of the process, which differs on resume.
    """

    def __init__(self, traced: Sequence[Any], hints: Sequence[int]) -> None:
        source, dynamic = require("torch._dynamo.source:ConstantSource"), require(f"{_SHAPES}:DimDynamic.DYNAMIC")
        self._env = require(f"{_SHAPES}:ShapeEnv")(duck_shape=False)
        self._mode = require("torch._subclasses:FakeTensorMode")(shape_env=self._env, allow_non_fake_inputs=True)
        self._new_symbols: dict[Any, Any] = {}
        self._hints: dict[Any, int] = {}
        sizes = [value.node.expr for value in traced if not isinstance(value, Tensor)]
        for index, (size, hint) in enumerate(zip(sizes, hints, strict=True)):
            if size.is_Symbol and size not in self._new_symbols:
                symbol = self._new_symbols[size] = self._env.create_symbol(hint, source(f"length{index}"), dynamic)
                self._hints[symbol] = hint
        self.inputs = [self.fake(value) for value in traced]

    def fake(self, value: Any) -> Any:
        """A tensor or a size, expressed in the new symbols."""
        if isinstance(value, Tensor):
            shape, strides = list(map(self.fake, value.shape)), list(map(self.fake, value.stride()))
            with self._mode:
                tensor = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
                return tensor.requires_grad_(value.requires_grad)
        if isinstance(value, int):
            return value
        size = value.node.expr.xreplace(self._new_symbols)
        return self._env.create_symintnode(size, hint=int(size.xreplace(self._hints)))

    def guard(self) -> Callable[..., bool]:
        """After compiling: a function of the dynamic sizes that tells whether the kernels are valid for them."""
        sizes = [value for value in self.inputs if not isinstance(value, Tensor)]
        code = compile(self._env.produce_guards_expression(sizes) or "True", "<guard>", "eval")
        evaluate = self._env.evaluate_guards_expression
        return lambda *actual: bool(evaluate(code, actual))


def size_hint(size: Any) -> int:
    """A static size, or the typical value of a dynamic size. It is 0 for a size that depends on the data."""
    return size if isinstance(size, int) else size.node.hint or 0
