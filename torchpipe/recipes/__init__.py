"""Training, evaluation and prediction in one call each, written with the public operators."""

from torchpipe.recipes.inference import evaluate, predict
from torchpipe.recipes.source import as_code
from torchpipe.recipes.steps import Autoencoder, SelfScoring, Supervised
from torchpipe.recipes.training import fit, recipe

__all__ = ["Autoencoder", "SelfScoring", "Supervised", "as_code", "evaluate", "fit", "predict", "recipe"]
