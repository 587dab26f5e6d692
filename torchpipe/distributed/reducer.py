"""Averaging one update's gradients over the data-parallel ranks, in buckets."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchpipe.core.plan import Plan
from torchpipe.distributed import placement
from torchpipe.distributed.mesh import Mesh
from torchpipe.distributed.wire import wire
from torchpipe.utils.devices import is_dense
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.sharding import local_shard
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import backward_pass_id, foreach

BUCKET_BYTES = 25 << 20  # as in DistributedDataParallel


class _Bucket:
    """One all-reduce: the gradients of some parameters, followed by a flag for each that says whether it has one."""

    def __init__(self, parameters: list[Tensor], dtype: torch.dtype, mesh: Mesh) -> None:
        self.parameters = parameters
        shards = [local_shard(each) for each in parameters]
        sizes = [each.numel() for each in shards]
        self._buffer = torch.empty(sum(sizes) + len(sizes), dtype=dtype, device=shards[0].device)
        *parts, self._flags = self._buffer.split([*sizes, len(sizes)])
        self._views = [
            part.as_strided(shard.shape, shard.stride()) if is_dense(shard) else part.view(shard.shape)
            for part, shard in zip(parts, shards)
        ]
        self._size, self._group = mesh.size, mesh.group(mesh.members, self._buffer.device)
        self._wire = wire() if len(mesh.peers) == 1 and wire().can_sum(self._buffer) else None
        self._work: Any = None
        self.waits_for = len(parameters)

    @torch.no_grad()
    def start(self) -> None:
        self._flags.fill_(1)
        gradients = []
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views)):
            if (gradient := parameter.grad) is None:
                self._flags[index].zero_()
                gradient = view.zero_()
            elif gradient.is_sparse:
                gradient = parameter.grad = gradient.to_dense()
            gradients.append(local_shard(gradient))
        foreach("copy_", self._views, gradients)
        self._buffer.div_(self._size)
        if self._wire is None:
            self._work = dist.all_reduce(self._buffer, group=self._group, async_op=True)
        else:
            self._wire.sum(self._buffer)

    @torch.no_grad()
    def finish(self) -> None:
        """A parameter that no rank has used keeps ``grad=None``. Only a rank that lacks a gradient reads the flags."""
        if self._work is not None:
            self._work.wait()
        if any(each.grad is None for each in self.parameters):
            for parameter, is_used in zip(self.parameters, self._flags.tolist()):
                if is_used and parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter, dtype=self._buffer.dtype)
        pairs = [(local_shard(p.grad), view) for p, view in zip(self.parameters, self._views) if p.grad is not None]
        if pairs:
            foreach("copy_", *zip(*pairs))


class BucketReducer:
    """Averages once per update. All ranks start the same buckets in the same order, each as soon as it can.

    A bucket starts during the update's last backward pass once earlier updates have shown that to be safe. It is not
    if the Step has collectives of its own, or if backward calls ``backward``, as GradCache and reentrant
    checkpointing do. Otherwise, and on a rank that has no loss, the buckets start when the gradients are needed.
    """

    def __init__(self, parameters: Callable[[], list[Tensor]], plan: Plan, mesh: Mesh) -> None:
        self._parameters = parameters
        self._plan = plan
        self._mesh = mesh
        self._watched: list[int] = []
        self._buckets: list[_Bucket] = []
        self._sparse: list[Tensor] = []
        self._sharded: list[Any] = []
        self._hooks: list[Any] = []
        self._started = 0
        self._passes: set[int] | None = None  # the backward passes that have given gradients, inside the last Backward
        self._is_single_pass: bool | None = None
        weakref.finalize(self, _remove, self._hooks)

    def _update_buckets(self) -> None:
        parameters = [each for each in self._parameters() if each.requires_grad]
        if (watched := list(map(id, parameters))) == self._watched:
            return
        mesh, self._watched = self._mesh, watched
        self._sharded = list(filter(is_sharded, parameters))
        # fully_shard averages its own parameters' gradients.
        has_one_batch = mesh.size == 1 < len(mesh.peers)
        parameters = [each for each in parameters if not (has_one_batch or mesh.spans(each, mesh.members))]
        self._sparse = self._sparse_weights(set(map(id, parameters)))
        dense = [each for each in reversed(parameters) if not any(each is weight for weight in self._sparse)]
        self._buckets = [_Bucket(members, dtype, mesh) for dtype, members in _in_buckets(dense)]
        _remove(self._hooks)
        for bucket in self._buckets if len(self._buckets) > 1 else ():
            hook = functools.partial(BucketReducer._note_gradient, weakref.proxy(self), bucket)
            self._hooks += [each.register_post_accumulate_grad_hook(hook) for each in bucket.parameters]

    def _sparse_weights(self, watched: set[int]) -> list[Tensor]:
        layers: list[Any] = [pair for module in self._plan.modules() for pair in module.named_modules()]
        names = {m: name for name, m in layers if getattr(m, "sparse", False) is True and id(m.weight) in watched}
        for layer, name in names.items():
            if placement.backend_for(layer.weight.device) == "nccl":
                raise PipelineError(
                    f"The layer {name or type(layer).__name__!r} has sparse gradients, which NCCL cannot average.",
                    'Give it sparse=False, or start the group with torch.distributed.init_process_group("gloo").',
                )
        return list(dict.fromkeys(layer.weight for layer in names))

    def before_last_backward(self) -> None:
        self._update_buckets()
        self._passes, self._started = set(), 0
        for bucket in self._buckets:
            bucket.waits_for = len(bucket.parameters)

    def _note_gradient(self, bucket: _Bucket, _: Tensor) -> None:
        if self._passes is None:
            return
        self._passes.add(backward_pass_id())
        if bucket in self._buckets[: self._started]:
            raise PipelineError(
                "A nested call of backward has added to gradients that were being averaged already.",
                "Nest it from the first update on, or give activation checkpointing use_reentrant=False.",
            )
        bucket.waits_for -= 1
        if self._is_single_pass and len(self._passes) == 1 and not self._plan.scope.process_group.step_communicates:
            self._start(lambda each: not each.waits_for)

    def _start(self, is_ready: Callable[[_Bucket], bool]) -> None:
        while self._started < len(self._buckets) and is_ready(self._buckets[self._started]):
            self._buckets[self._started].start()
            self._started += 1

    def finish(self) -> None:
        passes, self._passes = self._passes, None
        if passes is None:
            self._update_buckets()
        elif passes:
            self._is_single_pass = len(passes) == 1 and self._is_single_pass is not False
        for parameter in self._sharded:  # a norm layer under sequence parallelism has partial sums
            if parameter.grad is not None and parameter.grad.placements != parameter.placements:
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        self._start(lambda _: True)
        self._started = 0
        for bucket in self._buckets:
            bucket.finish()
        for weight in self._sparse:
            self._average_sparse(weight)

    def _average_sparse(self, weight: Tensor) -> None:
        mesh, own = self._mesh, weight.grad
        if own is None:
            no_rows = torch.zeros(1, 0, dtype=torch.long, device=weight.device)
            own = torch.sparse_coo_tensor(no_rows, weight.detach()[:0], weight.shape, check_invariants=False)
        total = (own if own.is_sparse else own.to_sparse(1)) / mesh.size
        dist.all_reduce(total, group=mesh.group(mesh.members, weight.device))
        weight.grad = total if len(total.coalesce().values()) else None


def _in_buckets(parameters: list[Tensor]) -> list[tuple[torch.dtype, list[Tensor]]]:
    """The parameters in lists of one device and one dtype, in the order in which those are complete."""
    buckets: list[tuple[torch.dtype, list[Tensor]]] = []
    filling: dict[Any, tuple[int, list[Tensor]]] = {}
    for parameter in parameters:
        dtype = getattr(parameter, "grad_dtype", parameter.dtype) or parameter.dtype
        size, members = filling.pop((parameter.device, dtype), (0, []))
        members.append(parameter)
        if (size := size + parameter.nbytes) < BUCKET_BYTES:
            filling[parameter.device, dtype] = size, members
        else:
            buckets.append((dtype, members))
    return buckets + [(dtype, members) for (_, dtype), (_, members) in filling.items()]


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()
