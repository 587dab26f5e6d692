"""Checking that the ranks can communicate on their devices. NCCL and gloo would fail later, with unhelpful errors."""

import socket
from collections.abc import Iterable

import torch
import torch.distributed as dist

from torchpipe.distributed import ranks
from torchpipe.utils.errors import PipelineError


def backend_for(device: torch.device) -> str | None:
    """The name of the backend that carries this device's tensors between the ranks, or None."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    backend = backends.get(device.type)
    # torch lists gloo for MPS, which gloo does not support.
    return None if backend == "gloo" and device.type not in ("cpu", "cuda") else backend


def check_devices(devices: Iterable[torch.device]) -> None:
    """Raise on all ranks if a device has no backend, or if two ranks share a GPU. All ranks must call this."""
    if ranks.world_size() == 1:
        return
    own = set(devices)
    unsupported = sorted({device.type for device in own if device.type != "cpu" and backend_for(device) is None})
    gpus = {_gpu_id(device): str(device) for device in own if backend_for(device) == "nccl"}
    users: dict[tuple[str, str], int] = {}
    for rank, (types, rank_gpus) in enumerate(ranks.gather((unsupported, gpus))):
        if types:
            raise PipelineError(
                f"Several processes cannot share tensors on {types[0]}: the process group has no backend for it.",
                'Write device="cpu", or run one process.',
            )
        for gpu, name in rank_gpus.items():
            if users.setdefault(gpu, rank) != rank:
                raise PipelineError(
                    f"Ranks {users[gpu]} and {rank} both use the GPU {name} of {gpu[0]}, which NCCL refuses.",
                    'Write Step(device="auto") in place of `net.cuda()`, or first call '
                    'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])). Start no more processes on a machine '
                    "than it has GPUs.",
                )
    if len(on_gpus := [device for device in own if device.type == "cuda"]) == 1 and gpus:
        torch.cuda.set_device(on_gpus[0])  # NCCL's barrier runs there, and a user's own group may have left it at 0


def _gpu_id(device: torch.device) -> tuple[str, str]:
    """The host and the UUID of a GPU. An index is not enough: each process may see a different GPU as ``cuda:0``."""
    return socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
