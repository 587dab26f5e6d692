"""The files that describe a run, so that it can be repeated. ``run.json``, the manifest, lists the others."""

import contextlib
import csv
import importlib.metadata
import io
import json
import math
import os
import platform
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchpipe.distributed import ranks
from torchpipe.storage import source_code
from torchpipe.storage.files import PathLike, atomic, csv_text, encodable, names_in, set_aside, write_bytes
from torchpipe.storage.layout import INITIAL_WEIGHTS, MANIFEST, PARAMETERS, PIPELINE, SOURCE
from torchpipe.storage.remote import files_in, join, read_bytes, url_of
from torchpipe.upgrade.run_folders import DEFAULT_FILES
from torchpipe.utils.errors import CheckpointError, warn
from torchpipe.utils.modules import plain_name, plain_weights, tie
from torchpipe.utils.redaction import redact, redact_command, redact_mapping, remember_global_secrets
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.text import are_strings
from torchpipe.utils.version import __version__

FORMAT = "torchpipe-run"
VERSION = 3
DESCRIPTIONS = (MANIFEST, PIPELINE, PARAMETERS)
LOOP_TEXT = "the Loop"
# These need no redacting at each write. The settings, which may be thousands, are redacted as they are added.
_NOT_REDACTED = ("packages", "data", "settings")
_FALLBACK_NAME = "torchpipe-{}"  # used where a file of the user's has the usual name


class RunDescription(NamedTuple):
    """What the files record about a run. ``entries`` go into the manifest: see ``loop/on_disk.py``."""

    pipeline: str
    modules: Mapping[str, nn.Module]
    source: bool | Sequence[Path]
    entries: Mapping[str, Any]


def read(folder: Path) -> dict[str, Any] | None:
    """The manifest. None if it is missing, damaged or not torchpipe's, since a description must never block a run."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT or type(manifest.get("version")) is not int:
        return None
    has_lists = all(isinstance(manifest.get(key, []), list) for key in ("files", "changes"))
    return manifest if has_lists or manifest["version"] > VERSION else None


def read_latest(run_dir: PathLike) -> dict[str, Any]:
    """The manifest at a path or URL, with the latest ``hparams``. If it is missing or damaged, only empty hparams."""
    try:
        manifest = json.loads(read_bytes(join(run_dir, MANIFEST)))
        return {**manifest, "hparams": dict([manifest, *manifest.get("changes", ())][-1]["hparams"])}
    except (FileNotFoundError, ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return {"hparams": {}}


def runs_in(folder: PathLike) -> Iterator[tuple[PathLike, dict[str, Any]]]:
    """The run folders directly inside a folder or a URL, with their manifests."""
    if (url := url_of(folder)) is None:
        names = [name for name in names_in(Path(folder).expanduser()) if Path(folder, name).expanduser().is_dir()]
    else:
        names = list(dict.fromkeys(name.partition("/")[0] for name in files_in(url) if "/" in name))
    for path in (join(folder, name) for name in names):
        if (manifest := read_latest(path)).get("format") == FORMAT:
            yield path, manifest


def has_ended(manifest: Mapping[str, Any]) -> bool:
    """Whether the run has come to an end of its own. The first releases recorded no status."""
    return manifest.get("status", "" if "settings" in manifest else "finished") in ("finished", "stopped", "diverged")


def read_texts(run_dir: PathLike, manifest: Mapping[str, Any]) -> dict[str, str]:
    """The printed Loop and the copied source files, by name. The main script is "the script", whatever its name."""
    printed = [name for name in manifest.get("files", DEFAULT_FILES) if name.endswith(PIPELINE)]
    paths = {LOOP_TEXT: printed[0]} if printed else {}
    script = os.path.basename(next(iter(manifest.get("command", ())), ""))
    for folder in (SOURCE, _FALLBACK_NAME.format(SOURCE)):
        if source_code.MARKER_FILE in (names := files_in(join(run_dir, folder))):
            paths |= {"the script" if name == script else name: f"{folder}/{name}" for name in names}
    texts = {}
    for name, path in paths.items():
        with contextlib.suppress(FileNotFoundError):
            texts[name] = read_bytes(join(run_dir, path)).decode(errors="replace")
    return texts


def check_version(folder: Path) -> None:
    """Refuse a run folder that a later release wrote."""
    manifest = read(folder)
    if manifest is not None and manifest["version"] > VERSION:
        raise CheckpointError(
            f"{folder} has layout version {manifest['version']}, which is newer than {VERSION}. Upgrade torchpipe."
        )


def describe_new_run(folder: Path, run: RunDescription, left_out: Mapping[str, Collection[str]]) -> None:
    """Write all the files. ``left_out`` has, by module, the keys that ``initial_weights.pt`` omits."""
    remember_global_secrets()
    earlier = read(folder)
    replaceable = [] if earlier is None else earlier.get("files", DEFAULT_FILES)
    paths = {
        name: folder / (name if name in replaceable or _is_free(folder / name) else _FALLBACK_NAME.format(name))
        for name in (PIPELINE, PARAMETERS, INITIAL_WEIGHTS)
    }
    _write_descriptions(folder, run, paths, copies_source=True)
    with atomic(paths[INITIAL_WEIGHTS]) as temporary:
        torch.save({name: _initial_weights(module, left_out[name]) for name, module in run.modules.items()}, temporary)


def repair(folder: Path, run: RunDescription) -> None:
    """Describe a resumed run again if its manifest is lost or damaged. The initial weights are no longer known."""
    remember_global_secrets()
    if read(folder) is not None:
        return
    moved = set_aside([folder / MANIFEST]) if (folder / MANIFEST).exists() else []
    paths = {name: folder / name for name in (PIPELINE, PARAMETERS) if _is_free(folder / name)}
    _write_descriptions(folder, run, paths, copies_source=_is_free(folder / SOURCE))
    if moved:
        warn(f"{folder / MANIFEST} could not be understood. It is now {moved[0].name}, and a new one is written.")


def descriptions(folder: Path) -> list[Path]:
    """The text files that describe the run, for its loggers. A user's file with such a name is not among them."""
    fallbacks = (folder / _FALLBACK_NAME.format(name) for name in DESCRIPTIONS)
    return [fallback if fallback.exists() else folder / name for name, fallback in zip(DESCRIPTIONS, fallbacks)]


