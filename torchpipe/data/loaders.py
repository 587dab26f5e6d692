"""Reading a plain DataLoader as a hand-written loop would, and finding the same place in it again."""

import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from torchpipe.base import ranks
from torchpipe.base.errors import warn
from torchpipe.data import processes
from torchpipe.data.maker import Batch
from torchpipe.data.seeding import GLOBALS, RANK_KEYS, Generators, mix, with_inner
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Stream, StreamReader, length_of


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    found = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    return [sampler for sampler in found if sampler is not None]


def _shards_itself(loader: DataLoader[Any]) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in _samplers(loader))


def _has_indices(loader: DataLoader[Any]) -> bool:
    return not isinstance(loader.dataset, IterableDataset)


def _twin(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader like this one, with workers of its own."""
    twin = copy.copy(loader)
    twin._iterator = None
    return twin


def can_deal_indices(settings: Settings) -> bool:
    """Whether this process should load only its own batches of a DataLoader."""
    loader = settings.source
    if ranks.world_size() == 1 or settings.sharded or _shards_itself(loader) or hasattr(loader, "state_dict"):
        return False
    return _has_indices(loader) and length_of(loader) is not None


class LoaderReader(StreamReader):
    """A DataLoader."""

    def __init__(self, settings: Settings, *, training: bool) -> None:
        super().__init__(settings, training=training)
        if not training:
            self.source = _twin(settings.source)  # persistent workers may be in the middle of a training pass
        # Whether persistent workers were there before this pass, in a run that never stopped.
        self._warm = False
        self._resumed = False

    @property
    def unit(self) -> int:
        return self.settings.source.batch_size or 1

    @property
    def sharded(self) -> bool:
        return self.settings.sharded or _shards_itself(self.settings.source)

    @property
    def drop_last(self) -> bool:
        return bool(getattr(self.settings.source.batch_sampler, "drop_last", False))

    def total(self) -> int | None:
        return length_of(_twin(self.settings.source))  # a loader remembers that it was asked, and may warn later

    def has_next(self) -> bool | None:
        loader = self.settings.source
        # The lengths of other samplers are often estimates.
        exact = type(loader).__iter__ is DataLoader.__iter__ and all(
            type(sampler).__module__.startswith("torch.utils.data.") for sampler in _samplers(loader)
        )
        if self.done or not (exact and _has_indices(loader)) or isinstance(loader.sampler, BatchSampler):
            return super().has_next()
        batches = length_of(loader)
        return None if batches is None else self.dealt(max(0, batches - self.offset // self.unit)) > self.rank

    def _identity(self) -> dict[str, Any]:
        loader = self.settings.source
        order = type(loader.sampler).__name__ if _has_indices(loader) else None
        return {"kind": "DataLoader", "length": length_of(loader.dataset), "sampler": order}

    def _listeners(self) -> list[Any]:
        loader = self.settings.source
        # A loader with a set_epoch of its own passes it on, but a second call does no harm.
        return [loader, *with_inner(loader.dataset), *_samplers(loader)]

    def _stored(self) -> Generators:
        return Generators.stored_on(*self._listeners())

    def _kept(self, batch: Any) -> Any:
        return batch

    def open(self) -> Iterator[Batch]:
        forgetful = self.source.num_workers and not self.source.persistent_workers
        if self.number is not None and self._stream is None and forgetful and self.has_next() is False:
            self.done = True  # a replay would load the whole pass only to find its end
        return super().open()

    def _open(self, *, fresh: bool, restored: bool) -> None:
        loader = self.source
        if loader.persistent_workers:
            self._warm |= fresh and not self._resumed and loader._iterator is not None
            if not self._warm or not processes.healthy(loader._iterator):
                self._stop_workers()
        restarted = self._warm and loader._iterator is None
        if self.training and not restored and (self._resumed or not fresh):
            if restarted:
                warn(
                    "This DataLoader has persistent workers, whose random generators cannot be restored: the order "
                    "of samples carries on exactly, but random transforms will differ from an unbroken run's. "
                    "A tp.Feed with workers= resumes exactly."
                )
            if not fresh and loader.num_workers and not loader.in_order:
                warn("A DataLoader with in_order=False may repeat or skip batches on resume. A tp.Feed does not.")
        self._resumed = False
        self._reopen(fresh=fresh, restored=restored)

    def _reopen(self, *, fresh: bool, restored: bool) -> None:
        super()._open(fresh=fresh, restored=restored)

    def _iterate(self) -> Iterator[Any]:
        loader, own = self.source, self.source.generator
        if self._warm and loader._iterator is None:
            # The unbroken run draws no seed for workers here, so these get theirs from somewhere else.
            loader.generator = torch.Generator().manual_seed(mix(torch.initial_seed(), self.number or 0))
        try:
            return processes.start(loader)
        finally:
            loader.generator = own

    def _skip(self, stream: Stream, count: int) -> None:
        if not _has_indices(self.source):
            super()._skip(stream, count)
        elif stream.key is None and processes.skip_indices(stream.items, count):
            stream.position = count
        else:
            # Only loading the batches again brings the workers' random generators to where they were.
            logging.getLogger("torchpipe").info("Resuming loads %d batches of the DataLoader again.", count)
            self._replay(stream, count)

    def _stop_workers(self) -> None:
        processes.stop(self.source._iterator)
        self.source._iterator = None

    def _disconnect(self) -> None:
        if self._stream is not None and not self.source.persistent_workers:
            processes.stop(self._stream.items)
        super()._disconnect()

    def advance(self) -> None:
        if self.number is None:
            return
        if self.training and self.world == 1 and not self.source.num_workers and self.has_next() is False:
            next(self.open(), None)  # a sampler draws once more as it ends
        super().advance()
        self._warm = self.source.persistent_workers

    def release(self) -> None:
        self.pause()
        if not self.source.num_workers:
            return
        between_passes = self.number is None or self.has_next() is False
        if not between_passes or not self.source.persistent_workers:
            self._suspend()
        # The user asked for persistent workers, and with new ones the next pass would differ from a plain loop's.
        stay = between_passes and self.source is self.settings.source and processes.healthy(self.source._iterator)
        if self.source.persistent_workers and not stay:
            self._suspend()
            self._stop_workers()

    def close(self) -> None:
        self.release()
        if self._touched and self.source.persistent_workers:
            self._suspend()
            self._stop_workers()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "warm": self._warm}

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self._warm, self._resumed = state["warm"] and self.source.persistent_workers, True


class DealtLoaderReader(LoaderReader):
    """A DataLoader among several processes: each draws rank 0's order, and loads only its own batches."""

    _dealers = 1

    def __init__(self, settings: Settings, *, training: bool) -> None:
        super().__init__(settings, training=training)
        self.source = _twin(settings.source)
        self._own: list[Any] = []
        vars(self.source)["sampler" if settings.source.batch_sampler is None else "batch_sampler"] = self._own

    def has_next(self) -> bool | None:
        if self._stream is None or self.done:
            return super().has_next()
        return self.offset // self.unit // self.world < len(self._own)

    def _source_key(self) -> int | None:
        key = super()._source_key()
        return None if key is None else mix(mix(key, RANK_KEYS), self.rank)

    def _reopen(self, *, fresh: bool, restored: bool) -> None:
        every = Generators([*GLOBALS.members, *self._stored().members])
        with self._from_start(every, fresh=fresh):
            seed, *batches = Stream(self._draw, super()._source_key()).items
        # After a change in the number of processes, the rounds begin where that left off.
        rounds, first = divmod(self.offset // self.unit, self.world)
        self._own[:] = batches[first + self.rank : first + self.dealt(max(0, len(batches) - first)) : self.world]
        self.source.generator = torch.Generator().manual_seed(mix(seed, self.rank))
        self._stream = Stream(lambda: processes.start(self.source), self._source_key())
        if skipped := min(rounds, len(self._own)):
            self._skip(self._stream, skipped)
        self._hidden = [] if self.training else self._stored().get()

    def _draw(self) -> Iterator[Any]:
        """The workers' seed and then all batches of indices, drawn as the loader would in a single process."""
        loader = self.settings.source
        seed = mix(torch.initial_seed(), self.number or 0)
        if not self._warm:
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
        return iter([seed, *(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)])
