"""A module in a checkpoint: its weights, modes and pruning, the sizes of its buffers, and its parameters' names."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.state.edits import Edits
from torchpipe.state.rollback import Rollback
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
from torchpipe.utils.torch_private import forward_pre_hooks, non_persistent_buffers, own_buffers, own_parameters

Name = tuple[str, str]
"""A parameter's name: the object that holds it, and its key there."""

_MOST_DIFFERENCES = 3


class TrackedModule(Tracked):
    """Saves and loads a module.

    Attributes:
        is_trained: An Epoch runs it, and an optimizer steps it. No edit may replace such a module.
    """

    value: nn.Module
    loads_to_device = per_rank = False

    def __init__(self, value: nn.Module) -> None:
        super().__init__(value)
        self.is_trained = False
        self._built_shapes = _buffer_shapes(value)
        self._resized_earlier: set[str] = set()

    def _resized(self) -> set[str]:
        """The buffers that the run has added, dropped or given another shape."""
        return {
            key for key, _ in _buffer_shapes(self.value).items() ^ self._built_shapes.items()
        } | self._resized_earlier

    def parameters(self) -> dict[str, Tensor]:
        """The parameters under all their keys, as those were before any pruning."""
        found: dict[str, Tensor] = {}
        for prefix, layer in layers_of(self.value).items():
            unpruned = {f"{name}_orig": name for name in pruning_methods(layer)}
            for name, parameter in own_parameters(layer).items():
                if parameter is not None:
                    found[prefix + unpruned.get(name, name)] = parameter
        return found

    def _pruned(self) -> dict[str, tuple[nn.Module, str]]:
        """The layer and the attribute of each pruned tensor, by key."""
        layers = layers_of(self.value).items()
        return {prefix + name: (layer, name) for prefix, layer in layers for name in pruning_methods(layer)}

    def state(self) -> dict[str, Any]:
        module = self.value
        return {
            "weights": {key: None if is_lazy(item) else item for key, item in plain_weights(module).items()},
            "eval": [plain_name(module, key) for key, part in module.named_modules() if not part.training],
            "frozen": [plain_name(module, key) for key, each in module.named_parameters() if not each.requires_grad],
            "resized": sorted(self._resized()),
            # Pruned tensors as the last forward left them, one step ago. The next pruning ranks these very values.
            "masked": {
                key: getattr(layer, name)
                for key, (layer, name) in self._pruned().items()
                if layer.get_parameter(f"{name}_orig").requires_grad
            },
        }

    def with_new_dtype(self, saved: Saved) -> set[Tensor]:
        """The parameters to which the script has given another dtype than they were saved in."""
        dtypes = {key: getattr(value, "dtype", None) for key, value in as_unpruned(saved["weights"]).items()}
        return {each for key, each in self.parameters().items() if dtypes.get(key) not in (None, each.dtype)}

    def fits(self, saved: Saved, edits: Edits) -> bool:
        if "weights" not in saved:  # the saved object of this name is no module
            return super().fits(saved, edits)
        resized = None if saved["resized"] is None else {*saved["resized"], *self._resized()}
        difference = weights_difference(saved["weights"], self.value, resized)
        if difference and self.is_found and not self.is_trained:
            edits.conflict(f"{self.name} is another model, and is not loaded: {difference}")
        elif difference:
            problem = f"This checkpoint is from a different model. In {self.name}, {difference}."
            raise CheckpointError(problem, WEIGHTS_ONLY)
        return not difference

    def reshape(self, saved: Saved, rollback: Rollback) -> None:
        for layer in self.value.modules():
            rollback.snapshot(vars(layer), own_parameters(layer), own_buffers(layer), forward_pre_hooks(layer))
        reshape_like(self.value, saved["weights"], added=saved["resized"] or ())

    def load(self, saved: Saved) -> None:
        module = self.value
        load_plain_weights(module, saved["weights"])
        self._resized_earlier.update(saved["resized"] or ())
        in_eval_mode, frozen = set(saved["eval"]), set(saved["frozen"])
        for key, part in module.named_modules():
            part.training = plain_name(module, key) not in in_eval_mode
        for key, parameter in module.named_parameters():
            parameter.requires_grad_(plain_name(module, key) not in frozen)
        for key, (layer, name) in self._pruned().items():
            if key in saved["masked"]:
                setattr(layer, name, saved["masked"][key].to(getattr(layer, name), copy=True))


class ParameterNames:
    """The names by which a checkpoint refers to parameters. Call ``update`` first, since a run may replace some.

    Attributes:
        of: The name of each parameter.
        outside_modules: The names of the parameters that were in no module when they were first seen.
        in_held_modules: The parameters of the modules that operators hold directly.
        renamed: The script's name for each object in the checkpoint that is being loaded.
    """

    def __init__(self) -> None:
        self.outside_modules: dict[Tensor, Name] = {}
        self.renamed: dict[str, str] = {}
        self.update([])

    def update(self, modules: Sequence[TrackedModule]) -> None:
        self._parameters = {(each.name, key): value for each in modules for key, value in each.parameters().items()}
        self._parameters |= {name: parameter for parameter, name in self.outside_modules.items()}
        self.of = {parameter: name for name, parameter in reversed(self._parameters.items())}
        self.in_held_modules = {each for module in modules if not module.is_found for each in module.value.parameters()}

    def parameter(self, name: Name | None) -> Tensor | None:
        """The parameter that has this name in the checkpoint that is being loaded."""
        return None if name is None else self._parameters.get((self.renamed.get(name[0], name[0]), name[1]))


def _buffer_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the buffers in a module's ``state_dict``, without pruning masks."""
    shapes = {}
    for prefix, layer in layers_of(module).items():
        left_out = {*non_persistent_buffers(layer), *(f"{name}_mask" for name in pruning_methods(layer))}
        for name, buffer in own_buffers(layer).items():
            if buffer is not None and name not in left_out and not is_lazy(buffer):
                shapes[prefix + name] = tuple(buffer.shape)
    return shapes


def _unsized_buffers(module: nn.Module) -> set[str]:
    """The buffers that plainly get their size later: empty ones, and those of torch's quantization."""
    return {
        prefix + name
        for prefix, layer in layers_of(module).items()
        for name, buffer in own_buffers(layer).items()
        if type(layer).__module__.startswith(("torch.ao.", "torchao."))
        or buffer is None
        or not (is_lazy(buffer) or buffer.numel())
    }


def weights_difference(weights: Mapping[str, Any], module: nn.Module, resized: Collection[str] | None = None) -> str:
    """The first ways in which ``weights`` do not fit ``module``, or "" if they fit. Pruning makes no difference.

    ``resized`` names the buffers that a run has changed, which may therefore differ. None says that this is not known.
    """
    theirs, own = as_unpruned(weights), as_unpruned(plain_weights(module))
    layers = layers_of(module)
    for key in _unsized_buffers(module) & theirs.keys() if resized is None else resized:
        prefix, dot, name = key.rpartition(".")
        if (layer := layers.get(prefix + dot)) is not None and (name in own_buffers(layer) or not hasattr(layer, name)):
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
