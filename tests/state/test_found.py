"""State that no operator names is found, wherever the run reaches it."""

import collections
import dataclasses
import functools
import random
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.utils.prune
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, plain_net, samples, sgd
from tests.state.launches import Launches, assert_resumes, training
from tests.stored.downgrade import as_format_1


def descend(optimizer, _):
    optimizer.step()


@dataclasses.dataclass
class Kit:
    tools: object


class Stepper(tp.Operation):
    def __init__(self, optimizer):
        self.deep = {"a": [(optimizer,)]}

    def forward(self, data):
        self.deep["a"][0][0].step()


class SavesTooLittle(Stepper):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class StatefulStepper(Stepper, tp.Stateful):
    pass


def in_global(optimizer):
    global OPTIMIZER
    OPTIMIZER = optimizer
    return lambda _: OPTIMIZER.step()


def behind(holder, get):
    return lambda _: get(holder).step()


HIDING_PLACES = {
    "closure": lambda optimizer: lambda _: optimizer.step(),
    "default": lambda optimizer: lambda _, own=optimizer: own.step(),
    "global": in_global,
    "partial": lambda optimizer: functools.partial(descend, optimizer),
    "namespace": lambda optimizer: behind(types.SimpleNamespace(a=optimizer), lambda holder: holder.a),
    "dataclass": lambda optimizer: behind(Kit(collections.deque([optimizer])), lambda holder: holder.tools[0]),
    "operator": Stepper,
    "operator with state": SavesTooLittle,
    "Stateful": StatefulStepper,
}


def hiding(seed, hide):
    """The body has an optimizer that no Optimize steps."""
    net = plain_net(seed)
    train = training(net, sgd(net[2]), tp.Split(hide(torch.optim.Adam(net[0].parameters(), 0.05))))
    return net, train.replace(tp.ZeroGrad, tp.ZeroGrad(net))


@pytest.mark.parametrize("where", HIDING_PLACES)
def test_an_optimizer_is_found(tmp_path, where):
    assert_resumes(lambda seed: hiding(seed, HIDING_PLACES[where]), tmp_path, crashes=(6,))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        self.more = [np.random.default_rng(0), random.Random(0)]

    def forward(self, inputs):
        return inputs + torch.randn(6, generator=self.generator) * self.more[0].random() * self.more[1].random()


class Replay:
    def __init__(self):
        self.total = 0.0
        self.generator = np.random.RandomState(0)  # not in its state

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def mixed(self, loss):
        self.total += loss.item() * self.generator.rand()
        return self.total


def test_generators_on_modules_a_teacher_a_scheduler_a_feed_and_an_object_of_ones_own(tmp_path):
    def build(seed):
        net = nn.Sequential(Noisy(), plain_net(seed))
        teacher, replay, optimizer = nn.BatchNorm1d(6), Replay(), sgd(net)
        decay = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        other = tp.Feed(samples(10), 5, shuffle=True)

        def tick(loss):
            decay.step()
            teacher(torch.cat([inputs for inputs, _ in other])[:5])
            return replay.mixed(loss)

        return nn.ModuleList([net, teacher]), training(net, optimizer, tick)

    assert_resumes(build, tmp_path)


def test_a_checkpoint_that_lacks_what_is_found_resumes_without_a_word():
    def build(seed):
        net, train = hiding(seed, HIDING_PLACES["closure"])
        return net, tp.Loop(train, epochs=1, progress=False)

    (expected, first), (net, second) = build(0), build(1)
    first.run()
    state = first.state_dict()
    assert state["objects"]["train/Lambda.fn.optimizer"]["found"]
    second.load_state_dict(as_format_1(state))
    assert_same_weights(net, expected)


def test_a_function_may_lose_or_gain_an_object_if_that_is_allowed(tmp_path):
    launches = Launches(hiding, tmp_path)
    launches.run(epochs=1, hide=HIDING_PLACES["closure"])
    message = "train/Lambda.fn.optimizer is gone"
    launches.refused("is gone", hide=HIDING_PLACES["partial"])
    launches.edited(message, hide=HIDING_PLACES["partial"])
    assert launches.steps[0] == 4


def test_what_cannot_be_stored_is_refused_before_any_training(tmp_path):
    class Odd(Replay):
        def state_dict(self):
            return {"total": object()}

    def build(seed):
        net, odd = plain_net(seed), Odd()
        return net, training(net, sgd(net), lambda loss: odd.mixed(loss))

    launches = Launches(build, tmp_path)
    with pytest.raises(tp.CheckpointError, match=r"train/Lambda.fn.odd"):
        launches.run()
    assert not launches.steps


