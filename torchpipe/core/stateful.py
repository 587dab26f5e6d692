"""The base of operators that keep separate state at each position in a chain."""

from collections.abc import Callable
from typing import Any, TypeVar

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import (
    SKIP,
    Branch,
    CopiedNode,
    Node,
    Operator,
    assigned_since,
    barrier,
    inside,
    is_operator,
    operators_in,
    owners,
)
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import map_containers
from torchpipe.utils.state_dicts import objects_in


class Stateful(Operation):
    """The base of operators with running state or branches. Write ``reset()`` and ``forward(data)``.

    Each position in a chain runs a shallow copy. What ``__init__`` makes is shared, and state belongs in ``reset``.
    Checkpoints hold what ``reset`` and later calls assign, or your ``state_dict`` if you write one, and always the
    modules, optimizers and random generators among the attributes.

    Attributes from ``__init__`` that are operators, or tuples, lists or dicts of them, are branches. They are checked,
    printed, ended and checkpointed with the chain, and run when you call them. Such a call may return ``tp.SKIP``.
    After an interruption inside a branch ``forward`` starts again, so change state after the call.

    Wrap a plain function in :class:`Lambda` to make it a branch. State may be tensors, arrays, numbers, strings and
    containers of them; for anything else, write ``state_dict`` and ``load_state_dict``. It lasts from pass to pass.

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
        """Assign blank state. It is called once for each position, when the modules are on their device."""

    def end_pass(self) -> Any:
        """Return a value for the operators on the right, or ``tp.SKIP`` or None. A stage's pass is the whole run."""
        return SKIP

    def end_run(self) -> Callable[[], Any] | None:
        """``run()`` has come to its planned end or to a stop. That may happen again, so change only memory.

        Return a function that undoes the change if the run is continued, or None.

        Checkpoints hold the run as it was before the change. To write a file, use :class:`AtEnd`, which comes later.
        """
        return None

    def __make_node__(self) -> Node[Any]:
        return StatefulNode(self)


S = TypeVar("S", bound=Stateful)


class StatefulNode(CopiedNode[S]):
    saves_all = True

    def __init__(self, op: S, **traits: Any) -> None:
        super().__init__(op, **{"conditional": True, "keeps_state": True, **traits})
        self.branch_names = tuple(name for name, value in vars(op).items() if operators_in(value))

    def check(self) -> None:
        self.traits = self.traits.replace(uses_collectives=not self.is_reduced)  # it may call mean_over_ranks

    def infer(self, frequency: Frequency) -> Frequency:
        leaving = super().infer(frequency)
        return leaving if type(self.op).end_pass is Stateful.end_pass else Frequency(None)

    def start(self) -> None:
        super().start()
        if not self.is_started:
            self._replace_branches_by_calls()
        self.live.reset()
        for name, value in assigned_since(self.live, self.given).items():
            if operators_in(value):
                raise PipelineError(
                    f"{self} makes the operator {name!r} in reset, too late for it to be a branch.",
                    "Assign it in __init__. Each position still runs it with blank state.",
                )
            if objects_in({name: value}):
                self.given[name] = value  # a checkpoint loads into this object, and does not replace it
        if any(node.traits.reduces_branch_input for node in (self, *owners(self))):
            self.traits = self.traits.replace(state_per_rank=False)

    def _replace_branches_by_calls(self) -> None:
        branches = iter(self.branches)

        def as_call(value: Any) -> Any:
            return BranchCall(value, next(branches), self) if is_operator(value) else value

        for name in self.branch_names:
            vars(self.live)[name] = self.given[name] = map_containers(as_call, self.given[name])

    def bind(self) -> Call:
        has_collectives = any(node.traits.uses_collectives for node in inside(self))
        return self._after_barrier if has_collectives and not self.is_reduced else self.live.forward

    def _after_barrier(self, data: Any) -> Any:
        """If the processes' states drifted apart, they would never enter a branch together again."""
        return self.live.forward(data) if barrier(self) else SKIP

    def end_pass(self) -> Any:
        emitted = self.live.end_pass()  # first, since it may give its branches a last value
        super().end_pass()
        return SKIP if emitted is None else emitted

    def end_run(self) -> Any:
        return self.live.end_run()


class BranchCall:
    """Replaces an operator among the attributes of a running copy, and runs its branch. It proxies other attributes."""

    def __init__(self, op: Operator, branch: Branch, owner: Node[Any]) -> None:
        self.__op = op
        self.__branch = branch
        self.__owner = owner

    def __call__(self, data: Any) -> Any:
        try:
            return self.__branch.run(data)
        finally:
            self.__last_node__ = self.__owner.scope.node
            self.__owner.scope.node = self.__owner

    forward = __call__

    def finish(self) -> Any:
        raise PipelineError("A branch is ended with its chain, when the pass ends.", "Leave the call of finish() out.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__op, name)

    def __repr__(self) -> str:
        return repr(self.__op)
