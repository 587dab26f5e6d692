"""The nested parts of a StreamReader: sharding a stream, and the two ways to find a position in it again."""

import contextlib
import copy
import logging
from typing import Any, Self

import torch

from torchpipe.data.collate import copied
from torchpipe.data.fetcher import FetchJob, is_evaluating
from torchpipe.data.readers.batch_reader import State
from torchpipe.data.readers.stream_sources import SeededIterator, StreamSource
from torchpipe.data.seeding import GLOBAL_RNGS, SOURCE_KEYS, StateGroup, derive_key
from torchpipe.data.streams import DerivedStream, state_of
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError, warn


class ShardedStream:
    """Reads a source in steps of one batch for each rank, and keeps this rank's batch. It has no state to save."""

    def __init__(self, source: StreamSource) -> None:
        self.source = source
        self.position = source.position
        self.iterator: SeededIterator | None = None
        self.batch_items = source.unit if source.gives_samples else 1  # how many items of the stream make a batch
        settings = source.settings
        self.reads_ahead = bool(settings.threads or (settings.transfer and settings.transfer.is_async))

    @property
    def shards(self) -> int:
        """The number of ranks whose batches come out of this rank's iterator."""
        return 1 if self.source.is_sharded else self.position.sharding.world_size

    @property
    def key(self) -> int | None:
        """The key that seeds each read. With None, the source draws in turn with the model, as in a plain loop."""
        source = self.source
        is_seeded = source.gives_samples or source.settings.seed is not None or self.shards > 1 or self.reads_ahead
        is_seeded |= self.position.starts_over and not source.has_fixed_order
        is_seeded |= isinstance(source.data, DerivedStream) and not source.has_state  # a replay repeats a mix's draws
        return derive_key(self.position.order_key, SOURCE_KEYS) if is_seeded and not source.seeds_itself else None

    @property
    def has_ended(self) -> bool:
        return self.iterator is not None and self.iterator.ended

    def index_of(self, offset: int) -> int:
        """The number of items of the stream that come before ``offset``."""
        return offset * self.batch_items // self.source.unit

    def open(self) -> SeededIterator:
        self.iterator = self.source.open(self.key)
        return self.iterator

    def next_step(self) -> list[Any]:
        """Return this rank's batch or FetchJob in a list, which is empty at the end of the stream.

        Every rank reads the whole step, so that the sources of all ranks have the same state.
        """
        iterator, sharding, size, shards = self.iterator, self.position.sharding, self.batch_items, self.shards
        assert iterator is not None
        start = iterator.index
        skipped = size * sharding.rank if shards > 1 else 0
        items = iterator.take(skipped + size)
        if not iterator.index and self.source.has_state:
            # A source whose loaded state is from the end of a pass first gives the empty rest of that pass.
            iterator = self.open()
            items = iterator.take(skipped + size)
        if not self.source.is_sharded:
            sharding.note(items[:size])
        own = items[skipped:] or (items[:size] if sharding.fills_last_step else [])
        if self.source.may_reuse_tensors and (shards > 1 or self.reads_ahead):
            own = [copied(batch) for batch in own]
        if shards > 1:
            iterator.take(size * shards - skipped - size)
        count = iterator.index - start
        if sharding.drop_last and count < size * shards:
            return []
        job = FetchJob(own, start + skipped, self.position.key, -1, is_evaluating())
        return [job] if own and self.source.gives_samples else own

    def close(self) -> None:
        iterator, self.iterator = self.iterator, None
        if iterator is not None:
            self.source.close(iterator)


