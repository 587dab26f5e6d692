"""Starting and stopping the workers of a DataLoader, which needs private parts of torch.

No private name is imported. If torch renames one, only the feature that uses it is lost.
"""

import contextlib
import copy
import functools
import multiprocessing.connection
import multiprocessing.util
import os
import select
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from torchpipe.data import held_state
from torchpipe.data.seeding import NO_RNGS, StateGroup, reseed_each
from torchpipe.utils.errors import warn
from torchpipe.utils.signals import unhandled_preemption_signals

_GRACE_SECONDS = 0.5
_WATCH_SECONDS = 0.1
_WORKER_ATTRIBUTES = ("_workers", "_index_queues")


def start(loader: DataLoader[Any], *, reseed: bool = True) -> Iterator[Any]:
    """``iter(loader)``, with workers that leave Ctrl-C, SIGTERM and SIGUSR1 to the main process.

    These signals reach a whole process group. If they killed the workers, torch would raise in the middle of
    whatever the main process is doing, before it could finish its update and save.

    With ``reseed``, each worker seeds a map-style dataset's own RNGs, unless ``worker_init_fn`` does.
    """
    # A subclass may hide torch's iterator inside one of its own, where `stop` could not reach the workers.
    if not loader.num_workers or not (type(loader).__iter__ is DataLoader.__iter__ or hasattr(loader, "state_dict")):
        return iter(loader)
    own = loader.worker_init_fn, loader.in_order
    collate = loader.collate_fn if reseed and not isinstance(loader.dataset, IterableDataset) else None
    # A resume can find its position only if the batches come in order.
    loader.worker_init_fn, loader.in_order = functools.partial(_init_worker, loader.worker_init_fn, collate), True
    try:
        iterator = iter(loader)
    except BaseException as error:
        # The workers that did start belong to an iterator that only the traceback refers to.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if _is_torchs(unfinished := frame.f_locals.get("self")):
                stop(unfinished)
        raise
    finally:
        loader.worker_init_fn, loader.in_order = own
    if _has_workers(iterator):
        _take_over(iterator)
    elif _is_torchs(iterator):
        warn(
            f"torchpipe cannot find a DataLoader's workers in torch {torch.__version__}, so they may outlive a run or "
            "hold up the exit. Upgrade torchpipe, or load with threads."
        )
    return iterator


class _DoneEvent(threading.Event):
    """Sets the workers' event without taking its lock, which a worker may have held when it died."""

    def __init__(self, shared: Any) -> None:
        super().__init__()
        self._shared = shared

    def set(self) -> None:
        super().set()
        self._shared._flag.release()


def _take_over(iterator: Any) -> None:
    """See to the end of the workers: torch and multiprocessing would send them SIGTERM, and the latter waits for ever.

    The finalizer runs before both, at exit or when the garbage collector frees the iterator.
    """
    if not hasattr(iterator, "_torchpipe_finalizer"):
        arguments = weakref.ref(iterator), iterator._workers
        iterator._torchpipe_finalizer = multiprocessing.util.Finalize(iterator, _finalize, arguments, exitpriority=20)
        _report_deaths_in_fetch(iterator)


def _finalize(iterator: Callable[[], Any], workers: list[Any]) -> None:
    stop(iterator())
    _end(workers, 0)


def _end(workers: list[Any], seconds: float) -> None:
    """Give the workers ``seconds`` to exit, kill the rest, and empty the list."""
    deadline = time.monotonic() + seconds
    for process in workers:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    workers.clear()


def _report_deaths_in_fetch(iterator: Any) -> None:
    """Make a worker's death an error of the fetch that waits for it, and of nothing else.

    torch raises from a signal handler, in whatever the main thread is doing. If that code handles the error, the next
    fetch waits forever for the rest of a batch that the worker had half sent.
    """
    queue = iterator._worker_result_queue
    if not hasattr(select, "poll") or not getattr(iterator, "_worker_pids_set", False):
        return
    _stop_torchs_watch(iterator)
    iterator._workers_done_event = _DoneEvent(iterator._workers_done_event)
    owner = weakref.ref(iterator)
    pipe = select.poll()
    pipe.register(queue._reader, select.POLLIN)

    def wait(timeout: float = 0) -> bool:
        deadline = time.monotonic() + timeout
        while not pipe.poll(1000 * min(max(timeout, 0), _WATCH_SECONDS)):
            for worker in getattr(owner(), "_workers", ()):
                if code := worker.exitcode:
                    how = f"was ended by a signal: {signal.strsignal(-code)}" if code < 0 else f"exited with {code}"
                    raise RuntimeError(f"The worker process {worker.pid} {how}. Check the memory and /dev/shm.")
            if time.monotonic() >= deadline:
                return False
        return True

    def read(descriptor: int, size: int) -> bytes:
        wait(float("inf"))
        return os.read(descriptor, size)

    def get(own: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return own.__class__.get(own, *arguments, **options)
        except (OSError, EOFError):
            # A worker that dies while it hands over shared memory must be seen dead when torch looks for the cause.
            workers = {worker.sentinel: worker for worker in getattr(owner(), "_workers", ())}
            for sentinel in multiprocessing.connection.wait(workers, _GRACE_SECONDS):
                workers[sentinel].join()
            raise

    queue.get = functools.partial(get, weakref.proxy(queue))
    queue._poll = wait
    queue._reader._recv = functools.partial(Connection._recv, weakref.proxy(queue._reader), read=read)  # type: ignore[attr-defined]


def _stop_torchs_watch(iterator: Any) -> None:
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))


