"""Real signals to real processes that are busy or stuck."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, noisy_net, report, samples, sgd, step
from tests.processes import Script, has_ended, until
from torchpipe.utils import signals

HANGING = ["plain", "workers", "threads", "loader"]


class Rows:
    """Samples, of which one hangs while the folder has no file ``free``."""

    def __init__(self, folder, hangs_at=None, count=40, pause=0.0):
        self.folder, self.hangs_at, self.count, self.pause = folder, hangs_at, count, pause
        self.inputs, self.targets = samples(40)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.hangs_at and not (self.folder / "free").exists():
            (self.folder / "reached").touch()
            time.sleep(0 if self.pause else 600)
        time.sleep(self.pause)
        return self.inputs[index % 40], self.targets[index % 40]


def stages(folder, kind):
    if kind == "cache":
        return tp.Feed(Rows(folder), 4), tp.Feed(Rows(folder, 5, 10**5, 0.01), 4, cache=folder / "cache")
    if kind == "evaluation":
        return tp.Feed(Rows(folder), 4), tp.Feed(Rows(folder, 5, 10**5, 0.01), 4)
    if kind == "endless":
        return tp.Feed(Rows(folder, 20, 10**5, 0.01), 4), []
    hanging = Rows(folder, 21)
    options = {"workers": {"workers": 1}, "threads": {"threads": 1}}.get(kind, {})
    training = DataLoader(hanging, 4, num_workers=1) if kind == "loader" else tp.Feed(hanging, 4, **options)
    return training, tp.Feed(Rows(folder), 4)


def train(folder, kind, seed=0):
    net = noisy_net(seed)
    training, held_out = stages(folder, kind)
    chain = step() ** learn(sgd(net)) ** (lambda _: (folder / f"step-{tp.context().step + 1}").touch())
    epochs = tp.Epoch(chain, net, training), tp.Epoch(step() ** report(), net, held_out)
    tp.Loop(*epochs, epochs=1, run_dir=tp.RunDir(folder / "run", resume=True, source=False), progress=False).run()
    return net


def main(folder, kind, processes, patience):
    def noting(self, name, value):
        object.__setattr__(self, name, value)
        if name == "caught" and value:
            Path(folder, "caught").touch()

    signals.Signals.__setattr__ = noting
    signals.PATIENCE_SECONDS = float(patience)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if processes == "1":
            train(Path(folder), kind)
        else:
            tp.distributed.launch(lambda: train(Path(folder), kind), int(processes))
    except KeyboardInterrupt:
        sys.exit(130)


def signalled(folder, kind, *numbers, processes=1, patience=signals.PATIENCE_SECONDS):
    """The exit code, once no process is left. After ``patience`` seconds, a signal ends the wait for data."""
    with Script("-m", __name__, folder, kind, processes, patience) as script:
        family = [process := psutil.Process(script.pid)]
        try:
            until((folder / "reached").exists)
            if kind in HANGING:
                until((folder / "step-5").exists)  # a worker reaches the sample while earlier batches are trained
            family += process.children(recursive=True)
            for index, number in enumerate(numbers):
                if index:
                    until((folder / "caught").exists)  # two signals that are pending together count as one
                until(lambda: process.status() == psutil.STATUS_SLEEPING)
                os.killpg(script.pid, number)
            until(lambda: all(has_ended(each.pid) for each in family), 25)  # torchrun would wait 30
        finally:
            for each in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
    return script.returncode


def steps(folder):
    return [torch.load(path)["position"]["step"] for path in sorted(folder.glob("run/checkpoints/*.pt"))]


@pytest.mark.parametrize("kind", HANGING)
def test_sigterm_checkpoints_while_the_data_hangs(kind, tmp_path):
    patience = signals.PATIENCE_SECONDS if kind == "plain" else 0.1
    assert signalled(tmp_path, kind, signal.SIGTERM, patience=patience) == 143 and steps(tmp_path) == [5]
    (tmp_path / "free").touch()
    resumed = train(tmp_path, kind, seed=1)
    (tmp_path / "run").rename(tmp_path / "resumed")
    assert_same_weights(resumed, train(tmp_path, kind))


@pytest.mark.parametrize("kind", ["workers", "threads"])
def test_a_second_ctrl_c_aborts_while_the_data_hangs(kind, tmp_path):
    assert signalled(tmp_path, kind, signal.SIGINT, signal.SIGINT, patience=600) == 130 and not steps(tmp_path)


@pytest.mark.parametrize("kind, processes", [("cache", 1), ("cache", 2), ("evaluation", 2)])
def test_sigterm_keeps_the_training_while_validation_takes_long(kind, processes, tmp_path):
    patience = 0.1 if kind == "cache" else signals.PATIENCE_SECONDS
    assert signalled(tmp_path, kind, signal.SIGTERM, processes=processes, patience=patience) == 143
    assert steps(tmp_path) == [10 // processes] and not list(tmp_path.glob("cache/*"))


@pytest.mark.parametrize("number, code", [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_launch_leaves_no_rank_behind_and_they_checkpoint(number, code, tmp_path):
    assert signalled(tmp_path, "endless", number, processes=2) == code and len(steps(tmp_path)) == 1


@pytest.mark.parametrize("processes", [1, 2])
def test_sigusr1_checkpoints_as_sigterm_does(processes, tmp_path):
    kind, patience = ("endless", signals.PATIENCE_SECONDS) if processes > 1 else ("loader", 0.1)
    assert signalled(tmp_path, kind, signal.SIGUSR1, processes=processes, patience=patience) == 128 + signal.SIGUSR1
    assert len(steps(tmp_path)) == 1


@pytest.mark.parametrize("in_c", [False, True])
def test_sigusr1_is_left_to_the_users_handler(in_c, tmp_path):
    def train_through_it():
        net = noisy_net()
        chain = step() ** learn(sgd(net)) ** (lambda _: signal.raise_signal(signal.SIGUSR1))
        tp.Epoch(chain, net, tp.Feed(samples(12), 4)).run()

    with (tmp_path / "heard").open("w", buffering=1) as heard:
        if in_c:
            faulthandler.register(signal.SIGUSR1, heard, all_threads=False)
        else:
            signal.signal(signal.SIGUSR1, lambda *_: print("Stack", file=heard))
        try:
            train_through_it()
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert (tmp_path / "heard").read_text().count("Stack") == 3


if __name__ == "__main__":
    main(*sys.argv[1:])
