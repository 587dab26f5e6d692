"""After tp.check or tp.profile, a run goes exactly as it would have without them."""

import random
from signal import SIGINT, raise_signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp
from tests.helpers import learn, mean_loss
from tests.runs import mlp, points, training, validation

TOOLS = pytest.mark.parametrize(
    "tool", [tp.check, lambda epoch: tp.profile(epoch, batches=5)], ids=["check", "profile"]
)
SEEN = []
CALLS = 0


class Noisy(tp.Operation):
    """State in many forms, none of it declared, and all of it reaching the weights."""

    def __init__(self):
        self.calls, self.scale, self.array = 0, torch.ones(()), np.ones(2)
        self.rng, self.generator = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, batch):
        self.calls += 1
        self.scale *= 0.99
        self.array += 1
        own = self.rng.random() + torch.rand((), generator=self.generator) + self.calls + self.array[0]
        return batch[0] * self.scale + 0.01 * (own + random.random() + np.random.rand()), batch[1]


class Stream:
    """A source that goes on from where it was, and says so through its state."""

    def __init__(self):
        self.position = [0]

    def __iter__(self):
        x, y = points()
        for _ in range(3):
            self.position[0] += 1
            yield x.roll(self.position[0], 0)[:16], y.roll(self.position[0])[:16]

    def state_dict(self):
        return {"position": self.position[0]}

    def load_state_dict(self, state):
        self.position[0] = state["position"]


def calls():
    x, y = points()
    count = 0

    def batch():
        nonlocal count
        count += 1
        return x[count % 30 :][:16], y[count % 30 :][:16]

    return batch


DATA = {
    "feed": lambda: tp.Feed(points(), 16, shuffle=True),
    "workers": lambda: tp.Feed(list(zip(*points())), 16, shuffle=True, workers=1),
    "loader": lambda: DataLoader(TensorDataset(*points()), 16, shuffle=True),
    "own generator": lambda: DataLoader(TensorDataset(*points()), 16, True, generator=torch.Generator().manual_seed(3)),
    "stream": Stream,
    "function": calls,
}


def outcome(data, between):
    tp.seed(0)
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    schedule = tp.Schedule(lambda total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total))
    ema = tp.EMA(net, lambda count: min(0.9, count / 5))
    chain = Noisy() ** tp.Step(nn.CrossEntropyLoss()) ** tp.Split(learn(optimizer) ** schedule**ema, mean_loss())
    train = tp.Epoch(chain, net, DATA[data](), batches=2)
    stop = tp.Select("loss") ** tp.EarlyStop(9, restore=net)
    loop = tp.Loop(train, validation(net) ** stop, lambda _: between(train), epochs=3, progress=False)
    between(train)
    history = loop.run()
    between(train)
    gradients = [parameter.grad for parameter in net.parameters()]
    state = (net.state_dict(), ema.module.state_dict(), optimizer.state_dict()["state"], gradients)
    return dict(history), state, optimizer.param_groups[0]["lr"], torch.rand(()), random.random(), np.random.rand()


@TOOLS
@pytest.mark.parametrize("data", DATA)
def test_a_run_is_bit_equal_with_a_trial_before_it_inside_it_and_after_it(tool, data):
    torch.testing.assert_close(outcome(data, tool), outcome(data, lambda epoch: None), rtol=0, atol=0)


@TOOLS
def test_a_run_that_was_interrupted_inside_a_window_carries_on(tool):
    def weights(between):
        tp.seed(0)
        net = mlp(nn.Dropout(0.3))
        pause = tp.If(lambda _: tp.context().step == 4 and not tp.context().trial, lambda _: raise_signal(SIGINT))
        chain = tp.Step(nn.CrossEntropyLoss()) ** learn(torch.optim.Adam(net.parameters()), accumulate=3) ** pause
        train = tp.Epoch(chain, net, tp.Feed(points(), 4, shuffle=True))
        loop = tp.Loop(train, epochs=2, progress=False)
        with pytest.raises(KeyboardInterrupt):
            loop.run()
        between(train)
        loop.run()
        return net.state_dict()

    torch.testing.assert_close(weights(tool), weights(lambda epoch: None), rtol=0, atol=0)


def test_a_broken_run_is_put_back_too():
    def fail(data):
        raise ValueError("late")

    epoch = training(None, None, fail)
    before = {key: value.clone() for key, value in epoch.module.state_dict().items()}
    assert [finding.kind for finding in tp.check(epoch).findings] == ["error"]
    with pytest.raises(ValueError, match="late"):
        tp.profile(epoch)
    torch.testing.assert_close(epoch.module.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in epoch.module.parameters())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in epoch.module.modules())


@TOOLS
def test_flags_devices_and_lazy_layers_are_put_back(tool):
    net = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 3).requires_grad_(False)).eval()
    tool(training(net, None, tp.Unfreeze(net)))
    assert type(net[0]) is nn.LazyLinear and net[0].has_uninitialized_params()
    assert not net.training and not net[1].weight.requires_grad
    assert net(points()[0]).shape == (48, 3)

    net = mlp()
    weight, values = net[0].weight, net[0].weight.detach().clone()
    tool(tp.Epoch(tp.Step(nn.CrossEntropyLoss(), device="meta"), net, [points()]))
    assert net[0].weight is weight and torch.equal(weight, values)


@TOOLS
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_is_put_back(tool):
    net = torch.jit.script(mlp(nn.BatchNorm1d(3))).eval()
    before = {key: value.clone() for key, value in net.state_dict().items()}
    assert not getattr(tool(training(net)), "findings", None)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert not net.training


@TOOLS
def test_global_variables_and_class_attributes_are_put_back(tool):
    class Counts(tp.Operation):
        count = 0

        def forward(self, data):
            global CALLS
            CALLS += 1
            Counts.count += 1
            SEEN.append(1)

    tool(training(None, None, Counts()))
    assert (SEEN, CALLS, Counts.count) == ([], 0, 0)


def test_nothing_is_logged_or_written(tmp_path):
    from tensorboardX import SummaryWriter

    class Writer(SummaryWriter):
        def add_scalar(self, *args):
            (tmp_path / "written").touch()

    class Writes(tp.Operation):
        def __init__(self, writer):
            self.writer = writer

        def forward(self, data):
            self.writer.add_scalar("own", 1.0, 0)
            if not tp.context().trial:
                (tmp_path / "own").touch()

    net, writer = mlp(), Writer(write_to_disk=False)
    save = tp.Select("loss") ** tp.Save(net, tmp_path / "best.pt")
    train = training(net, None, tp.Select("loss") ** tp.Log(writer, "each"), Writes(writer), save)
    loggers = [lambda *_: (tmp_path / "logged").touch()]
    loop = tp.Loop(train, epochs=1, run_dir=tmp_path / "run", loggers=loggers, progress=False)
    assert tp.check(loop).findings == []
    tp.profile(train)
    assert list(tmp_path.iterdir()) == [] and not loop.history
    loop.run()
    assert {path.name for path in tmp_path.iterdir()} == {"written", "own", "best.pt", "run", "logged"}


def test_one_of_several_processes_can_check_alone(monkeypatch):
    epoch = training()
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    report = tp.check(epoch)
    assert (report.findings, torch.distributed.is_initialized()) == ([], False)
    assert tp.distributed.rank() == 1
