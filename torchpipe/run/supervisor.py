"""What happens between batches: signals, checkpoints, reading logged values, and showing progress."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torchpipe.core import ranks
from torchpipe.core.context import Context, Run
from torchpipe.core.logbook import Record
from torchpipe.loggers.base import Guarded
from torchpipe.run.progress import Progress

LOOK_SECONDS = 0.5
FLUSH_SECONDS = 5.0


class Interrupted(BaseException):
    """Unwinds a pass from a clean point, for the Loop to checkpoint."""


class Supervisor:
    """The one thing that a pass knows of its Loop."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.signal = 0
        self.progress = Progress()
        self.loggers: list[Guarded] = []
        self._checkpoint: Callable[[], None] = lambda: None
        self._every: int | timedelta | None = None
        self._next_step = self._next_time = math.inf
        self._next_look = self._next_flush = 0.0
        self._agreed_signal, self._agreed_timer = 0, False
        self._alone = True

    def begin(self, checkpoint: Callable[[], None], every: int | timedelta | None) -> None:
        self._agreed_signal = 0
        self._checkpoint, self._every, self._alone = checkpoint, every, ranks.world_size() == 1
        self._next_look, self._next_flush = time.monotonic() + LOOK_SECONDS, time.monotonic() + FLUSH_SECONDS
        self.saved()

    def saved(self) -> None:
        """Plan the next checkpoint."""
        self._agreed_timer = False
        if isinstance(self._every, timedelta):
            self._next_time = time.monotonic() + self._every.total_seconds()
        elif self._every is not None:
            self._next_step = (self.run.step // self._every + 1) * self._every

    def timer_is_due(self) -> bool:
        return time.monotonic() >= self._next_time

    def agreed(self, signal: int, timer_due: bool) -> None:
        """Take over what the ranks have agreed. No rank may act on its own signal or clock."""
        self._agreed_signal, self._agreed_timer = signal, timer_due
        self.signal = signal or self.signal

    def agree_on_stop(self) -> None:
        """Give all ranks the first one's reason to stop."""
        run = self.run
        reports = ranks.gather((run.stop_reason, run.diverged))
        run.diverged = any(diverged for _, diverged in reports)
        run.stop_reason = next((reason for reason, diverged in reports if reason and diverged == run.diverged), None)

    def wants_attention(self) -> bool:
        """Whether ``attend`` may have work. This runs before every batch."""
        now = time.monotonic()
        return bool(
            self.signal
            or now >= self._next_look
            or self.run.step >= self._next_step
            or now >= self._next_time
            or self._agreed_timer
        )

    def attend(self, where: Context, agreed: bool) -> None:
        """Do what is due at a clean point. ``agreed`` says that all ranks are at this one."""
        now = time.monotonic()
        if now >= self._next_look:
            self.run.logbook.flush()
            self.progress.show()
            if now >= self._next_flush:
                self.tell_loggers("flush")
                self._next_flush = now + FLUSH_SECONDS
            self._next_look = time.monotonic() + LOOK_SECONDS
        if self.run.diverged or not (self._alone or agreed):
            return
        if self.signal if self._alone else self._agreed_signal:
            raise Interrupted
        timer_due = self.timer_is_due() if self._alone else self._agreed_timer
        if where.training and (timer_due or self.run.step >= self._next_step):
            self._checkpoint()

    def end_stage(self) -> int:
        """Settle what a stage has logged and decided. Returns the signal to stop for, or 0."""
        self.run.logbook.flush()
        if self._alone:
            return self.signal
        self.agree_on_stop()
        self.agreed(max(ranks.gather(self.signal)), timer_due=False)
        return self._agreed_signal

    def log_unasked(self, where: Context, name: str, value: Any) -> None:
        """Send a number to the loggers only."""
        for logger in self.loggers:
            logger.record(Record(f"{where.name}/{name}", value, "scalar", self.run.axis, self.run.epoch))

    def record(self, record: Record) -> None:
        self.progress.record(record)
        for logger in self.loggers:
            logger.record(record)

    def tell_loggers(self, method: str, *args: Any) -> None:
        for logger in self.loggers:
            logger.call(method, *args)
