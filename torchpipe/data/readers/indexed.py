"""Reading data that has indices. A resume jumps to its position, and loads nothing that comes before."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.fetcher import Batch, FetchJob, is_evaluating
from torchpipe.data.readers.batch_reader import BatchReader, State
from torchpipe.data.readers.position import Position
from torchpipe.data.seeding import GLOBAL_RNGS, NO_RNGS, SOURCE_KEYS, StateGroup, derive_key, seed_scope
from torchpipe.data.settings import Settings
from torchpipe.data.table import Rows, Table, cpu_tensors, length_of
from torchpipe.utils.errors import PipelineError

# A sampler counts as endless once it has given this many indices for each sample, and as many times its own length.
MAX_VISITS = 100


class ListReader(BatchReader):
    """Reads a list of ready batches."""

    def identity(self) -> dict[str, Any]:
        return {"kind": "list of batches", "length": self.total()}

    def total(self) -> int:
        return len(self.settings.source)

    def has_next(self) -> bool:
        return bool(self._own())

    def read(self) -> Generator[Batch, None, None]:
        batches, first = self.settings.source, self.position.offset
        return ((batches[first + number], None) for number in self._own())

    def _own(self) -> Sequence[int]:
        return self.position.sharding.own(self.total() - self.position.offset)


class IndexedReader(BatchReader):
    """Reads samples by index. A pass is one order of the indices, cut into batches."""

    def __init__(self, settings: Settings, position: Position) -> None:
        super().__init__(settings, position)
        self.unit = settings.batch_size or 1
        self._samplers = settings.samplers
        self._tensors = cpu_tensors(settings.columns)  # the usual source, `(x, y)`, has a shorter path
        self._order: Rows | None = None
        self._behind = 0  # how far this rank's last batch begins before the offset
        self._bounds: list[int] = []  # where each batch of a batch sampler begins in the order, and the last one ends

    def identity(self) -> dict[str, Any]:
        settings = self.settings
        if settings.batch_sampler is not None:
            order = "batch sampler"
        elif settings.sampler is not None:
            order = "sampled"
        else:
            order = "shuffled" if settings.shuffle else "fixed"
        return {
            "kind": "samples",
            "length": len(self._tensors[0] if self._tensors else settings.source),
            "order": order,
        }

    def total(self) -> int | None:
        if self.position.done:
            self._order = None  # the caller asks about the next pass
        if self._order is None:
            self.settings.refresh_table()
        return self._batches_from(0)

    def has_next(self) -> bool | None:
        if self._order is None and (self.settings.batch_sampler is not None or self._end_offset() is None):
            return None  # a batch sampler's length is often an estimate
        return bool(self._own())

    def _end_offset(self) -> int | None:
        settings = self.settings
        if settings.batch_sampler is not None:
            return length_of(settings.batch_sampler) if self._order is None else len(self._bounds) - 1
        if self._order is not None:
            return len(self._order)
        return length_of(settings.source if settings.sampler is None else settings.sampler)

    def _batches_from(self, offset: int) -> int | None:
        if (end := self._end_offset()) is None:
            return None
        left = max(0, end - offset)
        return left // self.unit if self.position.sharding.drop_last else -(-left // self.unit)

    def _own(self) -> Sequence[int]:
        return self.position.sharding.own(self._batches_from(self.position.offset) or 0)

    def needs_seed(self) -> bool:
        return self.settings.fetcher.may_draw or self.settings.shuffle or bool(self._samplers)

    def epoch_targets(self) -> list[Any]:
        return [*with_wrapped(self.settings.source), *self._samplers]

    def order_state(self) -> StateGroup:
        return StateGroup.stored_on(*self._samplers).with_states_of(*self._samplers) if self._samplers else NO_RNGS

    def prepare(self) -> None:
        self.settings.store_samples(together=self.position.sharding.communicates)

    def open(self, *, new_pass: bool) -> None:
        settings, position = self.settings, self.position
        if self._order is not None:
            return
        settings.refresh(lambda: position.announce_epoch(self.epoch_targets()))
        self.prepare()
        count = len(settings.source)
        if self._samplers:
            with position.drawing_order(self.order_state(), new_pass=new_pass), seed_scope(GLOBAL_RNGS) as seed:
                seed(position.order_key, SOURCE_KEYS)
                self._order = self._sampled(count) if settings.batch_sampler is None else self._batch_sampled(count)
        elif settings.shuffle:
            generator = torch.Generator().manual_seed(derive_key(position.order_key, SOURCE_KEYS))
            self._order = torch.randperm(count, generator=generator, device="cpu").numpy()
        else:
            self._order = np.arange(count, dtype=np.int64)
        position.sharding.note(self._order)

    def _sampled(self, count: int) -> Rows:
        sampler = self.settings.sampler
        most = MAX_VISITS * max(count, length_of(sampler) or 0)
        drawn = _as_list(sampler if hasattr(sampler, "tolist") else itertools.islice(sampler, most + 1))
        if len(drawn) > most:
            raise _endless("sampler", drawn)
        if drawn and (isinstance(drawn[0], list) or getattr(drawn[0], "ndim", 0) > 0):
            raise PipelineError(
                "sampler= must give one index at a time, and this one gives batches.",
                "Write Feed(dataset, batch_sampler=...), with no batch_size.",
            )
        return self._as_rows("sampler", drawn, count)

    def _batch_sampled(self, count: int) -> Rows:
        sampler = self.settings.batch_sampler
        most_batches = MAX_VISITS * (length_of(sampler) or 0)
        drawn: list[Any] = []
        self._bounds = [0]
        for batch in sampler:
            if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0 or not (indices := _as_list(batch)):
                raise PipelineError(
                    f"batch_sampler= must give lists of one index or more, and gave {batch!r}.",
                    "For single indices, write sampler= and a batch_size.",
                )
            drawn += indices
            self._bounds.append(len(drawn))
            if len(drawn) > MAX_VISITS * count and len(self._bounds) > most_batches:
                raise _endless("batch_sampler", drawn)
        return self._as_rows("batch_sampler", drawn, count)

    def _as_rows(self, option: str, drawn: list[Any], count: int) -> Rows:
        """A Dataset gets its keys as they are, be they tuples, strings or negative. Other sources have row numbers."""
        kinds, fetcher = set(map(type, drawn)), self.settings.fetcher
        are_whole = all(issubclass(kind, (int, np.integer, torch.Tensor)) and kind is not bool for kind in kinds)
        order = np.asarray(drawn) if are_whole else np.fromiter(drawn, object, len(drawn))
        are_whole = not drawn or (order.dtype.kind in "iu" and order.ndim == 1)
        if not (self.settings.stores_samples or fetcher.gather or type(fetcher.source) in (Table, list, tuple, range)):
            return order.astype(np.int64) if are_whole else order
        if not are_whole or (drawn and not -count <= int(order.min()) <= int(order.max()) < count):
            raise PipelineError(
                f"{option}= must give whole numbers from 0 to {count - 1}, the source's last index, but it gives "
                + (f"{order.min()} to {order.max()}." if are_whole else f"{drawn[0]!r:.80}."),
                "Make it from the same data as the Feed. Other keys need a Dataset, without preload= or cache=.",
            )
        return order.astype(np.int64) % max(count, 1)

    def _spans(self) -> Iterator[tuple[int, int]]:
        """Where each of this rank's remaining batches begins and ends in the order."""
        offset, size, own = self.position.offset, self.unit, self._own()
        if self.settings.batch_sampler is not None:
            return ((self._bounds[offset + number], self._bounds[offset + number + 1]) for number in own)
        return ((offset + number * size, offset + (number + 1) * size) for number in own)

    def read(self) -> Generator[Batch, None, None]:
        settings, spans = self.settings, self._spans()
        order: Any = self._order
        self._behind = (self.position.sharding.world_size - self.position.sharding.rank) * self.unit
        gather = None if settings.workers or settings.threads else settings.fetcher.gather
        self.is_on_device = settings.on_device is not None
        if settings.on_device is not None:
            gather = settings.on_device._gatherer()
            order = torch.from_numpy(order).to(settings.on_device.device)
        elif gather is not None and self._tensors and not settings.stores_samples:
            gather = self._select_rows
        if gather is not None:
            return ((gather(rows := order[start:end]), len(rows)) for start, end in spans)
        key, epoch = self.position.key, self.position.epoch
        jobs = (FetchJob(order[start:end], start, key, epoch, is_evaluating()) for start, end in spans)
        return settings.executor.map(settings.fetcher, jobs)

    def rows(self) -> Rows | None:
        start = self.position.offset - self._behind
        start, end = (
            (start, start + self.unit) if self.settings.batch_sampler is None else self._bounds[start : start + 2]
        )
        return None if self._order is None or self._order.dtype == object else self._order[start:end]

    def _select_rows(self, rows: Rows) -> tuple[torch.Tensor, ...]:
        index = torch.from_numpy(rows)
        return tuple([tensor.index_select(0, index) for tensor in self._tensors])

    def end_pass(self) -> None:
        self._order = None

    def state_dict(self) -> dict[str, Any]:
        """Nothing needs saving: the order is drawn again from the seed and the pass number."""
        return {}

    def load(self, saved: State) -> None:
        self._order = None

    def why_empty(self) -> str:
        length, sharding = self._end_offset(), self.position.sharding
        if self.settings.batch_sampler is not None:
            each = " for each process" if length else ""
            return f"The Feed's batch_sampler gives no batch{each}. Check the data that it was made from."
        if not length:
            what = "source" if self.settings.sampler is None else "sampler"
            return f"The Feed's {what} holds no sample. Check the path or the filter that it came from."
        each = f" for each of {sharding.world_size} processes" if sharding.world_size > 1 else ""
        repair = "Lower batch_size, or set drop_last=False." if sharding.drop_last else "Lower batch_size."
        return f"The Feed's {length} samples do not fill one batch of {self.unit}{each}. {repair}"


def _as_list(indices: Any) -> list[Any]:
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)


def _endless(option: str, drawn: list[Any]) -> PipelineError:
    return PipelineError(
        f"This {option}= has not ended after {len(drawn)} indices.",
        "Let it end. For endless training give the Epoch batches=, which restarts the data.",
    )
