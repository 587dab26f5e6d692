"""What a run folder keeps so that the run can be repeated."""

import contextlib
import csv
import importlib.metadata
import itertools
import json
import math
import os
import platform
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchpipe.base import ranks
from torchpipe.base.errors import CheckpointError, warn
from torchpipe.base.files import PathLike, atomic, csv_text, encodable, remove, set_aside
from torchpipe.base.frozen import Frozen
from torchpipe.base.modules import plain_name, plain_weights
from torchpipe.base.run_files import MANIFEST as MANIFEST
from torchpipe.base.state import is_sharded
from torchpipe.base.version import __version__
from torchpipe.base.weight_files import tie
from torchpipe.checkpoint import git

FORMAT = "torchpipe-run"
VERSION = 2
PIPELINE = "pipeline.txt"
PARAMETERS = "parameters.csv"
INITIAL_WEIGHTS = "initial_weights.pt"
SOURCE = "source"
FILES = (PIPELINE, PARAMETERS, INITIAL_WEIGHTS, SOURCE)
DESCRIPTIONS = (MANIFEST, PIPELINE, PARAMETERS)
SOURCE_FILE_BYTES = 1 << 20
SOURCE_BYTES = 10 << 20
_OURS = ".copied-by-torchpipe"


class Description(NamedTuple):
    """What there is to say about a run."""

    pipeline: str
    modules: Mapping[str, nn.Module]
    hparams: Mapping[str, Any]
    copies_source: bool
    start_from: PathLike | None


def read(folder: Path) -> dict[str, Any] | None:
    """None if it is missing, damaged or not torchpipe's. It only describes a run, so that must not block one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT or type(manifest.get("version")) is not int:
        return None
    has_lists = all(isinstance(manifest.get(key, []), list) for key in ("files", "changes"))
    return manifest if has_lists or manifest["version"] > VERSION else None


def check_version(folder: Path) -> None:
    """Refuse a folder that a later release laid out."""
    manifest = read(folder)
    if manifest is not None and manifest["version"] > VERSION:
        raise CheckpointError(
            f"{folder} has layout version {manifest['version']}, which is newer than {VERSION}. Upgrade torchpipe."
        )


def describe(folder: Path, run: Description, frozen: Frozen | None) -> None:
    """Describe a run that is starting. ``frozen`` is left out of its weights.

    The manifest comes first and lists the other files, so that the next launch knows which of them it may replace.
    """
    earlier = read(folder)
    replaceable = [] if earlier is None else earlier.get("files", FILES)
    names = [name for name in (PIPELINE, PARAMETERS, INITIAL_WEIGHTS) if name in replaceable or _is_free(folder / name)]
    _write(folder, _manifest(run, names))
    for name in (PIPELINE, PARAMETERS, INITIAL_WEIGHTS):
        if name not in names:
            warn(f"{folder / name} is not this run's, so it stays, and the run's own is not written. Rename it.")
    _write_texts(folder, run, names)
    if INITIAL_WEIGHTS in names:
        with atomic(folder / INITIAL_WEIGHTS) as temporary:
            torch.save({owner: _whole_weights(module, frozen) for owner, module in run.modules.items()}, temporary)
    if run.copies_source:
        _copy_source(folder / SOURCE)


def mend(folder: Path, run: Description) -> None:
    """Give a run that carries on a manifest if it has lost its own. Its initial weights are no longer known."""
    if read(folder) is not None:
        return
    is_damaged = (folder / MANIFEST).exists()
    moved = set_aside([folder / MANIFEST]) if is_damaged else []
    names = [name for name in (PIPELINE, PARAMETERS) if _is_free(folder / name)]
    _write(folder, _manifest(run, names))
    _write_texts(folder, run, names)
    if run.copies_source and _is_free(folder / SOURCE):
        _copy_source(folder / SOURCE)
    if is_damaged:
        warn(f"{folder / MANIFEST} could not be understood. It is now {moved[0].name}, and a new one is written.")


def add_changes(folder: Path, step: int, changes: list[str], hparams: Mapping[str, Any]) -> None:
    """Record the edits that a launch let in."""
    manifest = read(folder)
    assert manifest is not None
    entry = {"step": step, "differences": changes, "command": sys.argv, "git": _git(), "hparams": dict(hparams)}
    earlier = manifest.get("changes", [])
    if earlier[-1:] != [_strict(entry)]:  # a launch that died before its first checkpoint has said the same
        _write(folder, {**manifest, "changes": [*earlier, entry]})


def set_status(folder: Path, status: str, reason: str | None) -> None:
    """Record how the latest launch is doing."""
    # A disk that fails is reported by the checkpoint, with the repair.
    with contextlib.suppress(OSError):
        if (manifest := read(folder)) is not None:
            _write(folder, {**manifest, "status": status, "reason": reason})


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path)


def _manifest(run: Description, names: list[str]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "command": sys.argv,
        "git": _git(),
        "processes": ranks.world_size(),
        "hparams": dict(run.hparams),
        "start_from": None if run.start_from is None else str(run.start_from),
        "changes": [],
        "files": names,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {**_versions(), "torchpipe": __version__},
    }


def _git() -> dict[str, Any] | None:
    """That of the script's folder. A notebook or an installed command has none, and goes by the working directory."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script is not None and any(path == Path(script).resolve() for path, _ in itertools.islice(_own_files(), 1))
    return git.state_of(Path(str(script)).resolve().parent if is_own else Path())


