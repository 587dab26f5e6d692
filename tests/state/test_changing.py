"""Runs that change their model, their optimizer or their data as they go."""

import argparse
import collections
import copy
import signal

import pytest
import pytorch_optimizer
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics.segmentation import MeanIoU

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, plain_net, run, samples, sgd, step
from tests.state.launches import Launches, assert_resumes, in_round, training
from tests.state.scenario import at_calls


def thawing(seed, scheduled=None, wrap=lambda optimizer: optimizer, lr=0.05, **options):
    """Trains the head, and from the second round on the body too, as a group of its own."""
    net = plain_net(seed)
    net[0].requires_grad_(False)
    optimizer = wrap(torch.optim.Adam(net[2].parameters(), lr))
    scheduler = scheduled and scheduled(optimizer)

    def thaw():
        optimizer.add_param_group({"params": list(net[0].requires_grad_().parameters()), "lr": 0.01})
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs.append(0.01)
            optimizer.param_groups[-1]["initial_lr"] = 0.01
        if hasattr(scheduler, "lr_lambdas"):
            scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])

    after = [tp.Schedule(scheduler)] if scheduler else []
    return net, training(net, optimizer, *after, **options), in_round(0, thaw)


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 3},
        {"scheduled": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12)},
        {"scheduled": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda tick: 0.9**tick)},
        {"wrap": lambda optimizer: pytorch_optimizer.Lookahead(optimizer, k=3)},
    ],
)
def test_added_groups(tmp_path, options):
    assert_resumes(lambda seed: thawing(seed, **options), tmp_path)


def test_a_group_that_grows_and_a_parameter_in_no_module(tmp_path):
    def build(seed):
        net, scale = plain_net(seed), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam(net[2].parameters(), 0.05)
        widen = in_round(0, lambda: optimizer.param_groups[0]["params"].extend(net[0].parameters()))
        add = in_round(0, lambda: optimizer.add_param_group({"params": [scale]}))
        scaled = tp.Step(lambda logits, targets: nn.functional.cross_entropy(logits * scale, targets))
        clear = tp.Lambda(lambda _: (net.zero_grad(), setattr(scale, "grad", None)))
        train = training(net, optimizer).replace(tp.Step, scaled)
        return nn.ParameterList([*net.parameters(), scale]), train, widen, add, clear

    assert assert_resumes(build, tmp_path, crashes=(6, 9))[-1] != 1


def test_parameters_keep_their_moments_in_whatever_order_the_script_lists_them(tmp_path):
    def build(seed):
        net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        return net, training(net, torch.optim.Adam(list(net.parameters())[:: -1 if seed % 2 else 1], 0.05))

    assert_resumes(build, tmp_path)


def test_a_parameter_that_only_the_run_makes_is_refused_with_the_repair(tmp_path):
    def build(seed):
        net = plain_net(seed)
        optimizer = sgd(net)
        add = in_round(0, lambda: optimizer.add_param_group({"params": [nn.Parameter(torch.ones(7))]}))
        return net, training(net, optimizer), add

    launches = Launches(build, tmp_path)
    launches.run(epochs=2)
    with pytest.raises(tp.CheckpointError, match=r"shape \(7,\).*Build it before the Loop"):
        launches.run()


def thin(net):
    prune.l1_unstructured(net[0], "weight", 0.2)
    prune.global_unstructured([(net[2], "bias"), (net[2], "weight")], prune.L1Unstructured, amount=0.2)


def pruning(seed, width=8):
    net = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))
    ema = tp.EMA(net, 0.5)
    train = training(net, torch.optim.Adam(net.parameters(), 0.1), ema)
    train = train.replace(tp.Backward, tp.Backward() ** tp.ClipGrad(0.1))
    return nn.ModuleList([net, ema.module]), train, tp.Lambda(lambda _: thin(net))


def test_pruning_after_each_round(tmp_path):
    net, average = assert_resumes(pruning, tmp_path)
    assert (net[0].weight_mask == 0).sum() == 24 and 0 < (average[0].weight_mask == 0).sum() < 24


