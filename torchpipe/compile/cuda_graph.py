"""Replay a compiled step as a CUDA graph. This version has not run on a GPU: its logic is tested with a mock."""

import collections
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import torch_private
from torchpipe.compile.cuda_capture import CapturedGraph, capture
from torchpipe.compile.torch_private import inductor
from torchpipe.compile.verify import Kernel, Verifier, is_strided
from torchpipe.utils.errors import warn
from torchpipe.utils.nested import tensors
from torchpipe.utils.torch_private import tensor_version

CAPTURE_BY_DEVICE = {"cuda": capture}
MIN_STATIC_REPLAYS = 64  # if a tensor keeps its address this long, capturing again costs less than copying it each step


class _InputBuffer:
    """Fixed memory for an input whose address changes. It has the input's strides, which generated kernels rely on."""

    def __init__(self, like: Tensor) -> None:
        self.tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        # torch rejects a write to an expanded axis, so only its one stored row is copied.
        self._stored_part = None
        if 0 in like.stride():
            self._stored_part = tuple(slice(None if stride else 1) for stride in like.stride())
        self.fill(like)

    def fill(self, source: Tensor) -> None:
        if self._stored_part is None:
            self.tensor.copy_(source)
        else:
            self.tensor[self._stored_part].copy_(source[self._stored_part])

    def equals(self, other: Tensor) -> bool:
        return torch.allclose(self.tensor, other, rtol=0, atol=0, equal_nan=True)


class CudaGraphRunner:
    """Runs a kernel as a CUDA graph where possible. A graph has fixed addresses, so values are copied in and out.

    Args:
        kernel: A function of tensors that are all on one device.
        inputs: The inputs of one batch. The capture may write to them.
        static_ids: The ``id`` of each input that is read in place. If its address changes soon, it is copied instead.
        verifier: Undoes the writes of a later capture.
    """

    def __init__(self, kernel: Kernel, inputs: Sequence[Tensor], static_ids: set[int], verifier: Verifier) -> None:
        self._verifier = verifier
        self._kernel = kernel
        self._static = [index for index, tensor in enumerate(inputs) if id(tensor) in static_ids]
        self._graph: CapturedGraph | None = None
        self._capture(*inputs)

    @torch.no_grad()
    def _capture(self, *inputs: Tensor) -> None:
        self._replays = 0
        self._addresses = self._static_addresses(inputs)
        copied = set(range(len(inputs))).difference(self._static)
        buffers = {index: _InputBuffer(inputs[index]) for index in sorted(copied)}
        fixed = [buffers[index].tensor if index in copied else tensor.detach() for index, tensor in enumerate(inputs)]
        before = _versions(fixed)
        graph = CAPTURE_BY_DEVICE[inputs[0].device.type](self._kernel, fixed)
        mutated = {index for index, version in _versions(fixed).items() if version != before[index]}
        # BatchNorm's own kernels write the running statistics without changing their version.
        mutated.update(index for index, buffer in buffers.items() if not buffer.equals(inputs[index]))
        if graph is None or _mutates_shared_memory(inputs, mutated, copied):
            return
        self._graph, self._buffers = graph, buffers
        self._mutated_buffers, self._mutated_static = sorted(mutated & copied), sorted(mutated - copied)

    def _static_addresses(self, inputs: Sequence[Tensor]) -> list[int]:
        return [inputs[index].data_ptr() for index in self._static]

    def _capture_again(self, inputs: Sequence[Tensor]) -> None:
        """Replace the graph after the address of a static input has changed."""
        if self._replays < MIN_STATIC_REPLAYS:
            known = zip(self._static, self._addresses)
            self._static = [index for index, address in known if inputs[index].data_ptr() == address]
        self._graph, self._buffers = None, {}  # freed first, so that the new graph can reuse the memory
        try:
            self._verifier.dry_run(self._capture, inputs)
        except Exception as error:
            warn(f"Despite compile=True, a Step continues without a CUDA graph: {error}")

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Any:
        if self._graph is not None and self._static_addresses(inputs) != self._addresses:
            self._capture_again(inputs)
        if self._graph is None:
            return self._kernel(*inputs)
        for index, buffer in self._buffers.items():
            buffer.fill(inputs[index])
        self._graph.replay()
        self._replays += 1
        for index in self._mutated_buffers:
            inputs[index].copy_(self._buffers[index].tensor)
        if self._mutated_static:
            # Autograd and a Feed detect writes by a tensor's version, which a replay does not change.
            torch.autograd.graph.increment_version([inputs[index] for index in self._mutated_static])
        # The next replay of any graph overwrites the results, while gradient accumulation still needs them.
        return torch_private.clone_each(self._graph.results)


def _versions(inputs: Sequence[Tensor]) -> dict[int, int]:
    return {i: tensor_version(tensor) for i, tensor in enumerate(inputs) if not tensor.is_inference()}


def _mutates_shared_memory(inputs: Sequence[Tensor], mutated: set[int], copied: set[int]) -> bool:
    """Whether the kernel writes to memory that a copied input shares with another. The copy would not share it."""
    by_storage = collections.defaultdict(set)
    for index, tensor in enumerate(inputs):
        by_storage[tensor.untyped_storage().data_ptr()].add(index)
    return any(len(group) > 1 and group & copied and group & mutated for group in by_storage.values())


def can_capture(lowered: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether the whole graph runs on one GPU, with no known sync. A CUDA graph would freeze a value from the host."""
    if not inputs or not all(map(is_strided, inputs)):
        return False
    # Only an operator's first result counts: attention also returns its random seed, on the host.
    nodes = [node for node in lowered.graph.nodes if node.target is not operator.getitem]
    devices = {results[0].device for node in nodes if (results := tensors(inductor.fake_value(node)))}
    return len(devices) == 1 and devices.pop().type in CAPTURE_BY_DEVICE and not inductor.is_known_to_sync(lowered)
