"""The base of operators whose state belongs to the place where they are used."""

from collections.abc import Callable
from typing import Any, TypeVar

from torchpipe.base.errors import PipelineError
from torchpipe.base.nested import map_containers
from torchpipe.base.state import objects_in
from torchpipe.core.operation import Operation
from torchpipe.core.pace import Pace
from torchpipe.core.place import (
    SKIP,
    Branch,
    CopiedPlace,
    Operator,
    Place,
    assigned_since,
    is_operator,
    operators_in,
)
from torchpipe.core.seams import Call


class Stateful(Operation):
    """The base of operators with running state or branches. Write ``reset()`` and ``forward(data)``.

    Each place runs a shallow copy, so what ``__init__`` makes is shared between places, and state belongs in ``reset``.
    Checkpoints hold what ``reset`` and later calls assign, or your ``state_dict`` if you write one, and always the
    modules, optimizers and random generators among the attributes.

    Attributes from ``__init__`` that are operators, or tuples, lists or dicts of them, are branches. They are checked,
    printed, ended and checkpointed with the chain, and run when you call them. Such a call may return ``tp.SKIP``.
    After an interruption inside a branch ``forward`` starts again, so change state after the call.

    Example::

        class Doubling(tp.Stateful):  # runs its branch on the 1st, 2nd, 4th, 8th... value
            def __init__(self, op):
                self.op = op

            def reset(self):
                self.seen = 0

            def forward(self, data):
                if self.seen & (self.seen + 1) == 0:
                    self.op(data)
                self.seen += 1
                return data
    """

    def reset(self) -> None:
        """Assign blank state. It is called once for each place, when the modules are on their device."""

    def end_pass(self) -> Any:
        """Return a value for the operators on the right, or ``tp.SKIP`` or None. A stage's pass is the whole run."""
        return SKIP

    def end_run(self) -> Callable[[], Any] | None:
        """``run()`` has come to its planned end or to a stop. That may happen again, so change only memory.

        Return a function that undoes the change if the run carries on, or None.
        """
        return None

    def __make_place__(self) -> Place[Any]:
        return StatefulPlace(self)


S = TypeVar("S", bound=Stateful)


class StatefulPlace(CopiedPlace[S]):
    conditional = keeps_state = saves_all = True

    def __init__(self, op: S) -> None:
        super().__init__(op)
        self.branch_names = tuple(name for name, value in vars(op).items() if operators_in(value))

    def check(self) -> None:
        self.meets = not self.gathered  # it may call mean_over_ranks

    def expect(self, pace: Pace) -> Pace:
        leaving = super().expect(pace)
        return leaving if type(self.op).end_pass is Stateful.end_pass else Pace(None)

    def start(self) -> None:
        super().start()
        branches = iter(self.branches)

        def as_call(value: Any) -> Any:
            return BranchCall(value, next(branches), self) if is_operator(value) else value

        for name in self.branch_names:
            vars(self.live)[name] = self.given[name] = map_containers(as_call, self.given[name])
        self._reset()
        if any(owner.gathers_branches for owner in (self, *self.owners())):
            self.per_rank = False

    def join_late(self) -> None:
        self.scope.place = self
        with self.scope.entered(), self.scope.team.same_draws():
            self._reset()  # it may copy the weights

    def _reset(self) -> None:
        self.live.reset()
        for name, value in assigned_since(self.live, self.given).items():
            if operators_in(value):
                raise PipelineError(
                    f"{self} makes the operator {name!r} in reset, too late for it to be a branch.",
                    "Assign it in __init__. Each place still runs it with blank state.",
                )
            if objects_in({name: value}):
                self.given[name] = value  # a checkpoint loads into it, and does not replace it

    def forward(self) -> Call:
        return self._when_all_are_here if any(place.meets for place in self.inside()) else self.live.forward

    def _when_all_are_here(self, data: Any) -> Any:
        """Processes whose state had drifted apart would never meet in a branch again."""
        return self.live.forward(data) if self.gathered or self.all_here() else SKIP

    def end_pass(self) -> Any:
        emitted = self.live.end_pass()  # first, since it may give its branches a last value
        super().end_pass()
        return SKIP if emitted is None else emitted

    def end_run(self) -> Any:
        return self.live.end_run()

    def label(self) -> str:
        written = repr(self.op)
        for branch in self.branch_operators():
            written = written.replace(repr(branch), "...")
        return written.removesuffix("(...)")


class BranchCall:
    """What a running copy has in place of an operator. Other attributes are those of the operator."""

    def __init__(self, op: Operator, branch: Branch, owner: Place[Any]) -> None:
        self.__op = op
        self.__branch = branch
        self.__owner = owner

    def __call__(self, data: Any) -> Any:
        try:
            return self.__branch.run(data)
        finally:
            self.__owner.scope.place = self.__owner

    forward = __call__

    def finish(self) -> Any:
        raise PipelineError("A branch is ended with its chain, when the pass ends.", "Leave the call of finish() out.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__op, name)

    def __repr__(self) -> str:
        return repr(self.__op)
