"""Recording the user's code in a run folder: a copy of the files, and the git commit."""

import os
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchpipe.storage.files import atomic, remove
from torchpipe.storage.layout import MANIFEST
from torchpipe.utils.redaction import redact

MAX_FILE_BYTES = 1 << 20
MAX_TOTAL_BYTES = 10 << 20
MARKER_FILE = ".copied-by-torchpipe"

_GIT_TIMEOUT_SECONDS = 5.0
_COMMIT_PREFIX = "# branch.oid "


def git_state() -> dict[str, Any] | None:
    """The ``commit`` of the script's repository, and whether it is ``dirty``. None without git or a commit.

    A notebook or an installed command such as pytest has no script, so the working directory is used.
    """
    folder = next((path.parent for _, path, _ in _imported_files(["__main__"])), Path())
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    lines = status.decode(errors="replace").splitlines()
    commit = next((line.removeprefix(_COMMIT_PREFIX) for line in lines if line.startswith(_COMMIT_PREFIX)), None)
    if commit in (None, "(initial)"):
        return None
    return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}


def _git(folder: Path, *arguments: str) -> bytes:
    """The output of a git command. Empty without git or a repository."""
    # Without this option, `status` would write the index, and could block the user's own git commands.
    command = ["git", "--no-optional-locks", *arguments]
    try:
        return subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""


def _tracked_by_git(paths: Iterable[Path]) -> set[Path]:
    """The tracked Python files of the repositories that contain ``paths``."""
    roots = {next((folder for folder in path.parents if os.path.exists(folder / ".git")), None) for path in paths}
    listings = {root: os.fsdecode(_git(root, "ls-files", "-z", "*.py")) for root in roots if root is not None}
    return {root / name for root, listing in listings.items() for name in listing.split("\0")}


def copy(target: Path, paths: Sequence[Path] | None) -> None:
    """Copy ``paths`` with secrets redacted. For None, copy the main script and the imported files that git tracks."""
    chosen = _script_and_tracked_files() if paths is None else _listed_files(paths, target.parent)
    with atomic(target) as temporary:
        temporary.mkdir()
        for path, relative in chosen:
            if not (temporary / relative).exists():
                (temporary / relative).parent.mkdir(parents=True, exist_ok=True)
                (temporary / relative).write_bytes(_redacted(path))
        (temporary / MARKER_FILE).touch()
        remove(target)  # left by a process that died before its first checkpoint


def _redacted(path: Path) -> bytes:
    content = path.read_bytes()
    if b"\0" in content:  # a binary file
        return content
    return redact(content.decode(errors="surrogateescape"), path.suffix == ".py").encode(errors="surrogateescape")


def _imported_files(names: Sequence[str]) -> Iterator[tuple[str, Path, Path]]:
    """For each module that belongs to no installed package: its name, its file, and its path inside the copy."""
    installed = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
    excluded = [
        Path(str(each)).resolve() for each in (*installed, site.getusersitepackages(), Path(__file__).parents[1])
    ]
    for name in names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or "site-packages" in file or "dist-packages" in file:
            continue
        path = Path(file).resolve()
        if path.is_file() and not any(map(path.is_relative_to, excluded)):
            depth = name.count(".") + 1 + (path.name == "__init__.py")
            yield name, path, Path(*path.parts[1:][-depth:])


def _script_and_tracked_files() -> Iterator[tuple[Path, Path]]:
    imported = list(_imported_files(sorted(sys.modules.copy(), key=lambda name: (name != "__main__", name))))
    tracked = _tracked_by_git(path for _, path, _ in imported)
    bytes_left = MAX_TOTAL_BYTES
    for name, path, relative in imported:
        if (name == "__main__" or path in tracked) and (size := path.stat().st_size) <= min(bytes_left, MAX_FILE_BYTES):
            bytes_left -= size
            yield path, relative


def _listed_files(paths: Sequence[Path], run_folder: Path) -> list[tuple[Path, Path]]:
    """Each file, with its path relative to the common parent of ``paths``."""
    if not paths:
        return []
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return [(file, file.relative_to(root)) for path in paths for file in _files_in(path, run_folder)]


def _files_in(path: Path, run_folder: Path) -> Iterator[Path]:
    """The files at or below ``path``, without hidden files such as ``.env``, caches and run folders."""
    if not path.is_dir():
        yield path
        return
    for inner in sorted(path.iterdir()):
        is_run = inner == run_folder or (inner / MANIFEST).exists()
        if not (is_run or inner.name.startswith((".", "__pycache__")) or (inner.is_symlink() and not inner.is_file())):
            yield from _files_in(inner, run_folder)
