"""The operators that make up an update, and Detach."""

from torchpipe.optim.clipping import ClipGrad, GradNorm
from torchpipe.optim.ema import EMA
from torchpipe.optim.gradients import Backward, Detach, ZeroGrad
from torchpipe.optim.optimize import Optimize, UpdateGradScaler
from torchpipe.optim.per_update import PerUpdate
from torchpipe.optim.schedule import Schedule
from torchpipe.optim.skip_spikes import SkipSpikes

__all__ = [
    "EMA",
    "Backward",
    "ClipGrad",
    "Detach",
    "GradNorm",
    "Optimize",
    "PerUpdate",
    "Schedule",
    "SkipSpikes",
    "UpdateGradScaler",
    "ZeroGrad",
]
