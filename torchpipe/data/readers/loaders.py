"""Reading a plain DataLoader as a hand-written loop would, and finding the same place in it again."""

from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from torchpipe.data import held, torch_private
from torchpipe.data.maker import Batch
from torchpipe.data.readers.origins import Origin, Stream
from torchpipe.data.readers.position import Position, Purpose
from torchpipe.data.readers.source import Source, State
from torchpipe.data.readers.streamed import Streamed
from torchpipe.data.seeding import GLOBALS, NONE, RANK_KEYS, Generators, mix, with_inner
from torchpipe.data.settings import Settings
from torchpipe.data.streams import has_own_state
from torchpipe.data.table import length_of
from torchpipe.utils.errors import warn


def _has_indices(loader: DataLoader[Any]) -> bool:
    return not isinstance(loader.dataset, IterableDataset)


class _Iterators(Origin):
    """Opens a DataLoader. Among several processes, each draws rank 0's order and loads only its own batches."""

    def __init__(self, settings: Settings, at: Position) -> None:
        self.settings = settings
        self.at = at
        loader = settings.source
        self.has_state = settings.seek == "auto" and has_own_state(loader)
        self.replay_is_expected = settings.seek == "replay" or _has_indices(loader)
        can_deal = _has_indices(loader) and not hasattr(loader, "state_dict") and length_of(loader) is not None
        self.is_dealt = at.deal.world > 1 and can_deal
        # The loader's persistent workers may be in the middle of a training pass.
        self.source = loader if at.purpose is Purpose.TRAINING and not self.is_dealt else torch_private.twin(loader)
        self.own_batches: list[Any] = []
        if self.is_dealt:
            torch_private.replace_indices(self.source, self.own_batches)
        self.warm = False  # persistent workers were there before this pass, in a run that never stopped
        self._resumed = False
        self._fresh = False

    def listeners(self) -> list[Any]:
        loader = self.settings.source
        # A loader with a set_epoch of its own passes it on, but a second call does no harm.
        return [loader, *with_inner(loader.dataset), *self.settings.samplers]

    def stored(self) -> Generators:
        if self.has_state:
            return NONE
        loader = self.settings.source
        parts = held.parts(dataset=loader.dataset, collate=loader.collate_fn) if _has_indices(loader) else {}
        return Generators.stored_on(*self.listeners()).with_states_of(*self.settings.samplers, *parts.values())

    def prepare(self, *, fresh: bool) -> None:
        loader = self.source
        if loader.persistent_workers:
            self.warm |= fresh and not self._resumed and torch_private.has_kept_workers(loader)
            if not self.warm or not torch_private.kept_workers_run(loader):
                torch_private.stop_kept_workers(loader)
        is_resuming = self.at.training and not self.has_state and (self._resumed or not fresh)
        if is_resuming and self.warm and not torch_private.has_kept_workers(loader):
            warn(
                "This DataLoader has persistent workers, whose random generators cannot be restored: the order "
                "of samples carries on exactly, but random transforms will differ from an unbroken run's. "
                "A tp.Feed with workers= resumes exactly."
            )
        self._resumed = False
        self._fresh = fresh

    def open(self, key: int | None) -> Stream:
        return self._open_own_batches(key) if self.is_dealt else Stream(self._iterate, key)

    def _iterate(self) -> Iterator[Any]:
        loader = self.source
        own = loader.generator
        if self.warm and not torch_private.has_kept_workers(loader):
            # The unbroken run draws no seed for workers here, so these get theirs from somewhere else.
            loader.generator = torch.Generator().manual_seed(mix(torch.initial_seed(), self.at.number or 0))
        try:
            return torch_private.start(loader)
        finally:
            loader.generator = own

    def _open_own_batches(self, key: int | None) -> Stream:
        at, deal, stored = self.at, self.at.deal, self.stored()
        with at.from_start(Generators([*GLOBALS.members, *stored.members]), fresh=self._fresh):
            seed, *batches = Stream(self._draw, key).items
            after = stored.get()
        if at.regrouped and at.training:
            stored.set(after[: stored.random])  # a single process had not yet made the sampler's last draws
        # After a change in the number of processes, the rounds begin where that left off.
        first = at.offset // (self.settings.source.batch_size or 1) % deal.world
        self.own_batches[:] = [batches[first + number] for number in deal.own(max(0, len(batches) - first))]
        self.source.generator = torch.Generator().manual_seed(mix(seed, deal.rank))
        own_key = None if key is None else mix(mix(key, RANK_KEYS), deal.rank)
        return Stream(lambda: torch_private.start(self.source), own_key)

    def _draw(self) -> Iterator[Any]:
        """The workers' seed and then all batches of indices, drawn as the loader would in a single process."""
        loader = self.settings.source
        seed = mix(torch.initial_seed(), self.at.number or 0)
        if not self.warm:
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
        return iter([seed, *(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)])

    def skip(self, stream: Stream, count: int) -> bool:
        # With workers, only loading the batches again brings their random generators to where they were.
        return _has_indices(self.source) and stream.key is None and torch_private.skip_indices(stream.items, count)

    def close(self, stream: Stream) -> None:
        if not self.source.persistent_workers:
            torch_private.stop(stream.items)

    def state_dict(self) -> dict[str, Any]:
        return {"warm": self.warm}

    def load_state_dict(self, state: State) -> None:
        self.warm = state["warm"] and self.source.persistent_workers
        self._resumed = True


