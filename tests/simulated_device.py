"""A pretend accelerator that computes real values, for testing device logic without a GPU.

Installing it changes torch for the whole process and must come before any backward pass, so use a subprocess::

    def scenario():                      # at the top level of a test module
        sim = simulated_device.install()
        net = torch.nn.Linear(2, 2).to(sim.device)
        ...
        assert sim.host_reads == 0

    def test_scenario():
        simulated_device.run(scenario)

It refuses operations that mix devices, counts reads by the host, and notes each call to its streams in ``calls``.
It cannot show races, overlap or the reuse of memory.
"""

import contextlib
import itertools
import threading

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from tests.processes import run_script
from torchpipe.report import outputs

NAME = "sim"
aten = torch.ops.aten


def run(*scenarios):
    """Call top-level functions of one test module in a new process, and fail with its output if they fail."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch has no Python backends")
    calls = "; ".join(f"module.{scenario.__name__}()" for scenario in scenarios)
    result = run_script("-c", f"import {scenarios[0].__module__} as module; {calls}")
    assert result.returncode == 0, result.stdout + result.stderr


class Event:
    def synchronize(self):
        runtime.note("synchronize event", self)


class Stream:
    def __init__(self, device=None):
        self.number = next(runtime.numbers)
        runtime.note("new stream", self)

    def record_event(self):
        event = Event()
        runtime.note("record_event", self, event)
        return event

    def wait_event(self, event):
        runtime.note("wait_event", self, event)

    def wait_stream(self, other):
        runtime.note("wait_stream", self, other)


class Runtime(
    backend_registration._DummyBackendModule if hasattr(backend_registration, "_DummyBackendModule") else object
):
    """What ``torch.get_device_module`` gives for the device."""

    Stream = Stream

    def __init__(self):
        self.numbers = itertools.count()
        self.free_bytes = 1 << 30
        self.has_float64 = True
        self.pinned_bytes = 0
        self.local = threading.local()
        self.default_stream = None
        self.calls = []

    def note(self, name, *details):
        self.calls.append((name, threading.current_thread() is threading.main_thread(), *details))

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = outer

    def device(self, device):
        return contextlib.nullcontext()

    def mem_get_info(self, device=None):
        return self.free_bytes, 1 << 30

    def synchronize(self, device=None):
        self.note("synchronize")


runtime = Runtime()


class Simulation:
    """The handle that ``install`` returns. Each of ``calls`` is ``(name, whether in the main thread, *details)``."""

    runtime = runtime
    calls = runtime.calls

    @property
    def device(self):
        return torch.device(NAME, 0)

    @property
    def host_reads(self):
        """How often the host has waited for a value: ``item``, ``tolist``, ``cpu`` and the like."""
        return sum(call[0] == "read" for call in self.calls)

    @property
    def blocking_copies(self):
        """How often the host has waited for a copy to the device."""
        return sum(call[0] == "copy" and not (call[3] and call[4]) for call in self.calls)

    def reset(self):
        self.calls.clear()
        runtime.pinned_bytes = 0


class SimTensor(torch.Tensor):
    """Reports the simulated device, and keeps its values in ``host``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype is torch.float64 and not runtime.has_float64:
            raise TypeError("This device does not support float64.")
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=torch.device(NAME, 0)
        )
        wrapper.host = host
        return wrapper

    def __repr__(self):
        return f"SimTensor({self.host!r})"

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return SimTensor(inner["host"])

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        runtime.note("record_stream", stream, self)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_host = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is torch.Tensor and leaf.ndim]
        leaves_device = torch.device(kwargs.get("device") or NAME).type == "cpu"
        if operation is aten.copy_.default:
            leaves_device = not isinstance(args[0], SimTensor)
            if not isinstance(args[1], SimTensor):
                non_blocking = bool(args[2:] and args[2]) or kwargs.get("non_blocking", False)
                runtime.note("copy", runtime.current_stream(), getattr(args[1], "pinned", False), non_blocking)
        elif operation._schema.is_mutable and type(args[0]) is torch.Tensor:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} writes to the cpu.")
        elif on_host and operation not in (aten.index.Tensor, aten.index_put_.default):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME} and cpu.")
        if leaves_device or operation in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default):
            runtime.note("read", operation)
        result = operation(*tree_map(_to_host, args), **tree_map(_to_host, kwargs))
        if leaves_device:
            return result
        wrapped = tree_map(lambda leaf: SimTensor(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)
        return None if result is None else return_and_correct_aliasing(operation, args, kwargs, wrapped)


def _to_host(leaf):
    if isinstance(leaf, torch.device):
        return torch.device("cpu")
    return leaf.host if isinstance(leaf, SimTensor) else leaf


def _pin(tensor):
    """As torch's, it keeps the strides."""
    runtime.note("pin")
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    runtime.pinned_bytes += pinned.untyped_storage().nbytes()
    pinned.pinned = True
    return pinned


def _factory(operation):
    def make(*args, **kwargs):
        return SimTensor(operation(*args, **{**kwargs, "device": torch.device("cpu"), "pin_memory": False}))

    return make


def _copy_from(source, to, non_blocking=False):
    runtime.note("copy", runtime.current_stream(), False, non_blocking)
    _to_host(to).copy_(_to_host(source))
    return to


_libraries = []


def install():
    """Register the device, once, and return its handle with no calls noted."""
    if not _libraries:
        backend_registration._setup_privateuseone_for_python_backend(NAME, runtime)
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        for name, operation in {"empty.memory_format": aten.empty, "empty_strided": aten.empty_strided}.items():
            library.impl(name, _factory(operation), "PrivateUse1")
        # torch.tensor(..., device=...) copies with the wrapper's dispatch switched off.
        library.impl("_copy_from", _copy_from, "PrivateUse1")
        torch.Tensor.pin_memory = _pin
        torch.Tensor.is_pinned = lambda tensor: getattr(tensor, "pinned", False)
        runtime.default_stream = Stream()
        outputs.REFRESH_SECONDS = 3600  # the display reads values by the clock, so a slow run would count more reads
    simulation = Simulation()
    simulation.reset()
    return simulation