class ReplayStream:
    """Opens a stream with the RNG state that its pass began with, and reads up to the offset."""

    def __init__(self, inner: ShardedStream) -> None:
        self.inner = inner
        self.source = inner.source
        self.position = inner.position
        # Evaluation draws from these states of the source's own RNGs, so that training does not notice it.
        self.evaluation_rng: list[Any] = []
        self._open_rng: list[Any] | None = None  # the RNG states after opening, kept until the first read
        self._first_read_rng: list[Any] | None = None  # those at the first read, if they differ
        self._saved_step = 0  # how far a loaded offset may lie past the end of the data

    def open(self, *, new_pass: bool, is_positioned: bool) -> None:
        """Open the stream at the offset. ``is_positioned`` says that the source's own state has taken it there."""
        position, inner, order = self.position, self.inner, self.source.order_state()
        index = inner.index_of(position.offset)
        if new_pass:
            self._first_read_rng, self.evaluation_rng = None, []
        # After reading ahead, or after several ranks drew the whole order, the saved states of the source's RNGs
        # lie past the position. The replay then finds the right states.
        saved_is_ahead = inner.reads_ahead or position.world_size_changed
        with contextlib.ExitStack() as stack:
            if self.source.is_sharded:
                self._skip(inner.open(), index // position.sharding.world_size)
            else:
                if new_pass:
                    position.start_rng = [*GLOBAL_RNGS.get(), *position.sharding.broadcast(order.get())]
                else:
                    stack.enter_context(rng_state.preserved())
                if not (position.training and (new_pass or saved_is_ahead)):
                    stack.enter_context(order.borrowed())
                every = StateGroup([*GLOBAL_RNGS.members, *order.members])
                every.set(position.start_rng)
                iterator = inner.open()
                if is_positioned:
                    iterator.index = index
                elif position.offset:
                    every.set(self._first_read_rng or [])
                    self._skip(iterator, index)
                elif inner.key is None:
                    self._open_rng = every.get()
            # Skipping by index does not advance a dataset's own RNGs, so loaded states are preferred to these.
            if not position.training and (not self.evaluation_rng or saved_is_ahead):
                self.evaluation_rng = order.get()

    def _skip(self, iterator: SeededIterator, count: int) -> None:
        if not count or self.source.skip(iterator, count):
            iterator.index = count
            return
        size = self.inner.batch_items
        if self.source.replay_is_expected or self.position.purpose.is_detached:
            logging.getLogger("torchpipe").info("Resuming reads %d batches again.", count // size)
        else:
            warn(
                f"Resuming reads and discards {count // size} batches, as this source has no indices and no state of "
                "its own. To skip that, give it state_dict and load_state_dict. "
                'To accept it, give its Feed seek="replay".'
            )
        while iterator.index < count and iterator.take(min(size, count - iterator.index)):
            pass
        if iterator.index <= count - self.inner.index_of(max(self._saved_step, self._step)):
            raise CheckpointError(
                "The data ended before the saved position.",
                "Resume with the same data. If it is a one-shot iterator, make a new one.",
            )

    @property
    def _step(self) -> int:
        return self.source.unit * self.position.sharding.world_size

    def next_step(self, order: StateGroup) -> list[Any]:
        """Read one step. ``order`` is the source's ``order_state()``, which is too slow to find for each batch."""
        if not self.evaluation_rng:
            return self._read_step(order)
        with order.borrowed(self.evaluation_rng):
            step = self._read_step(order)
            self.evaluation_rng = order.get()
        return step

    def _read_step(self, order: StateGroup) -> list[Any]:
        if self._open_rng is not None:
            # A DataLoader draws its order only now. In a mapping, another loader may have drawn since this one opened.
            every = StateGroup([*GLOBAL_RNGS.members, *order.members])
            count = len(GLOBAL_RNGS.members) + order.rng_count
            self._first_read_rng = None if every.are_at(self._open_rng) else every.get()[:count]
            self._open_rng = None
        return self.inner.next_step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "first_read_rng": self._first_read_rng,
            "evaluation_rng": [] if self.position.number is None else self.evaluation_rng,
            "source": self.source.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._saved_step = state["step"]
        self._first_read_rng = state["first_read_rng"]
        self.evaluation_rng = [] if self.position.training else state["evaluation_rng"]
        self.source.load_state_dict(state["source"])


class StatefulStream:
    """Finds a position with the source's own ``state_dict``. Without such a state, the ReplayStream inside finds it.

    A bookmark is a dict with the source's state before one step, and the seed key and item index of that step.
    For a stream that is not seeded it has torch's RNG state, from which ``mix`` draws.
    A source without state has None for a bookmark.
    """

    def __init__(self, inner: ReplayStream) -> None:
        self.inner = inner
        self.stream = inner.inner
        self.source = inner.source
        self.position = inner.position
        self._pending: Any = None  # the source's state at the offset, while the source itself is elsewhere
        self._ended = False  # the pending state is from after the end of the stream
        self._last_batch: State | None = None  # the bookmark of the last consumed batch
        self._can_ask = False  # some sources start their workers if state_dict is called before they are opened
        self._is_unread = False  # no step was read since a state was loaded into the source
        self._is_shared = False  # this is a peek, and the source is already at the position

    def open(self, *, new_pass: bool) -> None:
        self._can_ask = True
        self.source.before_open(new_pass=new_pass)
        self._is_unread = is_positioned = self._pending is not None
        if is_positioned:
            self._load_pending(between_passes=new_pass)
        self.source.settings.refresh(lambda: self.position.announce_epoch(self.source.epoch_targets()))
        if new_pass:
            self._ended, self._last_batch = False, None
        if is_positioned and self._ended:
            self.stream.iterator = SeededIterator.ended_at(self.stream.index_of(self.position.offset))
        else:
            self.inner.open(new_pass=new_pass, is_positioned=is_positioned)
        self._pending = None

    def _load_pending(self, *, between_passes: bool) -> None:
        data, last, stream = self.source.data, self._last_batch, self.stream
        with rng_state.preserved():
            if between_passes and last is not None:
                # After a pass that was cut short, some sources restart and others continue.
                # A loaded state would make both kinds continue, so the last batch of that pass is read again.
                data.load_state_dict(copy.deepcopy(last["state"]))
                iterator = self.source.open(stream.key if last["key"] is None else last["key"])
                iterator.index = last["index"]
                if last["torch_rng"] is not None:
                    torch.set_rng_state(last["torch_rng"])
                iterator.take(stream.batch_items * stream.shards)
                return
            data.load_state_dict(copy.deepcopy(self._pending))
            if between_passes:
                data.state_dict()  # makes a lazy source, such as torchdata's loader, load the state and draw now

    def bookmark(self) -> State | None:
        """The bookmark of the next step."""
        if not self.source.has_state or (iterator := self.stream.iterator) is None:
            return None
        state = state_of(self.source.data)
        torch_rng = torch.get_rng_state() if iterator.key is None else None
        return {"state": state, "key": iterator.key, "index": iterator.index, "torch_rng": torch_rng}

    def next_step(self, order: StateGroup) -> list[Any]:
        self._is_unread = False
        return self.inner.next_step(order)

    def mark_consumed(self, bookmark: State | None) -> None:
        self._last_batch = bookmark

    def rewind(self, bookmark: State | None) -> None:
        """Make the next ``open`` start at ``bookmark``."""
        self._pending = bookmark and bookmark["state"]

    def suspend(self, unconsumed: State | None) -> None:
        """Close the iterator in the middle of a pass. The next ``open`` finds the position again."""
        self._pending, self._ended = self._state_at_offset(unconsumed)
        self.stream.close()

    def end_pass(self, *, has_read_ahead: bool) -> None:
        if self.position.done or self._ended or (self.stream.has_ended and not has_read_ahead):
            self._last_batch = None
        # If the stream is closed, a pending state stays: the next pass continues from it.
        if self.stream.iterator is not None:
            self.rewind(self._last_batch if has_read_ahead or self._is_unread else None)
        if self._is_shared:
            self._pending = None
        if self.position.starts_over:
            self.forget()
        self._ended = False
        self.stream.close()

    def _state_at_offset(self, unconsumed: State | None) -> tuple[Any, bool]:
        """The source's state at the offset, and whether the stream had ended by then.

        ``unconsumed`` is the bookmark of the oldest batch that was read ahead, if there is one.
        """
        if unconsumed is not None:
            return unconsumed["state"], False
        if self.position.done and self.stream.iterator is not None:
            self._pending = None  # the consumer has now reached the end that was read ahead
        if self._pending is not None or not (self._can_ask and self.source.has_state):
            return self._pending, self._ended
        return state_of(self.source.data), self.stream.has_ended

    def state_dict(self, unconsumed: State | None) -> dict[str, Any]:
        state, ended = self._state_at_offset(unconsumed)
        return {
            "source_state": state,
            "ended": ended,
            "last_batch": self._last_batch,
            "replay": self.inner.state_dict(),
        }

    def load_state_dict(self, state: State, *, between_passes: bool) -> None:
        self.stream.close()
        self.inner.load_state_dict(state["replay"])
        self._pending = state["source_state"] if self.source.has_state else None
        self._ended, self._last_batch = state["ended"], state["last_batch"]
        self._can_ask = False  # whatever the source says now is not the loaded position
        if between_passes and self.position.starts_over:
            self.forget()

    def forget(self) -> None:
        """Drop the saved states of the source."""
        self._pending = self._last_batch = None
        self._can_ask = False

    def share_with(self, live: Self) -> None:
        self._is_shared = live._pending is None
        if self._is_shared and self.position.number is None:
            self._pending = None
