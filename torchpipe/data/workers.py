"""Prefetching batches in worker processes, which run on a DataLoader's machinery."""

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
from torchpipe.data.data_checksum import DataChecksum
from torchpipe.data.executors import FetchExecutor
from torchpipe.utils.errors import PipelineError

_SMALL_BYTES = 1 << 18


class WorkerExecutor(FetchExecutor):
    """Worker processes that persist between passes while the data is unchanged. Job k goes to worker ``k % count``."""

    def __init__(self, count: int, prefetch: int) -> None:
        self._count = count
        self._prefetch = prefetch
        self._idle: list[DataLoader[Any]] = []
        self._checksum: DataChecksum | None = None
        self._generation = 0

    def map(self, fetcher: Any, jobs: Iterable[Any]) -> Generator[Any, None, None]:
        """Calls that overlap, such as an evaluation in the middle of a training pass, each get their own workers."""
        loader = self._idle.pop() if self._idle else self._spawn(fetcher.in_worker)
        generation = self._generation
        sampler: Any = loader.sampler
        sampler.jobs = iter(jobs)
        can_reuse = False
        try:
            if not torch_private.persistent_workers_are_alive(loader):
                torch_private.stop_persistent_workers(loader)
            # The loader draws its seed on the default device, from a generator that is on the CPU.
            with contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
                results = torch_private.start(loader, reseed=False)
            for result in results:
                if isinstance(result, _WorkerError):
                    raise result.error()
                yield result
            can_reuse = True
        except GeneratorExit:
            can_reuse = True
            raise
        finally:
            sampler.jobs = iter(())
            if can_reuse and generation == self._generation:
                self._idle.append(loader)
            else:
                torch_private.stop_persistent_workers(loader)

    def refresh(self, data: Any, set_epoch: Callable[[], bool]) -> None:
        checksum = DataChecksum(data)
        if self._checksum is not None and checksum.value != self._checksum.value:
            self._generation += 1
            self.close()
        # Workers call set_epoch on their own copies, so what that call changes needs no new workers.
        self._checksum = DataChecksum(data) if set_epoch() else checksum

    def close(self) -> None:
        while self._idle:
            torch_private.stop_persistent_workers(self._idle.pop())

    def _spawn(self, fn: Callable[[Any], Any]) -> DataLoader[Any]:
        _check_importable(fn)
        return DataLoader(
            _JobDataset(fn),
            batch_size=None,
            sampler=_JobSampler(),
            collate_fn=_unchanged,
            num_workers=self._count,
            prefetch_factor=max(1, self._prefetch),
            persistent_workers=True,
            generator=torch.Generator(),  # otherwise starting would draw from the global RNG
        )


def _unchanged(result: Any) -> Any:
    return result


class _JobSampler:
    jobs: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


class _JobDataset(Dataset[Any]):
    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn

    def __getitem__(self, job: Any) -> Any:
        try:
            return _PickledResult(self.fn(job))
        except Exception as error:
            return _WorkerError(error)


class _SmallTensorPickler(ForkingPickler):
    """Sends small tensors by value. Shared memory costs a handshake and a file descriptor for each tensor."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes <= _SMALL_BYTES:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such dtype, or it needs a gradient
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


class _PickledResult:
    """Pickles a result at once. A queue would pickle it later in a thread, where a failure would hang the reader."""

    def __init__(self, result: Any) -> None:
        try:
            self.content = bytes(_SmallTensorPickler.dumps(result))
        except Exception as error:
            error.add_note("A worker could not send its batch. Return tensors and plain values, or use threads=.")
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


class _WorkerError:
    """Carries an exception out of a worker. The type survives even if the exception cannot be pickled."""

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
            known = {(kind.__module__, kind.__qualname__): kind for kind in _with_subclasses(Exception)}
            kind = next(known[name] for name in self.kinds if name in known)
            error = kind.__new__(kind)
            error.args = (self.text,)
        error.__notes__ = self.notes
        return error


def _with_subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _with_subclasses(child)


def _check_importable(fn: Any) -> None:
    """Without fork, workers import functions by name. Raise a clear error for a function that they would not find."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "fork":
        return
    unimportable: list[str] = []
    interactive = not hasattr(sys.modules["__main__"], "__file__")

    class ImportCheck(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            is_code = isinstance(value, (type, types.FunctionType))
            if is_code and ("<" in value.__qualname__ or (interactive and value.__module__ == "__main__")):
                unimportable.append(value.__qualname__)
                return 0
            return 0 if isinstance(value, (torch.Tensor, np.ndarray)) else None

    with contextlib.suppress(Exception):  # locks and queues pickle only while a process is being started
        ImportCheck(io.BytesIO()).dump(fn)
    if unimportable:
        raise PipelineError(
            f"Workers start by {method!r} here, so they must import what they run, and {unimportable[0]} is a lambda, "
            "a local definition or from a notebook cell. Move it to the top level of a .py file, "
            "or use threads= instead of workers=."
        )
