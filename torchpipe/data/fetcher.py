"""Fetching one batch: load, transform and collate. This is all that runs in a Feed's workers and threads."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch.utils.data import Subset

from torchpipe.core.context import current
from torchpipe.data import held_state, hugging_face
from torchpipe.data.collate import collate
from torchpipe.data.dataset_tree import call_set_epoch, with_wrapped
from torchpipe.data.seeding import (
    COLLATE_KEYS,
    GLOBAL_RNGS,
    NO_RNGS,
    DrawDetector,
    StateGroup,
    derive_key,
    reseed_each,
    seed_scope,
)
from torchpipe.data.table import defining_class, gatherer
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.nested import copied

Batch = tuple[Any, int | None]  # a batch, and its number of samples if that is known
_PROBED_SAMPLES = 32


class FetchJob(NamedTuple):
    """One batch to fetch."""

    items: Any  # row indices, or the samples themselves if they come from a stream
    position: int  # of the first sample in the pass
    key: int  # the seed key of the pass
    epoch: int  # for set_epoch in a worker; -1 for no call
    evaluates: bool  # threads and workers cannot see which pass is running


loading: ContextVar[tuple[FetchJob, str] | None] = ContextVar("torchpipe_loading", default=None)
"""While a Fetcher runs the user's code: the job, and whether that code gets a "sample" or the "batch"."""


@contextlib.contextmanager
def _loading(job: FetchJob, what: str) -> Iterator[None]:
    token = loading.set((job, what))
    try:
        yield
    finally:
        loading.reset(token)


def is_evaluating() -> bool:
    """Whether the calling code runs for an evaluation pass, be it in a Feed's thread or worker."""
    if (inside := loading.get()) is not None:
        return inside[0].evaluates
    context = current.get()
    return context is not None and context.module is not None and not context.training


