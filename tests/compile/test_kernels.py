"""Generated kernels, the check on them, and the fallbacks when one of them fails."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import assert_as_eager, batches, network, sgd, training
from tests.helpers import update
from tests.processes import run_script
from torchpipe.compile.torch_private import inductor
from torchpipe.utils.torch_private import tensor_version


class Mixed(nn.Module):
    """A little of everything that the CPU plug-in replaces, with dropout after the layouts that change."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(1, 16, 3, padding=1), nn.Dropout(0.2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        self.convolve = nn.Sequential(*layers, nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.Conv2d(16, 8, 1))
        self.head = nn.Linear(128, 3)

    def forward(self, x):
        tokens = functional.dropout(self.convolve(x.repeat(1, 16).view(-1, 1, 8, 8)), 0.2).view(-1, 2, 4, 16)
        attended = functional.scaled_dot_product_attention(tokens, tokens, tokens)
        attended = functional.dropout(attended.mT, 0.2) + functional.dropout(attended.mT, 0.2)  # not contiguous
        return self.head(functional.dropout(attended.flatten(1), 0.2))


@pytest.mark.inductor
def test_generated_kernels_train_as_eager_ones_with_the_same_dropout(device):
    def run(compile):
        net = Mixed().to(device)
        return training(net, compile, accumulate=2).run(), net.state_dict(), torch.rand(3, device=device)

    assert_as_eager(run, tolerance=1e-4 if device == "cpu" else 1e-2)  # cuDNN rounds to TF32


@pytest.mark.inductor
def test_an_index_out_of_range_is_an_error_and_does_not_abort_the_threads():
    net, ids, labels = nn.Embedding(100, 50), torch.randint(100, (4096,)), torch.randint(50, (4096,))
    labels[0] = -100
    step = tp.Step(forward=lambda net, sample: (functional.cross_entropy(net(sample[0])[sample[2]], sample[1]),))
    data = [(ids, labels, torch.arange(4096) - 100)]
    torch.set_num_threads(2)
    try:
        epoch = training(net, True, step=step, data=data)
        epoch.run()
        for column, wrong in zip(data[0], (100, -1, -4097)):
            right, column[-1] = int(column[-1]), wrong
            with pytest.raises(IndexError, match=f"Index {wrong} is out of bounds"):
                epoch.run()
            column[-1] = right
    finally:
        torch.set_num_threads(1)


@pytest.mark.inductor
@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_that_only_eager_kernels_check_is_an_error(threads):
    uses = [
        lambda table, index: table * functional.one_hot(index, num_classes=5),
        lambda table, index: torch.index_select(table, 1, index=index),
        lambda table, index: table.index_add(1, index, table[:, :3], alpha=2),
        lambda table, index: table.clone().index_copy_(1, index, table[:, :3]),
    ]

    def forward(net, indices):
        return (sum(use(net.weight, index).square().mean() for use, index in zip(uses, indices)),)

    def run(compile):
        epochs.append(training(nn.Linear(5, 3, bias=False), compile, step=tp.Step(forward=forward), data=[indices]))
        return epochs[-1].run()

    indices, epochs = [torch.tensor([0, 4, 2]) for _ in uses], []
    torch.set_num_threads(threads)
    try:
        assert_as_eager(run)
        for epoch, index, wrong in itertools.product(epochs, indices, (-1, 5)):
            index[1] = wrong
            with pytest.raises((IndexError, RuntimeError)):
                epoch.run()
            index[1] = 4
    finally:
        torch.set_num_threads(1)


@pytest.mark.inductor
@pytest.mark.parametrize("gives_view", [False, True])
def test_generated_code_is_called_directly_only_where_that_is_the_same(gives_view):
    def function(x):
        return [x.add_(1)[1:] if gives_view else x.add_(1) * 2]

    x, expected = torch.zeros(3), torch.zeros(3)
    kernel = inductor.generate_kernels(inductor.lower(function, [x], {}), [x], None)
    for _ in range(3):
        version = tensor_version(x)
        torch.testing.assert_close((kernel(x), x), (function(expected), expected))
        assert tensor_version(x) != version  # or autograd would miss the write
        assert torch.is_grad_enabled()
    assert kernel._is_direct != gives_view


def trained(compile):
    net = network(nn.BatchNorm1d(8), nn.Dropout(0.5))
    kept = tp.Select("predictions") ** tp.Collect() ** tp.Log("kept")
    chain = tp.Step(functional.cross_entropy) ** tp.Split(tp.Select("loss") ** update(sgd(net), accumulate=2), kept)
    epoch = tp.Epoch(chain, net, batches(), compile=compile)
    first = epoch.run()
    net[0].weight.data = net[0].weight.data * 2
    return first, epoch.run(), net.state_dict()


def test_without_a_cpp_compiler(tmp_path):
    script = """
import os, torch._inductor.config
from tests.compile.test_kernels import *
torch._inductor.config.cpp.cxx = (os.environ["CXX"],)  # torch has read the variable already
assert_as_eager(trained, warns="C++ compiler")
"""
    done = run_script("-c", script, CXX=tmp_path / "missing", TORCHINDUCTOR_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr


def test_wrong_kernels_are_caught_before_they_are_used(monkeypatch):
    def negated(graph, *_):
        return lambda *given: [-each if torch.is_tensor(each) else each for each in graph(*given)]

    monkeypatch.setattr(inductor, "generate_kernels", negated)
    assert_as_eager(trained, warns="runs on torch's own kernels, as its compiled form gave other results")


@pytest.mark.inductor
@pytest.mark.parametrize("other", ["cpu", "meta"])
def test_settings_for_the_cpu_reach_no_other_device(other, monkeypatch):
    received = {}
    monkeypatch.setattr("torch._inductor.compile", lambda graph, inputs, settings: received.update(settings) or graph)
    inductor.generate_kernels(torch.fx.symbolic_trace(nn.ReLU()), [torch.ones(2, device=other)], None)
    assert received["fallback_random"]
    for name in ("pattern_matcher", "emulate_precision_casts", "size_asserts", "alignment_asserts"):
        assert (name in received) == (other == "cpu")
