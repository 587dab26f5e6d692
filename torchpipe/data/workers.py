"""Making batches ahead in worker processes, with results in order."""

import contextlib
import io
import multiprocessing
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from torchpipe.data import torch_private
from torchpipe.data.ahead import Ahead
from torchpipe.data.stamp import Stamp
from torchpipe.utils.errors import PipelineError

_SMALL_BYTES = 1 << 18


class Workers(Ahead):
    """Processes that are kept between passes for as long as the data stays as it is. Job k goes to ``k % count``."""

    def __init__(self, count: int, prefetch: int) -> None:
        self._count = count
        self._prefetch = prefetch
        self._idle: list[DataLoader[Any]] = []
        self._stamp: Stamp | None = None
        self._generation = 0

    def map(self, maker: Any, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        """Calls that overlap, such as an evaluation in the middle of a training pass, each get their own workers."""
        loader = self._idle.pop() if self._idle else self._hire(maker.in_worker)
        generation = self._generation
        sampler: Any = loader.sampler
        sampler.jobs = iter(jobs)
        is_sound = False
        try:
            if not torch_private.kept_workers_run(loader):
                torch_private.stop_kept_workers(loader)
            for result in torch_private.start(loader, reseed=False):
                if isinstance(result, _Failure):
                    raise result.error()
                yield result
            is_sound = True
        except GeneratorExit:
            is_sound = True
            raise
        finally:
            sampler.jobs = iter(())
            if is_sound and generation == self._generation:
                self._idle.append(loader)
            else:
                torch_private.stop_kept_workers(loader)

    def follow(self, data: Any, tell_epoch: Callable[[], bool]) -> None:
        stamp = Stamp(data)
        if self._stamp is not None and stamp.checksum != self._stamp.checksum:
            self._generation += 1
            self.close()
        # Workers tell their own copies the epoch, so what that changes is no reason for new ones.
        self._stamp = Stamp(data) if tell_epoch() else stamp

    def close(self) -> None:
        while self._idle:
            torch_private.stop_kept_workers(self._idle.pop())

    def _hire(self, fn: Callable[[Any], Any]) -> DataLoader[Any]:
        _check_sendable(fn)
        return DataLoader(
            _Task(fn),
            batch_size=None,
            sampler=_Jobs(),
            collate_fn=_unchanged,
            num_workers=self._count,
            prefetch_factor=max(1, self._prefetch),
            persistent_workers=True,
            generator=torch.Generator(),  # or starting would draw from the global one
        )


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
