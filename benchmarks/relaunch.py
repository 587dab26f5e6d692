"""What a relaunch spends on comparing its data and settings with the checkpoint's.

Each relaunch is a new process, timed up to its first batch. The comparing functions are timed inside that process.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time


def sources(rows):
    import pandas
    import torch
    from torch.utils.data import Subset, TensorDataset

    x, y = torch.arange(rows * 4.0).view(rows, 4), torch.zeros(rows, dtype=torch.long)
    return {
        "tensors": lambda: (x, y),
        "Subset": lambda: Subset(TensorDataset(x, y), list(range(rows))),
        "DataFrame": lambda: (pandas.DataFrame(x.numpy()), y),
    }


def time_calls(owner, name, seconds):
    function = getattr(owner, name)

    @functools.wraps(function)
    def timed(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds.append(time.perf_counter() - start)

    setattr(owner, name, timed)


def launch(folder, source, rows, updates):
    """Print the seconds spent on comparing, and those up to the first batch."""
    start = time.perf_counter()
    import torch
    from torch import nn

    import torchpipe as tp
    from torchpipe.data import digest
    from torchpipe.state.description import Script

    comparing, result = [], []
    time_calls(digest, "describe", comparing)
    for name in ("__init__", "describe", "compare_operators", "compare_modules"):
        time_calls(Script, name, comparing)

    def note_first(batch):
        result[:] = result or [sum(comparing), time.perf_counter() - start]
        return batch

    blocks = (nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(100))
    net = nn.Sequential(nn.Linear(4, 64), *blocks)
    opt = torch.optim.AdamW(net.parameters())
    step = note_first ** tp.Step(nn.CrossEntropyLoss()) ** tp.Select("loss")
    learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)
    train = tp.Epoch(step**learn, net, tp.Feed(sources(rows)[source](), 8))
    tp.Loop(train, updates=updates, run_dir=tp.RunDir(folder, resume=True), progress=False).run()
    print(json.dumps(result))


def in_new_process(*args):
    code = f"from benchmarks.relaunch import launch; launch(*{args!r})"
    return json.loads(subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for source in sources(1):
        with tempfile.TemporaryDirectory() as folder:
            _, *runs = (in_new_process(folder, source, options.rows, n + 1) for n in range(options.repeats + 1))
        comparing, whole = map(statistics.median, zip(*runs))
        print(f"{source:10} {comparing * 1e3:5.0f} ms of {whole:.2f} s: adds {comparing / (whole - comparing):.1%}")


if __name__ == "__main__":
    main()
