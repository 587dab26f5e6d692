"""Capturing a CUDA graph: the calls to CUDA against a mock, and what only a GPU can show."""

import contextlib
import functools
import gc
import threading
import types
import warnings
import weakref

import pytest
import torch

from torchpipe.compile import cuda_capture
from torchpipe.compile.torch_private.lookup import MissingTorchName, require


def capture(kernel, inputs):
    """As a Step is captured."""
    run, device = functools.partial(kernel, *inputs), inputs[0].device
    syncs = [cuda_capture.warm_up(run, device)[1] for _ in range(2)]
    return None if syncs[-1] else cuda_capture.capture(run, device)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class Graph:
    def replay(self):
        pass


class Cuda:
    """The part of ``torch.cuda`` that a capture uses, with the faults that torch 2.11 has after a failed capture."""

    Stream, CUDAGraph, graph_pool_handle = Stream, Graph, Graph
    device = staticmethod(contextlib.nullcontext)

    def __init__(self):
        self.current = Stream()
        self.sync_mode = 0
        self.is_capturing = self.generator_is_capturing = self.is_invalid = False
        self.allocating_to = set()
        self.graphs_in = {}
        self.captures = []

    def current_stream(self):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def get_sync_debug_mode(self):
        return self.sync_mode

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    def sync(self):
        if self.sync_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        self.do_what_no_graph_may()

    def do_what_no_graph_may(self):
        if self.is_capturing:
            self.is_invalid = True
            raise RuntimeError("operation not permitted when stream is capturing")

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        assert pool not in self.allocating_to, "already recording to this pool"
        assert self.graphs_in.get(pool, True), "this pool was freed with its last graph"
        assert capture_error_mode == "thread_local" and not gc.isenabled()
        self.graphs_in.setdefault(pool, weakref.WeakSet()).add(graph)
        self.captures.append((pool, stream))
        self.allocating_to.add(pool)
        outer, self.current = self.current, stream
        self.is_capturing = self.generator_is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False
            if self.is_invalid:
                self.is_invalid = False
                raise RuntimeError("operation failed due to a previous error during capture")
            self.allocating_to.remove(pool)
            self.current, self.generator_is_capturing = outer, False


@pytest.fixture
def fake(monkeypatch):
    fake = Cuda()
    monkeypatch.setattr(cuda_capture, "_side_stream", functools.cache(cuda_capture._side_stream.__wrapped__))
    monkeypatch.setattr(cuda_capture, "torch", types.SimpleNamespace(cuda=fake, zeros=torch.zeros))
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    monkeypatch.setattr(
        torch._C, "_cuda_endAllocateToPool", lambda _, pool: fake.allocating_to.remove(pool), raising=False
    )
    return fake


def doubled(x):
    return [x * 2]


def test_this_torch_has_the_private_names_that_a_capture_uses():
    assert require("torch._inductor.cudagraph_trees:clear_cublas_manager")
    assert require("torch._C:_cuda_endAllocateToPool")


@pytest.mark.parametrize(
    "name", ["torch._inductor.cudagraph_trees.clear_cublas_manager", "torch._C._cuda_endAllocateToPool"]
)
def test_nothing_is_captured_without_a_private_name_that_makes_it_safe(name, fake, monkeypatch):
    monkeypatch.delattr(name)
    capturing = []
    with pytest.raises(MissingTorchName, match=name):
        capture(lambda x: capturing.append(fake.is_capturing), [torch.ones(2)])
    assert not any(capturing)


def test_graphs_share_a_pool_and_its_stream_for_as_long_as_one_lives(fake):
    inputs = [torch.ones(2)]
    graphs = [capture(doubled, inputs) for _ in range(3)]
    assert len(set(fake.captures)) == 1
    thread = threading.Thread(target=capture, args=(doubled, inputs))
    thread.start()
    thread.join()
    assert len(set(fake.captures)) == 2
    graphs.clear()
    capture(doubled, inputs)
    assert len(set(fake.captures)) == 3 and gc.isenabled()


def test_a_kernel_that_syncs_is_not_captured_and_one_that_only_sets_up_is(fake):
    stream, calls = fake.current, []

    def kernel(x, always):
        calls.append(fake.is_capturing)
        if always or len(calls) == 1:
            fake.sync()
        return [x]

    assert capture(lambda x: kernel(x, False), [torch.ones(2)]) is not None
    calls.clear()
    assert capture(lambda x: kernel(x, True), [torch.ones(2)]) is None
    assert not any(calls) and fake.sync_mode == 0 and fake.current is stream


def test_a_failed_capture_leaves_the_stream_the_generator_and_the_allocator_usable(fake):
    stream, earlier = fake.current, capture(doubled, [torch.ones(2)])
    with pytest.raises(RuntimeError, match="during capture"):
        capture(lambda x: fake.do_what_no_graph_may(), [torch.ones(2)])
    assert fake.current is stream and not fake.generator_is_capturing and not fake.allocating_to and gc.isenabled()
    assert capture(doubled, [torch.ones(2)]).pool is not earlier.pool


@pytest.mark.cuda
def test_after_a_failed_capture_the_gpu_draws_captures_and_replays():
    def noisy(x):
        return [x + torch.rand_like(x)]

    def failing(x):
        return [x.sum().item() if torch.cuda.is_current_stream_capturing() else x]

    zeros, stream = torch.zeros(4, device="cuda"), torch.cuda.current_stream()
    earlier = capture(noisy, [zeros])
    with pytest.raises(RuntimeError):
        capture(failing, [zeros])
    assert torch.cuda.current_stream() == stream
    for graph in (earlier, capture(noisy, [zeros])):
        torch.manual_seed(1)
        expected = torch.rand_like(zeros)
        torch.manual_seed(1)
        graph.replay()
        assert torch.equal(graph.results[0], expected)


@pytest.mark.cuda
def test_eight_graphs_hold_the_activations_of_one():
    def hungry(x):
        return [x.repeat(1 << 24).exp().sum()]

    graphs, reserved = [], []
    for number in range(8):
        graphs.append(capture(hungry, [torch.full((4,), float(number), device="cuda")]))
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 1 << 28  # one of its tensors
