"""What a run folder keeps so that the run can be repeated."""

import contextlib
import csv
import importlib.metadata
import json
import math
import os
import platform
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchpipe.distributed import ranks
from torchpipe.storage import git, source_copy
from torchpipe.storage.files import PathLike, atomic, csv_text, encodable, set_aside
from torchpipe.storage.run_files import MANIFEST as MANIFEST
from torchpipe.storage.weight_files import tie
from torchpipe.utils.errors import CheckpointError, warn
from torchpipe.utils.modules import plain_name, plain_weights
from torchpipe.utils.redaction import notice_globals, redact, redact_command, redact_mapping
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.text import are_strings
from torchpipe.utils.version import __version__

FORMAT = "torchpipe-run"
VERSION = 3
PIPELINE = "pipeline.txt"
PARAMETERS = "parameters.csv"
INITIAL_WEIGHTS = "initial_weights.pt"
SOURCE = "source"
FILES = (PIPELINE, PARAMETERS, INITIAL_WEIGHTS, SOURCE)
DESCRIPTIONS = (MANIFEST, PIPELINE, PARAMETERS)
OTHER_NAME = "torchpipe-{}"
"""The name of one of the run's files where a file of the user's has the usual one."""


class Description(NamedTuple):
    """What there is to say about a run."""

    pipeline: str
    modules: Mapping[str, nn.Module]
    hparams: Mapping[str, Any]
    source: bool | Sequence[Path]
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


def describe(folder: Path, run: Description, left_out: Mapping[str, Collection[str]]) -> None:
    """Describe a run that is starting. ``left_out`` has each module's keys that its initial weights go without.

    The manifest precedes and lists the other files, so that the next launch knows which of them it may replace.
    """
    notice_globals()
    earlier = read(folder)
    replaceable = [] if earlier is None else earlier.get("files", FILES)
    paths = {
        name: folder / (name if name in replaceable or _is_free(folder / name) else OTHER_NAME.format(name))
        for name in (PIPELINE, PARAMETERS, INITIAL_WEIGHTS)
    }
    _copy_source(folder, run)  # before the texts, which may quote a secret that only the source gives a name
    _write(folder, _manifest(run, [path.name for path in paths.values()]))
    _write_texts(run, paths)
    with atomic(paths[INITIAL_WEIGHTS]) as temporary:
        weights = {owner: _whole_weights(module, left_out[owner]) for owner, module in run.modules.items()}
        torch.save(weights, temporary)


def mend(folder: Path, run: Description) -> None:
    """Give a run that carries on a manifest if it has lost its own. Its initial weights are no longer known."""
    notice_globals()
    if read(folder) is not None:
        return
    is_damaged = (folder / MANIFEST).exists()
    moved = set_aside([folder / MANIFEST]) if is_damaged else []
    paths = {name: folder / name for name in (PIPELINE, PARAMETERS) if _is_free(folder / name)}
    if _is_free(folder / SOURCE):
        _copy_source(folder, run)
    _write(folder, _manifest(run, list(paths)))
    _write_texts(run, paths)
    if is_damaged:
        warn(f"{folder / MANIFEST} could not be understood. It is now {moved[0].name}, and a new one is written.")


def descriptions(folder: Path) -> list[Path]:
    """The files that describe the run, for its loggers. A file of the user's with such a name is not among them."""
    other_paths = (folder / OTHER_NAME.format(name) for name in DESCRIPTIONS)
    return [other if other.exists() else folder / name for name, other in zip(DESCRIPTIONS, other_paths)]


def add_changes(folder: Path, step: int, changes: list[str], hparams: Mapping[str, Any]) -> None:
    """Record the edits that a launch let in."""
    manifest = read(folder)
    assert manifest is not None
    entry = {"step": step, "differences": changes, "command": sys.argv, "git": _git(), "hparams": dict(hparams)}
    earlier = manifest.get("changes", [])
    if earlier[-1:] != [_strict(_redacted(entry))]:  # a launch that died before its first checkpoint has said the same
        _write(folder, {**manifest, "changes": [*earlier, entry]})


def update(folder: Path, **entries: Any) -> None:
    """Set these entries of the manifest."""
    # A disk that fails is reported by the checkpoint, with the repair.
    with contextlib.suppress(OSError):
        if (manifest := read(folder)) is not None:
            _write(folder, {**manifest, **entries})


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
    script = source_copy.main_script()
    return git.state_of(Path() if script is None else script.parent)


def _write(folder: Path, manifest: dict[str, Any]) -> None:
    with atomic(folder / MANIFEST) as temporary:
        temporary.write_bytes(json.dumps(_strict(_redacted(manifest)), indent=2).encode() + b"\n")


def _redacted(launch: Any) -> Any:
    """The manifest, or one of its ``changes``. What an earlier launch wrote is redacted too."""
    if not isinstance(launch, dict):
        return launch
    clean = dict(launch)
    if are_strings(launch.get("command")):
        clean["command"] = redact_command(launch["command"])
    if "changes" in launch:
        clean["changes"] = list(map(_redacted, launch["changes"]))
    return clean | redact_mapping({key: value for key, value in clean.items() if key != "packages"})


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, and its strings are Unicode."""
    if isinstance(value, dict):
        return {encodable(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return encodable(value) if isinstance(value, str) else value


def _write_texts(run: Description, paths: Mapping[str, Path]) -> None:
    if PIPELINE in paths:
        with atomic(paths[PIPELINE]) as temporary:
            temporary.write_bytes(encodable(redact(run.pipeline)).encode() + b"\n")
    if PARAMETERS not in paths:
        return
    with atomic(paths[PARAMETERS]) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(("module", "name", "shape", "count"))
        for owner, module in run.modules.items():
            for name, parameter in module.named_parameters():
                size = ("", "") if is_lazy(parameter) else (tuple(parameter.shape), parameter.numel())
                rows.writerow((csv_text(owner), csv_text(plain_name(module, name)), *size))


def _whole_weights(module: nn.Module, left_out: Collection[str]) -> dict[str, torch.Tensor]:
    weights = {key: t for key, t in plain_weights(module).items() if isinstance(t, torch.Tensor)}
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


def _copy_source(folder: Path, run: Description) -> None:
    if run.source:
        is_ours = _is_free(folder / SOURCE) or (folder / SOURCE / source_copy.OURS).exists()
        target = folder / (SOURCE if is_ours else OTHER_NAME.format(SOURCE))
        source_copy.copy(target, None if isinstance(run.source, bool) else run.source)
