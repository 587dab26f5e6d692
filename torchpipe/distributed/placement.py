"""Refusing devices on which the ranks cannot work together. NCCL and gloo would fail later, and name no repair."""

import socket
from collections.abc import Iterable

import torch
import torch.distributed as dist

from torchpipe.distributed import ranks
from torchpipe.utils.errors import PipelineError


def backend_for(device: torch.device) -> str | None:
    """The name of the backend that carries this device's tensors between the ranks, if one does."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    backend = backends.get(device.type)
    # torch lists gloo for MPS, which it cannot serve.
    return None if backend == "gloo" and device.type not in ("cpu", "cuda") else backend


def check_devices(devices: Iterable[torch.device]) -> None:
    """Raise on all ranks if one has a device that it cannot use. All ranks must call this."""
    if ranks.world_size() == 1:
        return
    own = set(devices)
    unserved = sorted({device.type for device in own if device.type != "cpu" and backend_for(device) is None})
    cards = {_card(device): str(device) for device in own if backend_for(device) == "nccl"}
    users: dict[tuple[str, str], int] = {}
    for rank, (kinds, held) in enumerate(ranks.gather((unserved, cards))):
        if kinds:
            raise PipelineError(
                f"Several processes cannot share tensors on {kinds[0]}: the process group has no backend for it.",
                'Write device="cpu", or run one process.',
            )
        for card, name in held.items():
            if users.setdefault(card, rank) != rank:
                raise PipelineError(
                    f"Ranks {users[card]} and {rank} both use the GPU {name} of {card[0]}, which NCCL refuses.",
                    'Write Step(device="auto") in place of `net.cuda()`, or first call '
                    'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])). Start no more processes on a machine '
                    "than it has GPUs.",
                )


def _card(device: torch.device) -> tuple[str, str]:
    """An index will not do: a scheduler may show each process another card as its cuda:0."""
    return socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
