"""Where the items of a stream come from, and how its iterator is opened, advanced and closed."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch

from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.hugging_face import is_shuffled_stream
from torchpipe.data.peekable import Peekable
from torchpipe.data.readers.batch_reader import State
from torchpipe.data.readers.position import Position, Purpose
from torchpipe.data.seeding import GLOBAL_RNGS, NO_RNGS, SOURCE_KEYS, StateGroup, seed_scope
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Shuffled, bookmarked, copy_for_reader, has_exact_state, is_one_shot


class SeededIterator:
    """An open iterator that counts its items. A ``key`` seeds the global RNGs and ``device``'s for each read."""

    def __init__(
        self, opener: Callable[[], Iterator[Any]], key: int | None, device: torch.device | None = None
    ) -> None:
        self.key = key
        self._device = device
        self.index = 0  # of the next item
        self.ended = False
        with seed_scope(NO_RNGS) if key is None else seed_scope(GLOBAL_RNGS, device) as seed:
            if key is not None:
                seed(key, SOURCE_KEYS)
            self.items = opener()

    @classmethod
    def ended_at(cls, index: int) -> Self:
        iterator = cls(lambda: iter(()), None)
        iterator.index, iterator.ended = index, True
        return iterator

    def take(self, count: int) -> list[Any]:
        """Return the next ``count`` items, or as many as are left."""
        if self.ended or not count:
            return []
        taken = []
        if self.key is None:
            taken = list(itertools.islice(self.items, count))
        else:
            with seed_scope(GLOBAL_RNGS, self._device) as seed, contextlib.suppress(StopIteration):
                for index in range(self.index, self.index + count):
                    seed(self.key, index)
                    taken.append(next(self.items))
        self.index += len(taken)
        self.ended = len(taken) < count
        return taken


class StreamSource(abc.ABC):
    """Opens iterators over the user's ``data``."""

    gives_samples = False  # or else ready batches
    has_state = False  # the data's own state_dict says where its iterator is
    is_one_shot = False  # reading uses the data up
    is_sharded = False  # the iterator gives only this rank's batches
    seeds_itself = False
    has_fixed_order = False  # no random number chooses the samples
    may_reuse_tensors = False  # the data may fill the same tensor again for its next batch

    def __init__(self, settings: Settings, position: Position) -> None:
        self.settings = settings
        self.position = position
        self.data = settings.source
        self.unit = settings.batch_size or 1  # how far one batch advances the offset
        self.replay_is_expected = settings.seek == "replay"  # so a resume by replay needs no warning

    def epoch_targets(self) -> list[Any]:
        """The datasets and samplers that may have ``set_epoch``."""
        return with_wrapped(self.data)

    def order_state(self) -> StateGroup:
        """The RNGs that set the order, unless the data's own ``state_dict`` covers them."""
        return NO_RNGS if self.has_state else StateGroup.stored_on(*self.epoch_targets())

    def before_open(self, *, new_pass: bool) -> None:
        """Called before the data is given its state and its epoch."""

    @abc.abstractmethod
    def open(self, key: int | None) -> SeededIterator:
        """Return an iterator from the start of the pass, or from where the data's own state has put it."""

    def skip(self, iterator: SeededIterator, count: int) -> bool:
        """Advance by ``count`` items without loading them. Return False if that is not possible."""
        return False

    def close(self, iterator: SeededIterator) -> None:
        """Clean up after an iterator that will not be read again."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: State) -> None:
        """Load what ``state_dict`` returned. The state may be from another kind of source."""


class IterableSource(StreamSource):
    """Any iterable, or a function that returns one batch per call. It is read in the calling thread."""

    def __init__(self, settings: Settings, position: Position) -> None:
        super().__init__(settings, position)
        self.data = self._own_data()
        self.gives_samples = settings.holds_samples
        self.may_reuse_tensors = not settings.holds_samples
        self.has_state = settings.seek == "auto" and has_exact_state(self.data)
        self.is_one_shot = is_one_shot(self.data)
        self.replay_is_expected |= any(map(is_shuffled_stream, self.epoch_targets()))
        self._go_back = bookmarked(None)  # to the start of the pass

    def _own_data(self) -> Any:
        data = copy_for_reader(self.settings.source, detached=not self.position.training)
        return data if self.settings.buffer is None else Shuffled(data, self.settings.buffer)

    def before_open(self, *, new_pass: bool) -> None:
        position = self.position
        if not new_pass:
            self._go_back()
        if not position.training:
            self.data = self._own_data()
        # A shallow copy may share attributes with the user's stream, so `close` goes back. So does a replay, if
        # some sources of a mix have a state. After a first pass, a loaded state could continue the earlier iteration.
        goes_back = not position.training or not (self.has_state or position.number)
        self._go_back = bookmarked(self.data if goes_back and self.settings.seek == "auto" else None)

    def open(self, key: int | None) -> SeededIterator:
        return SeededIterator(self._iterate, key, self.settings.transfer.device if self.settings.transfer else None)

    def _iterate(self) -> Iterator[Any]:
        settings = self.settings
        if not self.is_one_shot or self.has_state or settings.seek == "stateless":
            return _items_of(self.data)
        if settings.peekable is None:
            settings.peekable = Peekable(_items_of(self.data))
        return settings.peekable.peek() if self.position.purpose is Purpose.PEEK else settings.peekable

    def skip(self, iterator: SeededIterator, count: int) -> bool:
        return self.settings.seek == "stateless"

    def close(self, iterator: SeededIterator) -> None:
        if not self.position.training:
            go_back, self._go_back = self._go_back, bookmarked(None)
            go_back()


def _items_of(data: Any) -> Iterator[Any]:
    return iter(data) if isinstance(data, Iterable) else itertools.starmap(data, itertools.repeat(()))
