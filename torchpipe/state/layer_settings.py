"""The classes and settings of a run's layers and criteria, which its weights do not show."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from torchpipe.core.held_objects import objects_of
from torchpipe.core.loss_path import is_step
from torchpipe.core.node import Node
from torchpipe.state.edits import Edits
from torchpipe.state.entries import prefix_of
from torchpipe.state.settings import TYPE, Settings, argument_names, edits_between, in_function, plain_among
from torchpipe.utils.checksums import checksum, is_plain
from torchpipe.utils.modules import layers_of, unwrap

# These say where a layer runs, or how it saves memory.
_NOT_COMPARED = {"training", "device", "rank", "local_rank", "world_size", "inplace", "gradient_checkpointing"}


class Layers:
    """The settings of each module and criterion as the script has built it. What the run changes is no setting."""

    def __init__(self, nodes: Sequence[Node[Any]], modules: Mapping[str, nn.Module]) -> None:
        self._described: dict[str, Any] = dict(modules)
        for node in nodes:
            if node.body is not None:  # a model without weights is not among `modules`
                roots = {prefix_of(node) + role: unwrap(root) for role, root in objects_of(node).items()}
                self._described |= {name: root for name, root in roots.items() if root not in modules.values()}
        criteria = [(prefix_of(node), node.criterion) for node in nodes if is_step(node)]
        for number, (prefix, criterion) in enumerate(criteria):
            earlier = [other for other, _ in criteria[:number]].count(prefix)
            self._described[f"{prefix}criterion{f'#{earlier + 1}' * bool(earlier)}"] = criterion
        self._settings = {name: Settings(functools.partial(_read, each)) for name, each in self._described.items()}
        self._changing: dict[str, set[str]] = {name: set() for name in self._described}

    def record(self) -> dict[str, Any]:
        record = {}
        for name, settings in self._settings.items():
            now = settings.read()
            self._changing[name] |= {edit.key for edit in edits_between(settings.built, now)}
            self._changing[name] |= {key for key in now.keys() ^ settings.built.keys() if _is_class(key)}
            constant = {key: value for key, value in settings.built.items() if key not in self._changing[name]}
            record[name] = {"constant": constant, "changing": sorted(self._changing[name])}
        return record

    def compare(self, saved: Mapping[str, Any], edits: Edits) -> list[Callable[[], Any]]:
        """Report the differences. Returns what puts the script's values back once the modules are loaded."""
        put_back = []
        for name in filter(saved.__contains__, self._settings):
            built, (constant, changing) = self._settings[name].built, saved[name].values()
            self._changing[name].update(changing)
            classes = [key for key in {**built, **constant} if _is_class(key) and key not in changing]
            found = edits_between(dict.fromkeys(classes) | constant, dict.fromkeys(classes) | built)
            replaced = tuple(edit.key.removesuffix(TYPE) for edit in found if _is_class(edit.key))
            for edit in found:
                if _is_class(edit.key) or not edit.key.startswith(replaced):
                    edits.conflict(f"{name} has {edit}")
                put_back += _keep(self._described[name], edit.key)
        return put_back


def _is_class(key: str) -> bool:
    return key.rpartition(".")[2] == TYPE


def _read(described: Any) -> dict[str, Any]:
    if not isinstance(described, nn.Module):
        variables = {key: value for key, value in in_function("", described) if not key.endswith(".numbers")}
        return {TYPE: _name_of(described), **{key.removeprefix("()."): value for key, value in variables.items()}}
    layers = layers_of(described).items()
    return {prefix + key: value for prefix, layer in layers for key, value in _of_layer(layer, described.training)}


def _of_layer(layer: nn.Module, with_mode: bool) -> Iterator[tuple[str, Any]]:
    # Sharding and parametrizations give a layer a subclass of its class.
    kind = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    yield TYPE, getattr(layer, "original_name", None) if "_c" in vars(layer) else kind.__name__
    arguments = argument_names(kind)
    public = {name: value for name, value in vars(layer).items() if name[0] != "_" and name not in _NOT_COMPARED}
    for name, value in plain_among(public).items():
        if name != TYPE and (not isinstance(value, str) or (name in arguments and os.sep not in value)):
            yield name, value
    for name in arguments.difference(_NOT_COMPARED, [TYPE]):
        if callable(value := public.get(name)):
            yield name, _name_of(value)
        elif name in layer._buffers:  # such as class weights, which loading would overwrite
            buffer: Any = layer._buffers[name]
            yield name, f"a tensor with the checksum {checksum(buffer)[:8]}" if is_plain(buffer) else None
    if parameters := [parameter for _, parameter in sorted(layer._parameters.items()) if parameter is not None]:
        yield "requires_grad", any(parameter.requires_grad for parameter in parameters)
        yield "dtype", str(parameters[0].dtype)
    if with_mode:
        yield "training", layer.training


def _name_of(function: Any) -> str | None:
    function = getattr(function, "func", function)
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _keep(described: Any, key: str) -> list[Callable[[], Any]]:
    """What gives a layer the script's value again, for the settings that loading overwrites."""
    prefix, dot, name = key.rpartition(".")
    layer = layers_of(described).get(prefix + dot) if isinstance(described, nn.Module) else None
    if layer is None:
        return []
    if name == "requires_grad":
        return [functools.partial(each.requires_grad_, each.requires_grad) for each in layer.parameters(recurse=False)]
    if name == "training":
        return [functools.partial(setattr, layer, name, layer.training)]
    buffer = layer._buffers.get(name)
    return [] if buffer is None else [functools.partial(buffer.copy_, buffer.clone())]
