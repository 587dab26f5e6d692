"""Metrics that are exact over a pass, from ``(predictions, targets)``."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.accumulator import A, Accumulator, AccumulatorNode
from torchpipe.core.context import context
from torchpipe.core.directions import Directions, declared_by, under_name
from torchpipe.core.node import Node, assigned_since
from torchpipe.core.operation import is_torchmetric
from torchpipe.ops.accumulators import Collect, CollectingNode
from torchpipe.ops.criteria import Scores, call_without_broadcast
from torchpipe.ops.item_counts import is_counted
from torchpipe.ops.steps import RunningStep
from torchpipe.optim.gradients import Detach
from torchpipe.state.blocks import Blocks
from torchpipe.utils.batches import IGNORED, why_no_targets
from torchpipe.utils.codec import storable_part
from torchpipe.utils.errors import PipelineError, one_of, whole_number
from torchpipe.utils.nested import snapshot, tensors, to_device
from torchpipe.utils.reprs import short_repr

_PAIRS = (("predictions", "targets"), (1, 2))


def _pair(owner: str, data: Any) -> tuple[Any, Any]:
    if hasattr(data, "predictions") and hasattr(data, "targets"):
        data = data.predictions, data.targets
    if not isinstance(data, (tuple, list)) or len(data) != 2:
        raise PipelineError(
            f"{owner} takes (predictions, targets).", 'Write tp.Select("predictions", "targets") before it.'
        )
    if data[1] is None:
        repair = why_no_targets(context().sample)
        raise PipelineError(f"{owner} got no targets.", repair)
    return data[0], data[1]


class _MetricOfStep(AccumulatorNode[A]):
    """Knows the Step whose predictions and targets it gets unaltered, if there is one.

    Attributes:
        has_seen_logits: Some prediction has lain outside 0 to 1.
    """

    step: RunningStep | None = None
    has_seen_logits = False

    def check(self) -> None:
        super().check()
        path = [node for node in self.upstream() if not isinstance(node.op, Detach)]
        if path and path[0].selects in _PAIRS:
            del path[0]
        if path and isinstance(path[0], RunningStep) and not self.is_reduced:
            self.step = path[0]
            self.step.is_weighed = True  # which shows whether its model shifts the labels
            self.step.wants_scores |= self.op.__reads_scores__  # type: ignore[attr-defined]

    def labels(self) -> tuple[int, bool]:
        """The label to ignore, and whether each position predicts the next one's."""
        return (IGNORED, False) if self.step is None else self.step.labels()

    def scores(self) -> Scores | None:
        """What the predictions are, as far as their values or the Step's loss have shown."""
        if self.has_seen_logits:
            return "logits"
        return None if self.step is None else self.step.scores


