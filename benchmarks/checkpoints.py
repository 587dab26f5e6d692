"""What a checkpoint of a 100 MB model costs, against ``torch.save`` with fsync, early and late in a run."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import torchpipe as tp

ROUNDS, SHORT_RUN = 21, 10_000


def save_by_hand(state, path):
    """The bare write: it neither renames, nor checks, nor drops an older file."""
    torch.save(state, path)
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def loop_after(batches, folder):
    """A Loop that has logged a value for each of ``batches`` batches. Each further round is one batch."""
    net = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(25)))

    def log_much(batch):
        for index in range(batches if tp.context().epoch == 0 else 1):
            tp.context().log("loss", float(index))

    return tp.Loop(tp.Epoch(log_much, net, [0], train=True), run_dir=tp.RunDir(folder, source=False), progress=False)


def measure(batches, folder):
    """Median seconds of a whole round with its checkpoint, and of the save by hand, and their median ratio."""
    ours, theirs, marks = [], [], {}
    loop = loop_after(batches, folder / "run")
    loop.run(1)
    state = loop.state_dict()

    class Stopwatch(tp.Operation):
        def forward(self, summary):
            if marks:
                ours.append(time.perf_counter() - marks["left"])
            path = folder / "by-hand.pt"
            started = time.perf_counter()
            save_by_hand(state, path)
            theirs.append(time.perf_counter() - started)
            path.unlink()
            os.sync()  # so that neither pays for the other's cleaning up
            marks["left"] = time.perf_counter()

    run_dir = tp.RunDir(folder / "run", resume=True)
    tp.Loop(loop.stages[0] ** Stopwatch().forward, epochs=ROUNDS + 3, run_dir=run_dir, progress=False).run()
    ratios = [a / b for a, b in zip(ours, theirs)][1:]
    return statistics.median(ours), statistics.median(theirs), statistics.median(ratios)


def main():
    torch.set_num_threads(1)
    for batches in (SHORT_RUN, 10 * SHORT_RUN):
        # Not in /tmp, which may be memory, where fsync is free.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            ours, theirs, ratio = measure(batches, Path(folder))
        print(
            f"after {batches:7,} logged values: checkpoint {ours * 1e3:.0f} ms, torch.save with fsync "
            f"{theirs * 1e3:.0f} ms, ratio {ratio:.2f} (target: at most 1.2)"
        )


if __name__ == "__main__":
    main()
