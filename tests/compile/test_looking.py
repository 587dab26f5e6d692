"""Indices and Watch with a compiled Step."""

import torch
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, training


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