class Fetcher:
    """Loads, transforms and collates the samples of a FetchJob. ``source`` is None for a stream.

    The result is always as if the RNGs were seeded for each sample. But seeding costs several times as much as a cheap
    sample, so code that has drawn no random number so far runs unseeded. If it draws after all, it is run again.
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
        self.is_thread_safe: bool | None = None  # None until `probe_threads` has run
        self._draws = False
        self._samples_without_draw = 0
        self._bulk_failed = False
        # These are used only in a worker.
        self._epoch: int | None = None
        self._own_rngs = NO_RNGS  # held by the user's objects; unseeded, all workers would draw the same numbers
        self._frozen: dict[str, StateGroup] | None = None  # objects with a state_dict, which must not change
        self._reads_a_counter = held_state.LoadingState(source=source, transform=transform).reads_a_counter
        self.set_source(source)

    def set_source(self, source: Any) -> None:
        """Find the fast paths that the source offers as it is now."""
        self.source = source
        is_plain = source is not None and self.transform is None and self.collate is None
        is_builtin = type(source) in (list, tuple, range)
        self.gather = gatherer(source) if is_plain else None
        self.may_draw = self.gather is None and not (is_plain and is_builtin)
        self._detector = DrawDetector(of_globals=self.may_draw)
        self._must_copy = is_builtin  # or a transform that works in place would change the user's list
        # Loading a batch twice would advance the state twice, so a stateful dataset is always seeded.
        parts = held_state.rewindable(held_state.find(source=source, transform=self.transform))
        is_stateful = self._reads_a_counter or bool(parts.members)
        self._draws |= is_stateful
        self._fetches_in_bulk = not is_stateful and source is not None and _has_bulk_fetch(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.transform, self.collate, self.threads)

    def __call__(self, job: FetchJob, *, threaded: bool = False) -> Batch:
        if self.gather is not None:
            return self.gather(job.items), len(job.items)
        return self._collated(job, self._samples(job, threaded), threaded)

    def _user_objects(self) -> dict[str, Any]:
        return {"source": self.source, "transform": self.transform, "collate": self.collate}

    def probe_threads(self, job: FetchJob) -> Batch:
        """Fetch the first batch as a thread would, and see whether that changes any state that threads share."""
        objects = self._user_objects()
        stateful = held_state.comparable(held_state.find(**objects)).values()
        groups = [GLOBAL_RNGS, held_state.reachable_rngs(*objects.values()), *stateful]
        shared = StateGroup(member for group in groups for member in group.members)
        before = shared.get()
        # A transform may change a stream's samples in place.
        batch = self(job._replace(items=copied(job.items)) if self.source is None else job, threaded=True)
        self.is_thread_safe = shared.are_at(before)
        if self.is_thread_safe:
            return batch
        shared.set(before)
        warn(
            "Loading this Feed's samples advances a random generator or a state that threads cannot share, so they are "
            "loaded without threads. Draw from tp.rng(), or use workers= in place of threads=."
        )
        return self(job)

    def in_worker(self, job: FetchJob) -> Batch:
        """Fetch a batch in a worker process, which has its own copy of the source, its RNGs and its state."""
        is_new = self._frozen is None
        if job.epoch != self._epoch and job.epoch >= 0:
            self._epoch = job.epoch
            if call_set_epoch(with_wrapped(self.source), job.epoch):
                self.set_source(self.source)
                is_new = True
        if is_new:
            self._find_state()
        batch = self._with_state_unchanged(job)
        # A dataset may create its RNG as it loads its first sample.
        return self._with_state_unchanged(job) if is_new and self._find_state() and self.source is not None else batch

    def _find_state(self) -> bool:
        """Find the RNGs and the objects with a ``state_dict``. True if there are more RNGs than before."""
        known, objects = len(self._own_rngs.members), self._user_objects()
        if self.gather is None:
            self._own_rngs = held_state.reachable_rngs(*objects.values())
        self._frozen = held_state.comparable(held_state.find(**objects))
        if self._own_rngs.members:
            self._draws, self._fetches_in_bulk = True, False
        return len(self._own_rngs.members) > known

    def _with_state_unchanged(self, job: FetchJob) -> Batch:
        before = [(name, part, part.get()) for name, part in (self._frozen or {}).items()]
        with self._own_rngs.borrowed():
            batch = self._in_worker_threads(job)
        for name, part, state in before:
            if not part.are_at(state):
                raise PipelineError(
                    f"Loading changes the state_dict of this Feed's {name}. Each worker would change a copy of its "
                    "own, which no checkpoint holds.",
                    "Leave out workers=.",
                )
        return batch

    def _in_worker_threads(self, job: FetchJob) -> Batch:
        if self.threads and self.is_thread_safe is None:
            return self.probe_threads(job)
        if not (self.threads and self.is_thread_safe):
            return self(job)
        size = -(-len(job.items) // self.threads)
        starts = range(0, len(job.items), size)
        jobs = [job._replace(items=job.items[start : start + size], position=job.position + start) for start in starts]
        with ThreadPoolExecutor(self.threads) as pool:
            parts = pool.map(functools.partial(self._samples, threaded=True), jobs)
            return self._collated(job, [sample for part in parts for sample in part], False)

    def _samples(self, job: FetchJob, threaded: bool) -> list[Any]:
        is_stream = self.source is None
        rows = range(job.position, job.position + len(job.items)) if is_stream else job.items.tolist()
        loaded = job.items if is_stream else self._in_bulk(rows, threaded)
        if loaded is not None and self.transform is None:
            return list(loaded)
        may_skip_seeds = not (threaded or is_stream or self._draws)
        with _loading(job, "sample"):
            if may_skip_seeds and not self._is_probing():
                if (samples := self._unseeded(rows, loaded)) is not None:
                    return samples
                loaded = None  # the transform may have changed them in place
            with seed_scope(NO_RNGS if threaded else GLOBAL_RNGS) as seed:
                return self._load(self._seeding(job, rows, seed, threaded), loaded)

    def _is_probing(self) -> bool:
        """Whether it is too early to tell that the samples draw nothing."""
        return self.may_draw and not self._draws and self._samples_without_draw < _PROBED_SAMPLES

    def _in_bulk(self, rows: Any, threaded: bool) -> list[Any] | None:
        """Load with ``__getitems__``. None if there is none, or it draws random numbers or gives no list of samples."""
        if not self._fetches_in_bulk or self._bulk_failed:
            return None
        with DrawDetector(of_globals=False) if threaded else self._detector as detector:
            try:
                samples = self.source.__getitems__(rows)
            except Exception as error:
                error.add_note(f"While loading the samples {rows!r:.200} of the Feed's source.")
                raise
        self._bulk_failed = detector.drew or not isinstance(samples, list) or len(samples) != len(rows)
        return None if self._bulk_failed else samples

    def _unseeded(self, rows: Iterable[Any], loaded: list[Any] | None) -> list[Any] | None:
        """Load and transform without a seed for each sample. None if that drew random numbers."""
        try:
            with self._detector as detector:
                samples = self._load(rows, loaded)
        except Exception:
            if not detector.drew:
                raise
        self._draws = detector.drew
        return None if self._draws else samples

    def _seeding(self, job: FetchJob, rows: Any, seed: Callable[[int, int], None], threaded: bool) -> Iterator[Any]:
        """Yield each row once the RNGs are seeded for it. While probing, see afterwards whether it drew."""
        for position, row in enumerate(rows, job.position):
            seed(job.key, position)
            if self._own_rngs.members and not threaded:
                reseed_each(self._own_rngs.members, derive_key(job.key, position))
            detector = DrawDetector().start() if not threaded and self._is_probing() else None
            yield row
            if detector is not None:
                self._draws = detector.has_drawn()
                self._samples_without_draw += 1

    def _load(self, rows: Iterable[Any], loaded: list[Any] | None) -> list[Any]:
        source, transform = self.source, self.transform
        samples: list[Any] = []
        for row in rows:
            try:
                sample = source[row] if loaded is None else loaded[len(samples)]
                samples.append(
                    sample if transform is None else transform(copied(sample) if self._must_copy else sample)
                )
            except Exception as error:
                error.add_note(self._error_note(row))
                raise
        return samples

    def _error_note(self, index: int) -> str:
        item = self.source[index] if type(self.source) in (list, tuple) else None
        name = f" ({str(item)[:200]})" if isinstance(item, str) or hasattr(item, "__fspath__") else ""
        return f"While loading sample {index}{name} of the Feed's source."

    def _collated(self, job: FetchJob, samples: list[Any], threaded: bool) -> Batch:
        if self.collate is None:
            return collate(samples), len(samples)
        with seed_scope(NO_RNGS if threaded else GLOBAL_RNGS) as seed, _loading(job, "batch"):
            seed(derive_key(job.key, COLLATE_KEYS), job.position)
            if not threaded:
                reseed_each(self._own_rngs.members, derive_key(job.key, COLLATE_KEYS, job.position))
            return self.collate(samples), len(job.items)


def _has_bulk_fetch(source: Any) -> bool:
    """Whether ``__getitems__`` can replace ``__getitem__``. It cannot if a subclass overrides only ``__getitem__``."""
    owner = defining_class(source, "__getitems__")
    if owner is None or not issubclass(owner, defining_class(source, "__getitem__") or object):
        return False
    if owner is Subset:
        return _has_bulk_fetch(source.dataset)
    if hugging_face.is_dataset(source):
        return hugging_face.gives_columns(source)
    return callable(source.__getitems__)
