"""The comparison with eager mode accepts rounding, rejects small true errors, and leaves no trace."""

import concurrent.futures
import itertools

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, training
from torchpipe.compile import verify
from torchpipe.compile.torch_private import inductor


def gradients_of(net, labels, layout, precision, scale=1):
    def function(images, *parameters):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision is verify.HALF):
            loss = functional.cross_entropy(net(images.contiguous(memory_format=layout)), labels)
        return [loss, *torch.autograd.grad(loss * scale, parameters)]

    return function


@pytest.mark.parametrize(("precision", "wrong_scale"), [(verify.HALF, -1), (verify.FULL, 1.05)], ids=["bf16", "fp32"])
def test_resnet_18_in_another_memory_layout_is_accepted_and_a_wrong_gradient_is_not(precision, wrong_scale):
    net, images, labels = torchvision.models.resnet18(num_classes=10), torch.randn(8, 3, 32, 32), torch.arange(8)
    inputs, before = [images, *net.parameters()], [each.clone() for each in net.parameters()]
    verifier = verify.Verifier((), (1, 1), precision)
    eager = gradients_of(net, labels, torch.contiguous_format, precision)
    verifier.compare("it", gradients_of(net, labels, torch.channels_last, precision), eager, inputs)
    with pytest.raises(verify.Mismatch):
        verifier.compare("it", gradients_of(net, labels, torch.channels_last, precision, wrong_scale), eager, inputs)
    assert all(map(torch.equal, net.parameters(), before))


def test_kernels_whose_gradients_are_one_percent_off_are_caught(monkeypatch):
    def generate(graph, *_):
        return torch.no_grad()(lambda *given: [*(results := graph(*given))[:-2], results[-2] * 1.01, results[-1]])

    monkeypatch.setattr(inductor, "generate_kernels", generate)
    assert_as_eager(lambda compile: training(network(), compile).run(), warns="other results than an eager step")


@pytest.mark.parametrize("size", [10, verify.SKETCH_SIZE, 300_000])
def test_a_sketch_keeps_norms(size):
    for tensor in (torch.ones(size), torch.randn(size), functional.one_hot(torch.tensor(7), size).float()):
        assert 0.2 < verify._sketch(tensor).norm() / tensor.norm() < 2


class Penalised(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(4, 4), nn.Linear(4, 1)

    def forward(self, sample):
        inputs = sample[0][:, None].detach().requires_grad_()
        score = self.head(self.layer(inputs)[0])
        (slope,) = torch.autograd.grad(score.sum(), inputs, create_graph=True)
        return ((score - 1).square().mean() + 0.1 * slope.square().mean(),)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_gradient_penalty_through_a_recurrent_layer_is_trained(kind):
    def run(compile):
        net = Penalised(kind)
        return training(net, compile, step=tp.Step(forward=lambda net, sample: net(sample))).run(), net.state_dict()

    assert_as_eager(run, warns="differentiates a recurrent layer twice")


def peak_bytes(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(("is_frozen", "most"), [(True, 0.1), (False, 1.3)])
def test_compiling_makes_no_copy_of_the_weights_and_holds_one_set_of_gradients(is_frozen, most):
    base = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).requires_grad_(not is_frozen)
    net = nn.Sequential(nn.Linear(4, 1024), base, nn.Linear(1024, 3))
    training(net, False, torch.optim.SGD(net.parameters())).run()
    epoch = training(net, True, torch.optim.SGD(net.parameters()))
    assert peak_bytes(epoch.run) < most * sum(each.nbytes for each in net.parameters())


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(0.9),
        lambda weight: weight.detach()[0].add_(1),
        lambda weight: functional.embedding(torch.tensor([0]), weight, max_norm=0.1),
    ],
)
def test_a_dry_run_undoes_a_write_to_a_weight_matrix(write):
    def forward(net, sample):
        write(net[0].weight)
        return (net(sample[0]).square().mean(),)

    def run(compile):
        net = network()
        return training(net, compile, step=tp.Step(forward=forward)).run(), net.state_dict()

    assert_as_eager(run)


@pytest.mark.parametrize("good_batches", [0, 3])
def test_an_error_under_autocast_leaves_autocast_closed(good_batches):
    def fail_and_train_another_model():
        data, step = batches(), tp.Step(functional.cross_entropy, precision="bf16")
        data[good_batches][1].add_(5)
        with pytest.raises((IndexError, RuntimeError)):
            training(network(), True, step=step, data=data).run()
        other = training(network(), False, step=step, data=batches(8))
        return torch.is_autocast_enabled("cpu"), other.run()["loss"], other.run()["loss"]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # autocast's state belongs to the thread
        is_enabled, first, second = pool.submit(fail_and_train_another_model).result()
    assert not is_enabled
    assert second < first
