"""The copy of the user's code in a run folder."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchpipe.storage import git
from torchpipe.storage.files import atomic, remove
from torchpipe.storage.run_files import MANIFEST
from torchpipe.utils.redaction import redact

FILE_BYTES = 1 << 20
TOTAL_BYTES = 10 << 20
OURS = ".copied-by-torchpipe"


def main_script() -> Path | None:
    """None in a notebook, and for an installed command such as pytest."""
    return next((path for name, path, _ in _imported_files(["__main__"])), None)


def copy(target: Path, paths: Sequence[Path] | None) -> None:
    """Copy these files and folders, or else the main script and the imported files that git tracks, without secrets."""
    chosen = _script_and_tracked_files() if paths is None else _listed_files(paths, target.parent)
    with atomic(target) as temporary:
        temporary.mkdir()
        for path, relative in chosen:
            if not (temporary / relative).exists():
                (temporary / relative).parent.mkdir(parents=True, exist_ok=True)
                (temporary / relative).write_bytes(_redacted(path))
        (temporary / OURS).touch()
        remove(target)  # from a launch that died before its first checkpoint


def _redacted(path: Path) -> bytes:
    content = path.read_bytes()
    if b"\0" in content:  # no text
        return content
    return redact(content.decode(errors="surrogateescape"), path.suffix == ".py").encode(errors="surrogateescape")


def _imported_files(names: Sequence[str]) -> Iterator[tuple[str, Path, Path]]:
    """The modules that belong to no installed package: each one's name, its file, and the path that the name spells."""
    installed = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
    foreign = [
        Path(str(each)).resolve() for each in (*installed, site.getusersitepackages(), Path(__file__).parents[1])
    ]
    for name in names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or "site-packages" in file or "dist-packages" in file:
            continue
        path = Path(file).resolve()
        if path.is_file() and not any(map(path.is_relative_to, foreign)):
            depth = name.count(".") + 1 + (path.name == "__init__.py")
            yield name, path, Path(*path.parts[1:][-depth:])


def _script_and_tracked_files() -> Iterator[tuple[Path, Path]]:
    imported = list(_imported_files(sorted(sys.modules.copy(), key=lambda name: (name != "__main__", name))))
    tracked = git.tracked(path for _, path, _ in imported)
    room = TOTAL_BYTES
    for name, path, relative in imported:
        if (name == "__main__" or path in tracked) and (size := path.stat().st_size) <= min(room, FILE_BYTES):
            room -= size
            yield path, relative


def _listed_files(paths: Sequence[Path], run_folder: Path) -> list[tuple[Path, Path]]:
    """Each file with its path below the folder that all of ``paths`` are in."""
    if not paths:
        return []
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return [(file, file.relative_to(root)) for path in paths for file in _files_in(path, run_folder)]


def _files_in(path: Path, run_folder: Path) -> Iterator[Path]:
    """Hidden files, such as ``.env``, caches and run folders are left out of a folder."""
    if not path.is_dir():
        yield path
        return
    for inner in sorted(path.iterdir()):
        is_run = inner == run_folder or (inner / MANIFEST).exists()
        if not (is_run or inner.name.startswith((".", "__pycache__")) or (inner.is_symlink() and not inner.is_file())):
            yield from _files_in(inner, run_folder)
