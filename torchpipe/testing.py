"""Checks for the tests of your own operators, and the types that ``tp.check`` and ``tp.profile`` return."""

from torchpipe.diagnose import Finding, Profile, Report
from torchpipe.diagnose.operator_checks import check_operator

__all__ = ["Finding", "Profile", "Report", "check_operator"]
