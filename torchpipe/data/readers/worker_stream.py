"""A stream of samples that is read in worker processes, which send whole batches."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torchpipe.data import held_state
from torchpipe.data.cache_key import stable_hash
from torchpipe.data.dataset_tree import call_set_epoch, with_wrapped
from torchpipe.data.fetcher import Batch, Fetcher, FetchJob, is_evaluating
from torchpipe.data.readers.batch_reader import State
from torchpipe.data.readers.replayed import SeededIterator
from torchpipe.data.readers.streamed import StreamReader
from torchpipe.data.seeding import RANK_KEYS, SOURCE_KEYS, StateGroup, derive_key, reseed_each
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Shuffled, bookmarked
from torchpipe.data.torch_private import WorkerInfoSpy
from torchpipe.utils.errors import PipelineError

_CHECK_EVERY = 16  # the workers compare this many batches at the start of a pass, and then one in this many


class _Request(NamedTuple):
    starts_pass: bool
    order_key: int
    key: int
    epoch: int
    evaluates: bool


class _Reply(NamedTuple):
    batch: Batch | None  # None once the worker's shard has ended
    splits: bool  # the dataset splits itself among workers
    checksums: dict[int, str]  # of samples, by batch number; all workers must agree on them


class _WorkerShard:
    """Runs in a worker. It fetches every nth batch, or every batch if the dataset splits itself among workers."""

    def __init__(self, settings: Settings) -> None:
        self.data = settings.source
        self.buffer = settings.buffer
        self.batch_size = settings.batch_size or 1
        self.smallest_batch = self.batch_size if settings.drop_last else 1
        self.fetcher = Fetcher(None, settings.transform, settings.collate, settings.threads)
        self.own_rngs: list[tuple[Any, Any]] | None = None  # the stream's RNGs, each with its initial state
        self.uses_state = settings.seek == "auto"
        self.go_back: Callable[[], None] | None = None

    def in_worker(self, request: _Request) -> _Reply:
        checksums = {}
        if request.starts_pass:
            if self.go_back is not None:
                self.go_back()  # no checkpoint holds a worker's state, so no pass may depend on it
            elif self.uses_state:
                self.go_back = bookmarked(self.data)
            if not call_set_epoch(with_wrapped(self.data), request.epoch):
                self._seed_own_rngs(request.epoch)
            self.spy = WorkerInfoSpy()
            self.jobs = self._jobs(request.order_key, request.key, request.evaluates)
        spy = self.spy
        with spy.installed():
            for number, job in self.jobs:
                is_checked = number < _CHECK_EVERY or not number % _CHECK_EVERY
                if is_checked and not spy.splits and spy.info.num_workers > 1:
                    checksums[number] = stable_hash(job.items[-1:] if number else job.items, files=False, code=False)
                if spy.splits or number % spy.info.num_workers == spy.info.id:
                    break
            else:
                return _Reply(None, spy.splits, checksums)
        return _Reply(self.fetcher.in_worker(job), spy.splits, checksums)

    def _seed_own_rngs(self, epoch: int) -> None:
        """Make the pass independent of what this worker read before. RNGs that began equal stay equal."""
        if self.own_rngs is None:
            found = held_state.reachable_rngs(self.data)
            self.own_rngs = list(zip(found.members, found.get()))
        for generator, initial in self.own_rngs:
            StateGroup([generator]).set([initial])
            if epoch:
                reseed_each([generator], derive_key(int(stable_hash(initial, code=False), 16), epoch))

    def _worker_key(self, key: int) -> int:
        """Workers share a key until the dataset splits, so they agree on the order of shards. Then each has its own."""
        return derive_key(key, RANK_KEYS, -1 - self.spy.info.id) if self.spy.splits else key

    def _jobs(self, order_key: int, key: int, evaluates: bool) -> Iterator[tuple[int, FetchJob]]:
        data = self.data if self.buffer is None else Shuffled(self.data, self.buffer, self._worker_key)
        iterator = SeededIterator(lambda: iter(data), derive_key(order_key, SOURCE_KEYS))
        samples = iterator.take(1)  # a dataset that splits itself has done so by its first sample
        key = self._worker_key(key)
        iterator.key = derive_key(self._worker_key(order_key), SOURCE_KEYS)
        for number in itertools.count():
            samples += iterator.take(self.batch_size - len(samples))
            if len(samples) < self.smallest_batch:
                return
            yield number, FetchJob(samples, number * self.batch_size, key, -1, evaluates)
            samples = []


class WorkerStreamReader(StreamReader):
    """Takes batches from the workers in turn. The stream's own state is in the workers, so a resume replays it."""

    _splits = False

    def iterate(self, key: int | None) -> SeededIterator:
        return SeededIterator(self._batches, None)  # the workers seed each read

    def _batches(self) -> Generator[Batch, None, None]:
        workers, position = self.settings.workers, self.position
        seeds = position.order_key, position.key, position.epoch
        ended: set[int] = set()
        checksums: dict[int, list[str]] = {}
        requests = (_Request(number < workers, *seeds, is_evaluating()) for number in itertools.count())
        try:
            with contextlib.closing(self.settings.executor.map(_WorkerShard(self.settings), requests)) as replies:
                for worker, reply in zip(itertools.cycle(range(workers)), replies):
                    self._splits |= reply.splits
                    self._compare(reply.checksums, checksums)
                    if reply.batch is not None:
                        yield reply.batch
                        continue
                    ended.add(worker)
                    if len(ended) == workers:
                        return
        finally:
            if workers > 1 and len(ended) < workers and not self._splits:
                self.settings.executor.close()  # the workers stopped at different samples, so they would disagree

    def _compare(self, new: dict[int, str], seen: dict[int, list[str]]) -> None:
        for number, checksum in new.items():
            seen.setdefault(number, []).append(checksum)
            if checksum != seen[number][0]:
                raise PipelineError(
                    "This stream gives each worker different samples without splitting itself by get_worker_info(), "
                    "so some samples would be repeated and some lost.",
                    "Give workers=1, or let the stream draw its random numbers from tp.rng().",
                )
            if len(seen[number]) == self.settings.workers:
                del seen[number]

    def close(self, iterator: SeededIterator) -> None:
        if isinstance(iterator.items, Generator):
            iterator.items.close()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "split_among": self.settings.workers if self._splits else None}

    def load(self, saved: State) -> None:
        super().load(saved)
        self._splits = saved["reader"].get("split_among") is not None
