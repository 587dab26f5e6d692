"""Uploading in a background thread, with retries."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torchpipe.storage.remote import mirror_of
from torchpipe.utils.errors import CheckpointError, warn

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
FINAL_TRIES = 3

Job = Callable[[], None]


class UploadRefused(CheckpointError):
    """An upload that must not be retried."""


class Uploads:
    """The upload queue of one run. A job brings one URL up to date, so it replaces a waiting job for the same URL."""

    def __init__(self) -> None:
        self._worker: _UploadWorker | None = None
        self._left_over: dict[str, Job] = {}
        self._last_urls: set[str] = set()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Run jobs in a thread during the block. Jobs that are unfinished at its end are queued in the next block."""
        worker = self._worker = _UploadWorker(self._last_urls)
        try:
            while self._left_over:
                worker.add(*self._left_over.popitem())
            yield
        finally:
            self._worker = None
            self._left_over = worker.cancel()

    def add(self, url: str, job: Job, last: bool = False) -> None:
        """Queue ``job``, or run it at once outside ``in_background``. ``last`` runs it after other URLs' jobs."""
        if last:
            self._last_urls.add(url)
        if self._worker is None:
            job()
        else:
            self._worker.add(url, job)

    def report(self) -> None:
        """Warn in the training thread, once for each series of failures. Raise if an upload was refused."""
        for url, error in () if self._worker is None else self._worker.take_new_failures():
            if isinstance(error, UploadRefused):
                raise error
            warn(f"An upload to {url} failed, and is tried again while training continues: {error!r}")

    def wait(self, seconds: float) -> bool:
        """Wait for the final tries, but no longer than ``seconds``. Returns whether they are over."""
        return self._worker is None or self._worker.finish(seconds) is not None

    def finish(self) -> None:
        """Wait until everything is uploaded. Raise if an upload still fails."""
        for url, error in () if self._worker is None else (self._worker.finish() or {}).items():
            if isinstance(error, UploadRefused):
                raise error
            raise CheckpointError(
                f"The upload to {url} failed {FINAL_TRIES} more times at the end of the run: {error!r}. The missing "
                f"files are kept in {mirror_of(url)}. Once the URL can be reached, call run() again, or restart on "
                "this machine with resume=True."
            ) from error
        self.report()


class _UploadWorker:
    """The upload thread, and the state that it shares with the training thread."""

    def __init__(self, last_urls: set[str]) -> None:
        self._last_urls = last_urls
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._waiting: dict[str, Job] = {}
        self._running: dict[str, Job] = {}
        self._failing: dict[str, Exception] = {}
        self._new_failures: list[tuple[str, Exception]] = []
        self._is_finishing = False
        self._is_cancelled = False

    def add(self, url: str, job: Job) -> None:
        with self._changed:
            self._waiting[url] = job
            if self._thread is None:
                # A daemon thread, so that a second Ctrl-C ends the process even if an upload hangs.
                self._thread = threading.Thread(target=self._work, name="torchpipe-upload", daemon=True)
                self._thread.start()

    def take_new_failures(self) -> list[tuple[str, Exception]]:
        with self._changed:
            failures, self._new_failures = self._new_failures, []
            return failures

    def finish(self, seconds: float | None = None) -> dict[str, Exception] | None:
        """Wait for the final tries, and return the error of each URL that still fails. None if the time is up."""
        with self._changed:
            self._is_finishing = True
            self._changed.notify_all()
            return dict(self._failing) if self._changed.wait_for(lambda: self._thread is None, seconds) else None

    def cancel(self) -> dict[str, Job]:
        """Start no more jobs, and return the unfinished ones."""
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
            return self._running | self._waiting

    def _work(self) -> None:
        """Retry with exponential backoff during training, and ``FINAL_TRIES`` more times once ``finish`` is called."""
        wait = FIRST_WAIT_SECONDS
        tries_left = FINAL_TRIES
        while self._take_jobs(tries_left):
            is_final = self._is_finishing
            if self._run_jobs():
                wait = FIRST_WAIT_SECONDS
                continue
            tries_left -= is_final
            if tries_left:
                self._pause(FIRST_WAIT_SECONDS if is_final else wait, is_final)
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)

    def _take_jobs(self, tries_left: int) -> bool:
        """Move the waiting jobs to ``_running``. Returns False if the thread should end instead."""
        with self._changed:
            if self._is_cancelled or not self._waiting or not tries_left:
                self._thread = None
                self._changed.notify_all()
                return False
            self._running = dict(sorted(self._waiting.items(), key=lambda item: item[0] in self._last_urls))
            self._waiting = {}
            return True

    def _run_jobs(self) -> bool:
        """Returns whether no job needs a retry."""
        retries = {}
        for url, job in self._running.items():
            try:
                job()
                self._failing.pop(url, None)
            except Exception as error:
                with self._changed:
                    if url not in self._failing or isinstance(error, UploadRefused):
                        self._new_failures.append((url, error))
                    self._failing[url] = error
                if not isinstance(error, UploadRefused):
                    retries[url] = job
        with self._changed:
            self._waiting = retries | self._waiting
            self._running = {}
        return not retries

    def _pause(self, seconds: float, was_finishing: bool) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_cancelled or self._is_finishing != was_finishing, seconds)
