"""What people write is captured: messages, and gradients in forward."""

import logging
import warnings

import pytest
import torch
from torch.nn import functional

import torchpipe as tp
from tests.capture.runs import assert_as_eager, batches, learn, network, sgd, training

LOGGER = logging.getLogger(__name__)


def test_messages_come_once_per_batch(compiled, caplog):
    def forward(net, sample):
        loss = functional.cross_entropy(net(sample[0]), sample[1])
        LOGGER.warning("loss %.3f", loss.detach(), extra={"part": 1})
        LOGGER.debug("unheard")
        warnings.warn("old", FutureWarning, stacklevel=1)
        return (loss,)

    def run(compile):
        caplog.clear()
        with pytest.warns(FutureWarning, match="old") as caught:
            training(network(), compile, step=tp.Step(forward=forward)).run()
        losses = [float(record.getMessage()[5:]) for record in caplog.records if record.name == __name__]
        return losses, sum(each.category is FutureWarning for each in caught)

    losses, warned = assert_as_eager(run, tolerance=2e-3)
    assert (len(losses), warned, len(compiled)) == (4, 4, 1)


def test_a_library_that_logs(compiled):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)

    def run(compile):
        net, ids = transformers.GPT2LMHeadModel(config), torch.randint(9, (2, 4))
        return training(net, compile, data=[{"input_ids": ids, "labels": ids}] * 2).run(), net.state_dict()

    assert_as_eager(run, tolerance=1e-4)
    assert len(compiled) == 1


def slopes(net, sample):
    x = sample[0].detach().requires_grad_()
    return (torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().mean(),)


def backward_of_its_own(net, sample):
    net(sample[0]).square().mean().backward()
    return (net(sample[0]).mean(),)


@pytest.mark.parametrize("forward", [pytest.param(slopes, marks=pytest.mark.inductor), backward_of_its_own])
def test_gradients_in_forward(forward, compiled):
    def run(compile):
        net = network()
        optimizer = sgd(net)
        update = tp.Backward() ** tp.Optimize(optimizer) ** tp.ZeroGrad(optimizer)
        tp.Epoch(tp.Step(forward=forward) ** tp.Select(0) ** update, net, batches(), compile=compile).run()
        return net.state_dict()

    assert_as_eager(run, warns=None if forward is slopes else "runs eagerly")
    assert len(compiled) == (forward is slopes)


def test_gradients_in_forward_are_not_compiled_apart():
    def run(compile):
        net = network()
        chain = tp.Step(forward=slopes) ** (lambda losses: losses[0]) ** learn(sgd(net))
        tp.Epoch(chain, net, batches(), compile=compile).run()
        return net.state_dict()

    assert_as_eager(run, warns="differentiates by its inputs")
