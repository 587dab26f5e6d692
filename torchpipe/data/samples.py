"""Reading a stream of samples, such as an iterable Dataset, which the Feed batches."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

from torchpipe.base.errors import CheckpointError, warn
from torchpipe.data.fingerprint import fingerprint
from torchpipe.data.maker import Batch, Job, Maker
from torchpipe.data.parallel import Workers
from torchpipe.data.processes import WorkerWatch
from torchpipe.data.seeding import RANK_KEYS, SOURCE_KEYS, mix, tell_epoch, with_inner
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Stream, StreamReader, length_of


class SampleReader(StreamReader):
    """The stream is read in this thread. Threads, if there are any, transform and collate."""

    _seeded = True

    def total(self) -> int | None:
        if (length := length_of(self.source)) is None:
            return None
        return length // self.unit if self.drop_last else -(-length // self.unit)

    def _identity(self) -> dict[str, Any]:
        return {"kind": "stream of samples", "length": length_of(self.source)}

    def _needs_seed(self) -> bool:
        return True

    def _items_in(self, offset: int) -> int:
        return offset

    def _round_taker(self, stream: Stream) -> Callable[[], list[Any]]:
        size, start = self.unit, self.unit * self.rank
        least = size * self.world if self.drop_last else size * (self.world - 1) + 1 if self.whole_rounds else start + 1

        def take() -> list[Job]:
            position, samples = stream.position, stream.take(size * self.world)
            job = Job(samples[start : start + size], position + start, self.key, -1)
            return [job] if len(samples) >= least else []

        return take

    def _load(self) -> Generator[Batch, None, None]:
        settings = self.settings
        return settings.make(Maker(None, settings.transform, settings.collate, 0), self._read())

    def check(self, state: Any) -> None:
        super().check(state)
        if state["offset"] and state.get("split among") not in (None, self.settings.workers):
            raise CheckpointError(
                "This dataset splits itself among workers, so its order depends on their number. "
                f"Resume this pass with workers={state['split among']}."
            )


class _Request(NamedTuple):
    first: bool
    key: int
    epoch: int


class _Reply(NamedTuple):
    batch: Batch | None  # None once the worker's part is at its end
    splits: bool
    opening: str | None  # in a first reply, a digest of how the stream began


class _Share:
    """One worker's part of a stream: all of it if the dataset splits itself among workers, else every nth batch."""

    def __init__(self, settings: Settings) -> None:
        self.source, self.size = settings.source, settings.batch_size or 1
        self.least = self.size if settings.drop_last else 1
        self.maker = Maker(None, settings.transform, settings.collate, settings.threads)

    def __call__(self, request: _Request) -> _Reply:
        opening = None
        if request.first:
            tell_epoch(with_inner(self.source), request.epoch)
            self.watch = WorkerWatch()
            self.jobs = self._jobs(request.key)
        with self.watch.watching():
            for number, job in self.jobs:
                if number == 0 and not self.watch.splits:
                    opening = fingerprint(job.items, files=False)
                if self.watch.splits or number % self.watch.info.num_workers == self.watch.info.id:
                    break
            else:
                return _Reply(None, self.watch.splits, opening)
        return _Reply(self.maker.in_worker(job), self.watch.splits, opening)

    def _jobs(self, key: int) -> Iterator[tuple[int, Job]]:
        stream = Stream(lambda: iter(self.source), mix(key, SOURCE_KEYS))
        samples = stream.take(1)
        if self.watch.splits:
            # Up to here the workers drew alike, so they agree on any order of shards. Now their draws must differ.
            key = mix(mix(key, RANK_KEYS), -1 - self.watch.info.id)
            stream.key = mix(key, SOURCE_KEYS)
        for number in itertools.count():
            samples += stream.take(self.size - len(samples))
            if len(samples) < self.least:
                return
            yield number, Job(samples, number * self.size, key, -1)
            samples = []


class WorkerSampleReader(SampleReader):
    """The stream is read in workers, which send whole batches. Its own state is theirs, so a resume replays it."""

    _seeded = False
    _stateful = False
    _splits = False
    _items_in = StreamReader._items_in
    _round_taker = StreamReader._round_taker

    def _iterate(self) -> Generator[Batch, None, None]:
        settings, ended, openings = self.settings, set[int](), set[str]()
        settings.pool = settings.pool or Workers(_Share(settings), settings.workers, settings.prefetch)
        key, epoch = self.key, self.number or 0
        requests = (_Request(number < settings.workers, key, epoch) for number in itertools.count())
        with contextlib.closing(settings.pool.map(requests)) as replies:
            for worker, reply in zip(itertools.cycle(range(settings.workers)), replies):
                self._splits |= reply.splits
                if reply.opening is not None and (openings := openings | {reply.opening}) != {reply.opening}:
                    warn(
                        "This dataset gives each worker different samples without splitting itself by "
                        "get_worker_info(), so samples may be repeated or lost. Let it shuffle with tp.rng(), "
                        "or use threads= instead of workers=."
                    )
                if reply.batch is not None:
                    yield reply.batch
                elif len(ended := ended | {worker}) == settings.workers:
                    return

    def _kept(self, batch: Any) -> Any:
        return batch

    def _load(self) -> Generator[Batch, None, None]:
        return self._read()

    def _disconnect(self) -> None:
        if self._stream is not None and isinstance(self._stream.items, Generator):
            self._stream.items.close()
        super()._disconnect()

    def release(self) -> None:
        self.pause()
        self._suspend()
        super().release()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "split among": self.settings.workers if self._splits else None}

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self._splits = state.get("split among") is not None
