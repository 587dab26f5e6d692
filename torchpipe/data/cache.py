"""A Store in a file. ``docs/feeds.rst`` gives the format."""

import contextlib
import json
import os
import struct
import sys
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np

from torchpipe.base import files
from torchpipe.base.errors import warn
from torchpipe.data import store
from torchpipe.data.fingerprint import fingerprint

FORMAT = 1
_MAGIC = b"torchpipe cache\n"
_FOOTER = struct.Struct("<QI")  # the header's length, and the CRC-32 of all that comes before the footer


def load(
    folder: Path, source: Any, transform: Any, records: Callable[[], Generator[store.Record, None, None]]
) -> store.Store:
    """The cached samples of this source and transform. A file that is missing, stale or damaged is built first."""
    # Several Feeds can share a folder, while a new version of the same data replaces the old one.
    role = getattr(transform, "__qualname__", type(transform).__qualname__)
    path = folder / f"{fingerprint([source, role], files=False, code=False)[:16]}.feed"
    unseen: set[str] = set()
    key = fingerprint([source, transform], unseen=unseen)
    if unseen:
        warn(
            f"The cache in {folder} cannot see a change in {' or in '.join(sorted(unseen))}, which its source or "
            "transform holds. Delete the folder after such a change, or use preload=True."
        )
    _remove_abandoned(folder)
    if path.exists():
        try:
            return _open(path, key, verify=True)
        except _Stale:
            pass
        except (ValueError, KeyError, TypeError, struct.error):
            warn(f"The cache {path} is damaged, so it is built again.")
    with contextlib.closing(records()) as made:
        # A transform may fill in a counter or a lazy attribute as it runs. That makes it no other transform.
        _write(path, made, lambda: [key, fingerprint([source, transform])])
    return _open(path, key)


def _lock(path: Path, until: contextlib.ExitStack) -> None:
    """Raises OSError if another process is writing the file. Windows needs no lock: it deletes no open file."""
    if sys.platform != "win32":
        import fcntl

        descriptor = os.open(path, os.O_RDWR)
        until.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed builds left behind."""
    for partial in folder.glob(".partial-*.feed"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
            if partial.stat().st_size:  # an empty one may be about to be locked
                _lock(partial, locks)
                partial.unlink()


class _Stale(RuntimeError):
    pass


def _write(path: Path, records: Any, keys: Callable[[], list[str]]) -> None:
    checksum = 0
    with contextlib.ExitStack() as locks, files.atomic(path) as temporary, open(temporary, "wb") as file:
        with contextlib.suppress(OSError):  # some mounts have no locks
            _lock(temporary, locks)

        def out(content: bytes) -> None:
            nonlocal checksum
            checksum = zlib.crc32(content, checksum)
            file.write(content)

        out(_MAGIC)
        file.flush()
        index, layouts, _ = store.write(records, out)
        out(index.tobytes())
        header = json.dumps({"format": FORMAT, "keys": keys(), "samples": len(index), "layouts": layouts}).encode()
        out(header)
        file.write(_FOOTER.pack(len(header), checksum))


def _open(path: Path, key: str, verify: bool = False) -> store.Store:
    mapped = np.asarray(np.memmap(path, np.uint8, "r"))
    body = mapped[: -_FOOTER.size]
    header_size, checksum = _FOOTER.unpack(mapped[-_FOOTER.size :].tobytes())
    if not 0 < header_size < len(body) or (verify and zlib.crc32(body.data) != checksum):
        raise ValueError
    header = json.loads(body[-header_size:].tobytes())
    if header["format"] != FORMAT or key not in header["keys"]:
        raise _Stale(f"The cache {path} was replaced by another Feed. Give each a cache folder of its own.")
    index_start = len(body) - header_size - 16 * header["samples"]
    index = body[index_start:-header_size].view("<i8").reshape(-1, 2)
    samples = store.Store(body[len(_MAGIC) : index_start], index, header["layouts"])
    samples.reopen = _open, (path, key)
    return samples
