"""Whole scripts, each launched with fresh globals: what resumes exactly, and what is refused."""

import sys
import types

import pytest
import torch

import torchpipe as tp

SCRIPT = """
import argparse, functools, itertools, random, sys, types
import numpy as np, torch, torchpipe as tp
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import *

tp.seed(0)
x, y = torch.randn(24, 4), torch.randint(3, (24,))
net = nn.Linear(4, 3)
data, valid, criterion, before, after = tp.Feed((x, y), 8), None, cross_entropy, lambda batch: batch, lambda _: None

class Rows(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return x[index], y[index]

{body}

optimizer = torch.optim.SGD(net.parameters(), 0.1)
step = tp.Lambda(before) ** tp.Step(criterion) ** tp.Lambda(TRIP) ** tp.Select("loss")
stages = [tp.Epoch(step ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer), net, data), after]
if valid is not None:
    stages.append(tp.Epoch(tp.Step(cross_entropy) ** tp.Select("loss") ** tp.Mean() ** tp.Log("loss"), net, valid))
loop = tp.Loop(*stages, epochs=EPOCHS, run_dir=RUN_DIR, progress=False)
loop.run()
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    def launch(body, epochs, value=None, fails_at=None, folder=True):
        def trip(output):
            if tp.context().step == fails_at:
                raise OSError("a passing fault")
            return output

        script = types.ModuleType("script")
        monkeypatch.setitem(sys.modules, "script", script)
        run_dir = tp.RunDir(tmp_path, resume=True, source=False) if folder else None
        vars(script).update(EPOCHS=epochs, RUN_DIR=run_dir, V=value, TRIP=trip)
        exec(SCRIPT.format(body=body), vars(script))
        return script

    return launch


ANNEAL = """
def criterion(p, t): return cross_entropy(p, t) + c.w * p.pow(2).mean()
def after(_): c.w *= 2
"""
RESUMING = {
    "generators of both transforms": """
rng, other = np.random.default_rng(0), [random.Random(0)]
shift = functools.partial(lambda batch, draw: (batch[0] + draw(), batch[1]), draw=other[0].random)
data = tp.Feed((x, y), 8, transform=lambda row: (row[0] + rng.normal(), row[1]), batch_transform=shift)
valid = tp.Feed((x, y), 8, transform=lambda row: (row[0] + rng.normal(), row[1]))
""",
    "counters of a transform": """
n, calls = 0, {"all": 0}
def ramp(batch):
    global n
    n = n + 1
    calls["all"] += 2
    return batch[0] * n / (5 + calls["all"]), batch[1]
data = tp.Feed((x, y), 8, batch_transform=ramp)
""",
    **{
        f"an augmenter in a {name}": """
class Augment:
    calls = 0
    def __init__(self): self.rng = torch.Generator().manual_seed(0)
    def apply(self, row):
        self.calls += 1
        return row + torch.rand((), generator=self.rng) * self.calls / 50
class Augmented(Rows):
    def __init__(self): self.augment, self.is_open = Augment(), False
    def __getitem__(self, index):
        if not self.is_open:
            self.rows, self.is_open = x.clone(), True
        return self.augment.apply(self.rows[index]), y[index]
"""
        + f"data = {name}(Subset(Augmented(), range(24)), 8, shuffle=True)"
        for name in ("tp.Feed", "DataLoader")
    },
    "a counter that the step advances and a transform reads": """
class Trainer:
    def __init__(self): self.steps = 0
    def scale(self, batch): return batch[0] * (1 + self.steps / 9), batch[1]
    def count(self, batch):
        self.steps += 1
        return batch
trainer = Trainer()
data, before = tp.Feed((x, y), 8, batch_transform=trainer.scale), trainer.count
""",
    "argparse": "c = argparse.Namespace(w=0.1)" + ANNEAL,
    "pydantic": "import pydantic\nclass C(pydantic.BaseModel):\n    w: float = 0.1\nc = C()" + ANNEAL,
    "an imported module": """
c = types.ModuleType("settings")
exec("w = 0.1\\nn = 0\\ndef count(batch):\\n    global n\\n    n += 1\\n    return batch[0] / n, batch[1]", vars(c))
before = lambda batch: c.count(batch)
"""
    + ANNEAL,
    "OmegaConf": """
from omegaconf import OmegaConf
c = OmegaConf.create({"w": "${loss.w}", "loss": {"w": 0.1, "all": [1]}, "missing": "???", "epochs": EPOCHS})
OmegaConf.set_struct(c, True)
def criterion(p, t): return cross_entropy(p, t) + c.w * sum(c.loss.all) * p.pow(2).mean()
def after(_):
    assert c.epochs == EPOCHS
    c.loss["w"] *= 0.9
    c.loss.all.append(1)
""",
    "a hook": """
n, rng = 0, random.Random(0)
def hook(layer, inputs, output):
    global n
    n += 1
    return output * rng.random() / n
net.register_forward_hook(hook)
""",
    "iterators without a position of their own": """
def draws():
    while True:
        yield torch.randn(4)
def forever():
    while True:
        yield from feed
