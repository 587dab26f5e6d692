"""Operators that take a value per batch and emit one result per epoch."""

from torchpipe.ops.accumulators import Max, Mean, Min, Std, Sum
from torchpipe.ops.collect import Collect
from torchpipe.ops.worst import Worst

__all__ = ["Collect", "Max", "Mean", "Min", "Std", "Sum", "Worst"]
