"""The settings that a script gives its operators, layers and schedulers, as opposed to the state that a run changes.

A description maps the name of each part to its settings, all of them plain values::

    {"train/ClipGrad": {"norm": 1.0}, "train/module": {"3.type": "Dropout", "3.p": 0.1}, "hparams": {"width": 8}}

An edit is a difference between two descriptions.
"""

import collections
import contextlib
import functools
import inspect
import math
import os
import re
import time
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from torchpipe.core.held_objects import objects_of
from torchpipe.core.loss_path import is_step
from torchpipe.core.node import Node
from torchpipe.state import reach
from torchpipe.state.data_flow import names_behind_results
from torchpipe.state.edits import Edits
from torchpipe.state.entries import full_name, is_pass, log_served_by, numbered
from torchpipe.upgrade.pickles import ARGUMENTS
from torchpipe.utils.checksums import checksum, is_plain
from torchpipe.utils.modules import layers_of, unwrap
from torchpipe.utils.redaction import redact_mapping
from torchpipe.utils.state_dicts import is_same, is_scheduler, schedulers_in
from torchpipe.utils.torch_private import own_buffers, own_parameters
from torchpipe.utils.user_code import is_users

Description = Mapping[str, Mapping[str, Any]]
Reader = Callable[[], dict[str, Any]]

TYPE = "type"  # the key of a class's name
CHANGING = "(changed by the run)"  # replaces a value that has turned out to be state
_HPARAMS = "hparams"
_IN_FUNCTION = "()."
_LONGEST_LIST = 100
_CLOCKS_AT_IMPORT = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
_LARGEST_SETTING = 1 << 20  # elements; a larger tensor outside a buffer is taken to be data
# These say where or how fast a run goes, or are part of an entry's name.
_NOT_OF_OPERATORS = (
    "device",
    "compile",
    "micro_batch",
    "split",
    "name",
    "accumulate",
    "args",
    "kwargs",
    "data",
    "module",
)
# These say where a layer runs, or how it saves memory.
_NOT_OF_LAYERS = {"training", "device", "rank", "local_rank", "world_size", "inplace", "gradient_checkpointing", TYPE}
# These follow from the optimizer's learning rates, or count the steps.
_NOT_OF_SCHEDULERS = ("base_lrs", "base_values", "last_epoch", "optimizer")


class Edit(NamedTuple):
    """One setting that differs between a checkpoint and the script."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        text = f"{self.key}={self.new!r} (was {self.old!r})"
        return re.sub(r"\d+\.\d{10,}(e-\d+)?", lambda number: f"{float(number[0]):.9g}", text)


def edits_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Edit]:
    """The differences among the settings that both have."""
    edits = (Edit(key, old[key], new[key]) for key in new if key in old and not is_same(old[key], new[key]))
    return [edit for edit in edits if CHANGING not in edit[1:]]


class BuiltSettings:
    """The settings of one part of the script.

    Args:
        read: Returns the part's plain values as they are now.

    Attributes:
        built: The values as the script built them.
    """

    def __init__(self, read: Reader) -> None:
        self.read = read
        self.built = read()

    def describe(self) -> dict[str, Any]:
        """The values as built, with ``CHANGING`` for those that the run has changed."""
        now = self.read()
        changed = [edit.key for edit in edits_between(self.built, now)]
        changed += [key for key in now.keys() ^ self.built.keys() if key.endswith(f".{TYPE}")]  # added or removed
        self.built |= dict.fromkeys(changed, CHANGING)
        return dict(self.built)

    def edits(self, saved: Mapping[str, Any]) -> list[Edit]:
        """The edits since ``saved``. A layer that is added, removed or of another class counts as one edit."""
        no_layers = dict.fromkeys(key for key in (*self.built, *saved) if key.endswith(f".{TYPE}"))
        found = edits_between(no_layers | dict(saved), no_layers | self.built)
        classes = [edit for edit in found if edit.key.rpartition(".")[2] == TYPE]
        replaced = tuple(edit.key.removesuffix(TYPE) for edit in classes)
        return [edit for edit in found if edit in classes or not edit.key.startswith(replaced)]

    def note_loaded(self, saved: Mapping[str, Any]) -> None:
        """The part's state is loaded. The values now in force are the settings that a later script must have."""
        now = self.read().items()
        self.built = {key: value for key, value in now if key in saved or key == TYPE or _IN_FUNCTION in key}
        self.note_changing(saved)

    def note_changing(self, saved: Mapping[str, Any]) -> None:
        """A value that the saved run has changed stays state."""
        self.built |= {key: value for key, value in saved.items() if value == CHANGING}


