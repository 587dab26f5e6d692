"""Matching the entries and stages of an edited script with those in a checkpoint."""

import difflib
import itertools
from collections.abc import Sequence

from torchpipe.state.edits import Edits
from torchpipe.utils.errors import CheckpointError

Label = tuple[str, str | None]
"""An entry's ``name`` and ``log``."""
Pair = tuple[int, int]
"""The index of an entry in the checkpoint, and that of an entry in the script."""


def match_entries(saved: Sequence[Label], own: Sequence[Label], stateless: set[int], edits: Edits) -> dict[int, int]:
    """For each of the script's entries, the index of the saved entry that it loads. ``stateless`` ones saved None."""
    has_same_operators = [name for name, _ in saved] == [name for name, _ in own]
    if has_same_operators and sorted(map(str, saved)) != sorted(map(str, own)):
        return {index: index for index in range(len(own))}  # only the names of Logs differ
    sources: dict[int, int] = {}
    gone: list[int] = []
    new: list[int] = []
    for log in dict.fromkeys([None, *(log for _, log in own)]):
        theirs = [index for index, (_, other) in enumerate(saved) if other == log]
        ours = [index for index, (_, other) in enumerate(own) if other == log]
        if not theirs and log is not None:
            continue
        before, now = [saved[index][0] for index in theirs], [own[index][0] for index in ours]
        if before != now and not edits.are_allowed:
            edits.conflict_now("", f"This checkpoint is from a different chain: {_difference(before, now)}.")
        pairs = _pairs(before, now, {at for at, index in enumerate(theirs) if index in stateless})
        sources |= {ours[mine]: theirs[other] for other, mine in pairs}
        gone += [index for index in theirs if index not in sources.values()]
        new += [index for index in ours if index not in sources]

    # An accumulator or an Every that served only a Log may now serve more, or the other way round.
    free = [index for index in range(len(saved)) if index not in sources.values()]
    unmatched = {index: _kind(name) for index, (name, _) in enumerate(own) if index not in sources}
    for index, kind in unmatched.items():
        alike = [other for other in free if _kind(saved[other][0]) == kind]
        if list(unmatched.values()).count(kind) == len(alike) == 1 and (index in new or alike[0] in gone):
            sources[index] = alike[0]

    for index, source in sources.items():
        if saved[source][0] != own[index][0]:
            edits.conflict(f"{saved[source][0]} is now {own[index][0].rpartition('/')[2]}")
    for index in (index for index in gone if index not in sources.values()):
        edits.conflict(f"{saved[index][0]} is gone")
    for index in (index for index in new if index not in sources):
        edits.conflict(f"{own[index][0]} is new")
    return sources


def _kind(name: str) -> str:
    """The name without its arguments, as ``train/Every`` for ``train/Every(3)``."""
    return name.rpartition("(")[0] if name.endswith(")") else name


def _pairs(before: list[str], now: list[str], stateless: set[int]) -> list[Pair]:
    """Pair entries by class and order. If a class has more or fewer entries than before, their neighbours decide."""
    if before == now:
        return [(index, index) for index in range(len(now))]
    first, second = list(map(_kind, before)), list(map(_kind, now))
    possible = _in_some_best_alignment(first, second)
    pairs: list[Pair] = []
    for kind in filter(second.__contains__, dict.fromkeys(first)):
        theirs = [index for index, other in enumerate(first) if other == kind]
        ours = [index for index, other in enumerate(second) if other == kind]
        aligned = [pair for pair in possible if pair[0] in theirs]
        is_one_to_one = all(len(set(side)) == len(aligned) for side in zip(*aligned))
        if len(theirs) != len(ours) and is_one_to_one and len(aligned) == min(len(theirs), len(ours)):
            pairs += aligned
        elif len(theirs) == len(ours) or stateless.issuperset(theirs):
            pairs += zip(theirs, ours)
        else:
            raise CheckpointError(
                f"The checkpoint has {len(theirs)} of {kind} and this Loop has {len(ours)}, and their order does not "
                "tell which continues which.",
                "Give the one that comes or goes a class of its own, such as an empty subclass; or resume once "
                "without any of them, and then again with those that you want.",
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


def match_stage(stage: int, saved: list[str], own: list[str]) -> int:
    """The number that a saved stage has in the script, or that of the next stage if it is gone."""
    for _, start, end, own_start, own_end in difflib.SequenceMatcher(None, saved, own, autojunk=False).get_opcodes():
        if start <= stage < end:
            return min(own_start + stage - start, own_end)
    return len(own)
