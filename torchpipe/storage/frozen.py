"""Leaving frozen weights out of checkpoints, and putting them back.

In a checkpoint, a *placeholder* with a checksum, a shape and a dtype replaces each frozen tensor that is left out.
The values come back from one of two places:

- ``save_frozen=True``: from a file that is written once, beside the checkpoints. The placeholder then has an ``id``.
- ``save_frozen=False``: from the model that the script has built.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.storage import checkpoint_files
from torchpipe.storage.checkpoint_files import FROZEN_SUFFIX, DamagedFile, LoadedCheckpoint, State
from torchpipe.storage.files import FileVersion, file_version
from torchpipe.storage.run_files import RunFiles
from torchpipe.storage.shards import meta_tensor
from torchpipe.utils.checksums import checksum, is_plain
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import parameters_by_key, plain_weights
from torchpipe.utils.state_dicts import TAG

# Below either limit, a self-contained checkpoint is worth more than the disk space that a separate file saves.
MIN_BYTES = 10_000_000
MIN_FRACTION = 0.1

_HAS_PLACEHOLDERS = "leaves out frozen"
_INDEX = "frozen files"  # for each tensor's id: its file, and its module name and key in that file
_MAY_HOLD_COPIES = ("ranks", "ending")  # of weights, such as the best weights of EarlyStop
_REPAIR = (
    "With save_frozen=False, a checkpoint has only a checksum of a frozen parameter. Build the model from the "
    "same base weights, in the same dtype, and seed whatever is both random and frozen."
)

Modules = Mapping[str, nn.Module]
Weights = Mapping[str, Mapping[str, Any]]


class FrozenWeights:
    """Decides which weights the checkpoints in ``folder`` leave out, and writes their files. Only rank 0 uses it.

    A file is named by its content, and is never deleted, since a copy of a checkpoint may still refer to the file.
    Only values that the process started with go into a file, so a target network that changes adds no files.

    Attributes:
        uses_files: Whether any weights are in a separate file, or are large enough for one.
    """

    def __init__(self, folder: Path, run_files: RunFiles) -> None:
        self.uses_files = False
        self._folder = folder
        self._run_files = run_files
        self._initial_ids: set[str] = set()
        self._index: dict[str, tuple[str, str, str]] = {}
        self._versions: dict[str, FileVersion | None] = {}

    def note_initial_values(self, modules: Collection[nn.Module]) -> None:
        """Record the present values of the frozen parameters as those that may go into a file."""
        frozen = [each for each in _parameters(modules) if not each.requires_grad and is_plain(each)]
        self._initial_ids = set(map(_tensor_id, frozen)) if _is_worth_a_file(frozen, modules) else set()
        self.uses_files |= bool(self._initial_ids)

    def reuse_files(self, checkpoint: LoadedCheckpoint) -> None:
        """Keep referring to the files of the checkpoint that the run resumes from."""
        self._index = {} if checkpoint.frozen_error else dict(checkpoint.state.get(_INDEX, {}))
        self._versions = {file: file_version(self._folder / file) for file, _, _ in self._index.values()}
        self.uses_files |= bool(self._index)

    def select(self, weights: Weights, modules: Modules) -> dict[str, dict[str, str]]:
        """The weights to leave out, by module and key, each with its id or checksum. Writes a file if one is due."""
        if not self._run_files.saves_frozen:
            return {name: self._run_files.frozen.unchanged(module, weights[name]) for name, module in modules.items()}
        intact = {file for file, old in self._versions.items() if old and old == file_version(self._folder / file)}
        self._index = {id_: entry for id_, entry in self._index.items() if entry[0] in intact}
        identify = _id_matcher({*self._initial_ids, *self._index})
        ids = {
            (name, key): id_
            for name, module in modules.items()
            for key, parameter in parameters_by_key(module).items()
            if not parameter.requires_grad and (id_ := identify(weights[name].get(key)))
        }
        self._write_file({path: id_ for path, id_ in ids.items() if id_ not in self._index}, weights, modules.values())
        return {
            name: {key: it for (at, key), it in ids.items() if at == name and it in self._index} for name in modules
        }

    def _write_file(self, ids: Mapping[tuple[str, str], str], weights: Weights, modules: Collection[nn.Module]) -> None:
        # An EMA's copy of a trained parameter is frozen too, but the first update will change it.
        trained = set(
            map(_id_matcher(set(ids.values())), (each for each in _parameters(modules) if each.requires_grad))
        )
        ids = {path: id_ for path, id_ in ids.items() if id_ not in trained}
        tensors = {id_: weights[name][key] for (name, key), id_ in ids.items()}
        if not _is_worth_a_file(tensors.values(), modules):
            return
        on_cpu = {id_: tensor.cpu() for id_, tensor in tensors.items()}
        content: dict[str, dict[str, Tensor]] = {}
        for (name, key), id_ in ids.items():
            content.setdefault(name, {})[key] = on_cpu[id_]
        file = f"frozen-{hashlib.sha256(repr(ids).encode()).hexdigest()[:16]}{FROZEN_SUFFIX}"
        checkpoint_files.write(content, self._folder / file)
        self._versions[file] = file_version(self._folder / file)
        self._index |= {id_: (file, *path) for path, id_ in ids.items()}

    def leave_out(self, state: State, modules: Modules) -> State:
        """``state`` with placeholders for the selected weights, and for any copies of them."""
        in_files = self._run_files.saves_frozen
        selected = self.select({name: state["objects"][name]["weights"] for name in modules}, modules)
        identify = _id_matcher(self._index) if in_files else self._run_files.frozen.identify
        used = {}

        def replace(tensor: Any, name: str, key: str) -> Any:
            if (id_ := selected.get(name, {}).get(key) if name else identify(tensor)) is None:
                return tensor
            digest = id_.rpartition("-")[2]
            placeholder = {TAG: "frozen", "checksum": digest, "shape": tuple(tensor.shape), "dtype": tensor.dtype}
            if in_files:
                used[id_] = self._index[id_]
                placeholder["id"] = id_
            return placeholder

        slim = _map_weights(state, replace) | {_HAS_PLACEHOLDERS: True}
        if not in_files:
            return slim
        return slim | {_INDEX: used} if used else state


def restore_from_files(
    checkpoint: LoadedCheckpoint, download: Callable[[Path], None] | None = None
) -> LoadedCheckpoint:
    """Fill in the weights that are stored beside a checkpoint. If a file cannot be read, set ``frozen_error``."""
    if not (index := checkpoint.state.get(_INDEX)):
        return checkpoint
    contents = {}
    for file in {file for file, _, _ in index.values()}:
        path = checkpoint.path.with_name(file)
        try:
            if download is not None:
                download(path)
            if not path.exists():  # the checkpoint may be a symlink, such as latest.pt
                path = checkpoint.path.resolve().with_name(file)
            contents[file] = checkpoint_files.load(path)
        except (FileNotFoundError, DamagedFile) as error:
            problem = f"is damaged: {error}" if isinstance(error, DamagedFile) else "is missing"
            return checkpoint._replace(
                frozen_error=f"The frozen weights of the checkpoint {checkpoint.path.name} are in {file}, which "
                f"{problem}. Nothing was changed. Put an intact copy of that file beside the checkpoint. If the script "
                "builds the same frozen weights, tp.RunDir(..., save_frozen=False) resumes without the file."
            )

    def stored(value: Any, name: str, _: str) -> Any:
        if not is_placeholder(value):
            return value
        file, owner, key = index[value["id"]]
        return contents[file][owner][key] if name else contents[file][owner][key].clone()

    return checkpoint._replace(state=_map_weights(checkpoint.state, stored) | {_HAS_PLACEHOLDERS: False})


def restore_from_modules(state: State, modules: Modules) -> State:
    """Fill the placeholders with the values that the script has given ``modules``. Raise if a checksum differs."""
    if not state.get(_HAS_PLACEHOLDERS):
        return state
    weights = {name: plain_weights(module) for name, module in modules.items()}
    parameters, checksum_of = list(filter(is_plain, _parameters(modules.values()))), functools.cache(checksum)

    def built(value: Any, name: str, key: str) -> Any:
        if name in modules or not is_placeholder(value):
            return own_value(value, name, key, weights.get(name, {}))
        # This is a copy, or a weight of a module that an edit has renamed or removed.
        for parameter in parameters:
            if parameter.shape == value["shape"] and checksum_of(parameter) == value["checksum"]:
                return parameter.detach() if name else parameter.detach().to("cpu", copy=True)
        if name:
            return meta_tensor(value)
        shape = value["shape"]
        raise CheckpointError(f"No parameter of shape {shape} has the values that this checkpoint left out.", _REPAIR)

    return _map_weights(state, built) | {_HAS_PLACEHOLDERS: False}


def own_value(value: Any, name: str, key: str, own: Mapping[str, Any]) -> Any:
    """``value``, or for a placeholder the same tensor among a module's ``own`` weights."""
    if not is_placeholder(value):
        return value
    # Pruning renames a parameter, and the script's module may be pruned differently.
    tensor: Any = next((own[it] for it in (key, key.removesuffix("_orig"), f"{key}_orig") if it in own), None)
    if not is_plain(tensor) or tensor.shape != value["shape"]:
        problem = f"This checkpoint is from a different model: {name} has no {key} of shape {value['shape']}."
        raise CheckpointError(problem, _REPAIR)
    if checksum(tensor) != value["checksum"]:
        raise CheckpointError(f"In {name}, {key} has other values than in the run of this checkpoint.", _REPAIR)
    return tensor


