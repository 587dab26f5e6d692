"""What the chain itself costs per batch, against Ignite, and whether memory stays flat."""

import gc
import statistics
import time
import tracemalloc

import psutil
import torch
from ignite.engine import Engine
from ignite.metrics import Average

import torchpipe as tp

LOSS = torch.tensor(0.5)
BATCH = (torch.zeros(64, 8), torch.zeros(64))
BATCHES, ROUNDS = 20_000, 15


def with_torchpipe(count):
    chain = tp.Step(forward=lambda module, batch: (LOSS,)) ** tp.Select(0) ** tp.Mean() ** tp.Log("loss")
    epoch = tp.Epoch(chain, torch.nn.Linear(1, 1), [BATCH] * count)
    return lambda: tp.Loop(epoch, epochs=1, progress=False).run()["valid/loss"][0]


def with_ignite(count):
    engine, data = Engine(lambda engine, batch: (LOSS,)), [BATCH] * count
    Average(output_transform=lambda output: output[0]).attach(engine, "loss")
    return lambda: engine.run(data).metrics["loss"]


def peak_bytes(count):
    """The peak of Python's heap and the growth of the process, which covers tensors, over one pass."""
    run = with_torchpipe(count)
    gc.collect()
    resident = psutil.Process().memory_info().rss
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, psutil.Process().memory_info().rss - resident


def main():
    torch.set_num_threads(1)
    runs = {"torchpipe": with_torchpipe(BATCHES), "Ignite": with_ignite(BATCHES)}
    times = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            started = time.process_time()
            assert run() == 0.5
            times[name].append((time.process_time() - started) / BATCHES * 1e6)
    for name, each in times.items():
        print(f"{name:10} {statistics.median(each):5.2f} us per batch")
    ratio = statistics.median(ours / theirs for ours, theirs in zip(*times.values()))
    print(f"torchpipe / Ignite: {ratio:.2f} (target: at most 0.5)")
    for count in (10_000, 100_000):
        heap, resident = peak_bytes(count)
        print(f"{count:7,} batches: heap peak {heap / 1024:.0f} KiB, process grew {resident / 1024:.0f} KiB")


if __name__ == "__main__":
    main()
