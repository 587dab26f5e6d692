"""What a Step's batches have shown so far, and how the tracer is to see the next one."""

from typing import Any

import torch
from torch import Tensor

MOST_LENGTHS = 2  # of a static axis: a full batch and a short last one


class Batches:
    """The tracer could keep this record itself, but no checkpoint would hold it. A tensor goes by its position.

    Attributes:
        lengths: The first few lengths of each axis of each tensor.
    """

    def __init__(self) -> None:
        self.lengths: dict[tuple[int, int], list[int]] = {}
        self._last: list[torch.Size] = []

    def note(self, batch: list[Tensor]) -> bool:
        """Take in a batch's shapes, and say whether they have made a further axis dynamic."""
        shapes = [tensor.shape for tensor in batch]
        if shapes == self._last:
            return False
        self._last = shapes
        widened = False
        for number, shape in enumerate(shapes):
            for axis, length in enumerate(shape):
                lengths = self.lengths.setdefault((number, axis), [])
                # Lengths of 0 and 1 get traces of their own in any case.
                if length > 1 and len(lengths) <= MOST_LENGTHS and length not in lengths:
                    lengths.append(length)
                    widened = widened or len(lengths) > MOST_LENGTHS
        return widened

    @property
    def has_dynamic_axes(self) -> bool:
        return any(len(lengths) > MOST_LENGTHS for lengths in self.lengths.values())

    def dynamic_axes(self, batch: list[Tensor]) -> list[tuple[Tensor, int]]:
        """Those of the batch that was noted last."""
        return [
            (tensor, axis)
            for number, tensor in enumerate(batch)
            for axis in range(tensor.ndim)
            if len(self.lengths[number, axis]) > MOST_LENGTHS
        ]

    def state_dict(self) -> dict[str, Any]:
        lengths = [[*axis, *lengths] for axis, lengths in self.lengths.items()]
        return {"lengths": lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lengths = {(number, axis): lengths for number, axis, *lengths in state.get("lengths", [])}
        self._last = []
