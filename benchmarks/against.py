"""This tree's speed against that of another commit: ``python -m benchmarks.against COMMIT``.

Each runs in a process of its own, and the two take turns on the jobs of ``overhead`` and ``training``.
"""

import argparse
import io
import multiprocessing
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BATCHES = 10_000


def serve(folder, connection):
    """Run a pass of each job that is asked for, and answer with its processor seconds per batch."""
    sys.path.insert(0, folder)
    import torch

    import torchpipe as tp
    from benchmarks import contenders, fashion, overhead, training

    assert Path(tp.__file__).is_relative_to(folder)
    torch.set_num_threads(1)
    while job := connection.recv():
        if job == "overhead":
            one_pass, count = overhead.with_torchpipe(BATCHES), BATCHES
        else:
            model, _, compile = job.partition(", ")
            make, count = training.MODELS[model]
            x, y = (part[: count * contenders.BATCH] for part in fashion.load()[0])
            one_pass = contenders.torchpipe(make(), x, y, compile=bool(compile))[1]
        one_pass()
        while connection.recv():
            started = time.process_time()
            one_pass()
            connection.send((time.process_time() - started) / count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--models", nargs="*", default=["MLP", "CNN", "Transformer"])
    parser.add_argument("--rounds", default=15, type=int)
    options = parser.parse_args()
    archive = subprocess.run(["git", "archive", options.commit, "torchpipe"], cwd=ROOT, capture_output=True, check=True)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as other, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(other, filter="data")
        sides = []
        for folder in (str(ROOT), other):
            ours, theirs = spawn.Pipe()
            spawn.Process(target=serve, args=(folder, theirs), daemon=True).start()
            theirs.close()
            sides.append(ours)
        print(f"{'':24}{'this tree':>12}{options.commit:>12}{'speed-up':>10}")
        for job in ["overhead", *(f"{model}{how}" for model in options.models for how in ("", ", compiled"))]:
            times = {side: [] for side in sides}
            for side in sides:
                side.send(job)
            for turn in range(options.rounds):
                for side in sides[:: 1 if turn % 2 else -1]:
                    side.send(True)
                    times[side].append(side.recv())
            for side in sides:
                side.send(False)
            medians = "".join(f"{statistics.median(each) * 1e6:9.1f} us" for each in times.values())
            ratio = statistics.median(theirs / ours for ours, theirs in zip(*times.values()))
            print(f"{job:24}{medians}{ratio:9.2f}x", flush=True)
        for side in sides:
            side.send(None)


if __name__ == "__main__":
    main()