class Loaded(Source):
    """A DataLoader: a stream of batches that often knows its length, and whose workers may be the user's to keep."""

    def __init__(self, settings: Settings, at: Position) -> None:
        super().__init__(settings, at)
        self.unit = settings.source.batch_size or 1
        self._iterators = _Iterators(settings, at)
        self._batches = Streamed(settings, at, self._iterators, self.unit)

    def identity(self) -> dict[str, Any]:
        loader = self.settings.source
        order = type(loader.sampler).__name__ if _has_indices(loader) else None
        return {"kind": "DataLoader", "length": length_of(loader.dataset), "sampler": order}

    def total(self) -> int | None:
        # A loader remembers that it was asked, and may warn later.
        return length_of(torch_private.twin(self.settings.source))

    def has_next(self) -> bool | None:
        loader, at = self.settings.source, self.at
        if at.done:
            return False
        if self._iterators.is_dealt and self._batches.stream is not None:
            return at.offset // self.unit // at.deal.world < len(self._iterators.own_batches)
        # The lengths of other samplers are often estimates.
        is_exact = type(loader).__iter__ is DataLoader.__iter__ and all(
            type(sampler).__module__.startswith("torch.utils.data.") for sampler in self.settings.samplers
        )
        if not (is_exact and _has_indices(loader)) or isinstance(loader.sampler, BatchSampler):
            return self._batches.has_next()
        batches = length_of(loader)
        return None if batches is None else bool(at.deal.own(max(0, batches - at.offset // self.unit)))

    def needs_seed(self) -> bool:
        return self._batches.needs_seed()

    def listeners(self) -> list[Any]:
        return self._iterators.listeners()

    def stored(self) -> Generators:
        return self._iterators.stored()

    def why_empty(self) -> str:
        return self._batches.why_empty()

    def prepare(self) -> None:
        loader = self.settings.source
        is_forgetful = loader.num_workers and not loader.persistent_workers
        if self.at.number is not None and self._batches.stream is None and is_forgetful and self.has_next() is False:
            self.at.done = True  # a replay would load the whole pass only to find its end

    def connect(self, *, fresh: bool) -> None:
        self._batches.connect(fresh=fresh)

    def read(self) -> Generator[Batch, None, None]:
        return self._batches.read()

    def delivered(self) -> None:
        self._batches.delivered()

    def end_pass(self) -> None:
        at, loader = self.at, self._iterators.source
        if at.number is None:
            return
        if at.training and at.deal.world == 1 and not (at.done or loader.num_workers) and self.has_next() is False:
            self.connect(fresh=False)
            next(self.read(), None)  # a sampler draws once more as it ends
        self._batches.end_pass()
        self._iterators.warm = loader.persistent_workers

    def release(self, *, closing: bool) -> None:
        loader = self._iterators.source
        if not loader.num_workers:
            return
        # The user asked for persistent workers, and with new ones the next pass would differ from a plain loop's.
        is_between_passes = self.at.number is None or self.has_next() is False
        is_kept = loader.persistent_workers and loader is self.settings.source and is_between_passes
        if is_kept and torch_private.kept_workers_run(loader) and not (closing and self._batches.touched):
            return
        self._batches.suspend()
        if loader.persistent_workers:
            torch_private.stop_kept_workers(loader)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._batches.state_dict()

    def check(self, state: State) -> None:
        self._batches.check(state)

    def load_state_dict(self, state: State) -> None:
        self._batches.load_state_dict(state)

    def start_over_from(self, state: State) -> None:
        self._batches.start_over_from(state)
