"""Metrics that are exact over a pass, from ``(predictions, targets)``."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpipe.accumulators import Collect, CollectingPlace
from torchpipe.base.batches import IGNORED, why_no_targets
from torchpipe.base.blocks import Blocks
from torchpipe.base.codec import storable_part
from torchpipe.base.errors import PipelineError, one_of, warn, whole_number
from torchpipe.base.nested import snapshot, tensors, to_device
from torchpipe.base.spelling import spell
from torchpipe.core.accumulator import A, Accumulator, AccumulatorPlace
from torchpipe.core.context import context
from torchpipe.core.operation import is_torchmetric
from torchpipe.core.place import Place, assigned_since
from torchpipe.pytorch.gradients import Detach
from torchpipe.steps import RunningStep
from torchpipe.weighing import is_counted

__all__ = ["Accuracy", "Metric"]

_ENOUGH_TO_TELL = 20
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
        raise PipelineError(f"{owner} got no targets.", repair, in_recipe=f"metrics= needs targets. {repair}")
    return data[0], data[1]


class _MetricOfStep(AccumulatorPlace[A]):
    """Knows the Step whose predictions and targets it gets unaltered, if there is one."""

    step: RunningStep | None = None
    has_warned = False

    def check(self) -> None:
        super().check()
        path = [place for place in self.upstream() if not isinstance(place.op, Detach)]
        if path and path[0].selects in _PAIRS:
            del path[0]
        if path and isinstance(path[0], RunningStep) and not self.gathered:
            self.step = path[0]
            self.step.is_weighed = True  # which shows whether its model shifts the labels

    def labels(self) -> tuple[int, bool]:
        """The label to ignore, and whether each position predicts the next one's."""
        return (IGNORED, False) if self.step is None else self.step.labels()

    def warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn(message)


