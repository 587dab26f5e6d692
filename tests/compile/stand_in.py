"""A stand-in for CUDA graphs, on the CPU.

As on a GPU, a capture runs the Python code once and changes no memory. A replay runs the recorded operators on the
same memory, with the same constants, and runs none of that Python code. It changes no tensor's version, and overwrites
one set of results. A read by the host makes a capture fail. It cannot show races, or the reuse of a pool's memory.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from torchpipe.compile import cuda_graph
from torchpipe.compile.cuda_capture import CapturedGraph
from torchpipe.utils import devices

READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__format__", "__array__", "equal", "allclose"}
SYNCING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "_linalg_check_errors"}
UNDECLARED_WRITES = {"native_batch_norm": (3, 4)}


class HostReads(TorchFunctionMode):
    """Counts the calls by which Python code reads a tensor."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not torch.compiler.is_compiling():
            self.count += getattr(function, "__name__", "") in READS
        return function(*args, **(kwargs or {}))


def _memory(value):
    """A tensor over the same memory, with a version counter of its own."""
    return value.data if isinstance(value, torch.Tensor) else value


class Recorder(TorchDispatchMode):
    def __init__(self, undoes):
        super().__init__()
        self.calls, self.written, self.undoes, self.syncs = [], [], undoes, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        masks = name == "index" and any(each is not None and each.dtype is torch.bool for each in args[1])
        self.syncs |= name in SYNCING or masks
        given = dict(zip((each.name for each in op._schema.arguments), args)) | kwargs
        written = [
            given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        written += [args[index] for index in UNDECLARED_WRITES.get(name, ())]
        if self.undoes:
            self.written += [(_memory(each), each.clone()) for each in tree_leaves(written) if each is not None]
        inputs = tree_map(_memory, (args, kwargs))
        results = op(*args, **kwargs)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *inputs, [] if written and op._schema.is_mutable else tree_map(_memory, results)))
        return results


class StandIn:
    """Has the functions of ``compile.cuda_capture``. ``graphs`` has the names of each graph's operators."""

    def __init__(self):
        self.graphs, self.replayed, self.memory = [], [], []

    @property
    def replays(self):
        return len(self.replayed)

    def warm_up(self, function, device):
        with HostReads() as reads, Recorder(undoes=False) as recorder:
            result = function()
        return result, bool(reads.count or recorder.syncs)

    def capture(self, function, device):
        state = torch.get_rng_state()
        with HostReads() as reads, Recorder(undoes=True) as recorder:
            results = function()
        torch.set_rng_state(state)
        for tensor, before in reversed(recorder.written):
            tensor.copy_(before)
        if reads.count or recorder.syncs:
            raise RuntimeError("operation not permitted when stream is capturing")
        calls, number = recorder.calls, len(self.graphs)
        self.graphs.append([op.overloadpacket.__name__ for op, *_ in calls])
        self.memory.append({each.data_ptr() for each in tree_leaves(calls) if isinstance(each, torch.Tensor)})
        for *_, made in calls:  # a capture computes nothing
            for tensor in tree_leaves(made):
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    tensor.fill_(torch.nan)

        def replay():
            self.replayed.append(number)
            self.run(calls)

        return CapturedGraph(replay, results)

    def run(self, calls):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):  # oneDNN's LSTM keeps a workspace only so
            for op, args, kwargs, made in calls:
                for memory, value in zip(tree_leaves(made), tree_leaves(op(*args, **kwargs))):
                    if isinstance(memory, torch.Tensor):
                        memory.copy_(value)


@contextlib.contextmanager
def installed(stand_in):
    """Treat the CPU as a GPU: its graphs are captured, and reading a value counts as a host sync."""
    cuda_graph.CAPTURE_BY_DEVICE["cpu"] = stand_in
    devices.READ_WITHOUT_SYNC.remove("cpu")
    try:
        with mock.patch("torchpipe.report.outputs.REFRESH_SECONDS", 3600):  # the display reads values by the clock
            yield stand_in
    finally:
        devices.READ_WITHOUT_SYNC.add("cpu")
        del cuda_graph.CAPTURE_BY_DEVICE["cpu"]