class Accuracy(Accumulator):
    """The share of right predictions over the pass, from logits.

    Logits with one more dimension than the targets are multi-class. Their classes lie last, ``(N, T, C)``, or second,
    ``(N, C, H, W)``. Logits of the targets' own shape, or with one column, are binary; but where the targets sum to 1
    along either of those dimensions, as one-hot and mixup targets do, the highest entry is the class.

    Targets of -100 are ignored, and any other that is no class is an error.

    Args:
        topk: A multi-class prediction is right if the target is among its ``topk`` highest logits.
        threshold: A binary prediction is 1 where the input is above this. By default it is 0 for logits and 0.5 for
            probabilities. The Step's loss tells which they are, and so does an input outside 0 to 1. If nothing
            does, that is an error.
        ignore_index: A further target to ignore. By default that of the Step's criterion, if it gets that Step's pair.
        shift: Compare each position's logits with the next position's target, as a causal language model does. By
            default that goes by the Step's model, if it gets that Step's pair.
    """

    __node__: "_MetricOfStep[Accuracy] | None" = None
    __reads_scores__ = higher_is_better = True
    ignore_index: int | None = None
    shift: bool | None = None
    # Older checkpoints lack these.
    gain_at_half: Any = 0
    strays: Any = 0
    along_last: Any = 0

    def __init__(
        self, topk: int = 1, threshold: float | None = None, ignore_index: int | None = None, shift: bool | None = None
    ) -> None:
        self.topk = whole_number("topk", topk)
        self.threshold = threshold
        self.ignore_index = None if ignore_index is None else whole_number("ignore_index", ignore_index, -(2**63))
        self.shift = one_of("shift", shift, None, True, False)

    def reset(self) -> None:
        self.right: Any = 0
        self.total: Any = 0
        self.strays = 0
        self.gain_at_half = 0  # how many more binary predictions are right if they are probabilities
        self.class_dim: int | None = None
        # For logits of the targets' shape, only the whole pass tells what they are. These are device-side counts of:
        # rows, rows whose highest target is right, rows that are no distribution, and logits outside 0 to 1.
        self.evidence: Any = 0
        self.along_last = 0  # the same with the classes last, for more than two dimensions

    def forward(self, data: Any) -> None:
        logits, targets = _pair("Accuracy", data)
        if not isinstance(logits, Tensor):
            got = f"a mapping with the keys {list(logits)}" if isinstance(logits, Mapping) else short_repr(logits)
            raise PipelineError(
                f"Accuracy takes one tensor of logits, and the model gives {got}.",
                "Have the model, or a step of your own, give the tensor that is to be measured.",
            )
        ignore_index, shift = (IGNORED, False) if self.__node__ is None else self.__node__.labels()
        ignore_index = ignore_index if self.ignore_index is None else self.ignore_index
        if self.shift or (shift and self.shift is None and targets.ndim == 2):
            logits, targets = _shifted(logits, targets)
        counted = is_counted(targets, IGNORED)
        if ignore_index != IGNORED:
            counted &= is_counted(targets, ignore_index)
        if logits.numel() == targets.numel():
            right, is_stray = self._binary(logits.reshape(targets.shape), targets, counted)
        else:
            if targets.ndim == logits.ndim and 1 in (targets.shape[1], targets.shape[-1]):
                targets = targets.squeeze(1 if targets.shape[1] == 1 else -1)
            dim = self._classes(logits, targets)
            right = self._among_best(logits, targets, dim)
            is_stray = (targets < 0) | (targets.long() >= logits.shape[dim])
            counted = counted.view_as(targets)
        self.right = self.right + (right & counted).sum()
        self.total = self.total + counted.sum()
        if is_stray is not None:
            self.strays = self.strays + (is_stray & counted).sum()

    def _binary(self, logits: Tensor, targets: Tensor, counted: Tensor) -> tuple[Tensor, Tensor | None]:
        """Where it is right, and where the target is no class."""
        if not logits.is_floating_point():
            return logits == targets, None
        self.evidence = self.evidence + self._evidence(logits, targets, 1)
        if logits.ndim > 2:
            self.along_last = self.along_last + self._evidence(logits, targets, -1)
        is_stray = targets > 1
        if self.threshold is None:
            changes = (logits > 0) & (logits <= 0.5) & counted
            self.gain_at_half = self.gain_at_half + (changes * torch.where(targets > 0.5, -1, 1)).sum()
        return ((logits > (self.threshold or 0)) == (targets > 0.5)) & ~logits.isnan() & ~is_stray, is_stray

    def _among_best(self, logits: Tensor, targets: Tensor, dim: int) -> Tensor:
        if self.topk == 1:
            best, guess = logits.max(dim)
            return (guess == targets) & ~best.isnan()  # a NaN logit would win, and is never right
        best, guess = logits.topk(min(self.topk, logits.shape[dim]), dim)
        return (guess == targets.unsqueeze(dim)).any(dim) & ~best.isnan().any(dim)

    def _evidence(self, logits: Tensor, targets: Tensor, dim: int) -> Tensor:
        outside = ((logits < 0) | (logits > 1)).sum()
        none = torch.zeros_like(outside)
        if logits.ndim < 2 or logits.shape[dim] == 1:
            return torch.stack([none, none, none + 1, outside])
        sums = targets.float().sum(dim)
        right = self._among_best(logits, targets.float().argmax(dim), dim).sum()
        return torch.stack([none + sums.numel(), right, ((sums - 1).abs() > 0.01).sum(), outside])

    def _classes(self, logits: Tensor, targets: Tensor) -> int:
        last = logits.shape[:-1] == targets.shape
        second = logits.shape[:1] + logits.shape[2:] == targets.shape
        if not (last or second):
            raise PipelineError(
                f"Accuracy cannot match logits of shape {tuple(logits.shape)} with targets of shape "
                f"{tuple(targets.shape)}.",
                "Give class indices, with the logits' shape less the class dimension.",
            )
        if last != second:
            self.class_dim = -1 if last else 1
        # A batch may be square by chance. torch's criteria, or else earlier batches, then say which layout this is.
        step = None if self.__node__ is None else self.__node__.step
        if last == second and step is not None and step.has_classes_second:
            return 1
        return self.class_dim or (1 if logits.ndim > 3 else -1)

    def merge(self, other: Any) -> None:
        for name in ("right", "total", "strays", "gain_at_half", "evidence", "along_last"):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def calculate(self) -> float:
        readings = [each.tolist() for each in (self.evidence, self.along_last) if isinstance(each, Tensor)]
        for rows, right, improper, _ in readings:
            if rows and not improper:
                return float(right / rows)
        if strays := int(self.strays):
            raise PipelineError(
                f"{strays} of Accuracy's {int(self.total)} targets are no class of the logits.",
                "If they mark what has no label, write Accuracy(ignore_index=...). If not, check their numbering.",
            )
        right = int(self.right)
        if readings and self._are_probabilities(any_outside=bool(readings[0][3])):
            right += int(self.gain_at_half)
        return right / int(self.total) if self.total else math.nan

    def _are_probabilities(self, any_outside: bool) -> bool:
        node = self.__node__
        if node is not None:
            node.has_seen_logits |= any_outside
        scores = "logits" if any_outside else node and node.scores()
        if scores is None and self.gain_at_half:
            raise PipelineError(
                "All of Accuracy's inputs lie between 0 and 1, and nothing shows whether they are probabilities.",
                "Write Accuracy(threshold=0.5) for probabilities, or Accuracy(threshold=0) for logits.",
            )
        return scores == "probabilities"

    def __make_node__(self) -> Node[Any]:
        return _MetricOfStep(self)


