"""Memory for gradients that stays in place, since a CUDA graph reads and writes fixed addresses."""

import torch
from torch import Tensor

from torchpipe.compile.cuda_graph import is_plain_on


class GradientBuffers:
    """For each parameter, the memory of its latest gradient. With accumulation there is a second, for the sum."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: dict[Tensor, Tensor] = {}
        self._sums: dict[Tensor, Tensor] = {}

    def latest(self, parameter: Tensor) -> Tensor:
        return _buffer(self._latest, parameter)

    def sum(self, parameter: Tensor) -> Tensor:
        return _buffer(self._sums, parameter)

    def vacate(self, parameters: list[Tensor], latest: list[Tensor]) -> None:
        """``latest`` is about to be overwritten. Move each gradient that nothing has cleared out of it."""
        for parameter, buffer in zip(parameters, latest):
            if parameter.grad is buffer:
                parameter.grad = self.sum(parameter).copy_(buffer)

    def elsewhere(self, parameters: list[Tensor]) -> list[Tensor]:
        """The parameters whose gradients are in no buffer, and could be."""
        found = []
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None or gradient is self._latest.get(parameter) or gradient is self._sums.get(parameter):
                continue
            if is_plain_on(self._device, gradient) and gradient.dtype is parameter.dtype and not gradient.requires_grad:
                found.append(parameter)
        return found


def _buffer(buffers: dict[Tensor, Tensor], parameter: Tensor) -> Tensor:
    known = buffers.get(parameter)
    if known is None or (known.shape, known.stride(), known.dtype) != _layout_of_gradient(parameter):
        known = buffers[parameter] = torch.empty_like(parameter)
    return known


def _layout_of_gradient(parameter: Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype]:
    is_dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return (
        parameter.shape,
        (parameter if is_dense else torch.empty_like(parameter, device="meta")).stride(),
        parameter.dtype,
    )
