"""Frozen weights that a run folder stores once, in a file beside its checkpoints, which refer to it."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.storage import checkpoint_files, frozen
from torchpipe.storage.checkpoint_files import Found
from torchpipe.storage.remote import Stamp, stamp_of
from torchpipe.utils.checksums import checksum, is_plain, parameters_by_key

# Below either, a checkpoint that is whole by itself is worth more than the room.
LEAST_BYTES = 10_000_000
LEAST_SHARE = 0.1

TABLE = "frozen files"
"""The key of a checkpoint's table: for each tensor's id, its file, its module's name there and its key."""

Weights = Mapping[str, Mapping[str, Any]]


class FrozenFiles:
    """The frozen weights in one folder of checkpoints. Only rank 0 uses it.

    A file is named by its content, and is never deleted: a copy of a checkpoint may still refer to it. Only values that
    a launch began with are stored, so a target network that is overwritten now and then adds no files.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._at_launch: set[str] = set()
        self._table: dict[str, tuple[str, str, str]] = {}
        self._stamps: dict[str, Stamp | None] = {}

    def note(self, modules: Collection[nn.Module]) -> None:
        """Take the frozen parameters' values as those that the launch began with."""
        parameters = [parameter for parameter in _parameters(modules) if not parameter.requires_grad]
        plain = list(filter(is_plain, parameters))
        self._at_launch = set(map(_id, plain)) if _is_worth_a_file(plain, modules) else set()

    def adopt(self, found: Found) -> None:
        """Use the files of the checkpoint that the run resumes from."""
        self._table = {} if found.unfilled else dict(found.state.get(TABLE, {}))
        self._stamps = {name: stamp_of(self._folder / name) for name, _, _ in self._table.values()}

    def store(self, weights: Weights, modules: Mapping[str, nn.Module]) -> dict[str, dict[str, str]]:
        """Write the frozen weights that no file holds yet. Returns the ids of all stored ones, by module and key."""
        intact = {name for name, stamp in self._stamps.items() if stamp and stamp == stamp_of(self._folder / name)}
        self._table = {id_: place for id_, place in self._table.items() if place[0] in intact}
        identify = _identifier({*self._at_launch, *self._table})
        ids = {
            (name, key): id_
            for name, module in modules.items()
            for key, parameter in parameters_by_key(module).items()
            if not parameter.requires_grad and (id_ := identify(weights[name].get(key)))
        }
        self._write({place: id_ for place, id_ in ids.items() if id_ not in self._table}, weights, modules.values())
        stored: dict[str, dict[str, str]] = {name: {} for name in modules}
        for (name, key), id_ in ids.items():
            if id_ in self._table:
                stored[name][key] = id_
        return stored

    def _write(self, ids: Mapping[tuple[str, str], str], weights: Weights, modules: Collection[nn.Module]) -> None:
        tensors = {id_: weights[name][key] for (name, key), id_ in ids.items()}
        if not _is_worth_a_file(tensors.values(), modules):
            return
        # An EMA's copy of a trained parameter is frozen too, until the first update changes it.
        trained = set(map(_identifier(tensors), (each for each in _parameters(modules) if each.requires_grad)))
        tensors = {id_: tensor for id_, tensor in tensors.items() if id_ not in trained}
        if not _is_worth_a_file(tensors.values(), modules):
            return
        on_cpu = {id_: tensor.cpu() for id_, tensor in tensors.items()}
        places = {place: id_ for place, id_ in ids.items() if id_ in on_cpu}
        content: dict[str, dict[str, Tensor]] = {}
        for (name, key), id_ in places.items():
            content.setdefault(name, {})[key] = on_cpu[id_]
        file = checkpoint_files.frozen_name(hashlib.sha256(repr(places).encode()).hexdigest()[:16])
        checkpoint_files.write(content, self._folder / file)
        self._stamps[file] = stamp_of(self._folder / file)
        self._table |= {id_: (file, *place) for place, id_ in places.items()}

    def leave_out(self, state: dict[str, Any], modules: Mapping[str, nn.Module]) -> dict[str, Any]:
        """``state`` with references in the place of stored weights, and of copies of them."""
        stored = self.store({name: state["objects"][name]["weights"] for name in modules}, modules)
        if not self._table:
            return state
        identify, used = _identifier(self._table), {}

        def refer(tensor: Any, id_: str | None) -> Any:
            if id_ is None:
                return tensor
            used[id_] = self._table[id_]
            return {**frozen.stand_in(tensor, id_.partition("-")[2]), "id": id_}

        slim = frozen.map_weights(
            state,
            lambda name, key, value: refer(value, stored.get(name, {}).get(key)),
            lambda copy: refer(copy, identify(copy)),
        )
        return {**slim, TABLE: used, frozen.LEAVES_OUT: True} if used else state


def filled(found: Found, fetch: Callable[[Path], None] | None = None) -> Found:
    """``found`` with whole weights. Where a file of frozen weights is missing or damaged, ``unfilled`` says so."""
    table = found.state.get(TABLE)
    if not table:
        return found
    contents = {}
    for name in {name for name, _, _ in table.values()}:
        path = found.path.with_name(name)
        try:
            if fetch is not None:
                fetch(path)
            if not path.exists():  # the checkpoint may be a link, such as latest.pt
                path = found.path.resolve().with_name(name)
            contents[name] = checkpoint_files.load(path)
        except (FileNotFoundError, checkpoint_files.Damaged) as error:
            why = f"is damaged: {error}" if isinstance(error, checkpoint_files.Damaged) else "is missing"
            return found._replace(
                unfilled=f"The frozen weights of the checkpoint {found.path.name} are in {name}, which {why}. Nothing "
                "was changed. Put a sound copy of that file beside the checkpoint. If the script builds the same "
                "frozen weights, a run carries on without the file with tp.RunDir(..., save_frozen=False)."
            )

    def tensor(value: Any, is_copy: bool = True) -> Any:
        if not frozen.is_stand_in(value):
            return value
        file, name, key = table[value["id"]]
        return contents[file][name][key].clone() if is_copy else contents[file][name][key]

    state = frozen.map_weights(found.state, lambda name, key, value: tensor(value, is_copy=False), tensor)
    return found._replace(state={**state, frozen.LEAVES_OUT: False})


def _parameters(modules: Iterable[nn.Module]) -> set[Tensor]:
    return {parameter for module in modules for parameter in module.parameters() if not is_lazy(parameter)}


def _is_worth_a_file(tensors: Iterable[Tensor], modules: Iterable[nn.Module]) -> bool:
    size = sum(tensor.nbytes for tensor in tensors)
    return size >= LEAST_BYTES and size >= LEAST_SHARE * sum(p.numel() * p.element_size() for p in _parameters(modules))


def _head(tensor: Tensor) -> str:
    """A checksum of the first values, which tells most tensors apart at once."""
    return checksum(tensor.detach().flatten()[: min(1024, (tensor.numel() + 1) // 2)])[:16]


def _id(tensor: Tensor) -> str:
    """``checksum`` alone has 32 bits for a small tensor, which is too few to tell thousands apart."""
    return f"{_head(tensor)}-{checksum(tensor)}"


def _identifier(ids: Collection[str]) -> Callable[[Any], str | None]:
    """A function that gives a tensor's id if it is among ``ids``. It reads other tensors no further than their head."""
    heads = {id_.partition("-")[0] for id_ in ids}

    def identify(value: Any) -> str | None:
        id_ = _id(value) if heads and is_plain(value) and _head(value) in heads else None
        return id_ if id_ in ids else None

    return identify
