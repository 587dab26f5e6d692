"""Running a Fetcher on a sequence of jobs, in the calling thread or in threads. ``workers.py`` uses processes."""

import collections
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any

_GRACE_SECONDS = 0.5


class FetchExecutor:
    """Fetches each batch in the calling thread, when it is asked for."""

    def map(self, fetcher: Any, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        """Yield the result of ``fetcher`` for each job, in order."""
        for job in jobs:  # with map(), a StopIteration in a transform would end the pass
            yield fetcher(job)

    def refresh(self, data: Any, set_epoch: Callable[[], bool]) -> None:
        """Before a pass: call ``set_epoch``, and make sure that fetching sees ``data`` as it is now."""
        set_epoch()

    def close(self) -> None:
        """Stop the workers that no pass is using."""


class ThreadExecutor(FetchExecutor):
    """Prefetches in threads, which last for one call of ``map``."""

    def __init__(self, count: int, prefetch: int) -> None:
        self._count = count
        self._ahead = count * max(1, prefetch)

    def map(self, fetcher: Any, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        waiting = iter(jobs)
        if fetcher.is_thread_safe is None:
            yield from super().map(fetcher.probe_threads, itertools.islice(waiting, 1))
        if fetcher.is_thread_safe:
            yield from in_threads(functools.partial(fetcher, threaded=True), waiting, self._count, self._ahead)
        else:
            yield from super().map(fetcher, waiting)


def in_threads(fn: Callable[[Any], Any], jobs: Iterable[Any], count: int, ahead: int) -> Generator[Any, None, None]:
    """``map(fn, jobs)`` in ``count`` threads, up to ``ahead`` jobs early. ``jobs`` is read in the calling thread.

    These are daemon threads, because a hung thread of a ThreadPoolExecutor would keep the process from exiting.
    """
    todo: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
    pending: collections.deque[Future[Any]] = collections.deque()
    threads: list[threading.Thread] = []
    waiting = iter(jobs)
    try:
        while True:
            future: Future[Any] = Future()
            try:
                todo.put((future, next(waiting)))
            except StopIteration:
                break
            except Exception as error:
                # The batches before the failing job still come first, as they would without prefetching.
                future.set_exception(error)
                pending.append(future)
                break
            pending.append(future)
            if len(threads) < count:
                thread = threading.Thread(target=_work, args=(fn, todo), name="torchpipe-feed", daemon=True)
                thread.start()
                threads.append(thread)
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        for _ in threads:
            todo.put(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():  # the garbage collector runs in any thread
                thread.join(max(0, deadline - time.monotonic()))


def _work(fn: Callable[[Any], Any], todo: queue.SimpleQueue[tuple[Future[Any], Any] | None]) -> None:
    for future, job in iter(todo.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(fn(job))
            except BaseException as error:
                future.set_exception(error)
