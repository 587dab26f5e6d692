"""Stop runs of many kinds at random moments, and compare each with an unbroken twin.

A stop is SIGKILL, SIGTERM or SIGINT, a killed worker, or a full disk. Half of the runs write to a flaky store.
"""

import argparse
import collections
import contextlib
import csv
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import fsspec
import psutil
import tensorboardX  # noqa: F401 - once, before the forks
import torch
from fsspec.implementations.local import LocalFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchpipe as tp
from benchmarks.soak_runs import Config
from torchpipe.storage import uploads
from torchpipe.utils.redaction import remember_global_secrets

FORK = multiprocessing.get_context("fork")
SIGNALS = "SIGKILL", "SIGTERM", "SIGINT"
STOPS_PER_RUN = 10
PATIENCE_SECONDS = 60
DISK_IS_FULL, WORKER_IS_DEAD = 28, 32  # exit codes
ROOM = 1000, 12_000  # the bytes that a file may have on a full disk; a checkpoint has more


class Flaky(LocalFileSystem):
    """A store whose rename does not replace. A background call may fail, before or after it has had its effect."""

    protocol = "flaky"
    is_on = FORK.RawValue("b")
    faults = FORK.RawValue("q")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("flaky://"))

    @contextlib.contextmanager
    def _unreliable(self):
        self._maybe_fail()
        yield
        self._maybe_fail()

    def _maybe_fail(self):
        if self.is_on.value and threading.current_thread() is not threading.main_thread() and os.urandom(1)[0] < 10:
            self.faults.value += 1
            raise ConnectionError("The store is down.")

    def put_file(self, *paths):
        with self._unreliable():
            super().put_file(*paths)

    def rm_file(self, path):
        with self._unreliable():
            super().rm_file(path)

    def mv(self, source, target):
        with self._unreliable():
            if os.path.exists(target):
                raise FileExistsError(target)
            super().mv(source, target)


class Launch:
    """One start of the script, in a process group of its own.

    Attributes:
        steps: The first and the last training step that it began.
        batches: How many batches of training and validation it has begun.
        failures: How often it has called ``run()`` again after a full disk or a dead worker.
    """

    def __init__(self, config, folder, epochs, retries=False):
        self.config, self.retries = config, retries
        self.steps = FORK.RawArray("q", [-1, -1])
        self.batches, self.failures = FORK.RawValue("q"), FORK.RawValue("q")
        self.process = FORK.Process(target=self._main, args=(folder, epochs))
        self.process.start()

    def _main(self, folder, epochs):
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.filterwarnings("ignore", ".*(reads and discards|lr_scheduler.step|An upload to|File too large)")
        try:
            if self.config.ranks == 1:
                self._train(folder, epochs)
            else:
                tp.distributed.launch(lambda: self._train(folder, epochs), self.config.ranks)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except Exception as error:
            sys.exit(exit_code_of(error))

    def _train(self, folder, epochs):
        loop, modules = self.config.build(f"flaky://{folder}" if self.config.is_remote else folder, epochs, self._note)
        while True:
            try:
                history = loop.run()
                break
            except Exception as error:
                set_room(psutil.Process(), psutil.RLIM_INFINITY)
                if not self.retries:
                    raise
                exit_code_of(error)
                self.failures.value += 1
        if tp.distributed.rank() == 0:
            torch.save(([module.state_dict() for module in modules], dict(history)), folder / "result.pt")

    def _note(self, batch):
        if tp.distributed.rank() == 0:
            if self.steps[0] < 0:
                self.steps[0] = tp.context().step
            if tp.context().training:
                self.steps[1] = tp.context().step
            self.batches.value += 1
        return batch

    def await_moment(self, chance):
        target = self.batches.value + 1 + chance.randrange(10)
        until(lambda: not self.process.is_alive() or self.batches.value >= target)
        time.sleep(chance.uniform(0, 0.02))
        assert self.process.is_alive(), "The launch ended by itself."

    def family(self):
        leader = psutil.Process(self.process.pid)
        return [*leader.children(recursive=True), leader]

    def send(self, number):
        """Send a signal, and wait until no process is left."""
        family = self.family()
        Flaky.is_on.value = False  # or the last uploads could fail too often
        if number == signal.SIGKILL:
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.suspend()  # or one could react to the death of another
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        else:
            os.killpg(self.process.pid, number)
        self.finish(-number if number == signal.SIGKILL else 128 + number)
        until(lambda: all(map(has_ended, family)))

    def kill_a_worker(self):
        """Kill workers until the run notices. One that has nothing left to do is replaced without a word."""

        def kill():
            with contextlib.suppress(psutil.NoSuchProcess):
                leader = psutil.Process(self.process.pid)
                for rank in [leader] if self.config.ranks == 1 else leader.children()[-1:]:
                    for worker in rank.children():
                        worker.kill()
            deadline = time.monotonic() + 0.5
            until(lambda: self._has_failed() or time.monotonic() > deadline)
            return self._has_failed()

        until(kill)

    def fill_disk(self, room):
        for member in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                set_room(member, room)
        until(self._has_failed)

    def _has_failed(self):
        return self.failures.value or not self.process.is_alive()

    def finish(self, expected_code=0):
        self.process.join(PATIENCE_SECONDS)
        code = self.process.exitcode
        assert code == expected_code, f"The launch ended with {code}, and not with {expected_code}."


