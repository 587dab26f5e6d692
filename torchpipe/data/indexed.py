"""Reading a source that has indices: any position is reached without loading what lies before it."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from torchpipe.base.errors import PipelineError
from torchpipe.data.maker import Batch, Job
from torchpipe.data.reader import Reader
from torchpipe.data.seeding import GLOBALS, SOURCE_KEYS, Generators, mix, seeding, tell_epoch, with_inner
from torchpipe.data.store import Store
from torchpipe.data.table import Rows, Table


class ListReader(Reader):
    """A list of ready batches."""

    def _length(self) -> int:
        return len(self.settings.source)

    def _batches_from(self, offset: int) -> int:
        left = max(0, self._length() - offset)
        return left // self.unit if self.drop_last else -(-left // self.unit)

    def total(self) -> int:
        return self._batches_from(0)

    def has_next(self) -> bool:
        return not self.done and self.dealt(self._batches_from(self.offset)) > self.rank

    def _starts(self) -> range:
        end = self.offset + self.dealt(self._batches_from(self.offset)) * self.unit
        return range(self.offset + self.rank * self.unit, end, self.unit * self.world)

    def _identity(self) -> dict[str, Any]:
        return {"kind": "list of batches", "length": self._length()}

    def _connect(self, *, fresh: bool) -> None:
        pass

    def _load(self) -> Generator[Batch, None, None]:
        batches = self.settings.source
        return ((batches[index], None) for index in self._starts())


class IndexReader(ListReader):
    """Samples with indices. A pass is one order of them, cut into batches."""

    _order: Rows | None = None

    @property
    def sharded(self) -> bool:
        return self.settings.sharded or isinstance(self.settings.sampler, DistributedSampler)

    def _length(self) -> int:
        if self._order is not None:
            return len(self._order)
        return len(self.settings.source if self.settings.sampler is None else self.settings.sampler)

    def _identity(self) -> dict[str, Any]:
        order = "shuffled" if self.settings.shuffle else "fixed" if self.settings.sampler is None else "sampled"
        return {"kind": "samples", "length": len(self.settings.source), "order": order}

    def _needs_seed(self) -> bool:
        settings = self.settings
        return settings.maker.may_draw or settings.shuffle or settings.sampler is not None or super()._needs_seed()

    def _listeners(self) -> list[Any]:
        return [*with_inner(self.settings.source), self.settings.sampler]

    def _stored(self) -> Generators:
        return Generators.stored_on(self.settings.sampler)

    def prepare(self) -> None:
        if self.settings.resident is None:
            self.settings.resident = self._on_device() or False

    def _connect(self, *, fresh: bool) -> None:
        settings = self.settings
        if self._order is not None:
            return
        tell_epoch(self._listeners(), self.number or 0)
        if settings.sampler is not None:
            with self._from_start(self._stored(), fresh=fresh), seeding(GLOBALS) as seed:
                seed(self.key, SOURCE_KEYS)
                self._order = self._sampled()
        elif settings.shuffle:
            generator = torch.Generator().manual_seed(mix(self.key, SOURCE_KEYS))
            self._order = torch.randperm(len(settings.source), generator=generator, device="cpu").numpy()
        else:
            self._order = np.arange(len(settings.source), dtype=np.int64)

    def _sampled(self) -> Rows:
        count, sampler = len(self.settings.source), self.settings.sampler
        drawn = sampler.tolist() if hasattr(sampler, "tolist") else list(sampler)
        if drawn and isinstance(drawn[0], (list, tuple)):
            raise PipelineError(
                "sampler= must give one index at a time, and this one gives batches. "
                "For a batch sampler write Feed(DataLoader(dataset, batch_sampler=...))."
            )
        order = np.asarray(drawn)
        if len(order) and (order.dtype.kind not in "iu" or order.ndim > 1 or order.min() < 0 or order.max() >= count):
            raise PipelineError(
                f"sampler= must give whole numbers from 0 to {count - 1}, the source's last index, "
                f"but its values run from {min(drawn)!r} to {max(drawn)!r}."
            )
        return order.astype(np.int64)

    def _on_device(self) -> Table | None:
        maker, transfer = self.settings.maker, self.settings.transfer
        table = maker.source.table if isinstance(maker.source, Store) else maker.source
        if maker.gather is None or not isinstance(table, Table):
            return None
        if table.device.type != "cpu" and (transfer is None or transfer.device == table.device):
            return table
        return table.to(transfer.device) if transfer is not None and transfer.has_room_for(table) else None

    def _needs_transfer(self) -> bool:
        return not self.settings.resident

    def _load(self) -> Generator[Batch, None, None]:
        settings, size, starts = self.settings, self.unit, self._starts()
        order: Any = self._order
        gather = None if settings.workers or settings.threads else settings.maker.gather
        if settings.resident:
            gather, order = settings.resident._gatherer(), torch.from_numpy(order).to(settings.resident.device)
        if gather is not None:
            return ((gather(rows := order[start : start + size]), len(rows)) for start in starts)
        key, epoch = self.key, self.number or 0
        return settings.make(settings.maker, (Job(order[start : start + size], start, key, epoch) for start in starts))

    def advance(self) -> None:
        super().advance()
        self._order = None

    def _restore(self, state: Mapping[str, Any]) -> None:
        super()._restore(state)
        self._order = None

    def why_empty(self) -> str:
        if not (length := self._length()):
            what = "source" if self.settings.sampler is None else "sampler"
            return f"The Feed's {what} holds no sample. Check the path or the filter that it came from."
        step = f"one batch of {self.unit}" + (f" for each of {self.world} processes" if self.world > 1 else "")
        repair = "Lower batch_size, or set drop_last=False." if self.drop_last else "Lower batch_size."
        return f"The Feed's {length} samples do not fill {step}. {repair}"