def fill_with_meta(weights: Mapping[str, Any]) -> dict[str, Any]:
    """``weights`` with each placeholder replaced by a tensor on the meta device."""
    return {key: meta_tensor(value) if is_placeholder(value) else value for key, value in weights.items()}


def is_placeholder(value: Any) -> bool:
    return type(value) is dict and value.get(TAG) == "frozen"


def _map_weights(state: State, fn: Callable[[Any, str, str], Any]) -> State:
    """Apply ``fn(value, module name, key)`` to each weight. A leaf that may be a copy of one has no name or key."""

    def visit(value: Any) -> Any:
        if isinstance(value, dict) and not is_placeholder(value):
            return type(value)({key: visit(item) for key, item in value.items()})
        return type(value)(map(visit, value)) if type(value) in (list, tuple) else fn(value, "", "")

    objects = dict(state["objects"])
    for name, entry in state["objects"].items():
        if "weights" in entry:
            objects[name] = {**entry, "weights": {key: fn(it, name, key) for key, it in entry["weights"].items()}}
    return {**state, "objects": objects} | {key: visit(state[key]) for key in _MAY_HOLD_COPIES if key in state}


def _parameters(modules: Iterable[nn.Module]) -> set[Tensor]:
    return {parameter for module in modules for parameter in module.parameters() if not is_lazy(parameter)}


def _is_worth_a_file(tensors: Iterable[Tensor], modules: Iterable[nn.Module]) -> bool:
    size = sum(tensor.nbytes for tensor in tensors)
    return size >= MIN_BYTES and size >= MIN_FRACTION * sum(p.numel() * p.element_size() for p in _parameters(modules))


def _prefix_checksum(tensor: Tensor) -> str:
    """A checksum of the first values only, which is cheap and tells most tensors apart."""
    return checksum(tensor.detach().flatten()[: min(1024, (tensor.numel() + 1) // 2)])[:16]


def _tensor_id(tensor: Tensor) -> str:
    """Two checksums: ``checksum`` alone has 32 bits for a small tensor, too few to tell thousands of tensors apart."""
    return f"{_prefix_checksum(tensor)}-{checksum(tensor)}"


def _id_matcher(ids: Collection[str]) -> Callable[[Any], str | None]:
    """A function that returns a tensor's id if that is in ``ids``. Of other tensors it reads only the first values."""
    prefixes = {id_.partition("-")[0] for id_ in ids}

    def identify(value: Any) -> str | None:
        id_ = _tensor_id(value) if prefixes and is_plain(value) and _prefix_checksum(value) in prefixes else None
        return id_ if id_ in ids else None

    return identify
