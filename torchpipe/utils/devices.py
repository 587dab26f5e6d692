"""Choosing a device, and what each device type supports."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from torchpipe.utils import launcher
from torchpipe.utils.errors import PipelineError

Device = str | int | torch.device

ASYNC_COPY_DEVICES = {"cuda"}  # the device types that can copy from pinned memory asynchronously
WITHOUT_FLOAT64 = {"mps"}
READ_WITHOUT_SYNC = {"cpu"}  # the device types whose values the host need not wait for


def resolve_device(device: Device) -> torch.device:
    """Turn ``"auto"``, ``"cuda"`` and the like into the device, with its index, that tensors will report."""
    if device == "auto":
        device = _best_device_type()
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise PipelineError(f'device={device!r} is not a device. Write "auto", "cpu", "cuda" or "cuda:1".') from error
    if chosen.type in ("cpu", "meta"):
        return torch.device(chosen.type)
    if chosen.type != "cuda":
        return chosen if chosen.index is not None else torch.empty(0, device=chosen).device
    if not torch.cuda.is_available():
        raise PipelineError(
            f'device={device!r} needs CUDA, which is not available here. Write device="auto" to use the best there is.'
        )
    count = torch.cuda.device_count()
    if chosen.index is None:
        local_rank = launcher.local_rank()
        if local_rank is None or (torch.cuda.is_initialized() and torch.cuda.current_device()):
            return torch.device("cuda", torch.cuda.current_device())  # which `set_device` may have chosen
        return torch.device("cuda", local_rank % count)  # a job scheduler may show each process only one GPU
    if chosen.index >= count:
        raise PipelineError(f'device={device!r} is not among the {count} GPUs here. Write device="auto".')
    return chosen


def _best_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    launch = launcher.launch()
    is_alone = launch is None or launch.world_size == 1  # no backend carries MPS tensors between processes
    return "mps" if is_alone and torch.backends.mps.is_available() else "cpu"


def named_roots(module: Any) -> dict[str, torch.nn.Module]:
    """The modules in an Epoch's ``module`` argument, by name: one module (named ``""``), or a tuple or mapping."""
    if isinstance(module, torch.nn.Module):
        return {"": module}
    if isinstance(module, (Mapping, tuple, list)):
        pairs = module.items() if isinstance(module, Mapping) else enumerate(module)
        return {str(key): item for key, item in pairs if isinstance(item, torch.nn.Module)}
    return {}


def device_of(module: Any) -> torch.device | None:
    """The device of the first parameter or buffer of a module, or of a tuple or mapping of modules."""
    for root in named_roots(module).values():
        for tensor in itertools.chain(root.parameters(), root.buffers()):
            return tensor.device
    return None


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """The dtype for sums: float64, so that the batch size hardly affects the result, or float32 on Apple's GPUs."""
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def is_free_to_read(tensor: torch.Tensor) -> bool:
    """Whether the host can read a tensor without waiting for its device."""
    return tensor.device.type in READ_WITHOUT_SYNC


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to ``device``, through pinned memory and without blocking if the device supports that."""
    if device.type not in ASYNC_COPY_DEVICES:
        return tensor.to(device)
    # Pinning keeps strides: it allocates the whole range that a view spans, and fails for an expanded tensor.
    compact = tensor if is_dense(tensor) else tensor.clone()
    return compact.pin_memory().to(device, non_blocking=True)  # torch keeps pinned memory until its copy is over


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor fills its memory without gaps or overlaps, in any order of its axes."""
    return tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
