"""All that a Step changes besides its result: attributes, buffers, parameters and inputs."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, training
from torchpipe.compile.torch_private import inductor


class Meddling(nn.Linear):
    def __init__(self, meddle):
        super().__init__(8, 8)
        self.meddle, self.last = meddle, None
        self.register_buffer("level", torch.ones(8))

    def forward(self, x):
        return super().forward(self.meddle(self, x))


def meddled(meddle):
    def run(compile):
        net = network(Meddling(meddle))
        report = tp.Step(functional.cross_entropy) ** tp.Select(0) ** tp.Mean() ** tp.Log("loss")
        valid = tp.Epoch(report, net, batches(), compile=compile)
        history = tp.Loop(training(net, compile), valid, epochs=2, progress=False).run()
        return dict(history), net.state_dict(), net[1].last

    return run


def hooking(layer, x):
    layer.last = None
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * -0.5)
    layer.last = x.detach().sum()
    tp.context().log("sum", layer.last)
    return x


def averaging(layer, x):
    layer.level.data = 0.9 * layer.level.data + 0.1 * x.mean(0)
    return x - layer.level


def assigning_twice(layer, x):
    earlier = layer.level.data
    layer.level.data = earlier + x.std(0)
    x = x * layer.level.clone()
    layer.level.data = layer.level / 2
    return x + earlier


def writing_through_data(layer, x):
    layer.level.data.mul_(0.9).add_(x.data.mean(0))
    layer.weight.data.copy_(layer.weight.data.renorm(2, 0, 0.3))
    return x + layer.level


@pytest.mark.parametrize("meddle", [hooking, averaging, assigning_twice, writing_through_data])
def test_a_side_effect_is_compiled_and_kept(meddle, compiled):
    assert_as_eager(meddled(meddle))
    assert len(compiled) == 2


@pytest.mark.inductor
def test_generated_kernels_keep_side_effects_too():
    assert_as_eager(meddled(lambda layer, x: writing_through_data(layer, assigning_twice(layer, hooking(layer, x)))))


def replacing_a_weight(layer, x):
    if layer.training:
        layer.weight.data = layer.weight.data.renorm(2, 0, 0.3)
    return x


def test_a_parameter_that_is_given_other_memory_runs_eagerly():
    assert_as_eager(meddled(replacing_a_weight), warns="weight.data.copy_")


@pytest.mark.parametrize("spoil", [lambda level: level.clone(), lambda level: level.add_(0.01)])
def test_kernels_that_write_other_values_than_an_eager_step_are_caught(spoil, monkeypatch):
    def generate(graph, *_):
        return torch.no_grad()(lambda *given: graph(*[spoil(t) if t is total else t for t in given]))

    def run(compile):
        total.fill_(100)
        step = tp.Step(forward=lambda net, sample: (net(sample[0]).square().mean(), total.add_(0.001).sum()))
        return training(network(nn.BatchNorm1d(8)), compile, step=step).run(), total.clone()

    total = torch.zeros(4)
    monkeypatch.setattr(inductor, "generate_kernels", generate)
    assert_as_eager(run, warns="other results than an eager step")
