"""Checksums of tensors. With ``save_frozen=False``, files store a checksum instead of a frozen parameter."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.utils.modules import parameters_by_key

_CHUNK = 1 << 20  # the number of elements that are copied to the CPU at a time


def is_plain(value: Any) -> bool:
    """Whether ``value`` is an ordinary dense tensor: not lazy, meta, sparse, nested, quantized, sharded or empty."""
    if not isinstance(value, Tensor) or is_lazy(value) or value.is_meta or value.is_quantized or value.is_nested:
        return False
    wraps_others = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return value.layout == torch.strided and value.numel() > 0 and not wraps_others


def checksum(tensor: Tensor) -> str:
    """A checksum of the dtype, the shape and the values. It does not depend on the device or the memory layout."""
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    for chunk in tensor.detach().reshape(-1).split(_CHUNK):
        own = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(chunk)
        # Each checkpoint reads all frozen weights, and SHA-256 would take seven times as long as CRC-32.
        digest.update(zlib.crc32(own.view(torch.uint8).numpy().data).to_bytes(4, "little"))
    return digest.hexdigest()[:32]


class FrozenChecksums:
    """The checksums that the frozen parameters had when the script had built its models."""

    def __init__(self) -> None:
        self._initial: dict[Tensor, str] = {}
        self._by_shape: dict[torch.Size, set[str]] = {}

    def note(self, modules: Iterable[nn.Module]) -> None:
        """Record the frozen parameters of ``modules``. Call this before anything is trained or loaded."""
        for module in modules:
            for parameter in module.parameters():
                if not parameter.requires_grad and parameter not in self._initial and is_plain(parameter):
                    self._initial[parameter] = checksum(parameter)
                    self._by_shape.setdefault(parameter.shape, set()).add(self._initial[parameter])

    def unchanged(self, module: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
        """The checksums, by key, of the ``weights`` of ``module`` that still have their recorded values.

        The values are read on each call, since a write through ``.data``, as to a mean teacher, leaves no trace.
        """
        now: dict[Tensor, str] = {}
        found = {}
        for key, parameter in parameters_by_key(module).items():
            if parameter not in self._initial or not is_plain(weights.get(key)):
                continue
            if parameter not in now:
                now[parameter] = checksum(weights[key])
            if now[parameter] == self._initial[parameter]:
                found[key] = now[parameter]
        return found

    def identify(self, value: Any) -> str | None:
        """The checksum of ``value`` if it is a tensor with the recorded values of any frozen parameter."""
        known = self._by_shape.get(value.shape) if is_plain(value) else None
        return digest if known and (digest := checksum(value)) in known else None
