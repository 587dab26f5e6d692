"""Checkpoint files: their names, and writing and reading them with a checksum."""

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
from torchpipe.storage.files import PathLike, atomic, crc32, is_transient, names_in
from torchpipe.utils.errors import CheckpointError, warn

State = dict[str, Any]

DAMAGED_SUFFIX = ".pt.damaged"
FROZEN_SUFFIX = ".weights"

_NAME = re.compile(r"([0-9]{6,})-step-[0-9]+(\.pt|\.pt\.damaged|\.shards)")
# The checksum is stored as the comment of the zip archive, which `torch.load` ignores.
_COMMENT = b"torchpipe crc32 %08x"
_POLL_SECONDS = 0.002


class DamagedFile(Exception):
    """A file has changed since it was written."""


class LoadedCheckpoint(NamedTuple):
    """A checkpoint that has been read.

    Attributes:
        damaged: The newer checkpoints that were skipped because they are damaged.
        frozen_error: The error message if a file of frozen weights that ``state`` refers to could not be read.
    """

    path: Path
    state: State
    damaged: list[Path]
    frozen_error: str | None = None


def serial_of(name: str) -> int:
    return int(name.partition("-")[0])


def checkpoint_names(names: Iterable[str], *suffixes: str) -> list[str]:
    """The names like ``000001-step-5`` with one of ``suffixes``, oldest first. A user's copies have other names."""
    matching = [name for name in set(names) if (match := _NAME.fullmatch(name)) and match[2] in suffixes]
    return sorted(matching, key=lambda name: (serial_of(name), name))


def list_checkpoints(folder: Path, remote_names: Iterable[str] = ()) -> list[Path]:
    """The checkpoints that are in ``folder`` or can be downloaded into it, oldest first."""
    local_names = (name for name in names_in(folder) if not (folder / name).is_dir())
    return [folder / name for name in checkpoint_names([*local_names, *remote_names], ".pt")]


def write(state: State, path: Path) -> None:
    """``torch.save``, atomically and with a checksum of the whole file."""
    is_written = threading.Event()
    with atomic(path) as temporary, ThreadPoolExecutor(1) as pool:
        temporary.touch()
        try:
            # Computing the checksum afterwards would take up to 50% longer.
            checksum = pool.submit(_checksum_while_written, temporary, is_written)
            torch.save(state, os.fspath(temporary))
        finally:
            is_written.set()
        trailer = _trailer(checksum.result())
        with temporary.open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(trailer)


def _trailer(checksum: int) -> bytes:
    """The last bytes of a checkpoint: the length of the zip comment, and the comment."""
    return struct.pack("<H", len(_COMMENT % checksum)) + _COMMENT % checksum


def _checksum_while_written(path: Path, is_written: threading.Event) -> int:
    """The CRC-32 of a zip archive that is still growing, without its last two bytes: the length of its comment."""
    checksum, is_complete = 0, False
    with path.open("rb") as file:
        while not is_complete:
            is_complete = is_written.wait(_POLL_SECONDS)
            checksum = crc32(file, os.fstat(file.fileno()).st_size - 2 - file.tell(), checksum)
    return checksum


def load(path: Path) -> State:
    """Check a file from ``write``, and load it onto the CPU with torch's safe loader."""
    with _read_errors(path), path.open("rb") as file:
        _verify(file)
        file.seek(0)
        content: State = torch.load(file, map_location="cpu", weights_only=True)
    return content


def read(path: Path) -> State:
    """Load a checkpoint and check its shards. Raises DamagedFile, or CheckpointError for an intact, unusable file."""
    state = load(path)
    check_format(state)
    with _read_errors(path):
        if shard := shards.first_damaged(path, state):
            raise DamagedFile(f"its shard {shard} is missing or changed")
    return state


def read_newest(
    paths: list[Path], download: Callable[[Path], None] | None, file: PathLike | None = None
) -> LoadedCheckpoint | None:
    """Read the last intact checkpoint. None if ``paths`` is empty. ``file`` is the one that the user has named."""
    damaged: dict[Path, DamagedFile] = {}
    for path in reversed(paths):
        if download is not None:
            download(path)
        try:
            state = read(path)
        except DamagedFile as error:
            if file is not None:
                raise CheckpointError(
                    f"{file} is damaged: {error}.", "Give the run folder to use an earlier one."
                ) from error
            damaged[path] = error
            continue
        for skipped, reason in damaged.items():
            warn(f"The checkpoint {skipped} is damaged: {reason}. Falling back to {path.name}.")
        return LoadedCheckpoint(path, state, list(damaged))
    if damaged:
        reasons = "; ".join(f"{path.name}: {reason}" for path, reason in damaged.items())
        raise CheckpointError(
            f"Every checkpoint in {paths[0].parent} is damaged ({reasons}). "
            "Nothing was deleted. Restore a copy, or move the files away to start from scratch."
        )
    return None


def _verify(file: BinaryIO) -> None:
    end = file.seek(0, os.SEEK_END) - len(_trailer(0))
    if end < 0:
        raise DamagedFile("it is truncated")
    file.seek(end)
    trailer = file.read()
    file.seek(0)
    has_no_comment = trailer[-22:-18] == b"PK\x05\x06" and trailer.endswith(b"\0\0")
    has_no_comment |= b" value " in trailer  # a weight file of Save's, which `check_format` then refuses by name
    if not (_passes_zip_test(file) if has_no_comment else trailer == _trailer(crc32(file, end))):
        raise DamagedFile("its checksum does not match")


def _passes_zip_test(file: BinaryIO) -> bool:
    """Check a state that a user saved with ``torch.save``. It lacks our checksum, but each zip member has its own."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception as error:
        # zipfile reports an I/O error in the archive's directory as a bad archive.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        if is_transient(cause):
            raise cause from None
        raise DamagedFile(f"it is not a complete zip archive ({error})") from error


@contextlib.contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    """Turn errors that do not mean damage into a CheckpointError that names the repair."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is intact, but holds a type that torch's safe loader refuses. If that is a tensor subclass, "
            "import the package that defines it first."
        ) from error
    except FileNotFoundError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"{path} could not be read: {error}. The error may be temporary, so nothing was changed. Try again, or "
            "move the file away to fall back to an earlier checkpoint."
        ) from error
