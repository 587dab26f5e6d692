"""CUDA's RNG state, and the dropout state that cuDNN keeps beside it: on a stand-in, and on CUDA where there is one."""

import copy
import types

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, mean_loss, run, samples, sgd, step
from torchpipe.data.readers.replayed import SeededIterator
from torchpipe.data.seeding import GLOBAL_RNGS, seed_scope
from torchpipe.utils import rng_state


class StandInGenerator:
    """As torch's CUDA generator: an alias shares the state, but has its own flag, which any write to it sets."""

    def __init__(self):
        self.shared, self.resets_cudnn = torch.Generator().manual_seed(0), True
        self.get_state, self.initial_seed = self.shared.get_state, self.shared.initial_seed

    def graphsafe_get_state(self):
        return self.shared

    def set_state(self, state):
        self.shared.set_state(state)
        self.resets_cudnn = True

    def manual_seed(self, seed):
        self.shared.manual_seed(seed)
        self.resets_cudnn = True


@pytest.fixture
def cuda(monkeypatch):
    stand_in = types.SimpleNamespace(generator=StandInGenerator(), is_initialized=True, cudnn=torch.Generator())
    monkeypatch.setattr(torch.cuda, "default_generators", (stand_in.generator,))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: stand_in.is_initialized)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    return stand_in


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 3, num_layers=2, dropout=0.5)

    def forward(self, inputs):
        return self.lstm(inputs)[0]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def training(request, monkeypatch):
    """Builds a net and its Epoch, as a new process would. On the CPU, its dropout draws as cuDNN's does."""
    cuda = request.getfixturevalue("cuda") if request.param == "cpu" else None

    def forward(layer, inputs):
        if layer.training and cuda.generator.resets_cudnn:
            cuda.generator.resets_cudnn = False
            cuda.cudnn.manual_seed(int(torch.randint(2**31, (), generator=cuda.generator.shared)))
        mask = torch.rand(6, generator=cuda.cudnn) > 0.5 if layer.training else 1
        return (nn.functional.linear(inputs * mask, layer.weight_ih_l0[:3]),)

    def build():
        torch.manual_seed(0)
        if cuda is not None:
            cuda.generator.manual_seed(0)
        net = Recurrent().to(request.param)
        return net, tp.Epoch(step() ** learn(sgd(net)), net, tp.Feed(samples(), 8))

    if cuda is not None:
        monkeypatch.setattr(nn.LSTM, "forward", forward)
    return build


def test_validation_and_a_check_do_not_change_how_an_lstm_with_dropout_trains(training):
    alone, train = training()
    run(train, epochs=2)
    net, train = training()
    tp.check(train)
    run(train, tp.Epoch(step() ** mean_loss(), net, tp.Feed(samples(), 8)), epochs=2)
    assert_same_weights(net, alone)


def test_an_lstm_with_dropout_resumes_exactly(training, tmp_path):
    nets = {}
    for name, updates in [("parts", 5), ("parts", 12), ("whole", 12)]:
        nets[name], train = training()
        run(train, epochs=None, updates=updates, run_dir=tp.RunDir(tmp_path / name, resume=True, source=False))
    assert_same_weights(nets["parts"], nets["whole"])


def test_seeding_a_batch_does_not_make_cudnn_seed_again(cuda):
    cuda.generator.resets_cudnn, before = False, cuda.generator.get_state()
    with seed_scope(GLOBAL_RNGS, torch.device("cuda", 0)) as seed:
        seed(1, 2)
        assert not torch.equal(cuda.generator.get_state(), before)
    assert torch.equal(cuda.generator.get_state(), before)
    assert not cuda.generator.resets_cudnn


def test_a_stream_that_draws_on_the_gpu_is_seeded_by_its_position(cuda):
    def draws():
        while True:
            yield float(torch.rand((), generator=cuda.generator.shared))

    whole = SeededIterator(draws, 7, torch.device("cuda", 0))
    resumed = copy.copy(whole)
    resumed.index = 2
    assert whole.take(4)[2:] == resumed.take(2)


def test_a_block_that_initializes_cuda_leaves_its_generator_unused(cuda):
    cuda.is_initialized, before = False, cuda.generator.get_state()
    with rng_state.preserved():
        cuda.is_initialized = True
        torch.rand(3, generator=cuda.generator.shared)
    assert torch.equal(cuda.generator.get_state(), before)
