"""Operators that take many values and emit one."""

from typing import Any, TypeVar

from torch import Tensor

from torchpipe.core.context import current
from torchpipe.core.directions import Directions, declared_by
from torchpipe.core.frequency import Frequency
from torchpipe.core.node import SKIP, Node, assigned_since, shallow_copy
from torchpipe.core.operation import Operation
from torchpipe.core.process_group import Call
from torchpipe.upgrade import pickles
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import detach, map_tensors
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_built_in


class Accumulator(Operation):
    """The base of operators that gather a pass. Write ``reset()``, ``forward(data)`` and ``calculate()``.

    Operators on its right run once, on what ``calculate`` returns when the pass ends. Each place runs a shallow
    copy, so ``reset`` must assign fresh state; checkpoints save what it assigns. Define ``merge`` to run on several
    processes. Set ``higher_is_better`` to tell ``mode="auto"`` which way the result improves.

    Example::

        class Count(tp.Accumulator):
            def reset(self):
                self.count = 0

            def forward(self, targets):
                self.count += len(targets)

            def calculate(self):
                return self.count

        chain = step ** tp.Select("targets") ** Count() ** tp.Log("samples")
        assert tp.Epoch(chain, net, feed).run()["samples"] == len(y)
    """

    def reset(self) -> None:
        """Assign blank state."""
        raise PipelineError(f"{type(self).__name__} needs a method reset(self) that assigns its blank state.")

    def calculate(self) -> Any:
        """Return the result for the values since ``reset``."""
        raise PipelineError(f"{type(self).__name__} needs a method calculate(self) that returns its result.")

    def merge(self, other: Any) -> None:
        """Add what ``other``, the same accumulator on another process, has gathered."""
        raise PipelineError(
            f"{type(self).__name__} cannot run on several processes yet.",
            "Give it a method merge(self, other) that adds the other's state to its own.",
        )

    def __make_node__(self) -> Node[Any]:
        return AccumulatorNode(self)


A = TypeVar("A", bound=Accumulator)


class AccumulatorNode(Node[A]):
    """Feeds a copy of the accumulator, and joins the copies of all processes when it emits.

    Args:
        op: The accumulator.
        every: Emit after this many values too.
    """

    gathers = True
    keeps_state = True

    def __init__(self, op: A, every: int | None = None) -> None:
        super().__init__(op)
        self.every = every
        self.filled = False
        self.count = 0

    def check(self) -> None:
        self.needs_all_ranks = not self.is_reduced
        self.uses_collectives = self.every is not None and not self.is_reduced
        if type(self.op).reset is Accumulator.reset:
            self.op.reset()

    def check_result_is_used(self) -> None:
        if self.every is None and not self.runs_users_code and not _goes_on(self):
            raise PipelineError(f"Nothing gets the result of {self}.", 'Add ** tp.Log("name") after it.')

    def expect(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        if self.is_stage and frequency.total is not None:
            frequency = frequency._replace(counts=[frequency.total])  # the pass of a stage is the whole run
        if self.every is not None:
            return frequency.grouped(self.every)
        counts = None if frequency.counts is None else [min(count, 1) for count in frequency.counts]
        return Frequency(frequency.unit and ("run" if self.is_stage else "pass"), counts)

    def directions(self, incoming: Directions) -> Directions:
        keeps_direction = getattr(self.op, "__keeps_direction__", False) and is_built_in(type(self.op))
        return incoming if keeps_direction else declared_by(self.op)

    def start(self) -> None:
        self.own = self._blank()

    def bind(self) -> None:
        if self._is_spread and type(self.op).merge is Accumulator.merge:
            self.op.merge(None)  # raises now, and not after a whole pass

    @property
    def _is_spread(self) -> bool:
        """Whether each process sees different values here."""
        return self.scope.process_group.size > 1 and not self.is_reduced

    def forward(self) -> Call:
        return self._add

    def _add(self, data: Any) -> Any:
        scope = current.get() or self.scope
        if scope.replaying or (self.uses_collectives and not self.all_here()):
            return SKIP
        if not scope.padding:
            self.own.forward(data if type(data) is Tensor and not data.requires_grad else detach(data))
            self.filled = True
        if self.every is None:
            return SKIP
        self.count += 1
        return self.end_pass() if self.count >= self.every else SKIP

    def end_pass(self) -> Any:
        whole = self.own if self.filled else None
        if self._is_spread:
            own = map_tensors(lambda tensor: tensor.cpu(), self.state_dict())
            whole = self._joined(self.scope.process_group.gather(own))
        result = SKIP if whole is None else whole.calculate()
        self.abandon_pass()
        return result

    def abandon_pass(self) -> None:
        self.filled = False
        self.count = 0
        self.own.reset()

    def _blank(self) -> A:
        twin = shallow_copy(self.op)
        vars(twin)[pickles.NODE] = self
        twin.reset()
        return twin

    def _joined(self, states: list[dict[str, Any]]) -> A | None:
        parts = [self.restored(state["own"]) for state in states if state["filled"]]
        for part in parts[1:]:
            parts[0].merge(part)
        return parts[0] if parts else None

    def gathered_state(self) -> Any:
        """What the copy has gathered."""
        return (
            self.own.state_dict()
            if has_state(self.own)
            else assigned_since(self.own, {**vars(self.op), pickles.NODE: self})
        )

    def restored(self, state: Any) -> A:
        """A copy that has what ``gathered_state`` gave."""
        twin = self._blank()
        if has_state(twin):
            twin.load_state_dict(state)
        else:
            vars(twin).update(state)
        return twin

    def state_dict(self) -> dict[str, Any]:
        return {"own": self.gathered_state(), "filled": self.filled, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.own = self.restored(state["own"])
        self.filled = state["filled"]
        self.count = state["count"]

    def load_regrouped(self, states: list[Any], rank: int) -> None:
        """The first process takes all that was gathered."""
        self.load_state_dict(states[0])
        if not self.is_reduced:
            whole = self._joined(states) if rank == 0 else None
            self.own = self._blank() if whole is None else whole
            self.filled = whole is not None


def _goes_on(node: Node[Any]) -> bool:
    """Whether any operator gets what a place emits when its pass ends."""
    if node is not node.chain.nodes[-1]:
        return True
    owner = node.chain.owner
    return owner is not None and owner.gives_branch_output and _goes_on(owner)
