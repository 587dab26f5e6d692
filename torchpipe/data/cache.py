"""A Feed's cache: a SampleStore in a file, which is rebuilt when it is stale or damaged."""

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

from torchpipe.data import opened_files, store
from torchpipe.data.cache_key import WalkReport, shallow_walk, stable_hash
from torchpipe.storage import files
from torchpipe.utils.errors import PipelineError, warn

FORMAT = 1  # CONTRIBUTING.rst has the layout
_MAGIC = b"torchpipe cache\n"
_NO_DATA = ("/proc/", "/sys/", "/dev/", opened_files.SERVER)
_FOOTER = struct.Struct("<QI")  # the header's length, and the CRC-32 of all that comes before the footer


class CacheInputs(NamedTuple):
    """What a cache is built from. ``encode(paths)`` loads the samples, and adds the opened files to ``paths``."""

    source: Any
    transform: Any
    cache_key: str | None
    encode: Callable[[set[str]], Generator[store.EncodedSample, None, None]]

    def key(self, found: WalkReport | None = None) -> str:
        named = [] if self.cache_key is None else [self.cache_key]
        return stable_hash([self.source, self.transform, *named], found=found)

    def require_key_if_opaque(self, found: WalkReport, paths: Container[str] = ()) -> None:
        """Raise if the samples depend on something whose changes cannot be detected, and there is no ``cache_key``."""
        unreadable = sorted(found.unreadable) + ["a server"] * (opened_files.SERVER in paths)
        if unreadable and self.cache_key is None:
            raise PipelineError(
                f"A cache cannot detect a change in {' or in '.join(unreadable)}, "
                "which this Feed's source or transform uses.",
                'Name the version of the data, as in cache_key="v1", and give a new name after each change.',
            )


def load(folder: Path, inputs: CacheInputs) -> store.SampleStore:
    """Open the cached samples of this source and transform. Build the file first if it is missing, stale or damaged."""
    # Several Feeds can share a folder, while a new version of the same data replaces the old one.
    transform_name = getattr(inputs.transform, "__qualname__", type(inputs.transform).__qualname__)
    path = folder / f"{stable_hash([inputs.source, transform_name], files=False, code=False)[:16]}.feed"
    key = inputs.key(found := WalkReport())
    inputs.require_key_if_opaque(found)
    paths: set[str] = set()

    def encoded() -> Generator[store.EncodedSample, None, None]:
        with contextlib.closing(inputs.encode(paths)) as encoding:
            for record in itertools.islice(encoding, 1):  # a dataset may connect only as it loads
                inputs.require_key_if_opaque(shallow_walk([inputs.source, inputs.transform]), paths)
                yield record
            yield from encoding
        inputs.require_key_if_opaque(found, paths)

    def dependencies() -> dict[str, Any]:
        """The files and folders that the samples came from, apart from those that are in the cache key."""
        files = sorted(file for file in paths - found.files - {*sys.path, os.curdir} if not file.startswith(_NO_DATA))
        listed = set(filter(os.path.isdir, files))
        known = found.files.union(files) - listed
        named = found.folders | listed if inputs.cache_key is None else ()
        folders = opened_files.unobserved_folders(named, known if len(known) >= len(inputs.source) else ())
        return {"files": files, "folders": folders, "version": opened_files.version(files, folders, folder)}

    def is_current(header: dict[str, Any]) -> bool:
        if "version" in header:
            return bool(header["version"] == opened_files.version(header["files"], header["folders"], folder))
        with contextlib.closing(encoded()) as encoding:  # the header lists no files, so see what the first samples open
            next(encoding, None)
        return not (dependencies()["files"] or dependencies()["folders"])

    _remove_abandoned(folder)
    if path.exists():
        try:
            samples, header = _open_with_header(path, key, verify=True)
        except _StaleCache:
            pass
        except (ValueError, KeyError, TypeError, struct.error):
            warn(f"The cache {path} is damaged, so it is built again.")
        else:
            if is_current(header):
                return samples
            del samples  # Windows cannot replace a memory-mapped file
    with contextlib.closing(encoded()) as encoding:
        # A transform may change a counter or a lazy attribute as it runs, so the key from after the build is valid too.
        _write(path, encoding, lambda: {"keys": [key, inputs.key()], **dependencies()})
    return _open(path, key)


def _lock(path: Path, until: contextlib.ExitStack) -> None:
    """Lock a file, or raise OSError if another process is writing it. Windows never deletes an open file anyway."""
    if sys.platform != "win32":
        import fcntl

        descriptor = os.open(path, os.O_RDWR)
        until.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Remove the partial files that killed builds left behind."""
    for partial in folder.glob(".partial-*.feed"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
            if partial.stat().st_size:  # an empty file may be about to be locked
                _lock(partial, locks)
                partial.unlink()


class _StaleCache(RuntimeError):
    pass


def _write(path: Path, samples: Any, describe: Callable[[], dict[str, Any]]) -> None:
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
        index, layouts, _ = store.write(samples, out)
        out(index.tobytes())
        header = json.dumps({"format": FORMAT, **describe(), "samples": len(index), "layouts": layouts}).encode()
        out(header)
        file.write(_FOOTER.pack(len(header), checksum))


def _open(path: Path, key: str, verify: bool = False) -> store.SampleStore:
    return _open_with_header(path, key, verify)[0]


def _open_with_header(path: Path, key: str, verify: bool) -> tuple[store.SampleStore, dict[str, Any]]:
    mapped = np.asarray(np.memmap(path, np.uint8, "r"))
    body = mapped[: -_FOOTER.size]
    header_size, checksum = _FOOTER.unpack(mapped[-_FOOTER.size :].tobytes())
    if not 0 < header_size < len(body) or (verify and zlib.crc32(body.data) != checksum):
        raise ValueError
    header = json.loads(body[-header_size:].tobytes())
    if header["format"] != FORMAT or key not in header["keys"]:
        raise _StaleCache(f"The cache {path} was replaced by another Feed. Give each a cache folder of its own.")
    index_start = len(body) - header_size - 16 * header["samples"]
    index = body[index_start:-header_size].view("<i8").reshape(-1, 2)
    samples = store.SampleStore(body[len(_MAGIC) : index_start], index, header["layouts"])
    samples.reopen = _open, (path, key)
    return samples, header
