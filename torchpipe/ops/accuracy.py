"""Accuracy, and how a metric learns from the Step which labels count and whether predictions are logits."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.context import context
from torchpipe.core.node import Node, upstream
from torchpipe.core.traits import Traits
from torchpipe.ops.accumulators import A, Accumulator, AccumulatorNode
from torchpipe.ops.criteria import Scores
from torchpipe.ops.steps import StepNode, steps_among
from torchpipe.utils.batches import IGNORED, is_counted, why_no_targets
from torchpipe.utils.errors import PipelineError, one_of, whole_number
from torchpipe.utils.reprs import short_repr

_MOST_WAITING = 8  # batches
_LARGEST_WAITING = 1 << 13  # logits of one batch
_PAIRS = (("predictions", "targets"), (1, 2))


def predictions_and_targets(owner: str, data: Any) -> tuple[Any, Any]:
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


class MetricOfStepNode(AccumulatorNode[A]):
    """The node of a metric. It knows the Step whose predictions and targets it gets unaltered, if there is one.

    Attributes:
        has_seen_logits: Some prediction has lain outside 0 to 1.
    """

    step: StepNode | None = None
    has_seen_logits = False

    def check(self) -> None:
        super().check()
        # Detach alters no value.
        path = [node for node in upstream(self) if not (node.traits.cuts_graph and node.traits.keeps_values)]
        if path and path[0].traits.selects in _PAIRS:
            del path[0]
        if (steps := steps_among(path[:1])) and not self.is_reduced:
            self.step = steps[0]
            self.step.counts_items = True  # which shows whether its model shifts the labels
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
    """The fraction of right predictions over the pass, from logits.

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
            default the Step's model decides, if it gets that Step's pair.
    """

    __node__: "MetricOfStepNode[Accuracy] | None" = None
    traits = Traits(is_opaque=False, capturable=True)
    __reads_scores__ = higher_is_better = True
    ignore_index: int | None = None
    shift: bool | None = None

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
        self.strays: Any = 0
        self.below_one: Any = 0  # how many binary targets are negative, and how many are 0
        self.gain_at_half: Any = 0  # how many more binary predictions are right if they are probabilities
        self.class_dim: int | None = None
        # Counting takes a dozen calls into torch, so small batches on the CPU are counted together.
        self.waiting: list[tuple[Tensor, Tensor]] = []
        # For logits of the targets' shape, only the whole pass tells what they are. These are device-side counts of:
        # rows, rows whose highest target is right, rows that are no distribution, and logits outside 0 to 1.
        self.evidence: Any = 0
        self.along_last: Any = 0  # the same with the classes last, for more than two dimensions

    def forward(self, data: Any) -> None:
        logits, targets = predictions_and_targets("Accuracy", data)
        if not isinstance(logits, Tensor):
            got = f"a mapping with the keys {list(logits)}" if isinstance(logits, Mapping) else short_repr(logits)
            raise PipelineError(
                f"Accuracy takes one tensor of logits, and the model gives {got}.",
                "Have the model, or a step of your own, give the tensor that is to be measured.",
            )
        if not self._can_wait(logits, targets):
            self._count(logits, targets)
            return
        if self.waiting and (len(self.waiting) == _MOST_WAITING or self.waiting[0][0].shape[1] != logits.shape[1]):
            self._count_waiting()
        self.waiting.append((logits.clone(), targets.clone()))

    def _can_wait(self, logits: Tensor, targets: Any) -> bool:
        node = self.__node__
        if node is None or not node.traits.capturable or node.scope.queue is not None or self.shift:
            return False
        is_small = logits.is_cpu and logits.ndim == 2 and logits.numel() <= _LARGEST_WAITING
        return is_small and type(targets) is Tensor and targets.is_cpu and targets.shape == logits.shape[:1]

    def _count_waiting(self) -> None:
        waiting, self.waiting = self.waiting, []
        if waiting:
            self._count(*map(torch.cat, zip(*waiting)))

    def _count(self, logits: Tensor, targets: Tensor) -> None:
        ignore_index, shift = (IGNORED, False) if self.__node__ is None else self.__node__.labels()
        ignore_index = ignore_index if self.ignore_index is None else self.ignore_index
        if self.shift or (shift and self.shift is None and targets.ndim == 2):
            logits, targets = shifted(logits, targets)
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
        """Masks of the right predictions, and of the targets that are no class."""
        if not logits.is_floating_point():
            return logits == targets, None
        self.evidence = self.evidence + self._evidence(logits, targets, 1)
        if logits.ndim > 2:
            self.along_last = self.along_last + self._evidence(logits, targets, -1)
        is_stray = targets > 1
        self.below_one = self.below_one + torch.stack(
            [((targets < 0) & counted).sum(), ((targets == 0) & counted).sum()]
        )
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
        self._count_waiting()
        other._count_waiting()
        for name in ("right", "total", "strays", "below_one", "gain_at_half", "evidence", "along_last"):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def calculate(self) -> float:
        self._count_waiting()
        readings = [each.tolist() for each in (self.evidence, self.along_last) if isinstance(each, Tensor)]
        for rows, right, improper, _ in readings:
            if rows and not improper:
                return float(right / rows)
        negatives, zeros = self.below_one.tolist() if isinstance(self.below_one, Tensor) else (0, 0)
        if strays := int(self.strays) + (negatives if zeros else 0):  # -1 and 1 alone are two classes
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
        return MetricOfStepNode(self)


def shifted(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's logits, ``(N, T, C)`` or ``(N, C, T)``, and the next position's target."""
    length = targets.shape[-1]
    if logits.ndim > targets.ndim and logits.shape[-2] != length == logits.shape[-1]:
        return logits[..., :-1], targets[..., 1:]
    time = targets.ndim - 1
    if logits.shape[time] > length:  # prompt tuning's virtual tokens come first, and the last predicts the first label
        return logits.narrow(time, logits.shape[time] - length - 1, length), targets
    return logits.narrow(time, 0, logits.shape[time] - 1), targets[..., 1:]
