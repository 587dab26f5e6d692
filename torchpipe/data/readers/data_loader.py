"""Reading a plain DataLoader as a hand-written loop would, and resuming it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler, default_collate

from torchpipe.data import held_state, torch_private
from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.readers.batch_reader import State
from torchpipe.data.readers.position import Position, Purpose
from torchpipe.data.readers.replayed import SeededIterator
from torchpipe.data.readers.streamed import StreamReader
from torchpipe.data.seeding import NO_RNGS, RANK_KEYS, StateGroup, derive_key
from torchpipe.data.settings import Settings
from torchpipe.data.streams import has_exact_state
from torchpipe.data.table import length_of
from torchpipe.utils.errors import warn


class _RecordingSampler:
    """Gives what a sampler gives, and keeps the ``latest`` items in ``drawn``, by their number in the pass."""

    def __init__(self, sampler: Any, drawn: dict[int, Any], latest: int) -> None:
        self.sampler = sampler
        self.drawn = drawn
        self.latest = latest

    def __iter__(self) -> Iterator[Any]:
        self.drawn.clear()
        return map(self._record, itertools.count(), self.sampler)  # a generator would delay the sampler's draws

    def _record(self, number: int, indices: Any) -> Any:
        self.drawn[number] = indices
        self.drawn.pop(number - self.latest, None)
        return indices


class DataLoaderReader(StreamReader):
    """Persistent workers belong to the user. Each of several ranks draws rank 0's order and loads its own batches."""

    def __init__(self, settings: Settings, position: Position) -> None:
        super().__init__(settings, position)
        self.loader = loader = settings.source  # the user's; `data` may be a copy
        self.unit = loader.batch_size or 1
        self.is_map_style = not isinstance(loader.dataset, IterableDataset)
        self.has_state = settings.seek == "auto" and has_exact_state(loader)
        self.replay_is_expected |= self.is_map_style
        self.may_reuse_tensors = not loader.num_workers and loader.collate_fn is not default_collate
        self.has_fixed_order = all(type(each) in (BatchSampler, SequentialSampler) for each in settings.samplers)
        can_shard = self.is_map_style and not hasattr(loader, "state_dict") and length_of(loader) is not None
        self.is_sharded = position.sharding.world_size > 1 and can_shard
        if position.purpose is not Purpose.TRAINING or self.is_sharded:
            self.data = torch_private.copy_loader(loader)  # the persistent workers may be busy with a training pass
        self.own_batches: list[Any] = []  # this rank's lists of indices, if the loader is sharded
        if self.is_sharded:
            torch_private.replace_indices(self.data, self.own_batches)
        self.place = 0, 1  # the rank and the world size in this pass
        self.drawn: dict[int, Any] = {}  # the latest lists of indices, by their number in the pass
        self.warm = False  # an uninterrupted run would have had persistent workers before this pass
        self._was_loaded = False
        self._is_new_pass = False
        self._loading = held_state.LoadingState(dataset=loader.dataset, collate=loader.collate_fn)

    def epoch_targets(self) -> list[Any]:
        # A loader with its own set_epoch passes the epoch on, but a second call does no harm.
        return [self.loader, *with_wrapped(self.loader.dataset), *self.settings.samplers]

    def order_state(self) -> StateGroup:
        if self.has_state:
            return NO_RNGS
        loader = self.loader
        parts = held_state.find(dataset=loader.dataset, collate=loader.collate_fn) if self.is_map_style else {}
        if self.is_map_style and (
            more := {key: part for key, part in self._loading.parts().items() if key not in parts}
        ):
            parts["by name"] = held_state.ByName(more)
        return StateGroup.stored_on(*self.epoch_targets()).with_states_of(*self.settings.samplers, *parts.values())

    def before_open(self, *, new_pass: bool) -> None:
        if new_pass and self.has_state and self.position.starts_over:
            torch_private.stop_persistent_workers(self.data)
            self.data = torch_private.copy_loader(self.loader)
        loader = self.data
        if loader.persistent_workers:
            self.warm |= new_pass and not self._was_loaded and torch_private.has_persistent_workers(loader)
            if not self.warm or not torch_private.persistent_workers_are_alive(loader):
                torch_private.stop_persistent_workers(loader)
        is_resuming = self.position.training and not self.has_state and (self._was_loaded or not new_pass)
        if is_resuming and self.warm and not torch_private.has_persistent_workers(loader):
            warn(
                "This DataLoader has persistent workers, whose RNG state cannot be restored: the order of samples "
                "resumes exactly, but random transforms will differ from those of an uninterrupted run. "
                "A tp.Feed with workers= resumes exactly."
            )
        self._was_loaded, self._is_new_pass = False, new_pass

    def iterate(self, key: int | None) -> SeededIterator:
        return self._open_shard(key) if self.is_sharded else SeededIterator(self._start_whole, key)

    @property
    def _draws_no_seed(self) -> bool:
        """Persistent workers draw their seed only once. That would give the first evaluation another order."""
        return self.warm or (self.position.starts_over and self.data.persistent_workers)

    def _substitute_seed(self) -> int:
        """A seed for new workers where an uninterrupted run, which still has its workers, draws none."""
        return derive_key(torch.initial_seed(), self.position.number or 0)

    def _start_whole(self) -> Iterator[Any]:
        loader = self.data
        own = loader.generator
        if self._draws_no_seed and not torch_private.has_persistent_workers(loader):
            loader.generator = torch.Generator().manual_seed(self._substitute_seed())
        try:
            return self._start()
        finally:
            loader.generator = own

    def _start(self) -> Iterator[Any]:
        loader = self.data
        # A subclass's own iterator may use the sampler's state, or give other batches than those that were drawn.
        if not self.is_map_style or type(loader).__iter__ is not DataLoader.__iter__ or hasattr(loader, "state_dict"):
            return torch_private.start(loader)
        steps_ahead = loader.num_workers * (loader.prefetch_factor or 0) + self.settings.prefetch + 2
        self.place = self.position.sharding.rank, self.position.sharding.world_size
        latest = steps_ahead * self.position.sharding.world_size
        with torch_private.wrapped_sampler(loader, lambda sampler: _RecordingSampler(sampler, self.drawn, latest)):
            return torch_private.start(loader)

    def _open_shard(self, key: int | None) -> SeededIterator:
        position, sharding, order = self.position, self.position.sharding, self.order_state()
        with position.drawing_order(order.after_globals(), new_pass=self._is_new_pass):
            seed, *batches = SeededIterator(self._draw_pass, key).items
            after = order.get()
        sharding.note(batches)
        if position.world_size_changed and position.training:
            order.set(after[: order.rng_count])  # a single process had not yet made the sampler's last draws
        # After a change of the world size, the steps begin where the earlier ranks stopped.
        first = position.offset // self.unit % sharding.world_size
        self.own_batches[:] = [batches[first + number] for number in sharding.own(len(batches) - first)]
        self.data.generator = torch.Generator().manual_seed(derive_key(seed, sharding.rank))
        own_key = None if key is None else derive_key(key, RANK_KEYS, sharding.rank)
        return SeededIterator(self._start, own_key)

    def _draw_pass(self) -> Iterator[Any]:
        """Draw the workers' seed and then all batches of indices, as the loader would in a single process."""
        loader, seed = self.loader, self._substitute_seed()
        if not self._draws_no_seed:
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
        return iter([seed, *(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)])

    def skip(self, iterator: SeededIterator, count: int) -> bool:
        # With workers, only loading the batches again restores the workers' RNG state.
        can_skip = self.is_map_style and iterator.key is None and not self.data.num_workers
        return can_skip and torch_private.skip_indices(iterator.items, count)

    def close(self, iterator: SeededIterator) -> None:
        if not self.data.persistent_workers:
            torch_private.stop(iterator.items)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "warm": self.warm}

    def load(self, saved: State) -> None:
        super().load(saved)
        self.warm = saved["reader"]["warm"] and self.data.persistent_workers
        self._was_loaded = True

    def identity(self) -> dict[str, Any]:
        loader = self.loader
        sampler = type(loader.sampler).__name__ if self.is_map_style else None
        return {"kind": "DataLoader", "length": length_of(loader.dataset), "sampler": sampler}

    def total(self) -> int | None:
        # A loader remembers that len() was called, and may warn later. So a copy is asked.
        return length_of(torch_private.copy_loader(self.loader))

    def has_next(self) -> bool | None:
        loader, position = self.loader, self.position
        if position.done:
            return False
        consumed = position.offset // self.unit
        if self.is_sharded and self.iterator is not None:
            return consumed // position.sharding.world_size < len(self.own_batches)
        # The length of a sampler that is not torch's own is often an estimate.
        is_exact = type(loader).__iter__ is DataLoader.__iter__ and all(
            type(sampler).__module__.startswith("torch.utils.data.") for sampler in self.settings.samplers
        )
        if not (is_exact and self.is_map_style) or isinstance(loader.sampler, BatchSampler):
            return super().has_next()
        batches = length_of(loader)
        return None if batches is None else bool(position.sharding.own(batches - consumed))

    def rows(self) -> Any:
        rank, world_size = self.place
        before = self.position.offset // self.unit - world_size
        rows = self.drawn.get(before // world_size if self.is_sharded else before + rank)
        if not isinstance(rows, (list, tuple, range, np.ndarray, torch.Tensor)) or getattr(rows, "ndim", 1) != 1:
            return None
        # The keys of a dataset need not be numbers.
        return rows if len(rows) and isinstance(rows[0], (int, np.integer, torch.Tensor)) else None

    def prepare(self) -> None:
        loader = self.loader
        must_replay = self.iterator is None and loader.num_workers and not loader.persistent_workers
        if self.position.number is not None and must_replay and self.has_next() is False:
            self.position.done = True  # a replay would load the whole pass only to find its end

    def end_pass(self) -> None:
        position, loader = self.position, self.data
        if position.number is None:
            return
        is_plain_loop = position.training and position.sharding.world_size == 1 and not loader.num_workers
        if is_plain_loop and not position.done and self.has_next() is False:
            self.open(new_pass=False)
            next(self.read(), None)  # a sampler draws once more as it ends
        super().end_pass()
        self.warm = loader.persistent_workers

    def release(self, *, closing: bool) -> None:
        loader = self.data
        if not loader.num_workers:
            return
        # Persistent workers stay between passes: with new workers the next pass would differ from a plain loop's.
        is_between_passes = self.position.number is None or self.has_next() is False
        may_stay = loader.persistent_workers and loader is self.loader and is_between_passes
        if may_stay and torch_private.persistent_workers_are_alive(loader) and not (closing and self.was_opened):
            return
        self._suspend()
        if loader.persistent_workers:
            torch_private.stop_persistent_workers(loader)
