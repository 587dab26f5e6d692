"""Dry runs that leave no trace: to check a run, profile it, find its learning rate, or explain a bad update."""

from torchpipe.diagnose.checking import check
from torchpipe.diagnose.explaining import explain
from torchpipe.diagnose.findings import Finding
from torchpipe.diagnose.profiling import Profile, profile
from torchpipe.diagnose.range_test import find_learning_rate
from torchpipe.diagnose.report import Report
from torchpipe.loop.explanation import Explanation

__all__ = ["Explanation", "Finding", "Profile", "Report", "check", "explain", "find_learning_rate", "profile"]
