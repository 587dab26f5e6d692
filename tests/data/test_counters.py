"""A counter in a dataset or a transform is restored together with what it may guard, or the checkpoint is refused."""

import io

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import torchpipe as tp
from tests.data.helpers import take
from tests.data.test_resume import assert_resumes_from_everywhere


class Rows(Dataset):
    def __init__(self):
        self.n, self.slots, self.rows, self.stats, self.file = 0, {}, [], {"hits": 0}, None
        self.buffer = torch.zeros(5)

    def __len__(self):
        return 5


class NumbersItsCache(Rows):
    def __getitem__(self, index):
        if index not in self.slots:
            self.slots[index] = self.n
            self.rows.append(index)
            self.n += 1
        return self.rows[self.slots[index]]


class FillsThroughAnAlias(Rows):
    def __getitem__(self, index):
        slots = self.slots
        if index not in slots:
            slots[index] = self.n
            self.buffer[self.n] = index
            self.n += 1
        return int(self.buffer[slots[index]])


class SetsItselfUp(Rows):
    calls = 0

    def __getitem__(self, index):
        if not self.calls:
            self.scale = index + 2
        self.calls += 1
        return self.scale * index


class CountsOnItsClass(Rows):
    calls = 0

    def __init__(self):
        type(self).calls = 0

    def __getitem__(self, index):
        type(self).calls += 1
        return self.calls


def in_a_closure():
    calls, first, queue = 0, None, list(range(40))

    def transform(index):
        nonlocal calls, first
        first = first if calls else index
        calls += 1
        return first + index + queue.pop()

    return transform


DATA = {
    "cache": lambda: tp.Feed(NumbersItsCache(), 2, shuffle=True),
    "cache in a loader": lambda: DataLoader(NumbersItsCache(), 2, shuffle=True),
    "alias": lambda: tp.Feed(FillsThroughAnAlias(), 2, shuffle=True),
    "setup": lambda: tp.Feed(SetsItselfUp(), 2, shuffle=True),
    "setup in a mix": lambda: tp.Feed(tp.data.mix([SetsItselfUp()], [1]), 3),
    "class": lambda: tp.Feed(CountsOnItsClass(), 2),
    "closure": lambda: tp.Feed(range(5), 2, shuffle=True, transform=in_a_closure()),
}


@pytest.mark.parametrize("kind", DATA)
def test_it_resumes_from_every_position(kind):
    assert_resumes_from_everywhere(DATA[kind], 1, limit=3)


@pytest.mark.parametrize("kind", [NumbersItsCache, FillsThroughAnAlias, SetsItselfUp])
def test_a_peek_takes_all_of_it_back(kind):
    feed = tp.Feed(dataset := kind(), 2, seed=0)
    before = repr(vars(dataset))
    feed.peek()
    assert repr(vars(dataset)) == before and take(feed) == take(DataLoader(kind(), 2))


def test_a_draw_that_begins_late_does_not_count_a_batch_twice():
    calls = 0

    def transform(index):
        nonlocal calls
        calls += 1
        return calls + (int(torch.randint(1, ())) if index > 40 else 0)

    assert torch.cat(list(tp.Feed(range(60), 10, transform=transform))).tolist() == list(range(1, 61))


class Memoises(Rows):
    def __getitem__(self, index):
        self.file = self.file or io.StringIO()
        self.stats["hits"] += index in self.slots
        self.n += 1
        self.slots.setdefault(index, object())
        return index


class OpensAtZero(Rows):
    def __getitem__(self, index):
        if self.n == 0:
            self.file = io.StringIO()
        self.n += 1
        return self.file.write("x")


class SavesNothing(OpensAtZero):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def run(dataset, epochs, folder=None):
    epoch = tp.Epoch(len, torch.nn.Identity(), tp.Feed(dataset, 2), train=True)
    run_dir = folder and tp.RunDir(folder, resume=True, source=False)
    tp.Loop(epoch, epochs=epochs, run_dir=run_dir, progress=False).run()
    return dataset


def test_a_cache_and_a_file_are_left_out_beside_counters_that_loading_never_reads(tmp_path):
    run(Memoises(), 2, tmp_path)
    resumed = run(Memoises(), 3, tmp_path)
    assert (resumed.n, resumed.stats) == (15, {"hits": 5})


def test_a_file_beside_a_counter_that_loading_reads_is_refused_unless_the_dataset_has_a_state_dict(tmp_path):
    with pytest.raises(tp.CheckpointError, match=r"StringIO.*state_dict"):
        run(OpensAtZero(), 1, tmp_path / "refused")
    assert run(OpensAtZero(), 2).n == 10
    run(SavesNothing(), 1, tmp_path / "kept")
    assert run(SavesNothing(), 2, tmp_path / "kept").file.getvalue() == "xxxxx"
