"""Metrics that are exact over a pass, from ``(predictions, targets)``."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpipe.accumulators import Collect
from torchpipe.base.errors import PipelineError, warn, whole_number
from torchpipe.base.nested import snapshot, to_device
from torchpipe.base.spelling import spell
from torchpipe.core.accumulator import Accumulator, AccumulatorPlace
from torchpipe.core.context import context
from torchpipe.core.operation import is_torchmetric
from torchpipe.core.place import Place

__all__ = ["Accuracy", "Metric"]

IGNORED = -100
_ENOUGH_TO_TELL = 20


def _pair(owner: str, data: Any) -> tuple[Any, Any]:
    if hasattr(data, "predictions") and hasattr(data, "targets"):
        data = data.predictions, data.targets
    if not isinstance(data, (tuple, list)) or len(data) != 2:
        raise PipelineError(
            f"{owner} takes (predictions, targets).", 'Write tp.Select("predictions", "targets") before it.'
        )
    if data[1] is None:
        raise PipelineError(f"{owner} got no targets.", "Give it labelled batches.")
    return data[0], data[1]


class Accuracy(Accumulator):
    """The share of right predictions over the pass, from logits. Targets of -100 are ignored.

    Logits with one more dimension than the targets are multi-class. Their classes lie last, ``(N, T, C)``, or second,
    ``(N, C, H, W)``. Logits of the targets' own shape, or with one column, are binary; but where every row
    of ``(N, C)`` targets sums to 1, as one-hot and mixup targets do, its highest entry is the class.

    Args:
        topk: A multi-class prediction is right if the target is among its ``topk`` highest logits.
        threshold: A binary prediction is 1 where the logit is above this.
    """

    def __init__(self, topk: int = 1, threshold: float = 0.0) -> None:
        self.topk, self.threshold = whole_number("topk", topk), threshold

    def reset(self) -> None:
        self.right: Any = 0
        self.total: Any = 0
        self.class_dim: int | None = None
        # For logits of the targets' shape, only the whole pass tells what they are. These are device-side counts of:
        # rows, rows whose highest target is right, rows that are no distribution, and logits outside 0 to 1.
        self.evidence: Any = 0

    def forward(self, data: Any) -> None:
        logits, targets = _pair("Accuracy", data)
        if logits.numel() == targets.numel():
            logits = logits.reshape(targets.shape)
            if logits.is_floating_point():
                right = ((logits > self.threshold) == (targets > 0.5)) & ~logits.isnan()
                self.evidence = self.evidence + self._evidence(logits, targets)
            else:
                right = logits == targets
        else:
            if targets.ndim == logits.ndim and 1 in (targets.shape[1], targets.shape[-1]):
                targets = targets.squeeze(1 if targets.shape[1] == 1 else -1)
            dim = self._classes(logits, targets)
            right = self._among_best(logits, targets, dim)
        if targets.is_signed():
            counted = targets != IGNORED
            self.right, self.total = self.right + (right & counted).sum(), self.total + counted.sum()
        else:
            self.right, self.total = self.right + right.sum(), self.total + targets.numel()

    def _among_best(self, logits: Tensor, targets: Tensor, dim: int) -> Tensor:
        if self.topk == 1:
            best, guess = logits.max(dim)
            return (guess == targets) & ~best.isnan()  # a NaN logit would win, and is never right
        best, guess = logits.topk(min(self.topk, logits.shape[dim]), dim)
        return (guess == targets.unsqueeze(dim)).any(dim) & ~best.isnan().any(dim)

    def _evidence(self, logits: Tensor, targets: Tensor) -> Tensor:
        outside = ((logits < 0) | (logits > 1)).sum()
        none = torch.zeros_like(outside)
        if logits.ndim != 2 or logits.shape[1] == 1:
            return torch.stack([none, none, none + 1, outside])
        right = self._among_best(logits, targets.float().argmax(1), 1).sum()
        return torch.stack([none + len(logits), right, ((targets.float().sum(1) - 1).abs() > 0.01).sum(), outside])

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
        # A batch may be square by chance. Earlier batches then say which layout this is.
        return self.class_dim or (1 if logits.ndim > 3 else -1)

    def merge(self, other: Any) -> None:
        self.right, self.total = self.right + other.right, self.total + other.total
        self.evidence = self.evidence + other.evidence

    def calculate(self) -> float:
        if isinstance(self.evidence, Tensor):
            rows, right, improper, outside = self.evidence.tolist()
            if rows and not improper:
                return float(right / rows)
            if not outside and self.threshold == 0 and self.total >= _ENOUGH_TO_TELL:
                warn("All of Accuracy's inputs lay between 0 and 1. If they are probabilities, write threshold=0.5.")
        return int(self.right) / int(self.total) if self.total else math.nan


class Metric(Accumulator):
    """Any metric, exact over the pass, from ``(predictions, targets)``.

    Args:
        m: A torchmetrics metric or collection, which is cloned; or a function ``f(predictions, targets)``, which is
            run once, on the whole pass, joined on the CPU.
    """

    def __init__(self, m: Any) -> None:
        if isinstance(m, type) or not callable(m):
            raise PipelineError(f"Metric needs a torchmetrics object or f(predictions, targets), not {spell(m)}.")
        self.metric = m

    def reset(self) -> None:
        self._gatherer: _Streamed | _Whole = (_Streamed if is_torchmetric(self.metric) else _Whole)(self.metric)
        self._gatherer.reset()

    def forward(self, data: Any) -> None:
        self._gatherer.forward(data)

    def merge(self, other: Any) -> None:
        self._gatherer.merge(other._gatherer)

    def calculate(self) -> Any:
        return self._gatherer.calculate()

    def __make_place__(self) -> Place[Any]:
        return _MetricPlace(self)


class _MetricPlace(AccumulatorPlace[Metric]):
    """Stores the gatherer's state, and beside it whatever a subclass assigns."""

    def objects(self) -> dict[str, Any]:
        # The user's metric is never updated.
        return {name: value for name, value in super().objects().items() if name != "metric"}

    def gathered_state(self) -> Any:
        extra = {name: value for name, value in super().gathered_state().items() if name != "_gatherer"}
        return {**self.own._gatherer.state_dict(), "assigned": extra}

    def restored(self, state: Any) -> Metric:
        twin = super().restored(state.get("assigned", {}))
        twin._gatherer.load_state_dict(state)
        return twin


class _Whole(Collect):
    def __init__(self, fn: Any) -> None:
        self.fn = fn

    def forward(self, data: Any) -> None:
        super().forward(_pair("Metric", data))

    def calculate(self) -> Any:
        predictions, targets = super().calculate()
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
        named: Any = self.given if isinstance(self.given, torch.nn.ModuleDict) else {None: self.given}
        self.clones: dict[Any, Any] = {name: metric.clone() for name, metric in named.items()}
        for clone in self.clones.values():
            clone.reset()
        for part in self._parts():
            part.sync_on_compute = part._to_sync = False  # `merge` has done that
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
        self.others += [other.state_dict()["own"], *other.others]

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
        results: dict[Any, Any] = {}
        for name, clone in self.clones.items():
            value = clone.compute()
            results.update(value if isinstance(value, Mapping) and name is not None else {name: value})
        return results.get(None, results)

    def state_dict(self) -> dict[str, Any]:
        return {"own": [dict(part.metric_state) for part in self._parts()], "others": self.others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, values in zip(self._parts(), state["own"], strict=True):
            for name, value in snapshot(values).items():
                setattr(part, name, value)
        self.others = list(state["others"])
