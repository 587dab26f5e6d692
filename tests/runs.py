"""Small runs that the tests of this folder share."""

import contextlib
import signal

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn, mean_loss


def points(count=48, features=6, classes=3):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, features, generator=generator), torch.arange(count) % classes


def mlp(*last):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3), *last)


def training(net=None, data=None, *more, criterion=None, optimizer=None, **step):
    """A training Epoch. ``data`` is a pair of tensors or ready batches, and ``more`` are further branches."""
    net = mlp() if net is None else net
    data = points() if data is None else data
    optimizer = optimizer or torch.optim.Adam(net.parameters(), 0.01)
    chain = tp.Step(criterion or nn.CrossEntropyLoss(), **step) ** tp.Split(learn(optimizer), mean_loss(), *more)
    return tp.Epoch(chain, net, tp.Feed(data, 16, shuffle=True) if isinstance(data, tuple) else data)


def validation(net):
    return tp.Epoch(tp.Step(nn.CrossEntropyLoss()) ** mean_loss(), net, tp.Feed(points(), 24))


def looped(*more, epochs=3, **options):
    train = training(None, None, *more)
    return tp.Loop(train, validation(train.module), epochs=epochs, **{"progress": False, **options})


def at_step(step, action):
    return lambda _: action() if tp.context().step == step else None


ENDINGS = {
    "finished": (lambda: None, None),
    "stopped": (lambda: tp.context().stop("enough"), None),
    "diverged": (lambda: tp.context().stop("not finite", checkpoint=False), None),
    "interrupted": (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    "failed": (lambda: 1 / 0, ZeroDivisionError),
}


def run_until(status, **options):
    """Run a Loop that ends so in its fifth batch."""
    action, error = ENDINGS[status]
    with contextlib.nullcontext() if error is None else pytest.raises(error):
        looped(at_step(4, action), **options).run()
