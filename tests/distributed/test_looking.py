"""Indices, Worst and Watch on real processes, against one process."""

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.data.test_indices import INDEXED, assert_are_the_samples, seen_around_a_resume
from tests.distributed.test_ranks import assert_close, feed, on_all
from tests.helpers import learn, plain_net, run, sgd, step

pytestmark = pytest.mark.timeout(150)


def test_each_rank_gets_the_indices_of_its_own_batch():
    def seen():
        return [seen_around_a_resume(make) for name, make in INDEXED.items() if "workers" not in name]

    first, second = on_all(seen)
    for own, other in zip(first, second):
        assert_are_the_samples(own)
        assert_are_the_samples([pair for pair in other if pair[0] is not None])
        # Where a pass has an odd number of batches, the second rank runs the first one's last batch as padding.
        assert all(batch.equal(lent) for (indices, batch), (_, lent) in zip(other, own) if indices is None)


def test_watch_and_worst_equal_one_process():
    def trained():
        net = plain_net()
        losses = tp.Select(1, 2) ** (lambda pair: nn.functional.cross_entropy(*pair, reduction="none"))
        worst = losses ** tp.Worst(5) ** (lambda found: dict(enumerate(found["indices"]))) ** tp.Log("worst")
        chain = step() ** tp.Watch(net, 2) ** tp.Split(learn(sgd(net), accumulate=2), worst)
        return net.state_dict(), dict(run(tp.Epoch(chain, net, feed(26, shuffle=True, seed=0)), epochs=2))

    first, _ = on_all(trained)
    assert_close(first, trained())
    assert len(first[1]["train/watch/activation_std/1"]) == 3


def test_watch_measures_sharded_layers_whole():
    def watched(is_sharded):
        net = plain_net()
        if is_sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (2,))
            fully_shard(net[0], mesh=mesh), fully_shard(net, mesh=mesh)
        return dict(run(tp.Epoch(step() ** learn(sgd(net)) ** tp.Watch(net, 2), net, feed(24))))

    torch.testing.assert_close(on_all(lambda: watched(True))[0], watched(False), rtol=1e-4, atol=1e-6)