def _shifted(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's logits, ``(N, T, C)`` or ``(N, C, T)``, and the next position's target."""
    length = targets.shape[-1]
    if logits.ndim > targets.ndim and logits.shape[-2] != length == logits.shape[-1]:
        return logits[..., :-1], targets[..., 1:]
    time = targets.ndim - 1
    if logits.shape[time] > length:  # prompt tuning's virtual tokens come first, and the last predicts the first label
        return logits.narrow(time, logits.shape[time] - length - 1, length), targets
    return logits.narrow(time, 0, logits.shape[time] - 1), targets[..., 1:]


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

    Example::

        errors = tp.Metric(lambda logits, targets: (logits.argmax(1) != targets).sum())
        chain = step ** tp.Select("predictions", "targets") ** errors ** tp.Log("errors")
    """

    __node__: "_MetricNode | None" = None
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
        return is_torchmetric(self.metric) and _classifies(self.metric)

    def reset(self) -> None:
        metric, node = self.metric, self.__node__
        self._gatherer = _Streamed(metric, node) if is_torchmetric(metric) else _Whole(metric, self.pad, node)
        self._gatherer.reset()

    def forward(self, data: Any) -> None:
        self._gatherer.forward(data)

    def merge(self, other: Any) -> None:
        self._gatherer.merge(other._gatherer)

    def calculate(self) -> Any:
        return self._gatherer.calculate()

    def __make_node__(self) -> Node[Any]:
        return _MetricNode(self)


class _MetricNode(_MetricOfStep[Metric], CollectingNode[Metric]):
    """Stores the gatherer's state, and beside it whatever a subclass assigns."""

    def directions(self, incoming: Directions) -> Directions:
        metric = self.op.metric
        if type(self.op).calculate is not Metric.calculate or hasattr(self.op, "higher_is_better"):
            return declared_by(self.op)
        members = metric.items() if isinstance(metric, torch.nn.ModuleDict) else [("", metric)]
        return {path: each for name, own in members for path, each in under_name(declared_by(own), name).items()}

    def objects(self) -> dict[str, Any]:
        # The user's metric is never updated.
        return {name: value for name, value in super().objects().items() if name != "metric"}

    def attributes(self) -> dict[str, Any]:
        own = super().attributes()
        return {name: value for name, value in own.items() if name != "metric" or not is_torchmetric(value)}

    def gathered_state(self) -> Any:
        extra = {name: value for name, value in super().gathered_state().items() if name != "_gatherer"}
        return {**self.own._gatherer.state_dict(), "assigned": extra}

    def restored(self, state: Any) -> Metric:
        twin = super().restored(state.get("assigned", {}))
        twin._gatherer.load_state_dict(state)
        return twin


class _Whole(Collect):
    __node__: _MetricNode | None

    def __init__(self, fn: Any, pad: float | None, node: _MetricNode | None) -> None:
        self.fn = fn
        self.pad = pad
        self.__node__ = node

    def forward(self, data: Any) -> None:
        super().forward(_pair("Metric", data))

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
            f"The batches for {short_repr(self.fn)} differ in shape, and padding would add entries that the data lacks.",
            "Write tp.Metric(function, pad=-100), and have the function leave out the targets with that value.",
        )

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.batches, "on_cpu": self.on_cpu, "device_bytes": self.device_bytes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        self.on_cpu = state["on_cpu"]
        self.device_bytes = state["device_bytes"]


