"""Worst: the samples of a pass with the largest values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.core.context import context
from torchpipe.core.traits import Traits
from torchpipe.ops.accumulators import Accumulator
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.reprs import short_repr

_MAX_WAITING = 256  # batches; ranking them is a host sync


class Worst(Accumulator):
    """Take one number for each sample, and give ``{"indices": ..., "values": ...}`` of the ``k`` largest, in order.

    The indices are those of ``context().indices``. NaN is the largest of all. A sample that is drawn several times
    counts once, with its largest value.

    It covers all processes, and refuses data without indices. ``collate`` and ``batch_transform`` must keep the samples
    in their order.

    Example::

        losses = tp.Step(torch.nn.CrossEntropyLoss(reduction="none")) ** tp.Select("loss")
        summary = tp.Epoch(losses ** tp.Worst(5) ** tp.Log("worst"), net, feed).run()
        hardest = x[summary["worst/indices"]]
    """

    traits = Traits(is_opaque=False)

    def __init__(self, k: int) -> None:
        self.k = whole_number("k", k)

    def reset(self) -> None:
        self.indices: list[Tensor] = []
        self.values: list[Tensor] = []

    def forward(self, data: Any) -> None:
        indices = context().indices
        if indices is None:
            raise PipelineError(
                "Worst names samples by their indices, and there are none here.",
                "Put it in the chain of an Epoch over a tp.Feed(dataset, batch_size) or a DataLoader, before any other "
                "accumulator. A stream, ready batches and a mapping of Feeds have no indices.",
            )
        values = torch.tensor(data) if isinstance(data, np.ndarray) else data
        if not isinstance(values, Tensor) or values.numel() != len(indices):
            got = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else short_repr(data)
            raise PipelineError(
                f"Worst takes one number for each sample, and got {got} for {len(indices)} samples.",
                'Compute the loss with reduction="none", and reduce it over all axes but the first.',
            )
        self.indices.append(indices)
        self.values.append(values.flatten().clone())
        if len(self.values) > _MAX_WAITING:
            self._keep_largest()

    def _keep_largest(self) -> None:
        # Equal values are ranked by their indices, so the order of the batches and the world size do not matter.
        indices, by_index = torch.cat(self.indices).sort()
        values, by_value = torch.cat([each.cpu() for each in self.values])[by_index].sort(descending=True, stable=True)
        indices = indices[by_value]
        _, first_visits = np.unique(indices.numpy(), return_index=True)
        kept = torch.from_numpy(np.sort(first_visits)[: self.k])
        self.indices, self.values = [indices[kept]], [values[kept]]

    def merge(self, other: Any) -> None:
        self.indices += other.indices
        self.values += other.values

    def calculate(self) -> dict[str, Tensor]:
        self._keep_largest()
        return {"indices": self.indices[0], "values": self.values[0]}
