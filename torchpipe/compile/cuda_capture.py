"""Making one CUDA graph. This has not run on a GPU: the order of its calls is tested with a stand-in."""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.compile import torch_private

_SYNC_MESSAGE = "called a synchronizing CUDA operation"


class Recording(NamedTuple):
    """``replay`` overwrites ``results``, and may overwrite those of any other recording in its pool."""

    replay: Callable[[], None]
    results: Any
    pool: Any = None


class _Pool:
    """The memory that recordings share. It has one stream, since the allocator keeps each stream's memory apart."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream()
        self.handle = torch.cuda.graph_pool_handle()
        # torch frees a pool with its last graph, and then refuses its handle.
        self._keeper = torch.cuda.CUDAGraph()
        with self.capturing(self._keeper):
            torch.zeros(1, device=device)  # torch warns of an empty graph

    @contextlib.contextmanager
    def capturing(self, graph: Any) -> Iterator[None]:
        with (
            _without_collecting(),
            # If a capture fails, `torch.cuda.graph` leaves its stream current. This puts the caller's back.
            torch.cuda.stream(self.stream),
            # In the default mode, a thread that pins or copies the next batch would break the recording.
            torch.cuda.graph(graph, pool=self.handle, stream=self.stream, capture_error_mode="thread_local"),
        ):
            yield


# Recordings may share memory only if their replays cannot overlap, so each thread and stream has a pool.
_pools: weakref.WeakValueDictionary[tuple[int, Any], _Pool] = weakref.WeakValueDictionary()
_broken_graphs: list[Any] = []  # the allocators may still point to them


def record(kernel: Callable[..., Any], inputs: Sequence[Tensor]) -> Recording | None:
    """A recording of ``kernel`` on the memory of ``inputs``, or None if it makes the host wait for the device."""
    device = inputs[0].device
    with torch.cuda.device(device):
        user = threading.get_ident(), torch.cuda.current_stream()
        pool = _pools.get(user) or _pools.setdefault(user, _Pool(device))
        if not _warm_up(kernel, inputs, pool.stream):
            return None
        graph = torch.cuda.CUDAGraph()
        try:
            with torch_private.own_cublas_workspace(), pool.capturing(graph):
                results = kernel(*inputs)
        except BaseException:
            _broken_graphs.append(graph)
            torch_private.stop_allocating_to_pool(device, pool.handle)
            # Some releases leave the generator marked as capturing, until a capture ends well. A new pool makes one.
            _pools[user] = _Pool(device)
            raise
    return Recording(graph.replay, results, pool)


def _warm_up(kernel: Callable[..., Any], inputs: Sequence[Tensor], stream: Any) -> bool:
    """Run ``kernel`` on the stream that will record it, and say whether it does without a host sync."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            kernel(*inputs)  # libraries set themselves up for a new stream, and may sync to do so
            with _refusing_syncs():
                kernel(*inputs)
    except RuntimeError as error:
        if _SYNC_MESSAGE in str(error):
            return False
        raise
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return True


@contextlib.contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Some operators, such as ``linalg.inv``, read a status from the device, and nothing in a graph shows it."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The garbage collector may free an older graph, which CUDA does not allow during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
