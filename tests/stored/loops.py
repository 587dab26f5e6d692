"""The runs whose folders are stored. None draws from torch, so no result depends on how a torch release draws."""

import random
import shutil
from typing import NamedTuple

import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp

GLOBAL_BATCH = 4
DAY = 24 * 3600


def points(count, phase=0.0):
    inputs = (torch.arange(3.0 * count).square() + phase).sin().reshape(count, 3)
    return inputs, inputs.argmax(1)


def filled(module, phase):
    with torch.no_grad():
        for number, parameter in enumerate(module.parameters()):
            values = torch.arange(float(parameter.numel())).square() + number + phase
            parameter.copy_(0.5 * values.cos().view_as(parameter))
    return module


def network(phase=0.0):
    return filled(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)), phase)


class Counting:
    calls = 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Drift(Counting, tp.Operation):
    def forward(self, batch):
        self.calls += 1
        return batch[0] + 0.002 * self.calls, batch[1]


class HoldsHelper(tp.Operation):
    def __init__(self):
        self.helper = Drift()

    def forward(self, batch):
        return self.helper(batch)


class Noise(tp.Operation):
    """Has no ``state_dict``, so its attributes are stored. Python's generator draws alike in every release."""

    def __init__(self, phase):
        self.layer, self.generator = filled(nn.Linear(3, 3), phase), random.Random(phase)

    def forward(self, batch):
        return batch[0] + 0.1 * self.layer(batch[0]) + 0.1 * self.generator.random(), batch[1]


class Tally(tp.Operation):
    """Its state differs between ranks."""

    total = 0.0

    def forward(self, batch):
        self.total += float(batch[0].sum())
        return batch

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Sharpening(Counting, tp.Step):
    def forward(self, module, sample):
        self.calls += 1
        logits = module(sample[0]) * (1 + 0.01 * self.calls)
        return tp.steps.StepOutput(cross_entropy(logits, sample[1]), logits, sample[1])


class Tightening(Counting, tp.ClipGrad):
    def forward(self, data):
        self.calls += 1
        self.norm = 3 / self.calls
        return super().forward(data)


class Reporting(tp.EarlyStop):
    """Adds state of its own to its base's."""

    seen = 0

    def forward(self, data):
        self.seen += 1
        tp.context().log("seen", self.seen)
        return super().forward(data)

    def state_dict(self):
        return {"base": super().state_dict(), "seen": self.seen}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])
        self.seen = state["seen"]


class Histogram(tp.Accumulator):
    def reset(self):
        self.counts = torch.zeros(3)

    def forward(self, targets):
        self.counts += targets.bincount(minlength=3)

    def merge(self, other):
        self.counts += other.counts

    def calculate(self):
        return self.counts.square().sum()


def margin(predictions, targets):
    return predictions.gather(1, targets[:, None]).median()


def by_place(predictions):
    """Depends on the order of the samples."""
    return predictions[:, 0] @ torch.linspace(0, 1, len(predictions))


def measures():
    # This one is smooth, where a ranking metric could flip on a difference in rounding.
    hinge = torchmetrics.HingeLoss("multiclass", num_classes=3)
    statistics = [kind() ** tp.Log(kind.__name__) for kind in (tp.Sum, tp.Min, tp.Max, tp.Std)]
    return tp.Split(
        tp.Select("loss") ** tp.Mean() ** tp.Log("loss"),
        tp.Select("loss") ** tp.Mean(every=2) ** tp.Log("pairs"),
        tp.Select("loss") ** tp.Every(4, tp.Mean() ** tp.Log("fourths")),
        tp.Select("predictions") ** tp.Split(*statistics),
        tp.Select("predictions") ** tp.Collect() ** by_place ** tp.Log("order"),
        tp.Select("targets") ** Histogram() ** tp.Log("histogram"),
        tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy"),
        tp.Select("predictions", "targets") ** tp.Metric(margin) ** tp.Log("margin"),
        tp.Select("predictions", "targets") ** tp.Metric(hinge) ** tp.Log("hinge"),
    )


class Outcome(NamedTuple):
    values: dict
    stop_reason: str | None
    batches: list
    tally: float


def where():
    return tp.context().name, tp.context().epoch, tp.context().batch


