"""Feed: the public class. It checks its arguments, and creates a reader for each use of the data."""

import contextlib
import copy
import dataclasses
import html
import inspect
import operator
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from torch.utils.data import DataLoader

from torchpipe.data.dataset_tree import call_set_epoch
from torchpipe.data.fetcher import Batch
from torchpipe.data.readers.batch_reader import BatchReader
from torchpipe.data.readers.data_loader import DataLoaderReader
from torchpipe.data.readers.feed_reader import FeedReader
from torchpipe.data.readers.indexed import IndexedReader, ListReader
from torchpipe.data.readers.position import Position, Purpose, Sharding
from torchpipe.data.readers.streamed import IterableReader
from torchpipe.data.readers.worker_stream import WorkerStreamReader
from torchpipe.data.readers.zipped import ZipReader
from torchpipe.data.settings import Passes, Settings
from torchpipe.data.sources import as_batches, as_samples, check_options, name_of
from torchpipe.data.table import Table, is_indexed, length_of, with_iterators_read
from torchpipe.data.transfer import Transfer
from torchpipe.distributed import ranks
from torchpipe.storage.files import PathLike
from torchpipe.utils import rng_state
from torchpipe.utils.devices import Device, resolve_device
from torchpipe.utils.errors import PipelineError, one_of, whole_number


