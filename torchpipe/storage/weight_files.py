"""Files with one module's weights, as ``.pt`` or ``.safetensors``. Other readers ignore torchpipe's metadata."""

import json
import os
import re
import struct
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.utils.errors import require
from torchpipe.utils.nested import map_tensors

FROZEN = "torchpipe_frozen"
"""The attribute of a state dict, or the key in safetensors' metadata, with the checksums of omitted weights."""

_TAG = re.compile(rb"torchpipe run ([0-9a-f]*) value (\d+)")
_TAIL_BYTES = 256
_TAG_KEY = "torchpipe"


class FileTag(NamedTuple):
    """Which run wrote a file, and for which of its Save's values, counted from 1. The defaults mean "untagged"."""

    run_id: str = ""
    number: int = 0


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def safetensors() -> Any:
    return require("safetensors.torch", "safetensors", "A .safetensors file")


def write(
    weights: Mapping[str, Any], path: Path, frozen: Mapping[str, str] | None = None, tag: FileTag | None = None
) -> None:
    """Write in the format that the suffix names, without the ``frozen`` keys. A tied tensor is stored once."""
    kept = {key: value for key, value in weights.items() if key not in (frozen or ())}
    text = None if tag is None else f"torchpipe run {tag.run_id} value {tag.number}"
    if is_safetensors(path):
        metadata = {"format": "pt", _TAG_KEY: text, FROZEN: json.dumps(frozen) if frozen else None}
        safetensors().save_file(_unshared(kept), path, metadata={key: it for key, it in metadata.items() if it})
        return
    if frozen:
        kept = OrderedDict(kept)
        setattr(kept, FROZEN, dict(frozen))
    torch.save(kept, os.fspath(path))
    if text is not None:
        with path.open("r+b") as file:
            file.seek(-2, os.SEEK_END)  # a zip archive ends with the length of its comment
            file.write(struct.pack("<H", len(text)) + text.encode())


def _unshared(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Make tensors contiguous and unshared, as safetensors requires. Like safetensors, keep one key of tied weights."""
    storages: set[int] = set()

    def unshare(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage().data_ptr()
        is_shared = storage in storages
        storages.add(storage)
        return tensor.clone(memory_format=torch.contiguous_format) if is_shared else tensor.contiguous()

    first_keys = {id(value): key for key, value in reversed(list(weights.items()))}
    return {key: map_tensors(unshare, value) for key, value in weights.items() if first_keys[id(value)] == key}


def read_tag(path: Path) -> FileTag | None:
    """The tag of a weight file. None if the file is missing, and ``FileTag()`` if it has no tag."""
    try:
        with path.open("rb") as file:
            text = _metadata(file).get(_TAG_KEY, "").encode() if is_safetensors(path) else _tail(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    match = _TAG.search(text)
    return FileTag() if match is None else FileTag(match[1].decode(), int(match[2]))


def left_out_of_safetensors(path: Path) -> dict[str, str]:
    """The checksums of the frozen weights that a safetensors file omits, by key."""
    with path.open("rb") as file:
        return dict(json.loads(_metadata(file).get(FROZEN, "{}")))


def _tail(file: Any) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
    return bytes(file.read())


def _metadata(file: Any) -> dict[str, str]:
    """The metadata of a safetensors file, which starts with the length of its JSON header."""
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size:
        return {}
    try:
        return {key: str(text) for key, text in json.loads(file.read(length))["__metadata__"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
