"""Which process this is, and small messages between processes. Everything here also works with one process."""

import atexit
import contextlib
import copy
import datetime
import io
import os
import pickle
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from torchpipe.utils import launcher
from torchpipe.utils.devices import resolve_device
from torchpipe.utils.launcher import alone as alone
from torchpipe.utils.launcher import is_connected as is_connected
from torchpipe.utils.launcher import rank as rank
from torchpipe.utils.launcher import world_size as world_size

T = TypeVar("T")

_SMALL_BYTES = 1 << 12  # a message of its own would cost more than a copy

_host_groups: dict[Any, Any] = {}
_in_main_first = False


def connect() -> Any:
    """Start the process group unless there is one, and return a group for messages that stay on the host."""
    if not is_connected():
        _start_group()
    world = dist.group.WORLD
    if world not in _host_groups:
        _host_groups.clear()
        # Through NCCL every message would wait for the GPU.
        has_gloo = "gloo" in dist.get_backend()
        _host_groups[world] = world if has_gloo else dist.new_group(backend="gloo", timeout=timeout())
    return _host_groups[world]


def timeout() -> datetime.timedelta:
    """How long the process group waits for a rank. torch has no public way to ask."""
    world: Any = dist.group.WORLD
    found: list[datetime.timedelta] = []
    with contextlib.suppress(AttributeError):  # not every backend has options
        found = [world._get_backend(device).options._timeout for device in world._device_types]
    return max(found, default=dist.constants.default_pg_timeout)


def _start_group() -> None:
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(resolve_device("cuda"))
    store, me, world = next(dist.rendezvous(launcher.meeting_point(), rank(), world_size()))  # type: ignore[attr-defined]
    store = dist.PrefixStore(_fresh_prefix(store, me, world), store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=me, world_size=world)
    atexit.register(_disconnect, os.getpid())


def _fresh_prefix(store: Any, me: int, world: int) -> str:
    """A name for this attempt that all its ranks share, and no earlier attempt had.

    torchrun's store outlives a restart, so without it new ranks would read dead ranks' addresses. Its restart count
    will not do: a node that is restarted because another one failed does not count that.
    """
    own = f"torchpipe/{secrets.token_hex(8)}"
    if me != 0:
        store.set(f"torchpipe/asks/{me}", own)
        prefix: str = store.get(f"{own}/answer").decode()
        store.set(f"{prefix}/heard/{me}", "")
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, world):
        # The question that is there may be a dead rank's, so rank 0 answers until it is heard.
        while not store.check([f"{own}/heard/{other}"]):
            store.set(f"{store.get(f'torchpipe/asks/{other}').decode()}/answer", own)
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {other} did not start within {store.timeout}. Look at its output.")
            time.sleep(0.002)
    return own


def _disconnect(owner: int) -> None:
    _host_groups.clear()
    # After an uncaught exception the others may be inside a collective, which NCCL would wait for.
    if os.getpid() == owner and is_connected() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's ``value``, in the order of ranks. All ranks must call it."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=connect())
    return values


def share(value: T, source: int = 0) -> T:
    """The ``value`` of rank ``source``. All ranks must call it."""
    if world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=source, group=connect())
    return box[0]


def on_main(fn: Callable[[], T]) -> T:
    """Call ``fn`` on rank 0 alone. Every rank gets its result, or its error. All ranks must call this."""
    if world_size() == 1:
        return fn()
    outcome: tuple[Any, Exception | None] = None, None
    if rank() == 0:
        try:
            outcome = fn(), None
        except Exception as error:
            outcome = None, error
    shared = share(outcome if outcome[1] is None else (None, _sendable(outcome[1])))
    result, failure = outcome if rank() == 0 else shared
    if failure is not None:
        raise failure
    return cast(T, result)


def share_tensors(value: T) -> T:
    """Like ``share`` from rank 0, for a value with large CPU tensors. They arrive in place, and are never pickled."""
    if world_size() == 1:
        return value
    outline = io.BytesIO()
    pickler = _WithoutTensors(outline)
    if rank() == 0:
        pickler.dump(value)
    buffers = [torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage) for storage in pickler.storages]
    content, sizes = share((outline.getvalue(), [len(buffer) for buffer in buffers]))
    if rank() != 0:
        buffers = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
    for buffer in buffers:
        dist.broadcast(buffer, src=0, group=connect())
    return value if rank() == 0 else cast(T, _WithTensors(content, buffers).load())


class _WithoutTensors(pickle.Pickler):
    """Sets the storages of large tensors aside, each once."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.storages: list[torch.UntypedStorage] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
            return None
        if value.is_quantized or value.is_nested or value.is_conj() or value.is_neg():
            return None
        storage = value.untyped_storage()
        if storage.nbytes() < _SMALL_BYTES:
            return None
        if storage.data_ptr() not in self._numbers:
            self._numbers[storage.data_ptr()] = len(self.storages)
            self.storages.append(storage)
        return self._numbers[storage.data_ptr()], value.dtype, value.storage_offset(), value.shape, value.stride()


class _WithTensors(pickle.Unpickler):
    """Its bytes come from rank 0 of this job."""

    def __init__(self, content: bytes, buffers: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._buffers = buffers

    def persistent_load(self, reference: Any) -> torch.Tensor:
        number, dtype, *layout = reference
        return torch.empty(0, dtype=dtype, device="cpu").set_(self._buffers[number].untyped_storage(), *layout)


def _sendable(error: Exception) -> Exception:
    """Not every exception survives pickling, and the other ranks must not be left waiting for it."""
    try:
        pickle.dumps(error)
        return copy.copy(error)  # this rebuilds it from its arguments, as unpickling does
    except Exception:
        return RuntimeError(f"Rank 0 failed: {error!r}")


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Run the block on rank 0 first, and on the other ranks once it is through: for downloads and caches.

    All ranks must enter it. If rank 0 fails inside, the others raise instead of waiting.
    """
    global _in_main_first
    if world_size() == 1 or _in_main_first:
        yield
        return
    connect()
    is_main = rank() == 0
    if not is_main and (failure := share("")):
        raise RuntimeError(f"Rank 0 failed inside main_first(): {failure}")
    failure, _in_main_first = "", True
    try:
        yield
    except BaseException as error:
        failure = repr(error)
        raise
    finally:
        _in_main_first = False
        if is_main:
            share(failure)
