"""``tp.diff``: how two runs differ in their settings, data, code and versions, and where their curves part."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchpipe.core.plan import Probe
from torchpipe.diagnose.dry_run import DryRun
from torchpipe.loop.loop import Loop
from torchpipe.report.history import History
from torchpipe.state.description import CHANGING, TYPE
from torchpipe.storage import manifest
from torchpipe.storage.files import PathLike
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.text import html_table, html_text, printable, text_table

_ABSENT = "(absent)"
_MOST_ROWS = _MOST_LINES = 40
_RUN_KEYS = ("seed", "random_state", "start_from", "processes", "threads", "python", "platform")


class _Record(NamedTuple):
    """What is known of one run. ``texts`` has the printed Loop and the source files."""

    manifest: dict[str, Any]
    texts: dict[str, str]
    history: History


class Diff:
    """How two runs differ. It is false if they do not.

    Attributes:
        settings: The first run's value and the second's, for each setting, checksum of data or version that differs.
        code: A unified diff of the printed Loop, and of each source file that differs.
        step: The first step at which a logged value parts, or None.
    """

    def __init__(self, a: _Record, b: _Record) -> None:
        self.settings = dict(_different_settings(*map(_parts, (a.manifest, b.manifest))))
        changes = {name: _unified(a.texts[name], b.texts[name]) for name in a.texts if name in b.texts}
        self.code = {name: text for name, text in changes.items() if text}
        self.step, self._remarks = None, []
        if partings := [found for name in a.history if (found := _parting(name, a.history, b.history))]:
            self.step, remark = min(partings, key=lambda parting: parting[0])
            self._remarks.append(f"The curves part at step {self.step}: {remark}.")
        elif shared := [name for name in a.history if name in b.history]:
            self._remarks.append(f"The curves of {', '.join(shared)} are the same.")
        for name in sorted(a.history.keys() ^ b.history.keys()) if a.history and b.history else ():
            self.settings[name] = ("logged", _ABSENT) if name in a.history else (_ABSENT, "logged")
        for side, record in (("a", a), ("b", b)):
            if "settings" not in record.manifest:
                self._remarks.append(f"The settings and the data are not compared, since {side} has no record of them.")

    def __bool__(self) -> bool:
        return bool(self.settings or self.code) or self.step is not None

    def __repr__(self) -> str:
        table = [text_table(*self._table())] if self.settings else []
        return "\n\n".join([*table, *self._paragraphs()])

    def _repr_html_(self) -> str:
        table = html_table(*self._table()) if self.settings else ""
        texts = (
            f'<pre style="white-space:pre-wrap;margin:4px 0">{html_text(each)}</pre>' for each in self._paragraphs()
        )
        return f"<div>{table}{''.join(texts)}</div>"

    def _table(self) -> tuple[list[str], list[list[str]], int]:
        rows = [[name, *map(str, values)] for name, values in self.settings.items()]
        more = [[f"and {len(rows) - _MOST_ROWS} more in .settings", "", ""]] if len(rows) > _MOST_ROWS else []
        return ["", "a", "b"], rows[:_MOST_ROWS] + more, 3

    def _paragraphs(self) -> Iterator[str]:
        if not self.settings and not self.code:
            yield "No recorded setting, data, code or version differs."
        for name, text in self.code.items():
            lines = text.splitlines()
            more = [f"and {len(lines) - _MOST_LINES} more lines in .code"] if len(lines) > _MOST_LINES else []
            yield "\n".join(map(printable, [f"In {name}:", *lines[:_MOST_LINES], *more]))
        yield from map(printable, self._remarks)


def diff(a: Loop | History | PathLike, b: Loop | History | PathLike) -> Diff:
    """How two runs differ: in settings, data, code and versions, and where their curves part.

    Each is a run folder, its URL, a History that has one, or a Loop, which need not have run. The result prints as a
    report, and is false if they do not differ. It has ``settings``, ``code`` and ``step``.

    ``settings`` has each pair of values, ``code`` a unified diff for each file, and ``step`` the first step at which a
    logged value parts. Only folders have source files.
    """
    return Diff(_record_of(a), _record_of(b))


def _record_of(run: Any) -> _Record:
    folder = run.run_dir if isinstance(run, (Loop, History)) else run
    if isinstance(run, Loop):
        record, texts, history = _manifest_of(run), {manifest.LOOP_TEXT: str(run)}, run.history
    elif isinstance(folder, (str, os.PathLike)):
        history, record = History.load(folder), manifest.read_latest(folder)
        texts = manifest.read_texts(folder, record)
    else:
        what = "a History without a run folder" if isinstance(run, History) else short_repr(run)
        raise PipelineError(
            f"diff takes Loops or run folders, not {what}.", "Give the Loop itself, or give it a run_dir."
        )
    if manifest.LOOP_TEXT in texts:
        # A file in the run's own folder, as Save's may be, is no difference. Nor is the padding, or the title's limits.
        text = texts[manifest.LOOP_TEXT].partition("\n")[2]
        own = "" if folder is None else os.path.basename(str(folder).rstrip("/"))
        text = re.sub(rf"'([^']*/)?{re.escape(own)}/", "'<run>/", text) if own else text
        texts[manifest.LOOP_TEXT] = re.sub(r"(?<=[^\s│]) {2,}", "  ", text)
    return _Record(record, texts, history)


def _manifest_of(loop: Loop) -> dict[str, Any]:
    """What a run folder would record. Schedulers are made only as a run starts, so a new Loop starts a dry run."""
    runner = loop._runner
    if runner.run.step or runner.run.evaluated:
        return manifest.as_written(manifest.new(loop._disk.entries(runner, loop.run_dir)))
    dry_run = DryRun(loop.stages, Probe(), loop.epochs, loop.updates)
    with dry_run.undone():
        dry_run.prepare()
        return manifest.as_written(manifest.new(loop._disk.entries(dry_run.runner, loop.run_dir)))


def _parts(record: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A manifest as named parts with flat values."""
    edits = [difference for change in record.get("changes", ()) for difference in change["differences"]]
    own = {key: record[key] for key in _RUN_KEYS if key in record} | record.get("limits", {})
    return {
        "hparams": record["hparams"],
        "": own | {"edits on resume": "; ".join(edits) or None},
        **record.get("settings", {}),
        **{f"{name}/data": checksums for name, checksums in record.get("data", {}).items()},
        "git": record.get("git") or {},
        "packages": record.get("packages", {}),
    }


