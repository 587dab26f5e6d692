"""Build an optimizer's parameter groups, and read or set their learning rates."""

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

    A scheduler that works from the initial learning rate, such as LambdaLR, overwrites the value at its next step.
    """
    if not 0 <= rate < math.inf:
        raise ValueError(f"A learning rate is a finite number of at least 0, not {rate!r}.")
    count = len(optimizer.param_groups)
    indices = list(range(count) if groups is None else [groups] if isinstance(groups, int) else groups)
    if not all(-count <= index < count for index in indices):
        raise IndexError(f"The optimizer has {count} parameter groups, counted from 0, so not all of {indices} exist.")
    for group in (optimizer.param_groups[index] for index in indices):
        if isinstance(group["lr"], Tensor):
            is_shared = sum(other["lr"] is group["lr"] for other in optimizer.param_groups) > 1
            # A compiled step or a CUDA graph keeps reading the same tensor, so write in place where possible.
            group["lr"] = (group["lr"].clone() if is_shared else group["lr"]).fill_(rate)
        else:
            group["lr"] = float(rate)


def decay_groups(
    module: nn.Module, weight_decay: float, *, exclude: Pattern | Iterable[Pattern] = ()
) -> list[dict[str, Any]]:
    """Return two parameter groups: the weights with weight decay, and biases, norms and ``exclude`` without it.

    Frozen parameters are included, so that they train once they are unfrozen.
    """
    patterns = as_patterns(exclude)
    no_decay = set(find_parameters(module, *patterns).values()) if patterns else set()
    no_decay.update(parameter for parameter in module.parameters() if parameter.ndim < 2)
    norms = (layer for layer in module.modules() if isinstance(layer, (nn.LayerNorm, nn.RMSNorm)))
    no_decay.update(parameter for layer in norms for parameter in layer.parameters(recurse=False))
    return [
        {"params": [p for p in module.parameters() if p not in no_decay], "weight_decay": weight_decay},
        {"params": [p for p in module.parameters() if p in no_decay], "weight_decay": 0.0},
    ]
