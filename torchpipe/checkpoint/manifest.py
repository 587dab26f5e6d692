"""What a run folder keeps so that the run can be repeated."""

import csv
import importlib.metadata
import json
import platform
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchpipe.base import ranks
from torchpipe.base.errors import CheckpointError, warn
from torchpipe.base.files import atomic, csv_text, remove
from torchpipe.base.modules import plain_name, plain_weights
from torchpipe.base.state import is_sharded
from torchpipe.base.version import __version__

MANIFEST = "run.json"
VERSION = 1
DESCRIPTIONS = (MANIFEST, "pipeline.txt", "parameters.csv")
SOURCE_FILE_BYTES = 1 << 20
SOURCE_BYTES = 10 << 20
_OURS = ".copied-by-torchpipe"


def check_version(folder: Path) -> None:
    """Refuse a folder that a later release laid out."""
    try:
        version = int(json.loads((folder / MANIFEST).read_text("utf-8"))["version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return  # the manifest only describes the run, so a damaged one must not stand in the way of its checkpoints
    if version > VERSION:
        raise CheckpointError(
            f"{folder} has layout version {version}, which is newer than {VERSION}. Upgrade torchpipe."
        )


def describe(
    folder: Path, pipeline: str, modules: Mapping[str, nn.Module], hparams: Mapping[str, Any], source: bool
) -> None:
    """Describe a run that is starting. The manifest comes last, and marks the description as whole."""
    if (folder / MANIFEST).exists():
        return
    with atomic(folder / "pipeline.txt") as temporary:
        temporary.write_text(pipeline + "\n", "utf-8")
    with atomic(folder / "parameters.csv") as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(("module", "name", "shape", "count"))
        for owner, module in modules.items():
            for name, parameter in module.named_parameters():
                size = ("", "") if is_lazy(parameter) else (tuple(parameter.shape), parameter.numel())
                rows.writerow((csv_text(owner), csv_text(plain_name(module, name)), *size))
    with atomic(folder / "initial_weights.pt") as temporary:
        torch.save({owner: _whole_weights(module) for owner, module in modules.items()}, temporary)
    if source:
        _copy_source(folder / "source")
    manifest = {
        "format": "torchpipe-run",
        "version": VERSION,
        "command": sys.argv,
        "processes": ranks.world_size(),
        "hparams": dict(hparams),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {**_versions(), "torchpipe": __version__},
    }
    with atomic(folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")


def _whole_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    weights = plain_weights(module).items()
    return {key: t.cpu() for key, t in weights if isinstance(t, torch.Tensor) and not is_lazy(t) and not is_sharded(t)}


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
