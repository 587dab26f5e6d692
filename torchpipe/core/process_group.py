"""The processes that run one chain: the protocol, and the case of a single process.

``distributed/multi_process.py`` has the case of several.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from torchpipe.core.protocols import Batch, Data

T = TypeVar("T")


class GradientReducer(Protocol):
    """Averages one update's gradients over the processes."""

    needs_every_backward: bool

    def watch(self, loss: Tensor, is_last: bool) -> Tensor:
        """The tensor to call ``backward`` on. ``is_last`` marks the last call before the optimizer step."""

    def finish(self) -> None:
        """The gradients are about to be used."""


class Totals(NamedTuple):
    """What all processes together have run in a pass. ``signal`` is the one that ended the pass early, or 0."""

    samples: int
    batches: int
    signal: int = 0
    tokens: float = 0


class ProcessGroup:
    """The processes that run one chain. All of them call each method, in the same order.

    This base class is the group of one process.

    Attributes:
        in_lockstep: Between two batches, all processes are at the same batch.
    """

    size = 1
    in_lockstep = True

    def all_reduce(self, node: int, *values: float) -> list[float] | None:
        """Sum ``values`` at the node with this number. None if a process has skipped it; then all must skip it."""
        return list(values)

    def all_reduce_tensor(self, node: int, number: Tensor) -> Tensor | None:
        """Sum a number that stays on its device. None if the sum is known to be 0. All processes are at this node."""
        return number

    def mean_on_main(self, tensors: list[Tensor | None]) -> list[Tensor | None] | None:
        """The mean of each tensor, on rank 0. The other ranks get None."""
        return tensors

    def gather(self, value: T) -> list[T]:
        """Each process's ``value``."""
        return [value]

    def on_main(self, fn: Callable[[], T]) -> T:
        """Call ``fn`` on rank 0. All ranks get its result or its error."""
        return fn()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's values."""

    def shared_rng(self) -> contextlib.AbstractContextManager[None]:
        """A block in which all ranks draw rank 0's random numbers."""
        return contextlib.nullcontext()

    def reducer(self, parameters: Callable[[], list[Tensor]], node: int) -> GradientReducer | None:
        """The reducer for the gradients of ``parameters``, which are complete after the node with this number."""
        return None

    def sync_step(self, data: Data, signal: int, timer_is_due: bool) -> tuple[int, bool]:
        """Between two batches: share any stop, and return the signal and the timer that all ranks act on."""
        return signal, timer_is_due

    def is_out_of_data(self, data: Data) -> bool:
        """Whether it is known, right after ``sync_step``, that no rank has another batch."""
        return data.has_next() is False

    def batches(self, own: Iterator[Batch]) -> Iterator[Batch]:
        """The batches that this process runs, given the rest of its ``own`` shard."""
        return own

    def end_batches(self, samples: int, batches: int, tokens: float) -> Totals:
        """After the last batch: leave all ranks with the same decisions and the same buffers."""
        return Totals(samples, batches, tokens=tokens)

    def share_summary(self, summary: dict[str, Any]) -> None:
        """Give all ranks the same numbers to decide by."""

    def end_stage(self, signal: int) -> int:
        """Share any stop, and return the signal that all ranks act on."""
        return signal

    def state_dict(self) -> Any:
        """What only this process knows in the middle of a pass."""

    def load_state_dict(self, state: Any) -> None:
        pass
