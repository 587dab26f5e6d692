"""The one progress display of a sweep: for a notebook, a terminal or a log file."""

import sys
import time
from collections.abc import Callable
from typing import Any

from torchpipe.loggers.base import Logger
from torchpipe.report import notebook, progress
from torchpipe.report.history import History
from torchpipe.utils.text import html_text, printable


class _EpochWatcher(Logger):
    def __init__(self, show: Callable[[int], None]) -> None:
        self._show = show

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._show(epoch)


class SweepProgress:
    """Counts the members that have ended, and tells of the latest one.

    Attributes:
        logger: A logger for a member that runs in this process, through which the display learns of its epochs.
    """

    def __init__(self, total: int, is_shown: bool) -> None:
        self._total = total
        self._is_shown = is_shown
        self._in_notebook = notebook.in_notebook()
        self._in_log = not self._in_notebook and not progress.in_terminal()
        self._ended = self._failed = 0
        self._member = self._latest = ""
        self._began = time.monotonic()
        self._next_update = self._began + (progress.LINE_SECONDS if self._in_log else 0)
        self._handle: Any = None
        self.logger = _EpochWatcher(self._show_epoch) if is_shown else None

    def begin_member(self, title: str) -> None:
        self._member = self._latest = title
        self.show()

    def _show_epoch(self, epoch: int) -> None:
        self._latest = f"{self._member}: epoch {epoch + 1}"
        self.show()

    def end_member(self, title: str, outcome: History | Exception) -> None:
        self._ended += 1
        if isinstance(outcome, Exception):
            self._failed += 1
            self._latest = f"{title}: failed with {type(outcome).__name__}"
        else:
            self._latest = f"{title}: {progress.numbers_line({name: outcome.last(name) for name in outcome})}"
        self.show(now=self._in_log)

    def close(self) -> None:
        if self._handle is None:
            return
        self._latest = ""
        self.show(now=True)
        if not self._in_notebook:
            self._handle.close()

    def show(self, now: bool = False) -> None:
        if not self._is_shown or not (now or time.monotonic() >= self._next_update):
            return
        self._next_update = time.monotonic() + (progress.LINE_SECONDS if self._in_log else notebook.UPDATE_SECONDS)
        title = f"{self._ended}/{self._total} runs" + (f", {self._failed} failed" if self._failed else "")
        seconds, latest = time.monotonic() - self._began, printable(self._latest)
        clock = progress.clock(seconds, seconds * (self._total / self._ended - 1) if self._ended else None)
        if self._in_log:
            print(f"{title}  {clock}  {latest}".rstrip(), file=sys.stderr, flush=True)
        elif self._in_notebook:
            bar = notebook.bar(self._ended / self._total)
            html = f'<div><b>{title}</b> · {clock}{bar}<div style="opacity:.7">{html_text(latest)}</div></div>'
            self._handle = notebook.publish(self._handle, html, f"{title} · {clock}")
        else:
            if self._handle is None:
                self._handle = progress.Tqdm(total=self._total, dynamic_ncols=True, bar_format="|{bar:10}| {desc}")
            self._handle.n = self._ended
            self._handle.set_description_str(f"{title}  {clock}  {latest}")
