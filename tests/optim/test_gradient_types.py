"""Gradients that are missing under fp16, or wider than their weights."""

import signal

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, plain_net, run, samples, sgd, step


def test_under_fp16_an_optimizer_without_gradients_makes_no_step():
    nets = nn.ModuleList([plain_net(), plain_net(1)])
    weights = []

    def forward(nets, batch):
        weights.append([net[0].weight.detach().clone() for net in nets])
        return sum(net(batch[0]).square().mean() for net in nets[: 2 if tp.context().batch < 5 else 1])

    chain = tp.Step(forward=forward, precision="fp16") ** tp.ZeroGrad(nets) ** tp.Backward()
    tp.Epoch(chain ** tp.Optimize(sgd(nets[1])) ** tp.Optimize(sgd(nets[0])), nets, [samples(8)] * 7).run()
    assert [torch.equal(before, after) for before, after in zip(*weights[5:])] == [False, True]


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
def test_float32_gradients_of_bfloat16_weights_survive_a_checkpoint(tmp_path):
    def trained(folder, stops_at=None):
        net, (x, y) = plain_net().bfloat16(), samples(32)
        for parameter in net.parameters():
            parameter.grad_dtype = torch.float32

        def stop(_):
            if tp.context().step == stops_at:
                signal.raise_signal(signal.SIGINT)

        chain = step() ** learn(sgd(net), accumulate=4) ** stop
        epoch = tp.Epoch(chain, net, tp.Feed((x.bfloat16(), y), 4))
        run(epoch, run_dir=tp.RunDir(tmp_path / folder, resume=True, source=False))
        return net

    with pytest.raises(KeyboardInterrupt):
        trained("stopped", stops_at=5)
    assert_same_weights(trained("stopped"), trained("whole"))
