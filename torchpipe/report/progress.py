"""Progress displays: a bar for a terminal, and plain lines for a log file."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tqdm import tqdm

from torchpipe.core.context import Context, Run
from torchpipe.core.metrics_buffer import Record, split_layer
from torchpipe.utils.text import printable

LINE_SECONDS = 30.0


def in_terminal() -> bool:
    return bool(getattr(sys.stderr, "isatty", bool)())


def numbers_line(values: Mapping[str, Any]) -> str:
    """The numbers among ``values``, as ``name=value`` pairs. Those of single layers would crowd out the rest."""
    numbers = {name: value for name, value in values.items() if isinstance(value, float) and not split_layer(name)[1]}
    return "  ".join(f"{printable(name)}={value:.4g}" for name, value in numbers.items())


def clock(seconds: float, seconds_left: float | None) -> str:
    spent, left = (str(timedelta(seconds=round(each or 0))).removeprefix("0:") for each in (seconds, seconds_left))
    return f"{spent}, about {left} left" if seconds_left else spent


class Display:
    """The base class of progress displays. It tracks the run's position and latest values, and shows nothing."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.epochs = run.epoch_limit
        self.is_at_end = False
        self.latest: dict[str, float] = {}
        self.context: Context | None = None
        self.total: int | None = None

    def record(self, record: Record) -> None:
        if record.kind == "scalar":
            self.latest[record.name] = record.value

    def begin_pass(self, context: Context, total: int | None) -> None:
        """An iteration over ``total`` batches begins."""
        self.context, self.total = context, total

    def show(self) -> None:
        """Called about twice a second during an epoch, right after logged values were read."""

    def end_epoch(self, epoch: int, summaries: Mapping[str, Any]) -> None:
        """``epoch``, counted from 0, has ended."""

    def begin_end(self) -> None:
        """The last epoch has ended, and AtEnd is about to run."""
        self.is_at_end = True

    def close(self, outcome: str | None) -> None:
        """The run has ended. ``outcome`` says why, or is None if the run reached its planned end."""
        if outcome is not None:
            self.say(outcome)

    def say(self, line: str) -> None:
        """Show a message instead of any progress."""

    def batch_text(self, context: Context) -> str:
        return f"{context.name} batch {context.batch}" + ("" if self.total is None else f"/{self.total}")

    def title(self, epoch: int) -> str:
        if self.is_at_end:
            return "at the end"
        title = f"epoch {epoch + 1}" + ("" if self.epochs is None else f"/{self.epochs}")
        if self.run.update_limit is not None:
            title += f", update {max(self.run.updates.values(), default=0)}/{self.run.update_limit}"
        return title


class LineDisplay(Display):
    """For log files: one line per epoch, and further lines during a long epoch."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._epoch_began = self._last_line = time.monotonic()

    def show(self) -> None:
        if self.context is not None and time.monotonic() - self._last_line >= LINE_SECONDS:
            self.say(f"{self.title(self.context.epoch)}  {self.batch_text(self.context)}  {numbers_line(self.latest)}")

    def end_epoch(self, epoch: int, summaries: Mapping[str, Any]) -> None:
        self.say(f"{self.title(epoch)}  {time.monotonic() - self._epoch_began:.1f}s  {numbers_line(summaries)}")
        self._epoch_began = self._last_line

    def say(self, line: str) -> None:
        self._last_line = time.monotonic()
        print(printable(line).rstrip(), file=sys.stderr, flush=True)


class Tqdm(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the run


class BarDisplay(LineDisplay):
    """For terminals: one tqdm bar with the latest values, reused for training and evaluation."""

    _bar: Any = None

    def begin_pass(self, context: Context, total: int | None) -> None:
        super().begin_pass(context, total)
        if self._bar is None:
            # The short layout leaves room for values on a line of 80 columns.
            layout = "{desc} {n_fmt}/{total_fmt} |{bar:10}| {elapsed}<{remaining}{postfix}"
            self._bar = Tqdm(desc=self._heading(), total=total, dynamic_ncols=True, bar_format=layout, miniters=0)
        self._bar.total = total
        self._label()
        self._bar.reset()

    def show(self) -> None:
        if self.context is not None:
            self._label()
            self._bar.update(self.context.batch - self._bar.n)

    def end_epoch(self, epoch: int, summaries: Mapping[str, Any]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(numbers_line(self.latest), refresh=False)
            self._bar.update((self.total or self._bar.n) - self._bar.n)

    def _heading(self) -> str:
        return "" if self.context is None else printable(f"{self.title(self.context.epoch)} {self.context.name}")

    def _label(self) -> None:
        self._bar.set_description_str(self._heading(), refresh=False)
        self._bar.set_postfix_str(numbers_line(self.latest), refresh=False)

    def close(self, outcome: str | None) -> None:
        if self._bar is not None:
            self._bar.close()
        super().close(outcome)
