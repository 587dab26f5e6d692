"""Criteria. Each is a module, called as ``criterion(predictions, targets)`` on logits."""

from torchpipe.losses.combined import Auxiliary, Weighted
from torchpipe.losses.distillation import Distillation
from torchpipe.losses.focal import BinaryFocal, MulticlassFocal

__all__ = ["Auxiliary", "BinaryFocal", "Distillation", "MulticlassFocal", "Weighted"]
