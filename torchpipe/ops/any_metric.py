"""Metric: a torchmetrics object or a function as an accumulator."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.context import context
from torchpipe.core.directions import declared_by, under_name
from torchpipe.core.node import Node, assigned_since
from torchpipe.core.operation import is_torchmetric
from torchpipe.core.traits import Traits
from torchpipe.ops.accumulators import Accumulator
from torchpipe.ops.accuracy import MetricOfStepNode, predictions_and_targets, shifted
from torchpipe.ops.collect import Collect, CollectingNode
from torchpipe.ops.criteria import call_without_broadcast
from torchpipe.state.packed_list import Blocks
from torchpipe.utils.batches import IGNORED, is_counted
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import snapshot, tensors, to_device
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import storable_part


class Metric(Accumulator):
    """Any metric, exact over the pass, from ``(predictions, targets)``.

    Args:
        m: A torchmetrics metric or collection, which is cloned; or a function ``f(predictions, targets)``, which is
            run once, on the whole pass, joined on the CPU. If the Step's loss shows that the predictions are logits,
            torchmetrics' classification metrics get their probabilities. A function that raises ValueError where all
            targets are alike is undefined there, and gives NaN.
        pad: For a function, the value that fills ragged targets and predicted labels up to one shape; scores are
            filled with 0. Without it, ragged batches are an error, unless the targets are padded already with the
            label that the Step's loss ignores.

    With a causal language model, torchmetrics' own metrics, such as Perplexity, get each position with the next label.
    A function or a metric of yours gets the labels as they are.

    Predictions ``(N, 1)`` and targets ``(N,)`` that broadcast in your metric or criterion are an error.

    Example::

        errors = tp.Metric(lambda logits, targets: (logits.argmax(1) != targets).sum())
        chain = step ** tp.Select("predictions", "targets") ** errors ** tp.Log("errors")
    """

    __node__: "_MetricNode | None" = None
    traits = Traits(is_opaque=False)
    pad: float | None = None

    def __init__(self, m: Any, pad: float | None = None) -> None:
        if pad is not None and not isinstance(pad, numbers.Real):
            raise PipelineError(f"Metric's pad is the number to fill in, such as -100, not {short_repr(pad)}.")
        if isinstance(m, type) or not callable(m):
            raise PipelineError(f"Metric needs a torchmetrics object or f(predictions, targets), not {short_repr(m)}.")
        self.metric = m
        self.pad = pad

    @property
    def __reads_scores__(self) -> bool:
        members = self.metric.values() if isinstance(self.metric, torch.nn.ModuleDict) else [self.metric]
        return is_torchmetric(self.metric) and any(map(_classifies, members))

    def reset(self) -> None:
        metric, node = self.metric, self.__node__
        self._gatherer = (
            _TorchMetric(metric, node) if is_torchmetric(metric) else _FunctionMetric(metric, self.pad, node)
        )
        self._gatherer.reset()

    def forward(self, data: Any) -> None:
        self._gatherer.forward(data)

    def merge(self, other: Any) -> None:
        self._gatherer.merge(other._gatherer)

    def calculate(self) -> Any:
        return self._gatherer.calculate()

    def __make_node__(self) -> Node[Any]:
        return _MetricNode(self)


class _MetricNode(MetricOfStepNode[Metric], CollectingNode[Metric]):
    """Stores the gatherer's state, and beside it whatever a subclass assigns."""

    def __init__(self, op: Metric) -> None:
        super().__init__(op)
        # The user's metric is never updated, so it has no state to save.
        self.not_searched = ("metric",)
        self.given = {name: value for name, value in vars(op).items() if name != "metric" or not is_torchmetric(value)}
        if type(op).calculate is Metric.calculate and not hasattr(op, "higher_is_better"):
            members = op.metric.items() if isinstance(op.metric, torch.nn.ModuleDict) else [("", op.metric)]
            named = (under_name(declared_by(member), name) for name, member in members)
            self.output_directions = {path: direction for known in named for path, direction in known.items()}

    def _own_state(self) -> Any:
        extra = {name: value for name, value in super()._own_state().items() if name != "_gatherer"}
        return self.own._gatherer.state_dict() | ({"assigned": extra} if extra else {})

    def _restored(self, state: Any) -> Metric:
        copy = super()._restored(state.get("assigned", {}))
        copy._gatherer.load_state_dict(state)
        return copy


