"""A Store in a file. ``docs/formats.rst`` gives the format."""

import contextlib
import itertools
import json
import os
import struct
import sys
import zlib
from collections.abc import Callable, Container, Generator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchpipe.data import opened, store
from torchpipe.data.fingerprint import Found, fingerprint, glance
from torchpipe.storage import files
from torchpipe.utils.errors import PipelineError, warn

FORMAT = 1
_MAGIC = b"torchpipe cache\n"
_NO_DATA = ("/proc/", "/sys/", "/dev/", opened.SERVER)
_FOOTER = struct.Struct("<QI")  # the header's length, and the CRC-32 of all that comes before the footer


class Origin(NamedTuple):
    """What a cache is made from. ``records(opened)`` loads the samples, and adds the files that it opens."""

    source: Any
    transform: Any
    cache_key: str | None
    records: Callable[[set[str]], Generator[store.Record, None, None]]

    def key(self, found: Found | None = None) -> str:
        named = [] if self.cache_key is None else [self.cache_key]
        return fingerprint([self.source, self.transform, *named], found=found)

    def refuse_unseen(self, found: Found, paths: Container[str] = ()) -> None:
        unseen = sorted(found.unseen) + ["a server"] * (opened.SERVER in paths)
        if unseen and self.cache_key is None:
            raise PipelineError(
                f"A cache cannot see a change in {' or in '.join(unseen)}, which this Feed's source or transform uses.",
                'Name the version of the data, as in cache_key="v1", and give a new name after each change.',
            )


def load(folder: Path, origin: Origin) -> store.Store:
    """The cached samples of this source and transform. A file that is missing, stale or damaged is built first."""
    # Several Feeds can share a folder, while a new version of the same data replaces the old one.
    role = getattr(origin.transform, "__qualname__", type(origin.transform).__qualname__)
    path = folder / f"{fingerprint([origin.source, role], files=False, code=False)[:16]}.feed"
    key = origin.key(found := Found())
    origin.refuse_unseen(found)
    paths: set[str] = set()

    def records() -> Generator[store.Record, None, None]:
        with contextlib.closing(origin.records(paths)) as made:
            for record in itertools.islice(made, 1):  # a dataset may connect only as it loads
                origin.refuse_unseen(glance([origin.source, origin.transform]), paths)
                yield record
            yield from made
        origin.refuse_unseen(found, paths)

    def inputs() -> dict[str, Any]:
        """The files and folders that the samples came from, beyond those that count in the key."""
        files = sorted(file for file in paths - found.files - {*sys.path, os.curdir} if not file.startswith(_NO_DATA))
        listed = set(filter(os.path.isdir, files))
        known = found.files.union(files) - listed
        named = found.folders | listed if origin.cache_key is None else ()
        folders = opened.unaccounted(named, known if len(known) >= len(origin.source) else ())
        return {"files": files, "folders": folders, "version": opened.version(files, folders, folder)}

    def is_current(header: dict[str, Any]) -> bool:
        if "version" in header:
            return bool(header["version"] == opened.version(header["files"], header["folders"], folder))
        with contextlib.closing(records()) as made:  # the header does not say what was read, so the first samples must
            next(made, None)
        return not (inputs()["files"] or inputs()["folders"])

    _remove_abandoned(folder)
    if path.exists():
        try:
            samples, header = _open_with_header(path, key, verify=True)
        except _Stale:
            pass
        except (ValueError, KeyError, TypeError, struct.error):
            warn(f"The cache {path} is damaged, so it is built again.")
        else:
            if is_current(header):
                return samples
            del samples  # Windows replaces no file that is mapped
    with contextlib.closing(records()) as made:
        # A transform may fill in a counter or a lazy attribute as it runs. That makes it no other transform.
        _write(path, made, lambda: {"keys": [key, origin.key()], **inputs()})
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


def _write(path: Path, records: Any, about: Callable[[], dict[str, Any]]) -> None:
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
        header = json.dumps({"format": FORMAT, **about(), "samples": len(index), "layouts": layouts}).encode()
        out(header)
        file.write(_FOOTER.pack(len(header), checksum))


def _open(path: Path, key: str, verify: bool = False) -> store.Store:
    return _open_with_header(path, key, verify)[0]


def _open_with_header(path: Path, key: str, verify: bool) -> tuple[store.Store, dict[str, Any]]:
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
    return samples, header
