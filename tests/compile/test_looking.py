"""Indices and Watch with a compiled Step."""

import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, sgd, training
from tests.helpers import assert_same_weights, update


def test_a_step_may_weigh_its_samples_by_their_indices(compiled):
    weights = torch.rand(40)

    def forward(net, batch):
        losses = functional.cross_entropy(net(batch[0]), batch[1], reduction="none")
        return ((losses * weights[tp.context().indices]).mean(),)

    def run(compile):
        net = network()
        training(net, compile, step=tp.Step(forward=forward), data=tp.Feed(batches(40)[0], 2, shuffle=True)).run()
        return net.state_dict()

    assert_as_eager(run)
    assert len(compiled) == 1


class Counting(nn.Module):
    def forward(self, x):
        self.seen.add_(1)
        return x * self.seen.sqrt()


def trained(compile, watch, wrap=lambda net: net):
    torch.manual_seed(0)
    counting = Counting()
    counting.seen = torch.zeros(())
    net = network(nn.BatchNorm1d(8), nn.Dropout(), counting)

    def forward(net, batch):
        loss = functional.cross_entropy(net(batch[0].mul_(2)), batch[1])
        tp.context().log("loss", loss)
        return (loss,)

    chain = tp.Step(forward=forward) ** tp.Select(0) ** update(sgd(net), accumulate=2)
    epoch = tp.Epoch(chain ** tp.Watch(net, 2) if watch else chain, wrap(net), batches(*[8] * 10), compile=compile)
    return net, dict(tp.Loop(epoch, epochs=1, progress=False).run())


def test_watching_changes_nothing_and_needs_no_graph(compiled):
    plain, plain_history = trained(compile=True, watch=False)
    graphs = len(compiled)
    net, history = trained(compile=True, watch=True)
    assert len(compiled) == 2 * graphs > 0
    assert_same_weights(net, plain)
    assert history["train/loss"] == plain_history["train/loss"]
    torch.testing.assert_close(history, trained(compile=False, watch=True)[1], rtol=1e-3, atol=1e-5)


def test_a_module_that_the_user_compiled_is_watched_without_a_further_trace():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    _, history = trained(compile=False, watch=True, wrap=lambda net: torch.compile(net, backend=backend))
    assert len(graphs) == 1
    torch.testing.assert_close(history, trained(compile=False, watch=True)[1])
