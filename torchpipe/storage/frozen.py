"""``save_frozen=False``: on a state's way to the disk, checksums take the place of frozen parameters."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from torchpipe.storage.shards import outline
from torchpipe.utils.checksums import Frozen, checksum, is_plain
from torchpipe.utils.codec import TAG
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import plain_weights

LEAVES_OUT = "leaves out frozen"
_MAY_HOLD_COPIES = ("ranks", "ending")  # of weights, such as EarlyStop's
_REPAIR = (
    "With save_frozen=False, a checkpoint has only a checksum of a frozen parameter. Build the model from the "
    "same base weights, in the same dtype, and seed whatever is both random and frozen."
)


def map_weights(
    state: dict[str, Any], own: Callable[[str, str, Any], Any], copy: Callable[[Any], Any]
) -> dict[str, Any]:
    """Apply ``own(name, key, value)`` to each module's weights, and ``copy`` to what may be a copy of one."""
    objects = dict(state["objects"])
    for name, saved in state["objects"].items():
        if "weights" in saved:
            objects[name] = {**saved, "weights": {key: own(name, key, it) for key, it in saved["weights"].items()}}
    return {**state, **{key: _mapped(copy, state[key]) for key in _MAY_HOLD_COPIES if key in state}, "objects": objects}


def leave_out(state: dict[str, Any], modules: Mapping[str, nn.Module], frozen: Frozen) -> dict[str, Any]:
    """``state`` without the frozen values. A module's own are known by their keys, and copies by their checksums."""
    unchanged = {name: frozen.unchanged(module, state["objects"][name]["weights"]) for name, module in modules.items()}
    known = frozen.checksums_by_shape()

    def own(name: str, key: str, value: Any) -> Any:
        return stand_in(value, unchanged[name][key]) if key in unchanged.get(name, ()) else value

    def copy(value: Any) -> Any:
        if is_plain(value) and value.shape in known and (text := checksum(value)) in known[value.shape]:
            return stand_in(value, text)
        return value

    return {**map_weights(state, own, copy), LEAVES_OUT: True}


def put_back(state: dict[str, Any], modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The inverse of ``leave_out``, from the values that the script has given the modules. Others are refused."""
    if not state.get(LEAVES_OUT):
        return state
    objects = dict(state["objects"])
    sources: dict[str, Tensor] = {}
    for name, saved in state["objects"].items():
        if "weights" not in saved:
            continue
        stored = saved["weights"]
        weights = filled(stored, modules[name], name) if name in modules else _filled_from_any(stored, modules)
        objects[name] = {**saved, "weights": weights}
        left_out = (key for key, value in stored.items() if is_stand_in(value) and not weights[key].is_meta)
        sources |= {stored[key]["checksum"]: weights[key] for key in left_out}

    @functools.cache
    def source_of(text: str, shape: tuple[int, ...]) -> Tensor:
        if text in sources:
            return sources[text]
        # The parameter has been trained since the copy was made. The script still gives it its first values.
        for module in modules.values():
            for parameter in module.parameters():
                if is_plain(parameter) and parameter.shape == shape and checksum(parameter) == text:
                    return parameter
        raise CheckpointError(f"No parameter of shape {shape} has the values that this checkpoint left out. {_REPAIR}")

    def with_copy(value: Any) -> Any:
        if is_stand_in(value):
            return source_of(value["checksum"], value["shape"]).detach().to("cpu", copy=True)
        return value

    copies = {key: _mapped(with_copy, state[key]) for key in _MAY_HOLD_COPIES if key in state}
    return {**state, **copies, "objects": objects, LEAVES_OUT: False}


def filled(weights: Mapping[str, Any], module: nn.Module, name: str) -> dict[str, Any]:
    """``weights`` with the module's own tensors for those left out."""
    own = plain_weights(module)
    result = dict(weights)
    for key, value in weights.items():
        if not is_stand_in(value):
            continue
        # Pruning renames a parameter, and the script's module may not be pruned yet, or no longer.
        tensor: Any = next((own[it] for it in (key, key.removesuffix("_orig"), f"{key}_orig") if it in own), None)
        if not is_plain(tensor) or tensor.shape != value["shape"]:
            raise CheckpointError(
                f"This checkpoint is from a different model: {name} has no {key} of shape {value['shape']}. {_REPAIR}"
            )
        if checksum(tensor) != value["checksum"]:
            raise CheckpointError(f"In {name}, {key} has other values than in the run of this checkpoint. {_REPAIR}")
        result[key] = tensor
    return result


def _filled_from_any(weights: Mapping[str, Any], modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """An edit to the script has renamed the module that had these weights, or removed it."""
    for name, module in modules.items():
        with contextlib.suppress(CheckpointError):
            return filled(weights, module, name)
    return outlined(weights)


def outlined(weights: Mapping[str, Any]) -> dict[str, Any]:
    """``weights`` with a tensor that has only a shape for each one left out."""
    return {key: outline(value) if is_stand_in(value) else value for key, value in weights.items()}


def stand_in(tensor: Tensor, text: str) -> dict[str, Any]:
    return {TAG: "frozen", "checksum": text, "shape": tuple(tensor.shape), "dtype": tensor.dtype}


def is_stand_in(value: Any) -> bool:
    return type(value) is dict and value.get(TAG) == "frozen"


def _mapped(fn: Callable[[Any], Any], value: Any) -> Any:
    """Like ``map_leaves`` for an encoded state, in which a stand-in is one leaf."""
    if isinstance(value, dict) and not is_stand_in(value):
        return type(value)({key: _mapped(fn, item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_mapped(fn, item) for item in value)
    return fn(value)