class _FunctionMetric(Collect):
    """Collects the pass for a function, and calls it once."""

    __node__: _MetricNode | None

    def __init__(self, fn: Any, pad: float | None, node: _MetricNode | None) -> None:
        self.fn = fn
        self.pad = pad
        self.__node__ = node

    def forward(self, data: Any) -> None:
        super().forward(predictions_and_targets("Metric", data))

    def calculate(self) -> Any:
        predictions = self._joined(lambda pair: pair[0], self._padding_of_predictions)
        targets = self._joined(lambda pair: pair[1], lambda _: self._padding())
        if isinstance(predictions, Tensor) and predictions.dtype == torch.bfloat16:
            predictions = predictions.float()  # NumPy has no such type
        try:
            return call_without_broadcast(self.fn, predictions, targets)
        except ValueError as error:
            if isinstance(error, PipelineError) or not isinstance(targets, Tensor) or len(targets.unique()) > 1:
                raise
            return math.nan

    def _padding_of_predictions(self, predictions: Tensor) -> float:
        padding = self._padding()
        return 0 if predictions.is_floating_point() else padding

    def _padding(self) -> float:
        if self.pad is not None:
            return self.pad
        ignore_index = IGNORED if self.__node__ is None else self.__node__.labels()[0]
        targets = [own for *_, pair in self.batches for own in tensors(pair[1])]
        if any(own.isnan().any() for own in targets):
            return math.nan
        if any((~is_counted(own, ignore_index)).any() for own in targets if not own.is_floating_point()):
            return ignore_index
        raise PipelineError(
            f"The batches for {short_repr(self.fn)} differ in shape, and padding would add false entries.",
            "Write tp.Metric(function, pad=-100), and have the function leave out the targets with that value.",
        )

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.batches, "on_cpu": self.on_cpu, "device_bytes": self.device_bytes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        self.on_cpu = state["on_cpu"]
        self.device_bytes = state["device_bytes"]


