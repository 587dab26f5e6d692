"""Export a model for deployment, and check the exported file against the model.

Every function takes ``(module, sample, path)``. ``sample`` is one batch of inputs: a tensor, a tuple of positional
arguments, or a mapping of keyword arguments, whose ``labels`` are not an input. The functions export a copy of the
module, on the CPU and in eval mode. A file is written atomically, and only if it passes the check.
"""

from torchpipe.export.comparison import ExportError
from torchpipe.export.folder import bundle, samples
from torchpipe.export.native import program, torchscript
from torchpipe.export.to_onnx import onnx

__all__ = ["ExportError", "bundle", "onnx", "program", "samples", "torchscript"]
