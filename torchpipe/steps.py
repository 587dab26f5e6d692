"""Operators that run the model."""

from torchpipe.ops.steps import Eval, Step, StepOutput, Train

__all__ = ["Eval", "Step", "StepOutput", "Train"]
