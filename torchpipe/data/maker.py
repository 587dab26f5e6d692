"""Making one batch out of samples. This is all that runs in a Feed's workers and threads."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torchpipe.data.collate import collate, copied
from torchpipe.data.seeding import (
    COLLATE_KEYS,
    GLOBALS,
    NONE,
    OTHERS,
    TORCH,
    Generators,
    mix,
    seeding,
    tell_epoch,
    with_inner,
)
from torchpipe.data.table import gatherer

Batch = tuple[Any, int | None]
_PROBED_SAMPLES = 32


class Job(NamedTuple):
    """One batch to make."""

    items: Any  # row numbers, or the samples themselves where they come from a stream
    position: int  # of the first one, in the pass
    key: int  # of the pass
    epoch: int


@dataclasses.dataclass
class Maker:
    """Loads, transforms and collates. ``source`` is None for a stream."""

    source: Any
    transform: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    threads: int

    def __post_init__(self) -> None:
        plain = self.source is not None and self.transform is None and self.collate is None
        self.gather = gatherer(self.source) if plain else None
        holds_values = type(self.source) in (list, tuple, range)
        self._lends_samples = holds_values and self.transform is not None
        self.may_draw = self.gather is None and not (plain and holds_values)
        self._epoch: int | None = None
        self._draws, self._quiet_samples = False, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Maker, (self.source, self.transform, self.collate, self.threads)

    def __call__(self, job: Job, *, threaded: bool = False) -> Batch:
        if self.gather is not None:
            return self.gather(job.items), len(job.items)
        return self._collated(job, self._samples(job, range(len(job.items)), threaded), threaded)

    def in_worker(self, job: Job) -> Batch:
        """The same in a worker process, which has its own copy of the source to tell the epoch."""
        if job.epoch != self._epoch and job.epoch >= 0:
            self._epoch = job.epoch
            tell_epoch(with_inner(self.source), job.epoch)
        if not self.threads:
            return self(job)
        count, share = len(job.items), -(-len(job.items) // self.threads)
        with ThreadPoolExecutor(self.threads) as pool:
            spans = [range(start, min(start + share, count)) for start in range(0, count, share)]
            parts = pool.map(lambda span: self._samples(job, span, True), spans)
            return self._collated(job, [sample for part in parts for sample in part], False)

    def _samples(self, job: Job, places: Sequence[int], threaded: bool) -> list[Any]:
        if threaded or not self.may_draw or (self.source is None and self.transform is None):
            return self._load(job, places, NONE)
        if self._draws or self.source is None:
            return self._load(job, places, GLOBALS)
        if self._quiet_samples < _PROBED_SAMPLES:
            return self._load(job, places, GLOBALS, probing=True)
        # Seeding Python and NumPy costs several times as much as a cheap sample, and most data sets use neither.
        # If this one does after all, the batch is loaded again, so the result is that of seeding every time.
        before = OTHERS.get()
        try:
            samples = self._load(job, places, TORCH)
        finally:
            if drew := not OTHERS.are_at(before):
                OTHERS.set(before)
                self._draws = True
        return self._load(job, places, GLOBALS) if drew else samples

    def _load(self, job: Job, places: Sequence[int], chosen: Generators, *, probing: bool = False) -> list[Any]:
        source, transform, samples = self.source, self.transform, []
        items, key, position = job.items if source is None else job.items.tolist(), job.key, job.position
        with seeding(chosen) as seed:
            for place in places:
                seed(key, position + place)
                before = OTHERS.get() if probing else []
                try:
                    sample = items[place] if source is None else source[items[place]]
                    if transform is not None:
                        sample = transform(copied(sample) if self._lends_samples else sample)
                except Exception as error:
                    error.add_note(self._blame(position + place if source is None else items[place]))
                    raise
                samples.append(sample)
                if probing:
                    self._draws = not OTHERS.are_at(before)
                    self._quiet_samples += not self._draws
                    probing = not self._draws and self._quiet_samples < _PROBED_SAMPLES
        return samples

    def _blame(self, index: int) -> str:
        item = self.source[index] if type(self.source) in (list, tuple) else None
        name = f" ({str(item)[:200]})" if isinstance(item, str) or hasattr(item, "__fspath__") else ""
        return f"While loading sample {index}{name} of the Feed's source."

    def _collated(self, job: Job, samples: list[Any], threaded: bool) -> Batch:
        if self.collate is None:
            return collate(samples), len(samples)
        with seeding(NONE if threaded else GLOBALS) as seed:
            seed(mix(job.key, COLLATE_KEYS), job.position)
            return self.collate(samples), len(job.items)
