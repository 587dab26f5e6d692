"""The one way to write a file: whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial-"


def partial_beside(path: Path) -> Path:
    """A free name that ``remove_partials`` knows. It keeps the suffix, by which some writers choose a format."""
    return path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}{path.suffix or '.tmp'}")


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Give a temporary path beside ``path``. The file or folder made there is synced and renamed to ``path``.

    On an error the temporary is removed and ``path`` stays as it was. A folder replaces only a missing or empty one.
    """
    target = Path(path)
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
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file or folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Remove what killed writers left behind. The caller must be the folder's only writer."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        remove(partial)


def csv_text(text: str) -> str:
    """Keep a spreadsheet from running a text cell as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
