"""Train and eval mode, of modules and of optimizers."""

import copy
import random
import signal

import numpy as np
import pytest
import schedulefree
import torch
from torch import nn
from torch.nn import functional as F

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, report, run, sgd, step
from tests.hugging_face import fit, language_model, padded, sentences


class FrozenStatistics(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


@pytest.mark.parametrize("wrap", [lambda net: net, nn.Sequential], ids=["root", "inside"])
def test_a_train_override_runs_on_a_new_model(wrap):
    net = wrap(FrozenStatistics(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
    twin = copy.deepcopy(net).train()
    optimizer = sgd(twin)
    for x, y in batches() * 2:
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizer.step()
    fit(net, batches(), batches(), epochs=2)
    assert_same_weights(net, twin)


def test_a_part_that_the_user_put_in_eval_mode_stays_so():
    net = nn.Sequential(FrozenStatistics(nn.Linear(6, 6), nn.BatchNorm1d(6)), noisy_net())
    net[1][1].eval()
    fit(net, batches())
    assert [net[0][1].num_batches_tracked, net[1][1].num_batches_tracked] == [0, 0]


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_a_trained_backbone_in_eval_mode_is_put_in_train_mode(kind):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=kind == "GPT2")
    net = peft.get_peft_model(language_model(kind).eval(), config)
    loop = tp.recipe(net, [padded(sentences())], optimizer=sgd(net), epochs=2, progress=False)
    loop.run()
    adapted = [part for part in net.modules() if any(parameter.requires_grad for parameter in part.parameters())]
    assert len(adapted) > 5 and all(part.training for part in adapted)
    assert not net.get_input_embeddings().training


def test_a_frozen_backbone_in_eval_mode_is_no_mistake():
    net = nn.Sequential(noisy_net().eval().requires_grad_(False), nn.Linear(3, 3))
    fit(net, batches())
    assert net.training and not net[0].training


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.torch, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.others = random.Random(1), np.random.RandomState(1)

    def draw(self):
        return torch.rand((), generator=self.torch).item(), *(each.random() for each in (self.numpy, *self.others))

    def forward(self, inputs):
        return inputs + 0.1 * sum(self.draw())


@pytest.mark.parametrize("in_transform", [False, True])
def test_evaluation_leaves_the_models_own_generators_alone(in_transform, tmp_path):
    def launch(evaluations, folder=None, interrupts=False):
        def watch(_):
            drawn.append(net[0].draw())
            if interrupts and len(drawn) == 5:
                signal.raise_signal(signal.SIGINT)

        net = nn.Sequential(Noise(), plain_net())
        shift = (lambda row: (row[0] + net[0].numpy.random(), row[1])) if in_transform else None
        data = tp.Feed(batches(1, 8)[0], 4, transform=shift)
        valid = [tp.Epoch(step() ** tp.Split(report(), watch), net, data, name=name) for name in evaluations]
        run_dir = folder and tp.RunDir(folder, resume=True, source=False)
        return net, run(tp.Epoch(step() ** learn(sgd(net)), net, batches()), *valid, epochs=3, run_dir=run_dir)

    drawn = []
    net, history = launch("ab")
    assert_same_weights(net, launch("")[0])
    assert all(len(set(numbers)) == 12 for numbers in zip(*drawn))
    drawn = []
    with pytest.raises(KeyboardInterrupt):
        launch("ab", tmp_path, interrupts=True)
    resumed, resumed_history = launch("ab", tmp_path)
    assert_same_weights(resumed, net)
    assert dict(resumed_history) == dict(history)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
def test_evaluation_calibrates_quantization_observers_only_before_training():
    quantization = pytest.importorskip("torch.ao.quantization")

    def prepared():
        net = nn.Sequential(quantization.QuantStub(), *plain_net(), quantization.DeQuantStub())
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(net, inplace=True)

    net, plain, large = prepared(), prepared(), [(10 * x, y) for x, y in batches(2)]
    calibrate, valid = (tp.Epoch(step(), net, large) for _ in range(2))
    run(tp.AtStart(calibrate), tp.Epoch(step() ** learn(sgd(net)), net, batches()), valid, epochs=2)
    with torch.no_grad():
        for x, _ in large:
            plain(x)
    optimizer = sgd(plain)
    for x, y in batches() * 2:
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        optimizer.step()
    assert_same_weights(net, plain)


def schedule_free():
    net = plain_net()
    return net, schedulefree.AdamWScheduleFree(net.parameters(), 0.1)


def by_hand(epochs):
    """The losses at the averaged weights, and the model with those. Evaluating a copy leaves training unrounded."""
    net, optimizer = schedule_free()
    optimizer.train()
    losses = []
    for _ in range(epochs):
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
        averaged, its_optimizer = copy.deepcopy((net, optimizer))
        its_optimizer.eval()
        losses.append(F.cross_entropy(averaged(batches(1, 20)[0][0]), batches(1, 20)[0][1]).item())
    return losses, averaged, net


def test_a_schedule_free_optimizer_is_switched_for_evaluation_and_put_back(tmp_path):
    losses, averaged, trained = by_hand(3)
    net, optimizer = schedule_free()
    history = fit(net, batches(), batches(1, 20), optimizer=optimizer, epochs=3, save=tmp_path / "best.pt")
    assert history["valid/loss"] == losses == sorted(losses, reverse=True)
    assert_same_weights(torch.load(tmp_path / "best.pt"), averaged)
    assert_same_weights(net, trained)


def test_restored_weights_are_not_averaged_again_and_the_run_carries_on():
    net, optimizer = schedule_free()
    valid = tp.Epoch(step() ** report(), net, batches(1, 20)) ** tp.Select("loss") ** tp.EarlyStop(5, restore=net)
    loop = tp.Loop(tp.Epoch(step() ** learn(optimizer), net, batches()), valid, epochs=2, progress=False)
    loop.run()
    optimizer.eval()
    assert_same_weights(net, by_hand(2)[1])
    assert loop.run(epochs=3)["valid/loss"] == by_hand(3)[0]


@pytest.mark.parametrize("stage", ["train", "valid"])
def test_a_schedule_free_run_resumes(stage, tmp_path):
    ran = []

    def launch(is_interrupted):
        def watch(_):
            here = tp.context()
            ran.append(here.step)
            if is_interrupted and (here.name, here.epoch) == (stage, 1):
                signal.raise_signal(signal.SIGINT)

        net, optimizer = schedule_free()
        train = tp.Epoch(step() ** learn(optimizer) ** watch, net, batches())
        valid = tp.Epoch(step() ** report() ** watch, net, batches(2, 10))
        return run(train, valid, epochs=3, run_dir=tp.RunDir(tmp_path, resume=True))

    with pytest.raises(KeyboardInterrupt):
        launch(True)
    assert launch(False)["valid/loss"] == pytest.approx(by_hand(3)[0])
    assert len(ran) == 21
