"""What a criterion shows about predictions: whether they broadcast, and whether they are logits."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchpipe.ops.item_counts import Criterion, has_class_indices
from torchpipe.utils.batches import IGNORED
from torchpipe.utils.errors import PipelineError

Scores = Literal["logits", "probabilities"]
_OF_LOGITS = (
    *(nn.BCEWithLogitsLoss, nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiLabelSoftMarginLoss),
    *(functional.binary_cross_entropy_with_logits, functional.cross_entropy, functional.nll_loss),
)
_OF_PROBABILITIES = (nn.BCELoss, functional.binary_cross_entropy)


def squeezed_shape(tensor: Tensor) -> list[int]:
    return [length for length in tensor.shape if length != 1]


def call_without_broadcast(function: Callable[..., Any], predictions: Any, targets: Any) -> Any:
    """``function(predictions, targets)``. Raises if it compares each sample's prediction with every sample's target."""
    if not isinstance(predictions, Tensor) or not isinstance(targets, Tensor) or torch.compiler.is_compiling():
        return function(predictions, targets)
    if predictions.ndim == targets.ndim or squeezed_shape(predictions) != squeezed_shape(targets):
        return function(predictions, targets)
    with _BroadcastCheck(predictions, targets):
        return function(predictions, targets)


class _BroadcastCheck(TorchFunctionMode):
    """Watches for the one call that takes a column such as ``(N, 1)`` together with a row ``(N,)``."""

    def __init__(self, predictions: Tensor, targets: Tensor) -> None:
        super().__init__()
        self._shapes = predictions.shape, targets.shape
        self._elements = predictions.numel()
        self._derived: list[list[Tensor]] = [[predictions], [targets]]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sides = [next((own for own in side for given in args if given is own), None) for side in self._derived]
        result = func(*args, **(kwargs or {}))
        first, second = sides
        if first is not None and second is not None:
            is_loss = getattr(func, "__name__", "").endswith("_loss") and first.ndim != second.ndim
            has_grown = isinstance(result, Tensor) and result.numel() > self._elements
            if (first.shape, second.shape) == self._shapes and self._elements > 1 and (is_loss or has_grown):
                raise PipelineError(
                    f"Predictions of shape {tuple(first.shape)} and targets of shape {tuple(second.shape)} broadcast, "
                    "so each sample's prediction is compared with every sample's target.",
                    "Give them one shape, as with targets.view_as(predictions).",
                )
        elif isinstance(result, Tensor):
            for side, found in zip(self._derived, sides):
                side += [result] * (found is not None)
        return result


def scores_of(criterion: Any, loss: Any, predictions: Any, targets: Any) -> Scores | None:
    """What the predictions are, going by the criterion, or else by the loss that they gave. That is one host sync."""
    kind = Criterion(criterion).kind
    if any(kind is known for known in _OF_LOGITS) or getattr(criterion, "__takes_logits__", False):
        return "logits"
    if any(kind is known for known in _OF_PROBABILITIES):
        return "probabilities"
    if not all(isinstance(each, Tensor) and not each.is_meta for each in (loss, predictions, targets)) or loss.ndim:
        return None
    scores, wanted = predictions.detach().float(), targets.float()
    candidates: dict[Scores, Tensor] = {}
    if scores.numel() == wanted.numel():
        wanted = wanted.view_as(scores)
        candidates["logits"] = functional.binary_cross_entropy_with_logits(scores, wanted)
        candidates["probabilities"] = -(torch.xlogy(wanted, scores) + torch.xlogy(1 - wanted, 1 - scores)).mean()
    elif has_class_indices(targets) and scores.ndim == 2 and scores.shape[:1] == targets.shape:
        labels = targets.long().where((targets >= 0) & (targets < scores.shape[1]), IGNORED)
        candidates["logits"] = functional.cross_entropy(scores, labels)
    tolerance = max(1e-5, torch.finfo(loss.dtype).eps) if loss.is_floating_point() else 0
    fitting = [name for name, value in candidates.items() if (value - loss).abs() <= tolerance * loss.abs()]
    return fitting[0] if len(fitting) == 1 else None