def add_changes(folder: Path, step: int, changes: list[str], entries: Mapping[str, Any]) -> None:
    """Record how the script differs from the checkpoint that the run resumed from, and its present settings."""
    manifest = read(folder)
    assert manifest is not None
    git = source_code.git_state()
    entry = {"step": step, "differences": changes, "command": sys.argv, "git": git, "hparams": entries["hparams"]}
    earlier = manifest.get("changes", [])
    # A process that died before its first checkpoint has recorded the same entry.
    if earlier[-1:] != [as_written(entry)]:
        present = {"data": entries["data"], "settings": redact_mapping(entries["settings"])}
        _write(folder, {**manifest, **present, "changes": [*earlier, entry]})


def update(folder: Path, **entries: Any) -> None:
    """Set entries of the manifest. Disk errors are ignored: the next checkpoint reports them, with the repair."""
    with contextlib.suppress(OSError):
        if (manifest := read(folder)) is not None and manifest != manifest | entries:
            _write(folder, {**manifest, **entries})


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path)


def _write_descriptions(folder: Path, run: RunDescription, paths: Mapping[str, Path], copies_source: bool) -> None:
    # The source goes first: it may show that a value in the other files is a secret.
    if copies_source and run.source:
        is_ours = _is_free(folder / SOURCE) or (folder / SOURCE / source_code.MARKER_FILE).exists()
        target = folder / (SOURCE if is_ours else _FALLBACK_NAME.format(SOURCE))
        source_code.copy(target, None if isinstance(run.source, bool) else run.source)
    # The manifest goes before the files that it lists, so that the next process knows which files it may replace.
    _write(folder, new(run.entries) | {"files": [path.name for path in paths.values()]})
    if PIPELINE in paths:
        write_bytes(paths[PIPELINE], encodable(redact(run.pipeline)).encode() + b"\n")
    if PARAMETERS in paths:
        write_bytes(paths[PARAMETERS], _parameter_table(run.modules).encode())


def new(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest of a new run in this process."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "command": sys.argv,
        "git": source_code.git_state(),
        "processes": ranks.world_size(),
        "threads": torch.get_num_threads(),
        "changes": [],
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {**_package_versions(), "torchpipe": __version__},
        **entries,
        "settings": redact_mapping(entries["settings"]),
    }


def as_written(manifest: dict[str, Any]) -> dict[str, Any]:
    return dict(_as_json(_redacted(manifest)))


def _write(folder: Path, manifest: dict[str, Any]) -> None:
    write_bytes(folder / MANIFEST, json.dumps(as_written(manifest), indent=2).encode() + b"\n")


def _redacted(entry: Any) -> Any:
    """The manifest, or one of its ``changes``, without secrets. What earlier processes wrote is redacted too."""
    if not isinstance(entry, dict):
        return entry
    clean = dict(entry)
    if are_strings(entry.get("command")):
        clean["command"] = redact_command(entry["command"])
    if "changes" in entry:
        clean["changes"] = list(map(_redacted, entry["changes"]))
    return clean | redact_mapping({key: value for key, value in clean.items() if key not in _NOT_REDACTED})


def _as_json(value: Any) -> Any:
    """``value`` for strict JSON, which has no infinity, no NaN and no invalid Unicode."""
    if isinstance(value, dict):
        return {encodable(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return encodable(value) if isinstance(value, str) else value


def _parameter_table(modules: Mapping[str, nn.Module]) -> str:
    rows = csv.writer(text := io.StringIO())
    rows.writerow(("module", "name", "shape", "count"))
    for owner, module in modules.items():
        for name, parameter in module.named_parameters():
            size = ("", "") if is_lazy(parameter) else (tuple(parameter.shape), parameter.numel())
            rows.writerow((csv_text(owner), csv_text(plain_name(module, name)), *size))
    return text.getvalue()


def _initial_weights(module: nn.Module, left_out: Collection[str]) -> dict[str, torch.Tensor]:
    tensors = {key: t for key, t in plain_weights(module).items() if isinstance(t, torch.Tensor)}
    on_cpu = {key: t.cpu() for key, t in tensors.items() if not (key in left_out or is_lazy(t) or is_sharded(t))}
    return tie(on_cpu, module)


def _package_versions() -> dict[str, str]:
    """The versions of the imported packages. Reading ``__version__`` avoids a search of the whole environment."""
    versions = {"tensorboardX": importlib.metadata.version("tensorboardX")}
    for name, module in sorted(sys.modules.copy().items()):
        is_package = "." not in name and name not in sys.stdlib_module_names and not name.startswith("_")
        if is_package and isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str):
            versions[name] = str(version)
    return versions
