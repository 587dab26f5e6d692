"""What all readers of one Feed share: its settings, its count of passes, its workers and its stored samples."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset
from tqdm import tqdm

from torchpipe.data import cache, held, opened, store
from torchpipe.data.ahead import Ahead, Threads
from torchpipe.data.cache import Origin
from torchpipe.data.maker import Batch, Job, Maker
from torchpipe.data.seeding import with_inner
from torchpipe.data.stamp import Stamp
from torchpipe.data.table import Table, as_table, is_indexed
from torchpipe.data.tap import Tap
from torchpipe.data.transfer import Transfer
from torchpipe.data.workers import Workers
from torchpipe.distributed import ranks

_STORING_CHUNK = 32


@dataclasses.dataclass
class Passes:
    """How many passes have begun, and their seed once one has needed it."""

    count: int = 0
    seed: int | None = None


@dataclasses.dataclass(eq=False)
class Settings:
    """A Feed's arguments, checked, and what is built from them on first use. A pickle holds the fields in order."""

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
    batch_sampler: Any = None
    buffer: int | None = None
    seek: str = "auto"
    columns: Any = None  # what the user gave, where the source is a Table of it
    cache_key: str | None = None

    def __post_init__(self) -> None:
        self.ahead = Ahead()
        if self.workers:
            self.ahead = Workers(self.workers, self.prefetch)
        elif self.threads:
            self.ahead = Threads(self.threads, self.prefetch)
        self.original: Settings | None = None  # whose stored samples these share
        self.tap: Tap | None = None
        self.resident: Table | None = None  # the source on the device
        self._resident_of: Stamp | None = None
        self._maker: Maker | None = None
        self._stored_rows: object = None
        self._have_met = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def holds_samples(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def stores(self) -> bool:
        return self.preload or self.cache is not None

    @property
    def samplers(self) -> list[Any]:
        """Those of the Feed, or of the DataLoader that is its source."""
        owner = self.source if isinstance(self.source, DataLoader) else self
        found = [owner.batch_sampler, getattr(owner.batch_sampler, "sampler", None), owner.sampler]
        return [sampler for sampler in found if sampler is not None]

    def draw_seed(self) -> int:
        return int(torch.randint(2**62, (), device="cpu")) if self.seed is None else self.seed

    def loading_parts(self) -> dict[str, Any]:
        """The generators and objects with state that making a batch of samples may change."""
        if self.stores:
            return held.parts(collate=self.collate)
        source = self.source if self.holds_samples and is_indexed(self.source) else None
        return held.parts(source=source, transform=self.transform, collate=self.collate)

    @property
    def maker(self) -> Maker:
        """With ``preload`` or ``cache``, ``prepare`` comes first."""
        if self._maker is None:
            source = self.source if is_indexed(self.source) else None
            self._maker = Maker(source, self.transform, self.collate, self.threads)
        return self._maker

    def prepare(self, *, together: bool) -> None:
        """Preload the samples, or open or build their cache: ``together`` with the other processes, rank 0 first."""
        meets = together and self.cache is not None and not (self.sharded or self._have_met)
        if not self.stores or (self._maker is not None and not meets):
            return
        with ranks.main_first() if meets else contextlib.nullcontext():
            if self._maker is None:
                self._maker = Maker(self._stored(), None, self.collate, self.threads)
                self._stored_rows = self._rows()
        self._have_met |= meets
        self._follow_on_device()

    def _stored(self) -> store.Store:
        if (original := self.original) is not None:
            if original._rows() != original._stored_rows:
                original.forget()
            original.prepare(together=False)
            return cast(store.Store, original.maker.source)
        if self.cache is None:
            return store.in_memory(self._records(None))
        samples = cache.load(self.cache, self.cache_origin())
        return samples.preloaded() if self.preload else samples

    def cache_origin(self) -> Origin:
        return Origin(self.source, self.transform, self.cache_key, self._records)

    def _rows(self) -> object:
        """Which samples the source holds."""
        subsets = [part.indices for part in with_inner(self.source) if isinstance(part, Subset)]
        return Stamp([len(self.source), *map(np.asarray, subsets)]).checksum

    def follow_columns(self) -> None:
        """A Table holds its columns as they were when it was made."""
        if self.columns is not None and not self.stores:
            self.source = as_table(self.columns)

    def follow_data(self, tell_epoch: Callable[[], bool]) -> None:
        """Tell the data its epoch, and drop every copy of it that is no longer true."""
        data = self.source if self.columns is None else self.columns
        self.ahead.follow([self.collate] if self.stores else [data, self.transform, self.collate], tell_epoch)
        if self.stores:
            if self._rows() != self._stored_rows:
                self.forget()
        elif self.holds_samples:
            self.follow_columns()
            self.maker.follow(self.source if is_indexed(self.source) else None)
            self._follow_on_device()

    def _follow_on_device(self) -> None:
        maker, transfer = self.maker, self.transfer
        table = maker.source.table if isinstance(maker.source, store.Store) else maker.source
        if maker.gather is None or not isinstance(table, Table):
            self.resident = None
        elif table.device.type != "cpu" and (transfer is None or transfer.device == table.device):
            self.resident = table
        elif transfer is not None and transfer.streamed:
            if self._resident_of is not None and self.resident is None:
                return  # it had no room
            stamp = Stamp(table.flat)
            if self._resident_of is None or stamp.checksum != self._resident_of.checksum:
                self.resident = None  # first, so that the old copy does not take the room
                self.resident = table.to(transfer.device) if transfer.has_room_for(table) else None
                self._resident_of = stamp

    def close(self) -> None:
        """Stop the workers that no pass is using."""
        self.ahead.close()

    def forget(self) -> None:
        """Let go of the stored samples, and of the copy on the device. The next pass opens them again."""
        self.close()
        self._maker = self.resident = self._resident_of = None
        self._have_met = False

    def _records(self, paths: set[str] | None) -> Generator[store.Record, None, None]:
        """Each sample as bytes. For a cache, ``paths`` is given the files that loading opens."""
        count = len(self.source)
        kind, encode = (Maker, store.encode_or_keep) if paths is None else (_Noting, store.encode)
        maker = kind(self.source, self.transform, functools.partial(_each, encode), self.threads)
        # The key is fixed so that what is stored serves every seed, and a restarted run as well.
        starts = range(0, count, _STORING_CHUNK)
        jobs = (Job(np.arange(start, min(start + _STORING_CHUNK, count)), start, 0, -1) for start in starts)
        label = "preloading" if self.cache is None else "caching"
        self.close()  # these workers have another maker
        try:
            # disable=None is silent unless the output is a terminal.
            with (
                contextlib.nullcontext() if paths is None or self.workers else opened.noting(paths),
                contextlib.closing(self.ahead.map(maker, jobs)) as chunks,
                _Bar(total=count, desc=label, unit="sample", leave=False, disable=ranks.rank() > 0 or None) as bar,
            ):
                for records, _ in chunks:
                    if paths is not None and self.workers:
                        paths |= records.pop()
                    yield from records
                    bar.update(len(records))
        finally:
            self.close()


class _Noting(Maker):
    """In a worker, it appends to each chunk of records the files that were opened for it."""

    def in_worker(self, job: Job) -> Batch:
        paths: set[str] = set()
        with opened.noting(paths):
            records, count = super().in_worker(job)
        return [*records, paths], count


def _each(encode: Callable[[Any], store.Record], samples: list[Any]) -> list[store.Record]:
    return [encode(sample) for sample in samples]


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm starts a thread that never ends
