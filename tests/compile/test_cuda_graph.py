"""Replaying a step as a CUDA graph: against a stand-in, and for real where there is a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, training
from tests.compile.test_kernels import trained
from torchpipe.compile import cuda_graph, queue

CHECKS = 1  # the replay that is compared with an eager step


@pytest.fixture
def spy(graphs, monkeypatch):
    """Only Steps are captured."""
    monkeypatch.setattr(queue, "WARM_UPS", 10**9)
    return graphs


def with_forward(forward, net, compile, data=None):
    step = tp.Step(forward=lambda net, sample: (forward(net, *sample),))
    return training(net, compile, step=step, data=data)


def test_replay_keeps_gradients_and_outputs_and_follows_a_moved_parameter(spy):
    assert_as_eager(trained)
    assert (spy.replays, len(spy.graphs)) == (CHECKS + 8, 2)


def test_a_step_is_replayed(spy, device):
    def run(compile):
        net = network(nn.BatchNorm1d(8), nn.Dropout(0.5)).to(device)
        return training(net, compile, accumulate=2).run(), net.state_dict(), torch.rand(3, device=device)

    assert_as_eager(run, tolerance=1e-4)
    assert (spy.replays, len(spy.graphs)) == (CHECKS + 4, 1)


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
    assert len(spy.graphs) == 1
    assert device == "cuda" or {tensor.data_ptr() for tensor in outside} <= spy.memory[0]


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
    assert (spy.replays, len(spy.graphs)) == (CHECKS + 16, 3)
    assert spy.weight.data_ptr() in spy.memory[-1]


def test_running_statistics_that_have_moved_are_still_written(spy):
    def run(compile):
        net = network(nn.BatchNorm1d(8))
        epoch = training(net, compile)
        epoch.run()
        net[1].running_mean = net[1].running_mean.clone()
        return epoch.run(), net.state_dict()

    assert_as_eager(run)
    assert len(spy.graphs) == 2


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
    replayed = cuda_graph.CudaGraphs(lambda a, b: [a.add_(1).sum() + b.sum()], [rows[:2], rows[1:]], set(), None)
    assert replayed(rows[:2], rows[1:]) == [4 + 3] and spy.replays == 0


def test_a_first_replay_that_is_wrong_falls_back(spy):
    spy.run = lambda calls: None
    assert_as_eager(trained, warns="without a CUDA graph: its first replay")
    assert spy.replays == 2  # both in the comparison


def test_a_later_capture_that_fails_falls_back(spy):
    capture = spy.capture
    spy.capture = lambda *arguments: 1 / 0 if spy.graphs else capture(*arguments)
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
    assert compiled and not spy.graphs


def test_a_sync_that_no_traced_graph_shows_is_found_before_the_capture(spy, device):
    def loss(net, x, _):
        return torch.linalg.inv(net(x)[:3] + 9 * torch.eye(3, device=x.device)).sum()

    assert_as_eager(lambda compile: with_forward(loss, network().to(device), compile).run(), tolerance=1e-4)
    assert not spy.graphs
