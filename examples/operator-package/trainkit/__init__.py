"""Four operators for torchpipe, written with its public names alone."""

from trainkit.average import Average
from trainkit.noise import GradientNoise
from trainkit.patience import Patience
from trainkit.prune import Prune

__all__ = ["Average", "GradientNoise", "Patience", "Prune"]
