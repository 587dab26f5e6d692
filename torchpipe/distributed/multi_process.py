"""The process group of several processes, which run one chain in lockstep."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpipe.core.node import SKIP, Node, Role
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import GradientReducer, ProcessGroup, Totals
from torchpipe.core.protocols import Batch, Call, Data
from torchpipe.distributed import ranks, replicas
from torchpipe.distributed.lockstep import Lockstep, acts_on_each_rank
from torchpipe.distributed.mesh import Mesh
from torchpipe.distributed.random_numbers import RandomNumbers
from torchpipe.distributed.reducer import BucketReducer
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.modules import has_collectives_in_forward, plain_name
from torchpipe.utils.nested import rebuild, to_device
from torchpipe.utils.sharding import reshard
from torchpipe.utils.torch_private import count_collectives

T = TypeVar("T")

# A rank that has another batch offers its rank, so the minimum says which rank can lend a batch.
_UNKNOWN = -1
_NO_DATA = math.inf


class _Communication(enum.IntEnum):
    """The collectives that the Steps have been seen to run."""

    NONE = 0
    KNOWN = 1  # those of a sharded model, SyncBatchNorm or `tp.distributed.gather`
    OWN = 2  # the user's, which cannot tell padding from data


class MultiProcess(ProcessGroup):
    """Several processes. Their messages stay on the host, so they never wait for a GPU."""

    _data: Data
    _alarms: Callable[[], tuple[int, bool]]

    def __init__(self, plan: Plan, mesh: Mesh, modules: Iterable[nn.Module]) -> None:
        """``modules`` are all that the run can reach."""
        self.size, self.data_size, self.data_rank = ranks.world_size(), mesh.size, mesh.rank
        self._plan, self._mesh = plan, mesh
        self._scope = scope = plan.scope
        self._lockstep = Lockstep(plan, self._own_status)
        self._random_numbers = RandomNumbers(mesh)
        self._wrappers = []
        if plan.trains or not scope.training:  # a Step that calls backward itself relies on its wrapper
            scope.module = _unwrapped(scope.module)
            layers = {layer for module in modules for layer in module.modules()}
            self._wrappers = [layer for layer in layers if isinstance(layer, nn.parallel.DistributedDataParallel)]
        self._is_sharded = has_collectives_in_forward([*plan.modules()]) or mesh.has_shards
        self._communication = _Communication.KNOWN if self._is_sharded else _Communication.NONE
        self._shares_values = scope.training or any(node.traits.uses_collectives for node in plan.nodes)
        # Plain evaluation needs no message per batch. The first batch shows whether it is plain.
        self.in_lockstep = self._shares_values or self._is_sharded or bool(plan.steps)
        self._known_collectives = 0
        self._loaded_buffers: list[Tensor] | None = None
        self._checks_weights_after: int | None = -1
        self._warned = self._is_reading = self._has_observed = self._has_output = False
        # Whether a rank that is out of data loses nothing by running no node, and only joining the update.
        self._may_idle = self._lockstep.final is not None and not any(map(_needs_every_batch, plan.nodes))

    @property
    def step_communicates(self) -> bool:  # type: ignore[override]
        return self._communication > _Communication.NONE

    def wrap_step(self, step: Node[Any], call: Call) -> Call:
        return functools.partial(self._observe, step is self._plan.steps[-1], call)

    def _observe(self, is_last: bool, call: Call, data: Any) -> Any:
        before = self._is_sharded or count_collectives() - self._known_collectives
        output = call(data)
        self._has_output |= output is not SKIP
        if not self._is_sharded and count_collectives() - self._known_collectives != before:
            self._communication = _Communication.OWN
        is_unwanted = self._scope.is_padding and is_last and not (self._shares_values or self.step_communicates)
        return SKIP if is_unwanted else output

    @contextlib.contextmanager
    def collective(self, device: torch.device) -> Iterator[Any]:
        self._communication = max(self._communication, _Communication.KNOWN)
        if self.all_reduce(self._scope.node.number) is None:
            raise PipelineError("Only some ranks have called gather.", "Call it in every batch, on all ranks.")
        before = count_collectives()
        yield self._mesh.group(self._mesh.members, device)
        self._known_collectives += count_collectives() - before

    def all_reduce(self, node: int, *values: float) -> list[float] | None:
        if (columns := self._lockstep.at(node, values)) is not None:
            return [column.total / len(self._mesh.peers) for column in columns]
        if self._shares_values and not self._warned and self._plan.nodes[node].role is not Role.ACCUMULATOR:
            self._warned = True
            warn(f"Only some ranks reached {self._plan.nodes[node]} in batch {self._scope.batch}, so all skip it.")
        return None

    def all_reduce_tensor(self, number: Tensor) -> Tensor:
        total = number.clone()
        if self.data_size > 1:
            dist.all_reduce(total, group=self._mesh.group(self._mesh.members, number.device))
        return total

    def gather(self, value: T) -> list[T]:
        values = ranks.gather(value if ranks.rank() == self._mesh.peers[0] else None)
        return [values[rank] for rank in self._mesh.leaders]  # type: ignore[misc]

    def largest(self, value: int) -> int:
        return max(ranks.gather(value))

    def on_main(self, fn: Callable[[], T]) -> T:
        return ranks.on_main(fn)

    def shared_rng(self) -> contextlib.AbstractContextManager[None]:
        return self._random_numbers.shared(self._scope.device)

    def reducer(self, parameters: Callable[[], list[Tensor]]) -> GradientReducer:
        return BucketReducer(parameters, self._plan, self._mesh)

    @contextlib.contextmanager
    def in_pass(self, data: Data, alarms: Callable[[], tuple[int, bool]]) -> Iterator[None]:
        self._data, self._alarms = data, alarms
        self._lockstep.has_status = self._is_reading = False
        self._random_numbers.begin_pass(self._scope.device)
        if self._checks_weights_after == -1:
            self._checks_weights_after = self._scope.run.attempts if self._scope.training else None
        if self._loaded_buffers is not None:
            for buffer, loaded in zip(self._buffers(), self._loaded_buffers):
                buffer.detach().copy_(loaded)
            self._loaded_buffers = None
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:  # which a Step may call by its own name
                stack.enter_context(wrapper.no_sync())
                stack.callback(setattr, wrapper, "require_forward_param_sync", True)
                wrapper.require_forward_param_sync = False
            yield

    def _own_status(self) -> tuple[float, ...]:
        signal, timer_is_due = self._alarms()
        offer = _offer(self._data.has_next())
        return offer, self._scope.run.stopping, signal, timer_is_due and ranks.rank() == 0, self._communication

    def sync_step(self) -> tuple[int, bool, bool]:
        lockstep = self._lockstep
        self._scope.is_padding = lockstep.has_met = False
        if not self.in_lockstep and not lockstep.has_status:
            signal = self._alarms()[0] if self._is_reading else 0
            if signal:
                self._is_reading = False
                lockstep.between_batches(0, 0, 0, signal)  # the others come here too, or to the end of their shard
            return signal, False, self._scope.run.stopping
        if not lockstep.has_status:
            lockstep.between_batches()
        status, lockstep.has_status = lockstep.status, False
        self._supply = status.supply
        if status.stopping.most:
            self._agree_on_stop()
        return int(status.signal.most), bool(status.timer.most), bool(status.stopping.most)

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
        return iter(lambda: self._filled(next(own, None)), None)

    def _filled(self, batch: Batch | None) -> Batch | None:
        """This rank's batch; padding, while only other ranks have data; or None at the end."""
        if not self.in_lockstep:
            return batch
        lockstep, supply = self._lockstep, self._supply
        if supply.least == _UNKNOWN and self._may_idle and self._has_observed and not self.step_communicates:
            if batch is None and not lockstep.are_all_between_batches():
                self._scope.is_padding, batch = True, (SKIP, 0)
        else:
            if supply.least == _UNKNOWN:
                (supply,) = lockstep.between_batches(_offer(batch is not None))
            if supply.most == _NO_DATA != supply.least:
                batch = self._padded(batch, source=int(supply.least))
        lockstep.has_status = False
        return batch

    def _padded(self, batch: Batch | None, source: int) -> Batch:
        """Ranks that are out of data run the batch of the rank ``source``."""
        self._check_can_pad()
        offered = to_device(batch[0], torch.device("cpu")) if batch and ranks.rank() == source else None
        padding = ranks.share(offered, source)
        self._scope.is_padding = batch is None
        return batch or (padding, 0)

    def _check_can_pad(self) -> None:
        if self._lockstep.status.communication.most == _Communication.OWN:
            raise PipelineError(
                f"The Step of {self._scope.name!r} runs collectives of its own, and the data does not give all ranks "
                "the same number of samples. Padding would enter those collectives as if it were data.",
                "Gather with tp.distributed.gather, which leaves padding out, or give the data drop_last=True.",
            )

    def end_batch(self) -> None:
        if not self.in_lockstep:
            return
        lockstep, scope = self._lockstep, self._scope
        has_skipped = scope.training and self.step_communicates and self._plan.steps and not self._has_output
        (lockstep.end_skipped_batch if has_skipped else lockstep.end_batch)()
        self._has_observed, self._has_output = True, False
        self._communication = _Communication(int(lockstep.status.communication.most))
        self.in_lockstep = self._shares_values or self.step_communicates
        if self.will_pad:
            self._check_can_pad()
        before = self._checks_weights_after
        if before is not None and (scope.run.attempts > before or not self._plan.trains):
            self._checks_weights_after = None
            self._check_weights("After the first update")

    def _check_weights(self, when: str) -> None:
        scope, plan = self._scope, self._plan
        scope.flush()
        named = {each: "a parameter outside the model" for update in plan.updates for each in update.parameters()}
        for module in reversed(plan.modules()):
            named |= {each: plain_name(module, name) for name, each in module.named_parameters()}
        replicas.check_alike(self._mesh, named, when)

    def end_batches(self, samples: int, batches: int, tokens: float) -> Totals:
        self._is_reading = False
        # A rank that skipped a node in the last batch lets the other ranks skip it here.
        *sums, signals = self._lockstep.between_batches(samples, batches, tokens, 0)
        self._lockstep.has_status = False
        if signals.most:
            return Totals(0, 0, int(signals.most))
        if self._lockstep.status.stopping.most:
            self._agree_on_stop()
        reshard(self._plan.modules() if self._is_sharded else ())
        if self._scope.training:
            replicas.broadcast(self._mesh, self._buffers())  # running statistics have followed each rank's batches
        all_samples, all_batches, all_tokens = (column.total / len(self._mesh.peers) for column in sums)
        return Totals(int(all_samples), int(all_batches), tokens=all_tokens)

    def end_pass(self, summary: dict[str, Any], is_cut: bool) -> None:
        """Values logged per batch differ between ranks, and decisions are taken on the summary."""
        scope = self._scope
        if scope.training and not scope.run.diverged:
            self._check_weights(f"At the end of epoch {scope.epoch}")
        self._random_numbers.end_pass(scope.device, is_cut)
        numbers = ranks.share({name: value for name, value in summary.items() if isinstance(value, float)})
        summary.update(numbers)
        scope.run.metrics_buffer.epoch_values.update({f"{scope.name}/{name}": value for name, value in numbers.items()})

    def report_failure(self) -> bool:
        are_at_messages = self._is_reading and self._has_observed and not self.step_communicates
        return are_at_messages and self._lockstep.report_failure()

    def end_stage(self, signal: int) -> int:
        self._agree_on_stop()
        return self.largest(signal)

    def _buffers(self) -> list[Tensor]:
        # Buffers outside the state dict are caches and masks, whose shapes may differ between ranks.
        stored = (value for module in self._plan.modules() for value in module.state_dict(keep_vars=True).values())
        return list(dict.fromkeys(v for v in stored if isinstance(v, Tensor) and not isinstance(v, nn.Parameter)))

    def state_dict(self) -> dict[str, Any]:
        """This rank's buffers while they differ from the others', within a training pass."""
        buffers = self._loaded_buffers or (self._buffers() if self._scope.training and self._scope.batch else None)
        communication = int(self._communication) if self._has_observed else None
        return {"buffers": buffers, "parted generators": self._random_numbers.parted, "communication": communication}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_buffers = state["buffers"]  # the modules are loaded later, with rank 0's
        self._random_numbers.parted = dict(state.get("parted generators", {}))
        self._has_observed = state.get("communication") == _Communication.NONE


def _needs_every_batch(node: Node[Any]) -> bool:
    if node.is_reduced or node.role in (Role.STEP, Role.BACKWARD):
        return False
    is_users = node.traits.is_opaque and node.role is not Role.ACCUMULATOR
    keeps_in_step = node.traits.counts_inputs or node.traits.uses_collectives or acts_on_each_rank(node)
    return is_users or keeps_in_step or getattr(node, "needs_loss", False)


def _offer(has_batch: bool | None) -> float:
    if has_batch is None:
        return _UNKNOWN
    return ranks.rank() if has_batch else _NO_DATA


def _unwrapped(module: Any) -> Any:
    """``module`` without a user's own DistributedDataParallel, which would reduce each gradient a second time."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module.module
    if isinstance(module, (Mapping, tuple, list)):
        items = list(module.values() if isinstance(module, Mapping) else module)
        if any(isinstance(item, nn.parallel.DistributedDataParallel) for item in items):
            return rebuild(module, [_unwrapped(item) for item in items])
    return module
