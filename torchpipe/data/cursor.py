"""What a runner knows of its data."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from torchpipe.data import digest, held
from torchpipe.data.feed import Feed
from torchpipe.data.readers.position import Purpose
from torchpipe.data.seeding import with_inner
from torchpipe.data.table import length_of
from torchpipe.distributed import ranks

# Entries of descriptions as a run in this process left them, after it had changed that data.
_left_by_runs: set[tuple[str, str]] = set()


class Cursor:
    """One Epoch's position in its data: a Feed, a mapping of Feeds, a plain DataLoader or any iterable of batches.

    A training Cursor takes its passes from the Feed as ``for batch in feed`` would. An evaluation Cursor does
    so too with ``in_loop=False``, and else leaves no trace in the data. With several processes, all must begin each
    pass together.
    """

    def __init__(self, data: Any, *, training: bool, in_loop: bool = True) -> None:
        self._feed = data if isinstance(data, Feed) else Feed(data)
        if training or in_loop:
            self._reader = self._feed._reader(Purpose.TRAINING if training else Purpose.EVALUATION, in_loop=training)
        else:
            self._reader = self._feed._plain_reader()
        self._longest: list[int | None] = []
        self._first_seen: dict[str, str] | None = None
        self._description: dict[str, str] = {}

    def describe(self) -> dict[str, str]:
        """Digests of what repeats in the data, by path. Two descriptions are compared on the keys that both have.

        Call it before the first batch. Every call returns the same dict, from which ``state_dict`` removes the data
        that the run has changed since, such as a replay buffer. So store it after ``state_dict``, and keep no copy.
        """
        if self._first_seen is None:
            self._first_seen = digest.describe(self._feed)
            self._description.update(entry for entry in self._first_seen.items() if entry not in _left_by_runs)
        return self._description

    def _drop_changed(self) -> set[tuple[str, str]]:
        """Remove from the description what has changed, and return those entries as they are now."""
        if self._first_seen is None:
            return set()
        now = digest.describe(self._feed)
        for key in [key for key, value in self._description.items() if now.get(key) != value]:
            del self._description[key]
        return now.items() - self._first_seen.items()

    def planned(self) -> int | None:
        """The batches in one pass, on the rank that has the most. With ``sharded=True``, all ranks must ask."""
        own = length_of(self._reader)
        if not self._feed._settings.sharded or ranks.world_size() == 1:
            return own
        self._longest = self._longest or ranks.gather(own)
        known = [length for length in self._longest if length is not None]
        return max(known) if len(known) == len(self._longest) else None

    def open(self) -> Iterator[tuple[Any, int | None]]:
        """The rest of the pass in progress, or else the next pass: each batch, with its samples if a Feed counted.

        A batch is consumed once it is yielded. A pass that has given its last batch is in progress until ``advance``.
        After any exception from ``next``, a signal handler's too, the position is the one before that batch.
        """
        return self._reader.rest()

    def has_next(self) -> bool | None:
        """Whether this rank has another batch in the pass, or None if only fetching can tell."""
        return self._reader.has_next()

    def advance(self) -> None:
        """End or abandon the pass in progress."""
        self._reader.advance()

    def why_empty(self) -> str:
        """Why a pass gave no batch, and the repair."""
        return self._reader.source.why_empty()

    def batch_size(self) -> int | None:
        """That of a Feed or a DataLoader."""
        settings = self._feed._settings
        return settings.source.batch_size if isinstance(settings.source, DataLoader) else settings.batch_size

    def covered(self) -> list[Any]:
        """The objects whose state is a matter of the position, and which nothing else may restore."""
        parts = list(data_parts(self._feed))
        return [*parts, *(found for part in parts for found in held.parts(part=part).values())]

    def state_dict(self) -> dict[str, Any]:
        """The position, in plain types and tensors. It fetches nothing and needs no live worker."""
        self._drop_changed()
        return self._reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. With another number of processes, every rank must be given rank 0's."""
        self._reader.load_state_dict(state)

    def start_over_from(self, state: Mapping[str, Any]) -> None:
        """Keep the seed and the count of passes of a position in other data, and begin its pass again."""
        self._reader.start_over_from(state)

    def release(self) -> None:
        """Stop the workers and threads that reading started, and keep the position.

        A DataLoader's own persistent workers stay if they are between two training passes, as in a plain loop.
        """
        self._reader.release()
        if self._reader.at.aside:
            self._feed._put_epochs_back()
        _left_by_runs.update(self._drop_changed())


def data_parts(data: Any) -> Iterator[Any]:
    """An Epoch's data, and the user's objects that reading it calls."""
    if data is not None:
        yield data
    if isinstance(data, Feed):
        for name in ("source", "sampler", "batch_sampler", "transform", "batch_transform", "collate"):
            yield from data_parts(getattr(data._settings, name))
    elif isinstance(data, DataLoader):
        for part in (*with_inner(data.dataset), data.sampler, data.batch_sampler, data.collate_fn):
            yield from data_parts(part)
    elif isinstance(data, Mapping):
        for part in data.values():
            yield from data_parts(part)
