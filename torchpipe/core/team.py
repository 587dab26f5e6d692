"""Several processes walking one chain in step.

Wherever a collective follows, the ranks first meet and compare places. A rank that skipped the place is already at a
later one, so those at the earlier place skip it too, and no collective is ever out of step.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpipe.core import ranks
from torchpipe.core.devices import named_roots
from torchpipe.core.errors import warn
from torchpipe.core.state import is_sharded

if TYPE_CHECKING:
    from torchpipe.core.plan import Place
    from torchpipe.core.update import Update

BETWEEN_BATCHES = math.inf
MESSAGE_LENGTH = 6
_advice_given = False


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
        ranks.connect()
        self.size, self.rank = ranks.world_size(), ranks.rank()
        self._table = torch.zeros(self.size, MESSAGE_LENGTH, dtype=torch.float64)
        self._warned = False

    def exchange(self, position: float, *values: float) -> list[list[float]] | None:
        """Every rank's ``values`` if all are at ``position``; None if some rank has gone past it."""
        cells = self._table.numpy()
        while True:
            cells[:] = 0
            cells[self.rank, : 1 + len(values)] = (position, *values)
            dist.all_reduce(self._table, group=ranks.connect())
            positions = cells[:, 0].tolist()
            if position == min(positions):
                return cells[:, 1 : 1 + len(values)].tolist() if position == max(positions) else None

    def total(self, place: "Place", *values: float) -> list[float] | None:
        """Meet at ``place`` and add up ``values``. None means that a rank skipped it, and so must this one."""
        rows = self.exchange(place.number, *values)
        if rows is not None:
            return [sum(column) for column in zip(*rows)]
        if not self._warned:
            self._warned = True
            warn(f"Only some ranks reached {place} in batch {place.plan.context.batch}, so all of them skip it.")
        return None

    def averager(self, update: "Update") -> "GradientAverager":
        return GradientAverager(update)


class _Gate(nn.Module):
    """What DistributedDataParallel wraps: the parameters of one update, and a forward that passes the loss on.

    So the user's module stays unwrapped, any of its methods may be called, and a GAN's updates have their own buckets.
    """

    def __init__(self, parameters: list[Tensor], sparse_layers: list[nn.Module]) -> None:
        super().__init__()
        self.sparse_layers = nn.ModuleList(sparse_layers)  # DDP expects a sparse gradient by the layer's type
        # Every backward reaches the anchor, so a rank with no loss of its own still takes part.
        self.anchor = nn.Parameter(parameters[0].new_zeros(()))
        held = set(self.sparse_layers.parameters())
        for index, parameter in enumerate(parameters):
            if parameter not in held:
                self._parameters[f"parameter{index}"] = parameter  # type: ignore[assignment]

    def forward(self, loss: Tensor) -> Tensor:
        return loss + self.anchor.to(loss.device)


class _InPython(torch.autograd.Function):
    """Calls a function from where torch hands its C++ warnings to Python, and does not print them."""

    @staticmethod
    def forward(ctx: Any, fn: Callable[[], None]) -> None:
        with torch.enable_grad():
            fn()


def _through(ddp: Any, loss: Tensor) -> Tensor:
    """``ddp(loss)``, without DDP's advice to turn off ``find_unused_parameters``, which users cannot follow."""
    global _advice_given
    if _advice_given:  # it comes once per process
        return cast(Tensor, ddp(loss))
    results: list[Tensor] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        _InPython.apply(lambda: results.append(ddp(loss)))
    _advice_given = any("find_unused_parameters" in str(warning.message) for warning in caught)
    return results[0]


class GradientAverager:
    """Averages one update's gradients over the ranks, once per window, while its last backward runs."""

    def __init__(self, update: "Update") -> None:
        self.update = update
        self.needs_every_backward = talks_in_forward(update.plan.context.module)
        self._ddp: Any = None
        self._watched: list[int] | None = None
        self._averaged = False

    def forget(self) -> None:
        """Gradients were loaded, which DDP has not seen arrive."""
        self._watched = None

    def _current(self) -> Any:
        # fully_shard reduces its own parameters' gradients.
        parameters = [p for p in self.update.parameters() if p.requires_grad and not is_sharded(p)]
        if (watched := list(map(id, parameters))) != self._watched:
            self._watched, self._ddp = watched, None
            if parameters:
                layers = [m for root in named_roots(self.update.plan.context.module).values() for m in root.modules()]
                sparse = [m for m in layers if getattr(m, "sparse", False) is True and id(m.weight) in watched]
                gate = _Gate(parameters, sparse)
                self._ddp = nn.parallel.DistributedDataParallel(gate, find_unused_parameters=True, init_sync=False)
                # DDP passes over parameters that it has seen no gradient for, so show it those that came earlier.
                earlier = [p.sum() * 0 for p in parameters if p.grad is not None and not p.grad.is_sparse]
                if earlier:
                    torch.autograd.backward(earlier)
        return self._ddp

    def watch(self, loss: Tensor, inputs: list[Tensor] | None, closing: bool) -> tuple[Tensor, list[Tensor] | None]:
        """The loss and ``inputs`` to call backward with. On a closing one, that call averages the gradients."""
        if inputs is not None and any(map(is_sharded, inputs)):
            inputs = None  # the graph holds fully_shard's gathered copies, not these
        if not closing or (ddp := self._current()) is None:
            return loss, inputs
        self._averaged = True
        return _through(ddp, loss), None if inputs is None else [*inputs, ddp.module.anchor]

    def finish(self) -> None:
        """Average now, if no backward on this rank did."""
        with torch.enable_grad():
            if not self._averaged and (ddp := self._current()) is not None:
                loss = ddp.module.anchor.detach()
                for layer in ddp.module.sparse_layers:  # DDP insists on a gradient for each, if only an empty one
                    no_rows = torch.zeros(0, dtype=torch.long, device=layer.weight.device)
                    loss = loss + nn.functional.embedding(no_rows, layer.weight, sparse=True).sum()
                _through(ddp, loss).backward()
        self._averaged = False
