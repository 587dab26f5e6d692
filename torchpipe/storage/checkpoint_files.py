"""Checkpoint files: written whole, and verified to the bit when read."""

import contextlib
import os
import pickle
import re
import struct
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from torchpipe.state.snapshot import check_format
from torchpipe.storage import shards
from torchpipe.storage.files import atomic, crc32, is_passing, names_in
from torchpipe.utils.errors import CheckpointError, warn

FOLDER = "checkpoints"
DAMAGED = ".pt.damaged"
FROZEN = ".weights"

_NAME = re.compile(r"([0-9]{6,})-step-[0-9]+(\.pt|\.pt\.damaged|\.shards)")
# The checksum is the zip archive's comment, which `torch.load` passes over.
_SEAL = b"torchpipe crc32 %08x"
_SEAL_LENGTH = len(_SEAL % 0)
_TAIL_LENGTH = 2 + _SEAL_LENGTH
_FOLLOW_SECONDS = 0.002


class Damaged(Exception):
    """A file that is not as it was written."""


class Found(NamedTuple):
    """A folder's newest sound checkpoint, and the damaged ones that are newer.

    Attributes:
        unfilled: Why ``state`` lacks frozen weights that a file beside the checkpoint should hold.
    """

    path: Path
    state: dict[str, Any]
    damaged: list[Path]
    unfilled: str | None = None


def file_name(serial: int, step: int) -> str:
    return f"{serial:06d}-step-{step}.pt"


def frozen_name(digest: str) -> str:
    """Its suffix keeps it out of a search for checkpoints."""
    return f"frozen-{digest}{FROZEN}"


def serial_of(name: str) -> int:
    return int(name.partition("-")[0])


def named_by_us(names: Iterable[str], *suffixes: str) -> list[str]:
    """The names that a run gives, with one of these suffixes, oldest first. A user's copies have other names."""
    matches = (_NAME.fullmatch(name) for name in set(names))
    own = [match[0] for match in matches if match is not None and match[2] in suffixes]
    return sorted(own, key=lambda name: (serial_of(name), name))


def listed(folder: Path, elsewhere: Iterable[str] = ()) -> list[Path]:
    """The checkpoints in a folder, with those that can be fetched into it, oldest first."""
    here = (name for name in names_in(folder) if not (folder / name).is_dir())
    return [folder / name for name in named_by_us([*here, *elsewhere], ".pt")]


def _tail(checksum: int) -> bytes:
    """What a checkpoint ends with: the comment's length, and the comment."""
    return struct.pack("<H", _SEAL_LENGTH) + _SEAL % checksum


def _follow(path: Path, is_written: threading.Event) -> int:
    """The checksum of an archive that is being appended to, without its last two bytes: the comment's length."""
    checksum, is_whole = 0, False
    with path.open("rb") as file:
        while not is_whole:
            is_whole = is_written.wait(_FOLLOW_SECONDS)
            checksum = crc32(file, os.fstat(file.fileno()).st_size - 2 - file.tell(), checksum)
    return checksum


def write(state: dict[str, Any], path: Path) -> None:
    is_written = threading.Event()
    with atomic(path) as temporary, ThreadPoolExecutor(1) as pool:
        temporary.touch()
        try:
            checksum = pool.submit(_follow, temporary, is_written)  # afterwards, it would add up to half the time
            torch.save(state, os.fspath(temporary))
        finally:
            is_written.set()
        tail = _tail(checksum.result())
        with temporary.open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(tail)


def _verify(file: BinaryIO) -> None:
    end = file.seek(0, os.SEEK_END) - _TAIL_LENGTH
    if end < 0:
        raise Damaged("it is cut short")
    file.seek(end)
    tail = file.read()
    file.seek(0)
    has_no_comment = tail[-22:-18] == b"PK\x05\x06" and tail.endswith(b"\0\0")
    if not (_has_sound_members(file) if has_no_comment else tail == _tail(crc32(file, end))):
        raise Damaged("its checksum does not match")


def _has_sound_members(file: BinaryIO) -> bool:
    """A state that a user saved with torch.save has no seal. Its tensors still have the archive's own checksums."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception as error:
        # zipfile takes an error in reading the directory for a bad archive.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        if is_passing(cause):
            raise cause from None
        raise Damaged(f"it is no whole archive ({error})") from error


def read(path: Path) -> dict[str, Any]:
    """A checkpoint, with its tensors on the CPU. Raises Damaged, or CheckpointError for a sound but unusable file."""
    state = load(path)
    check_format(state)
    with _reading(path):
        shards.verify(path, state, Damaged)
    return state


def load(path: Path) -> dict[str, Any]:
    """The inverse of ``write``."""
    with _reading(path), path.open("rb") as file:
        _verify(file)
        file.seek(0)
        content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    return content


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is intact, but holds a type that torch's safe loader refuses. If that is a special kind of "
            "tensor, import the package that defines it first."
        ) from error
    except FileNotFoundError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"{path} could not be read: {error}. That may pass, so nothing was changed. Try again, or move the file "
            "away to fall back to an earlier checkpoint."
        ) from error


def newest_good(paths: list[Path], fetch: Callable[[Path], None] | None = None) -> Found | None:
    """The newest sound one of the checkpoints that ``listed`` gave. None if there are none."""
    damaged: dict[Path, Damaged] = {}
    for path in reversed(paths):
        if fetch is not None:
            fetch(path)
        try:
            state = read(path)
        except Damaged as error:
            damaged[path] = error
            continue
        for bad, why in damaged.items():
            warn(f"The checkpoint {bad} is damaged: {why}. Falling back to {path.name}.")
        return Found(path, state, list(damaged))
    if damaged:
        reasons = "; ".join(f"{path.name}: {why}" for path, why in damaged.items())
        raise CheckpointError(
            f"Every checkpoint in {paths[0].parent} is damaged ({reasons}). "
            "Nothing was deleted. Put back a copy, or move them away to start afresh."
        )
    return None
