"""tp.find_learning_rate."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn
from tests.runs import mlp, points, training, validation

LOSS = nn.CrossEntropyLoss()


def grouped(net):
    return torch.optim.SGD([{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.05}], 0.1, 0.9)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_losses_are_those_of_a_plain_loop_at_rising_rates(accumulate):
    net, (x, y) = mlp(), points()
    twin, batches = copy.deepcopy(net), list(zip(x.split(16), y.split(16)))
    optimizer = grouped(net)
    decay = tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total))
    epoch = tp.Epoch(tp.Step(LOSS) ** learn(optimizer, accumulate=accumulate) ** decay, net, batches)
    found = tp.find_learning_rate(epoch, start=1e-3, end=0.1, updates=9)
    by_hand, expected = grouped(twin), []
    for number, rate in enumerate(np.geomspace(1e-3, 0.1, 9)):
        by_hand.param_groups[0]["lr"], by_hand.param_groups[1]["lr"] = rate, rate / 2
        window = [batches[(number * accumulate + index) % 3] for index in range(accumulate)]
        loss = sum(LOSS(twin(inputs), labels) for inputs, labels in window) / accumulate
        by_hand.zero_grad()
        loss.backward()
        by_hand.step()
        expected.append(loss.item())
    assert found.losses == pytest.approx(expected, rel=1e-5) and found.rates[::4] == pytest.approx([1e-3, 1e-2, 0.1])


def test_a_run_after_it_is_bit_equal_to_one_without():
    def history(searches):
        torch.manual_seed(0)
        train = training(mlp(nn.Dropout(0.2)))
        if searches:
            tp.find_learning_rate(train)
        return dict(tp.Loop(train, epochs=2, progress=False).run())

    assert history(True) == history(False)


@pytest.mark.parametrize("scale", [0.1, 1, 30])
def test_it_ends_at_the_blow_up_and_suggests_a_rate_that_is_stable_and_fast(scale):
    """Gradient descent on a quadratic is stable below two over the greatest curvature."""
    inputs = scale * torch.randn(256, 4)
    net = nn.Linear(4, 1, bias=False)
    limit = 2 / torch.linalg.eigvalsh(2 * inputs.T @ inputs / 256).max().item()
    data = [(inputs, inputs.sum(1, keepdim=True) + scale * torch.randn(256, 1))]
    epoch = training(net, data, criterion=nn.MSELoss(), optimizer=torch.optim.SGD(net.parameters()))
    found = tp.find_learning_rate(epoch, end=1e4)
    assert limit / 30 < found.suggestion < limit and limit < found.rates[-1] < 20 * limit
    assert "suggestion=" in repr(found)


def test_a_loss_that_never_falls_gives_no_suggestion_and_still_draws():
    found = tp.find_learning_rate(training(), start=1e-12, end=1e-11, updates=30)
    assert found.suggestion is None and "never fell" in repr(found)
    assert found.plot().axes[0].get_xscale() == "log" and found._repr_png_().startswith(b"\x89PNG")


def test_mistakes_name_the_repair():
    with pytest.raises(tp.PipelineError, match="needs one update"):
        tp.find_learning_rate(validation(mlp()))
    with pytest.raises(tp.PipelineError, match=r"loop\.find"):
        tp.find_learning_rate(tp.Loop(training()))
    with pytest.raises(tp.PipelineError, match="must rise"):
        tp.find_learning_rate(training(), start=1, end=0.1)
    with pytest.raises(tp.PipelineError, match="is an iterator"):
        tp.find_learning_rate(training(None, iter([points()])))
