"""Sources that have indices: any position is reached without loading what lies before it."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchpipe.data.maker import Batch, Job
from torchpipe.data.readers.position import Position
from torchpipe.data.readers.source import Source, State
from torchpipe.data.seeding import GLOBALS, SOURCE_KEYS, Generators, mix, seeding, with_inner
from torchpipe.data.settings import Settings
from torchpipe.data.table import Rows, length_of
from torchpipe.utils.errors import PipelineError

# A batch sampler without a length is taken to be endless once it has gone through the source this many times.
_MOST_VISITS = 100


class Listed(Source):
    """A list of ready batches."""

    def identity(self) -> dict[str, Any]:
        return {"kind": "list of batches", "length": self.total()}

    def total(self) -> int:
        return len(self.settings.source)

    def has_next(self) -> bool:
        return bool(self._own())

    def read(self) -> Generator[Batch, None, None]:
        batches, first = self.settings.source, self.at.offset
        return ((batches[first + number], None) for number in self._own())

    def _own(self) -> range:
        return self.at.deal.own(max(0, self.total() - self.at.offset))


class Indexed(Source):
    """Samples with indices. A pass is one order of them, cut into batches."""

    def __init__(self, settings: Settings, at: Position) -> None:
        super().__init__(settings, at)
        self.unit = settings.batch_size or 1
        self._order: Rows | None = None
        self._bounds: list[int] = []  # where a batch sampler's batches begin in the order, and the last one ends

    def identity(self) -> dict[str, Any]:
        settings = self.settings
        if settings.batch_sampler is not None:
            order = "batch sampler"
        elif settings.sampler is not None:
            order = "sampled"
        else:
            order = "shuffled" if settings.shuffle else "fixed"
        return {"kind": "samples", "length": len(settings.source), "order": order}

    def total(self) -> int | None:
        if self.at.done:
            self._order = None  # the question is about the next pass
        if self._order is None:
            self.settings.follow_columns()
        return self._batches_from(0)

    def has_next(self) -> bool | None:
        if self.settings.batch_sampler is not None and self._order is None:
            return None  # its length is often an estimate
        return bool(self.at.deal.own(self._batches_from(self.at.offset) or 0))

    def _length(self) -> int | None:
        """The offset at the end of the pass."""
        settings = self.settings
        if settings.batch_sampler is not None:
            return length_of(settings.batch_sampler) if self._order is None else len(self._bounds) - 1
        if self._order is not None:
            return len(self._order)
        return len(settings.source if settings.sampler is None else settings.sampler)

    def _batches_from(self, offset: int) -> int | None:
        if (length := self._length()) is None:
            return None
        left = max(0, length - offset)
        return left // self.unit if self.at.deal.drop_last else -(-left // self.unit)

    def needs_seed(self) -> bool:
        return self.settings.maker.may_draw or self.settings.shuffle or bool(self.settings.samplers)

    def listeners(self) -> list[Any]:
        return [*with_inner(self.settings.source), *self.settings.samplers]

    def stored(self) -> Generators:
        return Generators.stored_on(*self.settings.samplers).with_states_of(*self.settings.samplers)

    def prepare(self) -> None:
        self.settings.prepare(together=self.at.deal.talks)

    def connect(self, *, fresh: bool) -> None:
        settings, at = self.settings, self.at
        if self._order is not None:
            return
        settings.follow_data(lambda: at.tell(self.listeners()))
        self.prepare()
        count = len(settings.source)
        if settings.samplers:
            with at.from_start(self.stored(), fresh=fresh), seeding(GLOBALS) as seed:
                seed(at.key, SOURCE_KEYS)
                self._order = self._sampled(count) if settings.batch_sampler is None else self._batch_sampled(count)
        elif settings.shuffle:
            generator = torch.Generator().manual_seed(mix(at.key, SOURCE_KEYS))
            self._order = torch.randperm(count, generator=generator, device="cpu").numpy()
        else:
            self._order = np.arange(count, dtype=np.int64)

    def _sampled(self, count: int) -> Rows:
        drawn = _listed(self.settings.sampler)
        if drawn and isinstance(drawn[0], (list, tuple)):
            raise PipelineError(
                "sampler= must give one index at a time, and this one gives batches.",
                "Write Feed(dataset, batch_sampler=...), with no batch_size.",
            )
        return _as_rows("sampler", drawn, count)

    def _batch_sampled(self, count: int) -> Rows:
        sampler = self.settings.batch_sampler
        may_be_endless = length_of(sampler) is None
        drawn: list[Any] = []
        self._bounds = [0]
        for batch in sampler:
            if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0 or not (indices := _listed(batch)):
                raise PipelineError(
                    f"batch_sampler= must give lists of one index or more, and gave {batch!r}.",
                    "For single indices, write sampler= and a batch_size.",
                )
            drawn += indices
            self._bounds.append(len(drawn))
            if may_be_endless and len(drawn) > _MOST_VISITS * count:
                raise PipelineError(
                    f"This batch_sampler= has no length, and has not ended after {len(drawn)} indices.",
                    "Let it end. For endless training give the Epoch batches=, which wraps round.",
                )
        return _as_rows("batch_sampler", drawn, count)

    def _spans(self) -> Iterator[tuple[int, int]]:
        """Where each of this process's remaining batches begins and ends in the order."""
        offset, size = self.at.offset, self.unit
        own = self.at.deal.own(self._batches_from(offset) or 0)
        if self.settings.batch_sampler is not None:
            return itertools.islice(itertools.pairwise(self._bounds), offset + own.start, offset + own.stop, own.step)
        starts = range(offset + own.start * size, offset + own.stop * size, own.step * size)
        return zip(starts, itertools.count(starts.start + size, starts.step))

    def read(self) -> Generator[Batch, None, None]:
        settings, spans = self.settings, self._spans()
        order: Any = self._order
        gather = None if settings.workers or settings.threads else settings.maker.gather
        self.is_on_device = settings.resident is not None
        if settings.resident is not None:
            gather = settings.resident._gatherer()
            order = torch.from_numpy(order).to(settings.resident.device)
        if gather is not None:
            return ((gather(rows := order[start:end]), len(rows)) for start, end in spans)
        key, epoch = self.at.key, self.at.number or 0
        return settings.ahead.map(settings.maker, (Job(order[start:end], start, key, epoch) for start, end in spans))

    def end_pass(self) -> None:
        self._order = None

    def load_state_dict(self, state: State) -> None:
        self._order = None

    def why_empty(self) -> str:
        length, world = self._length(), self.at.deal.world
        if self.settings.batch_sampler is not None:
            each = " for each process" if length else ""
            return f"The Feed's batch_sampler gives no batch{each}. Check the data that it was made from."
        if not length:
            what = "source" if self.settings.sampler is None else "sampler"
            return f"The Feed's {what} holds no sample. Check the path or the filter that it came from."
        step = f"one batch of {self.unit}" + (f" for each of {world} processes" if world > 1 else "")
        repair = "Lower batch_size, or set drop_last=False." if self.at.deal.drop_last else "Lower batch_size."
        return f"The Feed's {length} samples do not fill {step}. {repair}"


def _listed(indices: Any) -> list[Any]:
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)


def _as_rows(option: str, drawn: list[Any], count: int) -> Rows:
    order = np.asarray(drawn)
    if len(order) and (order.dtype.kind not in "iu" or order.ndim > 1 or order.min() < 0 or order.max() >= count):
        raise PipelineError(
            f"{option}= must give whole numbers from 0 to {count - 1}, the source's last index, "
            f"but its values run from {min(drawn)!r} to {max(drawn)!r}.",
            "Make it from the same data as the Feed.",
        )
    return order.astype(np.int64)
