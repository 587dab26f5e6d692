"""Focal losses: cross entropy that down-weights the samples that the model already gets right."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchpipe.utils.batches import IGNORED
from torchpipe.utils.errors import one_of

Reduction = Literal["mean", "sum", "none"]


def at_least_float32(logits: Tensor) -> Tensor:
    """Upcast half precision to float32. float64 is kept."""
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

    Logits and targets have the same shape, so the loss also fits multi-label problems and masks. Targets are in [0, 1].

    Args:
        gamma: How strongly easy samples are down-weighted. 0 gives ``BCEWithLogitsLoss``.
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
        log_p, log_not_p = F.logsigmoid(logits), F.logsigmoid(-logits)
        # Powers are taken in log space: for gamma below 1, 0 ** gamma has an infinite gradient.
        positive = -targets * (self.gamma * log_not_p).exp() * log_p
        negative = (targets - 1) * (self.gamma * log_p).exp() * log_not_p
        losses = positive + negative if self.alpha is None else self.alpha * positive + (1 - self.alpha) * negative
        return losses if self.reduction == "none" else losses.sum() if self.reduction == "sum" else losses.mean()


class MulticlassFocal(_Focal):
    """``-weight[y] (1 - p)^gamma log(p)``, where ``p`` is the softmax probability of the target class ``y``.

    Logits are ``(N, C)`` or ``(N, C, ...)`` and targets are class indices, as for ``CrossEntropyLoss``.

    Args:
        gamma: How strongly easy samples are down-weighted. 0 gives ``CrossEntropyLoss``.
        weight: A weight for each class. The mean divides by the targets' total weight.
        ignore_index: Targets with this value are left out of the loss.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    weight: Tensor | None
    __takes_targets_like__ = nn.CrossEntropyLoss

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
        one_minus_p = (-torch.expm1(-entropy)).clamp(min=torch.finfo(entropy.dtype).tiny)
        counted = targets != self.ignore_index
        weights = counted if self.weight is None else self.weight[targets * counted] * counted
        losses: Tensor = weights * one_minus_p**self.gamma * entropy
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / weights.sum()
