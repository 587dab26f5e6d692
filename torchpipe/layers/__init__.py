"""Layers with their batch norm and activation, residual blocks, and a compact vision transformer."""

from torchpipe.layers.blocks import Conv1d, Conv2d, Conv3d, Deconv2d, Linear
from torchpipe.layers.residual import Bottleneck, Residual
from torchpipe.layers.style import defaults
from torchpipe.layers.transformer import VisionTransformer

__all__ = [
    "Bottleneck",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Deconv2d",
    "Linear",
    "Residual",
    "VisionTransformer",
    "defaults",
]