def run_everything(folder, phase=0, probe=lambda: None, seconds=DAY):
    """Run a Loop with every kind of state in ``folder``. ``phase`` sets the first weights and the generator."""
    net, noise, tally, batches = network(phase), Noise(phase), Tally(), []
    net[0].requires_grad_(False)
    opt = torch.optim.AdamW([*net.parameters(), *noise.layer.parameters()], 0.05, eps=1e-3)
    ema = tp.EMA(net, lambda count: (1 + count) / (5 + count))
    learn = tp.Pipeline(
        tp.Select("loss") ** tp.StopOnNan() ** tp.ZeroGrad(opt),
        tp.Backward(torch.amp.GradScaler("cpu", growth_interval=3)),
        tp.GradNorm() ** tp.Every(3, tp.GradNorm("some_norms")),
        tp.ClipGrad(value=0.2) ** Tightening(1.0),
        tp.Optimize(opt, 2),
        tp.Schedule(lambda total: lr_scheduler.CosineAnnealingLR(opt, total)),
        tp.Schedule(lr_scheduler.StepLR(opt, 5, 0.8)),
        ema,
    )

    def note(_):
        batches.append(where())
        probe()

    def counters(_):
        return {"updates": tp.context().updates_of(opt), "rate": opt.param_groups[0]["lr"]}

    forward = tally ** Drift() ** HoldsHelper() ** noise ** Sharpening()
    size = GLOBAL_BATCH // tp.distributed.world_size()
    feed = tp.Feed(points(26), size)  # on two ranks, its last batch leaves the second with nothing
    train = tp.Epoch(forward ** tp.Split(learn, measures(), note), net, feed)
    loader = DataLoader(TensorDataset(*points(20, 1.0)), size)
    valid = tp.Epoch(forward ** tp.Split(measures(), note, tp.StopAfter(seconds)), ema.module, loader)
    # No gain is as large as these two ask for, so the first round stays the best, and the fifth is the last.
    plateau = lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=2, threshold=10, threshold_mode="abs")
    watch = tp.Pipeline(
        tp.Select("loss") ** tp.Schedule(plateau, use_data=True),
        tp.EarlyStop(4, delta=10, restore=net),
        Reporting(9, "max", delta=10, restore=noise.layer),
        tp.Save(net, folder / "best.pt", keep=2),
        tp.Save(net, folder / "worst.pt", "max"),
        tp.Lambda(counters) ** tp.Log("counters"),
    )
    stages = train ** tp.Unfreeze(net[0], 3), tp.Every(1, valid**watch)
    run_dir = tp.RunDir(folder, resume=True, keep=1, source=False)
    history = tp.Loop(*stages, epochs=6, run_dir=run_dir, progress=False).run()
    values = {
        "history": dict(history),
        "steps": {name: history.steps(name) for name in history},
        "weights": nn.ModuleList([net, noise.layer, ema.module]).state_dict(),
    }
    return Outcome(values, history.stop_reason, batches, tally.total)


def files_of(folder):
    """The weights that a run has left in its folder, and the points in its table."""
    saved = {path.name: torch.load(path) for path in [*folder.glob("best*.pt"), folder / "worst.pt"]}
    rows = (folder / "metrics.csv").read_text().splitlines()
    return {**saved, "last": tp.load_checkpoint(folder, network(), name="train/module").state_dict(), "rows": len(rows)}


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / folder.name)


def assert_carried_on(resumed, unbroken, after):
    """``resumed`` ran only the batches that follow ``after``, and ended as ``unbroken`` did."""
    assert resumed.batches == unbroken.batches[unbroken.batches.index(after) + 1 :]
    torch.testing.assert_close(resumed.values, unbroken.values, rtol=1e-4, atol=1e-4)
    assert resumed.stop_reason.startswith("EarlyStop: no gain in 4 values")


def run_compiled(folder, compile, phase=0, probe=lambda: None):
    """The training Step is compiled. The other needs too many graphs in its first round, and then gives up for good."""
    net, batches = network(phase), []
    opt = torch.optim.Adam(net.parameters(), 0.05, eps=1e-3)

    def note(_):
        batches.append(where())
        probe()

    def restless(module, sample):
        return cross_entropy(module(sample[0]), sample[1]) * (tp.context().batch if tp.context().epoch == 0 else 1)

    learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, 2)
    report = tp.Mean() ** tp.Log("loss")
    train_chain = tp.Step(cross_entropy) ** learn ** tp.Split(report, note)
    train = tp.Epoch(train_chain, net, tp.Feed(points(22), 4), compile=compile)
    valid = tp.Epoch(tp.Step(forward=restless) ** report, net, tp.Feed(points(20, 1.0), 1), compile=compile)
    run_dir = tp.RunDir(folder, resume=True, keep=1, source=False)
    history = tp.Loop(train, valid, epochs=3, run_dir=run_dir, progress=False).run()
    return {"history": dict(history), "weights": net.state_dict(), "moments": opt.state_dict()["state"]}, batches
