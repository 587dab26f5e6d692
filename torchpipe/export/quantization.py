"""Models from torch.ao's eager quantization, in the form that exports to QuantizeLinear and DequantizeLinear."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchpipe.models.calling import copy_to


def _loaded(module: str, *names: str) -> tuple[type, ...]:
    """Classes of torch.ao, which torch means to remove. No model can hold one whose module was never imported."""
    found = sys.modules.get(module)
    return () if found is None else tuple(getattr(found, name) for name in names)


def _is_quantizer(layer: nn.Module) -> bool:
    return isinstance(layer, _loaded("torch.ao.quantization.fake_quantize", "FakeQuantizeBase"))


def _has_batch_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _loaded("torch.ao.nn.intrinsic.qat", "ConvBn1d", "ConvBn2d", "ConvBn3d", "LinearBn1d"))


class _Rounding(nn.Module):
    """A fake quantizer with its scales fixed. The usual one observes too, with an operator that ONNX lacks."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, trained: Any) -> None:
        super().__init__()
        self.low, self.high = trained.quant_min, trained.quant_max
        self.axis = trained.ch_axis if trained.is_per_channel else -1
        self.register_buffer("scale", trained.scale.detach())
        self.register_buffer("zero_point", trained.zero_point.detach())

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


def settled(module: nn.Module) -> nn.Module:
    """Stop a quantization-aware model's observers, and give a copy with fixed scales. Other models pass through."""
    quantizers: list[Any] = [layer for layer in module.modules() if _is_quantizer(layer)]
    for quantizer in quantizers:
        quantizer.disable_observer()
    return _settle(copy_to(module, torch.device("cpu"))) if quantizers else module


def _settle(module: nn.Module) -> nn.Module:
    if _is_quantizer(module):
        return _fixed(module)
    for name, child in list(module._modules.items()):
        if child is not None:
            module.add_module(name, _settle(child))
    return _folded(module) if _has_batch_norm(module) else module


def _fixed(trained: Any) -> nn.Module:
    if not trained.fake_quant_enabled:
        return nn.Identity()
    seen = getattr(trained.activation_post_process, "min_val", None)
    if seen is not None and not (seen.numel() and seen.isfinite().all()):
        return _Unobserved()
    return _Rounding(trained)


class _Unobserved(nn.Module):
    """Stands for a quantizer without scales. That is harmless in a layer that never runs."""

    def forward(self, x: Tensor) -> Tensor:
        raise ValueError("A quantizer has seen no data, so it has no scales. Train or calibrate the model first.")


def _folded(fused: Any) -> nn.Module:
    """Training quantizes the weight with batch norm folded in, then undoes the fold. A runtime needs it left in."""
    plain = fused.to_float()
    layer = plain[0] if isinstance(plain, nn.Sequential) else plain
    parametrize.register_parametrization(layer, "weight", fused.weight_fake_quant, unsafe=True)
    return nn.Sequential(plain, getattr(fused, "activation_post_process", nn.Identity())).eval()
