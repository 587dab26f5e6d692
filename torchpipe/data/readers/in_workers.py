"""A stream of samples that is read in workers, which send whole batches."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from torchpipe.base.errors import warn
from torchpipe.data.fingerprint import fingerprint
from torchpipe.data.maker import Batch, Job, Maker
from torchpipe.data.readers.origins import Origin, Stream
from torchpipe.data.readers.position import Position
from torchpipe.data.readers.source import State
from torchpipe.data.seeding import RANK_KEYS, SOURCE_KEYS, mix, tell_epoch, with_inner
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Shuffled
from torchpipe.data.torch_internals import WorkerWatch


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
        self.source = settings.source
        self.buffer = settings.buffer
        self.size = settings.batch_size or 1
        self.least = self.size if settings.drop_last else 1
        self.maker = Maker(None, settings.transform, settings.collate, settings.threads)

    def in_worker(self, request: _Request) -> _Reply:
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

    def _own_key(self, key: int) -> int:
        """Workers draw alike until they split, so they agree on any order of shards. Then their draws must differ."""
        return mix(mix(key, RANK_KEYS), -1 - self.watch.info.id) if self.watch.splits else key

    def _jobs(self, key: int) -> Iterator[tuple[int, Job]]:
        source = self.source if self.buffer is None else Shuffled(self.source, self.buffer, self._own_key)
        stream = Stream(lambda: iter(source), mix(key, SOURCE_KEYS))
        samples = stream.take(1)
        key = self._own_key(key)
        stream.key = mix(key, SOURCE_KEYS)
        for number in itertools.count():
            samples += stream.take(self.size - len(samples))
            if len(samples) < self.least:
                return
            yield number, Job(samples, number * self.size, key, -1)
            samples = []


class InWorkers(Origin):
    """The stream's own state is in the workers, so a resume replays it."""

    is_seeded = True

    def __init__(self, settings: Settings, at: Position) -> None:
        self.settings = settings
        self.at = at
        self.source = settings.source
        self.replay_is_expected = settings.seek == "replay"
        self._splits = False

    def open(self, key: int | None) -> Stream:
        return Stream(self._batches, None)

    def _batches(self) -> Generator[Batch, None, None]:
        workers, key, epoch = self.settings.workers, self.at.key, self.at.number or 0
        ended: set[int] = set()
        openings: set[str] = set()
        requests = (_Request(number < workers, key, epoch) for number in itertools.count())
        with contextlib.closing(self.settings.ahead.map(_Share(self.settings), requests)) as replies:
            for worker, reply in zip(itertools.cycle(range(workers)), replies):
                self._splits |= reply.splits
                if reply.opening is not None:
                    openings.add(reply.opening)
                    if len(openings) > 1:
                        warn(
                            "This dataset gives each worker different samples without splitting itself by "
                            "get_worker_info(), so samples may be repeated or lost. Let it shuffle with tp.rng(), "
                            "or use threads= instead of workers=."
                        )
                if reply.batch is not None:
                    yield reply.batch
                    continue
                ended.add(worker)
                if len(ended) == workers:
                    return

    def close(self, stream: Stream) -> None:
        if isinstance(stream.items, Generator):
            stream.items.close()

    def state_dict(self) -> dict[str, Any]:
        return {"split among": self.settings.workers if self._splits else None}

    def load_state_dict(self, state: State) -> None:
        self._splits = state.get("split among") is not None