def set_room(process, room):
    process.rlimit(psutil.RLIMIT_FSIZE, (room, psutil.RLIM_INFINITY))


def exit_code_of(error):
    """The code for an error that a stop explains. Any other is raised."""
    if "disk space" in f"{error} {getattr(error, '__notes__', '')}":
        assert "worker" not in str(error)
        return DISK_IS_FULL
    if "worker" in str(error):
        return WORKER_IS_DEAD
    raise error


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


def saved_position(*folders):
    paths = [path for folder in folders for path in folder.glob("checkpoints/[0-9]*.pt")]
    newest = max(paths, key=lambda path: path.name, default=None)
    return {"step": 0, "epoch": 0} if newest is None else torch.load(newest, weights_only=True)["position"]


def outcome(folder):
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.reader(file) if not row[0].endswith("per_second")]
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    points = {name: [(e.step, e.value) for e in events.Scalars(name)] for name in ("train/loss", "valid/loss")}
    paths = [folder / "result.pt", *folder.glob("best*"), *folder.glob("earlier*")]
    return {path.name: torch.load(path, weights_only=True) for path in paths}, (sorted(rows), points)


def stop(launch, kind, chance):
    """Returns the signal that ended the launch, if any did."""
    launch.await_moment(chance)
    if kind not in SIGNALS:
        launch.kill_a_worker() if kind == "worker" else launch.fill_disk(chance.randrange(*ROOM))
        if not launch.retries:
            return launch.finish(WORKER_IS_DEAD if kind == "worker" else DISK_IS_FULL)
        launch.await_moment(chance)
        kind = chance.choice(SIGNALS)
    launch.send(signal.Signals[kind])
    return kind


def soak(config, root, chance, counts):
    broken, unbroken = root / "broken", root / "unbroken"
    os.environ["XDG_CACHE_HOME"] = str(root / "machine")
    mirror = tp.RunDir(f"flaky://{broken}").path
    for _ in range(STOPS_PER_RUN):
        saved = saved_position(broken, mirror)["step"]
        kind = chance.choice([*SIGNALS, "disk", *["worker"] * 2 * ("worker" in config.data)])
        Flaky.is_on.value = True
        launch = Launch(config, broken, None, retries=config.ranks == 1 and chance.random() < 0.5)
        ended_by = stop(launch, kind, chance)
        first, last = launch.steps
        assert first == saved, f"The launch began at step {first}, with a checkpoint of step {saved}."
        if ended_by in ("SIGTERM", "SIGINT"):
            assert saved_position(broken)["step"] > last, f"{ended_by} lost finished work."
        counts[kind] += 1
        counts["resumed"] += saved > 0
        counts["run() again"] += launch.failures.value
        if config.is_remote and chance.random() < 0.5:
            shutil.rmtree(root / "machine")
            counts["machines lost"] += 1
    Flaky.is_on.value = False
    epochs = saved_position(broken, mirror)["epoch"] + 2
    Launch(config, broken, epochs).finish()
    Launch(config._replace(is_remote=False), unbroken, epochs).finish()
    (result, logs), (expected, expected_logs) = outcome(broken), outcome(unbroken)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert logs == expected_logs, "The logs differ."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each further run has the next")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # does the slow imports once, before the forks
    remember_global_secrets()  # and the search through all imported modules
    gc.freeze()  # or a collection in a fork would copy all of them
    fsspec.register_implementation("flaky", Flaky)
    uploads.FIRST_WAIT_SECONDS = 0.005
    counts, failures = collections.Counter(), 0
    seeds = range(options.seed, options.seed + options.stops // STOPS_PER_RUN)
    for seed in seeds:
        chance = random.Random(seed)
        config = Config.drawn(chance)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
            try:
                soak(config, Path(root), chance, counts)
            except AssertionError as error:
                failures += 1
                print(f"seed {seed}, {config}: {error}", flush=True)
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
    counts["faults of the store"] = Flaky.faults.value
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    print(f"{len(seeds) - failures} of {len(seeds)} runs equal their twins in weights, best files, History and logs.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
