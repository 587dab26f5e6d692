"""With ``micro_batch="auto"``, running out of memory costs a retry and nothing else."""

import functools
import random

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, plain_net, run, samples, update
from tests.slicing.test_same_update import info_nce


class Memory(nn.Module):
    """Raises where ``fails(place, rows)`` says so. It also keeps a total, as a buffer that forward writes to."""

    def __init__(self, fails):
        super().__init__()
        self.check = functools.partial(self._check, fails)
        self.register_buffer("rows", torch.zeros((), dtype=torch.float64))

    @staticmethod
    def _check(fails, place, rows):
        if fails(place, rows):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def forward(self, x):
        self.rows += len(x)
        self.check("forward", len(x))
        if x.requires_grad:
            x.register_hook(lambda gradient: self.check("backward", len(gradient)))
        return x


class Adam(torch.optim.Adam):
    """Fails between its two groups."""

    def _init_group(self, group, *args):
        self.memory.check("step" if group is self.param_groups[1] and len(self.state) < 4 else "", 2)
        return super()._init_group(group, *args)


def training(fails=lambda *_: False, whole=False, accumulate=1, batch_size=8, dropout=0.0, **options):
    first, _, last = plain_net().double()
    net = nn.Sequential(first, Memory(fails), nn.Dropout(dropout), nn.Tanh(), last)
    optimizer = Adam([{"params": first.parameters()}, {"params": last.parameters()}], 0.01)
    optimizer.memory, (x, y) = net[1], samples(32)
    y[::3] = -100
    loss = tp.Step(nn.CrossEntropyLoss()) ** tp.Select("loss")
    if whole:
        loss = tp.Step(forward=lambda net, batch: net(batch[0])) ** tp.WholeBatch(lambda out: info_nce((out, out)))
    chain = loss ** update(optimizer, accumulate=accumulate) ** tp.Mean() ** tp.Log("loss")
    return net, tp.Epoch(chain, net, tp.Feed((x.double(), y), batch_size, shuffle=True, seed=0), **options)


def outcome(*arguments, **options):
    net, epoch = training(*arguments, **options)
    return {"loss": torch.tensor(epoch.run()["loss"], dtype=torch.float64), **net.state_dict()}


def test_failures_at_random_points_of_a_hundred_runs_change_nothing():
    kinds = [{}, {"accumulate": 3}, {"whole": True}]
    expected, places = [outcome(**kind) for kind in kinds], []
    for seed in range(100):
        draw, failed = random.Random(seed).random, []

        def fails(place, rows, draw=draw, failed=failed):
            has_just_failed, failed[:] = place in failed, [each for each in failed if each != place]
            if place and rows > 1 and not has_just_failed and draw() < 0.2:
                failed.append(place)
                places.append(place)
            return place in failed

        def not_twice_in_a_replay(place, rows, fails=fails, failed=failed, seed=seed):
            if seed % 3 == 2 and failed:  # there a slice is tried only twice
                failed.pop() if place == "backward" else None
                return False
            return fails(place, rows)

        got = outcome(not_twice_in_a_replay, **kinds[seed % 3], micro_batch="auto")
        assert_same_weights(got, expected[seed % 3], 1e-9)
    assert min(map(places.count, ("forward", "backward", "step"))) > 10


def test_one_long_batch_does_not_shrink_the_later_ones_and_a_limit_is_seldom_tried():
    seen = []

    def once(place, rows):
        seen.extend([rows] * (place == "backward"))
        return place == "forward" and tp.context().step == 1 and rows > 2

    run(training(once, micro_batch="auto")[1], epochs=3)
    assert seen[:5] == [8, 2, 2, 2, 2] and seen[-3:] == [8] * 3
    seen.clear()
    run(
        training(lambda place, rows: place == "forward" and rows > 4 and not seen.append(1), micro_batch="auto")[1],
        epochs=16,
    )
    assert 1 < len(seen) <= 7


def test_a_killed_run_resumes_with_its_slice_size(tmp_path):
    def weights(folder, dies_at=None):
        def fails(place, rows):
            if tp.context().step == dies_at:
                raise SystemExit
            return place == "backward" and rows > (2 if tp.context().step < 6 else 4)

        net, epoch = training(fails, dropout=0.3, micro_batch="auto")
        run(epoch, epochs=3, run_dir=tp.RunDir(tmp_path / folder, resume=True, every=1, source=False))
        return net

    with pytest.raises(SystemExit):
        weights("killed", dies_at=7)
    assert_same_weights(weights("killed"), weights("whole"))


def on_two_ranks():
    return outcome(
        lambda place, rows: tp.context().rank == 1 and rows > 1 and place == "backward",
        batch_size=4,
        micro_batch="auto",
    )


def test_one_ranks_failure_does_not_hang_the_other():
    got, expected = tp.distributed.launch(on_two_ranks, 2), outcome()
    del got["1.rows"], expected["1.rows"]
    assert_same_weights(got, expected, 1e-9)


def test_the_error_names_the_option_and_a_relaunch_may_add_it(tmp_path):
    def launch(**options):
        net, epoch = training(lambda _, rows: tp.context().step == 2 and rows > 4, **options)
        run(epoch, run_dir=tp.RunDir(tmp_path, resume=True, source=False))
        return net

    with pytest.raises(torch.OutOfMemoryError) as raised:
        launch()
    assert 'micro_batch="auto"' in "".join(raised.value.__notes__)
    expected = outcome()
    del expected["loss"]
    assert_same_weights(launch(micro_batch="auto"), expected, 1e-9)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        outcome(lambda *_: True, micro_batch="auto")
    assert "one sample does not fit" in "".join(raised.value.__notes__)
