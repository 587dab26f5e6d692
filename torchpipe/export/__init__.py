"""Write a model for use elsewhere, and check what was written.

Every function takes ``(module, sample, path)``. ``sample`` is one batch of inputs: a tensor, a tuple of positional
arguments, or a mapping of keyword arguments, whose ``labels`` are not an input. What is exported is a copy of the
module, on the CPU and in eval mode. A file appears whole and checked, or not at all.
"""

from torchpipe.export.checking import ExportError
from torchpipe.export.folder import bundle, samples
from torchpipe.export.native import program, torchscript
from torchpipe.export.to_onnx import onnx

__all__ = ["ExportError", "bundle", "onnx", "program", "samples", "torchscript"]
