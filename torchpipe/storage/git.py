"""What git knows of the user's code: its commit, and which files it tracks."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SECONDS = 5.0
_COMMIT = "# branch.oid "


def _output(folder: Path, *words: str) -> bytes:
    """Empty without git or a repository."""
    # Without the first option `status` would write the index, and could block the user's own git.
    command = ["git", "--no-optional-locks", *words]
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout


def tracked(paths: Iterable[Path]) -> set[Path]:
    """The tracked Python files of the repositories that hold these files."""
    roots = {next((folder for folder in path.parents if os.path.exists(folder / ".git")), None) for path in paths}
    names = {root: os.fsdecode(_output(root, "ls-files", "-z", "*.py")) for root in roots if root is not None}
    return {root / name for root, listing in names.items() for name in listing.split("\0")}


def state_of(folder: Path) -> dict[str, Any] | None:
    """The ``commit``, and whether tracked files differ from it. None without git, a repository or a commit."""
    status = _output(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    lines = status.decode(errors="replace").splitlines()
    commit = next((line.removeprefix(_COMMIT) for line in lines if line.startswith(_COMMIT)), None)
    if commit in (None, "(initial)"):
        return None
    return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}
