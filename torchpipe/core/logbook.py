"""Logged values wait here, on their device, and are read in bulk."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchpipe.core.errors import PipelineError, one_of, warn
from torchpipe.core.nested import snapshot

if TYPE_CHECKING:
    from torchpipe.core.context import Context

KINDS = (None, "scalar", "histogram", "text", "image", "figure", "audio")
MAX_WAITING = 2048
MAX_WAITING_BYTES = 64 << 20


class Record(NamedTuple):
    """One logged value. ``kind`` is None for what no logger can show, such as a tuple."""

    name: str
    value: Any
    kind: str | None
    step: int
    epoch: int


Reader = Callable[[Record], None]


class Logbook:
    """Hands each logged value, once it is read, to its pass's summary and to every reader."""

    def __init__(self) -> None:
        self.readers: list[Reader] = []
        self.round: dict[str, Any] = {}
        self.writers_wait = False
        self._waiting: list[tuple[Context, str, Any, str | None, int, int, Reader | None]] = []
        self._waiting_bytes = 0
        self._warned: set[str] = set()

    def add(self, where: "Context", name: str, value: Any, kind: str | None, writer: Reader | None = None) -> None:
        """Note a value without reading it. A ``writer`` gets it too, under ``name`` with no prefix."""
        if where._replaying or where._padding:
            return
        if isinstance(value, Mapping):
            for key, item in value.items():
                self.add(where, f"{name}/{key}", item, kind, writer)
            return
        if isinstance(value, Tensor):
            value = value.detach().clone()  # the next batch may overwrite it in place
            self._waiting_bytes += value.nbytes
        else:
            value = value.copy() if isinstance(value, np.ndarray) else snapshot(value)
        kind = _kind_of(value) if kind is None else one_of("kind", kind, *KINDS)
        run = where._run
        self._waiting.append((where, name, value, kind, run.axis, run.epoch, writer))
        if writer is not None:
            self.writers_wait = True
        if len(self._waiting) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        """Read all that waits, with one transfer per device and dtype, and deliver it."""
        waiting, self._waiting, self._waiting_bytes, self.writers_wait = self._waiting, [], 0, False
        read = iter(read_numbers([value for _, _, value, kind, *_ in waiting if kind == "scalar"]))
        not_finite = []
        for where, name, value, kind, step, epoch, writer in waiting:
            record = Record(
                f"{where.name}/{name}" if where.name else name,
                next(read) if kind == "scalar" else value,
                kind,
                step,
                epoch,
            )
            where._summary[name] = self.round[record.name] = record.value
            for reader in self.readers:
                reader(record)
            if writer is not None and not where.trial:
                writer(record._replace(name=name))
            if kind == "scalar" and not math.isfinite(record.value) and record.name not in self._warned:
                self._warned.add(record.name)
                not_finite.append(record)
        for record in not_finite:
            warn(
                f"{record.name} is {record.value} at step {record.step} (epoch {record.epoch}), and is logged so. "
                "Put tp.StopOnNan() before Backward to end such a run, or call tp.check to find the cause."
            )


def _kind_of(value: Any) -> str | None:
    if isinstance(value, Tensor):
        return "scalar" if value.numel() == 1 else "histogram"
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "scalar" if value.size == 1 else "histogram"
    if isinstance(value, (numbers.Real, np.bool_)):
        return "scalar"
    if isinstance(value, str):
        return "text"
    return "figure" if hasattr(value, "savefig") else None


def one_number(owner: str, value: Any) -> float:
    """A value that ``owner`` decides by, read now."""
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        keys = f", one of {', '.join(map(repr, value))}" if isinstance(value, Mapping) and value else ""
        raise PipelineError(
            f"{owner} watches one number, and got a {type(value).__name__}. Pick it with tp.Select{keys}."
        ) from None


def read_numbers(values: list[Any]) -> list[float]:
    """Numbers and one-element tensors as floats. This is the one place where logging waits for a device."""
    floats = [0.0] * len(values)
    groups: dict[Any, list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            groups.setdefault((value.device, value.dtype), []).append(index)
        else:
            floats[index] = float(value.item() if isinstance(value, np.ndarray) else value)
    for indices in groups.values():
        stacked = torch.stack([values[i].reshape(()) if values[i].ndim else values[i] for i in indices])
        for index, number in zip(indices, stacked.tolist()):
            floats[index] = float(number)
    return floats
