"""History: every number that a run has logged."""

import csv
import math
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch

from torchpipe.base.errors import one_of, require
from torchpipe.base.files import PathLike, atomic, csv_text
from torchpipe.base.text import html_table, text_table
from torchpipe.core.logbook import Record
from torchpipe.loggers.table import COLUMNS
from torchpipe.report.plots import figure_of

# Arrays take 8 bytes an entry, and go into a checkpoint without a loop over them.
_TYPES = {"values": "d", "epochs": "q", "steps": "q"}


class History(Mapping[str, list[float]]):
    """Maps each logged name, such as ``"valid/loss"``, to its list of floats.

    Attributes:
        stop_reason: Why the run stopped early, or None.
    """

    def __init__(self) -> None:
        self._series: dict[str, dict[str, array[Any]]] = {}
        self.stop_reason: str | None = None

    def _column(self, name: str, column: str) -> list[Any]:
        if name not in self._series:
            raise KeyError(f"No number was logged as {name!r}. There are: {', '.join(map(repr, self)) or 'none'}.")
        return self._series[name][column].tolist()

    def __getitem__(self, name: str) -> list[float]:
        return self._column(name, "values")

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        counts = ((name, series["values"]) for name, series in self._series.items())
        return (
            f"History({', '.join(f'{name!r}: {len(values)} values, last {values[-1]:.4g}' for name, values in counts)})"
        )

    def __str__(self) -> str:
        return text_table(*self._overview())

    def _repr_html_(self) -> str:
        return html_table(*self._overview())

    def _overview(self) -> tuple[list[str], list[list[str]]]:
        rows = []
        for name, values in self.items():
            numbers = [value for value in values if not math.isnan(value)] or values
            shown = (values[0], values[-1], min(numbers), max(numbers))
            rows.append([name, str(len(values)), *(f"{value:.4g}" for value in shown)])
        return ["name", "values", "first", "last", "min", "max"], rows

    def plot(self, *names: str, skip: int = 0, log: bool = False) -> Any:
        """Return a matplotlib figure with a panel for each quantity, which all Epochs share.

        Args:
            names: What to draw: ``"valid/loss"``, or ``"loss"`` for that of every Epoch. By default, everything.
            skip: How many first epochs to leave out, so that their large values do not flatten the rest.
            log: Use a logarithmic scale for the values.
        """
        return figure_of({"": self}, names, skip, log)

    def epochs(self, name: str) -> list[int]:
        """The round, from 0, in which each value of ``name`` was logged."""
        return self._column(name, "epochs")

    def steps(self, name: str) -> list[int]:
        """The number of training batches that were finished when each value of ``name`` was logged."""
        return self._column(name, "steps")

    def best(self, name: str, mode: Literal["min", "max"] = "min") -> tuple[int, float]:
        """The ``(epoch, value)`` of the first least (``"min"``) or greatest (``"max"``) value. NaN is never best."""
        choose = min if one_of("mode", mode, "min", "max") == "min" else max
        points = [point for point in zip(self.epochs(name), self[name]) if not math.isnan(point[1])]
        if not points:
            raise ValueError(f"Every value of {name!r} is NaN, so none is best.")
        return choose(points, key=lambda point: point[1])

    def _rows(self) -> Iterator[tuple[str, int, int, float]]:
        for name, series in self._series.items():
            for epoch, step, value in zip(series["epochs"], series["steps"], series["values"]):
                yield name, epoch, step, value

    def to_csv(self, path: PathLike) -> None:
        """Write one row ``name,epoch,step,value`` for each value."""
        with atomic(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
            rows = csv.writer(file)
            rows.writerow(COLUMNS)
            rows.writerows((csv_text(name), *numbers) for name, *numbers in self._rows())

    def to_pandas(self) -> Any:
        """A DataFrame with one row for each value, and the columns ``name``, ``epoch``, ``step`` and ``value``."""
        return require("pandas", "pandas", "History.to_pandas").DataFrame(list(self._rows()), columns=list(COLUMNS))


class Recorder:
    """Fills a History, which its users only read."""

    def __init__(self) -> None:
        self.history = History()

    def record(self, record: Record) -> None:
        if record.kind == "scalar":
            series = self.history._series.get(record.name)
            if series is None:
                series = self.history._series[record.name] = {column: array(code) for column, code in _TYPES.items()}
            series["values"].append(record.value)
            series["epochs"].append(record.epoch)
            series["steps"].append(record.step)

    def lengths(self) -> dict[str, int]:
        return {name: len(series["values"]) for name, series in self.history._series.items()}

    def cut(self, lengths: Mapping[str, int]) -> None:
        """Drop what was recorded since ``lengths``."""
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

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history._series = {
            name: {column: array(code, series[column].numpy().tobytes()) for column, code in _TYPES.items()}
            for name, series in state.items()
        }