class Script:
    """The settings of a run's operators, modules and criteria. Make it before anything is loaded or trained."""

    def __init__(
        self, nodes: Sequence[Node[Any]], modules: Mapping[str, nn.Module], hparams: Mapping[str, Any]
    ) -> None:
        self._hparams = hparams
        self.nodes: dict[str, Node[Any]] = {}
        self._modules: dict[str, Any] = dict(modules)  # and the criteria, which may be functions
        self._counts: collections.Counter[str] = collections.Counter()
        criteria = {}
        for node in nodes:
            if node.logs is None and not node.traits.selects:
                log = log_served_by(node)
                self.nodes[self._unique(full_name(node) + (f" of {log!r}" if log else ""))] = node
            if node.body is not None:  # a model without weights is not among `modules`
                roots = {full_name(node, role): unwrap(root) for role, root in objects_of(node).items()}
                self._modules |= {name: root for name, root in roots.items() if root not in modules.values()}
            if is_step(node):
                criteria[self._unique(full_name(node, "criterion"))] = node.criterion
        readers = {name: _redacting(_reader_of_arguments(node)) for name, node in self.nodes.items()}
        readers |= {name: functools.partial(_of_module, each) for name, each in self._modules.items()}
        readers |= {name: _redacting(_reader_of_criterion(each)) for name, each in criteria.items()}
        self._parts = {name: BuiltSettings(read) for name, read in readers.items()}
        self._modules |= criteria

    def _unique(self, name: str) -> str:
        self._counts[name] += 1
        return numbered(name, self._counts[name])

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: part.describe() for name, part in self._parts.items()} | {_HPARAMS: _of_hparams(self._hparams)}

    def compare_operators(self, saved: Description, edits: Edits) -> set[str]:
        """Report edited arguments, once the operators are loaded. Returns the names of those edited or gone."""
        counts = collections.Counter(map(_without_number, saved))
        changed = {name for name in saved if counts[_without_number(name)] > self._counts[_without_number(name)]}
        for name, node in self.nodes.items():
            kind, settings = _without_number(name), self._parts[name]
            if counts[kind] != self._counts[kind]:
                continue  # their order does not tell which is which
            earlier = redact_mapping(saved[name])
            # An operator's own `state_dict` may hold its arguments, so that loading has overwritten the script's.
            overwritten = {edit.key for edit in edits_between(settings.built, settings.read())}
            for edit in settings.edits(earlier):
                changed.add(name)
                is_free = _is_free(node, edit.key) and edit.key not in overwritten
                (edits.note if is_free else edits.conflict)(f"{kind} has {edit}")
                if edit.key in overwritten and edits.are_allowed:
                    setattr(node.live, edit.key, edit.new)
            settings.note_loaded(earlier)
        return changed

    def compare_modules(self, saved: Description, edits: Edits) -> list[Callable[[], Any]]:
        """Report edited layers and criteria. Returns functions that restore the script's values after loading."""
        restorers = []
        for name in filter(saved.__contains__, self._modules):
            self._parts[name].note_changing(saved[name])
            for edit in self._parts[name].edits(saved[name]):
                edits.conflict(f"{name} has {edit}")
                restorers += _restorers(self._modules[name], edit.key)
        return restorers

    def compare_hparams(self, saved: Description, edits: Edits) -> None:
        if _HPARAMS in saved:
            old, new = saved[_HPARAMS], _of_hparams(self._hparams)
            for edit in edits_between(redact_mapping(old), new):
                edits.note(f"the hyperparameters have {edit}")
            edits.found += [f"the hyperparameter {key}={new[key]!r} is new" for key in new if key not in old]
            edits.found += [f"the hyperparameter {key} is gone" for key in old if key not in new]


