"""Lengths that a trace leaves open."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.torch_private.finding import find


class Symbols:
    """A dynamic trace's inputs as fake tensors, with symbols for lengths that are usually as given.

    The compiler chooses by those usual lengths, and may come to rely on more than the tracer's guards check.
    The tracer's own symbols would not do: their usual lengths are those of the batch that a process met first.
    """

    def __init__(self, traced: Sequence[Any], lengths: Sequence[int]) -> None:
        shapes, source = find("torch.fx.experimental.symbolic_shapes"), find("torch._dynamo.source", "ConstantSource")
        self._shapes = shapes.ShapeEnv(duck_shape=False)
        self._mode = find("torch._subclasses", "FakeTensorMode")(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._symbols: dict[Any, Any] = {}
        self._usual: dict[Any, int] = {}
        open_lengths = [value for value in traced if not isinstance(value, Tensor)]
        for number, (value, length) in enumerate(zip(open_lengths, lengths, strict=True)):
            if value.node.expr.is_Symbol and value.node.expr not in self._symbols:
                symbol = self._shapes.create_symbol(length, source(f"length{number}"), shapes.DimDynamic.DYNAMIC)
                self._symbols[value.node.expr] = symbol
                self._usual[symbol] = length
        self.inputs = [self.fake(value) for value in traced]

    def fake(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, strides = list(map(self.fake, value.shape)), list(map(self.fake, value.stride()))
            with self._mode:
                tensor = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
                return tensor.requires_grad_(value.requires_grad)
        if isinstance(value, int):
            return value
        length = value.node.expr.xreplace(self._symbols)
        return self._shapes.create_symintnode(length, hint=int(length.xreplace(self._usual)))

    def conditions(self) -> Callable[..., bool]:
        """After compiling: what tells whether the kernels hold for other lengths."""
        lengths = [value for value in self.inputs if not isinstance(value, Tensor)]
        code, holds = self._shapes.produce_guards_expression(lengths), self._shapes.evaluate_guards_expression
        compiled = compile(code or "True", "<conditions>", "eval")
        return lambda *given: bool(holds(compiled, given))


def usual(length: Any) -> int:
    """A length, or the usual value of a dynamic one. It is 0 if it depends on the data."""
    return length if isinstance(length, int) else length.node.hint or 0
