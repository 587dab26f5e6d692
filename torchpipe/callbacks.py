"""Operators that log, save and stop."""

from torchpipe.ops.callbacks import EarlyStop, Log, OnBest, Save, StopAfter, StopOnNan, Unfreeze

__all__ = ["EarlyStop", "Log", "OnBest", "Save", "StopAfter", "StopOnNan", "Unfreeze"]
