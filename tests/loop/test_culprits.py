"""Which samples are blamed for a spike, and for a gradient that is not finite."""

import math

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn, noisy_net, samples, sgd


def explained(targets, batch_size=8, accumulate=1, *more):
    """The explanation of a run with these targets in place of the usual ones."""
    x, _ = samples(128)
    y = x[:, :3].clone()
    for index, value in targets.items():
        y[index, index % 3] = value
    net = noisy_net()
    chain = tp.Step(nn.MSELoss()) ** learn(sgd(net, 0.01), *more or [tp.SkipSpikes(window=12)], accumulate=accumulate)
    return tp.explain(tp.Loop(tp.Epoch(chain, net, tp.Feed((x, y), batch_size)), epochs=1, progress=False))


@pytest.mark.parametrize(
    ("targets", "batch_size", "accumulate"),
    [
        ({115: 1e5}, 4, 1),
        ({119: -3e3}, 16, 1),
        ({113: 1e5, 118: 1e5}, 8, 1),
        ({112: 1e5, 113: -2e5, 119: 1e5}, 8, 1),
        ({117: 1e5}, 4, 4),
        ({113: 1e5, 126: 1e5}, 4, 4),
        ({113: math.nan, 118: math.inf}, 8, 1),
    ],
)
def test_just_the_planted_samples_are_blamed_despite_batch_norm_and_dropout(targets, batch_size, accumulate):
    found = explained(targets, batch_size, accumulate)
    assert (found.update, found.samples) == (min(targets) // (batch_size * accumulate), sorted(targets))
    assert found.cause == "data"


@pytest.mark.parametrize("step", [2, 5, 6])
def test_no_sample_of_an_ordinary_batch_is_blamed(step):
    found = explained({}, 16, 1, tp.PerUpdate(lambda each: tp.SKIP if tp.context().step == step else each))
    assert (found.update, found.samples, found.cause) == (step, [], "state")


def test_at_most_eight_samples_are_named():
    assert explained(dict.fromkeys(range(16, 32), math.nan), 4, 4).samples == list(range(16, 24))


def test_the_layer_of_a_spike_is_that_of_the_batch_s_largest_gradient():
    x, _ = samples(16)
    y = torch.zeros(16, 3).index_fill(0, torch.tensor(5), 1e5)
    net = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, affine=False), nn.Linear(3, 3, bias=False))
    nn.MSELoss()(net(x), y).backward()
    name, _ = max(net.named_parameters(), key=lambda each: each[1].grad.abs().max())
    chain = tp.Step(nn.MSELoss()) ** learn(sgd(net), tp.PerUpdate(lambda _: tp.SKIP))
    found = tp.explain(tp.Loop(tp.Epoch(chain, net, tp.Feed((x, y), 16)), epochs=1))
    assert (found.samples, f"{found.layer}.weight") == ([5], name)
