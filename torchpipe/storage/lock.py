"""The file lock that allows only one writer per run folder."""

import contextlib
import errno
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchpipe.storage.files import UNSUPPORTED
from torchpipe.storage.layout import LOCK
from torchpipe.utils.errors import CheckpointError, warn

# The open lock files, by their folder's real path. This keeps two Loops of one process apart on any file system.
_held: dict[str, BinaryIO] = {}
_held_guard = threading.Lock()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the lock of ``folder``. The lock ends with the process, and forked DataLoader workers do not keep it."""
    _watch_forks()
    key = os.path.realpath(folder)
    in_use = CheckpointError(
        f"Another run is writing to {folder} right now. Let it end, or use another folder: tp.RunDir.new(...)."
    )
    with _held_guard:
        if key in _held:
            raise in_use
        file = _held[key] = (folder / LOCK).open("ab", buffering=0)
    try:
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            raise in_use from None
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.ENOLCK):
                raise
            warn(f"{folder} is on a file system without locks. Make sure that no second run writes there meanwhile.")
        yield
    finally:
        _release(file)
        _held.pop(key, None)


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not lockf: its lock would be released as soon as other code in this process, such as a backup, read the file.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release(file: BinaryIO) -> None:
    if sys.platform != "win32" and not file.closed:
        import fcntl

        # A child that was forked a moment ago may not have closed its copy yet.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
    file.close()


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_close_copies)


def _close_copies() -> None:
    """Close the lock files in a forked child, which would otherwise hold the locks after its parent was killed."""
    while _held:
        _held.popitem()[1].close()
