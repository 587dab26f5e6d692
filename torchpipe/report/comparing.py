"""``tp.compare``: plotting several runs in one figure."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchpipe.report.history import History
from torchpipe.report.plots import figure_of
from torchpipe.storage.files import PathLike
from torchpipe.storage.layout import METRICS
from torchpipe.storage.remote import url_of
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr


def compare(
    histories: Mapping[str, History | PathLike] | Sequence[History] | Iterable[PathLike] | PathLike,
    *names: str,
    over: str | Iterable[str] = (),
    skip: int = 0,
    log: bool = False,
) -> Any:
    """Overlay several runs, one colour each, and return the matplotlib figure.

    Args:
        histories: Each run's History or folder, by the name that the legend shows; or a list of run folders; or a
            pattern for local ones, such as ``"runs/*"``; or the :class:`Runs` of a sweep.
        names: What to draw, as in :meth:`History.plot`.
        over: Keys of the sweep. Runs that differ only in these are drawn as their mean, for as long as all of them ran,
            with a band of one standard deviation.
        skip: How many first epochs to leave out.
        log: Use a logarithmic scale for the values.
    """
    if hasattr(histories, "_settings"):
        return figure_of({point.title: group for point, group in histories._settings(over)}, names, skip, log)
    if over:
        raise PipelineError("over= is for the runs of a sweep.", "Write tp.compare(tp.Runs.load(folder), over=...).")
    runs: Any = _glob_runs(histories) if _is_path(histories) else histories
    if not isinstance(runs, Mapping) and isinstance(runs, Iterable) and all(map(_is_path, folders := list(runs))):
        runs = _by_name(folders)
    if not isinstance(runs, Mapping) or not all(_is_path(each) or hasattr(each, "steps") for each in runs.values()):
        raise PipelineError(
            f"compare takes Histories by name, or run folders, not {short_repr(histories)}.",
            'Write tp.compare({"a": first, "b": second}) or tp.compare("runs/*").',
        )
    loaded = {str(name): [History.load(each) if _is_path(each) else each] for name, each in runs.items()}
    return figure_of(loaded, names, skip, log)


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _glob_runs(pattern: Any) -> list[PathLike]:
    text = os.path.expanduser(pattern)
    if url_of(pattern) is not None or _holds_run(text):  # a folder's name may have brackets in it
        return [pattern]
    if not (folders := sorted(filter(_holds_run, glob.glob(text, recursive=True)))):
        raise PipelineError(f"No run folder matches {text!r}.", 'For all the runs in a folder, write "runs/*".')
    return list(folders)


def _holds_run(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, METRICS))


def _by_name(folders: list[PathLike]) -> dict[str, PathLike]:
    """Name each folder by the last part of its path, or by as many parts as make the names unique."""
    parts = [(url_of(folder) or os.path.abspath(folder)).replace(os.sep, "/").split("/") for folder in folders]
    distinct = len(set(map(tuple, parts)))
    length = 1
    while len({tuple(each[-length:]) for each in parts}) < distinct:
        length += 1
    return {"/".join(each[-length:]): folder for each, folder in zip(parts, folders)}
