"""Losses that are sums of other losses."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from torchpipe.ops.steps import call_criterion
from torchpipe.utils.nested import tensors

Criterion = Callable[[Any, Any], Tensor]


def checked(criterion: Criterion) -> Criterion:
    if isinstance(criterion, type):
        raise TypeError(f"The criterion {criterion.__name__} is a class. Write {criterion.__name__}().")
    if not callable(criterion):
        raise TypeError(f"A criterion is called as criterion(predictions, targets), and {criterion!r} cannot be.")
    return criterion


def reduction_of(criterion: Any) -> str:
    """Accumulation windows and processes add a loss whose ``reduction`` is ``"sum"``, and average any other."""
    return "sum" if getattr(criterion, "reduction", None) == "sum" else "mean"


def added(terms: Iterable[Tensor]) -> Tensor:
    total: Tensor = functools.reduce(operator.add, terms)
    return total


class Weighted(nn.Module):
    """The weighted sum of named losses. :func:`torchpipe.fit` also logs each, unweighted, as ``loss/<name>``.

    For a model with several heads, predictions and targets may be mappings or named tuples: a loss whose name is among
    their keys gets only that entry.

    Args:
        losses: Maps each name to a criterion.
        weights: Maps names to factors; the default is 1. They may be changed later, in the attribute ``weights``.
    """

    def __init__(self, losses: Mapping[str, Criterion], weights: Mapping[str, float] | None = None) -> None:
        super().__init__()
        if not isinstance(losses, Mapping) or not losses:
            raise TypeError('Weighted needs a mapping from names to criteria, such as {"l1": nn.L1Loss()}.')
        if unknown := set(weights or ()) - set(losses):
            raise ValueError(f"There is a weight for {sorted(unknown)}, but the losses are {list(losses)}.")
        self.losses = {name: checked(loss) for name, loss in losses.items()}
        self.weights = {name: (weights or {}).get(name, 1.0) for name in losses}
        # A ModuleDict would refuse functions, and names such as "type".
        self.held = nn.ModuleList(loss for loss in losses.values() if isinstance(loss, nn.Module))
        self.reduction = "sum" if all(reduction_of(loss) == "sum" for loss in losses.values()) else "mean"

    def parts(self, predictions: Any, targets: Any) -> dict[str, Tensor]:
        """Each loss by its name, unweighted."""
        losses = self.losses.items()
        return {name: call_criterion(loss, _entry(predictions, name), _entry(targets, name)) for name, loss in losses}

    def total(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The weighted sum of what :meth:`parts` gave."""
        return added(self.weights[name] * value for name, value in parts.items())

    def forward(self, predictions: Any, targets: Any) -> Tensor:
        return self.total(self.parts(predictions, targets))


def _entry(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return value.get(name, value)
    return getattr(value, name) if name in getattr(value, "_fields", ()) else value


class Auxiliary(nn.Module):
    """``criterion(main) + weight * criterion(auxiliary)``, summed over the auxiliary heads, as in Inception.

    The predictions are a tuple or mapping with the main head first, as torchvision's Inception, GoogLeNet and
    segmentation models give. A lone tensor, which the first two give in eval mode, is the main head.
    """

    __takes_all_heads__ = True

    def __init__(self, criterion: Criterion, weight: float = 0.4) -> None:
        super().__init__()
        self.criterion, self.weight, self.reduction = checked(criterion), weight, reduction_of(criterion)

    @property
    def __weighs_like__(self) -> Criterion:
        return self.criterion

    def forward(self, predictions: Any, targets: Any) -> Tensor:
        main, *others = [call_criterion(self.criterion, head, targets) for head in tensors(predictions)]
        return added([main, *(self.weight * loss for loss in others)])
