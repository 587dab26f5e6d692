"""Sending a run's logged values to the loggers, the progress display and the text log."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchpipe.core.context import Run, Scope
from torchpipe.core.metrics_buffer import MetricsBuffer, Record
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import Totals
from torchpipe.loggers import media
from torchpipe.loggers.base import Logger, Status
from torchpipe.report.history import History
from torchpipe.report.notebook import NotebookDisplay, in_notebook
from torchpipe.report.progress import BarDisplay, Display, LineDisplay, in_terminal, numbers_line
from torchpipe.storage.run_files import new_id
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.modules import learning_rates
from torchpipe.utils.redaction import redact, redacting_errors

REFRESH_SECONDS = 0.5
FLUSH_SECONDS = 5.0


def display_for(run: Run, history: History) -> Display:
    """The progress display for this process: for a notebook, a terminal or a log file."""
    if in_notebook():
        return NotebookDisplay(run, history)
    return BarDisplay(run) if in_terminal() else LineDisplay(run)


class GuardedLogger:
    """Wraps a logger. A failure to open is an error. After that, the first failure of each method is only a warning."""

    def __init__(self, logger: Logger) -> None:
        self.logger = logger
        self._warned: set[str] = set()

    def open(self, run_id: str, step: int) -> None:
        try:
            with redacting_errors():
                self.logger.identify(run_id)
                self.logger.open(step)
        except Exception as error:
            raise PipelineError(
                f"The logger {type(self.logger).__name__} could not be opened, so nothing was trained: {error!r}.",
                "Repair it, or take it out of loggers=.",
            ) from error

    def call(self, method: str, *args: Any) -> None:
        try:
            getattr(self.logger, method)(*args)
        except Exception as error:
            self._warn_once(method, error)

    def record(self, record: Record) -> None:
        """Convert a logged value, and pass it to the logger's method for its kind."""
        name, value, kind, step, epoch = record
        method = "image" if kind == "figure" else kind
        # Preparing a value may copy it from the device, which is a waste for a logger that would drop it.
        if method is None or getattr(type(self.logger), method) is getattr(Logger, method):
            return
        try:
            prepared = media.PREPARE[kind](value)
            if prepared is not None:
                getattr(self.logger, method)(name, prepared, step, epoch)
        except Exception as error:
            self._warn_once(f"{method}({name!r})", error)

    def _warn_once(self, what: str, error: Exception) -> None:
        method = what.partition("(")[0]
        if method not in self._warned:
            self._warned.add(method)
            warn(f"The logger {type(self.logger).__name__} failed in {what}, and the run continues: {error!r}")