def _write(folder: Path, manifest: dict[str, Any]) -> None:
    with atomic(folder / MANIFEST) as temporary:
        temporary.write_bytes(json.dumps(_strict(manifest), indent=2).encode() + b"\n")


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, and its strings are Unicode."""
    if isinstance(value, dict):
        return {encodable(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return encodable(value) if isinstance(value, str) else value


def _write_texts(folder: Path, run: Description, names: list[str]) -> None:
    if PIPELINE in names:
        with atomic(folder / PIPELINE) as temporary:
            temporary.write_bytes(encodable(run.pipeline).encode() + b"\n")
    if PARAMETERS not in names:
        return
    with atomic(folder / PARAMETERS) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(("module", "name", "shape", "count"))
        for owner, module in run.modules.items():
            for name, parameter in module.named_parameters():
                size = ("", "") if is_lazy(parameter) else (tuple(parameter.shape), parameter.numel())
                rows.writerow((csv_text(owner), csv_text(plain_name(module, name)), *size))


def _whole_weights(module: nn.Module, frozen: Frozen | None) -> dict[str, torch.Tensor]:
    weights = {key: t for key, t in plain_weights(module).items() if isinstance(t, torch.Tensor)}
    left_out = {} if frozen is None else frozen.unchanged(module, weights)
    whole = {key: t.cpu() for key, t in weights.items() if not (key in left_out or is_lazy(t) or is_sharded(t))}
    return tie(whole, module)


def _versions() -> dict[str, str]:
    """The imported packages' versions. Reading them off the modules spares a search of the whole environment."""
    found = {}
    for name, module in sorted(sys.modules.copy().items()):
        if "." not in name and name not in sys.stdlib_module_names and not name.startswith("_"):
            version = getattr(module, "__dict__", {}).get("__version__")
            if isinstance(version, str):
                found[name] = str(version)
    return {"tensorboardX": importlib.metadata.version("tensorboardX"), **found}


def _own_files() -> Iterator[tuple[Path, Path]]:
    """The imported files that belong to no installed package, each with its path by its module's name."""
    installed = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
    foreign = [
        Path(str(each)).resolve() for each in (*installed, site.getusersitepackages(), Path(__file__).parents[1])
    ]
    for name, module in sorted(sys.modules.copy().items(), key=lambda pair: (pair[0] != "__main__", pair[0])):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or "site-packages" in file or "dist-packages" in file:
            continue
        path = Path(file).resolve()
        if path.is_file() and not any(map(path.is_relative_to, foreign)):
            depth = name.count(".") + 1 + (path.name == "__init__.py")
            yield path, Path(*path.parts[1:][-depth:])


def _copy_source(target: Path) -> None:
    if target.exists() and not (target / _OURS).exists():
        warn(f"{target} is there already, so the source files are not copied. Pass RunDir(..., source=False).")
        return
    room = SOURCE_BYTES
    with atomic(target) as temporary:
        temporary.mkdir()
        for path, relative in _own_files():
            size = path.stat().st_size
            if size <= min(room, SOURCE_FILE_BYTES) and not (temporary / relative).exists():
                room -= size
                (temporary / relative).parent.mkdir(parents=True, exist_ok=True)
                (temporary / relative).write_bytes(path.read_bytes())
        (temporary / _OURS).touch()
        remove(target)  # from a launch that died before its first checkpoint