def _different_settings(a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    have_settings = "seed" in a[""] and "seed" in b[""]
    for part in a | b:
        if part not in a or part not in b:
            if have_settings:
                first, second = (each[part].get(TYPE, "present") if part in each else _ABSENT for each in (a, b))
                yield part, (first, second)
            continue
        for key in a[part] | b[part]:
            pair = a[part].get(key, _ABSENT), b[part].get(key, _ABSENT)
            # A layer or an optimizer of another class has other settings, and each process imports other packages.
            may_be_absent = part != "hparams" and not part.endswith("/data") and key.rpartition(".")[2] != TYPE
            is_implied = key == "random_state" and a[part].get("seed") != b[part].get("seed")
            if (
                pair[0] != pair[1]
                and CHANGING not in pair
                and not is_implied
                and not (may_be_absent and _ABSENT in pair)
            ):
                yield f"{part} {key}".strip(), pair


def _unified(a: str, b: str) -> str:
    return "\n".join(itertools.islice(difflib.unified_diff(a.splitlines(), b.splitlines(), n=0, lineterm=""), 2, None))


def _parting(name: str, a: History, b: History) -> tuple[int, str] | None:
    """The first step at which the two differ in ``name``, and how."""
    if name not in b:
        return None
    for first, second in itertools.zip_longest(*(zip(each.steps(name), each[name]) for each in (a, b))):
        if first is None or second is None:
            return (first or second)[0], f"{name} goes on only in {'a' if second is None else 'b'}"
        if first[0] != second[0]:
            return min(first[0], second[0]), f"{name} is logged at step {first[0]} in a, and at step {second[0]} in b"
        if first[1] != second[1] and not (math.isnan(first[1]) and math.isnan(second[1])):
            digits = 4 if f"{first[1]:.4g}" != f"{second[1]:.4g}" else 17
            return first[0], f"{name} is {first[1]:.{digits}g} in a, and {second[1]:.{digits}g} in b"
    return None
