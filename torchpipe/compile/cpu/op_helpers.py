"""Helpers to define custom operators and to write decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.torch_private.dynamic_shapes import size_hint

aten = torch.ops.aten
library = torch.library.Library("torchpipe", "FRAGMENT")


def define_op(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    """Register a custom CPU operator, which Inductor calls as it is. ``fake`` returns empty results for tracing."""
    library.define(name + schema, tags=list(tags or [torch.Tag.flexible_layout]))
    library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"torchpipe::{name}", fake, lib=library)
    return getattr(torch.ops.torchpipe, name).default


def is_cpu_float32(*tensors: Tensor) -> bool:
    """Whether all tensors are float32, on the CPU and not empty. Comparing a dynamic size itself would add a guard."""
    return all(tensor.is_cpu and tensor.dtype is torch.float32 and size_hint(tensor.numel()) for tensor in tensors)


def to_nhwc(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1)


def to_nchw(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)


def in_layout_of(original: Tensor, result: Tensor) -> Tensor:
    """Give a forward result its eager strides. ``view`` depends on them, and so does the mask of a dropout."""
    return result.new_empty_strided(original.shape, original.stride()).copy_(result)


def only_needed(output_mask: list[bool], *gradients: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, output_mask))
