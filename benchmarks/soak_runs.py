"""The scripts that ``benchmarks.soak`` interrupts."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset

import torchpipe as tp

SAMPLES, BATCH = 70, 4
INPUTS = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


class Jittered(Dataset):
    count = SAMPLES

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return INPUTS[index] + 0.1 * torch.randn(8), LABELS[index]


class Growing(Jittered):
    def set_epoch(self, epoch):
        self.count = min(30 + 9 * epoch, SAMPLES)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS)


class Restarting(IterableDataset):
    """Starts afresh unless a state was just loaded, as torchdata's loader does."""

    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 30:
            self.position += 1
            yield INPUTS[self.position - 1], LABELS[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class Bookmarked(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < SAMPLES:
            self.position += 1
            yield INPUTS[self.position - 1], LABELS[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


DATA = {
    "tensors": lambda: tp.Feed((INPUTS, LABELS), BATCH, shuffle=True),
    "random samples": lambda: tp.Feed(Jittered(), BATCH, shuffle=True),
    "workers": lambda: tp.Feed(Jittered(), BATCH, shuffle=True, workers=1),
    "growing": lambda: tp.Feed(Growing(), BATCH, shuffle=True),
    "by length": lambda: tp.Feed((INPUTS, LABELS), batch_sampler=tp.data.by_length(LABELS + 1, tokens=9)),
    "loader": lambda: DataLoader(Jittered(), BATCH, shuffle=True),
    "loader with a worker": lambda: DataLoader(Jittered(), BATCH, shuffle=True, num_workers=1),
    "shuffled stream": lambda: tp.Feed(Stream(), BATCH, shuffle=True, buffer=16),
    "stream with state": lambda: tp.Feed(Bookmarked(), BATCH),
    "stream in a worker": lambda: tp.Feed(Bookmarked(), BATCH, workers=1),
    "pack": lambda: tp.Feed(packed(), BATCH, collate=joined, shuffle=True, buffer=5),
    "mix": lambda: tp.Feed(tp.data.mix([Bookmarked(), Restarting(), Jittered()], [1, 1, 1]), BATCH),
    "mix of Feeds": lambda: tp.data.mix([DATA["tensors"](), DATA["stream with state"]()], [1, 2]),
    "streams in a mapping": lambda: {"a": tp.Feed(Restarting(), BATCH), "b": DATA["pack"](), "c": DATA["tensors"]()},
    "a worker in a mapping": lambda: {"a": tp.Feed(Bookmarked(), 2 * BATCH), "b": DATA["workers"]()},
}


def packed():
    return tp.data.pack(list(zip(INPUTS.split(9), LABELS.split(9))), 2)


def joined(pairs):
    return tuple(torch.cat(column) for column in zip(*pairs))


def add_group(net, optimizer):
    if tp.context().epoch == 1:
        net[0].requires_grad_(True)
        optimizer.add_param_group({"params": list(net[0].parameters()), "lr": 0.003})


def prune_more(net, optimizer):
    prune.l1_unstructured(net[0], "weight", 0.05)


CHANGES = {"none": lambda net, optimizer: None, "added group": add_group, "pruning": prune_more}


class Config(NamedTuple):
    data: str
    valid: str
    change: str
    accumulate: int
    scaler: bool
    ema: bool
    two_updates: bool
    is_remote: bool
    ranks: int
    every: int

    @classmethod
    def drawn(cls, chance):
        kinds = *chance.choices(list(DATA), k=2), chance.choice(list(CHANGES)), chance.randint(1, 3)
        switches = (chance.random() < 0.5 for _ in range(4))
        return cls(*kinds, *switches, ranks=chance.choice([1, 1, 1, 2, 3]), every=chance.randint(1, 5))

    def update(self, optimizer):
        scaler = torch.amp.GradScaler("cpu", growth_interval=3) if self.scaler else None
        learn = tp.ZeroGrad(optimizer) ** tp.Backward(scaler) ** tp.ClipGrad(1.0)
        return tp.Select("loss") ** learn ** tp.Optimize(optimizer, self.accumulate)

    def build(self, folder, epochs, note):
        """The script's Loop, which gives ``note`` each batch, and its modules."""
        torch.manual_seed(tp.distributed.rank())
        net = nn.Sequential(nn.Linear(8, 32), *_normalised(), nn.Dropout(0.2), nn.Linear(32, 3))
        net[0].requires_grad_(self.change != "added group")
        other = nn.Linear(8, 3)
        optimizer = torch.optim.AdamW([each for each in net.parameters() if each.requires_grad], 0.01)
        learn = self.update(optimizer) ** tp.Schedule(rate=lambda tick: 0.01 / (1 + tick / 20), optimizer=optimizer)
        ema = tp.EMA(net, 0.9) if self.ema else None
        branches = [_Step("net") ** learn ** (ema or tp.Pipeline()) ** tp.Log("loss")]
        if self.two_updates:
            second = self.update(torch.optim.SGD(other.parameters(), 0.1, 0.9))
            branches.append(_Step("other") ** second ** tp.Mean() ** tp.Log("other"))
        chain = note ** tp.Split(*branches)
        judged = ema.module if ema else net
        measure = note ** _Step("net") ** tp.Select("loss") ** tp.Mean() ** tp.Log("loss")
        run_dir = tp.RunDir(folder, resume=True, every=self.every, source=False)
        save = tp.Select("loss") ** tp.Save(judged, run_dir / "best.pt", top=2)
        loop = tp.Loop(
            tp.Epoch(
                chain, {"net": net, "other": other}, DATA[self.data](), batches=12 if "mix" in self.data else None
            ),
            tp.Epoch(measure, {"net": judged}, DATA[self.valid](), batches=4) ** save,
            lambda _: CHANGES[self.change](net, optimizer),
            epochs=epochs,
            run_dir=run_dir,
            progress=False,
        )
        return loop, (net, other, judged)


def _normalised():
    """Batch statistics that a batch of one sample has too."""
    return nn.Unflatten(1, (8, 4)), nn.BatchNorm1d(8), nn.Flatten()


class _Step(tp.Step):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, modules, batch):
        inputs, labels = joined(batch.values()) if isinstance(batch, dict) else batch
        scores = modules[self.name](inputs)
        return tp.steps.StepOutput(nn.functional.cross_entropy(scores, labels), scores, labels)
