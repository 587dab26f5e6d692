"""Send SIGKILL, SIGTERM and SIGINT to runs of many kinds at random moments, and compare each with an unbroken twin."""

import argparse
import collections
import contextlib
import csv
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchpipe as tp
from benchmarks.soak_runs import Config

FORK = multiprocessing.get_context("fork")
SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT
SIGNALS_PER_RUN = 10
PATIENCE_SECONDS = 120


class Launch:
    """One start of the script, in a process group of its own. ``steps`` are the first and the last that it began."""

    def __init__(self, config, folder, epochs):
        self.steps = FORK.RawArray("q", [-1, -1])
        self.process = FORK.Process(target=self._main, args=(config, folder, epochs))
        self.process.start()

    def _main(self, config, folder, epochs):
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.filterwarnings("ignore", ".*reads and discards")
        warnings.filterwarnings("ignore", ".*lr_scheduler.step")
        try:
            if config.ranks == 1:
                config.train(folder, epochs, self._note)
            else:
                tp.distributed.launch(lambda: config.train(folder, epochs, self._note), config.ranks)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)

    def _note(self, batch):
        if tp.distributed.rank() == 0:
            self.steps[1] = tp.context().step
            if self.steps[0] < 0:
                self.steps[0] = self.steps[1]
        return batch

    def end_with(self, number, batches, delay):
        """Send a signal ``delay`` seconds after so many batches have begun, and wait until no process is left."""
        until(lambda: not self.process.is_alive() or (self.steps[0] >= 0 and self.steps[1] - self.steps[0] >= batches))
        time.sleep(delay)
        assert self.process.is_alive(), "The launch ended by itself."
        leader = psutil.Process(self.process.pid)
        family = [*leader.children(recursive=True), leader]
        if number == signal.SIGKILL:
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.suspend()  # or one could react to the death of another
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        else:
            os.killpg(leader.pid, number)
        self.finish(-number if number == signal.SIGKILL else 128 + number)
        until(lambda: all(map(has_ended, family)))

    def finish(self, expected_code=0):
        self.process.join(PATIENCE_SECONDS)
        code = self.process.exitcode
        self.process.kill()
        assert code == expected_code, f"The launch ended with {code}, and not with {expected_code}."


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "A launch hangs."
        time.sleep(0.002)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def saved_position(folder):
    newest = max(folder.glob("checkpoints/[0-9]*.pt"), default=None)
    return {"step": 0, "epoch": 0} if newest is None else torch.load(newest, weights_only=True)["position"]


def outcome(folder):
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.reader(file) if not row[0].endswith("per_second")]
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    points = {name: [(e.step, e.value) for e in events.Scalars(name)] for name in ("train/loss", "valid/loss")}
    return torch.load(folder / "result.pt", weights_only=True), (sorted(rows), points)


def soak(config, root, chance, counts):
    broken, unbroken = root / "broken", root / "unbroken"
    for _ in range(SIGNALS_PER_RUN):
        saved = saved_position(broken)["step"]
        number = chance.choice(SIGNALS)
        launch = Launch(config, broken, epochs=None)
        launch.end_with(number, batches=chance.randrange(8), delay=chance.uniform(0, 0.02))
        first, last = launch.steps
        assert first == saved, f"The launch began at step {first}, with a checkpoint of step {saved}."
        if number != signal.SIGKILL:
            assert saved_position(broken)["step"] > last, f"{number.name} lost finished work."
        counts[number.name] += 1
        counts["resumed"] += saved > 0
        counts["in a write"] += any(broken.glob("checkpoints/.partial*"))
    epochs = saved_position(broken)["epoch"] + 2
    for folder in (broken, unbroken):
        Launch(config, folder, epochs).finish()
    (result, logs), (expected, expected_logs) = outcome(broken), outcome(unbroken)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert logs == expected_logs, "The logs differ."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each further run has the next")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # does the slow imports once, before the forks
    counts, failures = collections.Counter(), 0
    seeds = range(options.seed, options.seed + options.signals // SIGNALS_PER_RUN)
    for seed in seeds:
        chance = random.Random(seed)
        config = Config.drawn(chance)
        with tempfile.TemporaryDirectory() as root:
            try:
                soak(config, Path(root), chance, counts)
            except AssertionError as error:
                failures += 1
                print(f"seed {seed}, {config}: {error}", flush=True)
    print(", ".join(f"{counts[number.name]} {number.name}" for number in SIGNALS), f"in {len(seeds)} runs.")
    print(f"{counts['resumed']} launches began at a checkpoint; {counts['in a write']} kills fell in a write.")
    print(f"{len(seeds) - failures} runs equal their unbroken twins in weights, History, metrics.csv and TensorBoard.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
