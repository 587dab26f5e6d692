"""Dry runs of a few batches that leave no trace: to check a run, profile it, or find its learning rate."""

from torchpipe.diagnose.checking import check
from torchpipe.diagnose.findings import Finding
from torchpipe.diagnose.profiling import Profile, profile
from torchpipe.diagnose.range_test import find_learning_rate
from torchpipe.diagnose.report import Report

__all__ = ["Finding", "Profile", "Report", "check", "find_learning_rate", "profile"]
