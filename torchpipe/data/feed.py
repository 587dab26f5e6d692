"""Feed: batches from tensors, arrays or ready batches."""

from collections.abc import Iterator
from typing import Any

import torch

from torchpipe.core import nested


class Feed:
    """Batches from tensors or arrays, or ready batches passed through."""

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        self.source = source if batch_size is None else nested.map_leaves(torch.as_tensor, source)
        self.batch_size, self.shuffle, self.drop_last, self.seed = batch_size, shuffle, drop_last, seed
        self._pass = 0

    def __len__(self) -> int:
        if self.batch_size is None:
            return len(self.source)
        rows = len(nested.leaves(self.source)[0])
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        self._pass += 1
        return (batch for batch, _ in self._read(self._pass - 1))

    def _read(self, number: int) -> Iterator[tuple[Any, int | None]]:
        if self.batch_size is None:
            yield from ((batch, None) for batch in self.source)
            return
        order = torch.arange(len(nested.leaves(self.source)[0]))
        if self.shuffle:
            if self.seed is None:
                self.seed = int(torch.randint(2**31, ()))
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(self.seed + number))
        for rows in order.split(self.batch_size)[: len(self)]:
            yield nested.map_tensors(lambda column: column[rows], self.source), len(rows)  # noqa: B023
