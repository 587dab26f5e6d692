"""Length bucketing: batches of samples of similar length."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from torchpipe.data.seeding import draw_seed
from torchpipe.utils.errors import PipelineError, whole_number

# Lengths within this ratio count as equal, so that the batches differ from pass to pass.
_BUCKET_RATIO = 1.05


def by_length(
    lengths: Iterable[int], *, batch_size: int | None = None, tokens: int | None = None
) -> Sampler[list[int]]:
    """A batch sampler that groups samples of similar length, in a new order each pass.

    Every pass has the same number of batches. Give it to a Feed or a DataLoader as ``batch_sampler=``.

    Args:
        lengths: The length of each sample.
        batch_size: The most samples in a batch.
        tokens: The most tokens in a batch, padding included.

    The samples are sorted by length, where lengths within 5% count as equal. One longer than ``tokens`` is an error.
    """
    if batch_size is None and tokens is None:
        raise PipelineError("by_length needs a limit for its batches.", "Give batch_size=, tokens= or both.")
    given: Any = lengths
    listed = given.tolist() if hasattr(given, "tolist") else given
    values: list[Any] = list(listed) if isinstance(listed, Iterable) else [None]
    if not all(isinstance(value, (int, np.integer)) and value >= 0 for value in values):
        raise PipelineError(
            "by_length needs one whole number for each sample.", "Write by_length([len(row) for row in rows], ...)."
        )
    if tokens is not None and max(values, default=0) > whole_number("tokens", tokens):
        raise PipelineError(
            f"Sample {np.argmax(values)} has the length {max(values)}, which is more than tokens={tokens}.",
            "Raise tokens=, or cut the long samples.",
        )
    most = len(values) if batch_size is None else whole_number("batch_size", batch_size)
    return ByLength(np.maximum(np.array(values, np.int64), 1), most, tokens)


class ByLength(Sampler[list[int]]):
    """Sorts the samples by length bucket, shuffles within each bucket, and cuts the order at fixed points."""

    def __init__(self, lengths: Any, most: int, tokens: int | None) -> None:
        self._classes = (np.log(lengths) / np.log(_BUCKET_RATIO)).astype(np.int16)
        longest = np.zeros(self._classes.max(initial=0) + 1, np.int64)
        np.maximum.at(longest, self._classes, lengths)
        # The longest come first, so a batch is never wider than the bucket of its first sample.
        widths = longest[np.sort(self._classes)[::-1]]
        self._bounds = [0]
        while (start := self._bounds[-1]) < len(lengths):
            size = most if tokens is None else min(most, tokens // int(widths[start]))
            self._bounds.append(min(start + size, len(lengths)))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def in_order(self) -> list[list[int]]:
        """Batches of consecutive samples, within the same limits."""
        # For each sample, the size of a batch that begins in its bucket or in a longer bucket.
        descending = np.sort(-self._classes)
        leaders = np.searchsorted(self._bounds, np.searchsorted(descending, -self._classes), side="right") - 1
        batches: list[list[int]] = []
        most = 0
        for row, size in enumerate(np.maximum.accumulate(np.diff(self._bounds))[leaders].tolist()):
            if batches and len(batches[-1]) < (most := min(most, size)):
                batches[-1].append(row)
            else:
                batches.append([row])
                most = size
        return batches

    def __iter__(self) -> Iterator[list[int]]:
        # As in a RandomSampler, one seed is drawn from the global RNG.
        generator = np.random.default_rng(draw_seed())
        order = generator.permutation(len(self._classes))
        order = order[np.argsort(-self._classes[order], kind="stable")]
        spans = list(itertools.pairwise(self._bounds))
        return (order[slice(*spans[number])].tolist() for number in generator.permutation(len(spans)))
