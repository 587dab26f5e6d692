"""Accumulators: they take a value per batch and emit one when the pass ends. None of them waits for the device."""

import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.core.accumulation import ItemCount
from torchpipe.core.accumulator import A, Accumulator, AccumulatorNode
from torchpipe.core.context import context, current
from torchpipe.core.linking import steps_before
from torchpipe.core.metrics_buffer import MAX_WAITING_BYTES
from torchpipe.core.node import SKIP, Node, StepNode
from torchpipe.core.process_group import Call
from torchpipe.ops.joining import Padding, joined
from torchpipe.state.blocks import Blocks
from torchpipe.utils.devices import widest_float
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.nested import map_tensors, snapshot, tensors
from torchpipe.utils.reprs import short_repr


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(widest_float(tensor.device))


class _Statistic(Accumulator):
    """A statistic of a value, or of each value of a mapping.

    A subclass says how to summarise one value, how to join two summaries, and what a summary means.
    """

    __keeps_direction__ = True  # the mean of a loss is a loss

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
        got = "a tuple" if isinstance(value, tuple) else short_repr(value)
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

    A default Step's loss is weighted by what it is a mean over, such as the targets that count. If its criterion
    sums, the result is the loss per sample.

    ``Mean(every=n)`` emits the mean of each n batches instead, and of those left over when the pass ends.
    """

    __node__: "_MeanNode | None" = None
    _every: int | None = None

    def __init__(self, every: int | None = None) -> None:
        self._every = None if every is None else whole_number("every", every)

    def __make_node__(self) -> Node[Any]:
        return _MeanNode(self, self._every)

    def forward(self, data: Any) -> None:
        summary = self.summaries.get(None)
        weight = None if (node := self.__node__) is None else node.weight
        if node is not None and node.gets_sums and (size := context().size):
            data = map_tensors(lambda total: total / size, data)
        if weight is not None and context().size and self._is_one_number(data):
            self._add_loss(self._number(data), weight)
        elif summary is None or (data.ndim if type(data) is Tensor else type(data) is not float):
            super().forward(data)
        elif size := context().size:  # nearly every call: one kernel, and nothing allocated
            summary[0].add_(data, alpha=size)
            summary[1] += size

    def _is_one_number(self, data: Any) -> bool:
        return isinstance(data, numbers.Real) or (isinstance(data, Tensor) and not data.ndim)

    def _add_loss(self, loss: Tensor, weight: ItemCount) -> None:
        if weight.counted is None:
            self._include(None, [_wide(loss) * weight.terms, weight.terms])
        else:  # a mean over nothing is NaN
            counted = weight.counted.to(loss.device)
            self._include(None, [(loss * counted).where(counted > 0, 0), counted.clone()])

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


class _MeanNode(AccumulatorNode[Mean]):
    """Knows whether it gets a Step's loss.

    Attributes:
        weight: That of the value at hand, if that is a Step's loss.
        gets_sums: It gets the unaltered loss, or its parts, from a criterion that sums over the batch.
    """

    weight: ItemCount | None = None
    gets_sums = False
    _step: StepNode[Any] | None = None

    def check(self) -> None:
        super().check()
        steps = steps_before(self)
        if len(steps) == 1 and not self.is_reduced and steps[0] in self.upstream():
            self._gets_loss = steps[0].is_loss_at(self)
            after_step = list(itertools.takewhile(lambda node: node is not steps[0], self.upstream()))
            picks_loss = self._gets_loss or any(node.selects == ("losses",) for node in after_step)
            is_unaltered = all(node.selects or node.keeps_direction for node in after_step)
            self.gets_sums = steps[0].adds and steps[0].is_default and picks_loss and is_unaltered
            if self._gets_loss or not (after_step and after_step[-1].selects):
                self._step = steps[0]
                self._step.is_weighed = True

    def forward(self) -> Call:
        return self._add if self._step is None else self._add_weighed

    def _add_weighed(self, data: Any) -> Any:
        assert self._step is not None
        self.weight = self._step.weight_of(data, self._gets_loss)
        return self._add(data)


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

    __keeps_direction__ = False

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
    """Join the batches of a pass, on the CPU and in the data's order. Tuples and mappings are joined part by part.

    Args:
        pad: The value with which to fill batches up to one shape. Without it, ragged batches are an error.
    """

    __node__: Node[Any] | None = None
    pad: float | None = None

    def __init__(self, pad: float | None = None) -> None:
        if pad is not None and not isinstance(pad, numbers.Real):
            raise PipelineError(f"Collect's pad is the number to fill in, such as 0 or -100, not {short_repr(pad)}.")
        self.pad = pad

    def reset(self) -> None:
        # Each is (batch, rank, samples, data). Checkpoints of format 1 have no samples.
        self.batches = Blocks()
        self.on_cpu = 0
        self.device_bytes = 0

    def forward(self, data: Any) -> None:
        here = context()
        gets_batches = self.__node__ is None or not self.__node__.is_reduced
        samples = getattr(current.get(), "samples", None) if gets_batches else None
        self.batches.append((here.batch, here.rank, samples, snapshot(data)))
        self.device_bytes += sum(tensor.nbytes for tensor in tensors(data) if not tensor.is_cpu)
        if self.device_bytes >= MAX_WAITING_BYTES:
            self._to_cpu()

    def _to_cpu(self) -> None:
        """Copying waits for the device, so it is done for many batches at once."""
        self.batches[self.on_cpu :] = map_tensors(lambda tensor: tensor.cpu(), self.batches[self.on_cpu :])
        self.on_cpu = len(self.batches)
        self.device_bytes = 0

    def merge(self, other: Any) -> None:
        self.batches += other.batches

    def __make_node__(self) -> Node[Any]:
        return CollectingNode(self)

    def calculate(self) -> Any:
        pad = self.pad
        return self._joined(lambda data: data, None if pad is None else lambda _: pad)

    def _joined(self, pick: Callable[[Any], Any], padding: Padding | None) -> Any:
        self._to_cpu()
        entries = sorted(self.batches, key=lambda entry: entry[:2])
        sizes = [entry[2] if len(entry) == 4 else None for entry in entries]
        return joined([pick(entry[-1]) for entry in entries], sizes, padding)


class CollectingNode(AccumulatorNode[A]):
    """Stores the ``batches`` of a Collect in blocks, so that a checkpoint does no work for each of them again."""

    _is_emitting = False

    def end_pass(self) -> Any:
        self._is_emitting = True  # other processes get the batches as they are, with their classes
        try:
            return super().end_pass()
        finally:
            self._is_emitting = False

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        batches = state["own"].get("batches") if isinstance(state["own"], dict) else None
        if not isinstance(batches, Blocks) or self._is_emitting:
            return state
        blocks, rest = batches.packed(str(self))
        return {**state, "own": {**state["own"], "batches": rest, "blocks": blocks}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(_unpacked(state))

    def load_regrouped(self, states: list[Any], rank: int) -> None:
        super().load_regrouped(list(map(_unpacked, states)), rank)


def _unpacked(state: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(state["own"], dict) or not isinstance(state["own"].get("batches"), list):
        return state
    own = dict(state["own"])
    own["batches"] = Blocks.unpacked(own.pop("blocks", []), own["batches"])
    return {**state, "own": own}
