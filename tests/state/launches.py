"""Launching one script several times on one folder."""

import contextlib

import pytest
import torch

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, samples, step

BATCHES = 4  # in a pass of `training`


class Crash(BaseException):
    """As a kill, it leaves no further checkpoint."""


def training(net, optimizer, *after, data=None, **options):
    chain = tp.Pipeline(step(), learn(optimizer, **options), *after, tp.Mean(), tp.Log("loss"))
    return tp.Epoch(chain, net, tp.Feed(samples(8 * BATCHES), 8, shuffle=True, seed=0) if data is None else data)


def in_round(number, act):
    return tp.Lambda(lambda _: act() if tp.context().epoch == number else None)


class Launches:
    """``build(seed, **edits)`` gives what is compared, and then the stages of a Loop, the first of them its training.

    Attributes:
        steps: Those that the last launch ran.
    """

    def __init__(self, build, folder, epochs=3):
        self.build, self.folder, self.epochs = build, folder, epochs

    def run(self, seed=0, *, crash_at=None, epochs=None, allow_changes=False, hparams=None, folder="run", **edits):
        self.steps = steps = []

        def trip(batch):
            if tp.context().step == crash_at:
                raise Crash
            steps.append(tp.context().step)
            return batch

        torch.manual_seed(seed)
        self.result, first, *stages = self.build(seed, **edits)
        run_dir = tp.RunDir(
            self.folder / folder, resume=True, every=crash_at, source=False, allow_changes=allow_changes
        )
        stages = first.replace(tp.Step, trip ** first.find(tp.Step)[0]), *stages
        self.loop = tp.Loop(*stages, epochs=epochs or self.epochs, run_dir=run_dir, hparams=hparams, progress=False)
        with contextlib.nullcontext() if crash_at is None else pytest.raises(Crash):
            self.loop.run()
        return self.result

    def edited(self, match, **options):
        """Launch with ``allow_changes`` and another seed, and expect one warning."""
        with pytest.warns(tp.TorchpipeWarning, match=match) as caught:
            self.run(7, allow_changes=True, **options)
        assert [each.category for each in caught].count(tp.TorchpipeWarning) == 1
        return self.result

    def refused(self, match, **options):
        with pytest.raises(tp.CheckpointError, match=f"({match}).*allow_changes=True"):
            self.run(7, **options)
        assert not self.steps


def assert_resumes(build, folder, crashes=(2, 4, 6, 9)):
    """Each relaunch has another seed, so that only the checkpoints can lead to the unbroken result."""
    launches = Launches(build, folder)
    expected = launches.run(folder="whole")
    history, every_step, steps = dict(launches.loop.history), launches.steps, []
    for seed, crash_at in enumerate([*crashes, None]):
        result = launches.run(seed, crash_at=crash_at)
        steps += launches.steps
    assert steps == every_step
    assert_same_weights(result, expected)
    assert dict(launches.loop.history) == history
    return result
