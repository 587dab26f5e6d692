"""Saving and loading DTensors. The shards are in a folder beside their checkpoint."""

import contextlib
import pickle
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.distributed import ranks
from torchpipe.storage.files import crc32, names_in, remove, write_failed
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.state_dicts import TAG, is_sharded
from torchpipe.utils.torch_private import DCP_METADATA_GLOBALS

_METADATA_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def folder_of(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".shards")


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        return crc32(file, path.stat().st_size)


def write(checkpoint: Path, tensors: dict[str, Tensor]) -> dict[str, int]:
    """Write each rank's shards. All ranks call this. Returns the files' checksums, for the checkpoint to store."""
    import torch.distributed.checkpoint as dcp

    folder = folder_of(checkpoint)
    ranks.on_main(lambda: remove(folder))  # a killed run may have left some
    try:
        dcp.save(tensors, checkpoint_id=folder, process_group=ranks.connect())  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        ranks.on_main(lambda: remove(folder))
        raise write_failed(checkpoint, next(iter(error.failures.values()))[0]) from error
    seen = ranks.gather([name for name in names_in(folder) if name.endswith(".distcp")])
    if not set().union(*seen) <= set(seen[0]):
        raise CheckpointError(
            f"The ranks do not see the same {folder.parent}, and each holds a part of a sharded model. Put the run "
            "folder on a file system that all machines share; for a URL, point XDG_CACHE_HOME at one."
        )
    own = ranks.share(names_in(folder))[ranks.rank() :: ranks.world_size()]
    per_rank = ranks.gather({name: _checksum(folder / name) for name in own})
    return {name: checksum for checksums in per_rank for name, checksum in checksums.items()}


@contextlib.contextmanager
def on_every_machine(checkpoint: Path) -> Iterator[Path]:
    """A path beside which this rank finds the shards. Rank 0 sends them if only its disk has them."""
    folder = folder_of(checkpoint)
    is_visible = folder.is_dir()
    if all(ranks.gather(is_visible)):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, checkpoint.name)
        folder_of(copy).mkdir()
        for name in ranks.share(names_in(folder)):
            own = None if ranks.rank() else torch.from_numpy(np.fromfile(folder / name, np.uint8))
            if (content := ranks.share_tensors(own)) is not None and not is_visible:
                content.numpy().tofile(folder_of(copy) / name)
        yield checkpoint if is_visible else copy


def first_damaged(checkpoint: Path, state: dict[str, Any]) -> Path | None:
    """The first shard file of a checkpoint that is missing or has a wrong checksum."""
    for name, checksum in state.get("shard_files", {}).items():
        path: Path = folder_of(checkpoint) / name
        if not path.is_file() or _checksum(path) != checksum:
            return path
    return None


def meta_tensor(reference: dict[str, Any]) -> Tensor:
    """A tensor on the meta device, with the shape and dtype of a tensor that is stored outside the checkpoint."""
    return torch.empty(reference["shape"], dtype=reference["dtype"], device="meta")


def _references(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and value.get(TAG) == "shard":
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


class _SafeMetadataUnpickler(pickle.Unpickler):
    """Reads the pickled index of a sharded checkpoint, without running arbitrary code."""

    def find_class(self, module: str, name: str) -> Any:
        if "." not in name and (module, name) in DCP_METADATA_GLOBALS:
            return super().find_class(module, name)
        if "." not in name and module in ("torch", "pathlib", "pathlib._local", *_METADATA_MODULES):
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and module != "torch" and found.__module__ == module
            if isinstance(found, torch.dtype) or (is_record and not name.endswith(("Writer", "Reader", "System"))):
                return found
        raise pickle.UnpicklingError(f"The index of a sharded checkpoint may not name {module}.{name}.")


def read(checkpoint: Path, state: Any, parameters: list[Tensor]) -> dict[str, Tensor]:
    """Load the tensors that ``state`` refers to. Each is sharded like a parameter of its shape, if there is any."""
    templates = {tuple(parameter.shape): parameter for parameter in parameters if is_sharded(parameter)}
    tensors = {}
    for reference in _references(state):
        template, dtype = templates.get(tuple(reference["shape"])), reference["dtype"]
        if template is None:
            tensors[reference["key"]] = torch.empty(reference["shape"], dtype=dtype)
        else:
            tensors[reference["key"]] = torch.empty_like(template.detach(), dtype=dtype)
    if not tensors:
        return {}
    import torch.distributed.checkpoint as dcp

    class SafeReader(dcp.FileSystemReader):  # type: ignore[name-defined, misc]
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            with (folder_of(checkpoint) / ".metadata").open("rb") as file:
                return _SafeMetadataUnpickler(file).load()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each rank reads on its own, on purpose
        dcp.load(tensors, storage_reader=SafeReader(folder_of(checkpoint)), no_dist=True)  # type: ignore[attr-defined]
    return tensors
