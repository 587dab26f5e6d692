"""Learning from another model's outputs."""

from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchpipe.core.context import running_scope
from torchpipe.losses.combined import Criterion, added, checked, reduction_of
from torchpipe.losses.focal import at_least_float32
from torchpipe.models.calling import logits_of
from torchpipe.ops.item_counts import hugging_face_model, is_causal
from torchpipe.ops.steps import call_criterion, call_module
from torchpipe.utils.batches import IGNORED
from torchpipe.utils.nested import tensors


class Distillation(nn.Module):
    """``weight * T² * KL(teacher || student) + (1 - weight) * criterion(predictions, targets)``.

    Inside a Step the teacher runs on the Step's batch. Elsewhere, call ``loss(predictions, targets, inputs)``.
    The divergence is a mean over the samples, tokens or pixels whose target is not -100. Where the targets are the
    input's own tokens, as for a causal language model, it covers the positions that predict them. One logit is a binary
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

    __needs_no_targets__ = __takes_logits__ = True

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
        running = running_scope()
        if inputs is None and running is None:
            raise TypeError("Outside a Step the teacher needs its inputs. Call loss(predictions, targets, inputs).")
        with torch.no_grad():
            if isinstance(inputs, tuple):
                output = self.teacher(*inputs)
            else:
                inputs = running.sample if inputs is None and running is not None else inputs
                output = call_module(self.teacher, inputs, own_loss=False)
        logits = logits_of(predictions)
        parts = {"distillation": self._divergence(logits, logits_of(output), self._mask(inputs, targets))}
        if self.criterion is not None:
            if targets is None:
                raise ValueError("This batch has no targets for the criterion. For unlabelled data, pass none.")
            parts["task"] = call_criterion(self.criterion, logits, targets)
        return parts

    def total(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The weighted sum of what :meth:`parts` gave."""
        if "task" not in parts:
            return parts["distillation"]
        return added([self.weight * parts["distillation"], (1 - self.weight) * parts["task"]])

    def forward(self, predictions: Any, targets: Any = None, inputs: Any = None) -> Tensor:
        return self.total(self.parts(predictions, targets, inputs))

    def _mask(self, inputs: Any, targets: Any) -> Tensor | None:
        """The positions whose predictions count."""
        if not isinstance(targets, Tensor) or not targets.dtype.is_signed:
            return None
        counted = targets != IGNORED
        tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else next(iter(tensors(inputs)), None)
        may_be_causal = is_causal(self.teacher) or hugging_face_model(self.teacher) is None
        if not may_be_causal or targets.ndim != 2 or tokens is None or tokens.shape != targets.shape:
            return counted
        are_inputs = ((targets == tokens) | ~counted).all()  # or else the data has shifted them already
        return torch.where(are_inputs, F.pad(counted[:, 1:], (0, 1)), counted)

    def _divergence(self, student: Tensor, teacher: Tensor, counted: Tensor | None) -> Tensor:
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
        if counted is not None and counted.shape == each.shape:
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
