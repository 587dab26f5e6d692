"""Turning a run's state into what a checkpoint holds, and back."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.utils.codec import TAG, decode, encode
from torchpipe.utils.nested import snapshot
from torchpipe.utils.state_dicts import is_sharded


class Writer:
    """Turns state into what a checkpoint holds. Sharded tensors are set aside, for each rank to write its part."""

    def __init__(self, copy: bool) -> None:
        self.copy = copy
        self.shards: dict[str, Tensor] = {}
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # with each source, which keeps its address

    def store(self, value: Any, owner: str, goes_back: bool = True, numbered: dict[Tensor, int] | None = None) -> Any:
        """``goes_back`` has loading put its tensors on the device again."""
        numbers = itertools.count()

        def tensor(found: Tensor) -> Any:
            if is_sharded(found):
                key = f"{owner}/{next(numbers)}"
                self.shards[key] = found.clone() if self.copy else found
                return {TAG: "shard", "key": key, "shape": tuple(found.shape), "dtype": found.dtype}
            on_cpu = self._on_cpu(found)  # so that the file opens on any machine
            return {TAG: "on device", "value": on_cpu} if goes_back and not found.is_cpu else on_cpu

        return encode(value, owner, tensor, numbered)

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        """A tensor that is held under several names, as a tied weight is, stays one."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.to("cpu", copy=self.copy)
        if tensor.is_cpu and not self.copy:
            return tensor
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())
        if key not in self._copies:
            self._copies[key] = tensor, tensor.to("cpu", copy=True)
        return self._copies[key][1]


class Reader(NamedTuple):
    """The inverse of Writer."""

    shards: Mapping[str, Tensor]
    parameters: Sequence[Any]
    copy: bool

    def read(self, value: Any, device: torch.device | str = "cpu") -> Any:
        def tensor(tagged: dict[str, Any]) -> Tensor:
            if tagged[TAG] != "shard":
                on_device: Tensor = tagged["value"].to(device)
                return on_device
            shard = self.shards[tagged["key"]]
            return shard.clone() if self.copy else shard

        return decode(snapshot(value) if self.copy else value, tensor, self.parameters)
