"""A module in a checkpoint: its weights and flags, and how the run has pruned it and resized its buffers."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.state.edits import Edits
from torchpipe.state.tracked import WEIGHTS_ONLY, Saved, Tracked
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import (
    as_unpruned,
    layers_of,
    load_plain_weights,
    plain_name,
    plain_weights,
    pruning_methods,
    reshape_like,
)

_MOST_DIFFERENCES = 3


class TrackedModule(Tracked):
    """A module, and the shapes that its buffers had before the run.

    Attributes:
        is_trained: An Epoch runs it, and an optimizer steps it. No edit may replace such a module.
    """

    value: nn.Module
    goes_to_device = per_rank = False

    def __init__(self, value: nn.Module) -> None:
        super().__init__(value)
        self.is_trained = False
        self._built = _buffer_shapes(value)
        self._resized_earlier: set[str] = set()

    def resized(self) -> set[str]:
        """The buffers that the run has added, dropped or given another shape."""
        now = _buffer_shapes(self.value)
        changed = {key for key in now.keys() | self._built.keys() if now.get(key) != self._built.get(key)}
        return changed | self._resized_earlier

    def parameters(self) -> dict[str, Tensor]:
        """Under all their names, which pruning does not change."""
        found: dict[str, Tensor] = {}
        for prefix, layer in layers_of(self.value).items():
            unpruned = {f"{name}_orig": name for name in pruning_methods(layer)}
            for name, parameter in layer._parameters.items():
                if parameter is not None:
                    found[prefix + unpruned.get(name, name)] = parameter
        return found

    def state(self) -> dict[str, Any]:
        module = self.value
        return {
            "weights": {key: None if is_lazy(item) else item for key, item in plain_weights(module).items()},
            "eval": [plain_name(module, key) for key, part in module.named_modules() if not part.training],
            "frozen": [plain_name(module, key) for key, each in module.named_parameters() if not each.requires_grad],
            "resized": sorted(self.resized()),
            "masked": self._masked(),
        }

    def _masked(self) -> dict[str, Tensor]:
        """Pruned tensors as the last forward left them, a step ago. The next pruning ranks these very values."""
        return {
            prefix + name: getattr(layer, name)
            for prefix, layer in layers_of(self.value).items()
            for name in pruning_methods(layer)
            if layer.get_parameter(f"{name}_orig").requires_grad
        }

    def recast(self, saved: Saved) -> set[Tensor]:
        """The parameters to which the script has given another dtype than they were saved in."""
        dtypes = {key: getattr(value, "dtype", None) for key, value in as_unpruned(saved["weights"]).items()}
        return {each for key, each in self.parameters().items() if dtypes.get(key) not in (None, each.dtype)}

    def fits(self, saved: Saved, edits: Edits) -> bool:
        if "weights" not in saved:
            return super().fits(saved, edits)
        resized = {*saved["resized"], *self.resized()} if "resized" in saved else None
        difference = weights_difference(saved["weights"], self.value, resized)
        if difference and self.is_found and not self.is_trained:
            edits.conflict(f"{self.name} is another model, and is not loaded: {difference}")
        elif difference:
            raise CheckpointError(
                f"This checkpoint is from a different model. In {self.name}, {difference}.", WEIGHTS_ONLY
            )
        return not difference

    def reshape(self, saved: Saved, undo: contextlib.ExitStack) -> None:
        for layer in self.value.modules():
            for members in (vars(layer), layer._parameters, layer._buffers, layer._forward_pre_hooks):
                if isinstance(members, dict):  # a scripted module's are fixed
                    undo.callback(refill, members, dict(members))
        reshape_like(self.value, saved["weights"], added=saved.get("resized", ()))

    def load(self, saved: Saved) -> None:
        module = self.value
        load_plain_weights(module, saved["weights"])
        self._resized_earlier.update(saved.get("resized", ()))
        asleep, frozen = set(saved["eval"]), set(saved["frozen"])
        for key, part in module.named_modules():
            part.training = plain_name(module, key) not in asleep
        for key, parameter in module.named_parameters():
            parameter.requires_grad_(plain_name(module, key) not in frozen)
        for prefix, layer in layers_of(module).items():
            for name in pruning_methods(layer):
                if (masked := saved.get("masked", {}).get(prefix + name)) is not None:
                    setattr(layer, name, masked.to(getattr(layer, name), copy=True))


def refill(mapping: dict[Any, Any], content: Mapping[Any, Any]) -> None:
    mapping.clear()
    mapping.update(content)


def _buffer_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Those that are in its weights, and are not pruning's masks."""
    shapes = {}
    for prefix, layer in layers_of(module).items():
        apart = {*layer._non_persistent_buffers_set, *(f"{name}_mask" for name in pruning_methods(layer))}
        for name, buffer in layer._buffers.items():
            if buffer is not None and name not in apart and not is_lazy(buffer):
                shapes[prefix + name] = tuple(buffer.shape)
    return shapes


def _waiting_buffers(module: nn.Module) -> set[str]:
    """Those that are plainly waiting for their size: empty ones, and those of torch's quantization."""
    return {
        prefix + name
        for prefix, layer in layers_of(module).items()
        for name, buffer in layer._buffers.items()
        if type(layer).__module__.startswith(("torch.ao.", "torchao."))
        or buffer is None
        or not (is_lazy(buffer) or buffer.numel())
    }


def weights_difference(weights: Mapping[str, Any], module: nn.Module, resized: Collection[str] | None = None) -> str:
    """The first ways in which ``weights`` do not fit ``module``, or nothing if they do. Pruning makes no difference.

    ``resized`` names the buffers that a run has changed, which may therefore differ.
    """
    theirs, own = as_unpruned(weights), as_unpruned(plain_weights(module))
    layers = layers_of(module)
    for key in _waiting_buffers(module) & theirs.keys() if resized is None else resized:
        prefix, dot, name = key.rpartition(".")
        if (layer := layers.get(prefix + dot)) is not None and (name in layer._buffers or not hasattr(layer, name)):
            theirs.pop(key, None)
            own.pop(key, None)
    found = [f"{key} is only in the checkpoint" for key in theirs if key not in own]
    for key, value in own.items():
        if key not in theirs:
            found.append(f"{key} is missing from the checkpoint")
        elif isinstance(value, Tensor) and not is_lazy(value) and value.shape != getattr(theirs[key], "shape", None):
            saved = tuple(getattr(theirs[key], "shape", ()))
            found.append(f"{key} has shape {tuple(value.shape)}, and {saved} in the checkpoint")
    more = len(found) - _MOST_DIFFERENCES
    return "; ".join(found[:_MOST_DIFFERENCES]) + (f"; and {more} more differences" if more > 0 else "")
