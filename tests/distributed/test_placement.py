"""Which device each rank takes, and those that are refused."""

import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchpipe as tp
from tests.helpers import batches, learn, plain_net, run, samples, sgd, step
from torchpipe.distributed import launch, placement, rank, world_size
from torchpipe.distributed.ranks import gather
from torchpipe.utils.devices import resolve_device


def refusal(fn):
    """What each rank is told."""
    try:
        fn()
    except tp.PipelineError as error:
        return gather(str(error))
    return gather("")


def train(device=None):
    net = plain_net().to(device)
    run(tp.Epoch(step() ** learn(sgd(net)), net, batches(2)))


def train_sparse(device=None):
    net = nn.ModuleDict({"words": nn.Embedding(3, 2, sparse=True)}).to(device)
    chain = tp.Step(forward=lambda net, batch: net["words"](batch[1]).sum()) ** learn(sgd(net))[1:]
    run(tp.Epoch(chain, net, batches(2)))


def test_what_nccl_cannot_do_is_refused_on_every_rank():
    def with_cards(cards, fn):
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=cards[rank()])
        return refusal(fn)

    def cases():
        placement.dist = types.SimpleNamespace(get_backend_config=lambda: "cpu:nccl")  # the CPU stands in for a card
        return with_cards("abb", train), with_cards("abc", train), with_cards("abc", train_sparse)

    shared, apart, sparse = launch(cases, 3)
    assert all("Ranks 1 and 2 both use the GPU" in told and 'device="auto"' in told for told in shared)
    assert apart == [""] * 3
    assert all("'words' has sparse gradients, which NCCL" in told and "sparse=False" in told for told in sparse)


def test_a_device_that_gloo_cannot_serve_is_refused_by_name():
    def cases():
        on_meta = refusal(lambda: train("meta" if rank() else "cpu"))
        placement.dist = types.SimpleNamespace(get_backend_config=lambda: "cpu:gloo,mps:gloo")
        return on_meta, refusal(lambda: placement.check_devices([torch.device("mps")]))

    for kind, messages in zip(("meta", "mps"), launch(cases, 2)):
        assert all(f"tensors on {kind}" in told and 'device="cpu"' in told for told in messages)


def test_auto_is_the_cpu_for_several_processes_on_a_mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert resolve_device("auto") == torch.device("cpu")


def on_one_card():
    return refusal(lambda: train("cuda:0"))


@pytest.mark.cuda
def test_two_ranks_on_one_real_card_are_refused():
    assert all("Ranks 0 and 1 both use the GPU cuda:0" in told for told in launch(on_one_card, 2))


def test_parameters_of_two_dtypes_train_as_in_one_process_and_unused_ones_stay():
    def trained():
        net, (scale, unused) = plain_net(), (nn.Parameter(torch.ones((), dtype=torch.float64)) for _ in range(2))
        net.idle = nn.Identity()
        net.idle.weight = nn.Parameter(torch.ones(()))
        parameters = [*net.parameters(), scale, unused]
        optimizer = torch.optim.SGD(parameters, 0.1, weight_decay=0.1)
        scaled = tp.Step(lambda logits, labels: nn.functional.cross_entropy(logits * scale, labels))
        feed = tp.Feed(samples(24), 8 // world_size())  # the last accumulation is short
        run(tp.Epoch(scaled ** learn(optimizer, accumulate=2), net, feed), epochs=2)
        return torch.cat([parameter.detach().flatten().float() for parameter in parameters])

    expected = trained()
    assert expected[-2] != 1 == expected[-1] == expected[-3]
    for result in launch(lambda: gather(trained()), 2):
        torch.testing.assert_close(result, expected)


def test_a_sharded_module_stays_where_its_offloading_has_put_it(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    def place_after_a_pass(net):
        tp.Epoch(tp.Step(forward=lambda _, batch: batch, device="meta"), net, batches(1)).run()
        return {parameter.device.type for parameter in net.parameters()}

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # starting a group replaces it
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, policy = init_device_mesh("cpu", (1,)), CPUOffloadPolicy(pin_memory=False)
        assert place_after_a_pass(fully_shard(plain_net(), mesh=mesh, offload_policy=policy)) == {"cpu"}
        assert place_after_a_pass(plain_net()) == {"meta"}
    finally:
        dist.destroy_process_group()
