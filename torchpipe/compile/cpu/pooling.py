"""Max pooling of images and volumes in the channels-last layout.

torch's own kernel is vectorised only in this layout, and the backward pass that Inductor generates is not vectorised.
"""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import aten, define_op, in_layout_of, is_cpu_float32
from torchpipe.compile.torch_private.inductor import untraced


def _decompositions(dims: int, layout: torch.memory_format) -> dict[Any, Any]:
    """Define the operators for inputs with ``dims`` spatial axes."""
    name, sizes = f"max_pool{dims}d", f"int[{dims}]"
    torchs, torchs_backward = getattr(aten, f"{name}_with_indices"), getattr(aten, f"{name}_with_indices_backward")

    def pool(x: Tensor, *settings: Any) -> Any:
        return torchs.default(x.contiguous(memory_format=layout), *settings)

    def empty_gradient(gradient: Tensor, shape: list[int], *_: Any) -> Tensor:
        return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)

    def pool_backward(gradient: Tensor, shape: list[int], *settings: Any) -> Any:
        # The kernel reads only the shape of the forward input, so the input need not be saved.
        result = empty_gradient(gradient, shape)
        return torchs_backward.grad_input(gradient, result, *settings, grad_input=result)

    options = f"{sizes} kernel, {sizes} stride=[], {sizes} padding=0, {sizes} dilation=1, bool ceil=False"
    ours = define_op(name, f"(Tensor x, {options}) -> (Tensor, Tensor)", pool, pool)
    options = f"{sizes} kernel, {sizes} stride, {sizes} padding, {sizes} dilation, bool ceil, Tensor indices"
    schema = f"(Tensor gradient, SymInt[] shape, {options}) -> Tensor"
    ours_backward = define_op(f"{name}_backward", schema, pool_backward, empty_gradient)

    def forward(x: Tensor, *settings: Any) -> Any:
        if x.ndim != dims + 2 or not is_cpu_float32(x):
            return NotImplemented
        pooled, indices = ours(x, *settings)
        original, _ = untraced(torchs.default, x, *settings)
        return in_layout_of(original, pooled), indices

    def backward(gradient: Tensor, x: Tensor, *settings: Any) -> Any:
        if x.ndim != dims + 2 or not is_cpu_float32(x):
            return NotImplemented
        return ours_backward(gradient.contiguous(memory_format=layout), list(x.shape), *settings)

    return {torchs.default: forward, torchs_backward.default: backward}


DECOMPOSITIONS = _decompositions(2, torch.channels_last) | _decompositions(3, torch.channels_last_3d)
