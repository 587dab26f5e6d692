"""Accumulators take a value per batch and emit one result at the end of the pass. None of these needs a host sync."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchpipe.core.context import Scope, context, current
from torchpipe.core.directions import declared_by
from torchpipe.core.frequency import Frequency
from torchpipe.core.item_counts import ItemCount
from torchpipe.core.loss_path import LossPath, ModelNode
from torchpipe.core.node import SKIP, Node, Role, assigned_since, barrier, shallow_copy
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.core.traits import Traits
from torchpipe.core.update import Update
from torchpipe.upgrade.pickles import NODE
from torchpipe.utils import devices
from torchpipe.utils.batches import targets_of, why_no_targets
from torchpipe.utils.devices import widest_float
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.nested import detach, map_tensors, snapshot
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.sharding import on_cpu, whole
from torchpipe.utils.state_dicts import has_state


class Accumulator(Operation):
    """The base of operators that reduce a pass to one result. Write ``reset()``, ``forward(data)`` and ``calculate()``.

    Operators on its right run once, on what ``calculate`` returns when the pass ends. Each position runs a shallow
    copy, so ``reset`` must assign fresh state; checkpoints save what it assigns. Define ``merge`` to run on several
    processes. Set ``higher_is_better`` to tell ``mode="auto"`` which way the result improves.

    It gets detached values, and gives nothing for a pass without any. It is an error if nothing gets its result, or if
    it keeps an EarlyStop waiting until the run is over.

    Example::

        class Count(tp.Accumulator):
            def reset(self):
                self.count = 0

            def forward(self, targets):
                self.count += len(targets)

            def calculate(self):
                return self.count

        chain = step ** tp.Select("targets") ** Count() ** tp.Log("samples")
        assert tp.Epoch(chain, net, feed).run()["samples"] == len(y)
    """

    def reset(self) -> None:
        """Assign blank state."""
        raise PipelineError(f"{type(self).__name__} needs a method reset(self) that assigns its blank state.")

    def calculate(self) -> Any:
        """Return the result for the values since ``reset``."""
        raise PipelineError(f"{type(self).__name__} needs a method calculate(self) that returns its result.")

    def merge(self, other: Any) -> None:
        """Add what ``other``, the same accumulator in another process, has accumulated."""
        raise PipelineError(
            f"{type(self).__name__} cannot run on several processes yet.",
            "Give it a method merge(self, other) that adds the other's state to its own.",
        )

    def __make_node__(self) -> Node[Any]:
        return AccumulatorNode(self)


A = TypeVar("A", bound=Accumulator)


class AccumulatorNode(Node[A]):
    """Feeds a copy of the accumulator, and merges the copies of all processes when it emits.

    Args:
        op: The accumulator.
        every: Also emit after this many inputs.

    Attributes:
        own: The copy.
    """

    role = Role.ACCUMULATOR

    def __init__(self, op: A, every: int | None = None) -> None:
        super().__init__(op, reduces=True, keeps_state=True, counts_inputs=every is not None)
        self.every = every
        self.splits_graph = self._is_captured = False
        self._droppable: list[Update] = []
        if not self.traits.keeps_direction or self.traits.is_opaque:
            self.traits = self.traits.replace(keeps_direction=False)
            self.output_directions = declared_by(op)

    def check(self) -> None:
        uses_collectives = self.every is not None and not self.is_reduced
        self.traits = self.traits.replace(needs_all_ranks=not self.is_reduced, uses_collectives=uses_collectives)
        if type(self.op).reset is Accumulator.reset:
            self.op.reset()  # raises

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        if self.is_stage and frequency.total is not None:
            frequency = frequency._replace(counts=[frequency.total])  # the pass of a stage is the whole run
        if self.every is not None:
            return frequency.grouped(self.every)
        counts = None if frequency.counts is None else [min(count, 1) for count in frequency.counts]
        return Frequency(frequency.unit and ("run" if self.is_stage else "pass"), counts)

    def start(self) -> None:
        self.own = self._blank()
        self.is_filled = False
        self.count = 0
        self._before_update: dict[str, Any] | None = None

    def bind(self) -> Call:
        if self._is_sharded and type(self.op).merge is Accumulator.merge:
            self.op.merge(None)  # raises now, and not after a whole pass
        if self.traits.capturable and not self.is_reduced:  # others may hold all that they have been given
            updates = next(plan.updates for plan in self.scope.run.plans if plan.scope is self.scope)
            may_drop = [each for each in updates if any(node.may_drop for node in each.nodes)]
            self._droppable = [each for each in may_drop if each.accumulation.length > 1]
            self._droppable = [each for each in self._droppable if each.last_backward < self.number]
        if self._droppable and self._forget_update not in self.scope.run.on_drop:
            self.scope.run.on_drop.append(self._forget_update)
        return self._add

    def _forget_update(self, update: Update) -> None:
        """Take the earlier micro-batches of a dropped update out again."""
        if update in self._droppable and self._before_update is not None and self.every is None:
            self.scope.flush()
            self.load_state_dict(self._before_update)

    @property
    def _is_sharded(self) -> bool:
        """Whether each process gets different inputs here."""
        return self.scope.process_group.data_size > 1 and not self.is_reduced

    def _add(self, data: Any) -> Any:
        scope = current.get() or self.scope
        if scope.in_closure:
            return SKIP
        if self._droppable and not self._droppable[0].accumulation.is_open:
            self._before_update = None
        elif self._droppable and self._before_update is None:
            scope.flush()
            self._before_update = snapshot(self.state_dict())
        if scope.process_group.step_communicates:
            data = map_tensors(whole, detach(data))
        if not (scope.is_padding or scope.is_dropped or self.number < scope.repeats_before):
            data = (data.detach() if data.requires_grad else data) if type(data) is Tensor else detach(data)
            if scope.queue is None:
                self.own.forward(data)
            else:
                self._add_through_queue(scope, data)
            self.is_filled = True
        if self.every is None or (self.traits.uses_collectives and not barrier(self)):
            return SKIP
        self.count += 1
        return self.end_pass() if self.count >= self.every else SKIP

    def _add_through_queue(self, scope: Scope, data: Any) -> None:
        assert scope.queue is not None
        # The first input makes the state.
        if self.traits.capturable and self.is_filled and scope.size and not self.is_reduced:
            self._is_captured = True
            scope.queue.add_operator(self, self.own, "forward", data)
        else:
            scope.flush()
            self.own.forward(data)

    def end_pass(self) -> Any:
        self.scope.flush()
        self._before_update = None
        total = self.own if self.is_filled else None
        if self._is_sharded:
            own = map_tensors(on_cpu, self.state_dict())
            total = self._merged(self.scope.process_group.gather(own))
        result = SKIP if total is None else total.calculate()
        self.is_filled = False
        self.count = 0
        self.own.reset()
        return snapshot(result) if self._is_captured else result  # the next pass writes to the same memory

    def state_dict(self) -> dict[str, Any]:
        state = {"own": self._own_state(), "filled": self.is_filled, "count": self.count}
        return state if self._before_update is None else {**state, "before update": self._before_update}

    def load_state_dict(self, state: dict[str, Any], of_all_ranks: Sequence[Any] | None = None) -> None:
        """If the world size has changed, rank 0 takes what all ranks had accumulated."""
        state = state if of_all_ranks is None else of_all_ranks[0]
        self.own = self._restored(state["own"])
        self.is_filled = state["filled"]
        self.count = state["count"]
        self._before_update = state.get("before update") if of_all_ranks is None else None
        if of_all_ranks is not None and not self.is_reduced:
            total = self._merged(of_all_ranks) if self.scope.process_group.data_rank == 0 else None
            self.own = self._blank() if total is None else total
            self.is_filled = total is not None

    def _blank(self) -> A:
        copy = shallow_copy(self.op)
        vars(copy)[NODE] = self
        copy.reset()
        return copy

    def _merged(self, states: Sequence[dict[str, Any]]) -> A | None:
        parts = [self._restored(state["own"]) for state in states if state["filled"]]
        for part in parts[1:]:
            parts[0].merge(part)
        return parts[0] if parts else None

    def _own_state(self) -> Any:
        """What the copy has accumulated."""
        return self.own.state_dict() if has_state(self.own) else assigned_since(self.own, {**vars(self.op), NODE: self})

    def _restored(self, state: Any) -> A:
        """A copy with the state that ``_own_state`` returned."""
        copy = self._blank()
        if has_state(copy):
            copy.load_state_dict(state)
        else:
            vars(copy).update(state)
        return copy


def accumulators_among(nodes: Iterable[Node[Any]]) -> list[AccumulatorNode[Any]]:
    return [node for node in nodes if isinstance(node, AccumulatorNode)]


_KEEPS_DIRECTION = Traits(is_opaque=False, capturable=True, keeps_direction=True)  # the mean of a loss is a loss


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(widest_float(tensor.device))


class _Statistic(Accumulator):
    """A statistic of a value, or of each value of a mapping.

    A subclass says how to summarise one value, how to join two summaries, and how to get the result.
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
        sample = context().sample
        if value is None:
            repair = why_no_targets(sample) if targets_of(sample) is None else "Pass criterion=."
        else:
            repair = "Pick one with tp.Select."
        got = "a tuple" if isinstance(value, tuple) else short_repr(value)
        raise PipelineError(f"{type(self).__name__} takes a number, a tensor or a mapping of them, not {got}.", repair)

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

    A Step's loss is weighted by what it is a mean over, such as the targets that count. If a default Step's model
    sums, or its criterion has ``reduction="sum"``, the result is the loss per sample. A sum in a function of yours may
    be over classes as well as samples, so it is averaged as it is.

    ``Mean(every=n)`` emits the mean of each n batches instead, and of those left over when the pass ends.

    It also takes one number for each sample. Like Sum, Min, Max and Std, it works in float64 on the device.
    """

    __node__: "_MeanNode | None" = None
    traits = _KEEPS_DIRECTION
    _every: int | None = None

    def __init__(self, every: int | None = None) -> None:
        self._every = None if every is None else whole_number("every", every)

    def __make_node__(self) -> Node[Any]:
        return _MeanNode(self, self._every)

    def forward(self, data: Any) -> None:
        if type(data) is not Tensor:
            super().forward(data)
        elif size := (current.get() or context()).size:
            self._add(None, data, size)

    def _add(self, key: Any, value: Tensor, size: float) -> None:
        node, weight = self.__node__, size
        count: Any = node and (node.counts.get(key) if type(node.counts) is dict else node.counts)
        if node is not None and (node.gets_sums or (count is not None and count.is_sum and node.gets_models_loss)):
            value = value / size
        if value.ndim:
            value = _mean_of_samples(value, size)
        elif count is not None and not count.is_sum:
            weight = count.terms if count.counted is None else count.counted
        summary = self.summaries.get(key) or self.summaries.setdefault(key, [0.0, 0])
        if node is not None and node.scope.queue is not None and not node.is_reduced:
            node.launch(key, summary, value, weight)
        elif value.is_cpu and "cpu" in devices.READ_WITHOUT_SYNC:
            # Python's floats are float64 too, and far faster than tensors.
            if weight := float(weight):  # a mean over no items is NaN
                summary[:] = summary[0] + value.item() * weight, summary[1] + weight
        elif isinstance(weight, Tensor):
            weight = weight.to(value.device)
            summary[:] = summary[0] + _weighted(_wide(value), weight), summary[1] + weight
        elif weight:
            summary[:] = summary[0] + _wide(value) * weight, summary[1] + weight

    def _join(self, first: Any, second: Any) -> Any:
        return [first[0] + second[0], first[1] + second[1]]

    def _result(self, summary: Any) -> Any:
        total, weight = summary
        if not isinstance(total, Tensor):
            total = torch.tensor(total, dtype=torch.float64, device="cpu")
        return total / weight


def _mean_of_samples(values: Tensor, size: float) -> Tensor:
    if values.numel() != 1 and values.shape[:1] != (size,):
        raise PipelineError(
            f"Mean takes one number for each batch or each sample, and got shape {tuple(values.shape)} for a batch "
            f"of {size}.",
            'Reduce it first, as in ... ** torch.mean ** tp.Mean(), or give the criterion reduction="mean".',
        )
    return _wide(values).mean()


def _weighted(value: Tensor, weight: Tensor) -> Tensor:
    return (value * weight).where(weight > 0, 0)  # a mean over no items is NaN


def _add_weighted(total: Tensor, items: Tensor, value: Tensor, weight: Any) -> None:
    total += _weighted(value, torch.as_tensor(weight, dtype=total.dtype, device=value.device))
    items += weight


class _MeanNode(AccumulatorNode[Mean]):
    """Knows whether the Mean gets a Step's loss.

    Attributes:
        counts: What the present input is a mean over, if it is a loss. For a mapping, a dict of those.
        gets_sums: The input is the unaltered loss, or its parts, from a criterion that sums over the batch.
        gets_models_loss: The input is the unaltered loss of the model itself.
    """

    counts: Any = None
    gets_sums = gets_models_loss = False
    _step: ModelNode[Any] | None = None

    def check(self) -> None:
        super().check()
        path = LossPath(self)
        if path.step is None or self.is_reduced:
            return
        traits = [node.traits for node in path.after_step]
        picks_loss = path.is_loss or any(each.selects == ("losses",) for each in traits)
        is_unaltered = all(each.selects or each.keeps_values for each in traits)
        is_default_loss = path.step.traits.returns_step_output and picks_loss and is_unaltered
        self.gets_sums = is_default_loss and path.step.sums_loss
        self.gets_models_loss = is_default_loss and path.step.criterion is None
        if picks_loss or not (traits and traits[0].selects):
            self._step = path.step
            self._step.counts_items = True
        # What another operator makes of the loss is weighted as the loss is.
        changing = next((node for node in path.after_step if not node.traits.selects), None)
        self._keeps_counts = changing is not None and (picks_loss or is_unaltered)
        if self._step is not None and changing is not None and self._keeps_counts:
            changing.wrappers.append(lambda call: functools.partial(self._read_counts, call))

    def bind(self) -> Call:
        add = super().bind()
        return add if self._step is None or self._keeps_counts else functools.partial(self._read_counts, add)

    def _read_counts(self, call: Call, data: Any) -> Any:
        if self.scope.counts_loss_items:
            is_mapping = type(data) is not Tensor and isinstance(data, Mapping)
            self.counts = {key: self._count(value) for key, value in data.items()} if is_mapping else self._count(data)
        else:
            self.counts = None
        return call(data)

    def _count(self, value: Any) -> ItemCount | None:
        assert self._step is not None
        noted = self.scope.item_counts.get(id(value))
        return (noted and noted[1]) or self._step.unseen_item_count()

    def _add_through_queue(self, scope: Scope, data: Any) -> None:
        self.own.forward(data)

    def launch(self, key: Any, summary: list[Any], value: Tensor, weight: Any) -> None:
        """Add a value through the queue. Its weight changes from batch to batch, so it is no plain capturable input."""
        queue = self.scope.queue
        assert queue is not None
        summary[:] = (queue.resident((self.number, key, index), each) for index, each in enumerate(summary))
        is_tensor = isinstance(weight, Tensor)
        queue.add(_add_weighted, summary, [value, weight] if is_tensor else [value], [] if is_tensor else [weight])


class Sum(_Statistic):
    """The sum of all elements of all values, or of each key's."""

    traits = _KEEPS_DIRECTION

    def _summarise(self, values: Tensor) -> Any:
        return values.sum()

    def _join(self, first: Any, second: Any) -> Any:
        return first + second


class Min(_Statistic):
    """The least of all elements of all values, or of each key's. A NaN among them gives NaN."""

    traits = _KEEPS_DIRECTION

    def _summarise(self, values: Tensor) -> Any:
        return values.min()

    def _join(self, first: Any, second: Any) -> Any:
        return torch.minimum(first, second)


class Max(_Statistic):
    """The greatest of all elements of all values, or of each key's. A NaN among them gives NaN."""

    traits = _KEEPS_DIRECTION

    def _summarise(self, values: Tensor) -> Any:
        return values.max()

    def _join(self, first: Any, second: Any) -> Any:
        return torch.maximum(first, second)


class Std(_Statistic):
    """The standard deviation of all elements of all values, or of each key's, as ``torch.std`` of them joined."""

    traits = Traits(is_opaque=False)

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
