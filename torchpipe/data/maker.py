"""Making one batch out of samples. This is all that runs in a Feed's workers and threads."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch.utils.data import Subset

from torchpipe.data import held, hugging_face
from torchpipe.data.collate import collate, collate_columns, copied
from torchpipe.data.seeding import (
    COLLATE_KEYS,
    GLOBALS,
    NONE,
    Generators,
    Watch,
    mix,
    reseed_own,
    seeding,
    tell_epoch,
    with_inner,
)
from torchpipe.data.table import gatherer, owner_of
from torchpipe.utils.errors import PipelineError, warn

Batch = tuple[Any, int | None]
_PROBED_SAMPLES = 32


class Job(NamedTuple):
    """One batch to make."""

    items: Any  # row numbers, or the samples themselves where they come from a stream
    position: int  # of the first one, in the pass
    key: int  # of the pass
    epoch: int


class Maker:
    """Loads, transforms and collates. ``source`` is None for a stream.

    The result is always that of seeding the generators for each sample. But seeding costs several times as much as a
    cheap sample, so work that has drawn nothing so far runs without it. If it draws after all, it is done again.
    """

    def __init__(
        self,
        source: Any,
        transform: Callable[[Any], Any] | None,
        collate: Callable[[list[Any]], Any] | None,
        threads: int,
    ) -> None:
        self.transform = transform
        self.collate = collate
        self.threads = threads
        self._epoch: int | None = None
        self._draws = False
        self._quiet_samples = 0
        self._bulk_failed = False
        self.suits_threads: bool | None = None
        self._own = NONE  # in a worker, the generators that would else repeat those of the other workers
        self._kept: dict[str, Generators] | None = None  # and the objects with state, which must not change there
        self.follow(source)

    def follow(self, source: Any) -> None:
        """Find the shortcuts that the source offers as it is now."""
        self.source = source
        plain = source is not None and self.transform is None and self.collate is None
        self.gather = gatherer(source) if plain else None
        holds_values = type(source) in (list, tuple, range)
        self._lends_samples = holds_values and self.transform is not None
        self.may_draw = self.gather is None and not (plain and holds_values)
        self._columns = _column_fetcher(source) if plain else None
        # Loading twice would move their state twice.
        is_stateful = bool(held.rewindable(held.parts(source=source, transform=self.transform)).members)
        self._draws |= is_stateful
        self._fetches_in_bulk = not is_stateful and source is not None and _has_bulk_fetch(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.transform, self.collate, self.threads)

    def __call__(self, job: Job, *, threaded: bool = False) -> Batch:
        if self.gather is not None:
            return self.gather(job.items), len(job.items)
        if self._columns is not None:
            return collate_columns(self._columns(job.items.tolist())), len(job.items)
        return self._collated(job, self._samples(job, threaded), threaded)

    def try_threaded(self, job: Job) -> Batch:
        """Make a first batch as a thread would, to learn whether loading changes anything that threads share."""
        steps = {"source": self.source, "transform": self.transform, "collate": self.collate}
        groups = [GLOBALS, held.own_generators(*steps.values()), *held.comparable(held.parts(**steps)).values()]
        shared = Generators(member for group in groups for member in group.members)
        before = shared.get()
        # A transform may change a stream's samples in place.
        batch = self(job._replace(items=copied(job.items)) if self.source is None else job, threaded=True)
        self.suits_threads = shared.are_at(before)
        if self.suits_threads:
            return batch
        shared.set(before)
        warn(
            "Loading this Feed's samples moves a random generator or a state that threads cannot share, so they are "
            "loaded without threads. Draw from tp.rng(), or use workers= in place of threads=."
        )
        return self(job)

    def in_worker(self, job: Job) -> Batch:
        """The same in a worker process, which has its own copy of the source, of its generators and of its state."""
        is_new = self._kept is None
        if job.epoch != self._epoch and job.epoch >= 0:
            self._epoch = job.epoch
            if tell_epoch(with_inner(self.source), job.epoch):
                self.follow(self.source)
                is_new = True
        if not is_new:
            return self._keeping_state(job)
        self._find_own()
        batch = self._keeping_state(job)
        # A dataset may make its generator as it loads its first sample.
        return self._keeping_state(job) if self._find_own() and self.source is not None else batch

    def _find_own(self) -> bool:
        """Find the generators and the objects with state. True if there are more generators than were known."""
        known = len(self._own.members)
        if self.gather is None and self._columns is None:
            self._own = held.own_generators(self.source, self.transform, self.collate)
        self._kept = held.comparable(held.parts(source=self.source, transform=self.transform, collate=self.collate))
        if self._own.members:
            self._draws, self._fetches_in_bulk = True, False
        return len(self._own.members) > known

    def _keeping_state(self, job: Job) -> Batch:
        before = [(name, part, part.get()) for name, part in (self._kept or {}).items()]
        with self._own.borrowed():
            batch = self._in_own_threads(job)
        for name, part, state in before:
            if not part.are_at(state):
                raise PipelineError(
                    f"Loading changes the state_dict of this Feed's {name}. Each worker would change a copy of its "
                    "own, which no checkpoint holds.",
                    "Leave out workers=.",
                )
        return batch

    def _in_own_threads(self, job: Job) -> Batch:
        if self.threads and self.suits_threads is None:
            return self.try_threaded(job)
        if not (self.threads and self.suits_threads):
            return self(job)
        share = -(-len(job.items) // self.threads)
        starts = range(0, len(job.items), share)
        jobs = [job._replace(items=job.items[at : at + share], position=job.position + at) for at in starts]
        with ThreadPoolExecutor(self.threads) as pool:
            parts = pool.map(functools.partial(self._samples, threaded=True), jobs)
            return self._collated(job, [sample for part in parts for sample in part], False)

    def _samples(self, job: Job, threaded: bool) -> list[Any]:
        rows = None if self.source is None else job.items.tolist()
        fetched = job.items if rows is None else self._in_bulk(rows, threaded)
        if fetched is not None and self.transform is None:
            return list(fetched)
        if threaded or self._draws or rows is None:
            return self._seeded(job, rows, fetched, threaded)
        if self.may_draw and self._quiet_samples < _PROBED_SAMPLES:
            return self._seeded(job, rows, fetched, threaded, probing=True)
        samples = self._unseeded(rows, fetched)
        # The samples are fetched again too, since the transform may have changed them in place.
        return self._seeded(job, rows, None, threaded) if samples is None else samples

    def _in_bulk(self, rows: list[int], threaded: bool) -> list[Any] | None:
        """What ``__getitems__`` gives, if that is the samples and it has drawn nothing."""
        if not self._fetches_in_bulk or self._bulk_failed:
            return None
        with Watch(of_globals=not threaded) as watch:
            try:
                samples = self.source.__getitems__(rows)
            except Exception as error:
                error.add_note(f"While loading the samples {rows!r:.200} of the Feed's source.")
                raise
        self._bulk_failed = watch.drew or not isinstance(samples, list) or len(samples) != len(rows)
        return None if self._bulk_failed else samples

    def _unseeded(self, rows: list[int], fetched: list[Any] | None) -> list[Any] | None:
        """The samples, or None if they drew random numbers."""
        source, transform = self.source, self.transform
        samples: list[Any] = []
        watch = Watch(of_globals=self.may_draw)
        try:
            with watch:
                for place, row in enumerate(rows):
                    sample = source[row] if fetched is None else fetched[place]
                    if transform is not None:
                        sample = transform(copied(sample) if self._lends_samples else sample)
                    samples.append(sample)
        except Exception as error:
            if not watch.drew:
                error.add_note(self._blame(rows[len(samples)]))
                raise
        self._draws = watch.drew
        return None if watch.drew else samples

    def _seeded(
        self, job: Job, rows: list[int] | None, fetched: list[Any] | None, threaded: bool, *, probing: bool = False
    ) -> list[Any]:
        samples = []
        with seeding(NONE if threaded else GLOBALS) as seed:
            for place in range(len(job.items)):
                seed(job.key, job.position + place)
                if self._own.members and not threaded:
                    reseed_own(self._own.members, mix(job.key, job.position + place))
                watch = Watch() if probing else None
                try:
                    sample = self.source[job.items[place].item()] if fetched is None else fetched[place]
                    if self.transform is not None:
                        sample = self.transform(copied(sample) if self._lends_samples else sample)
                except Exception as error:
                    error.add_note(self._blame(job.position + place if rows is None else rows[place]))
                    raise
                samples.append(sample)
                if watch is not None:
                    self._draws = watch.has_seen_a_draw()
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
            if not threaded:
                reseed_own(self._own.members, mix(mix(job.key, COLLATE_KEYS), job.position))
            return self.collate(samples), len(job.items)


def _has_bulk_fetch(source: Any) -> bool:
    """Whether ``__getitems__`` stands for ``__getitem__``. That of a parent class does not."""
    owner = owner_of(source, "__getitems__")
    if owner is None or not issubclass(owner, owner_of(source, "__getitem__") or object):
        return False
    if owner is Subset:
        return _has_bulk_fetch(source.dataset)
    if hugging_face.is_dataset(source):
        return hugging_face.gives_columns(source)
    return callable(source.__getitems__)


def _column_fetcher(source: Any) -> Callable[[list[int]], Any] | None:
    """The function from row numbers to a mapping of whole columns, where the source has one."""
    if owner_of(source, "__getitem__") is Subset and (inner := _column_fetcher(source.dataset)) is not None:
        return lambda rows: inner([int(source.indices[row]) for row in rows])
    return source.__getitem__ if hugging_face.is_dataset(source) and hugging_face.gives_columns(source) else None
