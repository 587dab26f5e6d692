"""Operators that select, branch and convert values."""

from torchpipe.core.operation import Lambda
from torchpipe.ops.flow import Every, Flatten, If, Select, Split, To, ToAll

__all__ = ["Every", "Flatten", "If", "Lambda", "Select", "Split", "To", "ToAll"]
