"""``context().indices``, on data whose samples are their own indices."""

import pytest
import torch
from torch import nn
from torch.utils import data

import torchpipe as tp
from tests.helpers import Spy, run

ROWS = torch.arange(23)


def random_batches():
    return data.BatchSampler(data.RandomSampler(ROWS), 4, drop_last=False)


class WithoutLength:
    def __iter__(self):
        return iter([[5, 3], [7], [0, 1, 2], [9, 8], [22]])


INDEXED = {
    "feed": lambda: tp.Feed(ROWS, 4, shuffle=True),
    "feed with threads": lambda: tp.Feed(ROWS, 4, shuffle=True, transform=torch.clone, threads=2),
    "feed with workers": lambda: tp.Feed(ROWS, 4, shuffle=True, transform=torch.clone, workers=1),
    "feed with a sampler": lambda: tp.Feed(ROWS, 4, sampler=data.WeightedRandomSampler(torch.ones(23), 18)),
    "feed with a batch sampler": lambda: tp.Feed(ROWS, batch_sampler=WithoutLength()),
    "loader": lambda: data.DataLoader(ROWS, 4, shuffle=True),
    "loader with workers": lambda: data.DataLoader(ROWS, 4, shuffle=True, num_workers=1, prefetch_factor=3),
    "loader without a length": lambda: data.DataLoader(ROWS, batch_sampler=WithoutLength()),
    "loader of batches as samples": lambda: data.DataLoader(ROWS, None, sampler=random_batches()),
}


def indices_spy():
    return Spy(lambda batch: (tp.context().indices, batch))


def assert_are_the_samples(seen):
    assert seen
    for indices, batch in seen:
        torch.testing.assert_close(indices, batch)


def seen_around_a_resume(make):
    """Three batches, and those of a new Loop that carries on into the second pass."""
    spy = indices_spy()

    def loop():
        return tp.Loop(tp.Epoch(spy, nn.Identity(), make(), train=True, batches=3), progress=False)

    first, second = loop(), loop()
    first.run(epochs=1)
    second.load_state_dict(first.state_dict())
    second.run(epochs=3)
    return spy.seen


@pytest.mark.parametrize("make", INDEXED.values(), ids=INDEXED)
def test_indices_name_the_samples_before_and_after_a_resume(make):
    seen = seen_around_a_resume(make)
    assert len(seen) == 9
    assert_are_the_samples(seen)


def test_persistent_workers_that_the_user_started_give_indices_and_keep_their_sampler():
    loader, spy = data.DataLoader(ROWS, 4, shuffle=True, num_workers=1, persistent_workers=True), indices_spy()
    sampler = loader.batch_sampler
    next(iter(loader))
    run(tp.Epoch(spy, nn.Identity(), loader, train=True), epochs=2)
    assert_are_the_samples(spy.seen)
    assert loader.batch_sampler is sampler
    assert len(iter(loader)) == 6


class Reversing(data.DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    "source",
    [
        list(ROWS.split(4)),
        tp.Feed(iter(ROWS), 4),
        {"a": tp.Feed(ROWS, 4)},
        data.DataLoader({"a": 1, "b": 2}, 2, sampler=["a", "b"]),
        data.DataLoader(ROWS.view(-1, 1), None),
        Reversing(ROWS, 4),
    ],
)
def test_data_without_indices_gives_none(source):
    spy = indices_spy()
    tp.Epoch(spy, nn.Identity(), source).run()
    assert {indices for indices, _ in spy.seen} == {None}


def test_there_are_none_after_the_last_batch():
    spy = indices_spy()
    tp.Epoch(tp.Sum() ** spy, nn.Identity(), tp.Feed(ROWS, 4)).run()
    assert spy.seen == [(None, 253)]
