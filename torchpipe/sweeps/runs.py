"""Runs: the Histories of a sweep, and what they say together."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, overload

import numpy as np
from torch.utils.data import default_collate

from torchpipe.core.metrics_buffer import split_layer
from torchpipe.recipes import predict
from torchpipe.report.history import History
from torchpipe.storage import manifest
from torchpipe.storage.files import PathLike
from torchpipe.sweeps.grid import Point, labels_of
from torchpipe.sweeps.member import Build, Member, Result
from torchpipe.utils.errors import CheckpointError, PipelineError, require
from torchpipe.utils.text import html_table, html_text, text_table

Keys = str | Iterable[str]
Mode = Literal["auto", "min", "max"]
Setting = tuple[Point, list[History]]
"""A point without the keys that are averaged over, and the Histories of its members."""

_STATISTICS = ("mean", "std", "count")
_MOST_ROWS, _MOST_NAMES = 20, 6


class Runs(Sequence[History]):
    """What :func:`sweep` returns: the members' Histories, in the grid's order.

    A *setting* is a point without the keys in ``over=``, such as the fold and the seed.
    """

    def __init__(self, _members: Iterable[tuple[Member, Result]] = (), _build: Build | None = None) -> None:
        self._members = list(_members)
        self._build = _build
        self._unfinished = 0

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """The finished runs in a folder or at a URL, without their script. The sweep may still be going on.

        A run that no sweep made has its ``hparams`` as its point.
        """
        runs = cls()
        records = list(manifest.runs_in(folder))
        # Each label, as the grids spell it: a default of 0 is their 0.0.
        spelled = {pair: pair[1] for _, record in records for pair in record.get("sweep", {}).get("point", {}).items()}
        for path, record in records:
            if not manifest.has_ended(record):
                runs._unfinished += 1
                continue
            place = record.get("sweep", {"point": record["hparams"], "number": 0})
            left_out = {key for key, _ in spelled} - place["point"].keys()
            defaults = [pair for pair in place.get("defaults", {}).items() if pair[0] in left_out]
            labels = place["point"] | {key: spelled.get((key, label), label) for key, label in defaults}
            member = Member(Point(labels, labels), place["number"])
            runs._members.append((member, Result(History._load(path, record))))
        if not runs._members and not runs._unfinished:
            raise CheckpointError(f"{folder} holds no run folders.", "Name the folder that tp.sweep got as run_dir=.")
        runs._members.sort(key=lambda each: each[0].number)
        return runs

    @property
    def points(self) -> list[dict[str, Any]]:
        """Each member's point. After :meth:`load`, a value that is no number is text."""
        return [dict(member.point.values) for member, _ in self._members]

    @overload
    def __getitem__(self, index: int) -> History: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | slice) -> History | Self:
        if isinstance(index, slice):
            return type(self)(self._members[index], self._build)
        return self._members[index][1].history

    def __len__(self) -> int:
        return len(self._members)

    def table(self, *names: str, over: Keys = (), mode: Mode = "auto") -> Any:
        """A pandas DataFrame with a row for each setting: its keys, and its runs' ``mean``, ``std`` and ``count``.

        Args:
            names: The logged values, each at its run's best epoch of the first. A value that is logged only once, as
                in AtEnd, counts as it is. With several names the columns are ``<name> mean`` and so on. By default
                all, at the best ``"valid/loss"`` if there is one.
            over: The keys to average over.
            mode: Whether the first name is best at its lowest or highest, as for :meth:`History.best`.

        A run without a number makes its setting's mean NaN.
        """
        pandas = require("pandas", "pandas", "Runs.table")
        names = names or tuple(sorted(self._names(), key=lambda name: name != "valid/loss"))
        settings, keys = self._settings(over), [key for key in self._keys() if key not in _listed(over)]
        columns: dict[str, Any] = {}
        for key in keys:
            labels = [point.labels.get(key) for point, _ in settings]
            # pandas would turn None into NaN, and 1 into 1.0.
            columns[key] = pandas.Series(labels, dtype=object if len(set(map(type, labels))) > 1 else None)
        is_plain = len(names) == 1 and set(keys).isdisjoint(_STATISTICS)
        for name in names:
            groups = self._values(settings, name, names[0], mode)
            for statistic, column in zip(_STATISTICS, zip(*map(_statistics, groups))):
                columns[statistic if is_plain else f"{name} {statistic}"] = column
        return pandas.DataFrame(columns)

    def best(self, name: str, over: Keys = (), *, mode: Mode = "auto") -> dict[str, Any]:
        """The setting with the best mean in :meth:`table`. NaN is never best."""
        settings = self._settings(over)
        means = [_statistics(values)[0] for values in self._values(settings, name, name, mode)]
        if all(map(math.isnan, means)):
            raise PipelineError(f"Every setting has a run without a number for {name!r}, so none is best.")
        direction = next(history for history in self if name in history)._direction(name, mode)
        return dict(settings[(np.nanargmin if direction == "min" else np.nanargmax)(means)][0].values)

    def predict(self, data: Any, /, **point: Any) -> Any:
        """:func:`predict` with each member that matches ``point``, stacked along a new first axis.

        Each model is built again, and gets the weights that its run ended with. A keyword that is no key of the sweep,
        such as ``batch_size=64``, goes to :func:`predict`.

        Without ``run_dir``, all members' weights stay in main memory for this. After :meth:`load` it is not available.
        """
        if self._build is None:
            raise PipelineError(
                "Loaded runs have no build function to make their models.",
                "Call tp.sweep as before. It trains no member that has finished.",
            )
        passed_on = inspect.signature(predict).parameters.keys() - {"module", "data", "stream", *self._keys()}
        options = {key: point.pop(key) for key in passed_on & point.keys()}
        self._check_keys(point)
        wanted = labels_of(point).items()
        matching = [(member, result) for member, result in self._members if wanted <= member.point.labels.items()]
        if not matching:
            choices = {
                key: list(dict.fromkeys(each.point.labels.get(key) for each, _ in self._members)) for key in point
            }
            raise PipelineError(f"No member has {dict(wanted)}.", f"There are: {choices}.")
        modules = (member.trained_module(self._build, result.weights) for member, result in matching)
        return default_collate([predict(module, data, **options) for module in modules])

    def _keys(self) -> list[str]:
        return list(dict.fromkeys(key for member, _ in self._members for key in member.point.labels))

    def _names(self) -> list[str]:
        """The logged names, but for those of single layers."""
        names = dict.fromkeys(name for history in self for name in history)
        return [name for name in names if not split_layer(name)[1]]

    def _check_keys(self, keys: Iterable[str]) -> None:
        if not self._members:
            raise PipelineError("No run has finished.")
        if unknown := [key for key in keys if key not in self._keys()]:
            raise PipelineError(f"{unknown[0]!r} is no key of this sweep.", f"It has: {', '.join(self._keys())}.")

    def _settings(self, over: Keys) -> list[Setting]:
        """The members by their settings. ``tp.compare`` calls this too."""
        self._check_keys(left_out := _listed(over))
        settings: dict[str, Setting] = {}
        for member, result in self._members:
            point = Point(*({key: each[key] for key in each if key not in left_out} for each in member.point))
            settings.setdefault(point.folder_name, (point, []))[1].append(result.history)
        return list(settings.values())

    def _values(self, settings: list[Setting], name: str, by: str, mode: Mode) -> list[list[float]]:
        if not any(name in history for history in self):
            names = ", ".join(map(repr, self._names()))
            raise KeyError(f"No number was logged as {name!r}. There are: {names or 'none'}.")
        return [[_at_best_epoch(history, name, by, mode) for history in histories] for _, histories in settings]

    def __repr__(self) -> str:
        return f"Runs({self._caption()})"

    def __str__(self) -> str:
        return f"{self._caption()}\n{text_table(*self._overview())}"

    def _repr_html_(self) -> str:
        return f"<div>{html_text(self._caption())}{html_table(*self._overview())}</div>"

    def _caption(self) -> str:
        unfinished = f", and {self._unfinished} that have not finished" if self._unfinished else ""
        return f"{len(self)} runs over {', '.join(self._keys()) or 'no key'}{unfinished}"

    def _overview(self) -> tuple[list[str], list[list[str]], int]:
        """The first members, with their last values."""
        keys, names, rows = self._keys(), self._names()[:_MOST_NAMES], []
        for member, (history, _) in self._members[:_MOST_ROWS]:
            values = (f"{history[name][-1]:.4g}" if name in history else "" for name in names)
            rows.append([*(str(member.point.labels.get(key, "")) for key in keys), *values])
        header = [*keys, *(f"last {name}" for name in names)]
        return header, rows + [["…"] * len(header)] * (len(self) > _MOST_ROWS), len(keys)


def _listed(keys: Keys) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def _at_best_epoch(history: History, name: str, by: str, mode: Mode) -> float:
    """The value of ``name`` in the best epoch of ``by``. NaN if there is none, as after an early divergence."""
    if name not in history or all(map(math.isnan, history.get(by, ()))):
        return math.nan
    epoch, best = history.best(by, mode)
    if name == by:
        return best
    values = history[name]
    return values[0] if len(values) == 1 else dict(zip(history.epochs(name), values)).get(epoch, math.nan)


def _statistics(values: list[float]) -> tuple[float, float, int]:
    """The mean, the sample deviation and the count. A NaN is not skipped: a setting that may diverge is not good."""
    with np.errstate(invalid="ignore"):
        return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else math.nan, len(values)
