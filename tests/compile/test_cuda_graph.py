"""Replaying a step as a CUDA graph: against a mock of the capture, and for real where there is a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, training
from tests.compile.test_kernels import trained
from torchpipe.compile import cuda_capture, cuda_graph

CHECKS = 2  # replays that are compared with an eager step


class CaptureSpy:
    """Counts captures and replays. ``memory`` has the input addresses of each capture."""

    def __init__(self, capture):
        self.capture, self.replays, self.memory = capture, 0, []

    def __call__(self, kernel, inputs):
        self.memory.append({tensor.data_ptr() for tensor in inputs})
        if (graph := self.capture(kernel, inputs)) is None:
            return None

        def replay():
            self.replays += 1
            graph.replay()

        return graph._replace(replay=replay)


def on_the_cpu(kernel, inputs):
    """Like a CUDA graph, it reads fixed memory, changes no tensor's version, and overwrites one set of results."""
    results = [result.clone().zero_() for result in kernel(*inputs)]
    memory = [tensor.data for tensor in inputs]

    def replay():
        for result, value in zip(results, kernel(*memory)):
            result.copy_(value)

    return cuda_capture.CapturedGraph(replay, results)


@pytest.fixture
def spy(monkeypatch, request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cpu"
    spy = CaptureSpy(on_the_cpu if device == "cpu" else cuda_capture.capture)
    monkeypatch.setitem(cuda_graph.CAPTURE_BY_DEVICE, device, spy)
    return spy


def with_forward(forward, net, compile, data=None):
    step = tp.Step(forward=lambda net, sample: (forward(net, *sample),))
    return training(net, compile, step=step, data=data)


def test_replay_keeps_gradients_and_outputs_and_follows_a_moved_parameter(spy):
    assert_as_eager(trained)
    assert (spy.replays, len(spy.memory)) == (CHECKS + 8, 2)


def test_a_step_is_replayed(spy, device):
    def run(compile):
        net = network(nn.BatchNorm1d(8), nn.Dropout(0.5)).to(device)
        return training(net, compile, accumulate=2).run(), net.state_dict(), torch.rand(3, device=device)

    assert_as_eager(run, tolerance=1e-4)
    assert (spy.replays, len(spy.memory)) == (CHECKS + 4, 1)


@pytest.mark.inductor
def test_input_buffers_keep_the_strides_that_the_kernels_were_generated_for(spy, device):
    def loss(net, inputs, mask, scale, windows):
        return ((net(inputs) * mask * scale).sum(1) * windows.sum(1)).square().mean()

    def run(compile):
        def random(*shape):
            return torch.randn(*shape).to(device)

        views = [
            (random(8, 8)[:, ::2], random(8, 4)[:, :-1], random(1, 3).expand(8, 3), random(10).unfold(0, 3, 1))
            for _ in range(4)
        ]
        net = nn.Linear(4, 3).to(device)
        return with_forward(loss, net, compile, views).run(), net.state_dict()

    assert_as_eager(run, tolerance=1e-3)
    assert spy.replays == CHECKS + 4


def test_teachers_and_other_tensors_outside_the_batch_are_read_in_place(spy, device):
    outside = []

    def run(compile):
        net = network(nn.BatchNorm1d(8)).to(device)
        teacher, table = copy.deepcopy(net).eval().requires_grad_(False), torch.randn(3, 3).to(device)
        outside[:] = [*teacher.parameters(), teacher[1].running_mean, table]
        epoch = with_forward(lambda net, x, y: functional.mse_loss(net(x), teacher(x) + table[y]), net, compile)
        first = epoch.run()
        teacher.load_state_dict(net.state_dict())  # in place, as an EMA writes
        return first, epoch.run()

    assert_as_eager(run, tolerance=1e-4)
    (memory,) = spy.memory
    assert {tensor.data_ptr() for tensor in outside} <= memory


def test_a_tensor_that_keeps_moving_is_copied_and_one_that_had_settled_is_not(spy, monkeypatch):
    monkeypatch.setattr(cuda_graph, "MIN_STATIC_REPLAYS", 6)

    def run(compile):
        net, state = network(nn.BatchNorm1d(8)), {"carried": torch.zeros(3)}

        def loss(net, inputs, _):
            output = net(inputs) + state["carried"]
            state["carried"] = output.detach().mean(0)
            return output.square().mean()

        epoch = with_forward(loss, net, compile, batches(*[8] * 8))
        epoch.run()
        net[0].weight.data = net[0].weight.data * 2
        spy.weight = net[0].weight
        return epoch.run(), net.state_dict()

    assert_as_eager(run)
    assert (spy.replays, len(spy.memory)) == (CHECKS + 16, 3)
    assert spy.weight.data_ptr() in spy.memory[-1]


def test_running_statistics_that_have_moved_are_still_written(spy):
    def run(compile):
        net = network(nn.BatchNorm1d(8))
        epoch = training(net, compile)
        epoch.run()
        net[1].running_mean = net[1].running_mean.clone()
        return epoch.run(), net.state_dict()

    assert_as_eager(run)
    assert len(spy.memory) == 2


def test_what_the_step_writes_in_place_arrives_with_a_new_version(spy, device):
    def run(compile):
        total, data = torch.zeros(4, device=device), [(x.to(device), y) for x, y in batches()]
        net = network().to(device)
        epoch = with_forward(lambda net, x, _: net(x.mul_(2) + total.add_(x[0])).square().mean(), net, compile, data)
        epoch.run()
        version = total._version
        return epoch.run(), total, data, total._version > version

    assert_as_eager(run, tolerance=1e-4)
    assert spy.replays == CHECKS + 8


def test_a_write_to_memory_that_inputs_share_is_not_replayed(spy):
    rows = torch.ones(3)
    replayed = cuda_graph.CudaGraphRunner(lambda a, b: [a.add_(1).sum() + b.sum()], [rows[:2], rows[1:]], set(), None)
    assert replayed(rows[:2], rows[1:]) == [4 + 3] and spy.replays == 0


def test_a_first_replay_that_is_wrong_falls_back(spy):
    spy.capture = lambda kernel, inputs: on_the_cpu(kernel, inputs)._replace(replay=lambda: None)
    assert_as_eager(trained, warns="without a CUDA graph: its first replay")
    assert spy.replays == 2  # both in the comparison


def test_a_later_capture_that_fails_falls_back(spy):
    spy.capture = lambda kernel, inputs: on_the_cpu(kernel, inputs) if len(spy.memory) == 1 else 1 / 0
    assert_as_eager(trained, warns="continues without a CUDA graph: division by zero")
    assert spy.replays == CHECKS + 4


SYNCS = {
    "mask": lambda losses, y: losses[y >= 0].mean(),
    "item": lambda losses, y: losses.mean() * y.max().item(),
}


@pytest.mark.parametrize("name", SYNCS)
def test_a_step_whose_graph_shows_a_sync_is_never_captured(spy, device, compiled, name):
    def loss(net, x, y):
        return SYNCS[name](functional.cross_entropy(net(x), y, reduction="none"), y)

    assert_as_eager(lambda compile: with_forward(loss, network().to(device), compile).run(), tolerance=1e-4)
    assert compiled and not spy.memory


def test_a_step_whose_warm_up_syncs_runs_its_kernels_without_a_warning(spy):
    spy.capture = lambda kernel, inputs: None
    assert_as_eager(trained)
    assert len(spy.memory) == 1


@pytest.mark.cuda
def test_a_sync_that_only_the_gpu_shows_is_found_before_the_capture(monkeypatch):
    monkeypatch.setitem(cuda_graph.CAPTURE_BY_DEVICE, "cuda", spy := CaptureSpy(cuda_capture.capture))

    def loss(net, x, _):
        return torch.linalg.inv(net(x)[:3] + 9 * torch.eye(3, device=x.device)).sum()

    assert_as_eager(lambda compile: with_forward(loss, network().cuda(), compile).run(), tolerance=1e-4)
    assert spy.replays == 0
