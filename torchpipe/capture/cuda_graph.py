"""Replaying a compiled step as a CUDA graph. This has not run on a GPU: its logic is tested with a stand-in."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.base.nested import tensors
from torchpipe.capture import torch_internals

WARM_UP_RUNS = 3


def record_cuda(kernel: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Callable[[], None], Any]:
    """What replays ``kernel`` on the memory of ``inputs``, and the tensors that each replay overwrites."""
    with torch.cuda.device(inputs[0].device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_RUNS):
                kernel(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        # In the default mode, a thread that pins or copies the next batch would break the recording.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = kernel(*inputs)
    return graph.replay, results


RECORDERS = {"cuda": record_cuda}


class Replayed:
    """A kernel, recorded once. A recording holds addresses, so values are copied to it and from it.

    Args:
        kernel: A function of tensors that all lie on one device.
        inputs: Its inputs for one batch, which recording may write to.
        resident: The ``id`` of each tensor that is expected to stay where it is: parameters and buffers.
    """

    def __init__(self, kernel: Callable[..., Any], inputs: Sequence[Tensor], resident: set[int]) -> None:
        self.kernel = kernel
        self.addresses = {n: tensor.data_ptr() for n, tensor in enumerate(inputs) if id(tensor) in resident}
        self.slots = {n: tensor.detach().clone() for n, tensor in enumerate(inputs) if n not in self.addresses}
        versions = {n: torch_internals.version(slot) for n, slot in self.slots.items()}
        fixed = [self.slots.get(n, tensor) for n, tensor in enumerate(inputs)]
        self.replay, self.results = RECORDERS[inputs[0].device.type](kernel, fixed)
        self.written = [n for n, slot in self.slots.items() if torch_internals.version(slot) != versions[n]]

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Any:
        if any(inputs[n].data_ptr() != address for n, address in self.addresses.items()):
            return self.kernel(*inputs)
        for n, slot in self.slots.items():
            slot.copy_(inputs[n])
        self.replay()
        for n in self.written:
            inputs[n].copy_(self.slots[n])
        # The next replay overwrites the results, while a window still needs its gradients and Collect its predictions.
        return torch_internals.copies(self.results)


def can_replay(lowered: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether there is a recorder for this graph. A value from the host would be frozen in a recording."""
    if not inputs or not all(isinstance(value, Tensor) for value in inputs):
        return False
    # Only an operator's first result counts: attention also returns its random seed, on the host.
    results = (tensors(node.meta.get("val")) for node in lowered.graph.nodes if node.target is not operator.getitem)
    devices = {each[0].device for each in results if each}
    return len(devices) == 1 and devices.pop().type in RECORDERS
