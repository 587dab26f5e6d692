"""Write the Loop of a recipe as Python code, from the constructor calls that built it."""

import inspect
import math
import numbers
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchpipe.core.operation import Lambda, Operation, Pipeline
from torchpipe.loop.loop import Loop
from torchpipe.losses import Weighted
from torchpipe.ops.flow import Select
from torchpipe.ops.save import Save
from torchpipe.ops.wrappers import Evaluating
from torchpipe.recipes.parts import _has_loss, _SelectFromTuple
from torchpipe.recipes.steps import Supervised
from torchpipe.recipes.training import recipe
from torchpipe.storage.run_folder import RunDir
from torchpipe.utils.reprs import Calls, recorded_calls
from torchpipe.utils.tracebacks import short_traceback

_WIDTH = 88
_PATHS = ("run_dir", "save")  # a path may hold a secret, so it is a parameter even if it is a string
_CLASS_NAMES: dict[type, str] = {
    Supervised: "recipes.Supervised",
    Weighted: "losses.Weighted",
    _SelectFromTuple: Select.__name__,
}


@short_traceback
def as_code(module: nn.Module, train: Any, valid: Any = None, **options: Any) -> str:
    """Return the Loop that :func:`~torchpipe.fit` would run with these arguments, as code to paste and edit.

    The code defines a function ``build``, and needs only ``import torchpipe as tp``. Numbers and strings are written
    into it. Objects and paths become its parameters, under the names that they have here.
    """
    with recorded_calls() as calls:
        loop = recipe(module, train, valid, **options)
    given = inspect.signature(recipe).bind(module, train, valid, **options).arguments
    return _Writer({name: value for name, value in given.items() if value is not None}, calls).function(loop)


class _Writer:
    def __init__(self, given: Mapping[str, Any], calls: Calls) -> None:
        self.given, self.calls = given, calls
        self.parameters = [
            name for name, value in given.items() if name in _PATHS or not isinstance(value, (numbers.Real, str))
        ]
        objects = {name: given[name] for name in self.parameters}
        for name in ("metrics", "valid_metrics"):
            objects |= {f"{name}[{key!r}]": metric for key, metric in given.get(name, {}).items()}
        self.names = {id(value): name for name, value in objects.items()}
        self.names[id(_has_loss)] = "lambda output: output[0] is not None"
        self.chains = [value for value in objects.values() if isinstance(value, Pipeline) and len(value)]

    def function(self, loop: Loop) -> str:
        first, after = 1 + ("valid" in self.given), self._after_stages()
        stages = [*map(self.code, loop.stages[:first]), *after, *map(self.code, loop.stages[first + len(after) :])]
        options = {"epochs": loop.epochs, "updates": loop.updates, "progress": self.given.get("progress")}
        named = [f"{name}={value}" for name, value in options.items() if value is not None]
        named += [f"{name}={name}" for name in ("run_dir", "loggers", "hparams") if name in self.given]
        body = textwrap.indent(f"return {_call('tp.Loop', [*stages, *named])}", "    ")
        return f"def build({', '.join(self.parameters)}):\n{body}"

    def _after_stages(self) -> list[str]:
        """The entries of ``after``, with Evaluating around the functions that the recipe has wrapped in it."""
        after = self.given.get("after", ())
        entries = {"after": after}
        if isinstance(after, (list, tuple)):
            entries = {f"after[{index}]": entry for index, entry in enumerate(after)}
        wrapped = {id(args[0].fn) for op, args, _ in self.calls.values() if isinstance(op, Evaluating)}
        stages = []
        for name, entry in entries.items():
            if not isinstance(entry, Operation):
                stages.append(f"tp.Evaluating({name})" if id(entry) in wrapped else name)
                continue
            found = entry.find(Lambda)
            indices = [found.index(op) for op in dict.fromkeys(found) if id(op.fn) in wrapped]
            targets = [f"{name}.find(tp.Lambda)[{index}]" for index in indices]
            stages.append(name + "".join(f".replace({each}, tp.Evaluating({each}))" for each in targets))
        return stages

    def code(self, value: Any) -> str:
        if id(value) in self.names:
            return self.names[id(value)]
        if isinstance(value, Pipeline):
            return _chain(self._parts(value.__parts__()))
        if id(value) not in self.calls:
            return _literal(value)
        _, args, kwargs = self.calls[id(value)]
        if isinstance(value, Save) and "save" not in self.given:
            folder = "run_dir" if isinstance(self.given["run_dir"], RunDir) else "tp.RunDir(run_dir)"
            arguments = [self.code(args[0]), f"{folder} / {args[1].name!r}"]
        else:
            arguments = [self.code(each) for each in args]
        arguments += [f"{name}={self.code(each)}" for name, each in kwargs.items()]
        kind = type(value)
        return _call(self.names.get(id(kind)) or f"tp.{_CLASS_NAMES.get(kind, kind.__name__)}", arguments)

    def _parts(self, parts: Sequence[Operation]) -> list[str]:
        """The code of a chain's operators. A chain that was given, as a metric, has been flattened into them."""
        if not parts:
            return []
        starts = (chain for chain in self.chains if chain.__parts__() == tuple(parts[: len(chain)]))
        first = max(starts, key=len, default=parts[0])
        return [self.code(first), *self._parts(parts[len(first.__parts__()) :])]


def _literal(value: Any) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's numbers too
        if isinstance(value, numbers.Integral):
            return str(int(value))
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    return repr(str(value) if isinstance(value, (str, torch.device)) else value)


def _call(name: str, arguments: list[str]) -> str:
    line = f"{name}({', '.join(arguments)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return f"{name}(\n" + textwrap.indent("".join(f"{each},\n" for each in arguments), "    ") + ")"


def _chain(parts: list[str]) -> str:
    text, *rest = parts
    for part in rest:
        fits = len(text.rpartition("\n")[2] + part) <= _WIDTH and "\n" not in part
        text += (" ** " if fits else "\n** ") + part
    return text
