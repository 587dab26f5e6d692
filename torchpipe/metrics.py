"""Metrics that are exact over an epoch."""

from torchpipe.ops.metrics import Accuracy, Metric

__all__ = ["Accuracy", "Metric"]
