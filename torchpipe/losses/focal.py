"""Focal losses: cross entropy that counts for less where the model is already right."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchpipe.utils.batches import IGNORED
from torchpipe.utils.errors import one_of

Reduction = Literal["mean", "sum", "none"]


def at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _Focal(nn.Module):
    __takes_logits__ = True

    def __init__(self, gamma: float, reduction: Reduction) -> None:
        super().__init__()
        if not gamma >= 0:
            raise ValueError(f"gamma must be at least 0, which is plain cross entropy, not {gamma}.")
        self.gamma, self.reduction = gamma, one_of("reduction", reduction, "mean", "sum", "none")


class BinaryFocal(_Focal):
    """``-alpha y (1 - p)^gamma log(p) - (1 - alpha) (1 - y) p^gamma log(1 - p)``, where ``p = sigmoid(logit)``.

    Logits and targets have one shape, so it serves multi-label problems and masks too. Targets lie from 0 to 1.

    Args:
        gamma: How much less the easy cases count. 0 is ``BCEWithLogitsLoss``.
        alpha: The weight of positives, from 0 to 1. With None both terms have weight 1.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    def __init__(self, gamma: float = 2.0, alpha: float | None = None, *, reduction: Reduction = "mean") -> None:
        super().__init__(gamma, reduction)
        if alpha is not None and not 0 <= alpha <= 1:
            raise ValueError(f"alpha is the weight of positives, from 0 to 1, not {alpha}.")
        self.alpha = alpha

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if logits.shape != targets.shape:
            raise ValueError(
                f"Logits of shape {tuple(logits.shape)} need targets of that shape, not {tuple(targets.shape)}. "
                "Squeeze one of them, or use MulticlassFocal for class indices."
            )
        logits = at_least_float32(logits)
        targets = targets.to(logits.dtype)
        log_yes, log_no = F.logsigmoid(logits), F.logsigmoid(-logits)
        # Powers are taken in log space: for gamma below 1, 0 ** gamma has an infinite gradient.
        positive = -targets * (self.gamma * log_no).exp() * log_yes
        negative = (targets - 1) * (self.gamma * log_yes).exp() * log_no
        each = positive + negative if self.alpha is None else self.alpha * positive + (1 - self.alpha) * negative
        return each if self.reduction == "none" else each.sum() if self.reduction == "sum" else each.mean()


class MulticlassFocal(_Focal):
    """``-weight[y] (1 - p)^gamma log(p)``, where ``p`` is the softmax probability of the target class ``y``.

    Logits are ``(N, C)`` or ``(N, C, ...)`` and targets are class indices, as for ``CrossEntropyLoss``.

    Args:
        gamma: How much less the easy cases count. 0 is ``CrossEntropyLoss``.
        weight: A weight for each class. The mean divides by the targets' total weight.
        ignore_index: Targets of this value count for nothing.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    weight: Tensor | None
    __weighs_like__ = nn.CrossEntropyLoss

    def __init__(
        self,
        gamma: float = 2.0,
        weight: Tensor | Sequence[float] | None = None,
        *,
        ignore_index: int = IGNORED,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(gamma, reduction)
        self.ignore_index = ignore_index
        self.register_buffer("weight", None if weight is None else at_least_float32(torch.as_tensor(weight)))

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            raise TypeError("MulticlassFocal takes class indices. Use targets.long(), or argmax for one-hot rows.")
        if self.weight is not None and self.weight.shape != logits.shape[1:2]:
            raise ValueError(f"weight has shape {tuple(self.weight.shape)}, and there are {logits.shape[1]} classes.")
        targets = targets.long()
        entropy = F.cross_entropy(at_least_float32(logits), targets, ignore_index=self.ignore_index, reduction="none")
        # For gamma below 1, 0 ** gamma has an infinite gradient.
        doubt = (-torch.expm1(-entropy)).clamp(min=torch.finfo(entropy.dtype).tiny)
        counted = targets != self.ignore_index
        weights = counted if self.weight is None else self.weight[targets * counted] * counted
        each: Tensor = weights * doubt**self.gamma * entropy
        if self.reduction == "none":
            return each
        return each.sum() if self.reduction == "sum" else each.sum() / weights.sum()
