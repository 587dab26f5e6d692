"""The processes that run one chain: the protocol, and the case of a single process.

``distributed/multi_process.py`` has the case of several.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from torchpipe.core.protocols import Batch, Call, Data

T = TypeVar("T")


class RankFailed(Exception):
    """Another process has reported an error, and waits for this one."""


class GradientReducer(Protocol):
    """Averages one update's gradients over the data-parallel ranks."""

    def before_last_backward(self) -> None:
        """The next backward pass completes the gradients, so averaging may begin while it runs."""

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

    This base class is the group of one process. Sums and gathers take each data-parallel rank once.

    Attributes:
        size: The number of processes.
        data_size: The number of data-parallel ranks, which get different batches. Each may be several processes.
        data_rank: This process's number among those.
        in_lockstep: Between two batches, all processes are at the same batch.
        step_communicates: A Step runs collectives, so each process has to run every forward and backward pass.
        will_pad: It is known that some rank will be out of data before the others.
    """

    size = data_size = 1
    data_rank = 0
    in_lockstep = True
    step_communicates = will_pad = False

    def all_reduce(self, node: int, *values: float) -> list[float] | None:
        """Sum ``values`` at the node with this number. None if a process has skipped it; then all must skip it."""
        return list(values)

    def all_reduce_tensor(self, number: Tensor) -> Tensor:
        """Sum a number that stays on its device. No process may skip this."""
        return number

    def collective(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """A block that all processes enter. It gets torch's process group of the data-parallel ranks."""
        return contextlib.nullcontext()

    def wrap_step(self, step: Any, call: Call) -> Call:
        """Wrap the function that gets the inputs of a Step's node."""
        return call

    def gather(self, value: T) -> list[T]:
        """Each data-parallel rank's ``value``."""
        return [value]

    def largest(self, value: int) -> int:
        """The largest ``value`` of any process."""
        return value

    def on_main(self, fn: Callable[[], T]) -> T:
        """Call ``fn`` on rank 0. All ranks get its result or its error."""
        return fn()

    def shared_rng(self) -> contextlib.AbstractContextManager[None]:
        """A block in which all ranks draw rank 0's random numbers."""
        return contextlib.nullcontext()

    def reducer(self, parameters: Callable[[], list[Tensor]]) -> GradientReducer | None:
        """The reducer for the gradients of ``parameters``."""
        return None

    def in_pass(self, data: Data, alarms: Callable[[], tuple[int, bool]]) -> contextlib.AbstractContextManager[None]:
        """The block in which a pass runs. ``alarms`` gives this process's signal, and whether its timer is due."""
        return contextlib.nullcontext()

    def sync_step(self) -> tuple[int, bool, bool]:
        """Between two batches of several processes: the signal, the timer and the stop that all of them act on."""
        raise NotImplementedError

    def is_out_of_data(self, data: Data) -> bool:
        """Whether it is known, right after ``sync_step``, that no rank has another batch."""
        return data.has_next() is False

    def batches(self, own: Iterator[Batch]) -> Iterator[Batch]:
        """The batches that this process runs, given the rest of its ``own`` shard."""
        return own

    def end_batch(self) -> None:
        """The chain has run. Take part in the updates that only other processes have reached."""

    def end_batches(self, samples: int, batches: int, tokens: float) -> Totals:
        """After the last batch: leave all ranks with the same decisions and the same buffers."""
        return Totals(samples, batches, tokens=tokens)

    def end_pass(self, summary: dict[str, Any], is_cut: bool) -> None:
        """Give all ranks the same numbers to decide by."""

    def report_failure(self) -> bool:
        """After an error in a pass: have the other processes raise RankFailed. False if they cannot be reached."""
        return False

    def end_stage(self, signal: int) -> int:
        """Share any stop, and return the signal that all ranks act on."""
        return signal

    def state_dict(self) -> dict[str, Any]:
        """What only this process knows in the middle of a pass."""
        return {"buffers": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
