"""Reading a source that can only be iterated: its position is its own state, or is reached by replay."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from torchpipe.base import generators, ranks
from torchpipe.base.errors import CheckpointError, warn
from torchpipe.data.collate import copied
from torchpipe.data.maker import Batch
from torchpipe.data.reader import Reader
from torchpipe.data.seeding import GLOBALS, NONE, SOURCE_KEYS, Generators, mix, seeding, tell_epoch, with_inner
from torchpipe.data.settings import Settings


class Stream:
    """An open iterator over a source. With a ``key``, the global generators are seeded around each read."""

    def __init__(self, opener: Callable[[], Iterator[Any]], key: int | None, position: int = 0) -> None:
        self.key, self.position = key, position
        with seeding(NONE if key is None else GLOBALS) as seed:
            if key is not None:
                seed(key, SOURCE_KEYS)
            self.items = opener()

    def take(self, count: int) -> list[Any]:
        """The next ``count`` items, or as many as are left."""
        taken = []
        if self.key is None:
            taken = list(itertools.islice(self.items, count))
        else:
            with seeding(GLOBALS) as seed, contextlib.suppress(StopIteration):
                for position in range(self.position, self.position + count):
                    seed(self.key, position)
                    taken.append(next(self.items))
        self.position += len(taken)
        return taken


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


class StreamReader(Reader):
    """Any iterable of ready batches, or a function that returns one per call."""

    def __init__(self, settings: Settings, *, training: bool) -> None:
        super().__init__(settings, training=training)
        self.source = settings.source
        self._stream: Stream | None = None
        # Read but not consumed, each with the source's state after it. A one-shot source cannot give them again.
        self._ahead: collections.deque[tuple[Any, Any]] = collections.deque()
        self._mark: Any = None  # the source's state at `offset`, while the source itself may be somewhere else
        self._touched = False
        self._last_step = 0  # by how much a saved offset can lie past the end of the data
        self._hidden: list[Any] = []  # evaluation's own states of the generators that the source keeps

    @property
    def _stateful(self) -> bool:
        return hasattr(self.source, "state_dict") and hasattr(self.source, "load_state_dict")

    @property
    def _one_shot(self) -> bool:
        return isinstance(self.source, Iterator) or not isinstance(self.source, Iterable)

    @property
    def _reads_ahead(self) -> bool:
        return bool(self.settings.threads or (self.settings.transfer and self.settings.transfer.streamed))

    @property
    def _dealers(self) -> int:
        """How many processes' batches come out of this process's stream."""
        return self.world

    @property
    def _seeded(self) -> bool:
        """Whether each read is seeded. If not, the source draws in turn with the model, as in a plain loop."""
        return self.settings.seed is not None or self._dealers > 1 or self._reads_ahead

    def total(self) -> int | None:
        return length_of(self.source)

    def has_next(self) -> bool | None:
        # A stream's length is not trusted with this: one that is too short would lose batches without a word.
        return False if self.done else True if self._ahead else None

    def _identity(self) -> dict[str, Any]:
        return {"kind": "stream of batches", "length": self.total()}

    def _needs_seed(self) -> bool:
        return self._seeded or super()._needs_seed()

    def _listeners(self) -> list[Any]:
        return with_inner(self.source)

    def _stored(self) -> Generators:
        return NONE if self._stateful else Generators.stored_on(*self._listeners())

    # Finding the place.

    def _connect(self, *, fresh: bool) -> None:
        if self._stream is not None:
            return
        self._touched = True
        restored = self._mark is not None
        if restored:
            with generators.preserved():
                self.source.load_state_dict(copy.deepcopy(self._mark))
                if fresh:
                    self.source.state_dict()  # makes a lazy source, as torchdata's loader is, catch up and draw now
        tell_epoch(self._listeners(), self.number or 0)
        if not (fresh and self._one_shot):
            self._ahead.clear()
        try:
            self._open(fresh=fresh, restored=restored)
        except BaseException:
            self._disconnect()
            raise
        if not self._reads_ahead:
            self._mark = None
        elif self._stateful and not restored:
            self._mark = copy.deepcopy(self.source.state_dict())

    def _open(self, *, fresh: bool, restored: bool) -> None:
        """Open the source as it was opened when the pass began, and take it to ``offset``."""
        stored = self._stored()
        every = Generators([*GLOBALS.members, *stored.members])
        if fresh:
            self.start = [*GLOBALS.get(), *(ranks.share(stored.get()) if self._dealers > 1 else stored.get())]
        with contextlib.ExitStack() as stack:
            if not fresh:
                stack.enter_context(generators.preserved())
            # With reading ahead, the saved states of the source's generators lie past the position.
            if not self.training or not (fresh or self._reads_ahead):
                stack.enter_context(stored.borrowed())
            every.set(self.start)
            self._stream = Stream(self._iterate, self._source_key())
            if restored:
                self._stream.position = self._items_in(self.offset)
            elif self.offset:
                self._skip(self._stream, self._items_in(self.offset))
            self._hidden = [] if self.training else stored.get()

    def _source_key(self) -> int | None:
        return mix(self.key, SOURCE_KEYS) if self._seeded else None

    def _items_in(self, offset: int) -> int:
        return offset // self.unit

    def _iterate(self) -> Iterator[Any]:
        if isinstance(self.source, Iterable):
            return iter(self.source)
        return itertools.starmap(self.source, itertools.repeat(()))

    def _skip(self, stream: Stream, count: int) -> None:
        warn(
            f"Resuming reads and discards {self.offset // self.unit} batches, as this source has no indices and no "
            "state of its own. To skip that, give it state_dict and load_state_dict, or use a source with a length."
        )
        self._replay(stream, count)

    def _replay(self, stream: Stream, count: int) -> None:
        width = self._items_in(self.unit)
        while stream.position < count and stream.take(min(width, count - stream.position)):
            pass
        if stream.position <= count - self._items_in(max(self._last_step, self.unit * self.world)):
            raise CheckpointError(
                "The data ended before the saved position. Resume with the same data, "
                "and with a new iterator if it is a one-shot one."
            )

    # Reading.

    def _load(self) -> Generator[Batch, None, None]:
        return ((batch, None) for batch in self._read())

    def _read(self) -> Generator[Any, None, None]:
        """This process's items. Every process reads each round to its end, so that their sources' states agree."""
        yield from [item for item, _ in self._ahead]
        stream, marks, stored = self._stream, self._reads_ahead and self._stateful, self._stored()
        assert stream is not None
        take = self._round_taker(stream)
        while True:
            try:
                if self._hidden:
                    with stored.borrowed(self._hidden):
                        taken, self._hidden = take(), stored.get()
                else:
                    taken = take()
            except BaseException:
                if not self._one_shot:
                    self._suspend()  # its iterator is now dead, or has lost a batch
                raise
            if not taken:
                return
            self._ahead.append((taken[0], copy.deepcopy(self.source.state_dict()) if marks else None))
            yield taken[0]

    def _round_taker(self, stream: Stream) -> Callable[[], list[Any]]:
        """A function that reads one round and returns a list of this process's item, or an empty one at the end."""
        world = self._dealers
        if world == 1 and not self._reads_ahead:
            return lambda: stream.take(1)
        rank, whole = self.rank % world, self.drop_last or self.whole_rounds

        def take() -> list[Any]:
            own = [self._kept(item) for item in stream.take(rank + 1)[rank:]]
            later = stream.take(world - rank - 1) if own and rank + 1 < world else []
            return [] if whole and len(later) < world - rank - 1 else own

        return take

    def _kept(self, batch: Any) -> Any:
        return copied(batch)  # the source may fill the same tensor again for its next batch

    def _delivered(self) -> None:
        self._mark = self._ahead.popleft()[1]

    # Leaving the place.

    def _suspend(self) -> None:
        """Close the source's iterator in the middle of a pass. The next ``open`` finds the place again."""
        self._mark = self._source_state()
        self._disconnect()

    def _disconnect(self) -> None:
        self._stream = None

    def advance(self) -> None:
        if self.number is None:
            return
        # A state that was loaded and never used is where the next pass goes on from.
        if self._stream is not None or not self.training:
            self._mark = None
        super().advance()
        self._disconnect()
        if not self._one_shot:
            self._ahead.clear()

    def why_empty(self) -> str:
        if isinstance(self.source, Iterator) and self.passes.count > 1:
            return (
                "The data is a one-shot iterator, such as a generator, and an earlier pass used it up. "
                "Give a list, a DataLoader, a Feed over the samples, or an object whose __iter__ starts afresh."
            )
        if self.drop_last:
            each = " for each process" if self.world > 1 else ""
            return f"The data does not fill one batch of {self.unit}{each}. Lower batch_size, or set drop_last=False."
        if self.passes.count > 1:
            return "The data gave no batch on a later pass. Its __iter__ must start afresh, not reuse one iterator."
        if isinstance(self.source, Iterator):
            return "The data is a one-shot iterator that is empty, or was used up before. Give a list or a Feed."
        return super().why_empty()

    def _source_state(self) -> Any:
        # Some sources start their workers when asked too early. Evaluation starts over in any case.
        unused = not self._touched or (self.number is None and not self.training)
        if self._mark is not None or unused or not self._stateful:
            return self._mark
        return copy.deepcopy(self.source.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "step": self.unit * self.world, "source": self._source_state()}

    def check(self, state: Any) -> None:
        super().check(state)
        if state["source"] is not None:
            if not self._stateful:
                raise CheckpointError(
                    "The saved position holds a state of the source's own, which this Feed cannot load. "
                    "Resume with the same kind of source, and with the same workers."
                )
        elif isinstance(self.source, Iterator) and self._touched and not self._is_at(state):
            raise CheckpointError("A one-shot iterator that has been read cannot go back. Make a new one to resume.")
        elif self._items_in(state["offset"]) == self._items_in(state["offset"] - 1) and not state["done"]:
            raise CheckpointError(
                f"The saved position is after {state['offset']} samples, which is inside a batch of {self.unit}. "
                "Resume with the earlier batch size. A Feed over a source with indices can change it anywhere."
            )

    def _is_at(self, state: Mapping[str, Any]) -> bool:
        return (self.number, self.offset) == (state["pass"], state["offset"])

    def _restore(self, state: Mapping[str, Any]) -> None:
        if not (self._one_shot and self._stream is not None and self._is_at(state)):
            self._disconnect()
            self._ahead.clear()
            self._mark, self._last_step = state["source"], state["step"]
        super()._restore(state)
