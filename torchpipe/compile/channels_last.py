"""Convolutions on a GPU in the channels-last layout, which its tensor cores read. The user's tensors keep theirs."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.torch_private.inductor import untraced

aten = torch.ops.aten


def decompositions() -> dict[Any, Any]:
    """A new table, for lowering one graph. Inductor merges the copies into the kernels next to them."""
    converted: set[Tensor] = set()

    def convert(*images: Tensor) -> list[Tensor]:
        copies = [aten.alias(each.contiguous(memory_format=torch.channels_last)) for each in images]
        converted.update(copies)
        return copies

    def forward(x: Tensor, weight: Tensor, *args: Any) -> Any:
        if x.ndim != 4 or x in converted:
            return NotImplemented
        eager = untraced(aten.convolution.default, x, weight, *args)
        result = aten.convolution.default(*convert(x, weight), *args)
        return result.new_empty_strided(eager.shape, eager.stride()).copy_(result)  # `view` depends on the strides

    def backward(grad: Tensor, x: Tensor, weight: Tensor, *args: Any) -> Any:
        if x.ndim != 4 or x in converted:
            return NotImplemented
        return aten.convolution_backward.default(*convert(grad, x, weight), *args)

    return {aten.convolution.default: forward, aten.convolution_backward.default: backward}
