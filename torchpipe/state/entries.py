"""The operators and updates that a checkpoint knows of, and which saved one each of them continues."""

import collections
import difflib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchpipe.core.context import Scope
from torchpipe.core.node import Node, Role, inside, owners
from torchpipe.core.plan import Plan
from torchpipe.core.update import Update, is_update_node
from torchpipe.state.edits import Edits
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.state_dicts import has_state

Label = tuple[str, str | None]
"""An entry's name and report."""
Pair = tuple[int, int]
"""The index of a saved entry, and that of an own one."""


class Entry(NamedTuple):
    """One operator or update that a checkpoint knows of.

    ``report`` is set for one that may come and go: for one that only serves a Log, it is that Log's name.
    """

    name: str
    report: str | None
    holder: Node[Any] | Update
    scope: Scope

    @property
    def per_rank(self) -> bool:
        return isinstance(self.holder, Update) or self.holder.traits.state_per_rank

    @property
    def may_hold_parameters(self) -> bool:
        """A user's ``reset`` may keep the model's own parameters, as a list or as the keys of a dict."""
        return not isinstance(self.holder, Update) and self.holder.runs_copy and self.holder.traits.is_opaque


def nodes_of(stage: Plan) -> Iterator[Node[Any]]:
    """A stage's places in running order, with an Epoch's own right after it."""
    for node in stage.nodes:
        yield node
        if node.body is not None:
            for outer in node.body.nodes:
                yield from (outer, *inside(outer))


def prefix_of(node: Node[Any]) -> str:
    return f"{node.scope.name}/" if node.scope.name else ""


def entries_of(node: Node[Any]) -> Iterator[Entry]:
    scope, prefix = node.scope, prefix_of(node)
    name = prefix + node.stored_name
    if node.traits.required_in_checkpoint:
        report = report_of(node)
        yield Entry(name, report and prefix + report, node, scope)
    elif has_state(node.op) or (node.traits.is_opaque and node.runs_copy):
        yield Entry(name, name, node, scope)  # a subclass may have state where its base has none
    if is_update_node(node) and node.updates and node is node.updates[0].first:
        update = node.updates[0]
        yield Entry(f"{prefix}update(accumulate={update.accumulation.length})", None, update, scope)


def report_of(node: Node[Any]) -> str | None:
    """The name of the Log that an accumulator or an Every serves, if it serves nothing else."""
    if node.role is Role.ACCUMULATOR:
        served = node.segment.nodes[node.index + 1 :]
        for owner in itertools.takewhile(lambda owner: not owner.traits.passes_input, owners(node)):
            served += owner.segment.nodes[owner.index + 1 :]
    elif _is_every(node):
        served = node.branches[0].nodes
    else:
        return None
    inner = [each for outer in served for each in (outer, *inside(outer))]
    if any(
        each.traits.required_in_checkpoint and not (each.role is Role.ACCUMULATOR or _is_every(each)) for each in inner
    ):
        return None
    return next((each.logs for each in inner if each.logs is not None), "-")


def _is_every(node: Node[Any]) -> bool:
    return node.traits.counts_inputs and node.traits.passes_input


def match(saved: Sequence[Label], own: Sequence[Label], blank: set[int], edits: Edits) -> dict[int, int]:
    """For the index of each own entry, that of the saved one which it continues. ``blank`` ones saved no state."""
    has_same_operators = [name for name, _ in saved] == [name for name, _ in own]
    if has_same_operators and sorted(map(str, saved)) != sorted(map(str, own)):
        return {index: index for index in range(len(own))}  # only the names of Logs differ
    sources: dict[int, int] = {}
    gone: list[int] = []
    new: list[int] = []
    for report in dict.fromkeys([None, *(report for _, report in own)]):
        theirs = [index for index, (_, other) in enumerate(saved) if other == report]
        ours = [index for index, (_, other) in enumerate(own) if other == report]
        if not theirs and report is not None:
            continue
        before, now = [saved[index][0] for index in theirs], [own[index][0] for index in ours]
        if before != now and not edits.are_allowed:
            edits.require("", f"This checkpoint is from a different chain: {_difference(before, now)}.")
        pairs = _pairs(before, now, {at for at, index in enumerate(theirs) if index in blank})
        sources |= {ours[mine]: theirs[other] for other, mine in pairs}
        gone += [index for index in theirs if index not in sources.values()]
        new += [index for index in ours if index not in sources]
    _pair_across_reports(saved, own, sources, gone, new)
    for index, source in sources.items():
        if saved[source][0] != own[index][0]:
            edits.conflict(f"{saved[source][0]} is now {own[index][0].rpartition('/')[2]}")
    for index in (index for index in gone if index not in sources.values()):
        edits.conflict(f"{saved[index][0]} is gone")
    for index in (index for index in new if index not in sources):
        edits.conflict(f"{own[index][0]} is new")
    return sources


