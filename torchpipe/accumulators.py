"""Operators that take a value per batch and emit one result per epoch."""

from torchpipe.ops.accumulators import Collect, Max, Mean, Min, Std, Sum

__all__ = ["Collect", "Max", "Mean", "Min", "Std", "Sum"]
