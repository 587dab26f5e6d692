"""Learning from another model's outputs."""

from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchpipe.base.batches import IGNORED
from torchpipe.core.context import running_scope
from torchpipe.losses.combined import Criterion, added, checked, reduction_of
from torchpipe.losses.focal import at_least_float32
from torchpipe.models.calling import arguments, batch_arguments, logits_of


class Distillation(nn.Module):
    """``weight * T² * KL(teacher || student) + (1 - weight) * criterion(predictions, targets)``.

    Inside a Step the teacher runs on the Step's batch. Elsewhere, call ``loss(predictions, targets, inputs)``.
    The divergence is a mean over the samples, tokens or pixels whose target is not -100. One logit is a binary
    prediction. :func:`torchpipe.fit` logs the two terms as ``loss/distillation`` and ``loss/task``.

    Args:
        teacher: It is frozen, stays in eval mode, and moves with the loss.
        criterion: The loss on the true targets. With None there is only the teacher's term, at full weight.
        temperature: What the student's logits are divided by.
        teacher_temperature: The same for the teacher's. The default is ``temperature``.
        weight: The share of the teacher's term, from 0 to 1.
        rescale: Whether to multiply by T², which keeps the gradient's size as T changes. T is the two temperatures'
            mean.
        dim: The dimension of the classes, for logits with more than two: 1 for images, -1 for tokens.
    """

    def __init__(
        self,
        teacher: nn.Module,
        criterion: Criterion | None = None,
        *,
        temperature: float = 4.0,
        teacher_temperature: float | None = None,
        weight: float = 0.5,
        rescale: bool = True,
        dim: int | None = None,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.teacher_temperature = temperature if teacher_temperature is None else teacher_temperature
        if not (self.temperature > 0 and self.teacher_temperature > 0):
            raise ValueError(f"Temperatures must be above 0, not {temperature} and {self.teacher_temperature}.")
        if not 0 <= weight <= 1:
            raise ValueError(f"weight is the teacher's share of the loss, from 0 to 1, not {weight}.")
        self.criterion = None if criterion is None else checked(criterion)
        self.weight, self.rescale, self.dim, self.reduction = weight, rescale, dim, reduction_of(criterion)
        self.teacher = teacher.eval().requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def parts(self, predictions: Any, targets: Any = None, inputs: Any = None) -> dict[str, Tensor]:
        """The terms ``distillation``, with its T², and ``task``, both unweighted."""
        if inputs is not None:
            args, kwargs = arguments(inputs)
        elif (running := running_scope()) is not None:
            args, kwargs = batch_arguments(running.sample)
        else:
            raise TypeError("Outside a Step the teacher needs its inputs. Call loss(predictions, targets, inputs).")
        with torch.no_grad():
            taught = logits_of(self.teacher(*args, **kwargs))
        logits = logits_of(predictions)
        parts = {"distillation": self._divergence(logits, taught, targets)}
        if self.criterion is not None:
            if targets is None:
                raise ValueError("This batch has no targets for the criterion. For unlabelled data, pass none.")
            parts["task"] = self.criterion(logits, targets)
        return parts

    def total(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The weighted sum of what :meth:`parts` gave."""
        if "task" not in parts:
            return parts["distillation"]
        return added([self.weight * parts["distillation"], (1 - self.weight) * parts["task"]])

    def forward(self, predictions: Any, targets: Any = None, inputs: Any = None) -> Tensor:
        return self.total(self.parts(predictions, targets, inputs))

    def _divergence(self, student: Tensor, teacher: Tensor, targets: Any) -> Tensor:
        if student.shape != teacher.shape:
            raise ValueError(
                f"The student's logits have shape {tuple(student.shape)} and the teacher's {tuple(teacher.shape)}. "
                "They must predict the same classes."
            )
        learnt = self._log_probabilities(student, self.temperature)
        wanted = self._log_probabilities(teacher, self.teacher_temperature)
        # A class that the teacher masks with -inf would give 0 * inf.
        each = (wanted.exp() * torch.where(wanted.isneginf(), 0, wanted - learnt)).sum(-1)
        count: Any = each.numel()
        if isinstance(targets, Tensor) and targets.shape == each.shape and targets.dtype.is_signed:
            counted = targets != IGNORED
            each, count = torch.where(counted, each, 0), counted.sum().clamp(min=1)
        factor = ((self.temperature + self.teacher_temperature) / 2) ** 2 if self.rescale else 1
        divergence: Tensor = factor * (each.sum() if self.reduction == "sum" else each.sum() / count)
        return divergence

    def _log_probabilities(self, logits: Tensor, temperature: float) -> Tensor:
        """With the classes last."""
        if self.dim is None and logits.ndim > 2:
            raise ValueError(
                f"Which dimension of logits of shape {tuple(logits.shape)} holds the classes? "
                "Give Distillation dim=1 for images, or dim=-1 for tokens."
            )
        logits = logits.unsqueeze(-1) if logits.ndim == 1 else logits.movedim(self.dim or -1, -1)
        if logits.shape[-1] == 1:  # a softmax over one class is always 1
            logits = F.pad(logits, (1, 0))
        return F.log_softmax(at_least_float32(logits) / temperature, -1)
