"""The process group of several processes, which run one chain in lockstep.

Before each collective the ranks compare the numbers of their nodes. A rank that skipped a node is already at a later
one, so the ranks at the earlier node skip it too, and no collective ever hangs.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpipe.core.plan import Plan
from torchpipe.core.process_group import GradientReducer, ProcessGroup, Totals
from torchpipe.core.protocols import Batch, Data
from torchpipe.distributed import ranks
from torchpipe.distributed.reducer import DDPReducer
from torchpipe.distributed.wire import Column, wire
from torchpipe.utils import launcher, rng_state
from torchpipe.utils.errors import warn
from torchpipe.utils.modules import has_collectives_in_forward
from torchpipe.utils.nested import rebuild, to_device
from torchpipe.utils.state_dicts import is_sharded

T = TypeVar("T")

_BETWEEN_BATCHES = math.inf
# A rank that has another batch offers its rank, so the minimum says which rank can lend a batch.
_UNKNOWN = -1
_NO_DATA = math.inf


def process_group_for(plan: Plan) -> ProcessGroup:
    """The group of the processes that run this script."""
    if ranks.world_size() > 1:
        return MultiProcess(plan)
    if not ranks.is_connected():
        launcher.warn_of_unjoined_tasks()
    return ProcessGroup()


class MultiProcess(ProcessGroup):
    """Several processes. Their messages stay on the host, so they never wait for a GPU."""

    def __init__(self, plan: Plan) -> None:
        self.size = ranks.world_size()
        self._plan = plan
        self._scope = scope = plan.scope
        self._wire = wire()
        scope.module = _unwrapped(scope.module)
        # Plain evaluation needs no message per batch: each rank works through its shard alone.
        self.in_lockstep = (
            scope.training
            or has_collectives_in_forward(scope.module)
            or any(node.traits.uses_collectives for node in plan.nodes)
        )
        self._supply = Column(_NO_DATA, _NO_DATA, _NO_DATA)
        self._loaded_buffers: list[Tensor] | None = None
        self._warned = self._is_reading = False
        if scope.training and not plan.trains and any(step.gradient for step in plan.steps):
            warn(
                f"The chain of {scope.name!r} holds no Backward, so no gradients are averaged between the processes. "
                "Train through tp.Backward and tp.Optimize."
            )

    def _exchange(self, position: float, *values: float) -> list[Column] | None:
        """Each of ``values`` over the ranks, if all are at ``position``; None if some rank has gone past it."""
        while True:
            positions, *columns = self._wire.columns((position, *values))
            if position == positions.least:
                return columns if position == positions.most else None

    def _between_batches(self, *values: float) -> list[Column]:
        """Each of ``values`` over the ranks. No rank can be past this point, and this waits for slower ranks."""
        return self._exchange(_BETWEEN_BATCHES, *values) or []

    def all_reduce(self, node: int, *values: float) -> list[float] | None:
        scope, nodes = self._scope, self._plan.nodes
        # The batch counts too, for ranks that work through an evaluation pass alone.
        columns = self._exchange(scope.batch * len(nodes) + node, *values)
        if columns is not None:
            return [column.total for column in columns]
        if self.in_lockstep and not self._warned:
            self._warned = True
            warn(f"Only some ranks reached {nodes[node]} in batch {scope.batch}, so all of them skip it.")
        return None

    def all_reduce_tensor(self, node: int, number: Tensor) -> Tensor | None:
        if number.is_cpu:  # reading it waits for nothing, and the wire is much faster than gloo
            sums = self.all_reduce(node, number.item())
            return None if sums == [0] else number.new_tensor(sums).squeeze()
        total = number.clone()
        dist.all_reduce(total)
        return total

    def mean_on_main(self, tensors: list[Tensor | None]) -> list[Tensor | None] | None:
        layouts = ranks.gather([None if t is None else (t.shape, t.dtype, t.is_sparse) for t in tensors])
        means: list[Tensor | None] = []
        for own, *of_ranks in zip(tensors, *layouts):
            layout = next(filter(None, of_ranks), None)
            total = None if layout is None else _sum_over_ranks(own, *layout)
            means.append(total / self.size if total is not None and ranks.rank() == 0 else None)
        return means if ranks.rank() == 0 else None

    def gather(self, value: T) -> list[T]:
        return ranks.gather(value)

    def on_main(self, fn: Callable[[], T]) -> T:
        return ranks.on_main(fn)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not is_sharded(tensor):
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, 0, group=None if dense.is_cuda else ranks.connect())
                if dense.data_ptr() != tensor.data_ptr():
                    tensor.detach().copy_(dense)

    @contextlib.contextmanager
    def shared_rng(self) -> Iterator[None]:
        """Rank 0's RNG state advances as a single process's would. The other ranks get their own back."""
        own = rng_state.get_state()
        device = self._scope.device
        on_gpu = own["cuda"][device.index] if device.type == "cuda" and "cuda" in own else None
        first, first_on_gpu = ranks.share((own, on_gpu))
        if ranks.rank() == 0:
            yield
            return
        with rng_state.preserved():
            rng_state.set_state({name: state for name, state in first.items() if name != "cuda"})
            if first_on_gpu is not None:
                rng_state.cuda_generators()[device.index].set_state(first_on_gpu)
            yield

    def reducer(self, parameters: Callable[[], list[Tensor]], node: int) -> GradientReducer:
        return DDPReducer(parameters, self._plan, node)

    def sync_step(self, data: Data, signal: int, timer_is_due: bool) -> tuple[int, bool]:
        if not self.in_lockstep:
            if not (signal and self._is_reading):
                return 0, False
            self._is_reading = False
            self._between_batches(0, 0, 0, signal)  # the others come here too, or to the end of their shard
            return signal, False
        if self._loaded_buffers is not None:
            for buffer, loaded in zip(self._buffers(), self._loaded_buffers):
                buffer.detach().copy_(loaded)
            self._loaded_buffers = None
        self._scope.is_padding = False
        own = _offer(data.has_next()), self._scope.run.stopping, signal, timer_is_due and ranks.rank() == 0
        self._supply, stops, signals, timer = self._between_batches(*own)
        if stops.most:
            self._agree_on_stop()
        return int(signals.most), bool(timer.most)

    def _agree_on_stop(self) -> None:
        """Give all ranks the stop reason of the lowest rank that has one. Divergence takes precedence."""
        run = self._scope.run
        reports = ranks.gather((run.stop_reason, run.diverged, run.stopping))
        run.diverged = any(diverged for _, diverged, _ in reports)
        run.stopping = any(stopping for _, _, stopping in reports)
        reasons = [reason for reason, diverged, _ in reports if reason is not None and diverged == run.diverged]
        run.stop_reason = reasons[0] if reasons else None

    def is_out_of_data(self, data: Data) -> bool:
        return self._supply.least == _NO_DATA

    def batches(self, own: Iterator[Batch]) -> Iterator[Batch]:
        self._is_reading = True
        return iter(lambda: self._filled(next(own, None)), None) if self.in_lockstep else own

    def _filled(self, batch: Batch | None) -> Batch | None:
        """This rank's batch; another rank's as padding, while only other ranks have data; or None at the end."""
        if self._supply.least == _UNKNOWN:
            (self._supply,) = self._between_batches(_offer(batch is not None))
        if self._supply.most != _NO_DATA or self._supply.least == _NO_DATA:
            return batch
        source = int(self._supply.least)
        offered = to_device(batch[0], torch.device("cpu")) if batch and ranks.rank() == source else None
        padding = ranks.share(offered, source)
        if batch is not None:
            return batch
        self._scope.is_padding = True
        return padding, 0

    def end_batches(self, samples: int, batches: int, tokens: float) -> Totals:
        self._is_reading = False
        # A rank that skipped a node in the last batch lets the other ranks skip it here.
        own = samples, batches, self._scope.run.stopping, 0, tokens
        all_samples, all_batches, stops, signals, all_tokens = self._between_batches(*own)
        if signals.most:
            return Totals(0, 0, int(signals.most))
        if stops.most:
            self._agree_on_stop()
        if self._scope.training:
            self.broadcast(self._buffers())  # each rank's running statistics have followed its own batches
        return Totals(int(all_samples.total), int(all_batches.total), tokens=all_tokens.total)

    def share_summary(self, summary: dict[str, Any]) -> None:
        """Values logged per batch differ between ranks, and decisions are taken on the summary."""
        scope = self._scope
        numbers = ranks.share({name: value for name, value in summary.items() if isinstance(value, float)})
        summary.update(numbers)
        scope.run.metrics_buffer.epoch_values.update({f"{scope.name}/{name}": value for name, value in numbers.items()})

    def end_stage(self, signal: int) -> int:
        self._agree_on_stop()
        return max(ranks.gather(signal))

    def _buffers(self) -> list[Tensor]:
        # Buffers outside the state dict are caches and masks, whose shapes may differ between ranks.
        stored = (value for module in self._plan.modules() for value in module.state_dict(keep_vars=True).values())
        return list(dict.fromkeys(v for v in stored if isinstance(v, Tensor) and not isinstance(v, nn.Parameter)))

    def state_dict(self) -> list[Tensor] | None:
        """This rank's buffers while they differ from the others', within a training pass."""
        if self._loaded_buffers:
            return self._loaded_buffers
        return self._buffers() if self._scope.training and self._scope.batch else None

    def load_state_dict(self, state: list[Tensor] | None) -> None:
        self._loaded_buffers = state  # the modules are loaded later, with rank 0's


def _offer(has_batch: bool | None) -> float:
    if has_batch is None:
        return _UNKNOWN
    return ranks.rank() if has_batch else _NO_DATA


def _sum_over_ranks(own: Tensor | None, shape: torch.Size, dtype: torch.dtype, is_sparse: bool) -> Tensor:
    if is_sparse:
        shares = [share for share in ranks.gather(None if own is None else own.cpu()) if share is not None]
        return sum(shares[1:], shares[0])
    total = torch.zeros(shape, dtype=dtype, device="cpu")
    if own is not None:
        total.copy_(own)
    dist.all_reduce(total, group=ranks.connect())
    return total


def _unwrapped(module: Any) -> Any:
    """``module`` without a user's own DistributedDataParallel, which would reduce each gradient a second time."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        warn("torchpipe averages gradients itself, so it bypasses this DistributedDataParallel. Leave it out.")
        return module.module
    if isinstance(module, (Mapping, tuple, list)):
        items = list(module.values() if isinstance(module, Mapping) else module)
        if any(isinstance(item, nn.parallel.DistributedDataParallel) for item in items):
            return rebuild(module, [_unwrapped(item) for item in items])
    return module
