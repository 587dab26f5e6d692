"""Running jobs ahead of their consumer, in threads or in worker processes, with results in order."""

import collections
import contextlib
import io
import multiprocessing
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from torchpipe.base.errors import PipelineError
from torchpipe.data import processes

_SMALL_BYTES = 1 << 18


def in_threads(fn: Callable[[Any], Any], jobs: Iterable[Any], threads: int, ahead: int) -> Generator[Any, None, None]:
    """``map(fn, jobs)`` with up to ``ahead`` jobs begun early. ``jobs`` itself is read in the caller's thread."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="torchpipe-feed")
    begun: collections.deque[Future[Any]] = collections.deque()
    waiting = iter(jobs)
    try:
        while True:
            try:
                begun.append(pool.submit(fn, next(waiting)))
            except StopIteration:
                break
            except Exception as error:
                # The batches before the bad one still come first, as they would without reading ahead.
                begun.append(Future())
                begun[-1].set_exception(error)
                break
            if len(begun) > ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Workers:
    """Processes that run one function and are kept between calls of ``map``. Job k goes to worker ``k % count``."""

    def __init__(self, fn: Callable[[Any], Any], count: int, prefetch: int) -> None:
        self._fn, self._count, self._prefetch = fn, count, prefetch
        self._idle: list[DataLoader[Any]] = []

    def map(self, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        """Calls that overlap, such as an evaluation in the middle of a training pass, each get their own workers."""
        loader = self._idle.pop() if self._idle else self._hire()
        sampler: Any = loader.sampler
        sampler.jobs = iter(jobs)
        try:
            if not processes.healthy(loader._iterator):
                _dismiss(loader)
            for result in processes.start(loader):
                if isinstance(result, _Failure):
                    raise result.error()
                yield result
        except GeneratorExit:
            self._idle.append(loader)
            raise
        except BaseException:
            _dismiss(loader)
            raise
        else:
            self._idle.append(loader)
        finally:
            sampler.jobs = iter(())

    def close(self) -> None:
        while self._idle:
            _dismiss(self._idle.pop())

    def _hire(self) -> DataLoader[Any]:
        _check_sendable(self._fn)
        return DataLoader(
            _Task(self._fn),
            batch_size=None,
            sampler=_Jobs(),
            collate_fn=_unchanged,
            num_workers=self._count,
            prefetch_factor=max(1, self._prefetch),
            persistent_workers=True,
            generator=torch.Generator(),  # or starting would draw from the global one
        )


def _dismiss(loader: DataLoader[Any]) -> None:
    processes.stop(loader._iterator)
    loader._iterator = None


def _unchanged(result: Any) -> Any:
    return result


class _Jobs:
    jobs: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


class _Task(Dataset[Any]):
    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn

    def __getitem__(self, job: Any) -> Any:
        try:
            return _Packed(self.fn(job))
        except Exception as error:
            return _Failure(error)


class _Pickler(ForkingPickler):
    """Sends small tensors by value. Shared memory costs each a handshake, and a descriptor for as long as it lives."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes <= _SMALL_BYTES:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such dtype, or it needs a gradient
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


class _Packed:
    """A result, pickled at once: a queue does it later in a thread, where a failure would hang the reader."""

    def __init__(self, result: Any) -> None:
        try:
            self.content = bytes(_Pickler.dumps(result))
        except Exception as error:
            error.add_note("A worker could not send its batch. Return tensors and plain values, or use threads=.")
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


class _Failure:
    """An exception on its way out of a worker. It keeps its type even where it cannot be pickled."""

    def __init__(self, error: Exception) -> None:
        self.kinds = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
        self.text = str(error)
        trace = "".join(traceback.format_tb(error.__traceback__))
        self.notes = [*getattr(error, "__notes__", ()), f"In a worker process:\n{trace.rstrip()}"]
        self.pickled = None
        with contextlib.suppress(Exception):
            if str(pickle.loads(content := pickle.dumps(error))) == self.text:
                self.pickled = content

    def error(self) -> BaseException:
        error: BaseException
        if self.pickled is not None:
            error = pickle.loads(self.pickled)
        else:
            known = {(kind.__module__, kind.__qualname__): kind for kind in _family(Exception)}
            kind = next(known[name] for name in self.kinds if name in known)
            error = kind.__new__(kind)
            error.args = (self.text,)
        error.__notes__ = self.notes
        return error


def _family(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _check_sendable(fn: Any) -> None:
    """Without fork, workers get their code by name. Say so before they fail to find it."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "fork":
        return
    nameless: list[str] = []
    interactive = not hasattr(sys.modules["__main__"], "__file__")

    class Search(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            is_code = isinstance(value, (type, types.FunctionType))
            if is_code and ("<" in value.__qualname__ or (interactive and value.__module__ == "__main__")):
                nameless.append(value.__qualname__)
                return 0
            return 0 if isinstance(value, (torch.Tensor, np.ndarray)) else None

    with contextlib.suppress(Exception):  # locks and queues pickle only while a process is being started
        Search(io.BytesIO()).dump(fn)
    if nameless:
        raise PipelineError(
            f"Workers start by {method!r} here, so they must import what they run, and {nameless[0]} is a lambda, "
            "a local definition or from a notebook cell. Move it to the top level of a .py file, "
            "or use threads= instead of workers=."
        )
