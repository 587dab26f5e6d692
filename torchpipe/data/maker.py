"""Making one batch out of samples. This is all that runs in a Feed's workers and threads."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torchpipe.data.collate import collate, copied
from torchpipe.data.seeding import COLLATE_KEYS, mix, seeding, tell_epoch, with_inner
from torchpipe.data.table import gatherer

Batch = tuple[Any, int | None]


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
        holds_values = isinstance(self.source, (list, tuple, range))
        self._lends_samples = holds_values and self.transform is not None
        self.may_draw = self.gather is None and not (plain and holds_values)
        self._epoch: int | None = None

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
        source, transform, samples = self.source, self.transform, []
        items = job.items if source is None else job.items.tolist()
        shared = self.may_draw and not threaded and not (source is None and transform is None)
        with seeding(shared=shared) as seed:
            for place in places:
                seed(mix(job.key, job.position + place))
                try:
                    sample = items[place] if source is None else source[items[place]]
                    if transform is not None:
                        sample = transform(copied(sample) if self._lends_samples else sample)
                except Exception as error:
                    error.add_note(self._blame(job.position + place if source is None else items[place]))
                    raise
                samples.append(sample)
        return samples

    def _blame(self, index: int) -> str:
        item = self.source[index] if isinstance(self.source, (list, tuple)) else None
        name = f" ({str(item)[:200]})" if isinstance(item, str) or hasattr(item, "__fspath__") else ""
        return f"While loading sample {index}{name} of the Feed's source."

    def _collated(self, job: Job, samples: list[Any], threaded: bool) -> Batch:
        if self.collate is None:
            return collate(samples), len(samples)
        with seeding(shared=not threaded) as seed:
            seed(mix(mix(job.key, COLLATE_KEYS), job.position))
            return self.collate(samples), len(job.items)
