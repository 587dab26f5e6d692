"""Whether a learning-rate schedule reaches as far as a run that is made longer."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR, SequentialLR

from torchpipe.utils.torch_private import sequential_milestones, sequential_schedulers

LOOKAHEAD = 100_000


def last_step(scheduler: Any) -> int | None:
    """The step after which a cosine climbs again, or a OneCycleLR raises."""
    if isinstance(scheduler, SequentialLR):
        end = last_step(sequential_schedulers(scheduler)[-1])
        return None if end is None else end + max(sequential_milestones(scheduler), default=0)
    return scheduler.T_max if isinstance(scheduler, CosineAnnealingLR) else getattr(scheduler, "total_steps", None)


def first_step_at_zero(rate_at: Callable[[int], float], earlier: int, planned: int) -> int | None:
    """The first of the added steps at which the learning rate is 0, unless the run had planned to end at 0 anyway."""
    if not earlier or not rate_at(earlier - 1):
        return None
    return next((step for step in range(earlier, min(planned, earlier + LOOKAHEAD)) if not rate_at(step)), None)


def simulate(scheduler: Any, advance: Callable[[Any, int], Any]) -> Callable[[int], float]:
    """A function from a step to the highest learning rate. It runs a copy of the scheduler, so steps must not fall."""
    optimizer = copy.copy(scheduler.optimizer)
    optimizer.param_groups = [{**group, "lr": float(group["lr"])} for group in optimizer.param_groups]
    copied = copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})

    def rate_at(step: int) -> float:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the optimizer has not stepped
            advance(copied, step)
        return max(float(group["lr"]) for group in optimizer.param_groups)

    return rate_at
