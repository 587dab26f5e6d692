"""Replay a compiled Step as a CUDA graph. This version has not run on a GPU: its logic is tested with a stand-in."""

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import cuda_capture
from torchpipe.compile.torch_private import inductor
from torchpipe.compile.verify import Kernel, Verifier, first_line, is_strided
from torchpipe.utils.errors import warn
from torchpipe.utils.nested import tensors
from torchpipe.utils.torch_private import foreach, tensor_version, without_grad

CAPTURE_BY_DEVICE: dict[str, Any] = {"cuda": cuda_capture}
MIN_STATIC_REPLAYS = 64  # if a tensor keeps its address this long, capturing again costs less than copying it each step
MOST_SHAPES = 128


def is_plain_on(device: torch.device, tensor: Tensor) -> bool:
    """Whether a CUDA graph on this device can read a tensor by its address."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.device == device


def _fixed_like(tensor: Tensor) -> Tensor:
    """Fixed memory for an input whose address changes. It has the input's strides, which generated kernels rely on."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _stored_part(tensor: Tensor) -> Tensor:
    """torch rejects a write to an expanded axis, so only its one stored row is copied."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


class CudaGraphs:
    """Runs a kernel as a CUDA graph for each set of dynamic sizes that recurs, up to ``MOST_SHAPES``.

    Args:
        kernel: A function of sizes, and of tensors that are all on one device.
        inputs: The inputs of one batch. The capture may write to them.
        static_ids: The ``id`` of each input that is read in place. If its address changes soon, it is copied instead.
        verifier: Undoes the writes of a later capture.
    """

    def __init__(self, kernel: Kernel, inputs: Sequence[Any], static_ids: set[int], verifier: Verifier) -> None:
        self._kernel = kernel
        self._verifier = verifier
        self._sizes = [index for index, value in enumerate(inputs) if not isinstance(value, Tensor)]
        self._static = [i for i, value in enumerate(inputs) if isinstance(value, Tensor) and id(value) in static_ids]
        self._seen: set[tuple[int, ...]] = set()
        self._graphs: dict[tuple[int, ...], _Replay] = {}
        self._can_capture = True
        self._replays = 0
        self._addresses = self._static_addresses(inputs)
        self._capture(*inputs)

    def _static_addresses(self, inputs: Sequence[Any]) -> list[int]:
        return list(map(Tensor.data_ptr, map(inputs.__getitem__, self._static)))

    def _capture(self, *inputs: Any) -> None:
        replay = _Replay(self._kernel, inputs, self._static)
        self._can_capture = replay.graph is not None
        if self._can_capture:
            self._graphs[tuple([inputs[index] for index in self._sizes])] = replay

    def _follow_moved_inputs(self, inputs: Sequence[Any]) -> None:
        if self._replays < MIN_STATIC_REPLAYS:
            known = zip(self._static, self._addresses)
            self._static = [index for index, address in known if inputs[index].data_ptr() == address]
        self._addresses = self._static_addresses(inputs)
        self._replays = 0
        self._seen.update(self._graphs)
        self._graphs.clear()  # freed first, so that the new graphs can reuse the memory

    def __call__(self, *inputs: Any) -> Any:
        if self._static_addresses(inputs) != self._addresses:
            self._follow_moved_inputs(inputs)
        sizes = tuple([inputs[index] for index in self._sizes])
        if sizes not in self._graphs and self._can_capture and len(self._graphs) < MOST_SHAPES:
            self._capture_if_seen(sizes, inputs)
        if (replay := self._graphs.get(sizes)) is None:
            return self._kernel(*inputs)
        self._replays += 1
        return without_grad(replay, inputs)

    def _capture_if_seen(self, sizes: tuple[int, ...], inputs: Sequence[Any]) -> None:
        if sizes not in self._seen:
            if len(self._seen) > 64 * MOST_SHAPES:
                self._seen.clear()
            self._seen.add(sizes)
            return
        try:
            self._verifier.dry_run(self._capture, inputs)
        except Exception as error:
            self._can_capture = False
            warn(f"Despite compile=True, a Step continues without a CUDA graph: {first_line(error)}")


class _Replay:
    """One CUDA graph, whose values are copied in and out. ``graph`` is None if the kernel syncs with the host."""

    @torch.no_grad()
    def __init__(self, kernel: Kernel, inputs: Sequence[Any], static: list[int]) -> None:
        copied = {index for index, value in enumerate(inputs) if isinstance(value, Tensor)}.difference(static)
        fixed = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
        for index in copied:
            fixed[index] = _fixed_like(inputs[index])
        self._fixed = fixed
        self._copied = sorted(copied)
        self._buffers = [_stored_part(fixed[index]) for index in self._copied]
        self._has_expanded = any(0 in fixed[index].stride() for index in copied)
        self._fill(inputs)
        device = next(value.device for value in inputs if isinstance(value, Tensor))
        cuda, run, before = CAPTURE_BY_DEVICE[device.type], functools.partial(kernel, *fixed), _versions(fixed)
        # Libraries initialise themselves for a new stream in the first run, and may sync to do so.
        syncs = [cuda.warm_up(run, device)[1] for _ in range(2)][-1]
        mutated = {index for index, version in _versions(fixed).items() if version != before[index]}
        # BatchNorm's own kernels write the running statistics without changing their version.
        mutated.update(i for i in copied if not torch.allclose(fixed[i], inputs[i], rtol=0, atol=0, equal_nan=True))
        self._mutated_buffers, self._mutated_static = sorted(mutated & copied), sorted(mutated - copied)
        self.graph = None if syncs or _mutates_shared_memory(inputs, mutated, copied) else cuda.capture(run, device)

    def _fill(self, inputs: Sequence[Any]) -> None:
        if self._copied:
            sources = [inputs[index] for index in self._copied]
            foreach("copy_", self._buffers, list(map(_stored_part, sources)) if self._has_expanded else sources)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        assert self.graph is not None
        self._fill(inputs)
        self.graph.replay()
        for index in self._mutated_buffers:
            inputs[index].copy_(self._fixed[index])
        if self._mutated_static:
            # Autograd and a Feed detect writes by a tensor's version, which a replay does not change.
            torch.autograd.graph.increment_version([inputs[index] for index in self._mutated_static])
        # The next replay of any graph overwrites the results.
        return [each.clone() if isinstance(each, Tensor) else each for each in self.graph.results]


def _versions(inputs: Sequence[Any]) -> dict[int, int]:
    return {i: tensor_version(v) for i, v in enumerate(inputs) if isinstance(v, Tensor) and not v.is_inference()}


def _mutates_shared_memory(inputs: Sequence[Any], mutated: set[int], copied: set[int]) -> bool:
    """Whether the kernel writes to memory that a copied input shares with another. The copy would not share it."""
    by_storage = collections.defaultdict(set)
    for index, tensor in enumerate(inputs):
        if isinstance(tensor, Tensor):
            by_storage[tensor.untyped_storage().data_ptr()].add(index)
    return any(len(group) > 1 and group & copied and group & mutated for group in by_storage.values())


def are_on_one_gpu(values: Sequence[Any]) -> bool:
    """A CUDA graph would freeze a value from the host."""
    found = [value for value in values if isinstance(value, Tensor)]
    devices = {tensor.device for tensor in found}
    return len(devices) == 1 and devices.pop().type in CAPTURE_BY_DEVICE and all(map(is_strided, found))


def can_capture(lowered: GraphModule) -> bool:
    """Whether the whole graph runs on one GPU, with no known sync."""
    # Only an operator's first result counts: attention also returns its random seed, on the host.
    nodes = [node for node in lowered.graph.nodes if node.target is not operator.getitem and node.op != "output"]
    results = [results[0] for node in nodes if (results := tensors(inductor.fake_value(node)))]
    return are_on_one_gpu(results) and not inductor.is_known_to_sync(lowered)
