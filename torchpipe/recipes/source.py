"""Write the Loop of a recipe as Python code, from the constructor calls that built it."""

import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, cast

import torch

from torchpipe.core.operation import Lambda, Operation, Pipeline
from torchpipe.loop.loop import Loop
from torchpipe.losses import Weighted
from torchpipe.ops.wrappers import Evaluating
from torchpipe.recipes.parts import _has_loss
from torchpipe.recipes.steps import Autoencoder, SelfScoring, Supervised
from torchpipe.storage.run_folder import RunDir
from torchpipe.utils.reprs import Calls, recorded_calls

P = ParamSpec("P")
_WIDTH = 88


class Recipe(Loop):
    """A Loop whose repr is the code that builds it, until its stages or limits change."""

    _source: tuple[str, str] = "", ""  # the plain repr that the code stands for, and the code

    def __repr__(self) -> str:
        plain = super().__repr__()
        return self._source[1] if self._source[0] == plain else plain


def with_source(build: Callable[P, Loop]) -> Callable[P, Loop]:
    """Give the Recipe that ``build`` returns its code: a function of the objects that ``build`` was given."""

    @functools.wraps(build)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Loop:
        with recorded_calls() as calls:
            loop = cast(Recipe, build(*args, **kwargs))
        given = inspect.signature(build).bind(*args, **kwargs).arguments
        loop._source = repr(loop), _Writer(given, calls).function(loop)
        return loop

    return wrapper


class _Writer:
    def __init__(self, given: Mapping[str, Any], calls: Calls) -> None:
        self.given, self.calls = given, calls
        # A path may hold a secret, so it is a parameter even if it is a string.
        self.parameters = [
            name
            for name, value in given.items()
            if value is not None and (name in ("run_dir", "save") or not isinstance(value, (int, float, str)))
        ]
        self.names = {id(given[name]): name for name in self.parameters}
        for name in ("metrics", "valid_metrics"):
            self.names |= {id(metric): f"{name}[{key!r}]" for key, metric in (given.get(name) or {}).items()}
        self.names |= {id(_has_loss): "lambda output: output[0] is not None", id(Weighted): "tp.losses.Weighted"}
        self.names |= {id(step): f"tp.recipes.{step.__name__}" for step in (Supervised, Autoencoder, SelfScoring)}

    def function(self, loop: Loop) -> str:
        stages = self._after_stages()
        first = 1 if self.given.get("valid") is None else 2
        stages = [*map(self.code, loop.stages[:first]), *stages, *map(self.code, loop.stages[first + len(stages) :])]
        options = {"epochs": loop.epochs, "updates": loop.updates}
        options |= {name: self.given.get(name) for name in ("run_dir", "loggers", "hparams", "progress")}
        named = [f"{name}={self.code(value)}" for name, value in options.items() if value is not None]
        body = textwrap.indent(f"return {_call('tp.Loop', [*stages, *named])}", "    ")
        return f"def build({', '.join(self.parameters)}):\n{body}"

    def _after_stages(self) -> list[str]:
        after = self.given.get("after")
        entries = {} if after is None else {"after": after}
        if isinstance(after, (list, tuple)):
            entries = {f"after[{index}]": entry for index, entry in enumerate(after)}
        wrapped = [args[0].fn for op, args, _ in self.calls.values() if isinstance(op, Evaluating)]
        stages = []
        for name, entry in entries.items():
            if not isinstance(entry, Operation):
                stages.append(f"tp.Evaluating({name})" if entry in wrapped else name)
                continue
            found = entry.find(Lambda)
            targets = [f"{name}.find(tp.Lambda)[{found.index(op)}]" for op in dict.fromkeys(found) if op.fn in wrapped]
            stages.append(name + "".join(f".replace({each}, tp.Evaluating({each}))" for each in targets))
        return stages

    def code(self, value: Any) -> str:
        if id(value) in self.names:
            return self.names[id(value)]
        if isinstance(value, Pipeline):
            return _chain([self.code(part) for part in value.__parts__()])
        if id(value) in self.calls:
            _, args, kwargs = self.calls[id(value)]
            named = [f"{name}={self.code(each)}" for name, each in kwargs.items()]
            return _call(self._class_name(type(value)), [*map(self.code, args), *named])
        if isinstance(value, os.PathLike):  # the default of save=
            return ("run_dir" if isinstance(self.given["run_dir"], RunDir) else "tp.RunDir(run_dir)") + " / 'best.pt'"
        return repr(str(value) if isinstance(value, torch.device) else value)

    def _class_name(self, kind: type) -> str:
        if id(kind) in self.names:
            return self.names[id(kind)]
        return next(f"tp.{base.__name__}" for base in kind.__mro__ if base.__name__ in tp.__all__)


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
