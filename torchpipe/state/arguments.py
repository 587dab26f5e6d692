"""The arguments of a Loop's operators, and its hyperparameters."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torchpipe.core.node import Node
from torchpipe.distributed import ranks
from torchpipe.state.edits import Edits
from torchpipe.state.entries import prefix_of, report_of
from torchpipe.state.epochs import is_pass
from torchpipe.state.settings import Settings, argument_names, edits_between, plain_among
from torchpipe.utils.redaction import redact_mapping

# These say where or how fast a run goes, or are part of an entry's name.
_NOT_COMPARED = ("device", "compile", "name", "accumulate", "args", "kwargs", "data", "module")

Record = Mapping[str, list[dict[str, Any]]]


class Arguments:
    """The plain arguments of each place, noted before the run, by the class and in running order."""

    def __init__(self, nodes: Sequence[Node[Any]]) -> None:
        self._known: dict[str, list[tuple[Node[Any], Settings]]] = {}
        for node in nodes:
            if node.logs is None and not node.traits.selects:
                report = report_of(node)
                name = prefix_of(node) + type(node.op).__name__ + (f" of {report!r}" if report else "")
                settings = Settings(functools.partial(_arguments, node, _names(node)))
                self._known.setdefault(name, []).append((node, settings))

    def record(self) -> Record:
        return {name: [settings.constant() for _, settings in known] for name, known in self._known.items()}

    def compare(self, saved: Record, edits: Edits) -> set[str]:
        """Call it once the operators are loaded. Returns the classes of those that are edited or gone."""
        changed = {name for name in saved if len(self._known.get(name, ())) < len(saved[name])}
        for name, known in self._known.items():
            if len(known) == len(saved.get(name, ())):
                for (node, settings), earlier in zip(known, saved[name]):
                    if _report(name, node, settings, redact_mapping(earlier), edits):
                        changed.add(name)
        return {name.partition(" of ")[0].rpartition("/")[2] for name in changed}


def _report(name: str, node: Node[Any], settings: Settings, saved: Mapping[str, Any], edits: Edits) -> bool:
    """An operator's own ``state_dict`` may hold its arguments too, so that loading has overwritten the script's."""
    found = settings.edits(saved)
    overwritten = {edit.key for edit in edits_between(settings.built, settings.read())}
    for edit in found:
        is_free = _is_free(node, edit.key) and edit.key not in overwritten
        (edits.note if is_free else edits.conflict)(f"{name} has {edit}")
        if edit.key in overwritten and edits.are_allowed:
            setattr(node.live, edit.key, edit.new)
    settings.follow(saved)
    return bool(found)


def _is_free(node: Node[Any], argument: str) -> bool:
    """Whether another value leaves training as it was."""
    if is_pass(node):
        return argument.startswith("batch_size") and not node.plan.scope.training
    return report_of(node) is not None or argument in node.free_arguments


def _names(node: Node[Any]) -> set[str]:
    """The attributes that keep an argument: under its name, or with a value that the call shows."""
    op = node.op
    names = set(argument_names(type(op)))
    if node.traits.is_opaque:
        numbers = set(re.findall(r"(?<![\w.])-?\d[\d.e+-]*", repr(op)))
        names |= {name for name, value in vars(op).items() if type(value) in (int, float) and repr(value) in numbers}
    return names.difference(_NOT_COMPARED, ["n"] if node.traits.counts_inputs else [])


def _arguments(node: Node[Any], names: set[str]) -> dict[str, Any]:
    values = redact_mapping(plain_among({name: value for name, value in vars(node.live).items() if name in names}))
    if is_pass(node):
        # On another number of processes another size may well be the same run, so the two are not compared.
        key = "batch_size" if ranks.world_size() == 1 else f"batch_size on each of {ranks.world_size()} processes"
        values[key] = node.cursor.batch_size()
    # A path changes when a run moves.
    return {name: value for name, value in values.items() if not (isinstance(value, str) and os.sep in value)}


def recorded_hparams(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Without the addresses in the texts that stand for objects."""
    return {key: re.sub(r" at 0x\w+", "", value) if isinstance(value, str) else value for key, value in hparams.items()}


def compare_hparams(saved: Mapping[str, Any], own: Mapping[str, Any], edits: Edits) -> None:
    for edit in edits_between(redact_mapping(saved), own):
        edits.note(f"the hyperparameters have {edit}")
    edits.taken += [f"the hyperparameter {key}={own[key]!r} is new" for key in own if key not in saved]
    edits.taken += [f"the hyperparameter {key} is gone" for key in saved if key not in own]
