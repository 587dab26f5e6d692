"""What a plan leaves to others, each with the plain case of one process that runs eagerly.

A run chooses them when it is put together. ``parallel/`` has the Team of several processes, and ``capture/`` the
Backend of ``compile=True``.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor
from torch.optim import Optimizer

T = TypeVar("T")
Call = Callable[[Any], Any]
Batch = tuple[Any, int | None]
"""A batch, and the number of its samples if the data counted them."""


class Data(Protocol):
    """A position in an Epoch's data. ``data/cursor.py`` says what each method does."""

    def open(self) -> Iterator[Batch]: ...

    def has_next(self) -> bool | None: ...

    def advance(self) -> None: ...

    def why_empty(self) -> str: ...

    def release(self) -> None: ...


class GradientReducer:
    """Makes one update's gradients the same in all processes. This one is for a single process."""

    needs_every_backward = False

    def watch(self, loss: Tensor, closing: bool) -> Tensor:
        """What to call backward on. ``closing`` marks the last call of a window."""
        return loss

    def finish(self) -> None:
        """The gradients are about to be used."""


class Totals(NamedTuple):
    """What all processes together have run in a pass, and the signal for which one left it early, or 0."""

    samples: int
    batches: int
    signal: int = 0
    tokens: float = 0


class ProcessGroup(Protocol):
    """The processes that run one chain. All of them call each method, in the same order."""

    size: int
    in_step: bool  # between two batches, all are at the same one

    def total(self, node: int, *values: float) -> list[float] | None:
        """Meet at the place of this number, and add up ``values``. None if one skipped it; then all must."""

    def add_up(self, node: int, number: Tensor) -> Tensor | None:
        """The sum of a number that stays on its device, or None if that is known to be 0. All are at this place."""

    def mean_on_main(self, tensors: list[Tensor | None]) -> list[Tensor | None] | None:
        """The mean of each, in the first process. The others get None."""

    def gather(self, value: T) -> list[T]:
        """Each process's ``value``."""

    def on_main(self, fn: Callable[[], T]) -> T:
        """Call ``fn`` in the first process. All get its result, or its error."""

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give all the first process's values."""

    def same_draws(self) -> contextlib.AbstractContextManager[None]:
        """A block in which all draw the first process's random numbers."""

    def reducer(self, parameters: Callable[[], list[Tensor]], node: int) -> GradientReducer:
        """What averages the gradients of ``parameters``, which are whole after the place of this number."""

    def agree(self, data: Data, signal: int, timer_is_due: bool) -> tuple[int, bool]:
        """Between two batches, share any stop, and return the signal and the timer that all act on."""

    def is_out_of_data(self, data: Data) -> bool:
        """Whether it is known, right after ``agree``, that none has another batch."""

    def batches(self, own: Iterator[Batch]) -> Iterator[Batch]:
        """What this process runs, given the rest of its ``own`` share of a pass."""

    def end_batches(self, samples: int, batches: int, tokens: float) -> Totals:
        """Leave all with the same decisions and the same model."""

    def share_summary(self, summary: dict[str, Any]) -> None:
        """Give all the same numbers to decide by."""

    def end_stage(self, signal: int) -> int:
        """Share any stop, and return the signal that all act on."""

    def state_dict(self) -> Any:
        """What only this process knows in the middle of a pass."""

    def load_state_dict(self, state: Any) -> None: ...


class SingleProcess:
    """The Team of one process."""

    size = 1
    in_step = True

    def total(self, node: int, *values: float) -> list[float] | None:
        return list(values)

    def add_up(self, node: int, number: Tensor) -> Tensor | None:
        return number

    def mean_on_main(self, tensors: list[Tensor | None]) -> list[Tensor | None] | None:
        return tensors

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_main(self, fn: Callable[[], T]) -> T:
        return fn()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        pass

    def same_draws(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def reducer(self, parameters: Callable[[], list[Tensor]], node: int) -> GradientReducer:
        return GradientReducer()

    def agree(self, data: Data, signal: int, timer_is_due: bool) -> tuple[int, bool]:
        return signal, timer_is_due

    def is_out_of_data(self, data: Data) -> bool:
        return data.has_next() is False

    def batches(self, own: Iterator[Batch]) -> Iterator[Batch]:
        return own

    def end_batches(self, samples: int, batches: int, tokens: float) -> Totals:
        return Totals(samples, batches, tokens=tokens)

    def share_summary(self, summary: dict[str, Any]) -> None:
        pass

    def end_stage(self, signal: int) -> int:
        return signal

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        pass


class Backend:
    """Does the work on tensors. This one calls PyTorch as a hand-written loop would."""

    def forward(self, node: int, eager: Call) -> Call:
        """What runs the Step at the place of this number."""
        return eager

    def loss_to_differentiate(self, node: int, loss: Tensor) -> Tensor | None:
        """What the Backward at this place calls backward on. None if the gradients are there already."""
        return loss

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        pass
