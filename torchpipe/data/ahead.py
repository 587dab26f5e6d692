"""The ways to make batches, in order: when they are asked for, or ahead in threads. ``workers.py`` has the third."""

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


class Ahead:
    """Makes each batch in the calling thread, when it is asked for."""

    def map(self, maker: Any, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        """What ``maker`` makes of each job."""
        for job in jobs:  # with map(), a StopIteration in a transform would end the pass
            yield maker(job)

    def follow(self, data: Any, tell_epoch: Callable[[], bool]) -> None:
        """A pass begins, and must see ``data`` as it is now."""
        tell_epoch()

    def close(self) -> None:
        """Stop whatever no pass is using."""


class Threads(Ahead):
    """Threads that last for one call of ``map``."""

    def __init__(self, count: int, prefetch: int) -> None:
        self._count = count
        self._ahead = count * max(1, prefetch)

    def map(self, maker: Any, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        waiting = iter(jobs)
        if maker.suits_threads is None:
            yield from super().map(maker.try_threaded, itertools.islice(waiting, 1))
        if maker.suits_threads:
            yield from in_threads(functools.partial(maker, threaded=True), waiting, self._count, self._ahead)
        else:
            yield from super().map(maker, waiting)


def in_threads(fn: Callable[[Any], Any], jobs: Iterable[Any], count: int, ahead: int) -> Generator[Any, None, None]:
    """``map(fn, jobs)`` with up to ``ahead`` jobs begun early. ``jobs`` itself is read in the caller's thread.

    The threads are daemons. One of a ThreadPoolExecutor that hangs would keep the process from exiting.
    """
    todo: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
    begun: collections.deque[Future[Any]] = collections.deque()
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
                # The batches before the bad one still come first, as they would without reading ahead.
                future.set_exception(error)
                begun.append(future)
                break
            begun.append(future)
            if len(threads) < count:
                thread = threading.Thread(target=_work, args=(fn, todo), name="torchpipe-feed", daemon=True)
                thread.start()
                threads.append(thread)
            if len(begun) > ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        for future in begun:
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
