"""Finding out whether a loss that scales a sum is a mean over the batch.

An autograd graph shows the factor, but not where it came from: ``0.02 * errors.sum()`` and
``1 / len(errors) * errors.sum()`` have the same graph on 50 samples. So the Step runs on half a batch, and on
those samples twice over.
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
from torchpipe.utils.nested import leaves


class ScaledSums:
    """Settles the item counts of one Backward's losses. The first batch that can show it decides for those like it."""

    def __init__(self, backward: LossNode[Any]) -> None:
        self._backward = backward
        self._are_sums: dict[tuple[bool, bool], bool | None] = {}  # by what the graph shows. None if nothing tells.

    def settled(self, loss: Tensor, count: ItemCount) -> ItemCount:
        """``count`` as that of a sum or of a mean. Until that is known, this is a host sync."""
        accumulation, ranks = self._backward.updates[0].accumulation, self._backward.scope.process_group.data_size
        # After sums, a mean may be a constant that a short batch's size happens to equal.
        follows_sums = accumulation.unit and not (accumulation.has_means or count.is_sum) and count.counted is None
        if (divisor := count.terms if count.divisor is None and follows_sums else count.divisor) is None:
            return count
        if type(divisor) is int and accumulation.has_means and divisor * ranks == accumulation.unit:
            return ItemCount(divisor)  # the earlier batches' size, in a short batch
        form = count.is_sum, count.counted is None
        # `max(1, count)` is 1 for a batch without items, whatever its size.
        if form not in self._are_sums and not loss.is_meta and loss.item() and float(divisor) != 1:
            self._are_sums[form] = _is_sum(self._backward, float(divisor))
        if (is_sum := self._are_sums.get(form)) is None:
            return count
        if is_sum:
            return ItemCount(1, is_sum=True)
        return ItemCount(count.terms, divisor) if isinstance(divisor, Tensor) else ItemCount(divisor)


def _is_sum(backward: LossNode[Any], divisor: float) -> bool | None:
    """A divisor that grows with the batch is a count, and one that stays is a constant. None if nothing shows which."""
    update, scope, path = backward.updates[0], backward.scope, backward.path
    if not path.nodes or update.micro_batch is None or update.steps_on_empty_batch or not can_run_alone(scope):
        return None
    batch = update.micro_batch.inputs.get(path.nodes[0])
    samples = samples_in(batch, scope.samples or None)
    fitting = min([samples, *(step.slices.size for step in path.steps if step.slices is not None)])
    rows, half = list(range(samples)), max(2, (fitting + 1) // 2)
    for some in (rows[:half], rows[-half:]):  # the first may have no items
        once = _divisor_for(backward, batch, samples, some)
        twice = once and _divisor_for(backward, batch, samples, some * 2)
        if once and twice and (twice > 1.5 * once or once == twice == divisor):
            return once == twice
    return None


def _divisor_for(backward: LossNode[Any], batch: Any, samples: int, rows: list[int]) -> float | None:
    """The divisor for these rows of the batch. None if the Step cannot run on them, or not harmlessly."""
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
            count = item_count(next(backward.updates[0].grads.losses({path[0]: part})), len(rows))
        except Exception:  # it needs a batch of the usual size
            return None
        return None if count is None else float(count.total if count.divisor is None else count.divisor)


def _shape_only(saved: Tensor) -> Tensor:
    """What autograd keeps in place of an activation, so that the graph takes no memory."""
    return saved.new_zeros(()).expand(saved.shape) if saved.ndim else saved.detach()
