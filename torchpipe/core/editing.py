"""Finding and replacing operators at any depth of a chain."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torchpipe.core.node import Operator, is_operator, operators_in, shallow_copy
from torchpipe.upgrade import pickles
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import map_containers
from torchpipe.utils.reprs import short_repr


class Editor:
    """Looks for a target: an operator class, one operator, a chain, or a function that stands in a chain.

    Args:
        target: What to look for.
        join: Makes a chain of operators.
    """

    def __init__(self, target: Any, join: Callable[..., Operator]) -> None:
        if not callable(target):
            raise PipelineError(
                f"{short_repr(target)} cannot be in a chain.", "Give an operator's class, or one operator."
            )
        self.target = target
        self.join = join
        self.replaced = 0

    def _matches(self, parts: tuple[Operator, ...], start: int) -> int:
        """The number of parts from ``start`` on that match the target, or 0."""
        if isinstance(self.target, type):
            return int(isinstance(parts[start], self.target))
        if not is_operator(self.target):
            return int(getattr(parts[start], "fn", None) == self.target)
        wanted = self.target.__parts__()
        found = parts[start : start + len(wanted)]
        return len(wanted) if len(found) == len(wanted) and all(map(operator.is_, found, wanted)) else 0

    def find(self, op: Operator) -> Iterator[Operator]:
        parts = op.__parts__()
        for index, part in enumerate(parts):
            if length := self._matches(parts, index):
                yield part if length == 1 else self.target
            for name in part.__make_node__().branch_names:
                for branch in operators_in(getattr(part, name)):
                    yield from self.find(branch)

    def replace(self, op: Operator, new: Operator) -> Operator:
        """``op`` with ``new`` in place of each match. Operators without a match are shared: they are immutable."""
        parts = op.__parts__()
        before = self.replaced
        edited: list[Operator] = []
        index = 0
        while index < len(parts):
            if length := self._matches(parts, index):
                self.replaced += 1
                edited += new.__parts__()
            else:
                edited.append(self._replace_inside(parts[index], new))
            index += length or 1
        if self.replaced == before:
            return op
        return edited[0] if len(edited) == 1 and parts[0] is op else self.join(*edited)

    def _replace_inside(self, op: Operator, new: Operator) -> Operator:
        changes: list[tuple[Operator, Operator]] = []

        def edit(value: Any) -> Any:
            if not is_operator(value):
                return value
            changes.append((value, self.replace(value, new)))
            return changes[-1][1]

        branches = {name: map_containers(edit, getattr(op, name)) for name in op.__make_node__().branch_names}
        if all(old is now for old, now in changes):
            return op
        copy = shallow_copy(op)
        vars(copy).update(branches)
        vars(copy)[pickles.WRITTEN] = _edited_repr(repr(op), changes)
        copy.__edited__()
        return copy

    def require_match(self, whole: object) -> None:
        if not self.replaced:
            raise PipelineError(
                f"There is no {short_repr(self.target)} in {whole!r}.", "Print it to see its operators."
            )


def _edited_repr(written: str, changes: list[tuple[Operator, Operator]]) -> str:
    """An operator's repr, with the reprs of its new branches in place of the old ones."""
    done, bracket, rest = written.partition("(")
    done += bracket
    for old, now in changes:
        reprs = [repr(old), short_repr(getattr(old, "fn", old))]  # a function is written without its Lambda
        if found := next((text for text in reprs if text in rest), None):
            skipped, _, rest = rest.partition(found)
            done += skipped + (found if old is now else repr(now))
    return done + rest
