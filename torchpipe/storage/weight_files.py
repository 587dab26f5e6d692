"""Writing one module's weights, with what torchpipe notes in such a file. Other readers pass over the notes."""

import json
import os
import re
import struct
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchpipe.utils.checksums import parameters_by_key
from torchpipe.utils.errors import require
from torchpipe.utils.nested import map_tensors

FROZEN = "torchpipe_frozen"
"""The attribute of a state dict, or the key in safetensors' metadata, with the checksums of what was left out."""

_MARK = re.compile(rb"torchpipe run ([0-9a-f]*) value (\d+)")
_MARK_BYTES = 256
_MARK_KEY = "torchpipe"


class Mark(NamedTuple):
    """Which run wrote a file, and for which of the values that its Save has seen."""

    run: str = ""
    number: int | None = None


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def safetensors() -> Any:
    return require("safetensors.torch", "safetensors", "A .safetensors file")


def tie(weights: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """``weights`` with one tensor for all keys of a tied parameter. Copying or moving them key by key unties them."""
    first_keys: dict[Tensor, str] = {}
    tied = dict(weights)
    for key, parameter in parameters_by_key(module).items():
        if key in weights:
            tied[key] = weights[first_keys.setdefault(parameter, key)]
    return tied


def write(
    weights: Mapping[str, Any], path: Path, frozen: Mapping[str, str] | None = None, mark: Mark | None = None
) -> None:
    """Write in the format that the suffix names, without the ``frozen`` keys. A tied tensor is stored once."""
    kept = {key: value for key, value in weights.items() if key not in (frozen or ())}
    text = None if mark is None else f"torchpipe run {mark.run} value {mark.number}"
    if is_safetensors(path):
        notes = {"format": "pt", _MARK_KEY: text, FROZEN: json.dumps(frozen) if frozen else None}
        safetensors().save_file(_separate(kept), path, metadata={key: note for key, note in notes.items() if note})
        return
    if frozen:
        kept = OrderedDict(kept)
        setattr(kept, FROZEN, dict(frozen))
    torch.save(kept, os.fspath(path))
    if text is not None:
        with path.open("r+b") as file:
            file.seek(-2, os.SEEK_END)  # a zip archive ends with the length of its comment
            file.write(struct.pack("<H", len(text)) + text.encode())


def _separate(weights: Mapping[str, Any]) -> dict[str, Any]:
    """safetensors refuses tensors that are strided or share memory. Its own way with a tied one is to drop a key."""
    storages: set[int] = set()

    def on_its_own(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage().data_ptr()
        is_shared = storage in storages
        storages.add(storage)
        return tensor.clone(memory_format=torch.contiguous_format) if is_shared else tensor.contiguous()

    first_keys = {id(value): key for key, value in reversed(list(weights.items()))}
    return {key: map_tensors(on_its_own, value) for key, value in weights.items() if first_keys[id(value)] == key}


def mark_of(path: Path) -> Mark | None:
    """None if there is no such file. One that no Save of this release wrote has the blank mark."""
    try:
        with path.open("rb") as file:
            text = _metadata(file).get(_MARK_KEY, "").encode() if is_safetensors(path) else _tail(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    match = _MARK.search(text)
    return Mark() if match is None else Mark(match[1].decode(), int(match[2]))


def left_out_of_safetensors(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        return dict(json.loads(_metadata(file).get(FROZEN, "{}")))


def _tail(file: Any) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - _MARK_BYTES))
    return bytes(file.read())


def _metadata(file: Any) -> dict[str, str]:
    """A safetensors file starts with the length of its JSON header."""
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size:
        return {}
    try:
        return {key: str(text) for key, text in json.loads(file.read(length))["__metadata__"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