class Accuracy(Accumulator):
    """The share of right predictions over the pass, from logits.

    Logits with one more dimension than the targets are multi-class. Their classes lie last, ``(N, T, C)``, or second,
    ``(N, C, H, W)``. Logits of the targets' own shape, or with one column, are binary; but where the targets sum to 1
    along either of those dimensions, as one-hot and mixup targets do, the highest entry is the class.

    Targets of -100 are ignored. Any other that is no class counts as wrong, with a warning.

    Args:
        topk: A multi-class prediction is right if the target is among its ``topk`` highest logits.
        threshold: A binary prediction is 1 where the logit is above this.
        ignore_index: A further target to ignore. By default that of the Step's criterion, if it gets that Step's pair.
        shift: Compare each position's logits with the next position's target, as a causal language model does. By
            default that goes by the Step's model, if it gets that Step's pair.
    """

    __place__: "_MetricOfStep[Accuracy] | None" = None
    ignore_index: int | None = None
    shift: bool | None = None
    # Checkpoints of format 1 lack these two.
    strays: Any = 0
    along_last: Any = 0

    def __init__(
        self, topk: int = 1, threshold: float = 0.0, ignore_index: int | None = None, shift: bool | None = None
    ) -> None:
        self.topk = whole_number("topk", topk)
        self.threshold = threshold
        self.ignore_index = None if ignore_index is None else whole_number("ignore_index", ignore_index, -(2**63))
        self.shift = one_of("shift", shift, None, True, False)

    def reset(self) -> None:
        self.right: Any = 0
        self.total: Any = 0
        self.strays = 0
        self.class_dim: int | None = None
        # For logits of the targets' shape, only the whole pass tells what they are. These are device-side counts of:
        # rows, rows whose highest target is right, rows that are no distribution, and logits outside 0 to 1.
        self.evidence: Any = 0
        self.along_last = 0  # the same with the classes last, for more than two dimensions

    def forward(self, data: Any) -> None:
        logits, targets = _pair("Accuracy", data)
        if not isinstance(logits, Tensor):
            got = f"a mapping with the keys {list(logits)}" if isinstance(logits, Mapping) else spell(logits)
            raise PipelineError(
                f"Accuracy takes one tensor of logits, and the model gives {got}.",
                "Have the model, or a step of your own, give the tensor that is to be measured.",
            )
        ignore_index, shift = (IGNORED, False) if self.__place__ is None else self.__place__.labels()
        ignore_index = ignore_index if self.ignore_index is None else self.ignore_index
        if self.shift or (shift and self.shift is None and targets.ndim == 2):
            logits, targets = _shifted(logits, targets)
        if logits.numel() == targets.numel():
            right, is_stray = self._binary(logits.reshape(targets.shape), targets)
        else:
            if targets.ndim == logits.ndim and 1 in (targets.shape[1], targets.shape[-1]):
                targets = targets.squeeze(1 if targets.shape[1] == 1 else -1)
            dim = self._classes(logits, targets)
            right = self._among_best(logits, targets, dim)
            is_stray = (targets < 0) | (targets.long() >= logits.shape[dim])
        counted = is_counted(targets, IGNORED)
        if ignore_index != IGNORED:
            counted &= is_counted(targets, ignore_index)
        self.right = self.right + (right & counted).sum()
        self.total = self.total + counted.sum()
        if is_stray is not None:
            self.strays = self.strays + (is_stray & counted).sum()

    def _binary(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """Where it is right, and where the target is no class."""
        if not logits.is_floating_point():
            return logits == targets, None
        self.evidence = self.evidence + self._evidence(logits, targets, 1)
        if logits.ndim > 2:
            self.along_last = self.along_last + self._evidence(logits, targets, -1)
        is_stray = targets > 1
        return ((logits > self.threshold) == (targets > 0.5)) & ~logits.isnan() & ~is_stray, is_stray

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
        step = None if self.__place__ is None else self.__place__.step
        if last == second and step is not None and step.has_classes_second:
            return 1
        return self.class_dim or (1 if logits.ndim > 3 else -1)

    def merge(self, other: Any) -> None:
        for name in ("right", "total", "strays", "evidence", "along_last"):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def calculate(self) -> float:
        readings = [each.tolist() for each in (self.evidence, self.along_last) if isinstance(each, Tensor)]
        for rows, right, improper, _ in readings:
            if rows and not improper:
                return float(right / rows)
        if readings and not readings[0][3] and self.threshold == 0 and self.total >= _ENOUGH_TO_TELL:
            warn("All of Accuracy's inputs lay between 0 and 1. If they are probabilities, write threshold=0.5.")
        if strays := int(self.strays):
            (warn if self.__place__ is None else self.__place__.warn_once)(
                f"{strays} of Accuracy's {int(self.total)} targets are no class of the logits, and count as wrong. "
                "If they mark what has no label, write Accuracy(ignore_index=...)."
            )
        return int(self.right) / int(self.total) if self.total else math.nan

    def __make_place__(self) -> Place[Any]:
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
            run once, on the whole pass, joined on the CPU. Ragged batches are padded: class indices with -100, or the
            ``ignore_index`` of the Step's criterion, scores with 0, and other targets with NaN.

    Example::

        errors = tp.Metric(lambda logits, targets: (logits.argmax(1) != targets).sum())
        chain = step ** tp.Select("predictions", "targets") ** errors ** tp.Log("errors")
    """

    __place__: "_MetricPlace | None" = None

    def __init__(self, m: Any) -> None:
        if isinstance(m, type) or not callable(m):
            raise PipelineError(
                f"Metric needs a torchmetrics object or f(predictions, targets), not {spell(m)}.",
                in_recipe="A metric is an instance, such as tp.Accuracy(), or a function f(predictions, targets), "
                f"not {spell(m)}.",
            )
        self.metric = m

    def reset(self) -> None:
        is_streamed = is_torchmetric(self.metric)
        self._gatherer = _Streamed(self.metric) if is_streamed else _Whole(self.metric, self.__place__)
        self._gatherer.reset()

    def forward(self, data: Any) -> None:
        self._gatherer.forward(data)

    def merge(self, other: Any) -> None:
        self._gatherer.merge(other._gatherer)

    def calculate(self) -> Any:
        return self._gatherer.calculate()

    def __make_place__(self) -> Place[Any]:
        return _MetricPlace(self)


class _MetricPlace(_MetricOfStep[Metric], CollectingPlace[Metric]):
    """Stores the gatherer's state, and beside it whatever a subclass assigns."""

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
    __place__: _MetricPlace | None

    def __init__(self, fn: Any, place: _MetricPlace | None) -> None:
        self.fn = fn
        self.__place__ = place

    def forward(self, data: Any) -> None:
        super().forward(_pair("Metric", data))

    def calculate(self) -> Any:
        ignore_index = IGNORED if self.__place__ is None else self.__place__.labels()[0]
        padded = []

        def for_targets(tensor: Tensor) -> float:
            padded.append(math.nan if tensor.is_floating_point() else ignore_index)
            return padded[-1]

        predictions = self._joined(
            lambda pair: pair[0], lambda tensor: 0 if tensor.is_floating_point() else ignore_index
        )
        targets = self._joined(lambda pair: pair[1], for_targets)
        if padded and not any((own == padded[0]).any() for *_, pair in self.batches for own in tensors(pair[1])):
            (warn if self.__place__ is None else self.__place__.warn_once)(
                f"The batches for {spell(self.fn)} differ in shape, so their targets are padded with {padded[0]}, "
                "which the data does not use. Have the function leave those entries out, or give the data one shape."
            )
        if isinstance(predictions, Tensor) and predictions.dtype == torch.bfloat16:
            predictions = predictions.float()  # NumPy has no such type
        try:
            return self.fn(predictions, targets)
        except ValueError as error:
            if not isinstance(targets, Tensor) or len(targets.unique()) > 1:
                raise
            warn(f"{spell(self.fn)} is undefined for a pass whose targets are all alike, so it is NaN: {error}")
            return math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.batches, "on_cpu": self.on_cpu, "device_bytes": self.device_bytes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        self.on_cpu = state["on_cpu"]
        self.device_bytes = state["device_bytes"]


class _Streamed(Accumulator):
    """A torchmetrics object. Its own ``state_dict`` is empty, so its states are saved and merged by name."""

    def __init__(self, metric: Any) -> None:
        self.given = metric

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
        for clone in self.clones.values():
            clone.update(*arguments)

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
