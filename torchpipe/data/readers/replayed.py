"""Reading a stream in steps of one batch for each rank, and finding a position in it by reading it again."""

import abc
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.fetcher import FetchJob, is_evaluating
from torchpipe.data.readers.batch_reader import BatchReader, State
from torchpipe.data.readers.position import Position
from torchpipe.data.seeding import GLOBAL_RNGS, NO_RNGS, SOURCE_KEYS, StateGroup, derive_key, seed_scope
from torchpipe.data.settings import Settings
from torchpipe.data.streams import DerivedStream
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError, warn
from torchpipe.utils.nested import copied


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


class ReplayReader(BatchReader):
    """Opens a stream with the RNG state that its pass began with, and reads up to the offset."""

    gives_samples = False  # or else batches
    has_state = False  # the data's own state_dict says where its iterator is
    is_sharded = False  # the iterator gives only this rank's batches
    has_fixed_order = False  # no random number chooses the samples
    may_reuse_tensors = False  # the data may fill the same tensor again for its next batch

    def __init__(self, settings: Settings, position: Position) -> None:
        super().__init__(settings, position)
        self.data = settings.source
        self.unit = settings.batch_size or 1
        self.iterator: SeededIterator | None = None
        self.reads_ahead = bool(settings.threads or (settings.transfer and settings.transfer.is_async))
        self.replay_is_expected = settings.seek == "replay"  # so it needs no warning
        # Evaluation draws from these states of the source's own RNGs, so that training does not notice it.
        self._evaluation_rng: list[Any] = []
        self._open_rng: list[Any] | None = None  # the RNG states after opening, kept until the first read
        self._first_read_rng: list[Any] | None = None  # those at the first read, if they differ
        self._saved_step = 0  # how far a loaded offset may lie past the end of the data

    @abc.abstractmethod
    def iterate(self, key: int | None) -> SeededIterator:
        """Return an iterator from the start of the pass, or from where the data's own state has put it."""

    def skip(self, iterator: SeededIterator, count: int) -> bool:
        """Advance by ``count`` items without loading them. Return False if that is not possible."""
        return False

    def close(self, iterator: SeededIterator) -> None:
        """Clean up after an iterator that will not be read again."""

    def epoch_targets(self) -> list[Any]:
        return with_wrapped(self.data)

    def order_state(self) -> StateGroup:
        return NO_RNGS if self.has_state else StateGroup.stored_on(*self.epoch_targets())

    def needs_seed(self) -> bool:
        return self.settings.holds_samples or self._key() is not None

    def _key(self) -> int | None:
        """The key that seeds each read. With None, the source draws in turn with the model, as in a plain loop."""
        is_seeded = self.gives_samples or self.settings.seed is not None or self._shards > 1 or self.reads_ahead
        is_seeded |= self.position.starts_over and not self.has_fixed_order
        is_seeded |= isinstance(self.data, DerivedStream) and not self.has_state  # a replay repeats a mix's draws
        return derive_key(self.position.order_key, SOURCE_KEYS) if is_seeded else None

    @property
    def _shards(self) -> int:
        """The number of ranks whose batches come out of this rank's iterator."""
        return 1 if self.is_sharded else self.position.sharding.world_size

    def _items_in(self, offset: int) -> int:
        """The number of items of the stream that advance the offset by so much."""
        return offset if self.gives_samples else offset // self.unit

    def _close_iterator(self) -> None:
        iterator, self.iterator = self.iterator, None
        if iterator is not None:
            self.close(iterator)

    def _open_at_offset(self, *, new_pass: bool, is_positioned: bool) -> None:
        """``is_positioned`` says that the source's own state has taken it there."""
        position, order = self.position, self.order_state()
        index = self._items_in(position.offset)
        if new_pass:
            self._first_read_rng, self._evaluation_rng = None, []
        # After reading ahead, or after several ranks drew the whole order, the saved states of the source's RNGs
        # lie past the position. The replay then finds the right states.
        saved_is_ahead = self.reads_ahead or position.world_size_changed
        with contextlib.ExitStack() as stack:
            if self.is_sharded:
                self.iterator = self.iterate(self._key())
                self._read_up_to(self.iterator, index // position.sharding.world_size)
            else:
                if new_pass:
                    position.start_rng = [*GLOBAL_RNGS.get(), *position.sharding.broadcast(order.get())]
                else:
                    stack.enter_context(rng_state.preserved())
                if not (position.training and (new_pass or saved_is_ahead)):
                    stack.enter_context(order.borrowed())
                every = order.after_globals()
                every.set(position.start_rng)
                self.iterator = self.iterate(self._key())
                if is_positioned:
                    self.iterator.index = index
                elif position.offset:
                    every.set(self._first_read_rng or [])
                    self._read_up_to(self.iterator, index)
                elif self.iterator.key is None:
                    self._open_rng = every.get()
            # Skipping by index does not advance a dataset's own RNGs, so loaded states are preferred to these.
            if not position.training and (not self._evaluation_rng or saved_is_ahead):
                self._evaluation_rng = order.get()

    def _read_up_to(self, iterator: SeededIterator, count: int) -> None:
        if not count or self.skip(iterator, count):
            iterator.index = count
            return
        size = self._items_in(self.unit)
        if self.replay_is_expected or self.position.purpose.is_detached:
            logging.getLogger("torchpipe").info("Resuming reads %d batches again.", count // size)
        else:
            warn(
                f"Resuming reads and discards {count // size} batches, as this source has no indices and no state of "
                "its own. To skip that, give it state_dict and load_state_dict. "
                'To accept it, give its Feed seek="replay".'
            )
        while iterator.index < count and iterator.take(min(size, count - iterator.index)):
            pass
        step = self.unit * self.position.sharding.world_size
        if iterator.index <= count - self._items_in(max(self._saved_step, step)):
            raise CheckpointError(
                "The data ended before the saved position.",
                "Resume with the same data. If it is a one-shot iterator, make a new one.",
            )

    def _next_step(self, order: StateGroup) -> list[Any]:
        """Return this rank's batch or FetchJob in a list, which is empty at the end of the stream.

        ``order`` is ``order_state()``, which is too slow to find for each batch.
        """
        if not self._evaluation_rng:
            return self._read_step(order)
        with order.borrowed(self._evaluation_rng):
            step = self._read_step(order)
            self._evaluation_rng = order.get()
        return step

    def _read_step(self, order: StateGroup) -> list[Any]:
        """Every rank reads the whole step, so that the sources of all ranks have the same state."""
        if self._open_rng is not None:
            # A DataLoader draws its order only now. In a mapping, another loader may have drawn since this one opened.
            every = order.after_globals()
            self._first_read_rng = None if every.are_at(self._open_rng) else every.get()[: every.rng_count]
            self._open_rng = None
        assert self.iterator is not None
        sharding, size, shards = self.position.sharding, self._items_in(self.unit), self._shards
        start = self.iterator.index
        skipped = size * sharding.rank if shards > 1 else 0
        items = self.iterator.take(skipped + size)
        if not self.iterator.index and self.has_state:
            # A source whose loaded state is from the end of a pass first gives the empty rest of that pass.
            self.iterator = self.iterate(self._key())
            items = self.iterator.take(skipped + size)
        if not self.is_sharded:
            sharding.note(items[:size])
        own = items[skipped:] or (items[:size] if sharding.fills_last_step else [])
        if self.may_reuse_tensors and (shards > 1 or self.reads_ahead):
            own = [copied(batch) for batch in own]
        self.iterator.take(size * shards - skipped - size)
        if sharding.drop_last and self.iterator.index - start < size * shards:
            return []
        if own and self.gives_samples:
            return [FetchJob(own, start + skipped, self.position.key, -1, is_evaluating())]
        return own

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.unit * self.position.sharding.world_size,
            "first_read_rng": self._first_read_rng,
            "evaluation_rng": [] if self.position.number is None else self._evaluation_rng,
        }

    def load(self, saved: State) -> None:
        state = saved["reader"]
        self._close_iterator()
        self._saved_step = state["step"]
        self._first_read_rng = state["first_read_rng"]
        self._evaluation_rng = [] if self.position.training else state["evaluation_rng"]
        if self.position.purpose.is_detached:  # a peek at a training position draws from copies of training's RNGs
            self._evaluation_rng = self._evaluation_rng or [*saved["generators"], *saved["samplers"]]
