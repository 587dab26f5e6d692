"""One writer per run folder."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from torchpipe.base.errors import CheckpointError

# The operating system's lock belongs to a process, so it does not keep two Loops of one process apart.
_held: set[tuple[int, str]] = set()
_held_guard = threading.Lock()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock. It dies with its process, and forked loader workers do not inherit it."""
    key = os.getpid(), os.path.realpath(folder)
    in_use = CheckpointError(
        f"Another run is writing to {folder} right now. Let it end, or use another folder: tp.RunDir.new(...)."
    )
    with _held_guard:
        if key in _held:
            raise in_use
        _held.add(key)
    try:
        with (folder / ".lock").open("ab") as file:
            try:
                _lock(file.fileno())
            except (BlockingIOError, PermissionError):
                raise in_use from None
            yield
    finally:
        _held.discard(key)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
