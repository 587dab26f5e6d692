"""Metrics that are exact over an epoch."""

from torchpipe.ops.accuracy import Accuracy
from torchpipe.ops.any_metric import Metric

__all__ = ["Accuracy", "Metric"]
