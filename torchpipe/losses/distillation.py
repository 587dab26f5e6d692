"""Knowledge distillation: train a student on a teacher model's outputs."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchpipe.core.context import running_scope
from torchpipe.losses.combined import Criterion, checked_criterion, reduction_of
from torchpipe.losses.focal import at_least_float32
from torchpipe.ops.labels import probed_label_use
from torchpipe.ops.steps import call_criterion, call_module, field_of
from torchpipe.utils.batches import IGNORED
from torchpipe.utils.devices import device_of
from torchpipe.utils.nested import tensors


class Distillation(nn.Module):
    """``weight * T² * KL(teacher || student) + (1 - weight) * criterion(predictions, targets)``.

    Inside a Step the teacher runs on the Step's batch. Elsewhere, call ``loss(predictions, targets, inputs)``.
    The KL divergence is averaged over the samples, tokens or pixels whose target is not -100. If the targets are the
    input tokens, as for a causal language model, it covers the positions that predict them. A single logit is read as a
    binary prediction. :func:`torchpipe.fit` logs the two terms as ``loss/distillation`` and ``loss/task``.

    Args:
        teacher: The teacher model. It is frozen, stays in eval mode, and moves to the device of this loss.
        criterion: The loss on the true targets. With None there is only the teacher's term, at full weight.
        temperature: The divisor of the student's logits.
        teacher_temperature: The divisor of the teacher's logits. The default is ``temperature``.
        weight: The weight of the teacher's term, from 0 to 1.
        rescale: Multiply by T², so that the gradient's size does not depend on T, the mean of the two temperatures.
        dim: The class dimension of logits that have more than two dimensions: 1 for images, -1 for tokens.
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
            raise ValueError(f"weight is the teacher's fraction of the loss, from 0 to 1, not {weight}.")
        self.criterion = None if criterion is None else checked_criterion(criterion)
        self.weight, self.rescale, self.dim, self.reduction = weight, rescale, dim, reduction_of(criterion)
        self.teacher = teacher.eval().requires_grad_(False)
        self._may_be_causal  # noqa: B018 (found now, since compile=True cannot trace that)

    @functools.cached_property
    def _may_be_causal(self) -> bool:
        use = probed_label_use(self.teacher, device_of(self.teacher) or torch.device("cpu"))
        return use is None or use.shifts

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def parts(self, predictions: Any, targets: Any = None, inputs: Any = None) -> dict[str, Tensor]:
        """Compute the terms ``distillation``, which includes T², and ``task``, both unweighted."""
        scope = running_scope()
        if inputs is None and scope is None:
            raise TypeError("Outside a Step the teacher needs its inputs. Call loss(predictions, targets, inputs).")
        with torch.no_grad():
            if isinstance(inputs, tuple):
                output = self.teacher(*inputs)
            else:
                inputs = scope.sample if inputs is None and scope is not None else inputs
                output = call_module(self.teacher, inputs, own_loss=False)
        logits, teacher_logits = field_of(predictions, "logits", predictions), field_of(output, "logits", output)
        parts = {"distillation": self._divergence(logits, teacher_logits, self._counted_positions(inputs, targets))}
        if self.criterion is not None:
            if targets is None:
                raise ValueError("This batch has no targets for the criterion. For unlabelled data, omit criterion.")
            parts["task"] = call_criterion(self.criterion, logits, targets)
        return parts

    def total(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return the weighted sum of the result of :meth:`parts`."""
        if "task" not in parts:
            return parts["distillation"]
        return self.weight * parts["distillation"] + (1 - self.weight) * parts["task"]

    def forward(self, predictions: Any, targets: Any = None, inputs: Any = None) -> Tensor:
        return self.total(self.parts(predictions, targets, inputs))

    def _counted_positions(self, inputs: Any, targets: Any) -> Tensor | None:
        """A mask of the positions that enter the divergence, or None for all positions."""
        if not isinstance(targets, Tensor) or not targets.dtype.is_signed:
            return None
        counted = targets != IGNORED
        tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else next(iter(tensors(inputs)), None)
        if not self._may_be_causal or targets.ndim != 2 or tokens is None or tokens.shape != targets.shape:
            return counted
        are_unshifted = ((targets == tokens) | ~counted).all()  # False if the data has shifted the targets already
        return torch.where(are_unshifted, F.pad(counted[:, 1:], (0, 1)), counted)

    def _divergence(self, student: Tensor, teacher: Tensor, counted: Tensor | None) -> Tensor:
        if student.shape != teacher.shape:
            raise ValueError(
                f"The student's logits have shape {tuple(student.shape)} and the teacher's {tuple(teacher.shape)}. "
                "They must predict the same classes."
            )
        log_q = self._log_probabilities(student, self.temperature)
        log_p = self._log_probabilities(teacher, self.teacher_temperature)
        # A class that the teacher masks with -inf would give 0 * inf.
        losses = (log_p.exp() * torch.where(log_p.isneginf(), 0, log_p - log_q)).sum(-1)
        count: Any = losses.numel()
        if counted is not None and counted.shape == losses.shape:
            losses, count = torch.where(counted, losses, 0), counted.sum().clamp(min=1)
        factor = ((self.temperature + self.teacher_temperature) / 2) ** 2 if self.rescale else 1
        divergence: Tensor = factor * (losses.sum() if self.reduction == "sum" else losses.sum() / count)
        return divergence

    def _log_probabilities(self, logits: Tensor, temperature: float) -> Tensor:
        """The log-softmax at ``temperature``, with the class dimension moved to the end."""
        if self.dim is None and logits.ndim > 2:
            raise ValueError(
                f"Which dimension of logits of shape {tuple(logits.shape)} holds the classes? "
                "Give Distillation dim=1 for images, or dim=-1 for tokens."
            )
        logits = logits.unsqueeze(-1) if logits.ndim == 1 else logits.movedim(self.dim or -1, -1)
        if logits.shape[-1] == 1:  # a softmax over one class is always 1
            logits = F.pad(logits, (1, 0))
        return F.log_softmax(at_least_float32(logits) / temperature, -1)
