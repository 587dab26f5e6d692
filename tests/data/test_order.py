"""Data in the dataset's order, and passes that are taken outside a Loop."""

import random

import pytest
import torch
from torch.utils import data

import torchpipe as tp
from tests.data.helpers import read, take, whole_pass
from torchpipe.data.cursor import Cursor
from torchpipe.data.order import in_dataset_order

ROWS = torch.arange(23)
LENGTHS = [1 + 7 * row % 20 for row in range(23)]


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(ROWS if info is None else ROWS[info.id :: info.num_workers])


class ByEpoch(data.Sampler):
    def __init__(self, count=23):
        self.rows, self.count, self.epoch = list(range(23)), count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        random.Random(self.epoch).shuffle(self.rows)
        return iter(self.rows[: self.count])


class Backwards(data.Sampler):
    def __iter__(self):
        return iter(range(9, -1, -1))


def random_batches():
    return data.BatchSampler(data.RandomSampler(ROWS, generator=torch.Generator()), 4, drop_last=True)


DISORDERED = {
    "feed": lambda: tp.Feed(ROWS, 4, shuffle=True, drop_last=True, seed=0),
    "loader": lambda: data.DataLoader(ROWS, 4, shuffle=True, drop_last=True),
    "feed of a loader": lambda: tp.Feed(data.DataLoader(ROWS, batch_sampler=random_batches())),
    "batches as samples": lambda: data.DataLoader(ROWS, None, sampler=random_batches()),
    "weighted": lambda: data.DataLoader(ROWS, 4, sampler=data.WeightedRandomSampler([1.0] * 23, 9)),
    "subset": lambda: tp.Feed(ROWS, 4, sampler=data.SubsetRandomSampler(ROWS)),
    "distributed": lambda: data.DataLoader(ROWS, 4, sampler=data.DistributedSampler(ROWS, 1, 0)),
    "by length": lambda: tp.Feed(ROWS, batch_sampler=tp.data.by_length(LENGTHS, tokens=40)),
    "own sampler": lambda: data.DataLoader(ROWS, 4, sampler=ByEpoch()),
    "buffer": lambda: tp.Feed(Stream(), 4, shuffle=True, buffer=5, workers=2),
    "stream": lambda: data.DataLoader(Stream(), 4, drop_last=True, num_workers=2),
}


@pytest.mark.parametrize("kind", DISORDERED)
def test_each_sample_comes_once_and_the_original_stays_as_it_was(kind):
    def passes(batches):
        torch.manual_seed(0)
        return take(batches)

    given = DISORDERED[kind]()
    ordered = in_dataset_order(given)
    assert passes(given) == passes(DISORDERED[kind]())
    assert torch.cat(list(ordered)).tolist() == ROWS.tolist()


def test_batches_by_length_keep_their_limits():
    batches = take(in_dataset_order(tp.Feed(LENGTHS, batch_sampler=tp.data.by_length(LENGTHS, tokens=40))))
    assert all(max(batch) * len(batch) <= 40 for batch in batches) and len(batches) < 15


def test_an_order_on_purpose_is_the_very_object():
    loaders = [data.DataLoader(ROWS, 4), data.DataLoader(ROWS, 4, sampler=Backwards()), data.DataLoader(Stream(), 4)]
    feeds = [tp.Feed(ROWS, 4, sampler=[5, 2]), tp.Feed(loaders[0]), tp.Feed({"a": [ROWS], "b": [ROWS]})]
    assert all(in_dataset_order(given) is given for given in [*loaders, *feeds, [ROWS], iter([ROWS])])


def test_what_has_no_order_is_refused():
    with pytest.raises(tp.PipelineError, match="sampler="):
        in_dataset_order(tp.Feed(ROWS, 4, sampler=ByEpoch(5)))
    with pytest.raises(tp.PipelineError, match="one member"):
        in_dataset_order({"a": tp.Feed(ROWS, 4), "b": [ROWS]})
    stream = pytest.importorskip("datasets").Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()
    assert in_dataset_order(feed := tp.Feed(stream, 2)) is feed
    with pytest.raises(tp.PipelineError, match="shuffle"):
        in_dataset_order(tp.Feed(stream.shuffle(0), 2))


def test_preloaded_samples_are_shared():
    loaded = []
    feed = tp.Feed(range(9), 4, shuffle=True, preload=True, transform=lambda row: loaded.append(row) or row)
    for batches in (in_dataset_order(feed), feed, in_dataset_order(feed)):
        take(batches)
    assert len(loaded) == 9


def noisy(**options):
    return tp.Feed(torch.zeros(4), 2, seed=0, transform=lambda row: row + torch.rand(()), **options)


def once(batches):
    cursor = Cursor(batches, training=False, in_loop=False)
    try:
        return whole_pass(cursor)
    finally:
        cursor.release()


@pytest.mark.parametrize("shuffle", [False, True])
def test_outside_a_loop_each_evaluation_is_the_next_pass(shuffle):
    feed, oracle = noisy(shuffle=shuffle), noisy()
    assert [once(in_dataset_order(feed)) for _ in range(3)] == [take(oracle) for _ in range(3)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_such_passes_do_not_move_a_loop_that_trains_on_the_feed(shuffle):
    feed, oracle = noisy(shuffle=shuffle), noisy(shuffle=shuffle)
    training = Cursor(feed, training=True)
    begun = read(training, 1)
    assert once(in_dataset_order(feed)) != once(in_dataset_order(feed))
    assert [begun + whole_pass(training), whole_pass(training)] == [take(oracle), take(oracle)]


def test_such_a_pass_leaves_a_loaders_kept_workers_to_the_loop():
    loader = data.DataLoader(ROWS, 4, num_workers=1, persistent_workers=True)
    training = Cursor(loader, training=True)
    begun, expected = read(training, 1), once(loader)
    assert begun + read(training) == expected
    training._feed.close()
