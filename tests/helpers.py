"""Small models, data and chains that many tests share."""

import re
import textwrap
import types

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp


def samples(count=50, seed=1):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, generator=generator)
    return inputs, (inputs[:, :3] + 0.5 * torch.randn(count, 3, generator=generator)).argmax(1)


def loader(count=50, batch_size=8, **options):
    return DataLoader(TensorDataset(*samples(count)), batch_size, **options)


def batches(count=5, size=4):
    inputs, targets = samples(count * size)
    return list(zip(inputs.split(size), targets.split(size)))


def noisy_net(seed=0):
    """A model whose result depends on the generators and on its mode."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def plain_net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(module, lr=0.1, **options):
    return torch.optim.SGD(module.parameters(), lr, **options)


def step(**options):
    return tp.Step(nn.CrossEntropyLoss(), **options)


def learn(optimizer, **options):
    return tp.Select("loss") ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer, **options)


def report():
    return tp.Split(
        tp.Select("loss") ** tp.Mean() ** tp.Log("loss"),
        tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy"),
    )


def run(*stages, epochs=1, **options):
    return tp.Loop(*stages, epochs=epochs, progress=False, **options).run()


def assert_same_weights(first, second, tolerance=0.0):
    first, second = (each.state_dict() if isinstance(each, nn.Module) else each for each in (first, second))
    torch.testing.assert_close(dict(first), dict(second), rtol=tolerance, atol=tolerance)


def code_blocks(page):
    """The Python examples on a reStructuredText page."""
    blocks = re.findall(r"^\.\. code-block:: python\n((?:\n| +.*\n)+)", page.read_text(), re.MULTILINE)
    return [textwrap.dedent(block) for block in blocks]


def executed(source):
    """The names that running ``source`` defines, as attributes."""
    names = {"__name__": "recipe"}
    exec(source, names)
    return types.SimpleNamespace(**names)


class Spy(tp.Operation):
    """Notes what passes, or what ``see`` makes of it."""

    def __init__(self, see=lambda data: data):
        self.see, self.seen = see, []

    def forward(self, data):
        self.seen.append(self.see(data))
        return data


def values(*numbers, **options):
    """An evaluation Epoch whose summary holds the next of ``numbers`` as ``value`` in each round."""
    chain = tp.Lambda(lambda _: numbers[tp.context().epoch]) ** tp.Log("value")
    return tp.Epoch(chain, nn.Linear(1, 1), [torch.zeros(1)], **options)
