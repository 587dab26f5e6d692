"""A Step whose trace breaks has the stretches between the breaks compiled."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, one_warning, training
from torchpipe.compile import compiled_step


def branching(net, sample):
    hidden = net[:2](sample[0])
    if hidden.sum() > 0:
        hidden = hidden * 0.5
    loss = functional.cross_entropy(net[2:](hidden), sample[1])
    tp.context().log("seen", loss.detach())
    return (loss,)


@pytest.mark.parametrize("kernels", ["torch's", pytest.param("generated", marks=pytest.mark.inductor)])
def test_the_code_around_a_branch_on_a_value_is_compiled(compiled, kernels):
    def run(compile):
        net, data = network(nn.BatchNorm1d(8)), batches(*[8] * (8 if kernels == "torch's" else 4))
        data[-1][1][:6] = -100
        step = tp.Step(forward=branching if kernels == "torch's" else printing)
        return training(net, compile, step=step, data=data, accumulate=2).run(), net.state_dict()

    assert_as_eager(run, warns="is compiled in stretches, as its trace breaks")
    assert len(compiled) >= (2 if kernels == "torch's" else 1)


def printing(net, sample):
    print(end="")
    return (functional.cross_entropy(net(sample[0]), sample[1]),)


def penalised(first):
    def forward(net, sample):
        print(end="")
        inputs = sample[0].clone().requires_grad_()
        print(end="")
        score = net(inputs).sum()
        print(end="")
        if tp.context().step < first:
            return (score,)
        return (torch.autograd.grad(score, inputs, create_graph=True)[0].square().sum(),)

    return tp.Step(forward=forward)


def test_a_stretch_that_is_differentiated_twice_is_never_compiled(compiled, monkeypatch):
    monkeypatch.setattr(compiled_step, "PATIENCE", 3)

    def run(compile):
        net = network()
        training(net, compile, step=penalised(2), data=batches(*[8] * 8)).run()
        return net.state_dict()

    assert_as_eager(run, warns="in stretches")
    assert not compiled


def test_a_second_derivative_that_comes_late_is_an_error_and_then_runs_eagerly():
    epoch = training(network(), True, step=penalised(4), data=batches(*[8] * 6))
    with one_warning("in stretches"), pytest.raises(tp.PipelineError, match=r"twice.*Run again"):
        epoch.run()
    assert epoch.run()["loss"] > 0
