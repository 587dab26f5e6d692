"""A run with every kind of state in it. As a script: ``python -m tests.state.scenario FOLDER [options as JSON]``."""

import collections
import json
import os
import random
import signal
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchpipe as tp
from tests.helpers import noisy_net, report, samples


class Augmented(Dataset):
    def __init__(self, count):
        self.inputs, self.targets = samples(count)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        noise = torch.randn(6) + random.random() + np.random.rand()
        return self.inputs[index] + 0.1 * noise, self.targets[index]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, targets):
        return nn.functional.cross_entropy(logits * self.scale, targets)


class Jitter(tp.Operation):
    """Has state of its own, and draws from all global generators, in evaluation too."""

    def __init__(self):
        self.calls = np.int64(0)

    def forward(self, batch):
        self.calls += 1
        return batch[0] + 0.01 * (torch.randn(6) + random.random() + np.random.rand() + int(self.calls) % 3), batch[1]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Recent(tp.Accumulator):
    def reset(self):
        self.window, self.total = collections.deque(maxlen=3), np.zeros(1, np.float32)

    def forward(self, loss):
        self.window.append(float(loss))
        self.total += np.float32(sum(self.window))

    def calculate(self):
        return self.total


def data_of(kind, count, workers=0):
    if kind == "tensors":
        return tp.Feed(samples(count), 6, shuffle=True)
    return (tp.Feed if kind == "feed" else DataLoader)(
        Augmented(count), 6, shuffle=True, **{"workers" if kind == "feed" else "num_workers": workers}
    )


def build(probe=None, data="tensors", workers=0, accumulate=2, batches=None, epochs=4, seed=0, **options):
    """The Loop, and all its modules as one. ``probe`` is called after every batch of any pass."""
    random.seed(seed), np.random.seed(seed)
    net, criterion = noisy_net(seed), Tempered()
    net[0].requires_grad_(False)
    opt = torch.optim.AdamW([*net.parameters(), *criterion.parameters()], 0.05)
    ema = tp.EMA(net, lambda count: min(0.9, (1 + count) / (5 + count)))
    decay = tp.Schedule(lambda total: torch.optim.lr_scheduler.LambdaLR(opt, lambda t: np.cos(t / (total + 1))))
    step, jitter, after = tp.Step(criterion), Jitter(), tp.Lambda(probe or (lambda _: None))
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    learn = tp.ZeroGrad(opt) ** tp.Backward(scaler) ** tp.ClipGrad(1.0) ** tp.Optimize(opt, accumulate) ** decay**ema
    curves = tp.Split(tp.Every(3, tp.Log("now")), tp.Mean(every=2) ** tp.Log("pairs"), Recent() ** tp.Log("recent"))
    chain = jitter**step ** tp.Split(tp.Select("loss") ** learn**curves, report(), after)
    train = tp.Epoch(chain, net, data_of(data, 28, workers), batches=batches and batches * accumulate)
    collected = tp.Select("predictions") ** tp.Collect() ** torch.std ** tp.Log("spread")
    valid = tp.Epoch(jitter**step ** tp.Split(report(), collected, after), ema.module, data_of(data, 14, workers))
    # No gain is this large, so the run stops after its third round and goes back to the weights of its first.
    stop = tp.Select("loss") ** tp.EarlyStop(2, delta=10, restore=net)
    stages = train ** tp.Unfreeze(net[0]), tp.Every(1, valid**stop)
    return tp.Loop(*stages, epochs=epochs, progress=False, **options), nn.ModuleList([net, criterion, ema.module])


def at_calls(numbers, act):
    """A probe that calls ``act`` at the given calls, counted from 1."""
    calls = []  # a list that only collects, which a resume does not restore

    def probe(_):
        calls.append(None)
        if len(calls) in numbers:
            act()

    return probe


def main(folder, name=None, at=0, group=False, in_write=0, **options):
    def send():
        (os.killpg if group else os.kill)(os.getpid(), getattr(signal, name))

    if in_write:
        save, count = torch.save, at_calls({in_write}, send)

        def dying_save(state, path):
            save(state, path)
            if "ranks" in state:
                size = os.path.getsize(path)
                with open(path, "r+b") as file:
                    whole = file.read()
                    file.truncate(size // 2)
                    file.flush()
                    count(None)
                    file.seek(0)
                    file.write(whole)

        torch.save = dying_save
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: print("earlier handler", flush=True))
    loop, modules = build(at_calls({at}, send), run_dir=tp.RunDir(folder, resume=True, every=2), **options)
    history = loop.run()
    torch.save((modules.state_dict(), dict(history), history.stop_reason), os.path.join(folder, "result.pt"))


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2] if len(sys.argv) > 2 else "{}"))