feed, noise, ones = tp.Feed(x[:10], 2, shuffle=True), draws(), itertools.repeat(1)
others = forever()
before = lambda batch: (batch[0] + next(noise) + next(ones) + next(others).sum() / len(feed), batch[1])
""",
}


@pytest.mark.parametrize("kind", RESUMING)
def test_a_run_resumes_after_an_epoch_and_after_an_error(kind, launch):
    if kind in ("pydantic", "OmegaConf"):
        pytest.importorskip(kind.lower())
    body = RESUMING[kind]
    launch(body, 1)
    if kind not in ("a hook", "iterators without a position of their own"):  # a failed Step's own draws are not undone
        with pytest.raises(OSError, match="passing"):
            launch(body, 3, fails_at=4)
    resumed, unbroken = launch(body, 3), launch(body, 3, folder=False)
    assert torch.equal(resumed.net.weight, unbroken.net.weight)
    assert dict(resumed.loop.history) == dict(unbroken.loop.history)


@pytest.mark.parametrize(
    "start", ["itertools.cycle(DataLoader(x, 8))", "(row for _ in range(9) for row in x)", "None"], ids=str
)
def test_an_iterator_that_would_start_over_is_refused_only_with_a_run_folder(start, launch):
    body = f"""
other = {start}
def before(batch):
    global other
    other = other or iter(DataLoader(x, 1))
    return batch[0] + next(other).sum(), batch[1]
"""
    with pytest.raises(tp.CheckpointError, match=r"Lambda.fn.other is an iterator"):
        launch(body, 1)
    assert launch(body, 1, folder=False).net.weight.grad.any()


SCALED = "    def {}(self, p, t): return cross_entropy(p, t) * self.scale\n"
KEEPS = "    def __init__(self, value): super().__init__(); self.scale = value\n"
EDITS = {
    "reduction='sum'": "criterion = functools.partial(cross_entropy, **[{}, {'reduction': 'sum'}][V])",
    "weight='a tensor": "criterion = functools.partial(cross_entropy, weight=torch.tensor([1.0, 1, 1 + V]))",
    "scale='a tensor": f"class C(nn.Module):\n{KEEPS}{SCALED.format('forward')}criterion = C(torch.tensor(1.0 + V))",
    "scale=2": f"class C:\n{KEEPS}{SCALED.format('__call__')}criterion = C(1 + V)",
    "WARMUP=1": """
WARMUP = V
def criterion(p, t):
    loss = cross_entropy(p, t)
    if tp.context().step > WARMUP:
        loss = loss * 2
        tp.context().log("doubled", loss)
    return loss
""",
    r"batch_sampler.batch_size": "data = DataLoader(Rows(), batch_sampler=BatchSampler(range(24), 8 + V, False))",
    r"in size": """
data = tp.Feed(tp.data.Windows((x, y), 2 + V, 8), 2)
criterion = lambda p, t: cross_entropy(p.flatten(0, 1), t.flatten())
""",
    r"__getitem__\(\).y": "y = (y + V) % 3\ndata = tp.Feed(Rows(), 8)",
    r"valid has other data": "valid = tp.Feed(Rows(), batch_sampler=BatchSampler(range(V, 20 + V), 8, False))",
}


@pytest.mark.parametrize("difference", EDITS)
def test_an_edit_is_refused_and_the_same_script_is_not(difference, launch):
    launch(EDITS[difference], 1, 0)
    with pytest.raises(tp.CheckpointError, match=difference):
        launch(EDITS[difference], 1, 1)
    launch(EDITS[difference], 1, 0)


HARMLESS = {
    "by_length in validation": "valid = tp.Feed((x, y), batch_sampler=tp.data.by_length([4] * 24, batch_size=8 + V))",
    "a BatchSampler in validation": "valid = DataLoader(Rows(), batch_sampler=BatchSampler(range(24), 8 + V, False))",
    "a default that is spelled out": "criterion = functools.partial(cross_entropy, **[{}, {'reduction': 'mean'}][V])",
    "the name of a device": """
DEVICE = ["cpu", "cpu:0"][V]
def criterion(p, t):
    return cross_entropy(p.to(DEVICE), t)
""",
    "a callable's other attributes": """
class C:
    def __init__(self, every): self.every, self.started, self.last = every, V, torch.rand(()) + V
    def __call__(self, p, t):
        self.last = self.last * 0 + p.detach().mean()
        if tp.context().step % self.every == 0:
            tp.context().log("mean", self.last)
        return cross_entropy(p, t)
criterion = C(2)
""",
    "a transform that gains a generator": """
rng, calls = random.Random(0), 0
def count(rows):
    global calls
    calls += 1
    return default_collate(rows)
data = DataLoader(Rows(), 8, collate_fn=(lambda rows: rng and count(rows)) if V else count)
""",
    "a dataset's retries and cache": """
cache = [V] * 24
class Patient(Rows):
    def __init__(self): self.retries = 1 + V
    def __getitem__(self, index):
        for _ in range(self.retries):
            cache[index] = x[index]
        return cache[index], y[index]
data = tp.Feed(Patient(), 8)
""",
}


@pytest.mark.parametrize("edit", HARMLESS)
def test_an_edit_that_leaves_training_alone_resumes(edit, launch):
    launch(HARMLESS[edit], 1, 0)
    assert torch.equal(launch(HARMLESS[edit], 2, 1).net.weight, launch(HARMLESS[edit], 2, 0, folder=False).net.weight)
