"""Operators that say when a stage of a Loop runs."""

from typing import Any

from torchpipe.base.errors import PipelineError, whole_number
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.pace import Pace
from torchpipe.core.place import SKIP, CopiedPlace, Place
from torchpipe.core.update import Member


class _Once(Operation):
    __place__: "OncePlace"

    def __init__(self, stage: Operand) -> None:
        self.stage = as_operator(stage)

    def forward(self, data: Any) -> Any:
        return self.__place__.branches[0].run(data)


class AtStart(_Once):
    """A stage that runs once, before the first round. An Epoch in it that has no name is called ``start``."""

    def __make_place__(self) -> Place[Any]:
        return OncePlace(self, "start")


class AtEnd(_Once):
    """A stage that runs once, after a planned end or a stop. An Epoch in it that has no name is called ``end``.

    It sees the weights that ``EarlyStop(restore=...)`` put back, and does not run after divergence. Any other operator
    in it gets the last round's summaries. If the run carries on, what it logged is dropped, and it runs again.
    """

    def __make_place__(self) -> Place[Any]:
        return OncePlace(self, "end")


class OncePlace(CopiedPlace[_Once]):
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

    def expect(self, pace: Pace) -> Pace:
        self.pace = Pace("run", [1])
        return self.branches[0].expect(self.pace)

    def end_pass(self) -> Any:
        return self.branches[0].end_pass()

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]


class Repeat(Operation):
    """Run a stage ``n`` times in a round, each time on the same input, and give its last output."""

    __place__: "_RepeatPlace"

    def __init__(self, n: int, stage: Operand) -> None:
        self.n = whole_number("Repeat's n", n)
        self.stage = as_operator(stage)

    def forward(self, data: Any) -> Any:
        return self.__place__.repeat(data, self.n)

    def __make_place__(self) -> Place[Any]:
        return _RepeatPlace(self)


class _RepeatPlace(CopiedPlace[Repeat]):
    branch_names = ("stage",)
    conditional = counts_values = gives_branch_output = True

    def __init__(self, op: Repeat) -> None:
        super().__init__(op)
        self.finished = 0

    def check(self) -> None:
        self.needs_all_ranks = self.is_stage
        self._updates = {update for place in self.inside() if isinstance(place, Member) for update in place.updates}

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
                self.scope.team.end_stage(signal=0)  # one process's own clock may have asked for a stop
                if run.stopping:
                    break
        self.finished = 0
        return output

    def expect(self, pace: Pace) -> Pace:
        self.pace = pace
        leaving = self.branches[0].expect(pace.repeated(self.op.n))
        return leaving if self.gathers else pace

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