class Feed:
    """Turn data into batches. Each ``iter(feed)`` is the next pass over the data, that is, the next epoch.

    For a source with indices, the batches depend only on the seed, the pass and the position: never on ``workers``,
    ``prefetch`` or a resume. The exception is a generator that the dataset holds: see *Randomness* below.

    Args:
        source: Samples: tensors or arrays (one, or a tuple or mapping of columns), a sequence such as a list of
            paths, a map or iterable Dataset, or any iterable. With ``batch_size=None``, ready batches: a DataLoader,
            any iterable, a function that returns one batch per call, or a mapping of Feeds.
        batch_size: Samples in a batch, per process.
        shuffle: Take a new random order in each pass. A stream also needs ``buffer``.
        drop_last: Leave out a short last batch.
        seed: Fixes the order and all randomness in transforms. None draws one from torch's generator at the first
            pass that needs it.
        device: Where batches are delivered. On CUDA they are copied ahead, on a stream of their own.
        transform: A function of one sample. Its result is what ``preload`` and ``cache`` keep.
        batch_transform: A function of one batch. It runs in the calling thread, on ``device``, and is never cached.
        collate: A function from a list of samples to a batch. The default stacks them field by field.
        sampler: The indices to read: a torch Sampler, or any iterable that ends and can be read again. A Dataset's
            keys may be of any kind, unless it is preloaded or cached.
        workers: Processes that load, transform and collate. They are kept between passes.
        threads: Threads that do the same, for work that releases the GIL, such as decoding images. Random transforms
            must then draw from :func:`torchpipe.rng`. With ``workers``, each worker has this many.
        prefetch: Batches that each worker or thread, and the copy to a GPU, may be ahead.
        preload: Transform every sample once and keep the results in memory.
        cache: A folder in which to keep the transformed samples on disk.
        sharded: The source already holds only this rank's shard of the data. That is seen unasked of a sampler with
            ``rank`` and ``num_replicas``, and of a stream from ``split_dataset_by_node``.
        batch_sampler: Gives the list of indices for each batch, in place of ``batch_size``, ``shuffle``, ``sampler``
            and ``drop_last``.
        buffer: How many samples of a stream are held to shuffle it.
        seek: How a resume finds its position in a stream. ``"auto"`` uses the source's ``state_dict`` if it has one.
            ``"replay"`` always reads up to the position. ``"stateless"`` reads nothing again, for a function whose
            batches depend only on the random generators.
        cache_key: Names the version of a source whose changes ``cache`` cannot detect, such as a database.

    **Sources.**

    - Columns are gathered once for each batch. Arrays may be read-only, memory-mapped, reversed or big-endian. A SciPy
      sparse matrix gives dense batches, and an iterator beside other columns is read into a list.
    - A Dataset is read with ``__getitems__`` if it has one. A Hugging Face Dataset is read by columns, except after
      ``set_transform``, and in NumPy format with single numbers other than int64 or float32.
    - A stream takes no sampler, ``preload`` or ``cache``. Ready batches take ``seed``, ``device``, ``batch_transform``
      and ``sharded``.
    - Unlike a DataLoader's, the default ``collate`` keeps a tuple a tuple, makes a list of numbers one row, and puts
      other objects in a list. ``batch_transform`` may work in place: it never reaches the source or the cache.
    - A dataset or sampler with ``set_epoch`` is told the pass's number, in workers too, and may grow then.

    **Passes.** Once a Loop trains on a Feed, your own ``iter(feed)`` does not move that Loop, although it still uses up
    a one-shot source. ``predict``, ``evaluate`` and ``Epoch.run`` each take a new pass. An evaluation in a Loop always
    gets the same seed and ``set_epoch(0)``, and rewinds a stream that has a state; only random transforms and a
    Dataset's own draws are new. A one-shot iterator cannot be rewound, nor can a source that keeps its position without
    a ``state_dict`` or inside a DataLoader.

    **Randomness.**

    - Seeding is slow, so it is left out for ``__getitems__``, and for a dataset whose first 32 samples draw nothing. A
      batch that draws after all is loaded again with seeds. A draw inside ``torch.random.fork_rng`` is not detected:
      draw its seed first.
    - If the first batch advances a ``state_dict``, or a generator other than :func:`rng`, ``threads`` is turned off
      with a warning. A draw that begins in a later batch is not detected.
    - Without workers, a generator that the data holds continues from its own seed, and is saved. Workers seed each
      generator that the data reaches through attributes, closures and globals. That is per sample for a Feed's Dataset,
      ``transform`` or ``collate``, and per worker for a DataLoader's, unless ``worker_init_fn`` seeds it. For a stream
      without ``set_epoch`` it is per pass after the first, and alike in all workers; so a stream that splits itself
      should draw its noise from :func:`rng`.
    - Ready batches draw from the global generators in turn with the model. They are seeded instead if the Feed has a
      ``seed``, prefetches for a GPU or shards them. So is a ``mix`` without a state, and in a Loop's evaluation any
      source but a DataLoader that reads in order.

    **Workers.**

    - An exception keeps its type, and gains a note with the sample's index. A killed worker, also a DataLoader's, is a
      RuntimeError when a batch is next waited for. Workers leave signals to the main process, and end with it.
    - :meth:`close`, the end of a ``with`` block or a run, an error and dropping the Feed all stop workers and threads.
      A thread that hangs is left behind. A DataLoader's persistent workers outlast a run that ends between passes.
    - The order of a stream that splits itself depends on ``workers``. Any other stream must give all workers the same
      samples, or the error asks for ``workers=1``. One with a ``state_dict`` starts each pass from its first state. A
      DataLoader with ``in_order=False`` is read in order.
    - Before each pass, workers restart and columns are copied to the GPU again if anything but ``set_epoch`` has
      changed the source, ``transform`` or ``collate``. That misses edits to a memory-mapped array, through
      ``tensor.data`` or ``tensor.numpy()``, and inside an object written in C. Call :meth:`close` after those.

    **Caches.**

    - ``preload`` and ``cache`` do their work at the first pass, in the workers or threads. With both, the file is read
      into memory. Between passes they redo it only if the source's length or a Subset's indices change.
    - A cache holds tensors, arrays, numbers, strings, bytes, paths and None, of any shapes, in tuples, lists, dicts,
      named tuples and dataclasses. It has no pickle, is written atomically, and is rebuilt if damaged.
    - It is rebuilt after a change in: the source's items and attributes; your own Dataset's and transform's code, with
      the functions, closures, defaults, globals and package versions that it names; ``cache_key``; or the size or time
      of a file that the source names or Python opens while loading. Without a key or known files, all files under the
      source's folders count. A new version of torchpipe rebuilds nothing. Your own modules that the code imports as it
      runs count too, and are imported for that before the first sample.
    - It misses a file that C code finds elsewhere, a file rewritten with the same size and time, an environment
      variable, a generator's seed, a package edited without a new version or imported only inside a function, and code
      that is reached by ``getattr``, ``importlib`` or a module in an attribute. A source that cannot be pickled, or
      that connects to a server, is refused without ``cache_key``.
    - To see what is read, a build wraps ``open``, ``os.listdir``, ``os.scandir`` and ``socket.connect`` while it runs.
    - Feeds can share a folder. A new transform of the same name replaces its file, and a killed build's remains are
      removed. Files of sources that are no longer used stay until you delete them.

    **Resuming.**

    - The position counts the batches consumed, not those fetched. With indices it is exact even under other ``workers``
      or ``batch_size``. One from data of another kind, length or order is a :class:`CheckpointError`.
    - It holds the ``state_dict`` and the generators of the dataset, the sampler and the three functions, also behind
      the attributes ``dataset``, ``datasets``, ``transform``, ``transforms`` and ``target_transform``. State that
      loading changes is an error with ``workers``.
    - It holds the counters that they advance, too. Code that reads its counter may use it to tell whether a cache or a
      setup exists, so all that it changes is then saved, and copied before each batch. A ``state_dict`` replaces that.
    - A sampler resumes exactly if its order comes from ``set_epoch``, the global generators, a generator that it holds,
      or its ``state_dict``.
    - The shuffle ``buffer`` is not saved: a stream with a state is read again from the buffer's oldest sample, and any
      other from the start of the pass. A shuffled Hugging Face stream is read again too, since its state leaves out its
      buffer.
    - A resume compares checksums of tensors, arrays, lists, DataFrames, Hugging Face rows, indices and file names. It
      reads about 32,768 numbers of each column and 128 samples of a list, and floats count to the last bit. It does not
      compare transforms, your dataset's single numbers or strings unless ``__len__`` reads them, files' contents or
      shared folder, devices, memory layout, or what loading, ``set_epoch``, ``load_state_dict`` or the run changes.

    **Several processes.** ``len(feed)`` is the longest rank's count, or with ``sharded=True`` this rank's. All ranks
    must begin a pass together; to look at data on one rank, use :meth:`peek` or ``sharded=True``. Rank 0 builds a cache
    while the others wait. Data that you sharded cannot resume in mid-pass on another number of processes.

    **Devices.** Every tensor and every object with a ``to`` method is moved, except a PackedSequence's ``batch_sizes``
    and the lengths from ``pad_collate``. On Apple's MPS, Python's and NumPy's floats become float32. On CUDA, columns
    that take at most a quarter of the free memory are moved once and gathered there. Other batches are pinned and
    copied without a host sync, in a background thread once one has 1 MiB. Other accelerators get plain copies.

    Example::

        for inputs, targets in tp.Feed((x, y), 16, shuffle=True):
            assert len(inputs) <= 16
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
        sampler: Iterable[Any] | None = None,
        workers: int = 0,
        threads: int = 0,
        prefetch: int = 2,
        preload: bool = False,
        cache: PathLike | None = None,
        sharded: bool = False,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        buffer: int | None = None,
        seek: Literal["auto", "replay", "stateless"] = "auto",
        cache_key: str | int | None = None,
    ) -> None:
        if cache is not None and (not isinstance(cache, (str, os.PathLike)) or os.path.isfile(cache)):
            raise PipelineError(f"cache= must name a folder, not {cache!r}. To keep samples in memory, preload=True.")
        holds_samples = batch_size is not None or batch_sampler is not None
        if isinstance(source, Feed) and holds_samples:
            raise PipelineError("A Feed gives whole batches already. Leave out the outer Feed's batch_size.")
        prefetch = whole_number("prefetch", prefetch, 0)
        given = with_iterators_read(source) if holds_samples else source
        source = as_samples(given) if holds_samples else as_batches(given)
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
            batch_sampler=batch_sampler,
            buffer=None if buffer is None else whole_number("buffer", buffer),
            seek=one_of("seek", seek, "auto", "replay", "stateless"),
            columns=given if isinstance(source, Table) else None,
            cache_key=None if cache_key is None else str(cache_key),
        )
        check_options(self._settings)
        self._init_readers()

    def _init_readers(self) -> None:
        self._readers: weakref.WeakSet[FeedReader] = weakref.WeakSet()
        self._loop_readers: weakref.WeakSet[FeedReader] = weakref.WeakSet()  # the readers that Loops train on
        self._current: FeedReader | None = None  # the reader of iter(feed)
        self._iterator: Callable[[], Any] = lambda: None  # a weak reference to the latest iter(feed)
        self._resuming = False  # load_state_dict was called after the latest iter(feed)
        self._pid = os.getpid()
        self._latest_variant: Feed | None = None

    def _variant(self, **changes: Any) -> "Feed":
        """A Feed with other settings that shares this Feed's stored samples and pass count."""
        variant = Feed.__new__(Feed)
        variant.__setstate__(dataclasses.replace(self._settings, **changes))
        variant._settings.original, variant._settings.peekable = self._settings, self._settings.peekable
        variant._settings.mesh, variant._loop_readers = self._settings.mesh, self._loop_readers
        if self._latest_variant is not None:  # while a Loop trains on the Feed, other readers count their own passes
            variant._current = variant._reader_after(self._latest_variant._own_reader(), Purpose.OUTSIDE)
        self._latest_variant = variant
        return variant

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # weakref.finalize would keep the settings alive, and through a transform that is a method, perhaps this Feed.
        # At exit this module's globals may be gone, so `is_finalizing` is a default argument.
        if is_finalizing() or getattr(self, "_pid", None) != os.getpid():
            return
        for reader in list(self._readers):
            with contextlib.suppress(ValueError):  # "generator already executing", if a transform dropped the Feed
                reader.release()
        self._settings.executor.close()

    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._settings = settings
        self._init_readers()

    @property
    def batch_size(self) -> int | None:
        """Samples in a full batch, or None for ready batches and with a ``batch_sampler``."""
        return self._settings.batch_size

    def __len__(self) -> int:
        """The number of batches in one pass, on the rank that has the most."""
        return len(self._own_reader())

    def __iter__(self) -> Iterator[Any]:
        reader = self._own_reader()
        if not self._resuming and self._loop_reader() is not None:
            reader = self._reader_after(reader, Purpose.OUTSIDE)
        elif self._is_iterating() or (reader.position.purpose.is_detached and not self._resuming):
            reader = self._reader_after(reader, Purpose.TRAINING)  # an open iterator keeps its own reader
        self._current = reader
        if reader.position.done or not self._resuming:
            reader.advance()
        self._resuming = False
        batches = self._batches(reader, reader.rest())
        self._iterator = weakref.ref(batches)
        return batches

    def _plain_reader(self) -> FeedReader:
        """A reader that counts its passes as ``iter(feed)`` would."""
        if not self._is_in_a_loop():
            return self._reader(Purpose.PLAIN)
        reader = self._reader_after(self._own_reader(), Purpose.OUTSIDE)
        if not (self._resuming or self._is_iterating()):
            self._current = reader
        return reader

    def _is_in_a_loop(self) -> bool:
        members = source.values() if isinstance(source := self._settings.source, Mapping) else ()
        return self._loop_reader() is not None or any(member._is_in_a_loop() for member in members)

    def _batches(self, reader: FeedReader, rest: Iterator[Batch]) -> Generator[Any, None, None]:
        """This is a method so that the iterator keeps its Feed alive."""
        try:
            yield from map(operator.itemgetter(0), rest)
        finally:
            reader.pause()
            if reader.position.purpose.is_detached:
                reader.inner.release(closing=False)
                self._restore_epochs()

    def peek(self) -> Any:
        """Return the next batch, without advancing any position or random generator.

        That is the next batch of an open ``iter(feed)`` or of the Loop that trains on this Feed, or else the first
        batch of the next pass. It waits for no other process.

        With ``seed=None``, a later pass begins with that batch only if nothing draws from torch's generator meanwhile.
        """
        is_in_pass = self._resuming or self._is_iterating()
        in_loop = None if is_in_pass else self._loop_reader()
        live = self._own_reader() if in_loop is None else in_loop
        reader = self._reader(Purpose.PEEK)
        try:
            with rng_state.preserved():
                reader.load_state_dict(live.state_dict())
                reader.inner.share_with(live.inner)
                item = next(reader.open(), None) if is_in_pass or in_loop is not None else None
                if item is None:
                    reader.advance()
                    item = next(reader.open(), None)
        finally:
            reader.release()
            self._restore_epochs()
        if item is None:
            raise PipelineError("This Feed has no batch to peek at.", reader.inner.why_empty())
        return item[0]

    def _is_iterating(self) -> bool:
        iterator = self._iterator()
        return iterator is not None and inspect.getgeneratorstate(iterator) != inspect.GEN_CLOSED

    def _loop_reader(self) -> FeedReader | None:
        """The reader of a Loop that has begun to train on this Feed."""
        begun = [reader for reader in self._loop_readers if reader.position.has_begun]
        return max(begun, key=lambda reader: reader.position.number is not None, default=None)

    def _restore_epochs(self) -> None:
        """Call ``set_epoch`` with training's epoch again, after another reader has set its own."""
        for outer in list(self._readers):
            for reader in _with_members(outer):
                position = reader.position
                if position.training and position.announced_epoch == position.passes.count - 1:
                    call_set_epoch(reader.inner.epoch_targets(), position.passes.count - 1)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that ``iter(feed)`` gave: plain types, tensors and the data's own state."""
        return self._own_reader().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next ``iter(feed)`` resume from a saved position, even in the middle of a pass."""
        if self._own_reader().position.purpose.is_detached:
            self._current = None
        self._own_reader().load_state_dict(state)
        if (earlier := self._iterator()) is not None:
            earlier.close()
        self._resuming = True

    def close(self) -> None:
        """Stop all workers and threads, and release the cache and any copy on the device. The Feed stays usable."""
        for reader in list(self._readers):
            reader.release(closing=True)
        self._settings.executor.close()
        if self._latest_variant is not None:
            self._latest_variant.close()
        if not self._settings.preload:
            self._settings.drop_copies()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own_reader(self) -> FeedReader:
        if self._current is None:
            self._current = self._reader(Purpose.TRAINING)
        return self._current

    def _reader(self, purpose: Purpose, *, in_loop: bool = False) -> FeedReader:
        """Create a reader, with the BatchReader that suits the source."""
        settings, data = self._settings, self._settings.source
        # Evaluation counts its own passes and draws its own seed, so that it has no effect on training.
        passes = Passes() if purpose is Purpose.EVALUATION else settings.passes
        batch_sampler = data.batch_sampler if isinstance(data, DataLoader) else settings.batch_sampler
        sharding = Sharding(
            settings,
            presharded=settings.is_presharded,
            drop_last=settings.drop_last or bool(getattr(batch_sampler, "drop_last", False)),
            communicates=purpose is not Purpose.PEEK,
        )
        position = Position(purpose, sharding, copy.copy(passes) if purpose.is_detached else passes)
        inner: BatchReader
        if settings.holds_samples and is_indexed(data):
            inner = IndexedReader(settings, position)
        elif isinstance(data, Mapping):
            members = {name: feed._reader(purpose, in_loop=in_loop) for name, feed in data.items()}
            inner = ZipReader(settings, position, members)
        elif isinstance(data, DataLoader):
            inner = DataLoaderReader(settings, position)
        elif isinstance(data, Sequence) and not hasattr(data, "set_epoch"):
            inner = ListReader(settings, position)
        else:
            inner = (WorkerStreamReader if settings.workers else IterableReader)(settings, position)
        reader = FeedReader(inner)
        self._readers.add(reader)
        if in_loop:
            self._loop_readers.add(reader)
        return reader

    def _reader_after(self, earlier: FeedReader, purpose: Purpose) -> FeedReader:
        """Create a reader whose first pass comes after the passes that ``earlier`` began."""
        reader = self._reader(purpose)
        for own, other in zip(_with_members(reader), _with_members(earlier)):
            own.position.passes.count = max(own.position.passes.count, other.position.passes.count)
        return reader

    def _describe(self) -> dict[str, str]:
        settings = self._settings
        samples = length_of(settings.source) if settings.holds_samples else None
        facts = {
            "source": name_of(settings.source),
            "samples": samples is not None and str(samples),
            "batch size": settings.batch_size,
            "batches": (batches := length_of(self)) is not None and str(batches),
            "shuffle": settings.shuffle,
            "buffer": settings.buffer,
            "drop last": settings.drop_last,
            "seed": settings.seed is not None and str(settings.seed),
            "device": settings.transfer and settings.transfer.device,
            **{
                name.replace("_", " "): name_of(given)
                for name in ("sampler", "batch_sampler", "transform", "collate", "batch_transform")
                if (given := getattr(settings, name)) is not None
            },
            "workers": settings.workers,
            "threads": settings.threads,
            "preload": settings.preload,
            "cache": settings.cache,
            "cache key": settings.cache_key,
            "sharded": settings.sharded,
            "seek": settings.seek != "auto" and settings.seek,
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
        rows = rows.replace("$", "<span>$</span>")  # otherwise a notebook typesets the text between two as LaTeX
        return f'<table><caption style="text-align:left"><b>Feed</b></caption>{rows}</table>'


def _with_members(reader: FeedReader) -> Iterator[FeedReader]:
    """Yield a reader and, for a mapping of Feeds, the readers of all its members."""
    yield reader
    if isinstance(reader.inner, ZipReader):
        for member in reader.inner.members.values():
            yield from _with_members(member)
