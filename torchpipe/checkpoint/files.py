"""Checkpoint files: written whole, and verified to the bit when read."""

import mmap
import os
import pickle
import re
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from torchpipe.base.codec import decode
from torchpipe.base.errors import CheckpointError, warn
from torchpipe.base.files import PathLike, atomic, sync
from torchpipe.base.modules import load_plain_weights
from torchpipe.checkpoint import shards
from torchpipe.checkpoint.objects import weights_difference
from torchpipe.checkpoint.snapshot import check_format

M = TypeVar("M", bound=nn.Module)

_NAME = re.compile(r"(\d+)-step-\d+\.pt")
# The checksum is the zip archive's comment, which `torch.load` passes over.
_SEAL = b"torchpipe crc32 %08x"
_SEAL_LENGTH = len(_SEAL % 0)
_TAIL_LENGTH = 2 + _SEAL_LENGTH


class Damaged(Exception):
    """A file that is not as it was written."""


def file_name(serial: int, step: int) -> str:
    return f"{serial:06d}-step-{step}.pt"


def serial_of(path: Path) -> int:
    return int(path.name.partition("-")[0])


def listed(folder: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first."""
    return sorted((path for path in folder.glob("*.pt") if _NAME.fullmatch(path.name)), key=serial_of)


def _tail(file: Any, end: int) -> bytes:
    """What must follow the first ``end`` bytes of a checkpoint: the comment's length, and the comment."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as view, view[:end] as body:
        return struct.pack("<H", _SEAL_LENGTH) + _SEAL % zlib.crc32(body)


def write(state: dict[str, Any], path: Path) -> None:
    with atomic(path) as temporary:
        torch.save(state, os.fspath(temporary))
        # The checksum is worked out while the disk is busy, so it adds next to no time.
        with ThreadPoolExecutor(1) as pool, temporary.open("r+b") as file:
            syncing = pool.submit(sync, temporary)
            end = file.seek(-2, os.SEEK_END)  # an archive ends with its comment's length
            file.write(_tail(file, end))
            syncing.result()


def _verify(file: Any) -> None:
    try:
        end = file.seek(-_TAIL_LENGTH, os.SEEK_END)
        tail = file.read()
        if tail[-22:-18] == b"PK\x05\x06" and tail.endswith(b"\0\0"):
            # No seal: a user saved this with torch.save. Its tensors still have the archive's own checksums.
            with zipfile.ZipFile(file) as archive:
                sound = archive.testzip() is None
        else:
            sound = tail == _tail(file, end)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise Damaged(f"it cannot be read ({error})") from error
    if not sound:
        raise Damaged("its checksum does not match")


def read(path: Path) -> dict[str, Any]:
    """A checkpoint, with its tensors on the CPU. Raises Damaged, or CheckpointError for a sound but unusable file."""
    with path.open("rb") as file:
        _verify(file)
        file.seek(0)
        try:
            state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{path} is intact, but holds a type that torch's safe loader refuses. If that is a special kind of "
                "tensor, import the package that defines it first."
            ) from error
    check_format(state)
    shards.verify(path, state, Damaged)
    return state


def newest_good(folder: Path) -> tuple[Path, dict[str, Any], list[Path]] | None:
    """The newest sound checkpoint in a folder, its content, and the damaged newer ones. None if there are no files."""
    damaged: dict[Path, Damaged] = {}
    for path in reversed(listed(folder)):
        try:
            state = read(path)
        except Damaged as error:
            damaged[path] = error
            continue
        for bad, why in damaged.items():
            warn(f"The checkpoint {bad} is damaged: {why}. Falling back to {path.name}.")
        return path, state, list(damaged)
    if damaged:
        raise CheckpointError(
            f"Every checkpoint in {folder} is damaged ({'; '.join(f'{p.name}: {why}' for p, why in damaged.items())}). "
            "Nothing was deleted. Put back a copy, or move them away to start afresh."
        )
    return None


def load_checkpoint(path_or_run_dir: PathLike, module: M, *, name: str | None = None) -> M:
    """Load just the weights of a checkpoint into ``module``, and return it.

    These are the weights at the moment of the checkpoint, not those that ``EarlyStop(restore=...)`` put back.

    Args:
        path_or_run_dir: A checkpoint file, or a run folder for its newest good one.
        module: The module to fill. It may be wrapped in DDP or ``torch.compile`` at any depth.
        name: Which of the checkpoint's modules, such as ``"train/module/generator"`` or ``"train/ema"``. By default,
            the one that fits among those that the first Epoch ran.
    """
    path = Path(path_or_run_dir)
    if path.is_dir():
        found = newest_good(path / "checkpoints" if (path / "checkpoints").is_dir() else path)
        if found is None:
            raise CheckpointError(f"{path} holds no checkpoint yet. A run writes its first when its first round ends.")
        path, state, _ = found
    else:
        try:
            state = read(path)
        except Damaged as error:
            raise CheckpointError(f"{path} is damaged: {error}. Give the run folder to use an earlier one.") from error
    saved = {key: value["weights"] for key, value in state["objects"].items() if "weights" in value}
    if name is not None and name not in saved:
        raise CheckpointError(f"This checkpoint has no module {name!r}. It has {', '.join(map(repr, saved))}.")
    candidates = {key: decode(saved[key], shards.outline) for key in ([name] if name else saved)}
    differences = {key: weights_difference(weights, module) for key, weights in candidates.items()}
    fitting = [key for key, difference in differences.items() if not difference]
    if not fitting:
        details = "; ".join(f"in {key}, {difference}" for key, difference in differences.items())
        raise CheckpointError(f"No module in this checkpoint fits: {details}. Build the same model as the run did.")
    peers = [key for key in fitting if key.startswith(fitting[0].rpartition("/module/")[0] + "/module/")]
    if len(peers) > 1:
        raise CheckpointError(
            f"Several modules in this checkpoint fit. Choose with name=: {', '.join(map(repr, peers))}."
        )
    stored = shards.read(path, saved[fitting[0]], list(module.parameters()))
    load_plain_weights(module, decode(saved[fitting[0]], lambda tagged: stored[tagged["key"]]))
    return module
