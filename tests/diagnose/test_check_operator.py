"""tp.testing.check_operator passes sound operators, the built-in ones among them, and names each kind of fault."""

import threading
from typing import ClassVar

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn
from tests.runs import mlp, points
from torchpipe.testing import check_operator

NUMBERS = [torch.tensor(value) for value in (3.0, 1.0, 2.0)]
PAIRS = [(x[:, :3], y) for x, y in zip(*(part.split([5, 7, 2]) for part in points(14)))]
BATCHES = list(zip(*(part.split([5, 7, 2]) for part in points(14))))


def error_rate(predictions, targets):
    return (predictions.argmax(1) != targets).float().mean()


def is_large(value):
    return value > 1.5


def on_values(net):
    return [
        *((op(), NUMBERS) for op in (tp.Mean, tp.Sum, tp.Min, tp.Max, tp.Std, tp.Detach, tp.StopOnNan)),
        *((op, PAIRS) for op in (tp.Collect(), tp.Accuracy(), tp.Metric(error_rate), tp.Select(1), tp.Flatten())),
        (tp.ToAll(torch.neg), PAIRS),
        (tp.To(torch.float64), PAIRS),
        (tp.Mean(every=2), NUMBERS),
        (tp.Lambda(torch.neg), NUMBERS),
        (tp.Split(tp.Min(), tp.Max(), return_modified=True), NUMBERS),
        (tp.If(is_large, torch.neg), NUMBERS),
        (tp.Every(2, tp.Log("value")), NUMBERS),
        (tp.EarlyStop(3, "min", restore=net), NUMBERS),
        (tp.Save(net, "never-written.pt", "min"), NUMBERS),
        (tp.StopAfter(1000), NUMBERS),
        (tp.Unfreeze(net, 2), NUMBERS),
        (tp.OnBest(tp.Log("best"), "min"), NUMBERS),
        (tp.OnMain(print), NUMBERS),
        (tp.Evaluating(torch.rand_like), NUMBERS),
        (tp.Repeat(2, tp.Every(3, tp.Log("third"))), NUMBERS),
    ]


def in_an_update(net):
    optimizer, scaler = torch.optim.Adam(net.parameters(), 0.1), torch.amp.GradScaler("cpu", growth_interval=2)
    return (
        tp.Step(nn.CrossEntropyLoss())
        ** learn(optimizer)[:3]
        ** tp.SkipSpikes(window=4)
        ** tp.GradNorm()
        ** tp.Watch(net, every=1)
        ** tp.ClipGrad(norm=0.1)
        ** tp.Optimize(optimizer, accumulate=2, scaler=scaler)
        ** tp.UpdateGradScaler(scaler)
        ** tp.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1))
        ** tp.EMA(net, 0.5)
        ** tp.PerUpdate(tp.Every(2, tp.GradNorm("seldom")))
    )


@pytest.mark.parametrize(("op", "samples"), on_values(mlp()), ids=lambda value: type(value).__name__)
def test_built_in_operators_pass(op, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_operator(op, samples)
    assert list(tmp_path.iterdir()) == []


def test_a_whole_update_passes_and_its_module_is_left_alone():
    net = mlp(nn.Dropout(0.2))
    before, generator = net[0].weight.clone(), torch.get_rng_state()
    check_operator(in_an_update(net), BATCHES, module=net)
    assert torch.equal(net[0].weight, before) and torch.equal(torch.get_rng_state(), generator)


def test_a_torchmetrics_object_passes():
    torchmetrics = pytest.importorskip("torchmetrics")
    check_operator(tp.Metric(torchmetrics.F1Score("multiclass", num_classes=3, average="macro")), PAIRS)


def test_every_built_in_operator_is_tried():
    def kinds(op):
        return set(map(type, op.find(tp.Operation)))

    tried = kinds(in_an_update(mlp())).union(*(kinds(op) for op, _ in on_values(mlp())))
    public = {
        kind for name in tp.__all__ if isinstance(kind := getattr(tp, name), type) and issubclass(kind, tp.Operation)
    }
    public.remove(tp.WholeBatch)  # it needs a Step and no accumulation, and has no state
    public.remove(tp.Worst)  # it needs a dataset's indices; tests/ops/test_worst.py resumes it
    assert public - tried == {tp.Operation, tp.Accumulator, tp.Stateful, tp.Pipeline, tp.Epoch, tp.AtStart, tp.AtEnd}


class Forgetful(tp.Operation):
    def __init__(self):
        self.factors = iter(range(1, 999))

    def forward(self, data):
        return data * next(self.factors) + torch.rand(())


class Counting(tp.Operation):
    def __init__(self):
        self.count = 0

    def forward(self, data):
        self.count += 1
        return data * self.count + torch.rand(())

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Unstorable(Counting):
    def state_dict(self):
        return {"count": self.count, "maker": object()}


class OnlyLogs(Forgetful):
    def forward(self, data):
        tp.context().log("count", super().forward(data))
        return data


class InPlace(tp.Operation):
    def forward(self, data):
        return data.add_(1)


class Locked(tp.Operation):
    def __init__(self):
        self.lock = threading.Lock()


class Shared(tp.Operation):
    seen: ClassVar = []

    def forward(self, data):
        self.seen.append(data)
        return len(self.seen)


class Median(tp.Accumulator):
    def reset(self):
        self.values = []

    def forward(self, data):
        self.values.append(data)

    def calculate(self):
        return torch.stack(self.values).median() + len(self.values)

    def merge(self, other):
        self.values += other.values


class NeverResets(Median):
    def __init__(self):
        self.values = []

    def reset(self):
        pass


class Clears(NeverResets):
    def reset(self):
        self.values.clear()


class DropsOthers(Median):
    def merge(self, other):
        pass


class NeverUndoes(tp.Stateful):
    scale = 1

    def forward(self, data):
        return data * self.scale

    def end_run(self):
        self.scale = 2


def test_sound_operators_pass_and_are_left_as_they_were():
    counting = Counting()
    check_operator(counting, NUMBERS)
    check_operator(Median(), NUMBERS)
    assert counting.count == 0


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Forgetful, "does not resume exactly after sample 1.*state_dict"),
        (OnlyLogs, "does not resume.*logged values"),
        (Unstorable, "cannot be checkpointed.*object"),
        (InPlace, "changes its input in place"),
        (Locked, "cannot be pickled"),
        (Shared, "second instance.*not in its class"),
        (NeverResets, "reset"),
        (Clears, "two positions in one chain"),
        (NeverUndoes, "then extended.*end_run"),
        (DropsOthers, "several processes.*merge"),
    ],
)
def test_each_fault_is_named(kind, message):
    with pytest.raises(AssertionError, match=rf"{kind.__name__}\(\) .*{message}"):
        check_operator(kind(), NUMBERS)
    assert [float(number) for number in NUMBERS] == [3, 1, 2] and Shared.seen == []


def test_one_sample_is_too_few():
    with pytest.raises(tp.PipelineError, match="two samples"):
        check_operator(Counting(), NUMBERS[:1])
