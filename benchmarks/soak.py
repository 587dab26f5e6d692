"""Kill a run 100 times at random moments, and compare it with one that was never killed."""

import csv
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import torchpipe as tp

KILLS = 100


def train(folder, epochs, started):
    torch.manual_seed(0)
    inputs = torch.randn(1000, 20)
    data = inputs, inputs[:, :4].argmax(1)
    net = nn.Sequential(nn.Linear(20, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 4))
    opt = torch.optim.AdamW(net.parameters())
    step, ema = tp.Step(nn.CrossEntropyLoss()) ** tp.Select("loss"), tp.EMA(net, 0.9)
    learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, accumulate=2) ** ema
    history = tp.Loop(
        tp.Epoch(step**learn ** tp.Log("loss") ** (lambda _: started.set()), net, tp.Feed(data, 32, shuffle=True)),
        tp.Epoch(step ** tp.Mean() ** tp.Log("loss"), ema.module, tp.Feed(data, 100)),
        epochs=epochs,
        run_dir=tp.RunDir(folder, resume=True, every=5),
        progress=False,
    ).run()
    torch.save((net.state_dict(), ema.module.state_dict(), dict(history)), folder / "result.pt")


def launch(folder, epochs, lifetime=None):
    """Run in a process of its own, and SIGKILL that ``lifetime`` seconds after its first batch."""
    fork = multiprocessing.get_context("fork")
    started = fork.Event()
    process = fork.Process(target=train, args=(folder, epochs, started))
    process.start()
    if lifetime is not None and started.wait(60):
        time.sleep(lifetime)
        process.kill()
    process.join()
    if process.exitcode != (0 if lifetime is None else -9):
        sys.exit(f"A launch ended by itself, with {process.exitcode}.")


def traces(folder):
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.reader(file) if not row[0].endswith("per_second")]
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    points = {name: [(e.step, e.value) for e in events.Scalars(name)] for name in ("train/loss", "valid/loss")}
    return sorted(rows), points


def main():
    torch.set_num_threads(1)
    torch.optim.SGD([nn.Parameter(torch.zeros(1))])  # does the slow imports once, before the forks
    chance, in_write = random.Random(0), 0
    with tempfile.TemporaryDirectory() as root:
        killed, unbroken = Path(root, "killed"), Path(root, "unbroken")
        for _ in range(KILLS):
            launch(killed, None, chance.uniform(0, 0.15))
            in_write += any(killed.glob("checkpoints/.partial*"))
        epochs = torch.load(max(killed.glob("checkpoints/[0-9]*.pt")))["position"]["epoch"] + 2
        launch(killed, epochs), launch(unbroken, epochs)
        results = [torch.load(folder / "result.pt") for folder in (killed, unbroken)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert traces(killed) == traces(unbroken)
    print(f"{KILLS} kills over {epochs} epochs, {in_write} of them while a checkpoint was being written or dropped.")
    print("Weights, EMA, History, metrics.csv and TensorBoard equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
