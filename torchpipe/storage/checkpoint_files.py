"""Checkpoint files: their names, writing and pruning them, and reading them with a checksum check."""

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

from torchpipe.distributed import ranks
from torchpipe.state.snapshot import check_format
from torchpipe.storage import layout, shards
from torchpipe.storage.files import (
    PathLike,
    atomic,
    crc32,
    is_transient,
    names_in,
    partial_beside,
    remove,
    sync,
    write_failed,
)
from torchpipe.storage.log_files import Logs
from torchpipe.storage.run_files import RunFiles
from torchpipe.upgrade.run_folders import HOST_NAME
from torchpipe.utils.errors import CheckpointError, WriteFailed, warn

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


class CheckpointWriter:
    """Writes numbered checkpoints into a run folder, and prunes old ones. All ranks call each method.

    Args:
        logs: The logs of the run folder.
        run_files: The state shared with the run's Saves.
        to_disk: Turns a state into what is written. It is called on rank 0.
        upload: Queues an upload.

    Attributes:
        keep: How many checkpoints to keep.
        serial: The serial number of the newest checkpoint.
        sizes_before_end: The sizes that the logs had before AtEnd ran, or None.
    """

    def __init__(
        self,
        logs: Logs,
        run_files: RunFiles,
        to_disk: Callable[[State], State],
        upload: Callable[[], None] | None,
    ) -> None:
        self.path = logs.folder / layout.CHECKPOINTS
        self.keep = 1
        self.serial = 0
        self.sizes_before_end: dict[str, int] | None = None
        self._logs = logs
        self._run_files = run_files
        self._to_disk = to_disk
        self._upload = upload
        self._pruning: threading.Thread | None = None

    def save(self, state: State) -> None:
        """Write a checkpoint, and only then prune old ones. The caller has flushed the loggers."""
        self.wait_for_pruning()  # the disk space may be needed
        path = self.path / f"{self.serial + 1:06d}-step-{state['position']['step']}.pt"
        if "shards" in state:
            state["shard_files"] = shards.write(path, state.pop("shards"))
        try:
            ranks.on_main(lambda: self._write(state, path))
        except WriteFailed:
            self.serial += ranks.on_main(lambda: os.path.exists(path))  # only the folder's sync has failed
            raise
        self.serial += 1
        if self._upload is not None:
            ranks.on_main(self._run_files.uploads.report)

    def mark_logs(self) -> None:
        """Record the sizes of the logs before AtEnd adds to them."""
        if ranks.rank() == 0:
            self.sizes_before_end = self._log_sizes()

    def wait_for_pruning(self) -> None:
        if self._pruning is not None:
            self._pruning.join()

    def _write(self, state: State, path: Path) -> None:
        try:
            self._logs.unwritten.flush()
            for log in self._metric_logs():
                sync(log)
            run_id = self._run_files.run_id
            extras = {"logs": self._log_sizes(), "logs before AtEnd": self.sizes_before_end, "mark": run_id}
            write(self._to_disk(state) | {key: value for key, value in extras.items() if value is not None}, path)
        except (OSError, RuntimeError) as error:
            raise write_failed(path, error) from error
        try:
            self._prune()
        except OSError as error:
            warn(f"Old checkpoints could not be deleted, which is tried again after the next one: {error.strerror}.")
        if self._upload is not None:
            self._upload()

    def _metric_logs(self) -> list[Path]:
        return [self._logs.folder / name for name in names_in(self._logs.folder) if layout.METRIC_LOG.fullmatch(name)]

    def _log_sizes(self) -> dict[str, int]:
        """The size of each log, once all of it is written."""
        waiting = self._logs.unwritten.waiting
        return {HOST_NAME.sub("", p.name): p.stat().st_size + len(waiting.get(p, b"")) for p in self._metric_logs()}

    def _prune(self) -> None:
        """Rename old checkpoints now, and delete them in a thread: deleting takes a third as long as writing."""
        if self._upload is None:  # a mirror keeps it until a checkpoint is uploaded
            remove(self._logs.folder / layout.RUN_ID)
        renamed = [path.rename(partial_beside(path)) for path in list_checkpoints(self.path)[: -self.keep]]
        for name in checkpoint_names(names_in(self.path), ".shards"):
            folder = self.path / name
            if not any(folder.with_suffix(suffix).exists() for suffix in (".pt", DAMAGED_SUFFIX)):
                renamed.append(folder.rename(partial_beside(folder)))
        self._pruning = threading.Thread(target=lambda: list(map(remove, renamed)), name="torchpipe-prune")
        self._pruning.start()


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
