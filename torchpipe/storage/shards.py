"""Tensors that ``fully_shard`` has spread over processes. They lie in a folder beside their checkpoint."""

import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchpipe.distributed import ranks
from torchpipe.storage.files import crc32, names_in
from torchpipe.utils.codec import TAG
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.state_dicts import is_sharded

_METADATA_NAMES = {("torch", "Size"), ("torch.serialization", "_get_layout"), ("collections", "OrderedDict")}
_METADATA_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def folder_of(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".shards")


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        return crc32(file, path.stat().st_size)


def write(checkpoint: Path, tensors: dict[str, Tensor]) -> dict[str, int]:
    """Each rank writes its own parts. Returns the files' checksums, for the checkpoint that will make them count."""
    import torch.distributed.checkpoint as dcp

    folder = folder_of(checkpoint)
    dcp.save(tensors, checkpoint_id=folder, process_group=ranks.connect())  # type: ignore[attr-defined]
    seen = ranks.gather([name for name in names_in(folder) if name.endswith(".distcp")])
    if not set().union(*seen) <= set(seen[0]):
        raise CheckpointError(
            f"The ranks do not see the same {folder.parent}, and each holds a part of a sharded model. Put the run "
            "folder on a file system that all machines share; for a URL, point XDG_CACHE_HOME at one."
        )
    own = ranks.share(names_in(folder))[ranks.rank() :: ranks.world_size()]
    return {
        name: crc
        for part in ranks.gather({name: _checksum(folder / name) for name in own})
        for name, crc in part.items()
    }


def verify(checkpoint: Path, state: dict[str, Any], damaged: type[Exception]) -> None:
    for name, checksum in state.get("shard_files", {}).items():
        path = folder_of(checkpoint) / name
        if not path.is_file() or _checksum(path) != checksum:
            raise damaged(f"its shard {path} is missing or changed")


def outline(tagged: dict[str, Any]) -> Tensor:
    """A stand-in with the stored tensor's shape."""
    return torch.empty(tagged["shape"], dtype=tagged["dtype"], device="meta")


def _references(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and value.get(TAG) == "shard":
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


class _MetadataOnly(pickle.Unpickler):
    """torch keeps a sharded checkpoint's index as a pickle. This reads it without running what it might name."""

    def find_class(self, module: str, name: str) -> Any:
        if "." not in name and (module, name) in _METADATA_NAMES:
            return super().find_class(module, name)
        if "." not in name and module in ("torch", "pathlib", "pathlib._local", *_METADATA_MODULES):
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and module != "torch" and found.__module__ == module
            if isinstance(found, torch.dtype) or (is_record and not name.endswith(("Writer", "Reader", "System"))):
                return found
        raise pickle.UnpicklingError(f"The index of a sharded checkpoint may not name {module}.{name}.")


def read(checkpoint: Path, state: Any, parameters: list[Tensor]) -> dict[str, Tensor]:
    """The tensors that ``state`` refers to: sharded like the parameter of the same shape, or whole if there is none."""
    models = {tuple(parameter.shape): parameter for parameter in parameters if is_sharded(parameter)}
    tensors = {}
    for tagged in _references(state):
        model, dtype = models.get(tuple(tagged["shape"])), tagged["dtype"]
        blank = (
            torch.empty(tagged["shape"], dtype=dtype)
            if model is None
            else torch.empty_like(model.detach(), dtype=dtype)
        )
        tensors[tagged["key"]] = blank
    if not tensors:
        return {}
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):  # type: ignore[name-defined, misc]
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            with (folder_of(checkpoint) / ".metadata").open("rb") as file:
                return _MetadataOnly(file).load()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each rank reads on its own, on purpose
        dcp.load(tensors, storage_reader=Reader(folder_of(checkpoint)), no_dist=True)  # type: ignore[attr-defined]
    return tensors
