"""Code that compiles: changing shapes, messages, gradients in forward, recurrent layers."""

import logging
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, sgd, training
from tests.helpers import update
from torchpipe.compile import compiled_step
from torchpipe.compile.torch_private import inductor

LOGGER = logging.getLogger(__name__)


@pytest.mark.inductor
def test_changing_shapes_share_one_graph_and_draw_as_an_eager_run(compiled, monkeypatch):
    monkeypatch.setattr(compiled_step, "PATIENCE", 64)

    def run(compile):
        net, data = network(nn.Dropout(0.3)), batches(*range(3, 30))
        result = training(net, compile, data=data).run()
        assert not any(vars(x) for x, _ in data)
        return result, net.state_dict(), torch.rand(2)

    assert_as_eager(run, tolerance=1e-4)
    assert len(compiled) == 1


def test_a_branch_on_a_dynamic_length_is_taken_afresh():
    def forward(net, sample):
        return (functional.cross_entropy(net(sample[0]), sample[1]) * (2 if len(sample[0]) > 6 else 1),)

    data = batches(3, 4, 5, 9, 6, 1, 7)
    assert_as_eager(lambda compile: training(network(), compile, step=tp.Step(forward=forward), data=data).run())


def test_lengths_that_the_kernels_do_not_hold_for_get_kernels_of_their_own(compiled, monkeypatch):
    generate = inductor.generate_kernels

    def relying_on_the_length(graph, inputs, graph_pass):
        kernel, lengths = generate(graph, inputs, graph_pass), [n for n in inputs if isinstance(n, torch.SymInt)]
        if not lengths:
            return kernel
        is_long = bool(lengths[0] > 6)
        return lambda *given: kernel(*given) if (next(n for n in given if isinstance(n, int)) > 6) == is_long else None

    monkeypatch.setattr(inductor, "generate_kernels", relying_on_the_length)
    assert_as_eager(lambda compile: training(network(), compile, data=batches(3, 4, 5, 9, 6, 7)).run())
    assert len(compiled) == 2 + 2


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
        learning = tp.Backward() ** tp.Optimize(optimizer) ** tp.ZeroGrad(optimizer)
        tp.Epoch(tp.Step(forward=forward) ** tp.Select(0) ** learning, net, batches(), compile=compile).run()
        return net.state_dict()

    assert_as_eager(run, warns=None if forward is slopes else "runs eagerly")
    assert len(compiled) == (forward is slopes)


def test_gradients_in_forward_are_not_compiled_separately():
    def run(compile):
        net = network()
        chain = tp.Step(forward=slopes) ** (lambda losses: losses[0]) ** update(sgd(net))
        tp.Epoch(chain, net, batches(), compile=compile).run()
        return net.state_dict()

    assert_as_eager(run, warns="needs gradients for its inputs")


def recurrent(make, lengths=(5, 5)):
    def forward(rnn, sample):
        outputs, last = rnn(sample[0], rnn(sample[0])[1])
        return (outputs.sin().mean() + sum(part.square().mean() for part in last),)

    def run(compile):
        rnn, data = make(), [(torch.randn(length, 3, 4),) for length in lengths]
        result = training(rnn, compile, step=tp.Step(forward=forward), data=data).run()
        chain = tp.Step(forward=forward) ** tp.Select(0) ** tp.Mean() ** tp.Log("loss")
        valid = tp.Epoch(chain, rnn, data[:1], compile=compile)
        return result, valid.run(), rnn.state_dict()

    return run


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, bias=False, dropout=0.3, bidirectional=True),
        lambda: nn.GRU(4, 6, 2, batch_first=True, dropout=0.3, bidirectional=True),
        lambda: nn.RNN(4, 6),
        lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False),
    ],
)
def test_recurrent_layers(make, compiled):
    assert_as_eager(recurrent(make))
    assert len(compiled) == 2


@pytest.mark.inductor
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_on_sequences_of_any_length(kind, compiled, monkeypatch):
    def run(compile):
        rnn, data = kind(4, 6), [(torch.randn(length, 3, 4),) for length in range(2, 9)]
        forward = tp.Step(forward=lambda rnn, sample: (rnn(sample[0])[0].sin().mean(),))
        return training(rnn, compile, step=forward, data=data).run(), rnn.state_dict()

    monkeypatch.setattr(compiled_step, "PATIENCE", 64)
    assert_as_eager(run)
    assert len(compiled) == 1


def test_a_projecting_lstm_runs_as_it_was_traced(compiled):
    def run(compile):
        forward = tp.Step(forward=lambda rnn, sample: (rnn(sample[0])[0].mean(),))
        return training(nn.LSTM(4, 6, proj_size=2), compile, step=forward).run()

    assert_as_eager(run)
    assert not compiled