def _is_torchs(iterator: Any) -> bool:
    """Whether ``iterator`` is one of the DataLoader's own iterators, whatever their classes are called."""
    return any(kind.__module__ == DataLoader.__module__ for kind in type(iterator).__mro__)


def _has_workers(iterator: Any) -> bool:
    return all(hasattr(iterator, name) for name in _WORKER_ATTRIBUTES)


def _init_worker(initialize: Callable[[int], None] | None, collate: Any, number: int) -> None:
    for name in (signal.SIGINT, signal.SIGTERM, *unhandled_preemption_signals()):
        signal.signal(name, lambda *_: None)  # not SIG_IGN, which programs that the worker runs would inherit
    threading.Thread(target=_end_with_parent, name="torchpipe-watch", daemon=True).start()
    info: Any = get_worker_info()
    own = NO_RNGS if collate is None else held_state.reachable_rngs(info.dataset, collate)
    before = own.get()
    if initialize is not None:
        initialize(number)
    reseed_each((each for each, state in zip(own.members, before) if StateGroup([each]).are_at([state])), info.seed)


def _end_with_parent() -> None:
    """Exit when the parent dies. torch's watchdog misses that in a busy or blocked worker, and with a forkserver."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    started_by = os.getppid()
    while parent.is_alive() and os.getppid() == started_by:
        parent.join(1)
    os._exit(1)


def copy_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A shallow copy of a loader that does not share its persistent workers."""
    other = copy.copy(loader)
    other._iterator = None
    return other


def replace_indices(loader: DataLoader[Any], indices: Any) -> None:
    """Have a loader read ``indices`` instead of what its samplers give. A DataLoader refuses a plain assignment."""
    vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices


@contextlib.contextmanager
def wrapped_sampler(loader: DataLoader[Any], wrap: Callable[[Any], Any]) -> Iterator[None]:
    """A pass that begins in the block takes its indices from ``wrap(sampler)``, also with persistent workers."""

    def use(sampler: Any) -> None:
        replace_indices(loader, sampler)
        if (persistent := getattr(loader, "_iterator", None)) is not None:
            persistent._index_sampler = sampler

    own = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    use(wrap(own))
    try:
        yield
    finally:
        use(own)


def has_persistent_workers(loader: DataLoader[Any]) -> bool:
    return getattr(loader, "_iterator", None) is not None


def persistent_workers_are_alive(loader: DataLoader[Any]) -> bool:
    """Whether none of a loader's persistent workers has ended."""
    return _workers_are_alive(getattr(loader, "_iterator", None))


def stop_persistent_workers(loader: DataLoader[Any]) -> None:
    stop(getattr(loader, "_iterator", None))
    loader._iterator = None


def _workers_are_alive(iterator: Any) -> bool:
    return not getattr(iterator, "_shutdown", False) and all(w.is_alive() for w in getattr(iterator, "_workers", ()))


def stop(iterator: Any) -> None:
    """Stop an iterator's workers, threads and pipes.

    torch's own shutdown waits five seconds for each busy worker, and forever on a lock that a dead worker held.
    """
    if not _has_workers(iterator):
        return
    _stop_torchs_watch(iterator)
    is_graceful, iterator._shutdown = _workers_are_alive(iterator), True
    if not iterator._workers:
        return
    pinning = getattr(iterator, "_pin_memory_thread", None)
    if pinning is not None and pinning.is_alive():
        iterator._pin_memory_thread_done_event.set()
        iterator._worker_result_queue.put((None, None))
        pinning.join(_GRACE_SECONDS)
    if is_graceful:
        iterator._workers_done_event.set()
        for queue in iterator._index_queues:
            with contextlib.suppress(RuntimeError):  # no thread can be started to send it
                queue.put(None)
    _end(iterator._workers, _GRACE_SECONDS if is_graceful else 0)
    for queue in [*iterator._index_queues, iterator._worker_result_queue]:
        _close(queue)


def _close(queue: Any) -> None:
    queue.cancel_join_thread()
    queue.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    while queue._thread is not None and queue._thread.is_alive():
        if time.monotonic() > deadline:
            return
        queue._thread.join(0.01)
        # The thread may be stuck on a full pipe that nobody reads any more.
        with contextlib.suppress(OSError, ValueError):
            if queue._reader.poll():
                os.read(queue._reader.fileno(), 1 << 20)
    queue._reader.close()
    queue._writer.close()


def skip_indices(iterator: Any, count: int) -> bool:
    """Advance the iterator of a DataLoader without workers, loading nothing. Return False if that is not possible."""
    if type(iterator).__module__ != DataLoader.__module__:
        return False
    if not hasattr(iterator, "_sampler_iter"):
        warn(
            f"torchpipe cannot skip a DataLoader's batches in torch {torch.__version__}, so resuming loads them again. "
            "Upgrade torchpipe, or use a tp.Feed."
        )
        return False
    for _ in range(count):
        next(iterator._sampler_iter, None)
    return True


class WorkerInfoSpy:
    """Stands in for this worker's ``get_worker_info()``, to learn whether a dataset splits itself among workers."""

    def __init__(self) -> None:
        self.info: Any = get_worker_info()
        self.splits = False

    def __getattr__(self, name: str) -> Any:
        self.splits |= name == "num_workers"
        return getattr(self.info, name)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # If torch renames the variable, `splits` stays False, and the workers raise when their samples differ.
        variables = get_worker_info.__globals__
        variables["_worker_info"] = self
        try:
            yield
        finally:
            variables["_worker_info"] = self.info
