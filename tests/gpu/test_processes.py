"""Process groups on one GPU. NCCL refuses two ranks there, so it has one, and two ranks use gloo."""

import datetime
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchpipe as tp
from tests.gpu.helpers import folder, in_new_process
from tests.helpers import assert_same_weights, learn, mean_loss, plain_net, report, run, samples, step
from torchpipe.distributed import ranks, world_size
from torchpipe.utils import signals

pytestmark = pytest.mark.cuda


def sharded(root, offloads):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    dist.init_process_group("cpu:gloo,cuda:nccl" if offloads else "nccl")
    options = {"offload_policy": CPUOffloadPolicy()} if offloads else {}
    for name, updates in [("parts", 3), ("parts", 7), ("whole", 7)]:
        net, run_dir = plain_net(), folder(Path(root, name), every=1)
        fully_shard(net[0], **options)
        fully_shard(net, **options)
        forward, optimizer = step(device="auto", precision="bf16"), torch.optim.AdamW(net.parameters(), 0.02)
        learning = learn(optimizer, tp.GradNorm(), tp.ClipGrad(0.5), accumulate=2)
        train = tp.Epoch(forward**learning, net, tp.Feed(samples(64), 8))
        valid = tp.Epoch(forward ** mean_loss(), net, tp.Feed(samples(), 25))
        best = tp.Select("loss") ** tp.Save(net, run_dir / "best.pt")
        run(train, valid**best, epochs=None, updates=updates, run_dir=run_dir)
    assert net[0].weight.is_cpu == offloads
    parts, whole = (tp.load_checkpoint(Path(root, name), plain_net(1)) for name in ("parts", "whole"))
    assert_same_weights(parts, whole)
    assert not torch.equal(whole[0].weight, plain_net()[0].weight)
    dist.destroy_process_group()


@pytest.mark.parametrize("offloads", [False, True])
def test_a_sharded_module_trains_saves_and_resumes(offloads, tmp_path):
    in_new_process(sharded, str(tmp_path), offloads, ranks=1)


def two_ranks(root, precision, has_loose_parameter):
    def trained(updates, run_dir=None):
        net, (inputs, labels), scale = plain_net(), samples(60), nn.Parameter(torch.ones(()))

        def scaled(logits, labels):  # a number on the CPU may multiply a tensor on the GPU
            return nn.functional.cross_entropy(logits * scale, labels)

        if has_loose_parameter:
            criterion, parameters = scaled, [*net.parameters(), scale]
        else:
            criterion, parameters = nn.CrossEntropyLoss(), list(net.parameters())
            labels[::9] = -100
        learning = learn(torch.optim.SGD(parameters, 0.1, momentum=0.9), accumulate=2)
        chain = tp.Step(criterion, device="cuda", precision=precision) ** tp.Split(learning, report())
        feed = tp.Feed((inputs, labels), 8 // world_size(), shuffle=True, seed=0, device="cuda")
        run(tp.Epoch(chain, net, feed), epochs=None, updates=updates, run_dir=run_dir)
        return net.state_dict(), scale

    dist.init_process_group("gloo")
    trained(3, folder(root, every=1))
    together = trained(9, folder(root, every=1))
    dist.destroy_process_group()
    for name in ("MASTER_ADDR", "RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    torch.testing.assert_close(together, trained(9), rtol=0, atol=5e-3 if precision else 1e-5)
    assert (together[1] != 1) == has_loose_parameter


@pytest.mark.parametrize("precision, has_loose_parameter", [(None, False), ("fp16", False), (None, True)])
def test_two_ranks_resume_and_equal_one_process(precision, has_loose_parameter, tmp_path):
    in_new_process(two_ranks, str(tmp_path), precision, has_loose_parameter, ranks=2)


def with_the_users_nccl_group(is_bound):
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0) if is_bound else None)
    dist.all_reduce(torch.zeros(2, device="cuda"))
    assert signals.unhandled_preemption_signals(), "NCCL has taken SIGUSR1, so it would write no checkpoint."
    assert ranks.timeout() == datetime.timedelta(minutes=10)
    on_the_host = torch.ones(2)
    dist.all_reduce(on_the_host, group=ranks.connect())
    assert on_the_host.tolist() == [1, 1]
    dist.destroy_process_group()


@pytest.mark.parametrize("is_bound", [False, True])
def test_the_users_nccl_group_leaves_sigusr1_free_and_gets_a_group_for_the_host(is_bound):
    in_new_process(with_the_users_nccl_group, is_bound, ranks=1)
