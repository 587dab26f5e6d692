"""Operators that run the model."""

from torchpipe.ops.steps import Eval, Step, StepOutput, Train
from torchpipe.ops.whole_batch import WholeBatch

__all__ = ["Eval", "Step", "StepOutput", "Train", "WholeBatch"]
