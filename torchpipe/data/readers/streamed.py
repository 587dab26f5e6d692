"""Reading ahead in a stream, and finding a position with the source's own ``state_dict``.

A bookmark is a dict with the source's state before one step, and the seed key and item index of that step.
For a stream that is not seeded it has torch's RNG state, from which ``mix`` draws.
A source without state has None for a bookmark.
"""

import collections
import copy
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch

from torchpipe.data.fetcher import Batch
from torchpipe.data.hugging_face import is_shuffled_stream
from torchpipe.data.peekable import Peekable
from torchpipe.data.readers.batch_reader import State
from torchpipe.data.readers.position import Position, Purpose
from torchpipe.data.readers.replayed import ReplayReader, SeededIterator
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Shuffled, bookmarked, copy_for_reader, has_exact_state, is_one_shot, state_of
from torchpipe.data.table import length_of
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError


class _Unconsumed(NamedTuple):
    item: Any  # a ready batch, or the FetchJob that makes a batch
    bookmark: State | None  # from before the item was read


class StreamReader(ReplayReader):
    """Queues what was read from a stream until it is consumed, so that the saved position is the consumed one."""

    holds_batches = True
    is_one_shot = False  # reading uses the data up

    def __init__(self, settings: Settings, position: Position) -> None:
        super().__init__(settings, position)
        self.was_opened = False
        self._queue: collections.deque[_Unconsumed] = collections.deque()
        self._pending: Any = None  # the source's state at the offset, while the source itself is elsewhere
        self._ended = False  # the pending state is from after the end of the stream
        self._last_batch: State | None = None  # the bookmark of the last consumed batch
        self._can_ask = False  # some sources start their workers if state_dict is called before they are opened
        self._is_unread = False  # no step was read since a state was loaded into the source
        self._is_shared = False  # this is a peek, and the source is already at the position

    def before_open(self, *, new_pass: bool) -> None:
        """Called before the data is given its state and its epoch."""

    def identity(self) -> dict[str, Any]:
        kind = "stream of samples" if self.settings.holds_samples else "stream of batches"
        identity = {"kind": kind, "length": length_of(self.settings.source)}
        return identity if self.settings.buffer is None else {**identity, "buffer": self.settings.buffer}

    def total(self) -> int | None:
        if (length := length_of(self.settings.source)) is None:
            return None
        return length // self.unit if self.position.sharding.drop_last else -(-length // self.unit)

    def has_next(self) -> bool | None:
        # The stream's __len__ is not trusted: if it were too small, batches would be lost silently.
        return True if self._queue else None

    @property
    def _can_reread(self) -> bool:
        """Whether the source can give the queued items again."""
        return self.has_state or not self.is_one_shot

    @property
    def _has_ended(self) -> bool:
        return self.iterator is not None and self.iterator.ended

    def open(self, *, new_pass: bool) -> None:
        if self.iterator is not None:
            return
        self.was_opened = self._can_ask = True
        if self._queue:
            self._rewind(self._queue[0].bookmark)
        if not (new_pass and self.is_one_shot):
            self._queue.clear()
        try:
            self._open(new_pass=new_pass)
        except BaseException:
            if new_pass and not self.is_sharded:  # so that the next try draws the same order
                self.order_state().after_globals().set(self.position.start_rng or [])
            self._close_iterator()
            raise

    def _open(self, *, new_pass: bool) -> None:
        self.before_open(new_pass=new_pass)
        self._is_unread = is_positioned = self._pending is not None
        if is_positioned:
            with rng_state.preserved():
                self._load_pending(between_passes=new_pass)
        self.settings.refresh(lambda: self.position.announce_epoch(self.epoch_targets()))
        if new_pass:
            self._ended, self._last_batch = False, None
        if is_positioned and self._ended:
            self.iterator = SeededIterator(lambda: iter(()), None)
            self.iterator.index, self.iterator.ended = self._items_in(self.position.offset), True
        else:
            self._open_at_offset(new_pass=new_pass, is_positioned=is_positioned)
        self._pending = None

    def _load_pending(self, *, between_passes: bool) -> None:
        last = self._last_batch if between_passes else None
        self.data.load_state_dict(copy.deepcopy(self._pending if last is None else last["state"]))
        if last is not None:
            # After a pass that was cut short, some sources restart and others continue.
            # A loaded state would make both kinds continue, so the last batch of that pass is read again.
            iterator = self.iterate(self._key() if last["key"] is None else last["key"])
            iterator.index = last["index"]
            if last["torch_rng"] is not None:
                torch.set_rng_state(last["torch_rng"])
            iterator.take(self._items_in(self.unit) * self._shards)
        elif between_passes:
            self.data.state_dict()  # makes a lazy source, such as torchdata's loader, load the state and draw now

    def _bookmark(self) -> State | None:
        if not self.has_state or (iterator := self.iterator) is None:
            return None
        state = state_of(self.data)
        torch_rng = torch.get_rng_state() if iterator.key is None else None
        return {"state": state, "key": iterator.key, "index": iterator.index, "torch_rng": torch_rng}

    def _rewind(self, bookmark: State | None) -> None:
        """Make the next ``open`` start at ``bookmark``."""
        self._pending = bookmark and bookmark["state"]

    def read(self) -> Generator[Batch, None, None]:
        if self.gives_samples:
            return self.settings.executor.map(self.settings.fetcher, self._items())
        if self.settings.holds_samples:
            return self._items()  # workers have made the batches, and counted their samples
        return ((batch, None) for batch in self._items())

    def _items(self) -> Generator[Any, None, None]:
        yield from [queued.item for queued in self._queue]
        order = self.order_state()
        while True:
            bookmark, had_ended = self._bookmark(), self._has_ended
            self._is_unread = False
            try:
                step = self._next_step(order)
            except BaseException:
                if self._can_reread:  # the iterator is now dead, or has lost a part of a batch
                    self._rewind(bookmark)
                    self._close_iterator()
                raise
            if not step:
                if self._queue and not had_ended:
                    self._rewind(bookmark)  # the consumer has yet to get here
                return
            self._queue.append(_Unconsumed(step[0], bookmark))
            yield step[0]

    def mark_consumed(self) -> None:
        self._last_batch = self._queue.popleft().bookmark

    def end_pass(self) -> None:
        if self.position.number is None:
            return
        if self.position.done or self._ended or (self._has_ended and not self._queue):
            self._last_batch = None
        # If the stream is closed, a pending state stays: the next pass continues from it.
        if self.iterator is not None:
            self._rewind(self._last_batch if self._queue or self._is_unread else None)
        if self._is_shared:
            self._pending = None
        if self.position.starts_over:
            self._forget_states()
        self._ended = False
        self._close_iterator()
        if self._can_reread:
            self._queue.clear()

    def release(self, *, closing: bool) -> None:
        if self.settings.workers or self.position.purpose.is_detached:
            self._suspend()

    def _suspend(self) -> None:
        """Close the iterator in the middle of a pass. The next ``open`` finds the position again."""
        self._pending, self._ended = self._state_at_offset()
        self._close_iterator()

    def _state_at_offset(self) -> tuple[Any, bool]:
        """The source's state at the offset, and whether the stream had ended by then."""
        if self._queue and (bookmark := self._queue[0].bookmark) is not None:
            return bookmark["state"], False
        if self.position.done and self.iterator is not None:
            self._pending = None  # the consumer has now reached the end that was read ahead
        if self._pending is not None or not (self._can_ask and self.has_state):
            return self._pending, self._ended
        return state_of(self.data), self._has_ended

    def why_empty(self) -> str:
        sharding, is_later_pass = self.position.sharding, self.position.passes.count > 1
        is_iterator = isinstance(self.settings.source, Iterator)
        if is_iterator and is_later_pass:
            return (
                "The data is a one-shot iterator, such as a generator, and an earlier pass used it up. "
                "Give a list, a DataLoader, a Feed over the samples, or an object whose __iter__ starts afresh."
            )
        if sharding.drop_last:
            each = " for each process" if sharding.world_size > 1 else ""
            return f"The data does not fill one batch of {self.unit}{each}. Lower batch_size, or set drop_last=False."
        if is_later_pass:
            return "The data gave no batch on a later pass. Its __iter__ must start afresh, not reuse one iterator."
        if is_iterator:
            return "The data is a one-shot iterator that is empty, or was used up before. Give a list or a Feed."
        return super().why_empty()

    def state_dict(self) -> dict[str, Any]:
        state, ended = self._state_at_offset()
        return {**super().state_dict(), "source_state": state, "ended": ended, "last_batch": self._last_batch}

    def check(self, saved: State) -> None:
        settings, offset = self.settings, saved["offset"]
        has_source_state = saved["reader"]["source_state"] is not None
        if saved["data"].get("buffer") != settings.buffer:
            raise CheckpointError("The saved position is from a shuffled stream.", "Resume with the same buffer=.")
        if has_source_state and (settings.workers or not hasattr(settings.source, "load_state_dict")):
            raise CheckpointError(
                "The saved position holds the source's own state_dict, which this Feed cannot load.",
                "Resume with the same kind of source, and with the same workers.",
            )
        if offset and (workers := saved["reader"].get("split_among")) not in (None, settings.workers):
            raise CheckpointError(
                "This dataset splits itself among workers, so its order depends on their number.",
                f"Resume this pass with workers={workers}.",
            )
        if has_source_state and self.has_state:
            return
        if isinstance(settings.source, Iterator) and self.was_opened and not self._is_at(saved):
            raise CheckpointError("A one-shot iterator that has been read cannot go back.", "Make a new one to resume.")
        if self._items_in(offset) == self._items_in(offset - 1) and not saved["done"]:
            raise CheckpointError(
                f"The saved position is after {offset} samples, which is inside a batch of {self.unit}.",
                "Resume with the earlier batch size. Only a Feed over a source with indices can change it anywhere.",
            )

    def _is_at(self, saved: State) -> bool:
        return (self.position.number, self.position.offset) == (saved["pass"], saved["offset"])

    def load(self, saved: State) -> None:
        if self.is_one_shot and self.iterator is not None and self._is_at(saved):
            return
        super().load(saved)
        self._queue.clear()
        self._forget_states()
        self._ended = saved["reader"]["ended"]
        if saved["pass"] is not None or not self.position.starts_over:
            self._pending = saved["reader"]["source_state"] if self.has_state else None
            self._last_batch = saved["reader"]["last_batch"]

    def start_over_from(self, saved: State) -> None:
        self._forget_states()

    def _forget_states(self) -> None:
        self._pending = self._last_batch = None
        self._can_ask = False  # whatever the source says now is not this reader's position


class IterableReader(StreamReader):
    """Reads any iterable, or a function that returns one batch per call, in the calling thread."""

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

    def iterate(self, key: int | None) -> SeededIterator:
        return SeededIterator(self._start, key, self.settings.transfer.device if self.settings.transfer else None)

    def _start(self) -> Iterator[Any]:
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

    def share_with(self, live: Self) -> None:
        self._is_shared = live._pending is None
        if self._is_shared and self.position.number is None:
            self._pending = None
        if not self._can_reread:
            self._queue.extend(copy.deepcopy(live._queue))
            if live.iterator is not None:
                self.iterator = self.iterate(live.iterator.key)
                self.iterator.index = live.iterator.index


def _items_of(data: Any) -> Iterator[Any]:
    return iter(data) if isinstance(data, Iterable) else itertools.starmap(data, itertools.repeat(()))
