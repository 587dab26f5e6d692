"""Prepare a model from torch.ao's eager quantization, so that it exports to QuantizeLinear and DequantizeLinear."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchpipe.models.calling import copy_to
from torchpipe.utils.torch_private import own_modules


def _imported_classes(module: str, *names: str) -> tuple[type, ...]:
    """Look up classes without importing the deprecated torch.ao. If ``module`` is not imported, no model uses them."""
    found = sys.modules.get(module)
    return () if found is None else tuple(getattr(found, name) for name in names)


def _is_quantizer(layer: nn.Module) -> bool:
    return isinstance(layer, _imported_classes("torch.ao.quantization.fake_quantize", "FakeQuantizeBase"))


def _is_fused_with_batch_norm(layer: nn.Module) -> bool:
    return isinstance(
        layer, _imported_classes("torch.ao.nn.intrinsic.qat", "ConvBn1d", "ConvBn2d", "ConvBn3d", "LinearBn1d")
    )


class _FixedFakeQuantize(nn.Module):
    """A fake quantizer with fixed scales. torch's FakeQuantize also runs an observer, which ONNX cannot express."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.low, self.high = quantizer.quant_min, quantizer.quant_max
        self.axis = quantizer.ch_axis if quantizer.is_per_channel else -1
        self.register_buffer("scale", quantizer.scale.detach())
        self.register_buffer("zero_point", quantizer.zero_point.detach())

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # torch.export cannot trace the operators below
            shape = [-1 if dim == self.axis else 1 for dim in range(x.ndim)]
            scale, zero = self.scale.view(shape), self.zero_point.view(shape)
            return ((torch.round(x * scale.reciprocal()) + zero).clamp(self.low, self.high) - zero) * scale
        if self.axis < 0:
            return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, self.low, self.high)
        return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero_point, self.axis, self.low, self.high)


def is_quantized(module: nn.Module) -> bool:
    converted = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
    return any(_is_quantizer(layer) or type(layer).__module__.startswith(converted) for layer in module.modules())


def with_fixed_scales(module: nn.Module) -> nn.Module:
    """Disable a quantization-aware model's observers, and return a copy with fixed scales. Return others unchanged."""
    quantizers: list[Any] = [layer for layer in module.modules() if _is_quantizer(layer)]
    for quantizer in quantizers:
        quantizer.disable_observer()
    return _fix_scales(copy_to(module, torch.device("cpu"))) if quantizers else module


def _fix_scales(module: nn.Module) -> nn.Module:
    if _is_quantizer(module):
        return _fixed_quantizer(module)
    for name, child in list(own_modules(module).items()):
        if child is not None:
            module.add_module(name, _fix_scales(child))
    return _fold_batch_norm(module) if _is_fused_with_batch_norm(module) else module


def _fixed_quantizer(quantizer: Any) -> nn.Module:
    if not quantizer.fake_quant_enabled:
        return nn.Identity()
    seen = getattr(quantizer.activation_post_process, "min_val", None)
    if seen is not None and not (seen.numel() and seen.isfinite().all()):
        return _UncalibratedQuantizer()
    return _FixedFakeQuantize(quantizer)


class _UncalibratedQuantizer(nn.Module):
    """Replaces a quantizer that has no scales. It raises only when called, so an unused layer does no harm."""

    def forward(self, x: Tensor) -> Tensor:
        raise ValueError("A quantizer has seen no data, so it has no scales. Train or calibrate the model first.")


def _fold_batch_norm(fused: Any) -> nn.Module:
    """Fold batch norm into the weight for good. Training folds it in only to quantize the weight, then undoes that."""
    plain = fused.to_float()
    layer = plain[0] if isinstance(plain, nn.Sequential) else plain
    parametrize.register_parametrization(layer, "weight", fused.weight_fake_quant, unsafe=True)
    return nn.Sequential(plain, getattr(fused, "activation_post_process", nn.Identity())).eval()
