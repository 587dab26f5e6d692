"""An error on one rank, after which all ranks checkpoint and a relaunch carries on at that batch."""

import math

import pytest
import torch
import torch.distributed as dist

import torchpipe as tp
from tests.distributed.test_ranks import assert_close, on_all
from tests.helpers import learn, noisy_net, plain_net, report, samples, sgd, step
from torchpipe.distributed import launch, lockstep, rank, world_size

pytestmark = pytest.mark.timeout(150)
FAULTS = {}  # empty, or where the last rank fails: under "load" at which sample, and else at which step


def is_due(where):
    return rank() == world_size() - 1 and FAULTS.get(where) == tp.context().step


def load(sample):
    if rank() == world_size() - 1 and FAULTS.get("load") == sample[2]:
        raise OSError("mock")
    return sample[:2]


def before_step(batch):
    if is_due("forward" if tp.context().training else "validation"):
        raise torch.OutOfMemoryError("mock")
    return (batch[0] * math.nan, batch[1]) if is_due("nan") and tp.context().training else batch


def trained(folder, seed=0, make=noisy_net, accumulate=1):
    net = make(seed)
    feed = tp.Feed((*samples(52), torch.arange(52)), 8 // world_size(), transform=load)
    forward = tp.Lambda(before_step) ** step()
    train = tp.Epoch(forward ** tp.Split(learn(sgd(net), accumulate=accumulate), report()), net, feed)
    valid = tp.Epoch(forward ** report(), net, tp.Feed(samples(20), 8 // world_size()))
    run_dir = tp.RunDir(folder, resume=True, every=None, source=False)
    history = tp.Loop(train, valid, epochs=2, run_dir=run_dir, progress=False).run()
    return net.state_dict(), dict(history)


def saved_step_after(fault, error, folder, **options):
    FAULTS.update(fault)
    try:
        with pytest.raises(error):
            trained(folder, **options)
    finally:
        FAULTS.clear()
    return torch.load(max(folder.glob("checkpoints/*.pt")))["position"]["step"]


def test_every_rank_raises_the_error_after_a_checkpoint_and_resumes_exactly(tmp_path):
    faults = [
        ({"load": 37}, OSError, 4),
        ({"forward": 5}, torch.OutOfMemoryError, 5),
        ({"forward": 6}, torch.OutOfMemoryError, 6),  # on a rank that is out of data
        ({"nan": 9}, tp.NonFiniteError, 9),
        ({"validation": 14}, torch.OutOfMemoryError, 14),
    ]

    def job():
        unbroken = trained(tmp_path / "unbroken")
        for number, (fault, error, saved_step) in enumerate(faults):
            assert saved_step_after(fault, error, tmp_path / str(number)) == saved_step, fault
            assert_close(trained(tmp_path / str(number), seed=1), unbroken, 0)

    launch(job, 2)


@pytest.mark.parametrize("before, after", [(2, 2), (2, 1), (1, 2)])
def test_an_error_inside_an_accumulation_resumes_on_any_number_of_processes(before, after, tmp_path):
    options = {"make": plain_net, "accumulate": 2}
    assert launch(lambda: saved_step_after({"forward": 5}, torch.OutOfMemoryError, tmp_path, **options), before) == 5
    assert_close(launch(lambda: trained(tmp_path, seed=1, **options), after), trained(tmp_path / "alone", **options))


def test_an_error_inside_an_accumulation_resumes_bit_for_bit(tmp_path):
    def job():
        assert saved_step_after({"forward": 5}, torch.OutOfMemoryError, tmp_path, accumulate=2) == 5
        assert_close(trained(tmp_path, seed=1, accumulate=2), trained(tmp_path / "unbroken", accumulate=2), 0)

    launch(job, 3)


def test_a_rank_does_not_wait_long_for_others_that_are_in_a_collective_of_the_users(tmp_path, monkeypatch):
    def own(batch):
        if rank() == 1 and tp.context().step == 2:
            raise ValueError("mock")
        dist.barrier()
        return batch

    def job():
        net = plain_net()
        train = tp.Epoch(tp.Lambda(own) ** step() ** learn(sgd(net)), net, tp.Feed(samples(), 4))
        tp.Loop(train, epochs=1, run_dir=tp.RunDir(tmp_path, source=False), progress=False).run()

    monkeypatch.setattr(lockstep, "FAILURE_SECONDS", 0.2)
    with pytest.raises(ValueError, match="mock"):
        on_all(job)
