"""Taking some samples out of a batch, whatever its nesting."""

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchpipe.utils.batches import holds_samples, is_array
from torchpipe.utils.nested import parts_of, rebuild

Rows = slice | list[int]


def rows_of(batch: Any, rows: Rows, samples: int, _is_field: bool = False) -> Any:
    """These rows of each part that has one for each of the batch's ``samples``. Other parts stay whole.

    If no part has, the result is ``batch`` itself.
    """
    if is_array(batch):
        is_dense = not isinstance(batch, Tensor) or not (batch.is_sparse or batch.is_nested)
        return batch[rows] if is_dense and len(batch) == samples else batch
    if isinstance(batch, PackedSequence) or (parts := parts_of(batch)) is None:
        return batch
    may_hold_samples = isinstance(batch, list) or (type(batch) is tuple and _is_field)
    if may_hold_samples and len(batch) == samples and holds_samples(batch, samples):
        return rebuild(batch, batch[rows] if isinstance(rows, slice) else [batch[row] for row in rows])
    taken = [rows_of(part, rows, samples, True) for part in parts.values()]
    return batch if all(new is old for new, old in zip(taken, parts.values())) else rebuild(batch, taken)
