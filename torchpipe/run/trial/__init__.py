"""Trying a run out for a few batches, and leaving no trace: to check it, or to time it."""

from torchpipe.run.trial.checking import check
from torchpipe.run.trial.findings import Finding
from torchpipe.run.trial.profiling import Profile, profile
from torchpipe.run.trial.report import Report

__all__ = ["Finding", "Profile", "Report", "check", "profile"]
