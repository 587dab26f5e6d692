"""Averaging one update's gradients over the ranks, through DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpipe.core.plan import Plan
from torchpipe.distributed import placement, ranks
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import has_collectives_in_forward
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import call_after_backward, own_parameters


class _ReachAllParameters(torch.autograd.Function):
    """Passes the loss on, and leads backward to every parameter with no gradient, so that DDP waits for none.

    DDP's own ``find_unused_parameters`` would cost a second all-reduce for each update.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, at_end: Callable[[], None], *parameters: Tensor) -> Tensor:
        ctx.at_end, ctx.count = at_end, len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # This is the first node to run, so its callback comes before the one in which DDP fills in all gradients.
        call_after_backward(ctx.at_end)
        return gradients[0], None, *[None] * ctx.count


class _ParameterHolder(nn.Module):
    """What DistributedDataParallel wraps: the parameters of one update, and a forward that passes the loss on.

    So the user's module stays unwrapped, any of its methods may be called, and a GAN's updates have their own buckets.
    """

    def __init__(self, parameters: list[Tensor], sparse_layers: list[Any]) -> None:
        super().__init__()
        self.sparse_layers = nn.ModuleList(sparse_layers)  # DDP expects a sparse gradient by the layer's type
        self.sparse = [layer.weight for layer in sparse_layers]
        self.dense = [parameter for parameter in parameters if not any(parameter is each for each in self.sparse)]
        for index, parameter in enumerate(self.dense):
            own_parameters(self)[f"parameter{index}"] = parameter
        self.unused: list[int] = []

    def forward(self, loss: Tensor) -> Any:
        for weight in self.sparse:  # DDP insists on a gradient for each, if only an empty one
            no_rows = torch.zeros(0, dtype=torch.long, device=weight.device)
            loss = loss + nn.functional.embedding(no_rows, weight, sparse=True).sum().to(loss.device)
        return _ReachAllParameters.apply(loss, self._note_unused, *self.dense)

    def _note_unused(self) -> None:
        self.unused = [index for index, parameter in enumerate(self.dense) if parameter.grad is None]


class DDPReducer:
    """Averages once per update, during the backward pass of its last micro-batch.

    A DDP serves one type of device. Parameters on the CPU beside a model on a GPU have their own, which runs after that
    backward pass, so that all ranks start their collectives in the same order.
    """

    def __init__(self, parameters: Callable[[], list[Tensor]], plan: Plan, node: int) -> None:
        self.needs_every_backward = has_collectives_in_forward(plan.scope.module)
        self._parameters = parameters
        self._plan = plan
        self._node = node
        self._ddps: list[Any] = []
        self._watched: list[int] = []
        self._averaged = False

    def _current(self) -> list[Any]:
        # fully_shard reduces its own parameters' gradients.
        parameters = [p for p in self._parameters() if p.requires_grad and not is_sharded(p)]
        if (watched := list(map(id, parameters))) != self._watched:
            sparse = self._sparse_layers(set(watched))
            self._watched, self._ddps = watched, []
            for kind in sorted({p.device.type for p in parameters}, key=lambda kind: (kind == "cpu", kind)):
                own = [parameter for parameter in parameters if parameter.device.type == kind]
                holder = _ParameterHolder(own, [layer for layer in sparse if layer.weight.device.type == kind])
                group = None if placement.backend_for(own[0].device) else ranks.connect()  # NCCL alone has no CPU
                self._ddps.append(nn.parallel.DistributedDataParallel(holder, init_sync=False, process_group=group))
                self._settle_buckets(self._ddps[-1], own)
        return self._ddps

    def _sparse_layers(self, watched: set[int]) -> list[Any]:
        layers: list[Any] = [pair for module in self._plan.modules() for pair in module.named_modules()]
        names = {m: name for name, m in layers if getattr(m, "sparse", False) is True and id(m.weight) in watched}
        for layer, name in names.items():
            if placement.backend_for(layer.weight.device) == "nccl":
                raise PipelineError(
                    f"The layer {name or type(layer).__name__!r} has sparse gradients, which NCCL cannot average.",
                    'Give it sparse=False, or start the group with torch.distributed.init_process_group("gloo").',
                )
        return list(names)

    def _settle_buckets(self, ddp: Any, parameters: list[Tensor]) -> None:
        """DDP lays its buckets out anew after its first backward, which changes how sums round.

        A resumed run must round as an uninterrupted one, so that backward is an empty one, from last layer to first.
        """
        kept = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        nothing = parameters[0].new_zeros((), dtype=torch.float32)
        with torch.enable_grad():
            ddp(sum((p.sum().to(nothing) * 0 for p in ddp.module.dense), nothing)).backward()
        for parameter, gradient in zip(parameters, kept):
            parameter.grad = gradient

    def watch(self, loss: Tensor, is_last: bool) -> Tensor:
        """The backward pass of the last micro-batch's loss averages the gradients."""
        if not is_last or not (ddps := self._current()):
            return loss
        self._averaged = True
        watched: Tensor = ddps[0](loss)
        return watched

    def finish(self) -> None:
        """Average now, if no backward on this rank did, and leave no gradient where no rank had one."""
        averaged, self._averaged = self._averaged, False
        for number, ddp in enumerate(self._ddps if averaged else self._current()):
            if number or not averaged:
                with torch.enable_grad():
                    ddp(next(ddp.parameters()).new_zeros((), dtype=torch.float32)).backward()
            self._drop_unused(ddp.module)

    def _drop_unused(self, holder: _ParameterHolder) -> None:
        """DDP has given unused parameters zero gradients, on which an optimizer would step."""
        process_group = self._plan.scope.process_group
        if process_group.all_reduce(self._node, bool(holder.unused)) == [process_group.size]:
            # Gathering each rank's list would send the square of the ranks, for every update.
            used = torch.ones(len(holder.dense), dtype=torch.uint8, device="cpu")
            used[holder.unused] = 0
            dist.all_reduce(used, dist.ReduceOp.MAX, group=ranks.connect())
            for parameter, is_used in zip(holder.dense, used.tolist()):
                if not is_used:
                    parameter.grad = None
