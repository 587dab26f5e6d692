"""The operators that make up an update, and Detach."""

from torchpipe.pytorch.averaging import EMA
from torchpipe.pytorch.gradients import Backward, ClipGrad, Detach, GradNorm, ZeroGrad
from torchpipe.pytorch.optimize import Optimize, UpdateGradScaler
from torchpipe.pytorch.per_update import PerUpdate
from torchpipe.pytorch.schedule import Schedule

__all__ = [
    "EMA",
    "Backward",
    "ClipGrad",
    "Detach",
    "GradNorm",
    "Optimize",
    "PerUpdate",
    "Schedule",
    "UpdateGradScaler",
    "ZeroGrad",
]
