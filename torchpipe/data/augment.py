"""Operators on whole batches of inputs. They come before a Step, or serve as a Feed's ``batch_transform``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.operation import Operation
from torchpipe.data.fetcher import is_evaluating, loading
from torchpipe.data.seeding import rng
from torchpipe.utils import nested
from torchpipe.utils.errors import PipelineError


class RandomFlip(Operation):
    """Mirror each image of a batch with probability ``p``, and its masks with it.

    The images are the batch's first tensor of three or more dimensions. Any other such tensor with the same height
    and width is a mask. Boxes and points are not moved. In an evaluation pass it does nothing. As a Feed's
    ``transform`` it mirrors the one sample that it gets, with all its channels or frames.

    Args:
        p: The probability, for each image on its own.
        vertical: Turn top to bottom instead of left to right.
    """

    def __init__(self, p: float = 0.5, *, vertical: bool = False) -> None:
        if not 0 <= p <= 1:
            raise PipelineError(f"RandomFlip's p is a probability, from 0 to 1, not {p!r}.")
        self.p, self.vertical = p, vertical

    def forward(self, data: Any) -> Any:
        if is_evaluating():
            return data
        is_sample = (inside := loading.get()) is not None and inside[1] == "sample"
        images = next((tensor for tensor in nested.tensors(data) if tensor.ndim >= 3), None)
        if images is None:
            raise PipelineError("RandomFlip needs a batch of images: a tensor of shape (batch, ..., height, width).")
        chosen = (torch.tensor(rng().random()) if is_sample else torch.rand(len(images), device=images.device)) < self.p

        def flip(tensor: Tensor) -> Tensor:
            is_image = is_sample or (tensor.ndim >= 3 and len(tensor) == len(images))
            if not is_image or tensor.shape[-2:] != images.shape[-2:]:
                return tensor
            # Indexing with the mask instead would make the host wait for the device.
            mask = chosen.to(tensor.device).view(-1, *[1] * (tensor.ndim - 1))
            return torch.where(mask, tensor.flip(-2 if self.vertical else -1), tensor)

        return nested.map_tensors(flip, data)


class Normalize(Operation):
    """Turn a batch's inputs into ``(inputs - mean) / std``. uint8 inputs are first scaled to floats from 0 to 1.

    The inputs are the batch's first tensor that is uint8 or floating. Everything else passes unchanged.

    Args:
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        dim: The channels' dimension in the batch.
    """

    def __init__(
        self, mean: float | Sequence[float] | Tensor = 0.0, std: float | Sequence[float] | Tensor = 1.0, *, dim: int = 1
    ) -> None:
        self.mean, self.std = (torch.as_tensor(given, dtype=torch.float64).flatten().tolist() for given in (mean, std))
        self.dim = dim
        if not all(value > 0 for value in self.std):
            raise PipelineError(f"Normalize's std must be above 0, not {self.std}. For a constant feature, give 1.")
        # Mean and std by device and dtype, so that a batch needs no copy from the host.
        self._constants: dict[Any, list[Tensor]] = {}

    def forward(self, data: Any) -> Any:
        is_pending = True

        def first(tensor: Tensor) -> Tensor:
            nonlocal is_pending
            if not is_pending or not (tensor.dtype == torch.uint8 or tensor.is_floating_point()):
                return tensor
            is_pending = False
            return self._normalized(tensor)

        result = nested.map_tensors(first, data)
        if is_pending:
            raise PipelineError("Normalize found no uint8 or floating tensor in the batch. Convert the inputs first.")
        return result

    def _normalized(self, inputs: Tensor) -> Tensor:
        values = inputs / 255 if inputs.dtype == torch.uint8 else inputs
        shape = [1] * values.ndim
        if counts := {len(self.mean), len(self.std)} - {1}:
            if not -values.ndim <= self.dim < values.ndim or counts != {values.shape[self.dim]}:
                raise PipelineError(
                    f"Normalize has {len(self.mean)} means and {len(self.std)} deviations, which do not fit dimension "
                    f"{self.dim} of the shape {tuple(values.shape)}. Give one for each channel, or set dim=."
                )
            shape[self.dim] = -1
        key = values.device, values.dtype
        constants = self._constants.get(key) or [values.new_tensor(given) for given in (self.mean, self.std)]
        # Tensors that a tracer or inference mode made cannot be reused later.
        if type(constants[0]) is Tensor and not constants[0].is_inference():
            self._constants[key] = constants
        return (values - constants[0].view(shape)).div_(constants[1].view(shape))
