"""The buffer in which logged tensors stay on their device, until they are read in bulk with one host sync."""

import collections
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from torchpipe.core.directions import direction_of
from torchpipe.utils.errors import PipelineError, one_of, warn
from torchpipe.utils.nested import snapshot
from torchpipe.utils.text import are_strings

Kind = Literal["scalar", "histogram", "text", "image", "figure", "audio"]
KINDS = (None, *get_args(Kind))
MAX_WAITING = 2048
MAX_WAITING_BYTES = 64 << 20
WATCH = "watch"
WATCHED_QUANTITIES = ("activation_mean", "activation_std", "grad_norm", "update_ratio")
_OF_A_LAYER = re.compile(rf"((?:.*?/)?{WATCH}/(?:{'|'.join(WATCHED_QUANTITIES)}))/(.+)", re.DOTALL)


def split_layer(name: str) -> tuple[str, str]:
    """Split a name that Watch logs into what all layers share, and the layer. Any other name has the layer ``""``."""
    match = _OF_A_LAYER.fullmatch(name) if WATCH in name else None
    return (name, "") if match is None else (match[1], match[2])


class Record(NamedTuple):
    """One logged value. ``kind`` is None for what no logger can show, such as a tuple."""

    name: str
    value: Any
    kind: Kind | None
    step: int
    epoch: int


Listener = Callable[[Record], None]


class MetricsBuffer:
    """Buffers logged values, and delivers each to the summary of its pass and to every listener.

    Attributes:
        epoch_values: The last value of each full name in this epoch.
        writers_wait: A buffered value has a SummaryWriter of its own.
        repeats: How many of the next values the listeners have had already: by full name for an evaluation, and by
            ``(full name, step, epoch)`` for a training batch that was undone. Its own entry has the name None.
        warned: The full names whose non-finite values give no warning, or no further one.
        evaluations: The names of the Epochs that evaluate. There only a NaN loss gives a warning, and no NaN metric.
    """

    def __init__(self, warns: bool = True) -> None:
        self.listeners: list[Listener] = []
        self.epoch_values: dict[str, Any] = {}
        self.writers_wait = False
        self.repeats: collections.Counter[Any] = collections.Counter()
        self.evaluations: set[str] = set()
        self._waiting: list[tuple[Record, str, dict[str, Any], Listener | None]] = []
        self._waiting_bytes = 0
        self._warns = warns
        self.warned: set[str] = set()

    def add(self, record: Record, prefix: str, summary: dict[str, Any], writer: Listener | None = None) -> None:
        """Buffer a value without reading it. Only the listeners get its name with ``prefix``."""
        name, value, kind, step, epoch = record
        if isinstance(value, Tensor):
            value = value.detach().clone()  # the next batch may overwrite it in place
            self._waiting_bytes += value.nbytes
        elif isinstance(value, Mapping):
            for key, item in value.items():
                self.add(Record(f"{name}/{key}", item, kind, step, epoch), prefix, summary, writer)
            return
        else:
            value = snapshot(list(value) if type(value) is list else value)
        kind = _kind_of(value) if kind is None else one_of("kind", kind, *KINDS)
        self._waiting.append((Record(name, value, kind, step, epoch), prefix, summary, writer))
        if writer is not None:
            self.writers_wait = True
        # A figure or a PIL image was not copied, and its owner may clear it or draw on.
        is_borrowed = kind in ("figure", "image") and value is record.value
        if is_borrowed or len(self._waiting) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        """Read all buffered values, with one transfer per device and dtype, and deliver them."""
        waiting = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        self.writers_wait = False
        numbers = iter(read_numbers([record.value for record, *_ in waiting if record.kind == "scalar"]))
        not_finite = []
        for (name, value, kind, step, epoch), prefix, summary, writer in waiting:
            if kind == "scalar":
                value = next(numbers)
            record = Record(f"{prefix}/{name}" if prefix else name, value, kind, step, epoch)
            summary[name] = self.epoch_values[record.name] = value
            if (
                self.repeats
                and self.repeats[key := record.name if record.name in self.repeats else (record.name, step, epoch)]
            ):
                self.repeats[key] -= 1
                continue
            for listener in self.listeners:
                listener(record)
            if writer is not None:
                writer(record._replace(name=name))
            if (
                kind == "scalar"
                and not math.isfinite(value)
                and not split_layer(name)[1]  # a layer may give infinities on purpose, as a mask
                and (prefix not in self.evaluations or direction_of({}, name))
            ):
                not_finite.append(record)
        # Only now, since a warning may be turned into an error.
        for record in not_finite:
            self._warn_once(record)

    def _warn_once(self, record: Record) -> None:
        if self._warns and record.name not in self.warned:
            self.warned.add(record.name)
            warn(
                f"{record.name} is {record.value} at step {record.step} (epoch {record.epoch}), and is logged so. "
                "tp.Worst on a value for each sample finds the sample, and tp.StopOnNan() ends such a run."
            )


def _kind_of(value: Any) -> Kind | None:
    if isinstance(value, Tensor):
        return "scalar" if value.numel() == 1 else "histogram"
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "scalar" if value.size == 1 else "histogram"
    if isinstance(value, (numbers.Real, np.bool_)):
        return "scalar"
    if isinstance(value, str) or are_strings(value):
        return "text"
    return "figure" if hasattr(value, "savefig") else None


def one_number(owner: str, value: Any) -> float:
    """The value that the operator ``owner`` watches, as a float. For a tensor this is a host sync."""
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        keys = f", one of {', '.join(map(repr, value))}" if isinstance(value, Mapping) and value else ""
        raise PipelineError(
            f"{owner} watches one number, and got a {type(value).__name__}.",
            f"Pick it with tp.Select or fit's monitor={keys}.",
        ) from None


def read_numbers(values: list[Any]) -> list[float]:
    """Numbers and one-element tensors as floats. This is the only host sync of logging."""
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