def _pair_across_reports(
    saved: Sequence[Label], own: Sequence[Label], sources: dict[int, int], gone: list[int], new: list[int]
) -> None:
    """An accumulator or an Every that served only a Log may now serve more, or the other way round."""
    free = [index for index in range(len(saved)) if index not in sources.values()]
    waiting = [index for index in range(len(own)) if index not in sources]
    for index in waiting:
        kind = _kind(own[index][0])
        alike = [other for other in free if _kind(saved[other][0]) == kind]
        is_alone = [_kind(own[other][0]) for other in waiting].count(kind) == 1
        if is_alone and len(alike) == 1 and (index in new or alike[0] in gone):
            sources[index] = alike[0]


def _kind(name: str) -> str:
    """The name without the arguments in it, as ``train/Every`` for ``train/Every(3)``."""
    return name.rpartition("(")[0] if name.endswith(")") else name


def _pairs(before: list[str], now: list[str], blank: set[int]) -> list[Pair]:
    """By class and order. Where a class has gained or lost a member, its neighbours have to tell which."""
    if before == now:
        return [(index, index) for index in range(len(now))]
    first, second = list(map(_kind, before)), list(map(_kind, now))
    possible = _in_some_best_alignment(first, second)
    pairs: list[Pair] = []
    for kind in collections.Counter(first) & collections.Counter(second):
        theirs = [index for index, other in enumerate(first) if other == kind]
        ours = [index for index, other in enumerate(second) if other == kind]
        own_pairs = [pair for pair in possible if pair[0] in theirs]
        sides = [len(set(side)) for side in zip(*own_pairs)]
        if len(theirs) != len(ours) and sides == [len(own_pairs)] * 2 and len(own_pairs) == min(len(theirs), len(ours)):
            pairs += own_pairs
        elif len(theirs) == len(ours) or blank.issuperset(theirs):
            pairs += zip(theirs, ours)
        else:
            raise CheckpointError(
                f"The checkpoint has {len(theirs)} of {kind} and this Loop has {len(ours)}, and their order does not "
                "tell which continues which.",
                "Give the one that comes or goes a class of its own, such as an empty subclass; or remove them all in "
                "one launch, and add those that you want in the next.",
            )
    return pairs


def _in_some_best_alignment(first: list[str], second: list[str]) -> list[Pair]:
    """The pairs that are part of some longest common subsequence."""
    ahead = _common_lengths(first, second)
    behind = _common_lengths(first[::-1], second[::-1])
    return [
        (i, j)
        for (i, one), (j, other) in itertools.product(enumerate(first), enumerate(second))
        if one == other and ahead[i][j] + 1 + behind[len(first) - i - 1][len(second) - j - 1] == ahead[-1][-1]
    ]


def _common_lengths(first: list[str], second: list[str]) -> list[list[int]]:
    """At ``[i][j]``, the length of the longest subsequence that ``first[:i]`` and ``second[:j]`` share."""
    table = [[0] * (len(second) + 1) for _ in range(len(first) + 1)]
    for (i, one), (j, other) in itertools.product(enumerate(first), enumerate(second)):
        table[i + 1][j + 1] = table[i][j] + 1 if one == other else max(table[i][j + 1], table[i + 1][j])
    return table


def _difference(saved: list[str], own: list[str]) -> str:
    changes = list(difflib.ndiff(saved, own))
    gone, new = ([line[2:] for line in changes if line[0] == sign] for sign in "-+")
    sides = (("only it", gone), ("only this Loop", new))
    return "; ".join(f"{who} has {', '.join(names)}" for who, names in sides if names)


def stage_labels(stages: Sequence[Plan]) -> list[str]:
    """What tells the stages of a round apart: the name of a stage's Epoch, or else the classes of its operators."""
    in_rounds = [stage for stage in stages if not (stage.nodes and stage.nodes[0].role in (Role.AT_START, Role.AT_END))]
    return [stage.scope.name or " ".join(type(node.op).__name__ for node in stage.nodes) for stage in in_rounds]


def moved_stage(stage: int, saved: list[str], own: list[str]) -> int:
    """The number that a stage has now, or that of the next one if it is gone."""
    for _, start, end, own_start, own_end in difflib.SequenceMatcher(None, saved, own, autojunk=False).get_opcodes():
        if start <= stage < end:
            return min(own_start + stage - start, own_end)
    return len(own)
