"""Operators that say when a stage of a Loop runs."""

from typing import Any

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import SKIP, CopiedNode, Node
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.update import UpdateNode
from torchpipe.utils.errors import PipelineError, whole_number


class _Once(Operation):
    __node__: "OnceNode"

    def __init__(self, stage: Operand) -> None:
        self.stage = as_operator(stage)

    def forward(self, data: Any) -> Any:
        return self.__node__.branches[0].run(data)


class AtStart(_Once):
    """A stage that runs once, before the first round. An Epoch in it that has no name is called ``start``."""

    def __make_node__(self) -> Node[Any]:
        return OnceNode(self, "start")


class AtEnd(_Once):
    """A stage that runs once, after a planned end or a stop. An Epoch in it that has no name is called ``end``.

    It sees the weights that ``EarlyStop(restore=...)`` put back, and does not run after divergence. Any other operator
    in it gets the last round's summaries. If the run carries on, what it logged is dropped, and it runs again.
    """

    def __make_node__(self) -> Node[Any]:
        return OnceNode(self, "end")


class OnceNode(CopiedNode[_Once]):
    """The Loop runs its stage apart from the rounds, and says when that is ``done``."""

    branch_names = ("stage",)
    conditional = gives_branch_output = True

    def __init__(self, op: _Once, when: str) -> None:
        super().__init__(op)
        self.when = when
        self.done = False

    def check(self) -> None:
        if not self.is_stage or self.index or self.chain.owner is not None:
            name = type(self.op).__name__
            raise PipelineError(f"{self} must start a stage of a Loop.", f"Write tp.Loop(train, tp.{name}(stage)).")

    def expect(self, frequency: Frequency) -> Frequency:
        self.frequency = Frequency("run", [1])
        return self.branches[0].expect(self.frequency)

    def end_pass(self) -> Any:
        return self.branches[0].end_pass()

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]


class Repeat(Operation):
    """Run a stage ``n`` times in a round, each time on the same input, and give its last output."""

    __node__: "_RepeatNode"

    def __init__(self, n: int, stage: Operand) -> None:
        self.n = whole_number("Repeat's n", n)
        self.stage = as_operator(stage)

    def forward(self, data: Any) -> Any:
        return self.__node__.repeat(data, self.n)

    def __make_node__(self) -> Node[Any]:
        return _RepeatNode(self)


class _RepeatNode(CopiedNode[Repeat]):
    branch_names = ("stage",)
    conditional = counts_values = gives_branch_output = True

    def __init__(self, op: Repeat) -> None:
        super().__init__(op)
        self.finished = 0

    def check(self) -> None:
        self.needs_all_ranks = self.is_stage
        self._updates = {update for node in self.inside() if isinstance(node, UpdateNode) for update in node.updates}

    def repeat(self, data: Any, n: int) -> Any:
        run = self.scope.run
        cut_before = run.cut_stage
        if not self.is_stage:
            self.finished = 0  # only a stage carries on in the middle
        output = SKIP
        while self.finished < n and not (self._updates and all(each.has_reached_limit for each in self._updates)):
            earlier = output
            output = self.branches[0].run(data)
            if run.cut_stage != cut_before:
                return earlier if output is SKIP else output  # this turn goes on when the run does
            self.finished += 1
            if self.is_stage:
                self.scope.process_group.end_stage(signal=0)  # one process's own clock may have asked for a stop
                if run.stopping:
                    break
        self.finished = 0
        return output

    def expect(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        leaving = self.branches[0].expect(frequency.repeated(self.op.n))
        return leaving if self.gathers else frequency

    def end_pass(self) -> Any:
        return self.branches[0].end_pass()

    def state_dict(self) -> dict[str, Any]:
        return {"finished": self.finished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.finished = state["finished"]

    def stored_name(self) -> str:
        return self.label()

    def label(self) -> str:
        return f"{type(self.op).__name__}({self.op.n})"