class _Streamed(Accumulator):
    """A torchmetrics object. Its own ``state_dict`` is empty, so its states are saved and merged by name."""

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

    def _parts(self) -> list[Any]:
        return [part for clone in self.clones.values() for part in clone.modules() if hasattr(part, "metric_state")]

    def forward(self, data: Any) -> None:
        if self.device is None:
            self.device = context().device
            for clone in self.clones.values():
                clone.to(self.device)
        arguments = (
            data if type(data) in (tuple, list) else (data,) if isinstance(data, Tensor) else _pair("Metric", data)
        )
        probabilities = self._with_probabilities(*arguments) if self._classifiers else arguments
        for name, clone in self.clones.items():
            clone.update(*(probabilities if name in self._classifiers else arguments))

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
                    "Give the Step the criterion, or give the metric probabilities.",
                )
            self._took_for_probabilities = True
        if node.scores() != "logits":
            return arguments
        return scores.softmax(1) if scores.ndim > targets.ndim else scores.sigmoid(), targets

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
        for part, packed in zip(self._parts(), state.get("blocks", ())):
            for name, blocks in packed.items():
                setattr(part, name, Blocks.unpacked(blocks, getattr(part, name)))
        for part, learned in zip(self._parts(), state.get("learned", ())):
            for name, reduction in learned["reductions"].items():
                value = getattr(part, name)
                part.add_state(name, part._defaults[name], reduction)
                setattr(part, name, value)
            vars(part).update(snapshot(learned["attributes"]))
        self.others = list(state["others"])


def _classifies(metric: Any) -> bool:
    """Whether a metric is one of torchmetrics' own for classification, or wraps one."""
    modules = (type(part).update.__module__ for part in metric.modules() if hasattr(type(part), "update"))
    return any(name.startswith("torchmetrics.classification.") for name in modules)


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