def test_an_object_that_refuses_its_state_starts_afresh(tmp_path):
    def build(seed, count=50):
        net, other = plain_net(seed), tp.Feed(samples(count), 5)
        return net, training(net, sgd(net)), lambda _: len(other)

    launches = Launches(build, tmp_path)
    launches.run(epochs=1)
    launches.refused("other refuses its saved state", count=40)
    launches.edited("other refuses its saved state", count=40)


def test_a_trainer_that_holds_the_loop_and_what_the_loop_holds(tmp_path):
    class Trainer:
        def __init__(self, seed):
            self.net, self.replay, self.base = plain_net(seed), Replay(), plain_net().to("meta")
            self.train = training(self.net, sgd(self.net), lambda loss: self.replay.mixed(loss))
            self.loop = tp.Loop(self.train, run_dir=tp.RunDir(tmp_path, resume=True), progress=False)

        def state_dict(self):
            return self.loop.state_dict()

        def load_state_dict(self, state):
            self.loop.load_state_dict(state)

    first, second = Trainer(0), Trainer(1)
    first.loop.run(1)
    second.loop.run(1)
    assert second.replay.total == first.replay.total > 0


def test_what_the_data_holds_is_left_to_its_position(tmp_path):
    class Counted(torch.utils.data.Dataset, Replay):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            self.total += 0.01
            return samples(32)[0][index] + self.total, index % 3

    def build(seed):
        net, dataset = plain_net(seed), Counted()
        feed = tp.Feed(dataset, 8)
        return net, training(net, sgd(net), data=feed), lambda _: (len(dataset), len(feed), random.random)

    assert_resumes(build, tmp_path, crashes=(6,))
    objects = torch.load(max(tmp_path.glob("run/checkpoints/*.pt")))["objects"]
    assert list(objects) == ["train/module", "train/optimizer"]


class Counts(tp.Operation):
    def __init__(self):
        self.kept, self.calls, self.table = 0, 0, {"mean": torch.zeros(2), "seen": np.zeros(2)}

    def forward(self, loss):
        self.kept += 1
        self.calls += 1
        self.table["mean"] += 1
        self.table["seen"][0] += 1
        return loss


class KeepsOne(Counts):
    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


class SharesATable(Counts, tp.Stateful):
    pass


class Warms(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.extra = 0, 0
        self.register_buffer("saved", torch.zeros(()))
        self.register_buffer("fleeting", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        self.steps += 1
        self.extra += 1
        self.saved += 1
        self.fleeting += 1
        return inputs

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Drifts(torch.utils.data.Dataset):
    def __init__(self):
        self.read = 0

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.read += 1
        return torch.ones(6) * self.read, index % 3


def closure():
    best, losses = 9.0, []

    def watch(loss):
        nonlocal best
        best = min(best, loss.item())
        losses.append(loss.item())
        return loss

    return watch


def unsaved_in(tmp_path, *after, first=None, data=None):
    net = nn.Sequential(first or nn.Identity(), plain_net())
    report = tp.check(tp.Loop(training(net, sgd(net), *after, data=data), epochs=2, run_dir=tmp_path))
    assert {finding.kind for finding in report.findings} <= {"unsaved"}
    return {name for finding in report.findings for name in re.findall(r"['\"](\S+)['\"],", finding.problem)}


def test_check_names_each_value_that_changes_and_is_not_saved(tmp_path):
    assert unsaved_in(tmp_path, KeepsOne()) == {"calls", "table['mean']", "table['seen']"}
    for operator in Counts(), SharesATable(), closure():
        assert not unsaved_in(tmp_path, operator)
    assert not unsaved_in(tmp_path, first=Warms())
    assert unsaved_in(tmp_path, data=tp.Feed(Drifts(), 8)) == {"Drifts.read"}


def test_check_names_nothing_that_is_saved_or_derived(tmp_path):
    replay, teacher = Replay(), nn.BatchNorm1d(1)
    pruned = torch.nn.utils.prune.random_unstructured(nn.Linear(6, 6), "weight", 0.5)
    first = nn.Sequential(Noisy(), nn.LazyLinear(6), pruned, nn.utils.spectral_norm(nn.Linear(6, 6)))
    assert not unsaved_in(tmp_path, replay.mixed, tp.Split(lambda _: teacher(torch.rand(2, 1))), first=first)


def test_without_a_run_folder_it_is_only_a_note():
    net = plain_net()
    report = tp.check(training(net, sgd(net), data=tp.Feed(Drifts(), 8)))
    assert not report.findings and "Drifts.read" in report.notes[0]
