"""What a stage has finished, so that it can carry on from the operator that failed."""

import functools
import hashlib
import types
from typing import Any, NamedTuple

from torchpipe.core.node import SKIP, Node
from torchpipe.core.outline import label_of
from torchpipe.core.plan import Plan
from torchpipe.core.protocols import Call
from torchpipe.utils import rng_state
from torchpipe.utils.codec import storable_part


class _Finished(NamedTuple):
    """One call. ``path`` leads to its operator through the branches, and names each operator on the way."""

    path: tuple[str, ...]
    output: Any

    @property
    def chain(self) -> tuple[str, ...]:
        return self.path[:-1]


class ReplayLog:
    """A stage that broke off runs again from its start, and each call that had finished gives its earlier output.

    Attributes:
        stage: The number of the stage that runs or broke off.
    """

    def __init__(self, stages: list[Plan]) -> None:
        self._stages = stages
        self._calls: list[_Finished] = []
        self._next: int | None = None  # the call to replay, while a stage runs
        self.stage: int | None = None

    def watch(self) -> None:
        """Call it once, when the places have started."""
        for stage in self._stages:
            for node in stage.nodes:
                node.wrappers.append(lambda call, node=node: functools.partial(self._call, node, _path(node), call))  # type: ignore[misc]

    def run(self, stage: Plan, data: Any) -> Any:
        number = self._stages.index(stage)
        if number != self.stage:
            self.clear()
        self.stage = number
        self._next = 0
        try:
            output = stage.root.run(data)
        finally:
            self._next = None
        self.clear()
        return output

    def clear(self) -> None:
        self._calls = []
        self.stage = None

    def is_within(self, stages: list[Plan]) -> bool:
        """Whether one of these is partly done."""
        return bool(self._calls) and self.stage is not None and self._stages[self.stage] in stages

    def _call(self, node: Node[Any], path: tuple[str, ...], call: Call, data: Any) -> Any:
        if self._next is None:
            return call(data)
        start = self._next
        recorded = self._calls[start].path if start < len(self._calls) else ()
        if recorded == path:
            self._next += 1
            return self._calls[start].output
        if recorded[: len(path)] != path:  # or else a branch of this place broke off
            start = self._next = self._start_of_turn(node, path, start)
            del self._calls[start:]
        before = rng_state.get_state() if node.body is None and not node.branches else None
        try:
            output = call(data)
        except BaseException:
            if before is not None:
                rng_state.set_state(before)  # it draws the same when it is called again
            raise
        self._calls[start:] = [_Finished(path, output)]
        self._next = start + 1
        return output

    def _start_of_turn(self, node: Node[Any], path: tuple[str, ...], position: int) -> int:
        """An operator that runs its branch again keeps count itself, as Repeat does. ToAll keeps none."""
        owner = node.segment.owner
        if owner is None or owner.traits.repeats:
            return position
        return next((index for index, call in enumerate(self._calls[:position]) if call.path == path), position)

    @property
    def is_storable(self) -> bool:
        """Whether a checkpoint can hold each value that is still needed."""
        needed = {call.chain: call.output for call in self._calls}
        values = {str(chain): output for chain, output in needed.items() if output is not SKIP}
        return len(storable_part(values)) == len(values)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._calls:
            return None
        calls = [{"path": path, **_storable(output)} for path, output in self._calls]
        return {"stage": self.stage, "calls": calls}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.clear()
        if state is not None and state["stage"] < len(self._stages):
            self.stage = state["stage"]
            self._calls = [_Finished(tuple(call["path"]), call.get("output", SKIP)) for call in state["calls"]]


def _storable(output: Any) -> dict[str, Any]:
    return storable_part({"output": storable_part(output) if type(output) is dict else output})


def _path(node: Node[Any]) -> tuple[str, ...]:
    """A script that was repaired may have another operator here, whose output would be another."""
    owner = node.segment.owner
    if node.body is not None:
        name = node.stored_name
    elif node.traits.is_opaque:
        function = getattr(node.op, "fn", type(node.op).forward)
        name = f"{label_of(node)} {_digest(getattr(function, '__code__', None))}"
    else:
        name = label_of(node)
    chain = () if owner is None else (*_path(owner), f"branch {node.segment.number}")
    return (*chain, f"{node.index}: {name}")


def _digest(code: Any) -> str:
    if not isinstance(code, types.CodeType):
        return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)
    parts = code.co_code, code.co_names, [_digest(constant) for constant in code.co_consts]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