class Outputs:
    """The loggers, the progress display and the text log of a run. Outside ``opened`` there are none.

    Attributes:
        next_refresh: The ``time.monotonic()`` at which buffered values are next read from the device.
        is_interrupted: Whether a signal has ended this call of ``run``.
        rates: Buffers the learning rates, so that a tensor learning rate causes no device sync per step.
    """

    def __init__(self, run: Run, history: History) -> None:
        self._run = run
        self._history = history
        self.progress = Display(run)
        self.is_interrupted = False
        self.rates = MetricsBuffer(warns=False)
        self._fallback_id = new_id()  # the run id if there is no run folder to store one
        self._loggers: list[GuardedLogger] = []
        self._write_log: Callable[[str], None] | None = None
        self.next_refresh = self._next_flush = 0.0

    @contextlib.contextmanager
    def opened(
        self,
        loggers: list[GuardedLogger],
        display: Display | None,
        note: Callable[[str], None] | None,
        changing_files: Sequence[Path] = (),
    ) -> Iterator[None]:
        """Open the loggers and the display for one call of ``run``.

        ``note`` takes the lines of the text log. The loggers get ``changing_files`` again at the end.
        """
        run = self._run
        self._loggers = []
        self._write_log = note
        self.progress = display or Display(run)
        self.is_interrupted = False
        self.next_refresh = time.monotonic() + REFRESH_SECONDS
        self._next_flush = time.monotonic() + FLUSH_SECONDS
        try:
            for logger in loggers:
                logger.open((run.files.folder and run.files.run_id) or self._fallback_id, run.axis)
                self._loggers.append(logger)
                if run.axis and run.files.folder is not None:
                    logger.call("_catch_up", run.files.folder)
            yield
        except BaseException as error:
            self._close(*self._outcome(error), changing_files)
            raise
        self._close(*self._outcome(None), changing_files)

    def _outcome(self, error: BaseException | None) -> tuple[Status, str | None]:
        """How the run ended, and why. The reason is None if the run reached its planned end."""
        run = self._run
        if isinstance(error, KeyboardInterrupt) or (error is None and self.is_interrupted):
            return "interrupted", f"interrupted at step {run.step}"
        if error is not None and not run.diverged:
            return "failed", f"failed at step {run.step}: {type(error).__name__}"
        if run.stop_reason is None:
            return "finished", None
        return "diverged" if run.diverged else "stopped", run.stop_reason

    def _close(self, status: Status, reason: str | None, changing_files: Sequence[Path]) -> None:
        line = redact(reason or "the planned end is reached")
        try:
            if self._write_log is not None:
                self._write_log(line)
            if self.progress.context is None and status in ("finished", "stopped", "diverged"):
                self.progress.say(self._why_idle())
            else:
                self.progress.close(reason)
        finally:
            self.call_loggers("ended", status, line)
            for path in changing_files:
                self.call_loggers("file", path)
            self.call_loggers("close")
            self._loggers = []
            self._write_log = None
            self.progress = Display(self._run)

    def _why_idle(self) -> str:
        run = self._run
        if run.stop_reason is not None:
            return f"Nothing was trained: this run has stopped ({run.stop_reason}). To train on, build a new Loop."
        return f"Nothing was trained: this run has reached its end, at epoch {run.epoch}. To go on, loop.run(more=1)."

    def record(self, record: Record) -> None:
        self.progress.record(record)
        for logger in self._loggers:
            logger.record(record)

    def refresh(self) -> None:
        """Read the buffered values and update the display. Every few seconds, also flush the loggers."""
        self._run.metrics_buffer.flush()
        self.rates.flush()
        self.progress.show()
        if time.monotonic() >= self._next_flush:
            self.call_loggers("flush")
            self._next_flush = time.monotonic() + FLUSH_SECONDS
        self.next_refresh = time.monotonic() + REFRESH_SECONDS

    def flush(self) -> None:
        """Read the buffered values and flush the loggers."""
        self._run.metrics_buffer.flush()
        self.rates.flush()
        self.call_loggers("flush")

    def call_loggers(self, method: str, *args: Any) -> None:
        for logger in self._loggers:
            logger.call(method, *args)

    def log_learning_rates(self, plan: Plan) -> None:
        if self._run.metrics_buffer.repeats[None, self._run.axis, self._run.epoch]:
            return  # this batch has been undone, and runs again
        optimizers = dict.fromkeys(optimizer for update in plan.updates for optimizer in update.optimizers())
        rates = [rate for optimizer in optimizers for rate in learning_rates(optimizer)]
        for index, rate in enumerate(rates):
            if rate is not None:
                name = "lr" if len(rates) == 1 else f"lr/{index}"
                self._log_automatic(plan.scope, name, rate)
                record = Record(name, rate, "scalar", self._run.axis, self._run.epoch)
                self.rates.add(record, plan.scope.name, summary={})

    def end_pass(self, scope: Scope, totals: Totals, seconds: float) -> None:
        """Log the throughput of one iteration over the data."""
        self.rates.flush()
        seconds = max(seconds, 1e-9)
        self._log_automatic(scope, "samples_per_second", totals.samples / seconds)
        if totals.tokens > totals.samples:  # otherwise size= counts samples, not tokens
            self._log_automatic(scope, "tokens_per_second", totals.tokens / seconds)
        if self._run.skipped and scope.training:
            self._log_automatic(scope, "skipped_updates", self._run.skipped)

    def _log_automatic(self, scope: Scope, name: str, value: Any) -> None:
        """Log a number that no Log operator asked for. It goes to the loggers, but not to the History."""
        if f"{scope.name}/{name}" in self._history._series:  # the user logs under this name
            return
        for logger in self._loggers:
            logger.record(Record(f"{scope.name}/{name}", value, "scalar", self._run.axis, self._run.epoch))

    def end_epoch(self, summaries: Mapping[str, Any]) -> None:
        """Report the end of the current epoch, or of AtEnd."""
        run = self._run
        self.progress.end_epoch(run.epoch, summaries)
        if self._write_log is not None:
            what = "AtEnd" if self.progress.is_at_end else f"epoch {run.epoch + 1}"
            self._write_log(f"{what} is over, at step {run.step}: {numbers_line(summaries)}")
