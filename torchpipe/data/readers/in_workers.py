"""A stream of samples that is read in workers, which send whole batches."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from torchpipe.data import held
from torchpipe.data.fingerprint import fingerprint
from torchpipe.data.maker import Batch, Job, Maker
from torchpipe.data.readers.origins import Origin, Stream
from torchpipe.data.readers.position import Position
from torchpipe.data.readers.source import State
from torchpipe.data.seeding import RANK_KEYS, SOURCE_KEYS, Generators, mix, reseed_own, tell_epoch, with_inner
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Shuffled
from torchpipe.data.torch_private import WorkerWatch
from torchpipe.utils.errors import PipelineError

_FIRST_CHECKED = 16  # batches, and then one in so many


class _Request(NamedTuple):
    first: bool
    key: int
    epoch: int


class _Reply(NamedTuple):
    batch: Batch | None  # None once the worker's part is at its end
    splits: bool
    checks: dict[int, str]  # by the number of a batch, a digest of its samples, on which all workers must agree


class _Share:
    """One worker's part of a stream: all of it if the dataset splits itself among workers, else every nth batch."""

    def __init__(self, settings: Settings) -> None:
        self.source = settings.source
        self.buffer = settings.buffer
        self.size = settings.batch_size or 1
        self.least = self.size if settings.drop_last else 1
        self.maker = Maker(None, settings.transform, settings.collate, settings.threads)
        self.own: tuple[Generators, list[Any]] | None = None  # the stream's generators, and their first states

    def in_worker(self, request: _Request) -> _Reply:
        checks = {}
        if request.first:
            if not tell_epoch(with_inner(self.source), request.epoch):
                self._seed_own_generators(request.epoch)
            self.watch = WorkerWatch()
            self.jobs = self._jobs(request.key)
        with self.watch.watching():
            for number, job in self.jobs:
                is_checked = number < _FIRST_CHECKED or not number % _FIRST_CHECKED
                if is_checked and not self.watch.splits and self.watch.info.num_workers > 1:
                    checks[number] = fingerprint(job.items[-1:] if number else job.items, files=False, code=False)
                if self.watch.splits or number % self.watch.info.num_workers == self.watch.info.id:
                    break
            else:
                return _Reply(None, self.watch.splits, checks)
        return _Reply(self.maker.in_worker(job), self.watch.splits, checks)

    def _seed_own_generators(self, epoch: int) -> None:
        """Make a pass independent of what this worker read before. Generators that began alike stay alike."""
        if self.own is None:
            self.own = (own := held.own_generators(self.source)), own.get()
        for generator, first in zip(self.own[0].members, self.own[1]):
            Generators([generator]).set([first])
            if epoch:
                reseed_own([generator], mix(int(fingerprint(first, code=False), 16), epoch))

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
        requests = (_Request(number < workers, key, epoch) for number in itertools.count())
        try:
            with contextlib.closing(self.settings.ahead.map(_Share(self.settings), requests)) as replies:
                checks: dict[int, list[str]] = {}
                for worker, reply in zip(itertools.cycle(range(workers)), replies):
                    self._splits |= reply.splits
                    self._compare(reply.checks, checks)
                    if reply.batch is not None:
                        yield reply.batch
                        continue
                    ended.add(worker)
                    if len(ended) == workers:
                        return
        finally:
            if workers > 1 and len(ended) < workers and not self._splits:
                self.settings.close()  # each has read another part of its copy, so they would no longer agree

    def _compare(self, new: dict[int, str], checks: dict[int, list[str]]) -> None:
        for number, digest in new.items():
            checks.setdefault(number, []).append(digest)
            if digest != checks[number][0]:
                raise PipelineError(
                    "This stream gives each worker other samples without splitting itself by get_worker_info(), so "
                    "some would be repeated and some lost.",
                    "Give workers=1, or let it draw its random numbers from tp.rng().",
                )
            if len(checks[number]) == self.settings.workers:
                del checks[number]

    def close(self, stream: Stream) -> None:
        if isinstance(stream.items, Generator):
            stream.items.close()

    def state_dict(self) -> dict[str, Any]:
        return {"split among": self.settings.workers if self._splits else None}

    def load_state_dict(self, state: State) -> None:
        self._splits = state.get("split among") is not None
