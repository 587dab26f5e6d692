"""Finding out whether a loss that multiplies a sum by a number is a mean over the batch.

An autograd graph shows the factor, but not where it came from: ``0.02 * errors.sum()`` and
``1 / len(errors) * errors.sum()`` have the same graph on 50 samples. So the Step runs on half a batch, and on those
samples twice over.

A division makes a mean, and is not tried unless it is by 2. A divisor that does not grow with the batch is still most
often its size, taken from the script's settings, or the number of classes or tasks of a loss that is a mean already.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.item_counts import ItemCount, item_count
from torchpipe.core.update import LossNode
from torchpipe.state.rehearsal import can_run_alone, rehearsal
from torchpipe.utils.batch_slices import rows_of
from torchpipe.utils.batches import samples_in
from torchpipe.utils.nested import leaves, tensors
from torchpipe.utils.torch_private import tensor_version


class ScaledSums:
    """Settles the item counts of one Backward's losses. The first batch decides for all whose graphs look alike."""

    def __init__(self, backward: LossNode[Any]) -> None:
        self._backward = backward
        self._are_sums: dict[tuple[bool, bool], bool | None] = {}  # by what the graph shows

    def settled(self, loss: Tensor, count: ItemCount) -> ItemCount:
        """``count`` as that of a sum or of a mean, or as it is if nothing tells. Finding that out is a host sync."""
        if (divisor := count.divisor) is None:
            return count
        form = count.is_sum, count.counted is None
        # A batch without items shows nothing, and has the loss 0. So has one whose weight is 0.
        if form not in self._are_sums and not loss.is_meta and (loss.item() or not divisor):
            is_sum = _is_sum(self._backward, number := float(divisor))
            if is_sum is None and count.counted is not None and (number < 1.5 or abs(number - round(number)) > 1e-2):
                is_sum = True  # a tensor that is one over no count, such as an episode's return
            self._are_sums[form] = is_sum
        if (is_sum := self._are_sums.get(form)) is None:
            return count
        if is_sum:
            return ItemCount(1, is_sum=True)
        return ItemCount(count.terms, divisor) if isinstance(divisor, Tensor) else ItemCount(divisor)


def _is_sum(backward: LossNode[Any], divisor: float) -> bool | None:
    """A divisor that grows with the terms is a count, and one that stays is a constant. None if nothing shows which."""
    update, scope, path = backward.updates[0], backward.scope, backward.path
    if not path.nodes or update.micro_batch is None or update.steps_on_empty_batch or not can_run_alone(scope):
        return None
    batch = update.micro_batch.inputs.get(path.nodes[0])
    # Forward may have written to it. An index that is shifted twice would be a fatal error on a GPU.
    if any(not each.is_cpu and (each.is_inference() or tensor_version(each)) for each in tensors(batch)):
        return None
    samples = samples_in(batch, scope.samples or None)
    fitting = min([samples, *(step.slices.size for step in path.steps if step.slices is not None)])
    rows, half = list(range(samples)), (fitting + 1) // 2
    for some in (rows[:half], rows[-half:]):  # the first may have no items
        once = _count_for(backward, batch, samples, some)
        twice = once and _count_for(backward, batch, samples, some * 2)
        if once and twice:
            small, large = (float(each.total if each.divisor is None else each.divisor) for each in (once, twice))
            if large > 1.5 * small or (small == large == divisor and once.terms != twice.terms):
                return small == large
    return None


def _count_for(backward: LossNode[Any], batch: Any, samples: int, rows: list[int]) -> ItemCount | None:
    """The item count for these rows of the batch. None if the Step cannot run on them, or not harmlessly."""
    scope, path = backward.scope, backward.path.nodes
    part, indices = rows_of(batch, rows, samples), scope.rows()
    # What is not cut may hold the count, as a field "tokens" does.
    if {id(each) for each in leaves(part) if not isinstance(each, str | None)} & set(map(id, leaves(batch))):
        return None
    with rehearsal(scope, path) as rollback, torch.autograd.graph.saved_tensors_hooks(_shape_only, lambda each: each):
        if any(isinstance(each, Iterator) for each in rollback.objects):  # it could not be rewound
            return None
        scope.samples = scope.size = len(rows)
        scope.rows = lambda: None if indices is None else [indices[row] for row in rows]
        try:
            return item_count(next(backward.updates[0].grads.losses({path[0]: part})), len(rows))
        except Exception:  # it needs a batch of the usual size
            return None


def _shape_only(saved: Tensor) -> Tensor:
    """What autograd keeps in place of an activation, so that the graph takes no memory."""
    return saved.new_zeros(()).expand(saved.shape) if saved.ndim else saved.detach()
