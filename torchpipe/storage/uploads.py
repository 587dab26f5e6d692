"""Uploads that run beside training, and are tried again when they fail."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torchpipe.storage.remote import mirror_of
from torchpipe.utils.errors import CheckpointError, warn

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
LAST_TRIES = 3

Job = Callable[[], None]


class Refused(CheckpointError):
    """An upload that must not be tried again."""


class Uploads:
    """One run's uploads. A job brings one URL up to date, so a later job for that URL replaces one that still waits."""

    def __init__(self) -> None:
        self._worker: _Worker | None = None
        self._left_over: dict[str, Job] = {}
        self._last: set[str] = set()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Run jobs in a thread for the block. ``finish`` waits for them, and those that are left wait for next time."""
        worker = self._worker = _Worker(self._last)
        try:
            while self._left_over:
                worker.add(*self._left_over.popitem())
            yield
        finally:
            self._worker = None
            self._left_over = worker.cancel()

    def add(self, url: str, job: Job, last: bool = False) -> None:
        """Outside ``in_background`` the job runs at once. ``last`` puts it behind those of other URLs."""
        if last:
            self._last.add(url)
        if self._worker is None:
            job()
            return
        self._worker.add(url, job)

    def unfinished(self) -> list[Job]:
        return [] if self._worker is None else self._worker.unfinished()

    def report(self) -> None:
        """Tell of what has failed, in the thread that trains: once for each spell of failures."""
        if self._worker is None:
            return
        for url, error in self._worker.news():
            if isinstance(error, Refused):
                raise error
            warn(f"An upload to {url} failed, and is tried again while the run goes on: {error!r}")

    def finish(self) -> None:
        """Wait until all is uploaded, or raise."""
        if self._worker is None:
            return
        for url, error in self._worker.finish().items():
            if isinstance(error, Refused):
                raise error
            raise CheckpointError(
                f"The upload to {url} failed {LAST_TRIES} more times at the end of the run: {error!r}. What it "
                f"lacks is kept in {mirror_of(url)}. Once the store answers, call run() again, or restart on this "
                "machine with resume=True."
            ) from error
        self.report()


class _Worker:
    """The thread, and what it shares with the one that trains."""

    def __init__(self, last: set[str]) -> None:
        self._last = last
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._waiting: dict[str, Job] = {}
        self._running: dict[str, Job] = {}
        self._failing: dict[str, Exception] = {}
        self._news: list[tuple[str, Exception]] = []
        self._is_ending = False
        self._is_cancelled = False

    def add(self, url: str, job: Job) -> None:
        with self._changed:
            self._waiting[url] = job
            if self._thread is None:
                # A daemon, so that a second Ctrl-C ends the process although an upload hangs.
                self._thread = threading.Thread(target=self._work, name="torchpipe-upload", daemon=True)
                self._thread.start()

    def unfinished(self) -> list[Job]:
        with self._changed:
            return [*self._running.values(), *self._waiting.values()]

    def news(self) -> list[tuple[str, Exception]]:
        with self._changed:
            news = self._news
            self._news = []
            return news

    def finish(self) -> dict[str, Exception]:
        """Wait for the last tries, and return what still fails."""
        with self._changed:
            self._is_ending = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._thread is None)
            return dict(self._failing)

    def cancel(self) -> dict[str, Job]:
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
            return self._running | self._waiting

    def _work(self) -> None:
        wait = FIRST_WAIT_SECONDS
        tries_left = LAST_TRIES
        while self._take(tries_left):
            is_last_try = self._is_ending
            if self._run_taken():
                wait = FIRST_WAIT_SECONDS
                continue
            tries_left -= is_last_try
            if tries_left:
                self._pause(FIRST_WAIT_SECONDS if is_last_try else wait, is_last_try)
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)

    def _take(self, tries_left: int) -> bool:
        with self._changed:
            if self._is_cancelled or not self._waiting or not tries_left:
                self._thread = None
                self._changed.notify_all()
                return False
            self._running = dict(sorted(self._waiting.items(), key=lambda pair: pair[0] in self._last))
            self._waiting = {}
            return True

    def _run_taken(self) -> bool:
        """Says whether no job has to be tried again."""
        again = {}
        for url, job in self._running.items():
            try:
                job()
            except Exception as error:
                self._note_failure(url, error)
                if not isinstance(error, Refused):
                    again[url] = job
            else:
                self._failing.pop(url, None)
        with self._changed:
            self._waiting = again | self._waiting
            self._running = {}
        return not again

    def _note_failure(self, url: str, error: Exception) -> None:
        with self._changed:
            if url not in self._failing or isinstance(error, Refused):
                self._news.append((url, error))
            self._failing[url] = error

    def _pause(self, seconds: float, was_ending: bool) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_cancelled or self._is_ending != was_ending, seconds)
