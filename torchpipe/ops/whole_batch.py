"""WholeBatch: a loss over all samples of a batch, across slices and processes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.item_counts import ItemCount
from torchpipe.core.node import SKIP, CopiedNode, Node, barrier, upstream
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.core.traits import Traits
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import detach, map_tensors, parts_of, rebuild, tensors
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.sharding import on_cpu


class WholeBatch(Operation):
    """Give the loss ``fn(output)``, where ``output`` is the Step's for the whole batch, over all slices and processes.

    It is for a loss that couples the samples, as in-batch negatives do. The Step gives a row for each sample, in a
    tensor or any nesting of tensors. With ``micro_batch`` the slices run a second time for their gradients (GradCache).

    It refuses ``accumulate``.

    Example::

        def info_nce(pair):
            left, right = pair
            return torch.nn.functional.cross_entropy(left @ right.T, torch.arange(len(left)))

        encode = tp.Step(forward=lambda net, batch: (net(batch[0]), net(batch[0] + 0.1)))
        chain = encode ** tp.WholeBatch(info_nce) ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)
        tp.Epoch(chain, net, feed, micro_batch=4).run()
    """

    __node__: "_WholeBatchNode"
    traits = Traits(uses_collectives=True, needs_all_ranks=True, required_in_checkpoint=False)

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        if not callable(fn) or isinstance(fn, (type, Operation)):
            raise PipelineError(
                f"WholeBatch needs a function from the Step's output to the loss, not {short_repr(fn)}."
            )
        self.fn = fn

    def forward(self, data: Any) -> Any:
        node = self.__node__
        scope = node.scope
        sizes = [scope.samples]
        if scope.process_group.size > 1:
            if not barrier(node):
                return SKIP
            of_ranks = dict(enumerate(scope.process_group.gather((scope.samples, map_tensors(on_cpu, detach(data))))))
            with_data = {rank: pair for rank, pair in of_ranks.items() if pair[0]}  # the others run padding
            sizes = [size for size, _ in with_data.values()]
            own = map_tensors(lambda tensor: _with_gradient_times(len(sizes), tensor), data)
            data = _joined(
                data, [own if rank == scope.process_group.data_rank else rows for rank, (_, rows) in with_data.items()]
            )
        loss = self.fn(data)
        if scope.is_padding:  # its rows are left out, but the other ranks may wait for its backward pass
            loss = loss + sum(each.sum() * 0 for each in tensors(own) if each.requires_grad)
        if isinstance(loss, Tensor):  # each process has the same loss, so all get the same weight
            scope.note_item_count(loss, ItemCount(sum(sizes) / len(sizes)))
        return loss

    def __make_node__(self) -> Node[Any]:
        return _WholeBatchNode(self)


class _WholeBatchNode(CopiedNode[WholeBatch]):
    def bind(self) -> Call:
        self.check()
        return super().bind()

    def check(self) -> None:
        for plan in self.scope.run.plans:
            for backward in (each for update in plan.updates for each in update.backwards):
                if self in upstream(backward) and backward.updates[0].accumulation.length > 1:
                    raise PipelineError(
                        f"With accumulate, {self} would see only one micro-batch at a time.",
                        "Use a batch of the whole size, with Epoch(..., micro_batch=n).",
                    )


def _with_gradient_times(factor: int, tensor: Tensor) -> Tensor:
    """A process differentiates only its own rows, and the gradients are then averaged over the processes."""
    if not tensor.requires_grad:
        return tensor
    copy = tensor.clone()
    copy.register_hook(lambda gradient: gradient * factor)
    return copy


def _joined(own: Any, of_ranks: list[Any]) -> Any:
    """All ranks' rows. A scalar, such as a temperature, is the same on each, so this rank's serves."""
    if isinstance(own, Tensor):
        return torch.cat([rows.to(own.device) for rows in of_ranks]) if own.ndim else own
    parts, theirs = parts_of(own), [parts_of(each) or {} for each in of_ranks]
    if parts is None:
        return own
    if isinstance(own, list) and not any(isinstance(part, Tensor) and part.ndim for part in own):
        return [item for each in of_ranks for item in each]
    return rebuild(own, [_joined(part, [each[key] for each in theirs]) for key, part in parts.items()])
