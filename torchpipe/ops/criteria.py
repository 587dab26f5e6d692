"""What a criterion shows about predictions: their shape, whether they broadcast, and whether they are logits."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchpipe.ops.labels import has_class_indices
from torchpipe.utils.batches import IGNORED
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.torch_private import all_keywords

Scores = Literal["logits", "probabilities"]
_BY_TARGET = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)
_BY_ELEMENT = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.PoissonNLLLoss),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits, functional.poisson_nll_loss),
)
_OF_LOGITS = (
    *(nn.BCEWithLogitsLoss, nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiLabelSoftMarginLoss),
    *(functional.binary_cross_entropy_with_logits, functional.cross_entropy, functional.nll_loss),
)
_OF_PROBABILITIES = (nn.BCELoss, functional.binary_cross_entropy)


class Criterion:
    """Which shapes and labels a criterion takes. It is a module, a function, or a ``functools.partial`` of one."""

    def __init__(self, criterion: Any) -> None:
        # A loss of tp.losses may declare that it takes its targets as another criterion does.
        while (inner := getattr(criterion, "__takes_targets_like__", None)) is not None and not isinstance(inner, type):
            criterion = inner
        self._given = criterion
        kind = criterion.func if isinstance(criterion, functools.partial) else criterion
        if isinstance(kind, nn.Module):
            # A subclass that only changes the defaults is its base.
            kind = inner or next(base for base in type(kind).__mro__ if "forward" in vars(base))
        self.kind = kind
        self.is_by_target = any(kind is known for known in _BY_TARGET)
        self.is_by_element = any(kind is known for known in _BY_ELEMENT)

    def option(self, name: str, default: Any) -> Any:
        if isinstance(self._given, functools.partial):
            return self._given.keywords.get(name, default)
        return getattr(self._given, name, default)

    @property
    def ignore_index(self) -> int:
        index = self.option("ignore_index", IGNORED)
        return index if isinstance(index, int) else IGNORED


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
        result = func(*args, **all_keywords(func, kwargs))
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
