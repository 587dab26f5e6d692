"""What a chain looks like: its operators, their branches, and how often each one runs."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torchpipe.core.operation import Lambda, Operation, sequence, spell, spell_call
from torchpipe.core.text import printable

_PER_UPDATE = ("zero", "gradient", "optimize", "scaler")
_SETS_THE_PACE = ("step", "backward", "accumulator", "epoch", *_PER_UPDATE)
_LONGEST_LABEL = 120


class Pace(NamedTuple):
    """How often an operator runs: on every ``n``-th ``unit``, which is "batch", "update" or "pass"."""

    unit: str
    n: int = 1

    def __str__(self) -> str:
        plural = "s" if self.unit == "update" else "es"
        return f"per {self.unit}" if self.n == 1 else f"every {self.n} {self.unit}{plural}"


class Node(NamedTuple):
    """One operator. ``pace`` is None in a chain that does not show where it will be used."""

    label: str
    pace: Pace | None
    branches: "tuple[list[Node], ...]" = ()
    is_epoch: bool = False


def outline(op: Operation, unit: str = "batch") -> list[Node]:
    """The nodes of a chain that gets a value per ``unit``. It need not be a chain that could run."""
    known = unit != "batch" or any(part._role in _SETS_THE_PACE for part in _parts(op))
    return _walk(op, Pace(unit) if known else None, [])[0]


def _parts(op: Operation) -> Iterator[Operation]:
    for part in sequence(op):
        yield part
        for branch in part._branches():
            yield from _parts(branch)


def _walk(chain: Operation, pace: Pace | None, optimizes: list[Operation]) -> tuple[list[Node], Pace | None]:
    """The nodes of one sequence, and the pace of what leaves it. ``optimizes`` are those seen under the same gate."""
    nodes = []
    op: Any
    for op in sequence(chain):
        if op._role == "epoch":
            pace = pace if pace is not None and pace.unit == "pass" else Pace("pass")
            nodes.append(Node(label_of(op), pace, (_walk(op.pipeline, Pace("batch"), [])[0],), is_epoch=True))
            continue
        inner = pace and pace._replace(n=pace.n * getattr(op, "n", 1)) if op._gates else pace
        walked = [_walk(branch, inner, [] if op._gates else optimizes) for branch in op._branches()]
        own = pace
        if pace and pace.unit == "batch" and (op._role in _PER_UPDATE or (op._role == "follow" and optimizes)):
            own = Pace("update")
        if op._role == "optimize":
            optimizes.append(op)
        nodes.append(Node(label_of(op), own, tuple(branch for branch, _ in walked)))
        if pace and op._role == "accumulator":
            pace = Pace("pass") if op._every is None else pace._replace(n=pace.n * op._every)
        elif not op._passes_input and len(leaving := {after for _, after in walked}) == 1:
            pace = leaving.pop()
    return nodes, pace


def label_of(op: Any) -> str:
    """An operator on one line, without its branches."""
    name = type(op).__name__
    if op._role == "epoch":
        data = repr(op.data) if hasattr(op.data, "batch_size") and hasattr(op.data, "close") else spell(op.data)
        length = "" if op.batches is None else f", {op.batches} batches a pass"
        return printable(f"{name} {op.name!r}: {spell(op.module)} on {data}{length}")
    if op._branches():
        settings = [getattr(op, key) for key in ("n", "condition") if hasattr(op, key)]
        text = spell_call(name, *settings) if settings else name
        if not (op._passes_input or op._gates or op._repeats):
            text += "(return_modified=True)"
    else:
        text = spell(op.fn) if type(op) is Lambda else repr(op)
    return printable(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 4] + "...)")


def text_tree(chains: Iterable[list[Node]], title: str | None = None) -> str:
    """One operator a line, in running order, with its pace in a column. Several chains are branches of ``title``."""
    roots = [node for chain in chains for node in chain] if title is None else [Node(title, None, tuple(chains))]
    rows = list(_rows(roots, "", ""))
    width = max((len(text) for text, pace in rows if pace), default=0)
    return "\n".join(f"{text:<{width}}  {pace or ''}".rstrip() for text, pace in rows)


def _rows(chain: list[Node], first: str, rest: str) -> Iterator[tuple[str, Pace | None]]:
    for index, node in enumerate(chain):
        yield (rest if index else first) + node.label, None if node.branches else node.pace
        for number, branch in enumerate(node.branches, 1):
            hook, line = ("└─ ", "   ") if number == len(node.branches) else ("├─ ", "│  ")
            yield from _rows(branch, rest + hook, rest + line)
