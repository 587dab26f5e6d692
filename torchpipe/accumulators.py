"""Accumulators: they take a value per batch and emit one when the pass ends. None of them waits for the device."""

import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.base.errors import PipelineError, whole_number
from torchpipe.base.nested import map_tensors, rebuild, snapshot, tensors
from torchpipe.base.spelling import spell
from torchpipe.core.accumulator import Accumulator, AccumulatorPlace
from torchpipe.core.context import context
from torchpipe.core.logbook import MAX_WAITING_BYTES
from torchpipe.core.place import SKIP, Doubt, Place, StepPlace

__all__ = ["Collect", "Max", "Mean", "Min", "Std", "Sum"]


def _wide(tensor: Tensor) -> Tensor:
    """In float64, so that the result does not depend on how the pass was cut. Apple's GPUs have none."""
    return tensor.to(torch.float32 if tensor.is_mps else torch.float64)


class _Statistic(Accumulator):
    """A statistic of a value, or of each value of a mapping.

    A subclass says how to summarise one value, how to join two summaries, and what a summary means.
    """

    def reset(self) -> None:
        self.summaries: dict[Any, Any] = {}  # a value that is not in a mapping is under None

    def forward(self, data: Any) -> None:
        size = context().size
        if size == 0:
            return
        for key, value in data.items() if isinstance(data, Mapping) else [(None, data)]:
            self._add(key, self._number(value), size)

    def _number(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, (numbers.Real, np.ndarray, np.bool_)):
            return torch.tensor(value, dtype=torch.float64)
        hint = "Give the Step a criterion and labelled batches" if value is None else "Pick one with tp.Select"
        got = "a tuple" if isinstance(value, tuple) else spell(value)
        raise PipelineError(
            f"{type(self).__name__} takes a number, a tensor or a mapping of them, not {got}.", f"{hint}."
        )

    def _add(self, key: Any, value: Tensor, size: float) -> None:
        if value.numel():
            self._include(key, self._summarise(_wide(value)))

    def _include(self, key: Any, summary: Any) -> None:
        self.summaries[key] = self._join(self.summaries[key], summary) if key in self.summaries else summary

    def merge(self, other: Any) -> None:
        for key, summary in other.summaries.items():
            self._include(key, summary)

    def calculate(self) -> Any:
        results = {key: self._result(summary) for key, summary in self.summaries.items()}
        return results.get(None, results) if results else SKIP

    def _summarise(self, values: Tensor) -> Any:
        raise NotImplementedError

    def _join(self, first: Any, second: Any) -> Any:
        raise NotImplementedError

    def _result(self, summary: Any) -> Any:
        return summary


class Mean(_Statistic):
    """The mean of a scalar, or of each scalar in a mapping, with each batch weighted by its size.

    ``Mean(every=n)`` emits the mean of each n batches instead, and of those left over when the pass ends.
    """

    _every: int | None = None

    def __init__(self, every: int | None = None) -> None:
        self._every = None if every is None else whole_number("every", every)

    def __make_place__(self) -> Place[Any]:
        return _MeanPlace(self, self._every)

    def forward(self, data: Any) -> None:
        summary = self.summaries.get(None)
        if summary is None or (data.ndim if type(data) is Tensor else type(data) is not float):
            super().forward(data)
        elif size := context().size:  # nearly every call: one kernel, and nothing allocated
            summary[0].add_(data, alpha=size)
            summary[1] += size

    def _add(self, key: Any, value: Tensor, size: float) -> None:
        if value.numel() != 1 and value.shape[:1] != (size,):
            raise PipelineError(
                f"Mean takes one number for each batch or each sample, and got shape {tuple(value.shape)} for a batch "
                f"of {size}.",
                "Reduce it first, as in ... ** torch.mean ** tp.Mean().",
            )
        self._include(key, [_wide(value).mean() * size, size])

    def _join(self, first: Any, second: Any) -> Any:
        return [first[0] + second[0], first[1] + second[1]]

    def _result(self, summary: Any) -> Any:
        return summary[0] / summary[1]


class _MeanPlace(AccumulatorPlace[Mean]):
    def doubts(self) -> Iterator[Doubt]:
        match list(itertools.islice(self.upstream(), 2)):
            case [select, StepPlace(criterion=criterion)] if getattr(select.op, "keys", None) in ((0,), ("loss",)):
                if getattr(criterion, "reduction", None) == "sum":
                    yield Doubt(
                        f"{self} averages losses that are sums over their batches, so it grows with the batch size.",
                        "Use tp.Sum(), or divide first: ... ** (lambda loss: loss / tp.context().size) ** tp.Mean().",
                    )


