"""Reading data that has no indices, and can only be iterated."""

import collections
import copy
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, Self

from torchpipe.data.fetcher import Batch
from torchpipe.data.readers.batch_reader import BatchReader, State
from torchpipe.data.readers.stream_seeking import ReplayStream, ShardedStream, StatefulStream
from torchpipe.data.readers.stream_sources import StreamSource
from torchpipe.data.seeding import GLOBAL_RNGS, StateGroup
from torchpipe.data.table import length_of
from torchpipe.utils.errors import CheckpointError


class _Unconsumed(NamedTuple):
    item: Any  # a ready batch, or the FetchJob that makes a batch
    bookmark: State | None  # from before the item was read


class StreamReader(BatchReader):
    """Queues what was read from a stream until it is consumed, so that the saved position is the consumed one."""

    holds_batches = True

    def __init__(self, source: StreamSource) -> None:
        super().__init__(source.settings, source.position)
        self.source = source
        self.unit = source.unit
        self.stream = ShardedStream(source)
        self.replay = ReplayStream(self.stream)
        self.inner = StatefulStream(self.replay)
        self.was_opened = False
        self._queue: collections.deque[_Unconsumed] = collections.deque()

    def identity(self) -> dict[str, Any]:
        kind = "stream of samples" if self.settings.holds_samples else "stream of batches"
        identity = {"kind": kind, "length": length_of(self.settings.source)}
        return identity if self.settings.buffer is None else {**identity, "buffer": self.settings.buffer}

    def total(self) -> int | None:
        length = length_of(self.settings.source)
        if length is None or not self.settings.holds_samples:
            return length
        return length // self.unit if self.position.sharding.drop_last else -(-length // self.unit)

    def has_next(self) -> bool | None:
        # The stream's __len__ is not trusted: if it were too small, batches would be lost silently.
        return True if self._queue else None

    def needs_seed(self) -> bool:
        return self.settings.holds_samples or self.stream.key is not None

    def epoch_targets(self) -> list[Any]:
        return self.source.epoch_targets()

    def order_state(self) -> StateGroup:
        return self.source.order_state()

    @property
    def _can_reread(self) -> bool:
        """Whether the source can give the queued items again."""
        return self.source.has_state or not self.source.is_one_shot

    @property
    def _unconsumed(self) -> State | None:
        return self._queue[0].bookmark if self._queue else None

    def open(self, *, new_pass: bool) -> None:
        if self.stream.iterator is not None:
            return
        self.was_opened = True
        if self._queue:
            self.inner.rewind(self._unconsumed)
        if not (new_pass and self.source.is_one_shot):
            self._queue.clear()
        try:
            self.inner.open(new_pass=new_pass)
        except BaseException:
            if new_pass and not self.source.is_sharded:  # so that the next try draws the same order
                StateGroup([*GLOBAL_RNGS.members, *self.order_state().members]).set(self.position.start_rng or [])
            self.stream.close()
            raise

    def read(self) -> Generator[Batch, None, None]:
        if self.source.gives_samples:
            return self.settings.executor.map(self.settings.fetcher, self._items())
        if self.settings.holds_samples:
            return self._items()  # workers have made the batches, and counted their samples
        return ((batch, None) for batch in self._items())

    def _items(self) -> Generator[Any, None, None]:
        yield from [queued.item for queued in self._queue]
        order = self.order_state()
        while True:
            bookmark, had_ended = self.inner.bookmark(), self.stream.has_ended
            try:
                step = self.inner.next_step(order)
            except BaseException:
                if self._can_reread:  # the iterator is now dead, or has lost a part of a batch
                    self.inner.rewind(bookmark)
                    self.stream.close()
                raise
            if not step:
                if self._queue and not had_ended:
                    self.inner.rewind(bookmark)  # the consumer has yet to get here
                return
            self._queue.append(_Unconsumed(step[0], bookmark))
            yield step[0]

    def mark_consumed(self) -> None:
        self.inner.mark_consumed(self._queue.popleft().bookmark)

    def end_pass(self) -> None:
        if self.position.number is not None:
            self.inner.end_pass(has_read_ahead=bool(self._queue))
            if self._can_reread:
                self._queue.clear()

    def release(self, *, closing: bool) -> None:
        if self.settings.workers or self.position.purpose.is_detached:
            self.inner.suspend(self._unconsumed)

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
        return self.inner.state_dict(self._unconsumed)

    def check(self, saved: State) -> None:
        settings, offset = self.settings, saved["offset"]
        has_source_state = saved["reader"]["source_state"] is not None
        split_among = saved["reader"]["replay"]["source"].get("split_among")
        if saved["data"].get("buffer") != settings.buffer:
            raise CheckpointError("The saved position is from a shuffled stream.", "Resume with the same buffer=.")
        if has_source_state and (settings.workers or not hasattr(settings.source, "load_state_dict")):
            raise CheckpointError(
                "The saved position holds the source's own state_dict, which this Feed cannot load.",
                "Resume with the same kind of source, and with the same workers.",
            )
        if offset and split_among not in (None, settings.workers):
            raise CheckpointError(
                "This dataset splits itself among workers, so its order depends on their number.",
                f"Resume this pass with workers={split_among}.",
            )
        if has_source_state and self.source.has_state:
            return
        if isinstance(settings.source, Iterator) and self.was_opened and not self._is_at(saved):
            raise CheckpointError("A one-shot iterator that has been read cannot go back.", "Make a new one to resume.")
        if self.stream.index_of(offset) == self.stream.index_of(offset - 1) and not saved["done"]:
            raise CheckpointError(
                f"The saved position is after {offset} samples, which is inside a batch of {self.unit}.",
                "Resume with the earlier batch size. Only a Feed over a source with indices can change it anywhere.",
            )

    def _is_at(self, saved: State) -> bool:
        return (self.position.number, self.position.offset) == (saved["pass"], saved["offset"])

    def load(self, saved: State) -> None:
        if self.source.is_one_shot and self.stream.iterator is not None and self._is_at(saved):
            return
        self._queue.clear()
        self.inner.load_state_dict(saved["reader"], between_passes=saved["pass"] is None)
        if self.position.purpose.is_detached:  # a peek at a training position draws from copies of training's RNGs
            self.replay.evaluation_rng = self.replay.evaluation_rng or [*saved["generators"], *saved["samplers"]]

    def start_over_from(self, saved: State) -> None:
        self.inner.forget()

    def share_with(self, live: Self) -> None:
        self.inner.share_with(live.inner)
        if not self._can_reread:
            self._queue.extend(copy.deepcopy(live._queue))
            if (theirs := live.stream.iterator) is not None:
                self.stream.iterator = self.source.open(theirs.key)
                self.stream.iterator.index = theirs.index
