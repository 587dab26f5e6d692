"""What all readers of one Feed share: its settings, its count of passes, its workers and its stored samples."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from torchpipe.base import ranks
from torchpipe.base.errors import warn
from torchpipe.data import cache, store
from torchpipe.data.maker import Batch, Job, Maker
from torchpipe.data.parallel import Workers, in_threads
from torchpipe.data.seeding import GLOBALS
from torchpipe.data.transfer import Transfer

_STORING_CHUNK = 32


@dataclasses.dataclass
class Passes:
    """How many passes have begun, and their seed once one has needed it."""

    count: int = 0
    seed: int | None = None

    def settle_seed(self, given: int | None, *, shared: bool) -> None:
        if self.seed is None:
            own = int(torch.randint(2**62, (), device="cpu")) if given is None else given
            self.seed = ranks.share(own) if shared else own


@dataclasses.dataclass(eq=False)
class Settings:
    """A Feed's arguments, checked, and what is built from them on first use."""

    source: Any
    batch_size: int | None
    shuffle: bool
    drop_last: bool
    seed: int | None
    transfer: Transfer | None
    transform: Callable[[Any], Any] | None
    batch_transform: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    sampler: Any
    workers: int
    threads: int
    prefetch: int
    preload: bool
    cache: Path | None
    sharded: bool
    passes: Passes = dataclasses.field(default_factory=Passes)

    def __post_init__(self) -> None:
        self.pool: Workers | None = None
        self.resident: Any = None  # the source on the device, or False once it is known not to go there
        self._threads_checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def maker(self) -> Maker:
        """For a source with indices. The first use preloads it, or opens or builds its cache."""
        if not self.preload and self.cache is None:
            return Maker(self.source, self.transform, self.collate, self.threads)
        if self.cache is None:
            samples = store.in_memory(self._records(store.encode_or_keep))
        else:
            with contextlib.nullcontext() if self.sharded else ranks.main_first():
                samples = cache.load(self.cache, self.source, self.transform, lambda: self._records(store.encode))
            samples = samples.preloaded() if self.preload else samples
        return Maker(samples, None, self.collate, self.threads)

    def make(self, maker: Maker, jobs: Iterable[Job]) -> Generator[Batch, None, None]:
        """The jobs' batches in order, from the workers, the threads or this thread."""
        if self.workers:
            self.pool = self.pool or Workers(maker.in_worker, self.workers, self.prefetch)
            yield from self.pool.map(jobs)
        elif self.threads:
            waiting = iter(jobs)
            if maker.may_draw and not self._threads_checked and (first := next(waiting, None)) is not None:
                yield self._checked_for_threads(maker, first)
            run = functools.partial(maker, threaded=True)
            yield from in_threads(run, waiting, self.threads, self.threads * max(1, self.prefetch))
        else:
            for job in jobs:  # with map(), a StopIteration in a transform would end the pass
                yield maker(job)

    def close(self) -> None:
        """Stop the workers that no pass is using."""
        if self.pool is not None:
            self.pool.close()

    def forget(self) -> None:
        """Let go of the stored samples. The next pass opens them again."""
        vars(self).pop("maker", None)
        self.pool = self.resident = None

    def _checked_for_threads(self, maker: Maker, job: Job) -> Batch:
        before = GLOBALS.get()
        batch = maker(job, threaded=True)
        self._threads_checked = True
        if not GLOBALS.are_at(before):
            warn(
                "This Feed's samples draw from the global random generators, which threads cannot share: its batches "
                "will differ from run to run and after a resume. Draw from tp.rng(), or use workers= instead."
            )
        return batch

    def _records(self, encode: Callable[[Any], store.Record]) -> Generator[store.Record, None, None]:
        count = len(self.source)
        maker = Maker(self.source, self.transform, functools.partial(_each, encode), self.threads)
        # The key is fixed so that what is stored serves every seed, and a restarted run as well.
        starts = range(0, count, _STORING_CHUNK)
        jobs = (Job(np.arange(start, min(start + _STORING_CHUNK, count)), start, 0, -1) for start in starts)
        label = "preloading" if self.cache is None else "caching"
        try:
            # disable=None is silent unless the output is a terminal.
            with (
                contextlib.closing(self.make(maker, jobs)) as chunks,
                _Bar(total=count, desc=label, unit="sample", leave=False, disable=ranks.rank() > 0 or None) as bar,
            ):
                for records, _ in chunks:
                    yield from records
                    bar.update(len(records))
        finally:
            self.close()
            self.pool = None


def _each(encode: Callable[[Any], store.Record], samples: list[Any]) -> list[store.Record]:
    return [encode(sample) for sample in samples]


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm starts a thread that never ends