def test_pruning_ranks_the_weights_as_the_last_forward_left_them():
    def build(probe):
        net = plain_net()
        train = tp.Epoch(step() ** learn(sgd(net, 2.0)) ** probe, net, batches(2))
        return tp.Loop(train, lambda _: prune.l1_unstructured(net[0], "weight", 0.3), epochs=2, progress=False), net

    (first, _), (second, net) = build(at_calls({4}, lambda: signal.raise_signal(signal.SIGINT))), build(lambda _: 0)
    with pytest.raises(KeyboardInterrupt):
        first.run()
    second.load_state_dict(first.state_dict())
    second.run()

    expected = plain_net()
    optimizer = sgd(expected, 2.0)
    for _ in range(2):
        for inputs, targets in batches(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(expected(inputs), targets).backward()
            optimizer.step()
        prune.l1_unstructured(expected[0], "weight", 0.3)
    assert_same_weights(net, expected)


def test_pruning_that_the_run_makes_permanent(tmp_path):
    def build(seed):
        net = plain_net(seed)
        prune.random_unstructured(net[0], "weight", 0.5)
        return net, training(net, sgd(net, momentum=0.9)), in_round(0, lambda: prune.remove(net[0], "weight"))

    assert not prune.is_pruned(assert_resumes(build, tmp_path))


def test_an_average_follows_pruning_as_one_by_hand_does():
    net = plain_net()
    ema, expected = tp.EMA(net, 0.5), net[0].weight.detach().clone()
    weight = net[0].weight
    follow = tp.Lambda(lambda _: expected.lerp_(weight.detach(), 0.5))
    train = tp.Epoch(step() ** learn(sgd(net)) ** ema**follow, net, batches())
    run(train, in_round(0, lambda: thin(net)), epochs=2)
    ema.module(samples()[0])
    torch.testing.assert_close(ema.module[0].weight, expected * net[0].weight_mask)


@pytest.mark.parametrize("best", [0, 1])
def test_the_best_weights_come_back_pruned_as_they_were(best):
    net, seen = plain_net(), []
    watch = tp.Lambda(lambda _: seen.append(net(samples()[0])) or abs(tp.context().epoch - best))
    loop = tp.Loop(
        training(net, sgd(net)), watch ** tp.EarlyStop(9, "min", restore=net), lambda _: thin(net), progress=False
    )
    loop.run(3)
    assert torch.equal(net(samples()[0]), seen[best]) and prune.is_pruned(net) == bool(best)
    loop.run(4)  # from the last weights again
    assert (loop.state_dict()["objects"]["train/module"]["weights"]["0.weight_mask"] == 0).sum() > 24


def test_another_model_is_refused_and_stays_unpruned(tmp_path):
    launches = Launches(pruning, tmp_path)
    launches.run(epochs=2)
    with pytest.raises(tp.CheckpointError, match=r"different model.*0.weight has shape \(9, 6\)"):
        launches.run(width=9, allow_changes=True)
    assert not prune.is_pruned(launches.result)


def test_a_late_refusal_takes_back_pruning_and_groups(tmp_path):
    def build(seed, count=32):
        net, train, thaw = thawing(seed, data=tp.Feed(samples(count), 8))
        return (net, train.find(tp.Optimize)[0].optimizer), train, thaw, lambda _: thin(net)

    launches = Launches(build, tmp_path)
    launches.run(epochs=2)
    with pytest.raises(tp.CheckpointError, match=r"different data.*allow_changes=True"):
        launches.run(1, count=31)
    net, optimizer = launches.result
    assert list(net.state_dict()) == list(plain_net().state_dict()) and len(optimizer.param_groups) == 1
    assert torch.equal(net(samples()[0]), plain_net(1)(samples()[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
def test_quantization_aware_training(tmp_path):
    quantization = pytest.importorskip("torch.ao.quantization")

    def prepared(seed):
        net = nn.Sequential(quantization.QuantStub(), *plain_net(seed), quantization.DeQuantStub())
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(net, inplace=True)

    def build(seed):
        net = prepared(seed)
        ema = tp.EMA(net, 0.5)
        still = in_round(1, lambda: net.apply(quantization.disable_observer))
        return nn.ModuleList([net, ema.module]), training(net, sgd(net), ema), still

    net, _ = assert_resumes(build, tmp_path, crashes=(2, 9))
    assert_same_weights(tp.load_checkpoint(tmp_path / "run", prepared(5)), net)


class Bank(nn.Module):
    """Remembers all its inputs, and makes two more buffers at its first batch."""

    def __init__(self, fixed=6):
        super().__init__()
        self.register_buffer("rows", torch.zeros(1, 6))
        self.register_buffer("first", None)
        self.register_buffer("fixed", torch.zeros(fixed))

    def forward(self, inputs):
        self.rows = torch.cat([self.rows, inputs])
        if self.first is None:
            self.first = inputs.argmax(0)
            self.register_buffer("offset", inputs.mean(0))
        return inputs - self.rows.mean(0) + self.offset + self.first


def banked(seed, fixed=6):
    net = nn.Sequential(Bank(fixed), plain_net(seed))
    return net, training(net, sgd(net)) ** tp.Select("loss") ** tp.EarlyStop(9, delta=99, restore=net)


def test_buffers_that_grow_or_appear(tmp_path):
    assert len(assert_resumes(banked, tmp_path)[0].rows) == 33  # as after the first round, which was the best


def test_a_buffer_that_the_script_has_resized_is_another_model(tmp_path):
    launches = Launches(banked, tmp_path)
    launches.run(epochs=1)
    with pytest.raises(tp.CheckpointError, match=r"different model.*0.fixed has shape \(7,\)"):
        launches.run(fixed=7)


def test_a_loop_rewinds_to_before_it_changed():
    net, *stages = thawing(0)
    loop = tp.Loop(*stages, lambda _: thin(net), epochs=2, progress=False)
    start = loop.state_dict()
    loop.run()
    expected = copy.deepcopy(net.state_dict())
    loop.load_state_dict(start)
    assert_same_weights(net, plain_net())
    loop.run()
    assert_same_weights(net, expected)


class Curriculum(Dataset):
    rows, shown = samples(64), 32

    def set_epoch(self, epoch):
        self.shown = 32 + 8 * epoch

    def __len__(self):
        return self.shown

    def __getitem__(self, index):
        return self.rows[0][index], self.rows[1][index]


@pytest.mark.parametrize("kind", [tp.Feed, DataLoader])
def test_data_that_grows(tmp_path, kind):
    def build(seed):
        net = plain_net(seed)
        return net, training(net, sgd(net), data=kind(Curriculum(), 8, shuffle=True))

    assert_resumes(build, tmp_path, crashes=(4, 8, 9, 14))


WRAPPERS = ["Lookahead", "OrthoGrad", "TRAC", "ScheduleFreeWrapper", "Magma"]


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_whose_groups_are_read_only(tmp_path, name):
    def build(seed):
        net = plain_net(seed)
        inner = torch.optim.Adam(net.parameters(), 0.05)
        decay = tp.Schedule(lr_scheduler.ExponentialLR(inner, 0.9))
        optimizer = getattr(pytorch_optimizer, name)(inner)
        return net, training(net, optimizer, decay)

    assert_resumes(build, tmp_path, crashes=(3, 7))


@pytest.mark.parametrize("name", ["SAM", "LookSAM"])
def test_wrappers_that_share_their_groups(tmp_path, name):
    def build(seed):
        net = plain_net(seed)
        optimizer = getattr(pytorch_optimizer, name)(net.parameters(), torch.optim.Adam, lr=0.05)
        return net, training(net, optimizer, tp.Schedule(lr_scheduler.ExponentialLR(optimizer, 0.9)), closure=True)

    assert_resumes(build, tmp_path, crashes=(3, 7))


class ConfigList(collections.UserList):
    """As OmegaConf's, it is a sequence and no list."""


class ConfigDict(dict):
    __getattr__ = dict.__getitem__


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, *later):
        self.later = {"all": list(later)}
        self.config = ConfigDict(length=3)
        self.factors = ConfigList([0.1, 0.3, 0.6, 1.0])
        self.args = argparse.Namespace(power=2)
        self.shape = lambda factor: factor**self.args.power
        self.noise = torch.Generator().manual_seed(0)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= self.config.length:
            return [rate * self.shape(self.factors.data[self.last_epoch]) for rate in self.base_lrs]
        for scheduler in self.later["all"]:
            scheduler.step()
        return [rate * (0.9 + 0.1 * torch.rand((), generator=self.noise).item()) for rate in scheduler.get_last_lr()]


@pytest.mark.parametrize("by_factory", [False, True])
def test_schedulers_that_hold_schedulers_and_configurations(tmp_path, by_factory):
    def build(seed):
        net = plain_net(seed)
        optimizer = torch.optim.Adam([{"params": net.parameters(), "betas": ConfigList([0.8, 0.9])}], 0.05)

        def make(total):
            steps = [lr_scheduler.ConstantLR(optimizer, 1.0), lr_scheduler.StepLR(optimizer, 2, 0.5)]
            later = lr_scheduler.SequentialLR(optimizer, steps, ConfigList([2]))
            return WarmUp(optimizer, later, lr_scheduler.CosineAnnealingLR(optimizer, total))

        return net, training(net, optimizer, tp.Schedule(make if by_factory else make(12)))

    assert_resumes(build, tmp_path)


class Range(torchmetrics.Metric):
    """Has no state at all until its first batch."""

    def update(self, predictions, targets):
        if not self._defaults:
            self.add_state("most", torch.zeros(predictions.shape[1]), "max")
        self.most = self.most.maximum(predictions.sum((0, 2, 3)))

    def compute(self):
        return self.most.sum()


@pytest.mark.parametrize("metric", [MeanIoU, Range])
def test_a_metric_that_makes_its_state_at_the_first_batch(metric):
    first, second = (nn.functional.one_hot(torch.randint(3, (n, 4, 4)), 3).movedim(-1, 1) for n in (4, 1))
    data = [(first, first), (second, second.flip(1))]

    def build(probe):
        chain = tp.Split(tp.Metric(metric()) ** tp.Log("m"), probe)
        return tp.Loop(tp.Epoch(chain, nn.Identity(), data), epochs=1, progress=False)

    loop, rest, expected = build(at_calls({1}, lambda: signal.raise_signal(signal.SIGINT))), [], metric()
    with pytest.raises(KeyboardInterrupt):
        loop.run()
    resumed = build(rest.append)
    resumed.load_state_dict(loop.state_dict())
    for batch in data:
        expected.update(*batch)
    assert resumed.run()["valid/m"] == [pytest.approx(expected.compute().item())] and len(rest) == 1
