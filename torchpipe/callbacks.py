"""Operators that log, save and stop."""

from torchpipe.ops.callbacks import EarlyStop, OnBest, StopAfter, StopOnNan, Unfreeze
from torchpipe.ops.log import Log
from torchpipe.ops.save import Save
from torchpipe.ops.watch import Watch

__all__ = ["EarlyStop", "Log", "OnBest", "Save", "StopAfter", "StopOnNan", "Unfreeze", "Watch"]
