"""The git commit that a script was run from."""

import subprocess
from pathlib import Path
from typing import Any

SECONDS = 5.0
_COMMIT = "# branch.oid "


def state_of(folder: Path) -> dict[str, Any] | None:
    """The ``commit``, and whether tracked files differ from it. None without git, a repository or a commit."""
    # Without the first option it would write the index, and could block the user's own git.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.removeprefix(_COMMIT) for line in lines if line.startswith(_COMMIT)), None)
    if commit in (None, "(initial)"):
        return None
    return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}
