"""Cursor: the interface through which an Epoch reads its data."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from torchpipe.data import held_state
from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.digest import DataDescription
from torchpipe.data.feed import Feed
from torchpipe.data.order import without_padding
from torchpipe.data.rank_comparison import RankComparison
from torchpipe.data.readers.position import Purpose
from torchpipe.data.table import length_of
from torchpipe.distributed import ranks
from torchpipe.distributed.mesh import Mesh
from torchpipe.utils.state_dicts import has_state


class Cursor:
    """One Epoch's position in its data: a Feed, a mapping of Feeds, a plain DataLoader or any iterable of batches.

    A training Cursor advances the Feed's pass count, as ``for batch in feed`` does.
    An evaluation Cursor leaves no trace in the data, unless it has ``in_loop=False``.
    All ranks must begin each pass together.

    Attributes:
        batch_size: That of a Feed or a DataLoader.
        rows: Gives the indices of the batch that was consumed last, as an array or a list that may be kept, or None.
        state_dict: Gives the position. It is the reader's own method, and so are the next two.
        load_state_dict: Goes to a saved position. If the world size has changed, give every rank the state of rank 0.
        start_over_from: Takes the seed and the pass count from a position in other data.
    """

    def __init__(self, data: Any, *, training: bool, in_loop: bool = True) -> None:
        data = data if training or ranks.world_size() == 1 else without_padding(data)
        self._feed = data if isinstance(data, Feed) else Feed(data)
        if training or in_loop:
            self._reader = self._feed._reader(Purpose.TRAINING if training else Purpose.EVALUATION, in_loop=training)
        else:
            self._reader = self._feed._plain_reader()
        self.rows = self._reader.inner.rows
        self.state_dict = self._reader.state_dict
        self.load_state_dict = self._reader.load_state_dict
        self.start_over_from = self._reader.start_over_from
        source = self._feed._settings.source
        self.batch_size = source.batch_size if isinstance(source, DataLoader) else self._feed.batch_size
        self._rank_lengths: list[int | None] = []
        self._description: DataDescription | None = None
        self._mesh: Mesh | None = None
        self._comparison: RankComparison | None = None

    def join(self, mesh: Mesh | None) -> None:
        """Shard the data by this mesh's data-parallel ranks. With a new mesh, the next pass compares their data."""
        if mesh is not self._mesh:
            self._mesh = mesh
            self._comparison = None if mesh is None else RankComparison(self._feed, self._reader, mesh)
        for part in () if mesh is None else data_parts(self._feed):
            if isinstance(part, Feed):
                part._settings.mesh = mesh

    def describe(self) -> DataDescription:
        """The checksums of the data, as it was at the first call. Make that call before the first batch."""
        if self._description is None:
            self._description = DataDescription(self._feed)
        return self._description

    def planned(self) -> int | None:
        """The batches in one pass, on the rank that has the most. All ranks must call this."""
        own = length_of(self._reader)
        if not self._reader.position.sharding.presharded or ranks.world_size() == 1:
            return own
        self._rank_lengths = self._rank_lengths or ranks.gather(own)
        known = [length for length in self._rank_lengths if length is not None]
        return max(known) if len(known) == len(self._rank_lengths) else None

    def is_uneven(self) -> bool:
        """Whether it is known, after ``planned``, that the ranks have different numbers of batches."""
        sharding = self._reader.position.sharding
        if sharding.presharded:
            return len(set(self._rank_lengths) - {None}) > 1
        return bool(sharding.kept(self._reader.inner.total() or 0) % sharding.world_size)

    def open(self) -> Iterator[tuple[Any, int | None]]:
        """The rest of the pass in progress, or else the next pass, as ``(batch, sample count or None)``.

        A batch is consumed once it is yielded. A pass that has given its last batch is in progress until ``advance``.
        After any exception from ``next``, even a signal handler's, the position is the one before that batch.
        """
        batches = self._reader.rest()
        return batches if self._comparison is None else self._compared(batches, self._comparison)

    def _compared(self, batches: Iterator[Any], comparison: RankComparison) -> Iterator[Any]:
        first = list(itertools.islice(batches, 1))
        comparison.check()
        self._comparison = None
        yield from first
        yield from batches

    def has_next(self) -> bool | None:
        """Whether this rank has another batch in the pass, or None if only fetching can tell."""
        return self._reader.has_next()

    def advance(self) -> None:
        """Finish or abandon the pass in progress."""
        self._reader.advance()

    def why_empty(self) -> str:
        """Why a pass gave no batch, and the repair."""
        return self._reader.inner.why_empty()

    def covered(self) -> list[Any]:
        """The objects whose state is saved with the position. Nothing else may restore them."""
        parts = list(data_parts(self._feed))
        return [*parts, *(found for part in parts for found in held_state.find(part=part).values())]

    def release(self) -> None:
        """Stop the workers and threads that reading started, and keep the position.

        Between two training passes a DataLoader's persistent workers stay, as in a plain loop.
        """
        self._reader.release()
        if self._reader.position.purpose.is_detached:
            self._feed._restore_epochs()
        if self._description is not None:
            self._description.end_run()


def reads_once(data: Any) -> bool:
    """Whether a batch that is read from an Epoch's data cannot be read again."""
    return any(isinstance(part, Iterator) and not has_state(part) for part in data_parts(data))


def data_parts(data: Any) -> Iterator[Any]:
    """Yield an Epoch's data, and the user's objects that reading it calls."""
    if data is not None:
        yield data
    if isinstance(data, Feed):
        for name in ("source", "sampler", "batch_sampler", "transform", "batch_transform", "collate"):
            yield from data_parts(getattr(data._settings, name))
    elif isinstance(data, DataLoader):
        for part in (*with_wrapped(data.dataset), data.sampler, data.batch_sampler, data.collate_fn):
            yield from data_parts(part)
    elif isinstance(data, Mapping):
        for part in data.values():
            yield from data_parts(part)
