"""Local files: atomic writes, and small helpers for listing, renaming and removing."""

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

from torchpipe.utils.errors import PipelineError, WriteFailed, warn

PathLike = str | os.PathLike[str]
FileVersion = tuple[int, ...]
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
"""The error numbers of a file system that does not support a call."""

_BLOCK_BYTES = 1 << 18
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}\..*")


def partial_beside(path: Path) -> Path:
    """A temporary name beside ``path``. It keeps the suffix, by which some writers choose a format."""
    return path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix or '.tmp'}")


def is_partial(name: str) -> bool:
    return _PARTIAL.fullmatch(name) is not None


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path. The file or folder written there is then synced to disk and renamed to ``path``.

    After an error, ``path`` is unchanged and no temporary file is left. A folder can replace only an empty folder.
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
    except RuntimeError:
        if temporary.is_file():  # torch.save hides why a write has failed, and one more write tells
            with temporary.open("ab") as file:
                file.write(bytes(_BLOCK_BYTES))
        raise
    finally:
        remove(temporary)
    sync(target.parent)


def write_failed(checkpoint: Path, cause: object) -> WriteFailed:
    return WriteFailed(
        f"The checkpoint {checkpoint} could not be written: {cause}. Earlier checkpoints are intact.",
        "If disk space is short, free some. Then call run() again or restart with resume=True.",
    )


def write_bytes(path: Path, content: bytes) -> None:
    """``Path.write_bytes``, atomically."""
    with atomic(path) as temporary:
        temporary.write_bytes(content)


class Unwritten:
    """Bytes that wait to be appended to files. What a full disk refuses stays here, so no file gets a hole."""

    def __init__(self) -> None:
        self.waiting: dict[Path, bytearray] = {}

    def add(self, path: Path, content: bytes) -> None:
        self.waiting.setdefault(path, bytearray()).extend(content)

    def flush(self) -> None:
        for path, content in list(self.waiting.items()):
            # A file that was deleted stays so: its last rows alone would replace the uploaded copy.
            with contextlib.suppress(FileNotFoundError), open(path, "ab", 0, opener=_without_creating) as file:
                while content:
                    del content[: file.write(content)]
            del self.waiting[path]


def _without_creating(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


def sync(path: Path) -> None:
    """``fsync`` a file, or the list of names in a folder."""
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
        # The message names no folder, so that Python shows the warning only once.
        warn(
            "This file system cannot sync a folder. Files are still written atomically, but after a power cut the "
            "newest may be missing. To rule that out, write to a local disk."
        )
    finally:
        os.close(descriptor)


def crc32(file: BinaryIO, length: int, checksum: int = 0) -> int:
    """The CRC-32 of the next ``length`` bytes. It reads blocks, since a memory map would count as memory in use."""
    while length > 0 and (block := file.read(min(length, _BLOCK_BYTES))):
        checksum = zlib.crc32(block, checksum)
        length -= len(block)
    return checksum


def is_transient(error: BaseException) -> bool:
    """Whether a read error is transient, such as an I/O error or a lack of memory, and so does not mean damage."""
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)  # EINVAL: a damaged archive causes an invalid seek
    # torch's allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError) or "allocate memory" in str(error) or "not enough memory" in str(error)


def names_in(folder: Path) -> list[str]:
    """The sorted entries of a folder, if it exists. Unlike ``Path.glob``, this raises for an unreadable folder."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def file_version(path: Path) -> FileVersion | None:
    """The size, modification time and inode, which change whenever the file does. None if the file is missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


def set_aside(paths: Sequence[Path], taken: Collection[str] = ()) -> list[Path]:
    """Rename files to ``earlier-<number>-<name>``, all with the same unused number. Returns the new paths."""
    for number in itertools.count(1):
        targets = [path.with_name(f"earlier-{number}-{path.name}") for path in paths]
        if not any(os.path.lexists(target) or target.name in taken for target in targets):
            break
    return [path.rename(target) for path, target in zip(paths, targets)]


def remove(path: Path) -> None:
    """Remove a file or folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def encodable(text: str) -> str:
    """``text`` with escapes for what UTF-8 cannot hold, such as the bytes of a file name in another encoding."""
    return text.encode("utf-8", "backslashreplace").decode()


def csv_text(text: str) -> str:
    """``text`` as a CSV cell: valid UTF-8, and escaped so that a spreadsheet does not run it as a formula."""
    return encodable(f"'{text}" if _is_formula(text) else text)


def from_csv_text(cell: str) -> str:
    """The inverse of ``csv_text``."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