def _of_hparams(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Without the address in the text that stands for an object, since that differs in each process."""
    return {key: re.sub(r" at 0x\w+", "", value) if isinstance(value, str) else value for key, value in hparams.items()}


def _without_number(name: str) -> str:
    return re.sub(r"#\d+$", "", name)


def _is_free(node: Node[Any], argument: str) -> bool:
    """Whether training does not depend on an argument."""
    if is_pass(node):
        return argument.startswith("batch_size") and not node.plan.scope.training
    return log_served_by(node) is not None or argument in node.free_arguments


def _redacting(read: Reader) -> Reader:
    built = read()
    secrets = {name: value for name, value in redact_mapping(built).items() if not is_same(value, built[name])}
    return lambda: read() | secrets


def _reader_of_arguments(node: Node[Any]) -> Reader:
    """A function that reads the attributes in which an operator keeps its constructor's arguments."""
    names = argument_names(type(node.op)).union(vars(node.op).get(ARGUMENTS, ()) if node.traits.is_opaque else ())
    names = names.difference(_NOT_OF_OPERATORS, ["n"] if node.traits.counts_inputs else [])
    # With another world size, another batch size may well be the same run, so the two are not compared.
    processes = node.scope.process_group.data_size
    size_key = "batch_size" if processes == 1 else f"batch_size on each of {processes} processes"
    batch_size = {size_key: node.cursor.batch_size} if is_pass(node) else {}
    return lambda: _settings_among({key: it for key, it in vars(node.live).items() if key in names}, names) | batch_size


def _settings_among(values: Mapping[str, Any], arguments: Collection[str]) -> dict[str, Any]:
    """A path changes when a run is moved. A string that is no argument is more often the name of a device or a run."""
    return {
        name: value
        for name, value in plain_among(values).items()
        if not isinstance(value, str) or (name in arguments and os.sep not in value)
    }


def _reader_of_criterion(criterion: Any) -> Reader:
    """A function that reads a criterion's arguments, and the variables and attributes that its result comes from."""
    function = criterion.func if isinstance(criterion, functools.partial) else criterion
    owner = getattr(function, "__self__", function)
    method: Any = function
    if not inspect.isroutine(function):
        method = getattr(function, "forward" if isinstance(function, nn.Module) else "__call__", None)
    given = {"args": criterion.args} if criterion is not function else {}
    with contextlib.suppress(TypeError, ValueError):  # it has no signature
        given |= {name: each.default for name, each in inspect.signature(criterion).parameters.items()}
    arguments = frozenset() if method is function else argument_names(type(function))
    is_own_code = is_users(method) and hasattr(method, "__code__")
    used = names_behind_results([method]) if is_own_code else set()

    def read() -> dict[str, Any]:
        values = {name: value for name, value in reach.variables(method).items() if name in used} if used else {}
        values |= given | {name: it for name, it in getattr(owner, "__dict__", {}).items() if name in used | arguments}
        tensors = {name: text for name, value in values.items() if (text := _tensor_as_text(value))}
        found = _settings_among(values, {*given, *arguments}) | tensors | _of_module(function)
        return {name: value for name, value in found.items() if name == TYPE or name not in _NOT_OF_LAYERS}

    return read


def _tensor_as_text(value: Any, largest: float = _LARGEST_SETTING) -> str | None:
    """The checksum of a tensor or an array that is no parameter."""
    if type(value) is np.ndarray and value.dtype.kind in "bif" and value.size <= largest:
        value = torch.from_numpy(value.astype(float))
    is_setting = isinstance(value, Tensor) and is_plain(value) and not value.requires_grad and value.numel() <= largest
    return f"a tensor with the checksum {checksum(value)[:8]}" if is_setting else None


def _of_module(module: Any) -> dict[str, Any]:
    """The classes and settings of a module's layers, which its weights do not show."""
    if not isinstance(module, nn.Module):
        return {TYPE: _name_of(module)}
    layers = layers_of(module).items()
    return {prefix + key: value for prefix, layer in layers for key, value in _of_layer(layer, module.training)}


def _of_layer(layer: nn.Module, with_mode: bool) -> Iterator[tuple[str, Any]]:
    # Sharding and parametrizations give a layer a subclass of its class.
    bases = (base for base in type(layer).__mro__ if not hasattr(base, "set_requires_gradient_sync"))
    kind = next(base for base in bases if "forward" in vars(base))
    yield TYPE, getattr(layer, "original_name", None) if isinstance(layer, ScriptModule) else kind.__name__
    arguments = argument_names(kind) - _NOT_OF_LAYERS
    counted = _names_behind(type(layer))  # type: ignore[arg-type]
    public = {name: it for name, it in vars(layer).items() if name[0] != "_" and (name in arguments or name in counted)}
    yield from _settings_among(public, arguments).items()
    for name in arguments:
        if callable(value := public.get(name)):
            yield name, _name_of(value)
        elif isinstance(value, Tensor) and (text := _tensor_as_text(value)):
            yield name, text
        elif name in own_buffers(layer):  # such as class weights, which loading would overwrite
            yield name, _tensor_as_text(own_buffers(layer)[name], largest=math.inf)
    if parameters := [parameter for _, parameter in sorted(own_parameters(layer).items()) if parameter is not None]:
        yield "requires_grad", any(parameter.requires_grad for parameter in parameters)
        yield "dtype", str(parameters[0].dtype)
    if with_mode:
        yield "training", layer.training


@functools.lru_cache(maxsize=256)
def _names_behind(kind: type) -> set[str]:
    return names_behind_results(each for base in kind.__mro__ for each in vars(base).values()) - _NOT_OF_LAYERS


def _name_of(function: Any) -> str | None:
    function = getattr(function, "func", function)
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _restorers(module: Any, key: str) -> list[Callable[[], Any]]:
    """Functions that give a layer the script's value of a setting again, if loading overwrites that setting."""
    prefix, dot, name = key.rpartition(".")
    layer = layers_of(module).get(prefix + dot) if isinstance(module, nn.Module) else None
    if layer is None:
        return []
    if name == "requires_grad":
        return [functools.partial(each.requires_grad_, each.requires_grad) for each in layer.parameters(recurse=False)]
    if name == "training":
        return [functools.partial(setattr, layer, name, layer.training)]
    buffer = dict(own_buffers(layer).items()).get(name)
    return [] if buffer is None else [functools.partial(buffer.copy_, buffer.clone())]


def scheduler_settings(scheduler: Any) -> dict[str, Any]:
    """The plain values in a scheduler or a ``rate`` function, and in the schedulers and functions that it holds."""
    if not hasattr(scheduler, "step"):
        return {TYPE: "rate=", **_of_function("rate", scheduler)}
    nested = schedulers_in(scheduler) if is_scheduler(scheduler) else [scheduler]
    found = {TYPE: "+".join(type(each).__name__ for each in nested)}
    for number, each in enumerate(nested):
        prefix = f"{type(each).__name__}#{number}." if number else ""
        own = {name: value for name, value in getattr(each, "__dict__", {}).items() if name not in _NOT_OF_SCHEDULERS}
        # A private attribute counts only if it keeps an argument, as SequentialLR's `_milestones` does.
        arguments = argument_names(type(each))
        own = {prefix + name: value for name, value in own.items() if name[0] != "_" or name[1:] in arguments}
        found |= plain_among(own)
        for name, value in own.items():
            for item in value if type(value) is list else [value]:
                if isinstance(item, (types.FunctionType, functools.partial)):
                    found = _of_function(name, item) | found
    return found


def _of_function(name: str, function: Any) -> dict[str, Any]:
    """The numbers that a function is made of: ``0.9`` and ``total`` in ``lambda t: 0.9 ** (t / total)``."""
    values: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        values = {"args": function.args, **function.keywords}
        function = function.func
    if isinstance(function, types.FunctionType):
        values |= reach.variables(function)
        if is_users(function):
            values["numbers"] = [constant for constant in function.__code__.co_consts if type(constant) in (int, float)]
            values["defaults"] = function.__defaults__
    return {f"{name}{_IN_FUNCTION}{key}": value for key, value in _settings_among(values, ()).items()}


def plain_among(values: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the numbers, strings and Nones, and of short lists of them. A reading of a clock is no setting."""
    found = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError):
            found[name] = _plain(value)
    return {name: value for name, value in found.items() if not _is_clock_reading(value)}


def _is_clock_reading(value: Any) -> bool:
    """Whether a clock has shown this in this process. A monotonic one also passes round numbers, such as 100.0."""
    has_digits = type(value) is float and value != round(value, 2)
    return has_digits and any(start <= value <= clock() for clock, start in _CLOCKS_AT_IMPORT.items())


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is collections.Counter:  # MultiStepLR's milestones
        value = sorted(value.elements())
    if not isinstance(value, Sequence) or isinstance(value, (str, bytes)) or len(value) > _LONGEST_LIST or depth > 1:
        raise TypeError
    items = [_plain(item, depth + 1) for item in value]
    return tuple(items) if isinstance(value, tuple) else items


def argument_names(kind: type) -> frozenset[str]:
    """The parameters of a class's ``__init__``, and of those of its bases."""
    functions = [vars(base)["__init__"] for base in kind.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    return frozenset().union(*map(_parameters_of, functions))


@functools.lru_cache(maxsize=1024)
def _parameters_of(function: types.FunctionType) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
