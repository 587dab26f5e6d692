"""Scripts in the styles that people write for DistributedDataParallel, against that hand-written loop."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Sampler, Subset, TensorDataset, random_split

import torchpipe as tp
from tests.distributed.test_placement import refusal
from tests.helpers import assert_same_weights, plain_net, run, samples, sgd, update
from torchpipe.distributed import launch, rank, world_size

pytestmark = pytest.mark.timeout(150)


def classify(net, batch):
    return cross_entropy(net(batch[0]), batch[1])


def by_hand(net, loader, forward=classify):
    net, optimizer = DistributedDataParallel(net), sgd(net)
    for epoch in range(2):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            forward(net, batch).backward()
            optimizer.step()
    return net.module


def trained(net, data, forward=classify):
    run(tp.Epoch(tp.Step(forward=forward) ** update(sgd(net)), net, data), epochs=2)
    return getattr(net, "module", net)


def rows(count=24):
    return TensorDataset(*samples(count))


class Repeated(Sampler):
    """Gives each index to two ranks, as repeated augmentation does."""

    def __init__(self, count):
        self.count, self.rank, self.num_replicas, self.epoch = count, rank(), world_size(), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2 * self.count // self.num_replicas

    def __iter__(self):
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(2).roll(1)[self.rank :: self.num_replicas].tolist())


def test_an_own_sampler_is_left_alone():
    def job():
        loader = DataLoader(rows(), 4, sampler=Repeated(24))
        assert_same_weights(trained(plain_net(), loader), by_hand(plain_net(), loader), 1e-6)
        torch.testing.assert_close(tp.predict(plain_net(), loader), plain_net()(samples(24)[0]))

    launch(job, 2)


def test_an_own_split_is_refused_and_the_repair_gives_its_result():
    def job():
        loader = DataLoader(Subset(rows(), range(rank(), 24, 2)), 4)
        assert all("sharded=True" in told for told in refusal(lambda: trained(plain_net(), loader)))
        assert_same_weights(trained(plain_net(), tp.Feed(loader, sharded=True)), by_hand(plain_net(), loader), 1e-6)

    launch(job, 2)


def contrastive(all_rows):
    def forward(net, batch):
        queries, keys = (normalize(net(each)) for each in (batch[0], batch[0].roll(1, 1)))
        own = torch.arange(len(queries)) + rank() * len(queries)
        return cross_entropy(queries @ all_rows(keys).T, own)

    return forward


def own_gather(keys):
    parts = [torch.empty_like(keys) for _ in range(world_size())]
    dist.all_gather(parts, keys.detach())
    parts[rank()] = keys
    return torch.cat(parts)


def test_an_own_gather_gives_its_result_and_is_refused_only_where_a_rank_would_run_padding():
    def job():
        forward = contrastive(own_gather)
        expected = by_hand(plain_net(), DataLoader(rows(), 4, sampler=DistributedSampler(rows())), forward)
        loader = DataLoader(rows(), 4, sampler=DistributedSampler(rows()))
        assert_same_weights(trained(plain_net(), loader, forward), expected, 1e-6)

        untouched = plain_net()
        told = refusal(lambda: trained(untouched, DataLoader(rows(28), 4), forward))
        assert all("drop_last=True" in each and "tp.distributed.gather" in each for each in told)
        own = [index for start in range(4 * rank(), 24, 8) for index in range(start, start + 4)]
        expected = by_hand(plain_net(), DataLoader(rows(28), 4, sampler=own), forward)
        assert_same_weights(trained(plain_net(), DataLoader(rows(28), 4, drop_last=True), forward), expected, 1e-6)

    launch(job, 2)


def test_seeds_by_rank_keep_their_masks_and_a_split_that_they_part_is_refused():
    def script(train, split_seed=None):
        torch.manual_seed(100 + rank())
        generator = torch.default_generator if split_seed is None else torch.Generator().manual_seed(split_seed)
        part, _ = random_split(rows(32), [24, 8], generator)
        net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        return train(net, DataLoader(part, 4, sampler=DistributedSampler(part)) if split_seed else DataLoader(part, 4))

    def job():
        assert all("one seed" in told and "indices" in told for told in refusal(lambda: script(trained)))
        assert_same_weights(script(trained, 7), script(by_hand, 7), 1e-6)

    launch(job, 2)


def test_a_wrapped_module_gives_its_result_also_where_the_step_trains_it():
    def job():
        loader = DataLoader(rows(23), 4, sampler=DistributedSampler(rows(23)))
        expected = by_hand(plain_net(rank()), loader)
        assert_same_weights(trained(DistributedDataParallel(plain_net(rank())), loader), expected, 1e-6)

        def stepping_itself(net):
            optimizer = sgd(net)

            def forward(net, batch):
                optimizer.zero_grad()
                classify(net, batch).backward()
                optimizer.step()

            run(tp.Epoch(tp.Step(forward=forward, gradient=True), net, loader, train=True), epochs=2)
            return net

        assert_same_weights(stepping_itself(DistributedDataParallel(plain_net(rank()))).module, expected, 1e-6)
        told = refusal(lambda: stepping_itself(plain_net()))
        assert all("After the first update" in each and "'0.weight'" in each and "tp.Backward" in each for each in told)

    launch(job, 2)


def test_a_frozen_model_in_a_closure_is_rank_zeros():
    def job():
        net = plain_net(rank())
        reference = copy.deepcopy(net).requires_grad_(False)
        trained(net, tp.Feed(samples(8), 2), lambda net, batch: (net(batch[0]) - reference(batch[0])).square().mean())
        assert_same_weights(reference, plain_net())
        assert_same_weights(net, plain_net())

    launch(job, 2)


def test_a_wrapper_that_the_step_names_itself_sends_nothing():
    def job():
        model = nn.Sequential(plain_net(), nn.BatchNorm1d(3).eval())
        model = DistributedDataParallel(model) if world_size() > 1 else model

        def forward(_, batch):
            return tp.SKIP if len(batch[0]) < 4 else classify(model, batch)

        result = trained(model, tp.Feed(samples(17), 8 // world_size()), forward)
        assert getattr(model, "require_backward_grad_sync", True)
        return result

    assert_same_weights(launch(job, 2), job(), 1e-6)