class _TorchMetric(Accumulator):
    """Updates a torchmetrics object. Its ``state_dict`` is empty, so its states are saved and merged by name."""

    def __init__(self, metric: Any, node: _MetricNode | None) -> None:
        self.given = metric
        self.node = node

    def reset(self) -> None:
        # A collection shares states between its members behind their backs, so each member is cloned alone.
        given: Any = self.given
        is_collection = isinstance(self.given, torch.nn.ModuleDict)
        named = given.items(keep_base=True) if is_collection else [(None, given)]
        self.clones: dict[Any, Any] = {name: metric.clone() for name, metric in named}
        for clone in self.clones.values():
            clone.reset()
        for part in self._parts():
            part.sync_on_compute = part._to_sync = False  # `merge` has done that
        self._blank = [dict(vars(part)) for part in self._parts()]
        self.others: list[list[dict[str, Any]]] = []
        self.device: torch.device | None = None
        self._took_for_probabilities = False
        self._classifiers = [name for name, clone in self.clones.items() if _classifies(clone)]
        self._unaltered = [name for name, clone in self.clones.items() if _is_unaltered(clone)]

    def _parts(self) -> list[Any]:
        return [part for clone in self.clones.values() for part in clone.modules() if hasattr(part, "metric_state")]

    def forward(self, data: Any) -> None:
        if self.device is None:
            self.device = context().device
            for clone in self.clones.values():
                clone.to(self.device)
        arguments = (
            data
            if type(data) in (tuple, list)
            else (data,)
            if isinstance(data, Tensor)
            else predictions_and_targets("Metric", data)
        )
        is_causal = self.node is not None and self.node.labels()[1] and getattr(arguments[-1], "ndim", 0) == 2
        aligned = tuple(each.contiguous() for each in shifted(*arguments)) if is_causal else arguments
        probabilities = self._with_probabilities(*aligned) if self._classifiers else aligned
        for name, clone in self.clones.items():
            clone.update(
                *(probabilities if name in self._classifiers else aligned if name in self._unaltered else arguments)
            )

    def _with_probabilities(self, *arguments: Any) -> tuple[Any, ...]:
        """torchmetrics decides for each batch anew whether it holds logits, and is wrong where all lie in 0 to 1."""
        node = self.node
        if node is None or len(arguments) != 2 or not all(isinstance(each, Tensor) for each in arguments):
            return arguments
        scores, targets = arguments
        if not scores.is_floating_point():
            return arguments
        if node.scores() is None:
            node.has_seen_logits = bool(((scores < 0) | (scores > 1)).any())
            if node.has_seen_logits and self._took_for_probabilities:
                raise PipelineError(
                    f"{short_repr(self.given)} gets logits, and took those of the first batches for probabilities.",
                    "Pass criterion=, or give the metric probabilities.",
                )
            self._took_for_probabilities = True
        if node.scores() != "logits":
            return arguments
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))  # 16 bits would make ties
        return scores.softmax(1) if scores.ndim > targets.ndim and scores.shape[1] > 1 else scores.sigmoid(), targets

    def merge(self, other: Any) -> None:
        self.others += [[dict(part.metric_state) for part in other._parts()], *other.others]

    def calculate(self) -> Any:
        for index, part in enumerate(self._parts()):
            for name, reduce in part._reductions.items():
                shares = [getattr(part, name), *(states[index][name] for states in self.others)]
                shares = to_device(shares, part.device)
                if isinstance(shares[0], list):
                    setattr(part, name, [item for share in shares for item in share])
                elif self.others:
                    setattr(part, name, torch.stack(shares) if reduce is None else reduce(torch.stack(shares)))
                else:
                    setattr(part, name, shares[0])
            part._update_count = max(part._update_count, 1)
        if None in self.clones:
            return self.clones[None].compute()
        collection = self.given.clone()  # it knows how to name its members' results
        for name, clone in self.clones.items():
            collection[name] = clone
        return collection.compute()

    def state_dict(self) -> dict[str, Any]:
        packed = list(map(_packed, self._parts()))
        blocks = [each for each, _ in packed]
        own = [each for _, each in packed]
        learned = list(map(_learned, self._parts(), self._blank))
        return {"own": own, "blocks": blocks, "others": self.others, "learned": learned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, values in zip(self._parts(), state["own"], strict=True):
            for name, value in snapshot(values).items():
                if name not in part._defaults:
                    part.add_state(name, [] if isinstance(value, list) else torch.zeros_like(value))
                setattr(part, name, value)
        for part, packed in zip(self._parts(), state["blocks"]):
            for name, blocks in packed.items():
                setattr(part, name, Blocks.unpacked(blocks, getattr(part, name)))
        for part, learned in zip(self._parts(), state["learned"]):
            for name, reduction in learned["reductions"].items():
                value = getattr(part, name)
                part.add_state(name, part._defaults[name], reduction)
                setattr(part, name, value)
            vars(part).update(snapshot(learned["attributes"]))
        self.others = list(state["others"])


def _classifies(metric: Any) -> bool:
    """Whether a metric is one of torchmetrics' own for classification, or wraps one."""
    modules = (type(part).update.__module__ for part in metric.modules() if hasattr(type(part), "update"))
    return _is_unaltered(metric) and any(name.startswith("torchmetrics.classification.") for name in modules)


def _is_unaltered(metric: Any) -> bool:
    """Whether no code of the user's gets the metric's inputs first, as in a subclass or a LambdaInputTransformer."""
    parts = [part for part in metric.modules() if hasattr(part, "metric_state")]
    is_torchmetrics = all(type(part).update.__module__.startswith("torchmetrics.") for part in parts)
    return is_torchmetrics and not any(hasattr(part, "transform_pred") for part in parts)


def _packed(metric: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The blocks of a metric's lists, which grow with each batch, and the rest of its state."""
    blocks, rest = {}, dict(metric.metric_state)
    for name, value in rest.items():
        if isinstance(value, list):
            growing = value if isinstance(value, Blocks) else Blocks(value)
            setattr(metric, name, growing)
            blocks[name], rest[name] = growing.packed(type(metric).__name__)
    return blocks, rest


def _learned(metric: Any, blank: dict[str, Any]) -> dict[str, Any]:
    """What a metric has set up since it was ``blank``, such as the number of classes that its first batch showed."""
    known = {*metric._defaults, "_device"}
    assigned = {name: value for name, value in assigned_since(metric, blank).items() if name not in known}
    # torchmetrics turns the name of a reduction, such as "sum", into its function `dim_zero_sum`.
    names = {name: getattr(reduce, "__name__", "") for name, reduce in metric._reductions.items() if name not in blank}
    reductions = {name: own.removeprefix("dim_zero_") for name, own in names.items() if own.startswith("dim_zero_")}
    return {"attributes": storable_part(assigned), "reductions": reductions}
