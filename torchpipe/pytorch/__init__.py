"""The operators that make up an update, and Detach."""

from torchpipe.pytorch.followers import EMA, Schedule
from torchpipe.pytorch.gradients import Backward, ClipGrad, Detach, GradNorm, ZeroGrad
from torchpipe.pytorch.optimize import Optimize, UpdateGradScaler

__all__ = ["EMA", "Backward", "ClipGrad", "Detach", "GradNorm", "Optimize", "Schedule", "UpdateGradScaler", "ZeroGrad"]
