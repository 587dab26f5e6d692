"""The objects that a Loop's operators hold: modules, optimizers, schedulers, scalers and generators."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.base.errors import CheckpointError, warn
from torchpipe.base.generators import is_generator, set_state_of, state_of
from torchpipe.base.modules import load_plain_weights, parameters_of, plain_name, plain_weights, unwrap
from torchpipe.base.state import objects_in
from torchpipe.core.place import Place

_REPAIR = "Build the same objects as the run that wrote it, or take just its weights with tp.load_checkpoint."


class Objects:
    """Each object once, named for the Epoch and the role in which it first appears, as in ``train/optimizer``."""

    def __init__(self, places: Iterable[Place[Any]]) -> None:
        self.named: dict[str, Any] = {}
        self.device = torch.device("cpu")
        self._known: set[int] = set()
        # Epochs first, so that a module is named for the Epoch that runs it.
        for place in sorted(places, key=lambda place: place.body is None):
            scope = place.scope
            if self.device.type == "cpu":
                self.device = scope.device
            for role, value in place.objects().items():
                self._add(f"{scope.name}/{role}" if scope.name else role, value)
        self._in_modules = {id(tensor) for module in self.modules().values() for tensor in module.parameters()}

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            value = unwrap(value)
            if not value.state_dict():
                return  # most criteria
        if id(value) in self._known:
            return
        self._known.update(map(id, value.modules() if isinstance(value, nn.Module) else [value]))
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        name = next(free for free in names if free not in self.named)
        self.named[name] = value
        if _is_optimizer(value):
            # A wrapper such as SAM often leaves its inner optimizer out of its own state.
            for role, inner in objects_in(vars(value)).items():
                self._add(f"{name}/{role}", inner)

    def modules(self) -> dict[str, nn.Module]:
        return {name: value for name, value in self.named.items() if isinstance(value, nn.Module)}

    def _optimizers(self) -> list[Any]:
        return [value for value in self.named.values() if _is_optimizer(value)]

    def _loose(self, optimizer: Any) -> list[Tensor]:
        """An optimizer's parameters that are in no known module, such as a learned temperature."""
        return [parameter for parameter in parameters_of(optimizer) if id(parameter) not in self._in_modules]

    def parameters(self) -> list[Tensor]:
        """Those of all modules and optimizers, each once."""
        return list(dict.fromkeys(parameters_of(*self.modules().values(), *self._optimizers())))

    def tensors(self, more: Iterable[nn.Module] = ()) -> list[Tensor]:
        """All weights and buffers, and those of ``more`` modules."""
        modules = dict.fromkeys([*self.modules().values(), *more])
        stored = [value for module in modules for value in module.state_dict(keep_vars=True).values()]
        loose = [parameter for optimizer in self._optimizers() for parameter in self._loose(optimizer)]
        return list(dict.fromkeys(value for value in (*stored, *loose) if isinstance(value, Tensor)))

    def states(self) -> Iterator[tuple[str, dict[str, Any], bool]]:
        """Each object's name and state, and whether loading has to put its tensors back on their device."""
        for name, value in self.named.items():
            state: dict[str, Any] = {"type": type(value).__name__}
            if isinstance(value, nn.Module):
                state["weights"] = {key: None if is_lazy(item) else item for key, item in plain_weights(value).items()}
                state["eval"] = [plain_name(value, key) for key, part in value.named_modules() if not part.training]
                state["frozen"] = [plain_name(value, key) for key, p in value.named_parameters() if not p.requires_grad]
            else:
                state["state"] = state_of(value) if is_generator(value) else value.state_dict()
            if _is_optimizer(value):
                state |= {"shapes": _shapes(value), "loose": self._loose(value), "built with": _built_with(value)}
            yield name, state, not (isinstance(value, nn.Module) or _is_optimizer(value))

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless ``saved`` fits these objects."""
        for name in [*self.named, *saved]:
            if name not in saved or name not in self.named:
                has, lacks = ("checkpoint", "Loop") if name in saved else ("Loop", "checkpoint")
                raise CheckpointError(f"This {has} has {name}, and this {lacks} does not. {_REPAIR}")
        for name, value in self.named.items():
            state = saved[name]
            if isinstance(value, nn.Module) and "weights" in state:
                if difference := weights_difference(state["weights"], value):
                    raise CheckpointError(
                        f"This checkpoint is from a different model. In {name}, {difference}. {_REPAIR}"
                    )
            elif state["type"] != type(value).__name__:
                raise CheckpointError(
                    f"{name} is {type(value).__name__} here, and {state['type']} in the checkpoint. {_REPAIR}"
                )
            elif _is_optimizer(value) and not _same_shapes(state["shapes"], _shapes(value)):
                raise CheckpointError(f"{name} holds other parameters or groups than in the checkpoint. {_REPAIR}")

    def group_settings(self) -> list[dict[str, Any]]:
        return [dict(group) for optimizer in self._optimizers() for group in optimizer.param_groups]

    def reset_group_settings(self, settings: list[dict[str, Any]]) -> None:
        _refill([group for optimizer in self._optimizers() for group in optimizer.param_groups], settings)

    def load(self, saved: Mapping[str, Any]) -> None:
        groups = {id(optimizer): optimizer.param_groups for optimizer in self._optimizers()}
        for name, value in self.named.items():
            state = saved[name]
            if isinstance(value, nn.Module):
                _load_module(value, state)
                continue
            if is_generator(value):
                set_state_of(value, state["state"])
                continue
            if _is_optimizer(value):
                _warn_of_overridden(name, _built_with(value), state["built with"])
            value.load_state_dict(state["state"])
            if _is_optimizer(value):
                # Loading replaces the groups, which a wrapper shares with its inner optimizer.
                _refill(groups[id(value)], [dict(group) for group in value.param_groups])
                value.param_groups = groups[id(value)]
                for parameter, loaded in zip(self._loose(value), state["loose"]):
                    parameter.detach().copy_(loaded)


def weights_difference(weights: Mapping[str, Any], module: nn.Module) -> str:
    """The first ways in which ``weights`` do not fit ``module``, or nothing if they do."""
    own = plain_weights(module)
    found = [f"{key} is only in the checkpoint" for key in weights if key not in own]
    for key, value in own.items():
        if key not in weights:
            found.append(f"{key} is missing from the checkpoint")
        elif isinstance(value, Tensor) and not is_lazy(value) and value.shape != getattr(weights[key], "shape", None):
            saved = tuple(getattr(weights[key], "shape", ()))
            found.append(f"{key} has shape {tuple(value.shape)}, and {saved} in the checkpoint")
    return "; ".join(found[:3]) + (f"; and {len(found) - 3} more differences" if len(found) > 3 else "")


def _load_module(module: nn.Module, state: Mapping[str, Any]) -> None:
    load_plain_weights(module, state["weights"])
    asleep, frozen = set(state["eval"]), set(state["frozen"])
    for key, part in module.named_modules():
        part.training = plain_name(module, key) not in asleep
    for key, parameter in module.named_parameters():
        parameter.requires_grad_(plain_name(module, key) not in frozen)


def _is_optimizer(value: Any) -> bool:
    return hasattr(value, "param_groups")


def _built_with(optimizer: Any) -> dict[str, float]:
    return {key: value for key, value in getattr(optimizer, "defaults", {}).items() if type(value) is float}


def _warn_of_overridden(name: str, given: dict[str, float], saved: dict[str, float]) -> None:
    if changed := [f"{key}={value}" for key, value in given.items() if value != saved.get(key, value)]:
        warn(
            f"{name} is built with {', '.join(changed)}, but the checkpoint's settings win. To change them, take just "
            "the weights with tp.load_checkpoint and start a new run folder."
        )


def _shapes(optimizer: Any) -> list[list[Any]]:
    return [[None if is_lazy(p) else tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]


def _same_shapes(saved: list[list[Any]], own: list[list[Any]]) -> bool:
    pairs = zip(itertools.chain(*saved), itertools.chain(*own))
    return list(map(len, saved)) == list(map(len, own)) and all(ours in (theirs, None) for theirs, ours in pairs)


def _refill(groups: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for group, content in zip(groups, contents):
        group.clear()
        group.update(content)
