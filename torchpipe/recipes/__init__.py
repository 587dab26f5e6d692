"""Training, evaluation and prediction in one call each, written with the public operators."""

from torchpipe.recipes.inference import evaluate, predict
from torchpipe.recipes.steps import Autoencoder, SelfScoring, Supervised
from torchpipe.recipes.training import fit, recipe

__all__ = ["Autoencoder", "SelfScoring", "Supervised", "evaluate", "fit", "predict", "recipe"]