class Sum(_Statistic):
    """The sum of all elements of all values, or of each key's."""

    def _summarise(self, values: Tensor) -> Any:
        return values.sum()

    def _join(self, first: Any, second: Any) -> Any:
        return first + second


class Min(_Statistic):
    """The least of all elements of all values, or of each key's. A NaN among them gives NaN."""

    def _summarise(self, values: Tensor) -> Any:
        return values.min()

    def _join(self, first: Any, second: Any) -> Any:
        return torch.minimum(first, second)


class Max(_Statistic):
    """The greatest of all elements of all values, or of each key's. A NaN among them gives NaN."""

    def _summarise(self, values: Tensor) -> Any:
        return values.max()

    def _join(self, first: Any, second: Any) -> Any:
        return torch.maximum(first, second)


class Std(_Statistic):
    """The standard deviation of all elements of all values, or of each key's, as ``torch.std`` of them joined."""

    def _summarise(self, values: Tensor) -> Any:
        mean = values.mean()
        return values.numel(), mean, (values - mean).square().sum()

    def _join(self, first: Any, second: Any) -> Any:
        # Chan's update. A running sum of squares would cancel badly around a large mean.
        (count, mean, squares), (other_count, other_mean, other_squares) = first, second
        total, gap = count + other_count, other_mean - mean
        return (
            total,
            mean + gap * (other_count / total),
            squares + other_squares + gap**2 * (count * other_count / total),
        )

    def _result(self, summary: Any) -> Any:
        return (summary[2] / (summary[0] - 1)).sqrt()


class Collect(Accumulator):
    """Join the batches of a pass, on the CPU and in the data's order. Tuples and mappings are joined part by part."""

    def reset(self) -> None:
        self.batches: list[tuple[int, int, Any]] = []
        self.on_cpu = 0
        self.device_bytes = 0

    def forward(self, data: Any) -> None:
        where = context()
        if type(data) is list and self._holds_fields(data, where.size):
            data = tuple(data)
        self.batches.append((where.batch, where.rank, snapshot(data)))
        self.device_bytes += sum(tensor.nbytes for tensor in tensors(data) if not tensor.is_cpu)
        if self.device_bytes >= MAX_WAITING_BYTES:
            self._to_cpu()

    def _holds_fields(self, data: list[Any], size: float) -> bool:
        """Tell DataLoader's ``[inputs, targets]`` from a list with one entry per sample."""
        if self.batches:
            return isinstance(self.batches[0][2], tuple)
        if not data or not all(isinstance(item, Tensor) and item.shape[:1] == (size,) for item in data):
            return False
        return len(data) != size or len({(item.shape, item.dtype) for item in data}) > 1

    def _to_cpu(self) -> None:
        """Copying waits for the device, so it is done for many batches at once."""
        self.batches[self.on_cpu :] = map_tensors(lambda tensor: tensor.cpu(), self.batches[self.on_cpu :])
        self.on_cpu, self.device_bytes = len(self.batches), 0

    def merge(self, other: Any) -> None:
        self.batches += other.batches

    def calculate(self) -> Any:
        self._to_cpu()
        return _joined([data for *_, data in sorted(self.batches, key=lambda entry: entry[:2])])


def _joined(parts: list[Any]) -> Any:
    first = parts[-1]  # batches from before a restart may have lost their class
    if first is None:
        return None
    if isinstance(first, (Tensor, np.ndarray)):
        shapes = {tuple(part.shape[1:]) for part in parts}
        if len(shapes) > 1:
            raise PipelineError(
                f"Collect cannot join batches whose samples differ in shape: {sorted(shapes)[:3]}.",
                "Pad them, or collect a list of samples: ... ** list ** tp.Collect().",
            )
        if isinstance(first, Tensor):
            return torch.cat([torch.atleast_1d(part) for part in parts])
        return np.concatenate([np.atleast_1d(part) for part in parts])
    if isinstance(first, Mapping):
        return rebuild(first, [_joined([part[key] for part in parts]) for key in first])
    if isinstance(first, list) or (isinstance(first, tuple) and first and all(type(item) is str for item in first)):
        return [sample for part in parts for sample in part]
    if isinstance(first, tuple):
        return rebuild(first, [_joined(list(column)) for column in zip(*parts, strict=True)])
    return torch.tensor(np.array(parts)) if isinstance(first, numbers.Real) else parts
