"""Operators that say when a stage of a Loop runs."""

from collections.abc import Sequence
from typing import Any

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import SKIP, CopiedNode, Node, Role, inside
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.traits import Traits
from torchpipe.core.update import is_update_node
from torchpipe.utils.errors import PipelineError, whole_number


class _Once(Operation):
    __node__: "_OnceNode"
    traits = Traits(is_opaque=False)

    def __init__(self, stage: Operand) -> None:
        self.stage = as_operator(stage)

    def forward(self, data: Any) -> Any:
        return self.__node__.branches[0].run(data)


class AtStart(_Once):
    """A stage that runs once, before the first epoch. An Epoch in it that has no name is called ``start``.

    A checkpoint follows it, so a resume does not repeat it. The same holds for :class:`AtEnd`.
    """

    def __make_node__(self) -> Node[Any]:
        return _OnceNode(self, Role.AT_START)


class AtEnd(_Once):
    """A stage that runs once, after a planned end or a stop. An Epoch in it that has no name is called ``end``.

    It sees the weights that ``EarlyStop(restore=...)`` put back, and does not run after divergence. Any other operator
    in it gets the last epoch's summaries. If the run is continued, what it logged is dropped, and it runs again.
    """

    def __make_node__(self) -> Node[Any]:
        return _OnceNode(self, Role.AT_END)


class _OnceNode(CopiedNode[_Once]):
    """The Loop runs this stage apart from the epochs, and records in its state that it is done."""

    branch_names = ("stage",)

    def __init__(self, op: _Once, role: Role) -> None:
        super().__init__(op, conditional=True, returns_branch_output=True)
        self.role = role
        self.label = type(op).__name__
        self._is_done = False

    def check(self) -> None:
        if not self.is_stage or self.index or self.segment.owner is not None:
            name = type(self.op).__name__
            raise PipelineError(f"{self} must start a stage of a Loop.", f"Write tp.Loop(train, tp.{name}(stage)).")

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = Frequency("run", [1])
        return self.branches[0].infer(self.frequency)

    def end_pass(self) -> Any:
        return self.branches[0].end_pass()

    def state_dict(self) -> dict[str, Any]:
        return {"done": self._is_done}

    def load_state_dict(self, state: dict[str, Any], of_all_ranks: Sequence[Any] | None = None) -> None:
        self._is_done = state["done"]


class Repeat(Operation):
    """Run a stage ``n`` times in each epoch, each time on the same input, and give its last output.

    It may also stand in an Epoch's chain. A run resumes between two repetitions of a stage, and scheduler factories
    count all repetitions.
    """

    __node__: "_RepeatNode"
    traits = Traits(is_opaque=False)

    def __init__(self, n: int, stage: Operand) -> None:
        self.n = whole_number("Repeat's n", n)
        self.stage = as_operator(stage)

    def forward(self, data: Any) -> Any:
        return self.__node__.repeat(data, self.n)

    def __make_node__(self) -> Node[Any]:
        return _RepeatNode(self)


class _RepeatNode(CopiedNode[Repeat]):
    branch_names = ("stage",)

    def __init__(self, op: Repeat) -> None:
        super().__init__(op, conditional=True, counts_inputs=True, returns_branch_output=True)
        self.label = self.stored_name = f"{type(op).__name__}({op.n})"
        self.finished = 0

    def check(self) -> None:
        self.traits = self.traits.replace(needs_all_ranks=self.is_stage)
        self._updates = {update for node in filter(is_update_node, inside(self)) for update in node.updates}

    def repeat(self, data: Any, n: int) -> Any:
        run = self.scope.run
        cut_before = run.cut_stage
        if not self.is_stage:
            self.finished = 0  # only a stage resumes in the middle
        output = SKIP
        while self.finished < n and not (self._updates and all(each.has_reached_limit for each in self._updates)):
            earlier = output
            output = self.branches[0].run(data)
            if run.cut_stage != cut_before:
                return earlier if output is SKIP else output  # this repetition continues if the run does
            self.finished += 1
            if self.is_stage:
                self.scope.process_group.end_stage(signal=0)  # one process's own clock may have asked for a stop
                if run.stopping:
                    break
        self.finished = 0
        return output

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        leaving = self.branches[0].infer(frequency.repeated(self.op.n))
        return leaving if self.traits.reduces else frequency

    def end_pass(self) -> Any:
        return self.branches[0].end_pass()

    def state_dict(self) -> dict[str, Any]:
        return {"finished": self.finished}

    def load_state_dict(self, state: dict[str, Any], of_all_ranks: Sequence[Any] | None = None) -> None:
        self.finished = state["finished"]
