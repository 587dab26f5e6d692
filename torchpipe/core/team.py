"""Several processes walking one chain in step.

Wherever a collective follows, the ranks first meet and compare places. A rank that skipped the place is already at a
later one, so those at the earlier place skip it too, and no collective is ever out of step.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn

from torchpipe.core import ranks
from torchpipe.core.devices import named_roots
from torchpipe.core.errors import warn
from torchpipe.core.state import is_sharded
from torchpipe.core.wire import wire

if TYPE_CHECKING:
    from torchpipe.core.plan import Place

BETWEEN_BATCHES = math.inf


def talks_in_forward(module: Any) -> bool:
    """Whether a module runs collectives of its own, so that all ranks must run it equally often."""
    roots = named_roots(module).values()
    return any(
        isinstance(part, nn.SyncBatchNorm) or hasattr(part, "set_requires_gradient_sync")
        for root in roots
        for part in root.modules()
    )


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give all ranks rank 0's values."""
    for tensor in tensors:
        if not is_sharded(tensor):
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0, group=None if dense.is_cuda else ranks.connect())
            if dense.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(dense)


class Team:
    """The ranks of one pass. Its messages stay on the host, so they never wait for a GPU."""

    def __init__(self) -> None:
        self._wire = wire()
        self.size, self.rank = ranks.world_size(), ranks.rank()
        self._warned = False

    def exchange(self, position: float, *values: float) -> list[list[float]] | None:
        """Every rank's ``values`` if all are at ``position``; None if some rank has gone past it."""
        while True:
            rows = self._wire.rows((position, *values))
            positions = [row[0] for row in rows]
            if position == min(positions):
                return [list(row[1 : 1 + len(values)]) for row in rows] if position == max(positions) else None

    def total(self, place: "Place", *values: float) -> list[float] | None:
        """Meet at ``place`` and add up ``values``. None means that a rank skipped it, and so must this one."""
        rows = self.exchange(place.number, *values)
        if rows is not None:
            return [sum(column) for column in zip(*rows)]
        if not self._warned:
            self._warned = True
            warn(f"Only some ranks reached {place} in batch {place.plan.context.batch}, so all of them skip it.")
        return None
