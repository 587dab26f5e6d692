"""Parameters that a script makes anew at each launch, so that a checksum can stand for them in a file."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.utils.modules import plain_name

_CHUNK = 1 << 20  # elements; one chunk at a time leaves the device


def is_plain(value: Any) -> bool:
    """Whether ``value`` is a tensor whose bytes are all here: not lazy, sparse, quantized, sharded or empty."""
    if not isinstance(value, Tensor) or is_lazy(value) or value.is_meta or value.is_quantized or value.is_nested:
        return False
    wraps_others = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return value.layout == torch.strided and value.numel() > 0 and not wraps_others


def checksum(tensor: Tensor) -> str:
    """Of the dtype, the shape and the values, whatever the device and the memory layout."""
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    for chunk in tensor.detach().reshape(-1).split(_CHUNK):
        own = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(chunk)
        # Each checkpoint reads all frozen weights, and SHA-256 would take seven times as long over them.
        digest.update(zlib.crc32(own.view(torch.uint8).numpy().data).to_bytes(4, "little"))
    return digest.hexdigest()[:32]


def parameters_by_key(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters under their keys in ``plain_weights``. A tied one has several."""
    return {plain_name(module, name): value for name, value in module.named_parameters(remove_duplicate=False)}


class Frozen:
    """The parameters that were frozen when this launch began, with the checksums that they had then."""

    def __init__(self) -> None:
        self._first: dict[Tensor, str] = {}

    def note(self, modules: Iterable[nn.Module]) -> None:
        """Call this before anything is trained or loaded."""
        for module in modules:
            for parameter in module.parameters():
                if not parameter.requires_grad and parameter not in self._first and is_plain(parameter):
                    self._first[parameter] = checksum(parameter)

    def unchanged(self, module: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
        """The checksums of those ``weights`` of ``module`` that are as they were noted.

        They are read each time, since nothing counts a write through ``.data``, as to a mean teacher.
        """
        now: dict[Tensor, str] = {}
        found = {}
        for key, parameter in parameters_by_key(module).items():
            if parameter not in self._first or not is_plain(weights.get(key)):
                continue
            if parameter not in now:
                now[parameter] = checksum(weights[key])
            if now[parameter] == self._first[parameter]:
                found[key] = now[parameter]
        return found

    def checksums_by_shape(self) -> dict[torch.Size, set[str]]:
        found: dict[torch.Size, set[str]] = {}
        for parameter, first in self._first.items():
            found.setdefault(parameter.shape, set()).add(first)
        return found
