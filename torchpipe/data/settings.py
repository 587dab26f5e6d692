"""What all readers of one Feed share: its arguments, its pass count, its workers and its stored samples.

A pickled Feed names this module and its two classes, and holds the fields of Settings in their order.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader, Subset
from tqdm import tqdm

from torchpipe.data import cache, opened_files, seeding, store
from torchpipe.data.cache import CacheInputs
from torchpipe.data.data_checksum import DataChecksum
from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.executors import FetchExecutor, ThreadExecutor
from torchpipe.data.fetcher import Batch, Fetcher, FetchJob, is_evaluating
from torchpipe.data.hugging_face import is_split_by_node
from torchpipe.data.images import Images, with_masks, without_masks
from torchpipe.data.peekable import Peekable
from torchpipe.data.table import Table, as_table, is_indexed
from torchpipe.data.transfer import Transfer
from torchpipe.data.workers import WorkerExecutor
from torchpipe.distributed import ranks
from torchpipe.distributed.mesh import Mesh

_SAMPLES_PER_JOB = 32  # while preloading or caching


@dataclasses.dataclass
class Passes:
    """How many passes over a Feed have begun, and their seed. The seed is drawn when a pass first needs it."""

    count: int = 0
    seed: int | None = None


@dataclasses.dataclass(eq=False)
class Settings:
    """A Feed's checked arguments, and what is built from them on first use."""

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
    columns: Any = None  # the user's tensors or arrays, if `source` is a Table of them
    cache_key: str | None = None

    def __post_init__(self) -> None:
        self.holds_samples = self.batch_size is not None or self.batch_sampler is not None  # or else ready batches
        self.stores_samples = self.preload or self.cache is not None
        self.executor = FetchExecutor()
        if self.workers:
            self.executor = WorkerExecutor(self.workers, self.prefetch)
        elif self.threads:
            self.executor = ThreadExecutor(self.threads, self.prefetch)
        self.mesh: Mesh | None = None  # that of the latest Loop which has read the Feed in several processes
        self.original: Settings | None = None  # the settings whose stored samples these share
        self.peekable: Peekable | None = None
        self.on_device: Table | None = None  # the whole source, on the Feed's device
        self._on_device_checksum: DataChecksum | None = None
        self._fetcher: Fetcher | None = None
        self._stored_rows: object = None
        self._passed_barrier = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def samplers(self) -> list[Any]:
        """The samplers of the Feed, or of the DataLoader that is its source."""
        owner = self.source if isinstance(self.source, DataLoader) else self
        found = [owner.batch_sampler, getattr(owner.batch_sampler, "sampler", None), owner.sampler]
        return [sampler for sampler in found if sampler is not None]

    @property
    def place(self) -> tuple[int, int]:
        """This process's data-parallel rank, and the number of those."""
        size = ranks.world_size()
        if size == 1:
            return 0, 1
        return (ranks.rank(), size) if self.mesh is None else (self.mesh.rank, self.mesh.size)

    @property
    def is_presharded(self) -> bool:
        """Whether the source is seen to hold only this rank's shard."""
        source = self.source.dataset if isinstance(self.source, DataLoader) else self.source
        is_split = any(map(splits_by_rank, self.samplers)) or any(map(is_split_by_node, with_wrapped(source)))
        return self.sharded or is_split

    def draw_seed(self) -> int:
        return seeding.draw_seed() if self.seed is None else self.seed

    def transform_batch(self, batch: Any) -> Any:
        assert self.batch_transform is not None
        if any(isinstance(part, Images) for part in with_wrapped(self.source)):
            return without_masks(self.batch_transform(with_masks(batch)))
        return self.batch_transform(batch)

    def loading_objects(self) -> dict[str, Any]:
        """The user's objects whose state may change when a batch of samples is fetched."""
        is_dataset = self.holds_samples and is_indexed(self.source) and not isinstance(self.source, Table)
        objects = (
            {} if self.stores_samples else {"source": self.source if is_dataset else None, "transform": self.transform}
        )
        return {name: value for name, value in {**objects, "collate": self.collate}.items() if value is not None}

    @property
    def fetcher(self) -> Fetcher:
        """With ``preload`` or ``cache``, call ``store_samples`` first."""
        if self._fetcher is None:
            source = self.source if is_indexed(self.source) else None
            self._fetcher = Fetcher(source, self.transform, self.collate, self.threads)
        return self._fetcher

    def store_samples(self, *, together: bool) -> None:
        """Preload the samples, or open or build their cache. With ``together``, the other ranks wait for rank 0."""
        has_barrier = together and self.cache is not None and not (self.sharded or self._passed_barrier)
        if not self.stores_samples or (self._fetcher is not None and not has_barrier):
            return
        with ranks.main_first() if has_barrier else contextlib.nullcontext():
            if self._fetcher is None:
                self._fetcher = Fetcher(self._load_store(), None, self.collate, self.threads)
                self._stored_rows = self._rows_checksum()
        self._passed_barrier |= has_barrier
        self._refresh_device_copy()

    def _load_store(self) -> store.SampleStore:
        if (original := self.original) is not None:
            if original._rows_checksum() != original._stored_rows:
                original.drop_copies()
            original.store_samples(together=False)
            return cast(store.SampleStore, original.fetcher.source)
        if self.cache is None:
            return store.in_memory(self._encode_samples(None))
        samples = cache.load(self.cache, self.cache_inputs())
        return samples.preloaded() if self.preload else samples

    def cache_inputs(self) -> CacheInputs:
        return CacheInputs(self.source, self.transform, self.cache_key, self._encode_samples)

    def _rows_checksum(self) -> object:
        """A checksum of the source's length and of the indices of each Subset in it."""
        subsets = [part.indices for part in with_wrapped(self.source) if isinstance(part, Subset)]
        return DataChecksum([len(self.source), *map(np.asarray, subsets)]).value

    def refresh_table(self) -> None:
        """Build the Table again, since the user may have replaced or resized a column."""
        if self.columns is not None and not self.stores_samples:
            self.source = as_table(self.columns)

    def refresh(self, set_epoch: Callable[[], bool]) -> None:
        """Before a pass: call ``set_epoch``, and drop each copy of the data that is out of date."""
        if self.stores_samples:
            self.executor.refresh([self.collate], set_epoch)
            if self._rows_checksum() != self._stored_rows:
                self.drop_copies()
            return
        data = self.source if self.columns is None else self.columns
        self.executor.refresh([data, self.transform, self.collate], set_epoch)
        if self.holds_samples:
            self.refresh_table()
            self.fetcher.set_source(self.source if is_indexed(self.source) else None)
            self._refresh_device_copy()

    def _refresh_device_copy(self) -> None:
        fetcher, transfer = self.fetcher, self.transfer
        table = fetcher.source.table if isinstance(fetcher.source, store.SampleStore) else fetcher.source
        if fetcher.gather is None or not isinstance(table, Table):
            self.on_device = None
        elif table.device.type != "cpu" and (transfer is None or transfer.device == table.device):
            self.on_device = table
        elif transfer is not None and transfer.is_async:
            if self._on_device_checksum is not None and self.on_device is None:
                return  # the table did not fit last time
            checksum = DataChecksum(table.flat)
            if self._on_device_checksum is None or checksum.value != self._on_device_checksum.value:
                self.on_device = None  # free the old copy first
                self.on_device = table.to(transfer.device) if transfer.has_room_for(table) else None
                self._on_device_checksum = checksum

    def drop_copies(self) -> None:
        """Drop the stored samples and the copy on the device. The next pass loads them again."""
        self.executor.close()
        self._fetcher = self.on_device = self._on_device_checksum = None
        self._passed_barrier = False

    def _encode_samples(self, paths: set[str] | None) -> Generator[store.EncodedSample, None, None]:
        """Yield each transformed sample as bytes. For a cache, add the files that loading opens to ``paths``."""
        count = len(self.source)
        kind, encode = (Fetcher, store.encode_or_keep) if paths is None else (_FileRecordingFetcher, store.encode)
        fetcher = kind(self.source, self.transform, functools.partial(_encode_each, encode), self.threads)
        # The seed key is fixed, so that the stored samples serve every seed and a resumed run.
        rows, starts = np.arange(count), range(0, count, _SAMPLES_PER_JOB)
        jobs = (FetchJob(rows[start : start + _SAMPLES_PER_JOB], start, 0, -1, is_evaluating()) for start in starts)
        label = "preloading" if self.cache is None else "caching"
        disable = ranks.rank() > 0 or None  # None shows the bar only in a terminal
        self.executor.close()  # its workers hold another fetcher
        with (
            contextlib.closing(self.executor),
            contextlib.nullcontext() if paths is None or self.workers else opened_files.recording(paths),
            contextlib.closing(self.executor.map(fetcher, jobs)) as chunks,
            _ThreadlessBar(total=count, desc=label, unit="sample", leave=False, disable=disable) as bar,
        ):
            for samples, _ in chunks:
                if paths is not None and self.workers:
                    paths |= samples.pop()
                yield from samples
                bar.update(len(samples))


def splits_by_rank(sampler: Any) -> bool:
    """Whether it is like a DistributedSampler. With one replica of several processes, that gives each all the data."""
    replicas = getattr(sampler, "num_replicas", None)
    return hasattr(sampler, "rank") and isinstance(replicas, int) and (replicas > 1 or ranks.world_size() == 1)


class _FileRecordingFetcher(Fetcher):
    """In a worker, appends the set of files that were opened to each list of encoded samples."""

    def in_worker(self, job: FetchJob) -> Batch:
        paths: set[str] = set()
        with opened_files.recording(paths):
            samples, count = super().in_worker(job)
        return [*samples, paths], count


def _encode_each(encode: Callable[[Any], store.EncodedSample], samples: list[Any]) -> list[store.EncodedSample]:
    return [encode(sample) for sample in samples]


class _ThreadlessBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # otherwise tqdm starts a thread that never ends
