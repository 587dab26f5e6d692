"""What one update's gradients were computed from, so that they can be computed again."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchpipe.core.context import Scope
from torchpipe.core.node import Node
from torchpipe.core.protocols import Call
from torchpipe.utils import rng_state
from torchpipe.utils.nested import tensors

MOST_BYTES = 256 << 20  # of the earlier micro-batches' inputs


class MicroBatch:
    """The inputs of an update's Steps, and the RNG state before them.

    Attributes:
        weighting: The update's ``items``, ``counted_fraction`` and ``is_sum``, once Backward has been reached.
    """

    __slots__ = ("batch", "indices", "inputs", "rng", "samples", "weighting")

    def __init__(self, scope: Scope) -> None:
        self.batch = scope.batch
        self.samples = scope.samples
        self.indices = None if scope.is_padding else scope.rows()
        self.rng = rng_state.mark(scope.device, torch_only=not scope.run.is_recoverable)
        self.inputs: dict[Node[Any], Any] = {}
        self.weighting: tuple[float, Tensor | None, bool] | None = None

    def indices_of(self, rows: Iterable[int]) -> list[int]:
        """Where these rows are in the data. It is empty for data without indices."""
        return [] if self.indices is None else [int(self.indices[row]) for row in rows]


def recording(update: Any, node: Node[Any], call: Call) -> Call:
    """Wrap the call of a node at which an update's gradients begin, to keep its input in the update's journal."""

    def record(data: Any) -> Any:
        if not update.scope.in_closure:
            if update.micro_batch is None or node in update.micro_batch.inputs:
                if not update.accumulation.is_open:
                    update.forget_journal()
                update.micro_batch = update.journal.add(update.scope)
            update.micro_batch.inputs[node] = data
        return call(data)

    return record


class Journal:
    """The micro-batches of one update.

    Attributes:
        number: The number of the update in its run, from 0. Dropped updates count too.
        is_whole: It has the inputs of all micro-batches so far.
        stepped: The optimizers that have been given the update's gradients.
    """

    def __init__(self, update: Any, is_whole: bool = True) -> None:
        run = update.scope.run
        self.update = update
        self.number = run.attempts
        self.epoch = run.epoch
        self.is_whole = is_whole
        self.micro_batches: list[MicroBatch] = []
        self.stepped: list[Any] = []
        self.bytes_so_far = self._earlier_bytes = 0

    def add(self, scope: Scope) -> MicroBatch:
        if self.micro_batches:
            self._earlier_bytes = self.nbytes()
            if self._earlier_bytes > MOST_BYTES:
                self.drop_inputs()
        self.micro_batches.append(MicroBatch(scope))
        return self.micro_batches[-1]

    def nbytes(self) -> int:
        inputs = self.micro_batches[-1].inputs.values() if self.micro_batches else ()
        return self._earlier_bytes + sum([each.numel() * each.itemsize for data in inputs for each in tensors(data)])

    def drop_inputs(self) -> None:
        self.is_whole = False
        self._earlier_bytes = 0
        for each in self.micro_batches:
            each.inputs.clear()

    def describe(self) -> str:
        """Such as ``epoch 2, batch 76``."""
        numbers = [each.batch for each in self.micro_batches] or [self.update.scope.batch]
        batches = f"batch {numbers[0]}" if numbers[0] == numbers[-1] else f"batches {numbers[0]} to {numbers[-1]}"
        return f"epoch {self.epoch}, {batches}"
