"""The one way to write a file: whole or not at all, and never over one that is somebody else's."""

import contextlib
import errno
import itertools
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from torchpipe.utils.errors import PipelineError, warn

PathLike = str | os.PathLike[str]
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
"""What a mount answers to a call that it does not offer."""

_BLOCK_BYTES = 1 << 18
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}\..*")


def partial_beside(path: Path) -> Path:
    """A free name that ``remove_partials`` knows. It keeps the suffix, by which some writers choose a format."""
    return path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix or '.tmp'}")


def is_partial(name: str) -> bool:
    return _PARTIAL.fullmatch(name) is not None


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Give a temporary path beside ``path``. The file or folder made there is synced and renamed to ``path``.

    On an error the temporary is removed and ``path`` stays as it was. A folder replaces only a missing or empty one.
    """
    if "://" in os.fspath(path):
        raise PipelineError(f"{os.fspath(path)!r} is a URL, and this file is written to a disk. Give a local path.")
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = partial_beside(target)
    try:
        yield temporary
        for written in [*(temporary.rglob("*") if temporary.is_dir() else ()), temporary]:
            sync(written)
        os.replace(temporary, target)
    finally:
        remove(temporary)
    sync(target.parent)


def sync(path: Path) -> None:
    """Wait until the disk holds a file, or a folder's list of names."""
    is_folder = path.is_dir()
    if os.name == "nt" and is_folder:
        return
    # Windows syncs only what is open for writing, and in text mode it would drop a last byte of 0x1A.
    flags = os.O_RDWR if os.name == "nt" else os.O_RDONLY
    descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0))
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not is_folder or error.errno not in UNSUPPORTED:
            raise
        # The text names no folder, so that Python shows it once.
        warn(
            "This file system cannot sync a folder. Files are still written whole, but after a power cut the newest "
            "may be missing. To rule that out, write to a local disk."
        )
    finally:
        os.close(descriptor)


def crc32(file: BinaryIO, length: int, checksum: int = 0) -> int:
    """Of the next ``length`` bytes. They are read in blocks, since all that is mapped counts as memory in use."""
    while length > 0 and (block := file.read(min(length, _BLOCK_BYTES))):
        checksum = zlib.crc32(block, checksum)
        length -= len(block)
    return checksum


def is_passing(error: BaseException) -> bool:
    """Whether reading failed for a reason that says nothing of the file: a lack of memory, or the system's error."""
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)  # a damaged archive has its reader seek to nowhere
    # torch's allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError) or "allocate memory" in str(error) or "not enough memory" in str(error)


def names_in(folder: Path) -> list[str]:
    """What a folder holds. Unlike with ``Path.glob``, one that cannot be read does not pass for an empty one."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def set_aside(paths: Sequence[Path], taken: Collection[str] = ()) -> list[Path]:
    """Rename files to ``earlier-<number>-<name>``, all with one number that is free, and return the new paths."""
    for number in itertools.count(1):
        targets = [path.with_name(f"earlier-{number}-{path.name}") for path in paths]
        if not any(os.path.lexists(target) or target.name in taken for target in targets):
            break
    return [path.rename(target) for path, target in zip(paths, targets)]


def remove(path: Path) -> None:
    """Remove a file or folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Remove what killed writers left behind. The caller must be the folder's only writer."""
    for name in filter(is_partial, names_in(folder)):
        remove(folder / name)


def encodable(text: str) -> str:
    """``text`` with escapes for what UTF-8 cannot hold, such as the bytes of a file name in another encoding."""
    return text.encode("utf-8", "backslashreplace").decode()


def csv_text(text: str) -> str:
    """A text cell that can be written, and that a spreadsheet does not run as a formula."""
    return encodable(f"'{text}" if _is_formula(text) else text)


def from_csv_text(cell: str) -> str:
    """The inverse of ``csv_text``."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
