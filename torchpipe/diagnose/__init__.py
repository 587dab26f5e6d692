"""Trying a run out for a few batches, and leaving no trace: to check it, or to time it."""

from torchpipe.diagnose.checking import check
from torchpipe.diagnose.findings import Finding
from torchpipe.diagnose.profiling import Profile, profile
from torchpipe.diagnose.report import Report

__all__ = ["Finding", "Profile", "Report", "check", "profile"]
