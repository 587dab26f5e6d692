"""What the rewrites share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.torch_private import usual

aten = torch.ops.aten
library = torch.library.Library("torchpipe", "FRAGMENT")


def define(name: str, signature: str, kernel: Callable[..., Any], shapes: Callable[..., Any], *tags: Any) -> Any:
    """An operator of ours. Inductor calls it, and generates nothing in its place."""
    library.define(name + signature, tags=list(tags or [torch.Tag.flexible_layout]))
    library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"torchpipe::{name}", shapes, lib=library)
    return getattr(torch.ops.torchpipe, name).default


def size(tensor: Tensor) -> int:
    """The number of elements to decide by. To compare a dynamic one would tie the graph to the outcome."""
    return usual(tensor.numel())


def is_plain(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype is torch.float32 and size(tensor) for tensor in tensors)


def channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1)


def channels_first(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)


def laid_out_as(original: Tensor, result: Tensor) -> Tensor:
    """The layout of a forward result shows: ``view`` depends on it, and so does the order of a dropout's draws."""
    return result.new_empty_strided(original.shape, original.stride()).copy_(result)
