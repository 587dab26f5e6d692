"""A source that can only be iterated: its position is its own state, or is reached by replay."""

import collections
import contextlib
import copy
import logging
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, Self

from torchpipe.data.collate import copied
from torchpipe.data.maker import Batch, Job
from torchpipe.data.readers.origins import Origin, Stream
from torchpipe.data.readers.position import Position
from torchpipe.data.readers.source import Source, State
from torchpipe.data.seeding import GLOBALS, SOURCE_KEYS, Generators, mix
from torchpipe.data.settings import Settings
from torchpipe.data.table import length_of
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError, warn


class _Read(NamedTuple):
    item: Any  # a ready batch, or the Job that makes one
    before: Any  # the source's own state


class Streamed(Source):
    """Reads an Origin in rounds of one batch for each process, and finds its place in it again."""

    def __init__(self, settings: Settings, at: Position, origin: Origin, unit: int) -> None:
        super().__init__(settings, at)
        self.origin = origin
        self.unit = unit
        self.stream: Stream | None = None
        self.touched = False
        self.mark: Any = None  # the source's own state at the offset, where the source itself is somewhere else
        self._width = unit if origin.gives_samples else 1  # the stream's items in a batch
        self._ahead: collections.deque[_Read] = collections.deque()  # a one-shot source cannot give them again
        self._ended = False  # the mark was taken after the source had come to its end
        self._last: Any = None  # in evaluation, the source's own state before the last batch
        self._first: list[Any] | None = None  # the generators at the first read, if they moved after the opening
        self._opened: list[Any] | None = None
        self._hidden: list[Any] = []  # evaluation's own states of the generators that the source keeps
        self._is_unread = False  # since a state was loaded into it
        self._is_live = False  # a peek shares the source with a reader that has really come this far
        self._saved_step = 0  # by how much a saved offset can lie past the end of the data

    def identity(self) -> dict[str, Any]:
        kind = "stream of samples" if self.settings.holds_samples else "stream of batches"
        identity = {"kind": kind, "length": length_of(self.settings.source)}
        return identity if self.settings.buffer is None else {**identity, "buffer": self.settings.buffer}

    def total(self) -> int | None:
        length = length_of(self.settings.source)
        if length is None or not self.settings.holds_samples:
            return length
        return length // self.unit if self.at.deal.drop_last else -(-length // self.unit)

    def has_next(self) -> bool | None:
        # A stream's length is not trusted with this: one that is too short would lose batches without a word.
        return True if self._ahead else None

    def needs_seed(self) -> bool:
        return self.settings.holds_samples or self._is_seeded

    def listeners(self) -> list[Any]:
        return self.origin.listeners()

    def stored(self) -> Generators:
        return self.origin.stored()

    @property
    def _reads_ahead(self) -> bool:
        return bool(self.settings.threads or (self.settings.transfer and self.settings.transfer.streamed))

    @property
    def _dealers(self) -> int:
        """How many processes' batches come out of this process's stream."""
        return 1 if self.origin.is_dealt else self.at.deal.world

    @property
    def _is_seeded(self) -> bool:
        """Whether each read is seeded. If not, the source draws in turn with the model, as in a plain loop."""
        if self.origin.is_seeded:
            return False
        return self.origin.gives_samples or self.settings.seed is not None or self._dealers > 1 or self._reads_ahead

    @property
    def _key(self) -> int | None:
        return mix(self.at.key, SOURCE_KEYS) if self._is_seeded else None

    def _items_in(self, offset: int) -> int:
        return offset * self._width // self.unit

    # Finding the place.

    def connect(self, *, fresh: bool) -> None:
        if self.stream is not None:
            return
        self.touched = True
        self.origin.prepare(fresh=fresh)
        if self._ahead:
            self.mark = self._ahead[0].before
        restored = self.mark is not None
        if restored:
            self._load_mark(between_passes=fresh)
        self.settings.follow_data(lambda: self.at.tell(self.listeners()))
        if not (fresh and self.origin.is_one_shot):
            self._ahead.clear()
        if fresh:
            self._ended = False
            self._last = self._first = None
            self._hidden = []
        self._is_unread = restored
        try:
            self._open(fresh=fresh, restored=restored)
        except BaseException:
            self.disconnect()
            raise
        self.mark = None

    def _load_mark(self, *, between_passes: bool) -> None:
        source = self.origin.source
        with rng_state.preserved():
            if between_passes and self._last is not None:
                # After a pass that was cut short, some sources start afresh and others carry on. A loaded state
                # would make both carry on, so the end of that pass is played again.
                source.load_state_dict(copy.deepcopy(self._last))
                self.origin.open(self._key).take(self._width * self._dealers)
                return
            source.load_state_dict(copy.deepcopy(self.mark))
            if between_passes:
                source.state_dict()  # makes a lazy source, as torchdata's loader is, catch up and draw now

    def _open(self, *, fresh: bool, restored: bool) -> None:
        """Open the source as it was opened when the pass began, and take it to the offset."""
        at, stored = self.at, self.stored()
        every = Generators([*GLOBALS.members, *stored.members])
        if restored and self._ended:
            self.stream = Stream(lambda: iter(()), None)
            self.stream.position = self._items_in(at.offset)
            self.stream.ended = True
        elif self.origin.is_dealt:
            self.stream = self.origin.open(self._key)
            self._skip(self.stream, self._items_in(at.offset) // at.deal.world)
            self._hide(stored)
        else:
            if fresh:
                at.start = [*GLOBALS.get(), *at.deal.share(stored.get())]
            # After reading ahead, or after several processes drew the whole order, the saved states of the source's
            # generators lie past the position. The replay then finds the right ones.
            replay_counts = at.training and (fresh or self._reads_ahead or at.regrouped)
            with contextlib.ExitStack() as stack:
                if not fresh:
                    stack.enter_context(rng_state.preserved())
                if not replay_counts:
                    stack.enter_context(stored.borrowed())
                every.set(at.start)
                self.stream = self.origin.open(self._key)
                if restored:
                    self.stream.position = self._items_in(at.offset)
                elif at.offset:
                    every.set(self._first or [])
                    self._skip(self.stream, self._items_in(at.offset))
                elif self._key is None:
                    self._opened = every.get()
                self._hide(stored)

    def _hide(self, stored: Generators) -> None:
        # Skipping by index does not move a dataset's own generators, so saved states are better than these.
        if not self.at.training and (not self._hidden or self._reads_ahead or self.at.regrouped):
            self._hidden = stored.get()

    def _skip(self, stream: Stream, count: int) -> None:
        if not count or self.origin.skip(stream, count):
            stream.position = count
            return
        batches = count // self._width
        if self.origin.replay_is_expected or self.at.aside:
            logging.getLogger("torchpipe").info("Resuming reads %d batches again.", batches)
        else:
            warn(
                f"Resuming reads and discards {batches} batches, as this source has no indices and no state of its "
                'own. To skip that, give it state_dict and load_state_dict. To accept it, give its Feed seek="replay".'
            )
        while stream.position < count and stream.take(min(self._width, count - stream.position)):
            pass
        if stream.position <= count - self._items_in(max(self._saved_step, self.unit * self.at.deal.world)):
            raise CheckpointError(
                "The data ended before the saved position.",
                "Resume with the same data, and with a new iterator if it is a one-shot one.",
            )

    # Reading.

    def read(self) -> Generator[Batch, None, None]:
        if self.origin.gives_samples:
            return self.settings.ahead.map(self.settings.maker, self._items())
        if self.settings.holds_samples:
            return self._items()  # workers have made them, and counted their samples
        return ((batch, None) for batch in self._items())

    def _items(self) -> Generator[Any, None, None]:
        yield from [read.item for read in self._ahead]
        self._note_first_read()
        self._is_unread = False
        stored = self.stored()
        while True:
            before = self._own_state()
            had_ended = self.stream is not None and self.stream.ended
            try:
                if self._hidden:
                    with stored.borrowed(self._hidden):
                        taken = self._round()
                        self._hidden = stored.get()
                else:
                    taken = self._round()
            except BaseException:
                # Its iterator is now dead, or has lost a part of a batch.
                if self.origin.has_state or not self.origin.is_one_shot:
                    self.mark = before
                    self.disconnect()
                raise
            if not taken:
                if self._ahead and not had_ended:
                    self.mark = before  # the consumer is still to come here
                return
            self._ahead.append(_Read(taken[0], before))
            yield taken[0]

    def _note_first_read(self) -> None:
        """A DataLoader draws its order only now, and in a mapping of them another has drawn since the opening."""
        opened, self._opened = self._opened, None
        if opened is not None:
            stored = self.stored()
            every = Generators([*GLOBALS.members, *stored.members])
            self._first = None if every.are_at(opened) else every.get()[: len(GLOBALS.members) + stored.random]

    def _round(self) -> list[Any]:
        """This process's item, or nothing at the end. All read a round to its end, so their sources' states agree."""
        stream, deal, width, dealers = self.stream, self.at.deal, self._width, self._dealers
        assert stream is not None
        start = stream.position
        ahead_of_own = width * deal.rank if dealers > 1 else 0
        own = stream.take(ahead_of_own + width)[ahead_of_own:]
        if not stream.position and self.origin.has_state:
            # A source whose loaded state is that of the end of a pass gives the empty rest of it first.
            stream = self.stream = self.origin.open(self._key)
            own = stream.take(ahead_of_own + width)[ahead_of_own:]
        if self.origin.lends and (dealers > 1 or self._reads_ahead):
            own = [copied(batch) for batch in own]
        if dealers > 1:
            stream.take(width * dealers - ahead_of_own - width)
        count = stream.position - start
        if deal.drop_last and count < width * dealers:
            return []
        if deal.whole_rounds and count <= width * (dealers - 1):
            return []
        return [Job(own, start + ahead_of_own, self.at.key, -1)] if own and self.origin.gives_samples else own

    def delivered(self) -> None:
        before = self._ahead.popleft().before
        if not self.at.training:
            self._last = before

    # Leaving the place.

    def _own_state(self) -> Any:
        return copy.deepcopy(self.origin.source.state_dict()) if self.origin.has_state else None

    def _place(self) -> tuple[Any, bool]:
        """The source's own state at the offset, and whether the source had ended by then."""
        if self._ahead:
            return self._ahead[0].before, False
        if self.mark is not None or not self.touched:  # some sources start their workers when asked too early
            return self.mark, self._ended
        return self._own_state(), self.origin.has_state and self.stream is not None and self.stream.ended

    def suspend(self) -> None:
        """Close the source's iterator in the middle of a pass. The next ``connect`` finds the place again."""
        self.mark, self._ended = self._place()
        self.disconnect()

    def disconnect(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            self.origin.close(stream)

    def end_pass(self) -> None:
        if self.at.number is None:
            return
        has_ended = self._ended or (self.stream is not None and self.stream.ended and not self._ahead)
        if self.at.done or has_ended:
            self._last = None
        # A state that was loaded and never used is where the next pass goes on from.
        if self.stream is not None:
            self.mark = self._last if self._ahead or self._is_unread else None
        if self._is_live:
            self.mark = None
        self._ended = False
        self.disconnect()
        if self.origin.has_state or not self.origin.is_one_shot:
            self._ahead.clear()

    def release(self, *, closing: bool) -> None:
        if self.settings.workers or self.at.aside:
            self.suspend()

    def why_empty(self) -> str:
        at = self.at
        is_iterator = isinstance(self.settings.source, Iterator)
        if is_iterator and at.passes.count > 1:
            return (
                "The data is a one-shot iterator, such as a generator, and an earlier pass used it up. "
                "Give a list, a DataLoader, a Feed over the samples, or an object whose __iter__ starts afresh."
            )
        if at.deal.drop_last:
            each = " for each process" if at.deal.world > 1 else ""
            return f"The data does not fill one batch of {self.unit}{each}. Lower batch_size, or set drop_last=False."
        if at.passes.count > 1:
            return "The data gave no batch on a later pass. Its __iter__ must start afresh, not reuse one iterator."
        if is_iterator:
            return "The data is a one-shot iterator that is empty, or was used up before. Give a list or a Feed."
        return super().why_empty()

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        place, ended = self._place()
        own = {"step": self.unit * self.at.deal.world, "source": place, **self.origin.state_dict()}
        more = {"ended": ended, "first": self._first, "last": [] if self._last is None else [self._last]}
        if self.at.number is not None:
            more["hidden"] = self._hidden
        return own, more

    def check(self, state: State) -> None:
        source, offset = self.settings.source, state["offset"]
        if state["data"].get("buffer") != self.settings.buffer:
            raise CheckpointError("The saved position is from a shuffled stream.", "Resume with the same buffer=.")
        if state["source"] is not None and not (hasattr(source, "load_state_dict") and not self.settings.workers):
            raise CheckpointError(
                "The saved position holds a state of the source's own, which this Feed cannot load.",
                "Resume with the same kind of source, and with the same workers.",
            )
        if offset and state.get("split among") not in (None, self.settings.workers):
            raise CheckpointError(
                "This dataset splits itself among workers, so its order depends on their number.",
                f"Resume this pass with workers={state['split among']}.",
            )
        if state["source"] is not None and self.origin.has_state:
            return
        if isinstance(source, Iterator) and self.touched and not self._is_at(state):
            raise CheckpointError("A one-shot iterator that has been read cannot go back.", "Make a new one to resume.")
        if self._items_in(offset) == self._items_in(offset - 1) and not state["done"]:
            raise CheckpointError(
                f"The saved position is after {offset} samples, which is inside a batch of {self.unit}.",
                "Resume with the earlier batch size. A Feed over a source with indices can change it anywhere.",
            )

    def _is_at(self, state: State) -> bool:
        return (self.at.number, self.at.offset) == (state["pass"], state["offset"])

    def load_state_dict(self, state: State) -> None:
        self.origin.load_state_dict(state)
        if self.origin.is_one_shot and self.stream is not None and self._is_at(state):
            return
        self.disconnect()
        self._ahead.clear()
        more = state.get("more", {})
        self.mark = state["source"] if self.origin.has_state else None
        self._saved_step = state["step"]
        self._ended = more.get("ended", False)
        self._first = more.get("first")
        in_training = [*state["generators"], *more.get("order", ())]
        self._hidden = [] if self.at.training else more.get("hidden", in_training if self.at.aside else [])
        self._last = more["last"][0] if "last" in more else None
        if self.mark is not None and state["pass"] is None and not (self.at.training or self.at.aside):
            # Now, since training may read the same source before the next evaluation does.
            self._load_mark(between_passes=True)
            self.mark = None
            self.touched = True

    def start_over_from(self, state: State) -> None:
        self.mark = self._last = None

    def follow(self, other: Self) -> None:
        self._is_live = other.mark is None
        if self._is_live and self.at.number is None:
            self.mark = None
        if self.origin.is_one_shot and not self.origin.has_state:
            self._ahead.extend(read._replace(item=copy.deepcopy(read.item)) for read in other._ahead)
            if other.stream is not None:
                self.stream = self.origin.open(other.stream.key)
                self.stream.position = other.stream.position
