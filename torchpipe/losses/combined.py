"""Losses that are sums of other losses."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.ops.steps import call_criterion
from torchpipe.utils.nested import tensors

Criterion = Callable[[Any, Any], Tensor]


def checked_criterion(criterion: Criterion) -> Criterion:
    if isinstance(criterion, type):
        raise TypeError(f"The criterion {criterion.__name__} is a class. Write {criterion.__name__}().")
    if not callable(criterion):
        raise TypeError(f"A criterion is called as criterion(predictions, targets), and {criterion!r} cannot be.")
    return criterion


def reduction_of(criterion: Any) -> str:
    """How a loss is combined over micro-batches and ranks: ``"sum"`` if that is its ``reduction``, else ``"mean"``."""
    return "sum" if getattr(criterion, "reduction", None) == "sum" else "mean"


def sum_terms(terms: Iterable[Tensor]) -> Tensor:
    """Add tensors without the extra ``0 +`` that the built-in ``sum`` starts with."""
    total: Tensor = functools.reduce(operator.add, terms)
    return total


def as_batch_mean(total: Tensor) -> Tensor:
    """A sum whose weights divide by the batch's size. Its autograd graph must not show a sum over the batch."""
    return torch.stack([total]).mean()


class Weighted(nn.Module):
    """The weighted sum of named losses. :func:`torchpipe.fit` logs each loss, unweighted, as ``loss/<name>``.

    For a model with several heads, predictions and targets may be mappings or named tuples. A loss whose name is one
    of their keys gets only that entry.

    Args:
        losses: Maps each name to a criterion.
        weights: Maps names to factors; the default is 1. To change a factor later, edit the attribute ``weights``.
    """

    def __init__(self, losses: Mapping[str, Criterion], weights: Mapping[str, float] | None = None) -> None:
        super().__init__()
        if not isinstance(losses, Mapping) or not losses:
            raise TypeError('Weighted needs a mapping from names to criteria, such as {"l1": nn.L1Loss()}.')
        if unknown := set(weights or ()) - set(losses):
            raise ValueError(f"There is a weight for {sorted(unknown)}, but the losses are {list(losses)}.")
        self.losses = {name: checked_criterion(loss) for name, loss in losses.items()}
        self.weights = {name: (weights or {}).get(name, 1.0) for name in losses}
        # Register the modules as children. A ModuleDict would refuse functions, and names such as "type".
        self.held = nn.ModuleList(loss for loss in losses.values() if isinstance(loss, nn.Module))
        self.reduction = "sum" if all(reduction_of(loss) == "sum" for loss in losses.values()) else "mean"

    def parts(self, predictions: Any, targets: Any) -> dict[str, Tensor]:
        """Compute each loss, unweighted, and return them by name."""
        losses = self.losses.items()
        return {name: call_criterion(loss, _head(predictions, name), _head(targets, name)) for name, loss in losses}

    def total(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return the weighted sum of the result of :meth:`parts`."""
        return sum_terms(self.weights[name] * value for name, value in parts.items())

    def forward(self, predictions: Any, targets: Any) -> Tensor:
        return self.total(self.parts(predictions, targets))


def _head(value: Any, name: str) -> Any:
    """The entry ``name`` of a mapping or named tuple, or the whole value if it has no such entry."""
    if isinstance(value, Mapping):
        return value.get(name, value)
    return getattr(value, name) if name in getattr(value, "_fields", ()) else value


class Auxiliary(nn.Module):
    """``criterion(main) + weight * criterion(auxiliary)``, summed over the auxiliary heads, as in Inception.

    The predictions are a tuple or mapping with the main head first, as torchvision's Inception, GoogLeNet and
    segmentation models return. A single tensor, as from Inception and GoogLeNet in eval mode, is the main head.
    """

    __takes_all_heads__ = True  # the Step passes the model's whole output, and reports the main head as predictions

    def __init__(self, criterion: Criterion, weight: float = 0.4) -> None:
        super().__init__()
        self.criterion, self.weight, self.reduction = checked_criterion(criterion), weight, reduction_of(criterion)

    @property
    def __takes_targets_like__(self) -> Criterion:
        return self.criterion

    def forward(self, predictions: Any, targets: Any) -> Tensor:
        main, *others = [call_criterion(self.criterion, head, targets) for head in tensors(predictions)]
        return sum_terms([main, *(self.weight * loss for loss in others)])
