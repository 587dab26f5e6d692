"""Where the items of a stream come from, and how its iterator is opened, moved on and closed."""

import abc
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchpipe.data.hugging_face import is_shuffled_stream
from torchpipe.data.readers.position import Position, Purpose
from torchpipe.data.readers.source import State
from torchpipe.data.seeding import GLOBALS, NONE, SOURCE_KEYS, Generators, seeding, with_inner
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Derived, Shuffled, has_own_state, is_one_shot, own_copy
from torchpipe.data.tap import Tap
from torchpipe.utils import rng_state


class Stream:
    """An open iterator over a source. With a ``key``, the global generators are seeded around each read."""

    def __init__(self, opener: Callable[[], Iterator[Any]], key: int | None) -> None:
        self.key = key
        self.position = 0
        self.ended = False
        with seeding(NONE if key is None else GLOBALS) as seed:
            if key is not None:
                seed(key, SOURCE_KEYS)
            self.items = opener()

    def take(self, count: int) -> list[Any]:
        """The next ``count`` items, or as many as are left."""
        if self.ended or not count:
            return []
        taken = []
        if self.key is None:
            taken = list(itertools.islice(self.items, count))
        else:
            with seeding(GLOBALS) as seed, contextlib.suppress(StopIteration):
                for position in range(self.position, self.position + count):
                    seed(self.key, position)
                    taken.append(next(self.items))
        self.position += len(taken)
        self.ended = len(taken) < count
        return taken


class Origin(abc.ABC):
    """What opens a stream. No subclass is subclassed again."""

    source: Any
    gives_samples = False  # or else ready batches
    has_state = False  # the source's own state_dict tells where it is
    is_one_shot = False
    is_dealt = False  # it gives only this process's batches
    is_seeded = False  # it seeds its own draws
    lends = False  # the source may fill the same tensor again for its next batch
    replay_is_expected = False

    def listeners(self) -> list[Any]:
        return with_inner(self.source)

    def stored(self) -> Generators:
        """What sets the order, apart from the source's own state."""
        listeners = self.listeners()
        return Generators.stored_on(*(part for part in listeners if not (self.has_state and has_own_state(part))))

    def prepare(self, *, fresh: bool) -> None:
        """Called before the source is given its state and its epoch."""

    @abc.abstractmethod
    def open(self, key: int | None) -> Stream:
        """The stream at the start of the pass, or where the source's own state has put it."""

    def skip(self, stream: Stream, count: int) -> bool:
        """Move on without reading. False where that cannot be done."""
        return False

    def close(self, stream: Stream) -> None:
        """The stream will not be read again."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take back what ``state_dict`` added to a position."""


class Iterated(Origin):
    """Any iterable, or a function that returns one batch per call. It is read in the calling thread."""

    def __init__(self, settings: Settings, at: Position) -> None:
        self.settings = settings
        self.at = at
        self.source = self._own_source()
        self.gives_samples = settings.holds_samples
        self.lends = not settings.holds_samples
        self.has_state = settings.seek == "auto" and has_own_state(self.source)
        self.is_one_shot = is_one_shot(self.source)
        self.replay_is_expected = settings.seek == "replay" or any(map(is_shuffled_stream, self.listeners()))
        self._found: list[tuple[Any, Any]] = []

    def _own_source(self) -> Any:
        source = own_copy(self.settings.source, borrowed=self.at.aside)
        return source if self.settings.buffer is None else Shuffled(source, self.settings.buffer)

    def prepare(self, *, fresh: bool) -> None:
        if self.at.aside:
            self.source = self._own_source()
            # A shallow copy may share its insides with the source, so what is read on the side must be put back.
            parts = (part for part in self.listeners() if has_own_state(part) and not isinstance(part, Derived))
            self._found = [(part, copy.deepcopy(part.state_dict())) for part in parts]

    def open(self, key: int | None) -> Stream:
        return Stream(self._iterate, key)

    def _iterate(self) -> Iterator[Any]:
        settings = self.settings
        if not self.is_one_shot or self.has_state or settings.seek == "stateless":
            return _items_of(self.source)
        if settings.tap is None:
            settings.tap = Tap(_items_of(self.source))
        return settings.tap.ahead() if self.at.purpose is Purpose.PEEK else settings.tap

    def skip(self, stream: Stream, count: int) -> bool:
        return self.settings.seek == "stateless"

    def close(self, stream: Stream) -> None:
        with rng_state.preserved() if self._found else contextlib.nullcontext():
            while self._found:
                part, state = self._found.pop()
                part.load_state_dict(state)


def _items_of(source: Any) -> Iterator[Any]:
    return iter(source) if isinstance(source, Iterable) else itertools.starmap(source, itertools.repeat(()))
