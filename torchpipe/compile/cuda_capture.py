"""Capture one CUDA graph. This version has not run on a GPU: the order of its CUDA calls is tested with a mock."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchpipe.compile import torch_private

_SYNC_MESSAGE = "called a synchronizing CUDA operation"


class CapturedGraph(NamedTuple):
    """A CUDA graph. ``replay`` overwrites ``results``, and may overwrite the results of other graphs in its pool."""

    replay: Callable[[], None]
    results: Any
    pool: Any = None


class _MemoryPool:
    """The memory that CUDA graphs share. It has one stream, because the allocator keeps each stream's memory apart."""

    def __init__(self, device: torch.device) -> None:
        self.stream = _side_stream(device.index, threading.get_ident())
        self.handle = torch.cuda.graph_pool_handle()
        # torch frees a pool with its last graph, and then rejects the pool's handle.
        self._keep_alive = torch.cuda.CUDAGraph()
        with self.capturing(self._keep_alive):
            torch.zeros(1, device=device)  # torch warns of an empty graph

    @contextlib.contextmanager
    def capturing(self, graph: Any) -> Iterator[None]:
        was_collecting = gc.isenabled()
        gc.disable()  # the garbage collector may free an older graph, which CUDA forbids during a capture
        try:
            with (
                # If a capture fails, `torch.cuda.graph` leaves its stream current. This restores the caller's stream.
                torch.cuda.stream(self.stream),
                # In the default error mode, a thread that pins or copies the next batch would break the capture.
                torch.cuda.graph(graph, pool=self.handle, stream=self.stream, capture_error_mode="thread_local"),
            ):
                yield
        finally:
            if was_collecting:
                gc.enable()


# Graphs may share memory only if their replays cannot overlap, so there is one pool per thread and stream.
_pools: weakref.WeakValueDictionary[tuple[int, Any], _MemoryPool] = weakref.WeakValueDictionary()
_failed_graphs: list[Any] = []  # kept alive, because the allocators may still point to them


def capture(function: Callable[[], Any], device: torch.device) -> CapturedGraph:
    """Capture the kernels that ``function`` launches. They do not run."""
    with torch.cuda.device(device):
        key = threading.get_ident(), torch.cuda.current_stream()
        pool = _pools.get(key) or _pools.setdefault(key, _MemoryPool(device))
        graph = torch.cuda.CUDAGraph()
        try:
            with torch_private.protecting_capture(device, pool.handle), pool.capturing(graph):
                results = function()
        except BaseException:
            _failed_graphs.append(graph)
            # Some releases leave the RNG in capture mode until a capture succeeds. Creating a pool runs such a capture.
            _pools[key] = _MemoryPool(device)
            raise
    return CapturedGraph(graph.replay, results, pool)


def warm_up(function: Callable[[], Any], device: torch.device) -> tuple[Any, bool]:
    """Run ``function`` on the stream that will capture it. Return its result, and whether it synced with the host.

    Some operators, such as ``linalg.inv``, read a status from the GPU, which no traced graph shows.
    """
    with torch.cuda.device(device), warnings.catch_warnings(record=True, action="always") as caught:
        stream, sync_mode = _side_stream(device.index, threading.get_ident()), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with torch.cuda.stream(stream):
                result = function()
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)
            torch.cuda.current_stream().wait_stream(stream)
    return result, any(_SYNC_MESSAGE in str(each.message) for each in caught)


@functools.cache
def _side_stream(device: int, thread: int) -> Any:
    """Libraries set themselves up for each stream, so a thread always warms up and captures on the same one."""
    return torch.cuda.Stream(device)
