"""Trying a run out for a few batches, and leaving no trace: to check it, or to time it."""

from torchpipe.run.trial.checking import Report, check
from torchpipe.run.trial.findings import Finding
from torchpipe.run.trial.profiling import Profile, profile

__all__ = ["Finding", "Profile", "Report", "check", "profile"]
