"""Each sample once, and each rank's own random numbers."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import torchpipe as tp
from tests.distributed.test_placement import refusal
from tests.distributed.test_ranks import on_all
from tests.helpers import Spy, run
from torchpipe.distributed import launch, rank

pytestmark = pytest.mark.timeout(150)
NUMBERS = torch.arange(32)


def seen(data, pick=lambda batch: batch, train=True):
    chain = tp.Step(forward=lambda _, batch: pick(batch)) ** tp.Collect() ** tp.Log("seen")
    return sorted(tp.Epoch(chain, nn.Identity(), data, train=train).run()["seen"].tolist())


class Counting(IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        return iter(range(rank(), 32, 2) if self.is_split else range(32))


class Shuffling:
    def __len__(self):
        return 32

    def __iter__(self):
        return iter(np.random.default_rng(rank()).permutation(32).tolist())


def test_data_that_differs_is_refused_and_data_that_is_marked_is_all_seen():
    def job():
        own = range(rank(), 32, 2)
        split = {
            "tensor": lambda **options: tp.Feed(NUMBERS[rank() :: 2], 4, **options),
            "subset": lambda **options: tp.Feed(DataLoader(Subset(NUMBERS, own), 4), **options),
            "sampler": lambda **options: tp.Feed(NUMBERS, 4, sampler=list(own), **options),
            "loader's sampler": lambda **options: tp.Feed(DataLoader(NUMBERS, 4, sampler=list(own)), **options),
            "stream": lambda **options: tp.Feed(Counting(True), 4, **options),
            "stream in workers": lambda **options: tp.Feed(Counting(True), 4, workers=1, **options),
            "loader of a stream": lambda **options: tp.Feed(DataLoader(Counting(True), 4), **options),
            "batches": lambda **options: tp.Feed(list(NUMBERS[rank() :: 2].split(4)), **options),
        }
        for name, make in split.items():
            assert all("sharded=True" in each and "one seed" in each for each in refusal(lambda m=make: seen(m()))), (
                name
            )
            assert seen(make(sharded=True)) == list(range(32)), name
        told = refusal(lambda: seen({"a": tp.Feed(NUMBERS, 4), "b": split["tensor"]()}, lambda batch: batch["a"]))
        assert all("The data under 'b' differs between ranks 0 and 1" in each for each in told)
        assert all("order" in each for each in refusal(lambda: seen(DataLoader(NUMBERS, 4, sampler=Shuffling()))))

    launch(job, 2)


def test_data_that_is_alike_is_not_refused_whatever_the_ranks_seeds():
    class Noisy(Counting):
        def __iter__(self):
            return (number + (random.random() + torch.rand(()).item()) / 9 for number in range(32))

    def job():
        tp.seed(rank())
        generator = torch.Generator().manual_seed(rank())
        for data in [
            tp.Feed(NUMBERS, 4, shuffle=True, seed=rank()),
            tp.Feed(Counting(False), 4, shuffle=True, buffer=8),
            tp.Feed(Noisy(False), 4),
            DataLoader(Noisy(False), 4),
            DataLoader(NUMBERS, 4, shuffle=True, generator=generator),
            DataLoader(NUMBERS, 4, sampler=DistributedSampler(NUMBERS, num_replicas=1, rank=0)),
        ]:
            assert seen(data, torch.Tensor.long) == list(range(32))

    launch(job, 2)


def test_a_stream_that_is_split_by_node_is_left_alone():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    def job():
        stream = Dataset.from_dict({"n": range(32)}).to_iterable_dataset(num_shards=4)
        own = split_dataset_by_node(stream, rank(), 2)
        return [seen(data, lambda batch: batch["n"]) for data in (DataLoader(own, 4), tp.Feed(own, 4))]

    assert launch(job, 2) == [list(range(32))] * 2


def test_a_distributed_samplers_padding_is_trained_on_but_not_evaluated_or_predicted():
    def job():
        for count in (7, 2):
            numbers = NUMBERS[:count]
            sampler = DistributedSampler(numbers)
            for data in (DataLoader(numbers, 2, sampler=sampler), tp.Feed(numbers, 2, sampler=sampler)):
                assert len(seen(data)) == 3 * len(sampler)
                assert seen(data, train=False) == tp.predict(nn.Identity(), data).tolist() == list(range(count))

    launch(job, 3)


@pytest.mark.parametrize("short", [NUMBERS[:10], NUMBERS[:2], iter], ids=["sized", "one batch", "stream"])
def test_a_mapping_of_feeds_reaches_every_sample_of_a_shorter_one(short):
    def job():
        feed = tp.Feed(Counting(False) if short is iter else short, 3 if short is iter else 2)
        return set(seen({"long": tp.Feed(torch.arange(90), 2), "short": feed}, lambda batch: batch["short"]))

    assert launch(job, 3) == set(range(32 if short is iter else len(short)))


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def test_equal_generators_part_for_a_pass_and_rank_zero_keeps_its_numbers():
    def job(seed):
        tp.seed(seed)
        spy = Spy(lambda _: draws())
        run(tp.Epoch(spy, nn.Identity(), [NUMBERS] * 2 * tp.distributed.world_size(), train=True), epochs=2)
        return spy.seen, draws()

    (first, after), (second, also_after), (third, _) = on_all(lambda: job(0), 3)
    assert (first, after) == job(0) and after == also_after
    assert len({number for each in (first, second, third) for drawn in each for number in drawn}) == 3 * 4 * 3
    assert on_all(lambda: job(rank())) == [job(0), job(1)]


class Numbers:
    def __init__(self, first=0, step=1, name=None):
        self.numbers, self.first, self.step, self.name = list(range(32)), first, step, name

    def __len__(self):
        return 32 // self.step

    def __getitem__(self, index):
        assert self.name != "closed"
        return self.numbers[self.first + index * self.step]


def test_a_dataset_that_splits_itself_is_refused_and_one_that_only_knows_its_rank_is_not():
    def job():
        for make in (DataLoader, tp.Feed):
            assert all("sharded=True" in each for each in refusal(lambda make=make: seen(make(Numbers(rank(), 2), 4))))
            assert seen(make(Numbers(name=f"rank {rank()}"), 4)) == list(range(32))

    launch(job, 2)


def test_a_dataset_that_shuffles_in_set_epoch_does_so_alike_on_all_ranks():
    class Reshuffled(Numbers):
        def set_epoch(self, epoch):
            random.shuffle(self.numbers)

    def job():
        tp.seed(0)
        data = Reshuffled()
        for batches in (tp.Feed(data, 4), DataLoader(data, 4), DataLoader(data, 4, sampler=DistributedSampler(data))):
            before = list(data.numbers)
            assert seen(batches) == list(range(32))
            assert data.numbers != before

    launch(job, 2)


def test_inside_on_main_a_process_works_alone_and_still_knows_the_world_size():
    def job():
        found = []
        predict = tp.OnMain(lambda _: found.append((tp.predict(nn.Identity(), NUMBERS), tp.distributed.world_size())))
        run(tp.Epoch(Spy(), nn.Identity(), tp.Feed(NUMBERS, 4)), predict)
        return [(predictions.tolist(), size) for predictions, size in found]

    assert on_all(job) == [[(list(range(32)), 2)], []]
