"""History: every number that a run has logged."""

import collections
import csv
import math
import os
import re
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
import torch

from torchpipe.core.directions import Direction, Directions, direction_of
from torchpipe.core.metrics_buffer import Record, split_layer
from torchpipe.report.plots import figure_of
from torchpipe.storage.files import PathLike, atomic, csv_text
from torchpipe.storage.layout import METRICS_COLUMNS
from torchpipe.storage.log_files import read_metrics
from torchpipe.storage.manifest import read_latest
from torchpipe.storage.remote import url_of
from torchpipe.utils.errors import PipelineError, one_of, require
from torchpipe.utils.text import html_table, text_table

# Arrays take 8 bytes per entry, and convert to tensors for a checkpoint without a Python loop.
_TYPES = {"values": "d", "epochs": "q", "steps": "q"}
_AUTOMATIC_NAME = re.compile(r".+/(lr(/\d+)?|samples_per_second|tokens_per_second|skipped_updates)", re.DOTALL)


class History(Mapping[str, list[float]]):
    """Maps each logged name, such as ``"valid/loss"``, to its list of floats.

    Attributes:
        stop_reason: Why the run stopped early, or None.
        hparams: The Loop's hyperparameters.
        run_dir: The path or URL of the run's folder, or None.

    Example::

        history = tp.Loop(train, valid, epochs=3).run()
        epoch, loss = history.best("valid/loss")
        assert history["valid/loss"][epoch] == loss
    """

    def __init__(self) -> None:
        self._series: dict[str, dict[str, array[Any]]] = {}
        self._others: dict[str, Record] = {}  # the latest value of each name that is not a scalar
        self._unasked: History | None = None  # what is logged automatically, such as learning rates
        self._directions: dict[str, Direction | None] = {}
        self.stop_reason: str | None = None
        self.hparams: dict[str, Any] = {}
        self.run_dir: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Anything can be logged, and not everything can be pickled.
        others = {name: record for name, record in self._others.items() if record.kind not in (None, "figure")}
        return {**vars(self), "_others": others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(History()) | state)  # an earlier release's pickle has fewer attributes

    @classmethod
    def load(cls, run_dir: PathLike) -> Self:
        """The numbers and the ``hparams`` of a run, from its folder or its URL. The run may still be going on."""
        return cls._load(run_dir, read_latest(run_dir))

    @classmethod
    def _load(cls, run_dir: PathLike, manifest: Mapping[str, Any]) -> Self:
        history = cls()
        by_name = collections.defaultdict(list)
        for row in read_metrics(run_dir):
            by_name[row[0]].append(row)
        counts = counts if isinstance(counts := manifest.get("automatic rows"), dict) else {}
        for name, rows in by_name.items():
            first = counts.get(name, len(rows)) if _AUTOMATIC_NAME.fullmatch(name) else 0
            for target, part in ((history._automatic(), rows[:first]), (history, rows[first:])):
                if columns := dict(zip(("names", "epochs", "steps", "values"), zip(*part))):
                    target._series[name] = {column: array(code, columns[column]) for column, code in _TYPES.items()}
        history.hparams = manifest["hparams"]
        history._note_folder(run_dir)
        directions = manifest.get("directions")
        history._directions = directions if isinstance(directions, dict) else {}
        history.stop_reason = manifest.get("reason") if manifest.get("status") in ("stopped", "diverged") else None
        return history

    def _note_folder(self, run_dir: PathLike | None) -> None:
        self.run_dir = None if run_dir is None else url_of(run_dir) or os.path.abspath(os.path.expanduser(run_dir))

    def _automatic(self) -> "History":
        """A second History for the values that are logged automatically, which are not among this History's keys."""
        if self._unasked is None:
            self._unasked = History()
        return self._unasked

    def _add(self, record: Record) -> None:
        if record.kind != "scalar":
            self._others[record.name] = record
            return
        series = self._series.get(record.name)
        if series is None:
            series = self._series[record.name] = {column: array(code) for column, code in _TYPES.items()}
        series["values"].append(record.value)
        series["epochs"].append(record.epoch)
        series["steps"].append(record.step)

    def last(self, name: str) -> Any:
        """The latest value of any kind: a number, an image, a matrix, a text, or the learning rate ``"train/lr"``.

        Only numbers are kept when a run resumes.
        """
        for history in (self, self._automatic()):
            if name in history._series:
                return history._series[name]["values"][-1]
        if name not in self._others:
            names = ", ".join(map(repr, [*self, *self._others, *self._automatic()]))
            raise KeyError(f"Nothing is held under {name!r}. There are: {names or 'none'}.")
        return self._others[name].value

    def _column(self, name: str, column: str) -> list[Any]:
        if name not in self._series:
            if name in self._others or name in (self._unasked or ()):
                raise KeyError(f"{name!r} has no list of numbers here. Its latest value is history.last({name!r}).")
            raise KeyError(f"No number was logged as {name!r}. There are: {', '.join(map(repr, self)) or 'none'}.")
        return self._series[name][column].tolist()

    def __getitem__(self, name: str) -> list[float]:
        return self._column(name, "values")

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        items = (f"{name!r}: {len(values)} values, last {values[-1]:.4g}" for name, values in self.items())
        return f"History({', '.join(items)})"

    def __str__(self) -> str:
        return text_table(*self._overview())

    def _repr_html_(self) -> str:
        return html_table(*self._overview())

    def _overview(self) -> tuple[list[str], list[list[str]]]:
        groups: dict[str, list[list[float]]] = {}
        for name, values in self.items():
            shared, layer = split_layer(name)
            groups.setdefault(f"{shared}/*" if layer else name, []).append(values)
        rows = []
        for name, series in groups.items():
            numbers = [value for values in series for value in values if not math.isnan(value)] or [math.nan]
            ends = [f"{series[0][index]:.4g}" if len(series) == 1 else "" for index in (0, -1)]
            rows.append([name, str(max(map(len, series))), *ends, f"{min(numbers):.4g}", f"{max(numbers):.4g}"])
        return ["name", "values", "first", "last", "min", "max"], rows

    def plot(self, *names: str, skip: int = 0, log: bool = False) -> Any:
        """Return a matplotlib figure with a panel for each quantity, which all Epochs share.

        Args:
            names: What to draw: ``"valid/loss"``, or ``"loss"`` for that of every Epoch. By default, all that was
                logged. ``"train/lr"`` is the learning rate, and ``"watch"`` all that a Watch logged.
            skip: How many first epochs to leave out, so that their large values do not flatten the rest.
            log: Use a logarithmic scale for the values.

        The horizontal axis counts finished epochs, or steps if a curve has several values in an epoch. The figure is
        made without pyplot. Its grey text on a clear ground suits light and dark themes, unless your style sets the
        colour.
        """
        return figure_of({"": [self]}, names, skip, log)

    def epochs(self, name: str) -> list[int]:
        """The epoch, from 0, in which each value of ``name`` was logged."""
        return self._column(name, "epochs")

    def steps(self, name: str) -> list[int]:
        """The number of training batches that were finished when each value of ``name`` was logged."""
        return self._column(name, "steps")

    def best(self, name: str, mode: Literal["auto", "min", "max"] = "auto") -> tuple[int, float]:
        """The ``(epoch, value)`` of the first best value. NaN is never best.

        ``mode`` is as for :class:`torchpipe.EarlyStop`. The epoch is an index, from 0. Displays and plots count
        finished epochs, and so show one more.
        """
        points = [point for point in zip(self.epochs(name), self[name]) if not math.isnan(point[1])]
        choose = min if self._direction(name, mode) == "min" else max
        if not points:
            raise ValueError(f"Every value of {name!r} is NaN, so none is best.")
        return choose(points, key=lambda point: point[1])

    def _direction(self, name: str, mode: str) -> str:
        is_auto = one_of("mode", mode, "auto", "min", "max") == "auto"
        direction = (self._directions.get(name) or direction_of({}, name)) if is_auto else mode
        if direction is None:
            raise PipelineError(f"Is a higher {name!r} better?", 'Write mode="max" or mode="min".')
        return direction

    def _rows(self) -> Iterator[tuple[str, int, int, float]]:
        for name, series in self._series.items():
            for epoch, step, value in zip(series["epochs"], series["steps"], series["values"]):
                yield name, epoch, step, value

    def to_csv(self, path: PathLike) -> None:
        """Write one row ``name,epoch,step,value`` for each value."""
        with atomic(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
            rows = csv.writer(file)
            rows.writerow(METRICS_COLUMNS)
            rows.writerows((csv_text(name), *numbers) for name, *numbers in self._rows())

    def to_pandas(self) -> Any:
        """A DataFrame with one row for each value, and the columns ``name``, ``epoch``, ``step`` and ``value``."""
        return require("pandas", "pandas", "History.to_pandas").DataFrame(
            list(self._rows()), columns=list(METRICS_COLUMNS)
        )


class Recorder:
    """Adds logged values to a History, and saves and restores them. Users only read the History."""

    def __init__(self, history: History | None = None, directions: Directions | None = None) -> None:
        self._directions = {} if directions is None else directions
        self.history = History() if history is None else history

    def record(self, record: Record) -> None:
        if record.name not in self.history._directions:
            self.history._directions[record.name] = direction_of(self._directions, record.name)
        self.history._add(record)

    def known_directions(self) -> dict[str, Direction]:
        """Whether "min" or "max" is best, for each logged name for which that is known."""
        return {name: direction for name, direction in self.history._directions.items() if direction}

    def taken_names(self) -> dict[str, int]:
        """The number of values under each name that the user logs, and that would else be logged automatically."""
        return {name: length for name, length in self.lengths().items() if _AUTOMATIC_NAME.fullmatch(name)}

    def load_directions(self, directions: Mapping[str, Direction]) -> None:
        self.history._directions = dict(directions)

    def automatic(self) -> "Recorder":
        """A Recorder for the values that are logged automatically, such as learning rates."""
        return Recorder(self.history._automatic())

    def lengths(self) -> dict[str, int]:
        return {name: len(series["values"]) for name, series in self.history._series.items()}

    def cut(self, lengths: Mapping[str, int]) -> None:
        """Truncate each series to the length that ``lengths()`` gave earlier."""
        self.history._series = {
            name: {column: entries[:length] for column, entries in self.history._series[name].items()}
            for name, length in lengths.items()
            if name in self.history._series
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {column: torch.from_numpy(np.array(entries)) for column, entries in series.items()}
            for name, series in self.history._series.items()
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.history._others = {}
        self.history._series = {
            name: {column: array(code, series[column].numpy().tobytes()) for column, code in _TYPES.items()}
            for name, series in (state or {}).items()
        }
