"""Where a run's values go while it runs: the loggers, the display and the text log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchpipe.core.context import Run, Scope
from torchpipe.core.metrics_buffer import MetricsBuffer, Record
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import Totals
from torchpipe.loggers.base import GuardedLogger, Status
from torchpipe.report.history import History
from torchpipe.report.notebook import Live, in_notebook
from torchpipe.report.progress import Bar, Lines, Progress, numbers_line
from torchpipe.storage.run_files import new_mark
from torchpipe.utils.modules import learning_rates
from torchpipe.utils.redaction import redact

REFRESH_SECONDS = 0.5
FLUSH_SECONDS = 5.0


def display_for(run: Run, history: History) -> Progress:
    """The display that suits where this process runs."""
    if in_notebook():
        return Live(run, history)
    in_terminal = getattr(sys.stderr, "isatty", bool)()
    return Bar(run) if in_terminal else Lines(run)


class Outputs:
    """Shows and records nothing, except within ``opened``.

    Attributes:
        next_refresh: When logged values are next read, on the monotonic clock.
        is_interrupted: A signal has ended this call of ``run``.
        rates: The learning rates. One that is a tensor waits on its device, as a logged value does.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.progress = Progress(run)
        self.is_interrupted = False
        self.rates = MetricsBuffer(warns=False)
        self._id = new_mark()  # for a run that has no folder to remember one
        self._loggers: list[GuardedLogger] = []
        self._note: Callable[[str], None] | None = None
        self.next_refresh = self._next_flush = 0.0

    @contextlib.contextmanager
    def opened(
        self,
        loggers: list[GuardedLogger],
        display: Progress | None,
        note: Callable[[str], None] | None,
        changing_files: Sequence[Path] = (),
    ) -> Iterator[None]:
        """Use these for one call of ``run``.

        ``note`` takes the lines of the text log. The loggers get ``changing_files`` again at the end.
        """
        run = self._run
        self._loggers = []
        self._note = note
        self.progress = display or Progress(run)
        self.is_interrupted = False
        self.next_refresh = time.monotonic() + REFRESH_SECONDS
        self._next_flush = time.monotonic() + FLUSH_SECONDS
        try:
            for logger in loggers:
                logger.open((run.files.folder and run.files.mark) or self._id, run.axis)
                self._loggers.append(logger)
            yield
        except BaseException as error:
            self._close(*self._outcome(error), changing_files)
            raise
        self._close(*self._outcome(None), changing_files)

    def _outcome(self, error: BaseException | None) -> tuple[Status, str | None]:
        """How the run ended, and why unless it came to its planned end."""
        run = self._run
        if isinstance(error, KeyboardInterrupt) or (error is None and self.is_interrupted):
            return "interrupted", f"interrupted at step {run.step}"
        if error is not None:
            return "failed", f"failed at step {run.step}: {type(error).__name__}"
        if run.stop_reason is None:
            return "finished", None
        return "diverged" if run.diverged else "stopped", run.stop_reason

    def _close(self, status: Status, reason: str | None, changing_files: Sequence[Path]) -> None:
        line = redact(reason or "the planned end is reached")
        try:
            if self._note is not None:
                self._note(line)
            is_idle = self.progress.where is None and status in ("finished", "stopped", "diverged")
            if is_idle:
                self.progress.say(self._why_idle())
            else:
                self.progress.close(reason)
        finally:
            self.tell_loggers("ended", status, line)
            for path in changing_files:
                self.tell_loggers("file", path)
            self.tell_loggers("close")
            self._loggers = []
            self._note = None
            self.progress = Progress(self._run)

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
        self._run.metrics_buffer.flush()
        self.rates.flush()
        self.progress.show()
        if time.monotonic() >= self._next_flush:
            self.tell_loggers("flush")
            self._next_flush = time.monotonic() + FLUSH_SECONDS
        self.next_refresh = time.monotonic() + REFRESH_SECONDS

    def flush(self) -> None:
        self._run.metrics_buffer.flush()
        self.rates.flush()
        self.tell_loggers("flush")

    def tell_loggers(self, method: str, *args: Any) -> None:
        for logger in self._loggers:
            logger.call(method, *args)

    def log_learning_rates(self, plan: Plan) -> None:
        optimizers = dict.fromkeys(optimizer for update in plan.updates for optimizer in update.optimizers())
        rates = [rate for optimizer in optimizers for rate in learning_rates(optimizer)]
        for index, rate in enumerate(rates):
            if rate is not None:
                name = "lr" if len(rates) == 1 else f"lr/{index}"
                self._log_unasked(plan.scope, name, rate)
                record = Record(name, rate, "scalar", self._run.axis, self._run.epoch)
                self.rates.add(record, plan.scope.name, summary={})

    def end_pass(self, scope: Scope, totals: Totals, seconds: float) -> None:
        self.rates.flush()
        seconds = max(seconds, 1e-9)
        self._log_unasked(scope, "samples_per_second", totals.samples / seconds)
        if totals.tokens > totals.samples:  # or else size= counts the samples
            self._log_unasked(scope, "tokens_per_second", totals.tokens / seconds)
        if self._run.skipped and scope.training:
            self._log_unasked(scope, "skipped_updates", self._run.skipped)

    def _log_unasked(self, scope: Scope, name: str, value: Any) -> None:
        """Send a number to the loggers only."""
        for logger in self._loggers:
            logger.record(Record(f"{scope.name}/{name}", value, "scalar", self._run.axis, self._run.epoch))

    def end_round(self, summaries: Mapping[str, Any]) -> None:
        """The round that the run is in, or AtEnd, is over."""
        run = self._run
        self.progress.end_round(run.epoch, summaries)
        if self._note is not None:
            what = "AtEnd" if self.progress.is_at_end else f"epoch {run.epoch + 1}"
            self._note(f"{what} is over, at step {run.step}: {numbers_line(summaries)}")
