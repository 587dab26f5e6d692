"""Ranks, starting the process group, and collectives on Python objects. Everything also works in a single process."""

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
from torchpipe.utils.torch_private import process_group_timeouts

T = TypeVar("T")

_SMALL_BYTES = 1 << 12  # below this, pickling a tensor is cheaper than a separate broadcast

_cpu_groups: dict[Any, Any] = {}
_in_main_first = False


def rank() -> int:
    """This process's rank, from 0. It is correct even before the process group is initialized."""
    return launcher.rank() if _may_be_distributed() else 0


def world_size() -> int:
    """The number of processes that work together, which is 1 inside ``alone``."""
    return launcher.world_size() if _may_be_distributed() else 1


def _may_be_distributed() -> bool:
    """False for an ordinary script, which has neither a launcher nor a process group."""
    return "MASTER_ADDR" in os.environ or (dist.is_available() and dist.is_initialized())


def connect() -> Any:
    """Initialize the default process group if necessary, and return a gloo group for collectives on the CPU."""
    if not is_connected():
        _start_group()
    world = dist.group.WORLD
    if world not in _cpu_groups:
        _cpu_groups.clear()
        # Through NCCL every message would wait for the GPU.
        has_gloo = "gloo" in dist.get_backend()
        _cpu_groups[world] = world if has_gloo else dist.new_group(backend="gloo", timeout=timeout())
    return _cpu_groups[world]


def timeout() -> datetime.timedelta:
    """How long the default process group waits for a rank."""
    timeouts = []
    with contextlib.suppress(AttributeError):  # not every backend has options
        timeouts = process_group_timeouts(dist.group.WORLD)
    return max(timeouts, default=dist.constants.default_pg_timeout)


def _start_group() -> None:
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(resolve_device("cuda"))
    store, me, world = next(dist.rendezvous(launcher.rendezvous_url(), rank(), world_size()))  # type: ignore[attr-defined]
    store = dist.PrefixStore(_fresh_prefix(store, me, world), store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=me, world_size=world)
    atexit.register(_disconnect, os.getpid())


def _fresh_prefix(store: Any, me: int, world: int) -> str:
    """Agree on a new prefix for the keys in the rendezvous store.

    torchrun's store outlives a restart, so without a prefix new ranks would read the addresses of dead ranks.
    torchrun's restart count is no help: a node that restarts because another node failed does not increment it.
    """
    own = f"torchpipe/{secrets.token_hex(8)}"
    if me != 0:
        store.set(f"torchpipe/asks/{me}", own)
        prefix: str = store.get(f"{own}/answer").decode()
        store.set(f"{prefix}/heard/{me}", "")
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, world):
        # The request in the store may be from a dead rank, so rank 0 answers until it gets an acknowledgement.
        while not store.check([f"{own}/heard/{other}"]):
            store.set(f"{store.get(f'torchpipe/asks/{other}').decode()}/answer", own)
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {other} did not start within {store.timeout}. Look at its output.")
            time.sleep(0.002)
    return own


def _disconnect(owner: int) -> None:
    _cpu_groups.clear()
    # After an uncaught exception the others may be inside a collective, which NCCL would wait for.
    if os.getpid() == owner and is_connected() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """All-gather: every rank's ``value``, in rank order. All ranks must call it."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=connect())
    return values


def share(value: T, source: int = 0) -> T:
    """Broadcast: the ``value`` of rank ``source``. All ranks must call it."""
    if world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=source, group=connect())
    return box[0]


def on_main(fn: Callable[[], T]) -> T:
    """Call ``fn`` on rank 0 only. Every rank gets its result, or its error. All ranks must call this."""
    if world_size() == 1:
        return fn()
    outcome: tuple[Any, Exception | None] = None, None
    if rank() == 0:
        try:
            outcome = fn(), None
        except Exception as error:
            outcome = None, error
    shared = share(outcome if outcome[1] is None else (None, picklable(outcome[1])))
    result, failure = outcome if rank() == 0 else shared
    if failure is not None:
        raise failure
    return cast(T, result)


def share_tensors(value: T) -> T:
    """Like ``share`` from rank 0, for a value with large CPU tensors. They arrive in place, and are never pickled."""
    if world_size() == 1:
        return value
    pickled = io.BytesIO()
    pickler = _TensorPickler(pickled)
    if rank() == 0:
        pickler.dump(value)
    buffers = [torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage) for storage in pickler.storages]
    content, sizes = share((pickled.getvalue(), [len(buffer) for buffer in buffers]))
    if rank() != 0:
        buffers = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
    for buffer in buffers:
        dist.broadcast(buffer, src=0, group=connect())
    return value if rank() == 0 else cast(T, _TensorUnpickler(content, buffers).load())


class _TensorPickler(pickle.Pickler):
    """Pickles references to large tensors, and collects their storages, each once."""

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


class _TensorUnpickler(pickle.Unpickler):
    """Rebuilds the tensors from the broadcast buffers. The pickle comes from rank 0 of this job, so it is trusted."""

    def __init__(self, content: bytes, buffers: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._buffers = buffers

    def persistent_load(self, reference: Any) -> torch.Tensor:
        number, dtype, *layout = reference
        return torch.empty(0, dtype=dtype, device="cpu").set_(self._buffers[number].untyped_storage(), *layout)


def picklable(error: Exception) -> Exception:
    """A picklable version of ``error``. If pickling failed during the broadcast, the other ranks would hang."""
    try:
        pickle.dumps(error)
        return copy.copy(error)  # this rebuilds it from its arguments, as unpickling does
    except Exception:
        return RuntimeError(f"Rank {rank()} failed: {error!r}")


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Run the block on rank 0 first, and then on the other ranks. Use it for downloads and caches.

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
