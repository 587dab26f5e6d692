"""Many runs as one value: running a grid of them, summing them up, and telling two apart."""

from torchpipe.sweeps.diffing import diff
from torchpipe.sweeps.runs import Runs
from torchpipe.sweeps.sweeping import sweep

__all__ = ["Runs", "diff", "sweep"]
