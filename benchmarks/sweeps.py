"""What a sweep costs: against a ``for``, with two workers, in compiling later members, and in loading its runs."""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import torchpipe as tp

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(5120, 32, generator=GENERATOR)
Y = X[:, :10].argmax(1)
SEEDS = range(16)


def build(lr=0.01, epochs=3, rows=4096, **options):
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    options |= {"optimizer": torch.optim.AdamW(net.parameters(), lr), "criterion": nn.CrossEntropyLoss()}
    options |= {"epochs": epochs, "batch_size": 64, "metrics": {"accuracy": tp.Accuracy()}, "progress": False}
    return tp.recipe(net, (X[:rows], Y[:rows]), (X[4096:], Y[4096:]), **options)


def member():
    return build()


def in_a_for(folder):
    histories = []
    for seed in SEEDS:
        tp.seed(seed)
        histories.append(build(run_dir=folder and folder / str(seed)).run())
    return histories


def as_a_sweep(folder, executor=None):
    return tp.sweep(member, {"seed": SEEDS}, run_dir=folder, executor=executor, progress=False)


def with_two_workers(folder):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return as_a_sweep(folder, pool)


def timed(function, *arguments, clock=time.perf_counter):
    started = clock()
    result = function(*arguments)
    return clock() - started, result


def processor_time():
    """With that of the workers that have ended."""
    return sum(os.times()[:4])


def against_a_for(root, rounds):
    """Wall time, in turns, so it needs two idle cores. The pool's start and end are in its time."""
    build(epochs=1).run()
    ways, numbers = [in_a_for, as_a_sweep, with_two_workers], itertools.count()
    for on_disk in (False, True):
        times, work = ({way: [] for way in ways} for _ in range(2))
        for turn in range(rounds):
            curves = []
            for way in ways[:: -1 if turn % 2 else 1]:
                before = processor_time()
                seconds, histories = timed(way, root / str(next(numbers)) if on_disk else None)
                work[way].append(processor_time() - before)
                times[way].append(seconds)
                curves.append(list(map(dict, histories)))
            assert curves[0] == curves[1] == curves[2]
        alone, workers, alone_work, workers_work = (
            statistics.median(ours / theirs for ours, theirs in zip(clock[way], clock[in_a_for]))
            for clock in (times, work)
            for way in ways[1:]
        )
        print(
            f"16 seeds, {'with' if on_disk else 'without'} run folders: a for takes "
            f"{statistics.median(times[in_a_for]):.2f} s, a sweep {alone:.2f}x (target: at most 1.05), "
            f"and two workers {workers:.2f}x (target: at most 0.6). "
            f"In processor time, {alone_work:.2f}x and {workers_work:.2f}x"
        )


def warm_ups():
    """For each member, how much longer its first epoch takes than its second."""
    torch.set_num_threads(1)
    clocks = []

    def compiled(lr):
        clocks.append(own := [time.perf_counter()])
        return build(lr, epochs=2, compile=True, after=lambda summaries: own.append(time.perf_counter()))

    build(epochs=1).run()  # what an eager run imports is no warm-up
    tp.sweep(compiled, {"lr": [0.01, 0.001], "seed": range(2)}, progress=False)
    return [(first - start) - (second - first) for start, first, second in clocks]


def compiling(root, _):
    """Each sweep has a new process. The first has an empty cache on disk, and the second the first's."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(root / "kernels")
    for cache in ("an empty", "a full"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            first, *later = process.submit(warm_ups).result()
        print(
            f"Warm-up with {cache} kernel cache: {first:.1f} s for the first member, and at most {max(later):.2f} s "
            f"for a later one: {max(later) / first:.3f} (target: under 0.2)"
        )


def loading(root, rounds):
    """The folders are copies of one real member's logs, each with a point of its own."""
    tp.sweep(lambda: build(rows=64, epochs=20), {"seed": [0]}, run_dir=root / "one", progress=False)
    record = json.loads((root / "one/seed=0/run.json").read_bytes())
    for count in (100, 1000):
        for number in range(count):
            (folder := root / f"of {count}" / str(number)).mkdir(parents=True)
            shutil.copy(root / "one/seed=0/metrics.csv", folder)
            record["sweep"] |= {"point": {"lr": number // 10, "seed": number % 10}, "number": number}
            (folder / "run.json").write_text(json.dumps(record, indent=2))

    def tabulate(count):
        assert tp.Runs.load(root / f"of {count}").table("valid/accuracy", over="seed")["count"].sum() == count

    tabulate(100)
    pairs = [[timed(tabulate, count, clock=time.process_time)[0] for count in (100, 1000)] for _ in range(3 * rounds)]
    few, many = map(statistics.median, zip(*pairs))
    print(f"Loading and tabulating: {few:.3f} s for 100, {many:.3f} s for 1,000: {many / few:.2f}x (target: under 10)")


def main():
    parts = {part.__name__: part for part in (against_a_for, compiling, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=list(parts), choices=parts)
    parser.add_argument("--rounds", default=5, type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        for name in options.only:
            parts[name](Path(root), options.rounds)


if __name__ == "__main__":
    main()
