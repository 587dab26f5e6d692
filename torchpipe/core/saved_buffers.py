"""A copy of the buffers that a forward pass writes to, such as BatchNorm's statistics, so that it can be undone."""

import collections
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core.context import Scope
from torchpipe.utils.torch_private import flattened, own_buffers, tensor_version

LARGEST_ALWAYS_COPIED = 1 << 16  # elements. A larger buffer is most often a mask, and is copied once it has changed.


class SavedBuffers:
    """Copies all buffers of one dtype in a single call, but for those of torch's criteria, which only read theirs.

    BatchNorm's kernels leave no sign of their writes.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        layers = dict.fromkeys(layer for module in modules for layer in module.modules())
        tables = [own_buffers(layer) for layer in layers if type(layer).__module__ != nn.L1Loss.__module__]
        self.slots = [(table, name) for table in tables for name, _ in table.items()]
        self._buffers: list[Any] = []
        self._unchanged: dict[tuple[int, str], tuple[Tensor, int]] = {}
        self._groups: list[list[Tensor]] = []
        self._shapes: list[list[torch.Size]] = []
        self._copies: list[Tensor] = []
        for table, name in self.slots:
            if _is_plain(buffer := table[name]) and buffer.numel() > LARGEST_ALWAYS_COPIED:
                self._unchanged[id(table), name] = buffer, tensor_version(buffer)

    def save(self, scope: Scope | None = None, unless: Tensor | None = None) -> None:
        """Copy the buffers. Where the flag ``unless`` is 1 the earlier copy stays, without a host sync."""
        self._group()
        if not self._groups:
            return
        shapes = [[buffer.shape for buffer in group] for group in self._groups]
        if scope is None or unless is None or shapes != self._shapes:
            self._shapes = shapes
            self._copies = list(map(flattened, self._groups))
            return
        for index, group in enumerate(self._groups):
            if scope.queue is not None and group[0].device == scope.device:
                self._copies[index] = scope.queue.resident(("buffers", index), self._copies[index])
            scope.launch(_copy_unless, self._copies[index], group, unless)

    def _group(self) -> None:
        buffers = [table[name] for table, name in self.slots]
        written = [key for key, (large, version) in self._unchanged.items() if tensor_version(large) != version]
        if not written and len(buffers) == len(self._buffers) and all(map(operator.is_, buffers, self._buffers)):
            return
        self._buffers = buffers
        self._unchanged = {key: value for key, value in self._unchanged.items() if key not in written}
        left_out = {id(large) for large, _ in self._unchanged.values()}
        groups = collections.defaultdict(list)
        for buffer in {id(each): each for each in buffers if _is_plain(each) and id(each) not in left_out}.values():
            groups[buffer.device, buffer.dtype].append(buffer)
        self._groups = list(groups.values())

    def restore(self, only_non_finite: bool = False) -> None:
        """Put the buffers back as they were at the latest ``save``."""
        for (table, name), buffer in zip(self.slots, () if only_non_finite else self._buffers):
            table[name] = buffer
        for copy, group, shapes in zip(self._copies, self._groups, self._shapes):
            for buffer, shape, flat in zip(group, shapes, copy.split([shape.numel() for shape in shapes])):
                saved = flat.view(shape)
                if buffer.shape != shape:
                    buffer.data = buffer.data if only_non_finite else saved.clone()
                else:
                    buffer.data.copy_(buffer.where(buffer.isfinite(), saved) if only_non_finite else saved)


def _is_plain(buffer: Any) -> bool:
    is_dense = type(buffer) is Tensor and buffer.layout is torch.strided
    return is_dense and not (buffer.is_inference() or buffer.is_quantized or (buffer.requires_grad and buffer.is_leaf))


@torch.no_grad()
def _copy_unless(copy: Tensor, buffers: list[Tensor], flag: Tensor) -> None:
    torch.where(flag.to(copy.device) > 0, copy, flattened(buffers), out=copy)
