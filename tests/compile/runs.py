"""Small runs to make twice, eagerly and compiled. The eager one is the oracle: other tests hold it to plain PyTorch."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.helpers import update


def network(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def batches(*sizes):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(n, 4, generator=generator), torch.randint(3, (n,), generator=generator)) for n in sizes or [8] * 4
    ]


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def training(net, compile, optimizer=None, step=None, data=None, **options):
    chain = (step or tp.Step(functional.cross_entropy)) ** tp.Select(0) ** update(optimizer or sgd(net), **options)
    return tp.Epoch(chain ** tp.Mean() ** tp.Log("loss"), net, data or batches(), compile=compile)


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(tp.TorchpipeWarning) as caught:
        yield
    ours = [each for each in caught if each.category is tp.TorchpipeWarning]
    assert len(ours) == 1
    assert match in str(ours[0].message)


def assert_as_eager(run, warns=None, tolerance=1e-5):
    """``run(compile)`` gives the same either way, with no warning or just the one. Returns the compiled result."""
    torch.manual_seed(0)
    expected = run(False)
    torch.manual_seed(0)
    with one_warning(warns) if warns else contextlib.nullcontext():
        result = run(True)
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)
    return result
