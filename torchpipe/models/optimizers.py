"""An optimizer's parameter groups."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchpipe.models.surgery import Pattern, as_patterns, find_parameters


def learning_rates(optimizer: Optimizer) -> list[float]:
    """The learning rate of each parameter group."""
    return [float(group["lr"]) for group in optimizer.param_groups]


def set_learning_rate(optimizer: Optimizer, rate: float, groups: int | Iterable[int] | None = None) -> None:
    """Set the learning rate of all parameter groups, or of those with the given indices.

    A scheduler that computes the rate from its starting value, as LambdaLR does, overwrites it at its next step.
    """
    if not 0 <= rate < math.inf:
        raise ValueError(f"A learning rate is a finite number of at least 0, not {rate!r}.")
    every = optimizer.param_groups
    indices = list(range(len(every)) if groups is None else [groups] if isinstance(groups, int) else groups)
    if not all(-len(every) <= index < len(every) for index in indices):
        raise IndexError(f"The optimizer has {len(every)} parameter groups, counted from 0, so not all of {indices}.")
    for index in indices:
        if isinstance(every[index]["lr"], Tensor):
            shared = sum(group["lr"] is every[index]["lr"] for group in every) > 1
            # A captured step reads the tensor that it was captured with, so that one is kept where it can be.
            every[index]["lr"] = (every[index]["lr"].clone() if shared else every[index]["lr"]).fill_(rate)
        else:
            every[index]["lr"] = float(rate)


def decay_groups(
    module: nn.Module, weight_decay: float, *, exclude: Pattern | Iterable[Pattern] = ()
) -> list[dict[str, Any]]:
    """Two parameter groups for an optimizer: weights, which decay, then biases, norms and ``exclude``, which do not.

    Frozen parameters are included, so that they train once they are unfrozen.
    """
    patterns = as_patterns(exclude)
    spared = set(find_parameters(module, *patterns).values()) if patterns else set()
    spared.update(parameter for parameter in module.parameters() if parameter.ndim < 2)
    return [
        {"params": [p for p in module.parameters() if p not in spared], "weight_decay": weight_decay},
        {"params": [p for p in module.parameters() if p in spared], "weight_decay": 0.0},
    ]
