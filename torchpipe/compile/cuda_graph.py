"""Replaying a compiled step as a CUDA graph. This has not run on a GPU: its logic is tested with a stand-in."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import torch_private
from torchpipe.compile.cuda_capture import Recording, record
from torchpipe.compile.verify import dry_run
from torchpipe.utils.errors import warn
from torchpipe.utils.nested import tensors

RECORDERS = {"cuda": record}
SETTLED_REPLAYS = 64  # a tensor that stays in place this long is cheaper to record again than to copy


class _Slot:
    """Fixed memory for an input that moves. It has the input's strides, since generated kernels have them built in."""

    def __init__(self, like: Tensor) -> None:
        self.tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        # An expanded axis holds one row, and torch refuses to write to it as if it had many.
        self._own_rows = None
        if 0 in like.stride():
            self._own_rows = tuple(slice(None if stride else 1) for stride in like.stride())
        self.fill(like)

    def fill(self, given: Tensor) -> None:
        if self._own_rows is None:
            self.tensor.copy_(given)
        else:
            self.tensor[self._own_rows].copy_(given[self._own_rows])

    def holds(self, given: Tensor) -> bool:
        return torch.allclose(self.tensor, given, rtol=0, atol=0, equal_nan=True)


class Replayed:
    """A kernel, run as a recording where it can be. A recording holds addresses, so values are copied to and from it.

    Args:
        kernel: A function of tensors that all lie on one device.
        inputs: Its inputs for one batch, which recording may write to.
        resident: The ``id`` of each tensor that is expected to stay where it is. One that does not gets a slot later.
    """

    def __init__(self, kernel: Callable[..., Any], inputs: Sequence[Tensor], resident: set[int]) -> None:
        self._kernel = kernel
        self._resident = [number for number, tensor in enumerate(inputs) if id(tensor) in resident]
        self._recording: Recording | None = None
        self._record(*inputs)

    @torch.no_grad()
    def _record(self, *inputs: Tensor) -> None:
        self._replays = 0
        self._addresses = self._addresses_in(inputs)
        fixed = [tensor.detach() for tensor in inputs]
        moving = set(range(len(inputs))).difference(self._resident)
        slots = {number: _Slot(inputs[number]) for number in sorted(moving)}
        for number, slot in slots.items():
            fixed[number] = slot.tensor
        before = _versions(fixed)
        recording = RECORDERS[inputs[0].device.type](self._kernel, fixed)
        written = {number for number, version in _versions(fixed).items() if version != before[number]}
        # BatchNorm's own kernels write the running statistics and leave their version.
        written.update(number for number, slot in slots.items() if not slot.holds(inputs[number]))
        if recording is None or _slots_hide_a_write(inputs, written, moving):
            return
        self._recording, self._slots = recording, slots
        self._written_slots = sorted(written & moving)
        self._written_in_place = sorted(written - moving)

    def _addresses_in(self, inputs: Sequence[Tensor]) -> list[int]:
        return [inputs[number].data_ptr() for number in self._resident]

    def _follow(self, inputs: Sequence[Tensor]) -> None:
        """Record again, for tensors that have moved."""
        if self._replays < SETTLED_REPLAYS:
            known = zip(self._resident, self._addresses)
            self._resident = [number for number, address in known if inputs[number].data_ptr() == address]
        self._recording, self._slots = None, {}  # first, so that the new one can have their memory
        try:
            dry_run(self._record, inputs)
        except Exception as error:
            warn(f"Despite compile=True, a Step goes on without a CUDA graph: {error}")

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Any:
        if self._recording is not None and self._addresses_in(inputs) != self._addresses:
            self._follow(inputs)
        if self._recording is None:
            return self._kernel(*inputs)
        for number, slot in self._slots.items():
            slot.fill(inputs[number])
        self._recording.replay()
        self._replays += 1
        for number in self._written_slots:
            inputs[number].copy_(self._slots[number].tensor)
        if self._written_in_place:
            # Autograd and a Feed go by a tensor's version, which a replay does not move.
            torch.autograd.graph.increment_version([inputs[number] for number in self._written_in_place])
        # The next replay of any recording overwrites the results, while a window still needs its gradients.
        return torch_private.copies(self._recording.results)


def _versions(inputs: Sequence[Tensor]) -> dict[int, object]:
    return {n: torch_private.version(tensor) for n, tensor in enumerate(inputs) if not tensor.is_inference()}


def _slots_hide_a_write(inputs: Sequence[Tensor], written: set[int], moving: set[int]) -> bool:
    """Whether a write reaches memory that several inputs share. Their slots would not share it."""
    sharers = collections.defaultdict(set)
    for number, tensor in enumerate(inputs):
        sharers[tensor.untyped_storage().data_ptr()].add(number)
    return any(len(group) > 1 and group & moving and group & written for group in sharers.values())


def can_replay(lowered: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether there is a recorder for this graph. A value from the host would be frozen in a recording."""
    if not inputs or not all(isinstance(value, Tensor) and value.layout is torch.strided for value in inputs):
        return False
    # Only an operator's first result counts: attention also returns its random seed, on the host.
    results = (tensors(node.meta.get("val")) for node in lowered.graph.nodes if node.target is not operator.getitem)
    devices = {each[0].device for each in results if each}
    if len(devices) != 1 or devices.pop().type not in RECORDERS:
        return False
    return not torch_private.is_known_to_sync(lowered)
