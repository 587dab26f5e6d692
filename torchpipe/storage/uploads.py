"""Uploading in a background thread, with retries."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchpipe.storage.remote import mirror_of
from torchpipe.utils.errors import CheckpointError, warn

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
FINAL_TRIES = 3

Job = Callable[[], None]


class UploadRefused(CheckpointError):
    """An upload that must not be retried."""


class _Queued(NamedTuple):
    job: Job
    is_last: bool


class Uploads:
    """The upload queue of one run. A job brings one URL up to date, so it replaces a waiting job for the same URL."""

    def __init__(self) -> None:
        self._worker: _Worker | None = None
        self._left_over: dict[str, _Queued] = {}

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Run jobs in a thread during the block. Jobs that are unfinished at its end are queued in the next block."""
        worker = self._worker = _Worker()
        try:
            worker.add(self._left_over)
            yield
        finally:
            with worker.changed:
                self._worker, self._left_over, worker.is_cancelled = None, dict(worker.jobs), True
                worker.changed.notify_all()

    def add(self, url: str, job: Job, last: bool = False) -> None:
        """Queue ``job``, or run it at once outside ``in_background``. ``last`` runs it after other URLs' jobs."""
        if self._worker is None:
            job()
        else:
            self._worker.add({url: _Queued(job, last)})

    def report(self) -> None:
        """Warn in the training thread, once for each series of failures. Raise if an upload was refused."""
        while self._worker is not None and self._worker.unreported:
            url, error = self._worker.unreported.pop(0)
            if isinstance(error, UploadRefused):
                raise error
            warn(f"An upload to {url} failed, and is tried again while training continues: {error!r}")

    def wait(self, seconds: float | None) -> bool:
        """Wait for the final tries, but no longer than ``seconds``. Returns whether they are over."""
        if (worker := self._worker) is None:
            return True
        with worker.changed:
            worker.is_finishing = True
            worker.changed.notify_all()
            return worker.changed.wait_for(lambda: not worker.is_busy, seconds)

    def finish(self) -> None:
        """Wait until everything is uploaded. Raise if an upload still fails."""
        self.wait(None)
        for url, error in () if self._worker is None else self._worker.failing.items():
            if isinstance(error, UploadRefused):
                raise error
            raise CheckpointError(
                f"The upload to {url} failed {FINAL_TRIES} more times at the end of the run: {error!r}. The missing "
                f"files are kept in {mirror_of(url)}. Once the URL can be reached, call run() again, or restart on "
                "this machine with resume=True."
            ) from error
        self.report()


class _Worker:
    """The upload thread of one block, which may outlive it in a call that hangs. A job stays until it is done."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.jobs: dict[str, _Queued] = {}
        self.failing: dict[str, Exception] = {}
        self.unreported: list[tuple[str, Exception]] = []
        self.is_busy = self.is_finishing = self.is_cancelled = False

    def add(self, jobs: dict[str, _Queued]) -> None:
        with self.changed:
            self.jobs |= jobs
            if self.jobs and not self.is_busy:
                # A daemon thread, so that a second Ctrl-C ends the process even if an upload hangs.
                threading.Thread(target=self._work, name="torchpipe-upload", daemon=True).start()
                self.is_busy = True

    def _work(self) -> None:
        """Retry with exponential backoff during training, and ``FINAL_TRIES`` more times once it is finishing."""
        wait, tries_left = FIRST_WAIT_SECONDS, FINAL_TRIES
        while True:
            with self.changed:
                if self.is_cancelled or not self.jobs or not tries_left:
                    self.is_busy = False
                    self.changed.notify_all()
                    return
                jobs, is_final = sorted(self.jobs.items(), key=lambda item: item[1].is_last), self.is_finishing
            are_done = [self._try(url, queued) for url, queued in jobs]
            if all(are_done):
                wait = FIRST_WAIT_SECONDS
            elif tries_left := tries_left - is_final:
                self._pause(FIRST_WAIT_SECONDS if is_final else wait, is_final)
                wait = min(2 * wait, LONGEST_WAIT_SECONDS)

    def _try(self, url: str, queued: _Queued) -> bool:
        """Returns whether the job needs no retry."""
        try:
            queued.job()
            self.failing.pop(url, None)
        except Exception as error:
            if url not in self.failing or isinstance(error, UploadRefused):
                self.unreported.append((url, error))
            self.failing[url] = error
            if not isinstance(error, UploadRefused):
                return False
        with self.changed:
            if self.jobs[url] is queued:
                del self.jobs[url]
        return True

    def _pause(self, seconds: float, was_finishing: bool) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.is_cancelled or self.is_finishing != was_finishing, seconds)
