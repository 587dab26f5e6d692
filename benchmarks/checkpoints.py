"""What a checkpoint of a 100 MB model costs, against ``torch.save`` with fsync, early and late in a run."""

import os
import statistics
import tempfile
import threading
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
    """Medians: a whole round with its checkpoint, the save by hand, their ratio, and the background deletion."""
    ours, theirs, pruning, marks = [], [], [], {}
    loop = loop_after(batches, folder / "run")
    loop.run(1)
    state = loop.state_dict()

    def stopwatch(summary):
        if marks:
            ours.append(time.perf_counter() - marks["left"])
            for thread in threading.enumerate():
                if thread.name == "torchpipe-prune":
                    thread.join()  # or it would slow the save by hand
            pruning.append(time.perf_counter() - marks["left"] - ours[-1])
        os.sync()
        path = folder / "by-hand.pt"
        started = time.perf_counter()
        save_by_hand(state, path)
        theirs.append(time.perf_counter() - started)
        path.unlink()
        os.sync()  # so that neither pays for the other's cleaning up
        marks["left"] = time.perf_counter()

    run_dir = tp.RunDir(folder / "run", resume=True)
    tp.Loop(loop.stages[0] ** stopwatch, epochs=ROUNDS + 3, run_dir=run_dir, progress=False).run()
    ratios = [a / b for a, b in zip(ours, theirs)][1:]
    return map(statistics.median, (ours, theirs, ratios, pruning))


def main():
    torch.set_num_threads(1)
    for batches in (SHORT_RUN, 10 * SHORT_RUN):
        # Not in /tmp, which may be memory, where fsync is free.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            ours, theirs, ratio, pruning = measure(batches, Path(folder))
        print(
            f"after {batches:7,} logged values: checkpoint {ours * 1e3:.0f} ms, torch.save with fsync "
            f"{theirs * 1e3:.0f} ms, ratio {ratio:.2f} (target: at most 1.2); "
            f"deleting the oldest file takes {pruning * 1e3:.0f} ms more, in the background"
        )


if __name__ == "__main__":
    main()
