"""Feed: the public face of a source, its settings and its readers."""

import contextlib
import functools
import html
import inspect
import operator
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch.utils.data import DataLoader

from torchpipe.base import ranks
from torchpipe.base.devices import Device, resolve_device
from torchpipe.base.errors import PipelineError, whole_number
from torchpipe.base.files import PathLike
from torchpipe.data.indexed import IndexReader, ListReader
from torchpipe.data.loaders import DealtLoaderReader, LoaderReader, can_deal_indices
from torchpipe.data.maker import Batch
from torchpipe.data.reader import Reader
from torchpipe.data.samples import SampleReader, WorkerSampleReader
from torchpipe.data.settings import Settings
from torchpipe.data.sources import as_batches, as_samples, check_options, name_of
from torchpipe.data.streams import StreamReader, length_of
from torchpipe.data.table import is_indexed
from torchpipe.data.transfer import Transfer
from torchpipe.data.zipped import ZipReader


class Feed:
    """Turn data into batches. Each ``iter(feed)`` is the next pass.

    For a source with indices, the batches depend only on the seed, the pass and the position: never on ``workers``,
    ``prefetch`` or a restart.

    Args:
        source: Samples: tensors or arrays (one, or a tuple or mapping of columns), a sequence such as a list of
            paths, a map or iterable Dataset, or any iterable. With ``batch_size=None``, ready batches: a DataLoader,
            any iterable, a function that returns one batch per call, or a mapping of Feeds.
        batch_size: Samples in a batch, per process.
        shuffle: Take a new random order in each pass.
        drop_last: Leave out a short last batch.
        seed: Fixes the order and all randomness in transforms. None draws one from torch's generator at the first
            pass that needs it.
        device: Where batches are delivered. On CUDA they are copied ahead, on a stream of their own.
        transform: A function of one sample. Its result is what ``preload`` and ``cache`` keep.
        batch_transform: A function of one batch. It runs afresh on each, in the calling thread, on ``device``.
        collate: A function from a list of samples to a batch. The default stacks them field by field.
        sampler: Indices to use instead of all in turn: a torch Sampler, or any iterable with a length.
        workers: Processes that load, transform and collate. They are kept between passes.
        threads: Threads that do so, for work that releases the GIL, such as decoding images. Random transforms
            must then draw from :func:`torchpipe.rng`. With ``workers``, each worker has this many.
        prefetch: Batches that each worker or thread, and the copy to a GPU, may be ahead.
        preload: Transform every sample once and keep the results in memory.
        cache: A folder in which to keep them on disk.
        sharded: The source already holds only this process's part of the data.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        device: Device | None = None,
        transform: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        sampler: Iterable[int] | None = None,
        workers: int = 0,
        threads: int = 0,
        prefetch: int = 2,
        preload: bool = False,
        cache: PathLike | None = None,
        sharded: bool = False,
    ) -> None:
        if cache is not None and (not isinstance(cache, (str, os.PathLike)) or os.path.isfile(cache)):
            raise PipelineError(f"cache= must name a folder, not {cache!r}. To keep samples in memory, preload=True.")
        if isinstance(source, Feed) and batch_size is not None:
            raise PipelineError("A Feed gives whole batches already. Leave out the outer Feed's batch_size.")
        prefetch = whole_number("prefetch", prefetch, 0)
        source = as_batches(source) if batch_size is None else as_samples(source)
        if isinstance(source, Mapping):
            source = {name: part if isinstance(part, Feed) else Feed(part) for name, part in source.items()}
        self._settings = Settings(
            source=source,
            batch_size=None if batch_size is None else whole_number("batch_size", batch_size),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            seed=None if seed is None else whole_number("seed", seed, 0),
            transfer=None if device is None else Transfer(resolve_device(device), prefetch),
            transform=transform,
            batch_transform=batch_transform,
            collate=collate,
            sampler=sampler,
            workers=whole_number("workers", workers, 0),
            threads=whole_number("threads", threads, 0),
            prefetch=prefetch,
            preload=bool(preload),
            cache=None if cache is None else Path(cache).expanduser().absolute(),
            sharded=bool(sharded) or isinstance(source, Feed),
        )
        check_options(self._settings)
        self._attach()

    def _attach(self) -> None:
        self._readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self._current: Reader | None = None
        self._iterator: Callable[[], Any] = lambda: None
        self._resuming = False
        weakref.finalize(self, _release, self._settings, self._readers, os.getpid())

    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._settings = settings
        self._attach()

    @property
    def batch_size(self) -> int | None:
        """Samples in a full batch, or None for a source of ready batches."""
        return self._settings.batch_size

    def __len__(self) -> int:
        """The batches in one pass. With several processes, those of the process that has the most."""
        return len(self._position())

    def __iter__(self) -> Iterator[Any]:
        if (earlier := self._iterator()) is not None and inspect.getgeneratorstate(earlier) != inspect.GEN_CLOSED:
            self._current = None  # that iterator keeps its reader
        reader = self._position()
        if reader.done or not self._resuming:
            reader.advance()
        self._resuming = False
        batches = self._batches(reader, reader.rest())
        self._iterator = weakref.ref(batches)
        return batches

    def _batches(self, reader: Reader, rest: Iterator[Batch]) -> Generator[Any, None, None]:
        """A method, so that the iterator keeps its Feed alive."""
        try:
            yield from map(operator.itemgetter(0), rest)
        finally:
            reader.pause()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that ``iter(feed)`` gave, in types that ``weights_only=True`` loads."""
        return self._position().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next ``iter(feed)`` carry on from a saved position, even in the middle of a pass."""
        self._position().load_state_dict(state)
        if (earlier := self._iterator()) is not None:
            earlier.close()
        self._resuming = True

    def close(self) -> None:
        """Stop all workers and threads, and close the cache. Reading again starts them again."""
        for reader in list(self._readers):
            reader.close()
        self._settings.close()
        if self._settings.cache is not None and not self._settings.preload:
            self._settings.forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _position(self) -> Reader:
        if self._current is None:
            self._current = self._reader(training=True)
        return self._current

    def _reader(self, *, training: bool) -> Reader:
        """A new position in this Feed. A training one takes its passes from the Feed's own count."""
        settings, source = self._settings, self._settings.source
        kind: Callable[..., Reader]
        if settings.batch_size is not None:
            kind = IndexReader if is_indexed(source) else WorkerSampleReader if settings.workers else SampleReader
        elif isinstance(source, Mapping):
            members = {name: feed._reader(training=training) for name, feed in source.items()}
            kind = functools.partial(ZipReader, members=members)
        elif isinstance(source, DataLoader):
            kind = DealtLoaderReader if can_deal_indices(settings) else LoaderReader
        else:
            kind = ListReader if isinstance(source, Sequence) and not hasattr(source, "set_epoch") else StreamReader
        self._readers.add(reader := kind(settings, training=training))
        return reader

    def _describe(self) -> dict[str, str]:
        settings = self._settings
        samples = None if settings.batch_size is None else length_of(settings.source)
        facts = {
            "source": name_of(settings.source),
            "samples": samples is not None and str(samples),
            "batch size": settings.batch_size,
            "batches": (batches := length_of(self)) is not None and str(batches),
            "shuffle": settings.shuffle,
            "drop last": settings.drop_last,
            "seed": settings.seed is not None and str(settings.seed),
            "device": settings.transfer and settings.transfer.device,
            **{
                name.replace("_", " "): name_of(given)
                for name in ("sampler", "transform", "collate", "batch_transform")
                if (given := getattr(settings, name)) is not None
            },
            "workers": settings.workers,
            "threads": settings.threads,
            "preload": settings.preload,
            "cache": settings.cache,
            "sharded": settings.sharded,
            "processes": ranks.world_size() > 1 and ranks.world_size(),
        }
        return {name: str(fact) for name, fact in facts.items() if fact}

    def __repr__(self) -> str:
        facts = self._describe()
        parts = [facts.pop("source"), *(f"{name.replace(' ', '_')}={fact}" for name, fact in facts.items())]
        return f"Feed({', '.join(parts)})"

    def _repr_html_(self) -> str:
        row = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        rows = "".join(row.format(html.escape(name), html.escape(fact)) for name, fact in self._describe().items())
        return f'<table><caption style="text-align:left"><b>Feed</b></caption>{rows}</table>'


def _release(settings: Settings, readers: Iterable[Reader], owner: int) -> None:
    if os.getpid() != owner:
        return
    for reader in list(readers):
        with contextlib.suppress(ValueError):  # "generator already executing", if a transform dropped the Feed
            reader.release()
    settings.close()
