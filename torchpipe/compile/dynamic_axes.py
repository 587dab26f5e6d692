"""Decide which axes of a Step's batches are traced with dynamic sizes."""

from typing import Any

import torch
from torch import Tensor

MAX_STATIC_SIZES = 2  # an axis stays static with the sizes of a full batch and of a short last batch


class BatchShapes:
    """The sizes seen in a Step's batches. Dynamo can track them too, but its record would not be in checkpoints.

    Attributes:
        sizes: The first few different sizes, by the tensor's position in the batch and the axis.
    """

    def __init__(self) -> None:
        self.sizes: dict[tuple[int, int], list[int]] = {}
        self._last_shapes: list[torch.Size] = []

    def note(self, batch: list[Tensor]) -> bool:
        """Record a batch's shapes, and return whether they made another axis dynamic."""
        shapes = [tensor.shape for tensor in batch]
        if shapes == self._last_shapes:
            return False
        self._last_shapes, became_dynamic = shapes, False
        for position, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                sizes = self.sizes.setdefault((position, axis), [])
                # Dynamo always traces the sizes 0 and 1 separately.
                if size > 1 and len(sizes) <= MAX_STATIC_SIZES and size not in sizes:
                    sizes.append(size)
                    became_dynamic |= len(sizes) > MAX_STATIC_SIZES
        return became_dynamic

    @property
    def has_dynamic_axes(self) -> bool:
        return any(len(sizes) > MAX_STATIC_SIZES for sizes in self.sizes.values())

    def dynamic_axes(self, batch: list[Tensor]) -> list[tuple[Tensor, int]]:
        """Each dynamic axis of ``batch``, with its tensor. The batch's shapes must have been recorded."""
        return [
            (tensor, axis)
            for position, tensor in enumerate(batch)
            for axis in range(tensor.ndim)
            if len(self.sizes[position, axis]) > MAX_STATIC_SIZES
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"lengths": [[*key, *sizes] for key, sizes in self.sizes.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sizes = {(position, axis): sizes for position, axis, *sizes in state.get("lengths", [])}
        self._last_shapes = []
