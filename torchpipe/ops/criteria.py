"""Calling a model and a criterion on a batch, as the default Step does, and reading what their outputs are."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchpipe.core.context import Scope, running_scope
from torchpipe.ops.item_counts import Criterion, has_class_indices, hugging_face_model, is_causal
from torchpipe.utils.batches import IGNORED
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import unwrap

Scores = Literal["logits", "probabilities"]
_OF_LOGITS = (
    *(nn.BCEWithLogitsLoss, nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiLabelSoftMarginLoss),
    *(functional.binary_cross_entropy_with_logits, functional.cross_entropy, functional.nll_loss),
)
_OF_PROBABILITIES = (nn.BCELoss, functional.binary_cross_entropy)


def field_of(output: Any, name: str, default: Any) -> Any:
    return output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)


def call_module(module: Any, sample: Any, own_loss: bool) -> Any:
    """The module's output for a batch. ``own_loss`` says that the module's own loss is wanted."""
    if isinstance(sample, (tuple, list)):
        return module(sample[0])
    if not isinstance(sample, Mapping):
        return module(sample)
    # A column "label" is left out too, so that the missing targets are what gets reported.
    unwanted = [key for key in ("labels", "label") if key in sample and not _takes(module, key)]
    if not own_loss and _uses_labels_for_its_loss_only(module):
        unwanted.append("labels")
    return module(**({key: value for key, value in sample.items() if key not in unwanted} if unwanted else sample))


def _uses_labels_for_its_loss_only(module: Any) -> bool:
    """True of a Hugging Face model, unless it is an encoder-decoder, which makes its decoder's inputs from them."""
    config = getattr(unwrap(module) if isinstance(module, nn.Module) else module, "config", None)
    return getattr(config, "is_encoder_decoder", None) is False


def _takes(module: Any, name: str) -> bool:
    # The tracer of compile=True warns of any cache that it meets.
    names = _names.__wrapped__ if torch.compiler.is_compiling() else _names
    return not isinstance(module, nn.Module) or names(type(unwrap(module)).forward, name)


@functools.lru_cache(maxsize=64)
def _names(forward: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(p.name == name or p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters)


def call_criterion(criterion: Any, predictions: Any, targets: Any) -> Any:
    """``criterion(predictions, targets)``, with the shapes that torch's criteria expect."""
    if not isinstance(predictions, Tensor) or not isinstance(targets, Tensor):
        _check_predictions(criterion, predictions)
        return criterion(predictions, targets)
    if predictions.shape == targets.shape or (predictions.ndim == 2 and targets.ndim == 1 and predictions.shape[1] > 1):
        return criterion(predictions, targets)  # nearly every call
    known = Criterion(criterion)
    if known.is_by_element and _without_ones(predictions) == _without_ones(targets):
        return criterion(predictions, targets.reshape(predictions.shape))
    scope = running_scope()
    if known.is_by_target and scope is not None and are_token_logits(scope, predictions, targets):
        if is_causal(scope.module):
            # Shifting the labels, and not the logits, spares a copy of a language model's largest tensor.
            targets = functional.pad(targets[:, 1:], (0, 1), value=known.ignore_index)
        return criterion(predictions.flatten(0, 1), targets.flatten())
    return call_without_broadcast(criterion, predictions, targets)


def are_token_logits(scope: Scope, logits: Any, labels: Any) -> bool:
    """Whether a mapping batch has given logits ``(N, T, C)`` for labels ``(N, T)``, as Hugging Face models do."""
    has_shapes = isinstance(logits, Tensor) and has_class_indices(labels) and logits.shape[:-1] == labels.shape
    if not (isinstance(scope.sample, Mapping) and has_shapes and labels.ndim == 2):
        return False
    return logits.shape[1] != logits.shape[2] or hugging_face_model(scope.module) is not None  # torch's is (N, C, T)


def _without_ones(tensor: Tensor) -> list[int]:
    return [length for length in tensor.shape if length != 1]


def _check_predictions(criterion: Any, predictions: Any) -> None:
    """torch's criteria take one tensor, and torchvision's segmentation models give ``{"out": ...}``."""
    if isinstance(predictions, Mapping) and str(getattr(criterion, "__module__", "")).startswith("torch."):
        key = "out" if "out" in predictions else next(iter(predictions), "")
        raise PipelineError(
            f"The model gives a mapping with the keys {list(predictions)}, and the criterion takes one tensor.",
            f"Pick it in the criterion, as lambda output, targets: criterion(output[{key!r}], targets), or train all "
            "heads with tp.losses.Auxiliary(criterion).",
        )


def call_without_broadcast(function: Callable[..., Any], predictions: Any, targets: Any) -> Any:
    """``function(predictions, targets)``. Raises if it compares each sample's prediction with every sample's target."""
    if not isinstance(predictions, Tensor) or not isinstance(targets, Tensor) or torch.compiler.is_compiling():
        return function(predictions, targets)
    if predictions.ndim == targets.ndim or _without_ones(predictions) != _without_ones(targets):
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
