"""An all-gather of rows, with gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchpipe.core.context import current
from torchpipe.distributed import ranks
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr


def gather(tensor: Tensor) -> Tensor:
    """All ranks' rows of ``tensor``, in rank order, with gradients. The ranks may have different numbers of rows.

    All ranks must call it. In a chain these are the data-parallel ranks, and one that is out of data adds no rows.
    With a single process it returns ``tensor``.
    """
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        raise PipelineError(
            f"gather needs a tensor with a row for each sample, not {short_repr(tensor)}.",
            "For one number of each rank, write gather(number[None]).",
        )
    if ranks.world_size() == 1:
        return tensor
    gathered: Tensor = (torch.compiler.disable(_gather) if torch.compiler.is_compiling() else _gather)(tensor)
    return gathered


def _gather(tensor: Tensor) -> Any:
    scope = current.get()
    if scope is None or not scope.in_batch or scope.process_group.size == 1:
        group = ranks.connect() if tensor.is_cpu else None
        return _GatherRows.apply(tensor, [size for size, _ in _checked(ranks.gather((tensor.shape, False)))], group)
    if scope.in_slices:
        raise PipelineError(
            "With micro_batch, gather would see only one slice of each rank's batch.",
            "Return the rows from the Step, and compute the loss in tp.WholeBatch.",
        )
    with scope.process_group.collective(tensor.device) as group:
        of_ranks = _checked(scope.process_group.gather((tensor.shape, scope.is_padding)))
        sizes = [size for size, _ in of_ranks]
        rows = _GatherRows.apply(tensor, sizes, group) if len(sizes) > 1 else tensor
    scope.gathered_rows = sum(size for size, is_padding in of_ranks if not is_padding), len(tensor)
    # A rank that runs padding sees all rows, so that its own are where its code expects them. Its loss has no weight.
    if scope.is_padding or not any(is_padding for _, is_padding in of_ranks):
        return rows
    return torch.cat([part for part, (_, is_padding) in zip(rows.split(sizes), of_ranks) if not is_padding])


def _checked(of_ranks: list[tuple[torch.Size, bool]]) -> list[tuple[int, bool]]:
    if len(shapes := {tuple(shape[1:]) for shape, _ in of_ranks}) > 1:
        raise PipelineError(f"gather got rows of the shapes {sorted(shapes)}.", "Pad them to one shape on all ranks.")
    return [(shape[0], is_padding) for shape, is_padding in of_ranks]


class _GatherRows(torch.autograd.Function):
    """A row's gradient is the sum of those that all ranks' losses give it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sizes: list[int], group: Any) -> Tensor:
        ctx.sizes, ctx.group = sizes, group
        padded = tensor.new_zeros(max(sizes), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[:size] for part, size in zip(parts, sizes)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total.split(ctx.sizes)[dist.get_rank(ctx.group)], None, None
