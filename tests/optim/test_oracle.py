"""Chains leave the same bits as the hand-written loops that they spell."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy

import torchpipe as tp
from tests.helpers import Spy, assert_same_weights, learn, loader, noisy_net, report, run, sgd, step

EPOCHS = 3


def passes(count=50):
    data = loader(count, shuffle=True)
    for _ in range(EPOCHS):
        yield from data


def train_and_validate(chain, net, count=50):
    def draw(batch):
        random.random(), np.random.rand(), torch.rand(1)
        return batch

    valid = tp.Epoch(draw ** step() ** report(), net, loader(shuffle=True))
    return run(tp.Epoch(chain, net, loader(count, shuffle=True)), valid, epochs=EPOCHS)


def test_sgd():
    expected = noisy_net()
    opt = sgd(expected, momentum=0.9)
    for x, y in passes():
        opt.zero_grad()
        cross_entropy(expected(x), y).backward()
        opt.step()
    for zero_first in (True, False):
        net = noisy_net()
        opt = sgd(net, momentum=0.9)
        update = learn(opt) if zero_first else tp.Select(0) ** tp.Backward() ** tp.Optimize(opt) ** tp.ZeroGrad(net)
        train_and_validate(step() ** tp.Split(update, report()), net)
        assert_same_weights(net, expected)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_adamw_with_a_scheduler_and_even_windows(accumulate):
    def one_cycle(total):
        return torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=total)

    expected = noisy_net()
    opt = torch.optim.AdamW(expected.parameters())
    scheduler = one_cycle(6 * EPOCHS // accumulate)
    for index, (x, y) in enumerate(passes(48), 1):
        (cross_entropy(expected(x), y) / accumulate).backward()
        if index % accumulate == 0:
            opt.step(), scheduler.step(), opt.zero_grad()
    net = noisy_net()
    opt = torch.optim.AdamW(net.parameters())
    train_and_validate(step() ** learn(opt, accumulate=accumulate) ** tp.Schedule(one_cycle), net, 48)
    assert_same_weights(net, expected)


@pytest.mark.parametrize("spelling", ["brought", "on Optimize", "on all"])
def test_a_scaler_with_clipping(spelling):
    expected = noisy_net()
    opt, scaler = sgd(expected), torch.amp.GradScaler("cpu")
    for x, y in passes():
        opt.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(expected(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        scaler.step(opt)
        scaler.update()
    net = noisy_net()
    opt, own = sgd(net), None if spelling == "brought" else torch.amp.GradScaler("cpu")
    backward = tp.Backward(own if spelling == "on all" else None)
    chain = tp.Select(0) ** tp.ZeroGrad(opt) ** backward ** tp.ClipGrad(0.5) ** tp.Optimize(opt, scaler=own)
    train_and_validate(
        step(precision="fp16") ** (chain ** tp.UpdateGradScaler(own) if spelling == "on all" else chain), net
    )
    assert_same_weights(net, expected)
    assert own is None or own.state_dict() == scaler.state_dict()


def test_lbfgs_logs_and_schedules_once_per_batch():
    def build():
        net = noisy_net()
        opt = torch.optim.LBFGS(net.parameters(), 0.1, max_iter=4, line_search_fn="strong_wolfe")
        return net, opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)

    expected, opt, scheduler = build()
    for x, y in passes():

        def closure(x=x, y=y):
            opt.zero_grad()
            loss = cross_entropy(expected(x), y)
            loss.backward()
            return loss

        opt.step(closure)
        scheduler.step()
    net, opt, scheduler = build()
    side = Spy()
    chain = step() ** tp.Split(side) ** tp.Select(0) ** tp.Log("loss") ** learn(opt)[1:] ** tp.Schedule(scheduler)
    history = train_and_validate(chain, net)
    assert_same_weights(net, expected)
    assert len(history["train/loss"]) == len(side.seen) == 7 * EPOCHS


def test_a_gan():
    def build():
        critic, generator = noisy_net(), nn.Linear(2, 6)
        return critic, generator, torch.optim.Adam(critic.parameters()), torch.optim.Adam(generator.parameters())

    def critic_loss(nets, batch):
        fake = nets["generator"](torch.randn(len(batch[0]), 2))  # not detached, on purpose
        real, fake = nets["critic"](batch[0]), nets["critic"](fake)
        return bce(real, torch.ones_like(real)) + bce(fake, torch.zeros_like(fake))

    def generator_loss(nets, batch):
        fake = nets["critic"](nets["generator"](torch.randn(len(batch[0]), 2)))
        return bce(fake, torch.ones_like(fake))

    critic, generator, *opts = build()
    expected = {"critic": critic, "generator": generator}
    for batch in passes():
        for opt, loss in zip(opts, (critic_loss, generator_loss)):
            opt.zero_grad()
            loss(expected, batch).backward()
            opt.step()
    critic, generator, *opts = build()
    nets, counters = (
        {"critic": critic, "generator": generator},
        Spy(lambda _: (tp.context().step, tp.context().updates)),
    )
    # Zeroing after Optimize is right only because each Backward reaches its own parameters alone.
    branches = [
        tp.Step(forward=loss) ** tp.Backward() ** tp.Optimize(opt) ** tp.ZeroGrad(opt)
        for opt, loss in zip(opts, (critic_loss, generator_loss))
    ]
    run(tp.Epoch(tp.Split(*branches) ** counters, nets, loader(shuffle=True)), epochs=EPOCHS)
    assert_same_weights(nn.ModuleDict(nets), nn.ModuleDict(expected))
    assert counters.seen[-1] == (20, 21)


def test_ema_equals_torchs_own():
    net = noisy_net()
    ema = tp.EMA(net, 0.9)
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    expected = copy.deepcopy(net)

    def by_hand(loss):
        if tp.context().batch % 2:
            average(list(expected.parameters()), list(net.parameters()), None)
            [mine.copy_(theirs) for mine, theirs in zip(expected.buffers(), net.buffers())]

    train_and_validate(step() ** learn(sgd(net), accumulate=2) ** ema**by_hand, net, 48)
    assert_same_weights(ema.module, expected)
    assert not ema.module.training
    assert not torch.equal(ema.module[0].weight, net[0].weight)


def test_evaluation_leaves_generators_and_modes_on_errors_too():
    net = noisy_net()
    net[1].eval()

    def fail(_):
        assert not any(part.training for part in net.modules())
        raise KeyError(random.random() + np.random.rand() + torch.rand(1))

    def draws():
        return random.random(), np.random.rand(), torch.rand(1)

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed()
    expected = draws()
    seed()
    with pytest.raises(KeyError):
        tp.Epoch(step() ** fail, net, loader(shuffle=True)).run()
    assert draws() == expected
    assert [part.training for part in net] == [True, False, True, True, True]
    assert torch.is_grad_enabled()


def test_frozen_submodules_and_teachers_stay_frozen():
    net, teacher = noisy_net(), noisy_net().eval()
    net[1].eval()
    statistics = net[1].running_mean.clone()
    forward = tp.Step(forward=lambda nets, batch: (nets[0](batch[0]) - nets[1](batch[0])).square().mean())
    train = tp.Epoch(forward ** learn(sgd(net))[1:], (net, teacher), loader())
    run(train, tp.Epoch(step(), net, loader()), epochs=2)
    assert torch.equal(net[1].running_mean, statistics)
    assert not any(part.training for part in teacher.modules())


def test_a_module_in_eval_mode_is_trained_in_train_mode():
    net = noisy_net().eval()
    tp.Epoch(step() ** learn(sgd(net)), net, loader()).run()
    assert net[1].num_batches_tracked == 7
