"""Collect: keeping every batch of a pass, and joining them at its end."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from torchpipe.core.context import context, current
from torchpipe.core.metrics_buffer import MAX_WAITING_BYTES
from torchpipe.core.node import Node
from torchpipe.core.traits import Traits
from torchpipe.ops.accumulators import A, Accumulator, AccumulatorNode
from torchpipe.ops.joining import Padding, joined
from torchpipe.state.packed_list import Blocks
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import map_tensors, snapshot, tensors
from torchpipe.utils.reprs import short_repr


class Collect(Accumulator):
    """Join the batches of a pass, on the CPU and in the data's order. Tuples and mappings are joined part by part.

    Args:
        pad: The value with which to fill batches up to one shape. Without it, ragged batches are an error.

    Metric and ``predict`` join by the same rule. A list holds samples if it has an entry for each, and fields if each
    of its tensors has a row for each. A tensor is joined along its first dimension, or along the second if only that
    follows the number of samples, as in an RNN's state. If both readings fit every batch, it is an error: return a
    tuple, or choose another batch size.
    """

    __node__: Node[Any] | None = None
    traits = Traits(is_opaque=False)
    pad: float | None = None

    def __init__(self, pad: float | None = None) -> None:
        if pad is not None and not isinstance(pad, numbers.Real):
            raise PipelineError(f"Collect's pad is the number to fill in, such as 0 or -100, not {short_repr(pad)}.")
        self.pad = pad

    def reset(self) -> None:
        # Each entry is (batch, rank, samples, data).
        self.batches = Blocks()
        self.on_cpu = 0
        self.device_bytes = 0

    def forward(self, data: Any) -> None:
        here = context()
        gets_batches = self.__node__ is None or not self.__node__.is_reduced
        samples = getattr(current.get(), "samples", None) if gets_batches else None
        self.batches.append((here.batch, here.rank, samples, snapshot(data)))
        self.device_bytes += sum(tensor.nbytes for tensor in tensors(data) if not tensor.is_cpu)
        if self.device_bytes >= MAX_WAITING_BYTES:
            self._to_cpu()

    def _to_cpu(self) -> None:
        """Copying is a host sync, so it is done for many batches at once."""
        self.batches[self.on_cpu :] = map_tensors(lambda tensor: tensor.cpu(), self.batches[self.on_cpu :])
        self.on_cpu = len(self.batches)
        self.device_bytes = 0

    def merge(self, other: Any) -> None:
        self.batches += other.batches

    def __make_node__(self) -> Node[Any]:
        return CollectingNode(self)

    def calculate(self) -> Any:
        pad = self.pad
        return self._joined(lambda data: data, None if pad is None else lambda _: pad)

    def _joined(self, pick: Callable[[Any], Any], padding: Padding | None) -> Any:
        self._to_cpu()
        entries = sorted(self.batches, key=lambda entry: entry[:2])
        return joined([pick(data) for *_, data in entries], [samples for _, _, samples, _ in entries], padding)


class CollectingNode(AccumulatorNode[A]):
    """Stores the ``batches`` of a Collect in blocks, so that each checkpoint encodes only the new batches."""

    _is_emitting = False

    def end_pass(self) -> Any:
        self._is_emitting = True  # other processes get the batches as they are, with their classes
        try:
            return super().end_pass()
        finally:
            self._is_emitting = False

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        batches = state["own"].get("batches") if isinstance(state["own"], dict) else None
        if not isinstance(batches, Blocks) or self._is_emitting:
            return state
        blocks, rest = batches.packed(str(self))
        return {**state, "own": {**state["own"], "batches": rest, "blocks": blocks}}

    def load_state_dict(self, state: dict[str, Any], of_all_ranks: Sequence[Any] | None = None) -> None:
        super().load_state_dict(_unpacked(state), of_all_ranks and list(map(_unpacked, of_all_ranks)))


def _unpacked(state: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(state["own"], dict) or not isinstance(state["own"].get("batches"), list):
        return state
    own = dict(state["own"])
    own["batches"] = Blocks.unpacked(own.pop("blocks", []), own["batches"])
    return {**state, "own": own}
