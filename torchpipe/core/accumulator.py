"""Operators that take many values and emit one."""

import copy
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchpipe.core import ranks
from torchpipe.core.context import context
from torchpipe.core.errors import PipelineError
from torchpipe.core.nested import detach, map_tensors
from torchpipe.core.operation import SKIP, Counts, Operation
from torchpipe.core.state import has_state

if TYPE_CHECKING:
    from torchpipe.core.plan import Place


class Accumulator(Operation):
    """The base of operators that gather a pass. Write ``reset()``, ``forward(data)`` and ``calculate()``.

    Operators on its right run once, on what ``calculate`` returns when the pass ends. Each place runs a shallow
    copy, so ``reset`` must assign fresh state; checkpoints save what it assigns. Define ``merge`` to run on several
    processes.
    """

    _role = "accumulator"
    _every: int | None = None

    def reset(self) -> None:
        """Assign blank state."""
        raise PipelineError(f"{type(self).__name__} needs a method reset(self) that assigns its blank state.")

    def calculate(self) -> Any:
        """Return the result for the values since ``reset``."""
        raise PipelineError(f"{type(self).__name__} needs a method calculate(self) that returns its result.")

    def merge(self, other: Any) -> None:
        """Add what ``other``, the same accumulator on another process, has gathered."""
        raise PipelineError(
            f"{type(self).__name__} cannot run on several processes yet. "
            "Give it a method merge(self, other) that adds the other's state to its own."
        )

    def _instantiate(self, place: "Place") -> Operation:
        return Gathering(self, place)


class Gathering(Operation):
    """An accumulator at one place: feeds its copy, and joins the copies of all processes when it emits."""

    def __init__(self, accumulator: Accumulator, place: "Place") -> None:
        self.accumulator, self.place, self.every = accumulator, place, accumulator._every
        self._meets = self.every is not None and not place.gathered
        self.own: Any = self._blank()
        self.filled = False
        self.count = 0

    def _blank(self) -> Any:
        twin = copy.copy(self.accumulator)
        twin.reset()
        return twin

    @property
    def _spread(self) -> bool:
        """Whether each process sees different values here."""
        return self.place.plan.team is not None and not self.place.gathered

    def forward(self, data: Any) -> Any:
        where = context()
        if where._replaying or (self._meets and not self.place.all_here()):
            return SKIP
        if not where._padding:
            self.own.forward(data if type(data) is Tensor and not data.requires_grad else detach(data))
            self.filled = True
        if self.every is None:
            return SKIP
        self.count += 1
        return self._end_pass() if self.count >= self.every else SKIP

    def _bind(self) -> None:
        if self._spread and type(self.accumulator).merge is Accumulator.merge:
            self.accumulator.merge(None)  # raises now, and not after a whole pass

    def _expect(self, counts: Counts) -> Counts:
        if counts is None:
            return None
        return [-(-count // self.every) if self.every else min(count, 1) for count in counts]

    def _end_pass(self) -> Any:
        whole = self.own if self.filled else None
        if self._spread:
            whole = self._joined(ranks.gather(map_tensors(lambda tensor: tensor.cpu(), self.state_dict())))
        result = SKIP if whole is None else whole.calculate()
        self._abandon_pass()
        return result

    def _abandon_pass(self) -> None:
        self.filled, self.count = False, 0
        self.own.reset()

    def _joined(self, states: list[dict[str, Any]]) -> Any:
        parts = [self._restored(state["own"]) for state in states if state["filled"]]
        for part in parts[1:]:
            parts[0].merge(part)
        return parts[0] if parts else None

    def _restored(self, state: dict[str, Any]) -> Any:
        twin = self._blank()
        if has_state(twin):
            twin.load_state_dict(state)
        else:
            vars(twin).update(state)
        return twin

    def state_dict(self) -> dict[str, Any]:
        if has_state(self.own):
            own = self.own.state_dict()
        else:
            given = vars(self.accumulator)
            own = {key: value for key, value in vars(self.own).items() if key not in given or value is not given[key]}
        return {"own": own, "filled": self.filled, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.own, self.filled, self.count = self._restored(state["own"]), state["filled"], state["count"]

    def _load_ranks(self, states: list[dict[str, Any]]) -> None:
        """Carry on from a different number of processes: rank 0 takes all that was gathered."""
        if self.place.gathered:
            self.load_state_dict(states[0])
            return
        whole = self._joined(states) if ranks.rank() == 0 else None
        self.own, self.filled, self.count = whole or self._blank(), whole is not None, states[0]["count"]
