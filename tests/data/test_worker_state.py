"""The generators and the state that a dataset keeps, of which each worker has a copy."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

import torchpipe as tp
from tests.data.helpers import take, through_disk
from tests.processes import until

SHARED = np.random.RandomState(0)


class Settings:
    def __getattr__(self, name):
        raise KeyError(name)


class Drawing(Dataset):
    def __init__(self):
        self.settings, self.rng, self.nested = Settings(), np.random.default_rng(0), {"noise": [torch.Generator()]}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        of_torch = torch.rand((), dtype=torch.float64, generator=self.nested["noise"][0]).item()
        return torch.tensor([self.rng.random(), of_torch, SHARED.rand()], dtype=torch.float64)


class Late(Drawing):
    late = None

    def set_epoch(self, epoch):
        self.rng = np.random.default_rng(epoch)

    def __getitem__(self, index):
        self.late = self.late or random.Random(0)
        return torch.cat([super().__getitem__(index), torch.tensor([self.late.random()], dtype=torch.float64)])


def are_distinct(*passes):
    draws = torch.tensor(passes, dtype=torch.float64)
    return len(draws.unique()) == draws.numel()


@pytest.mark.parametrize("kind", [Drawing, Late])
def test_own_generators_repeat_nothing_and_resume_with_any_number_of_workers(kind):
    with tp.Feed(kind(), 3, workers=2) as feed, tp.Feed(kind(), 3, workers=1) as fresh:
        first, begun = take(feed), take(batches := iter(feed), 1)
        fresh.load_state_dict(through_disk(feed.state_dict()))
        rest = take(batches)
        assert are_distinct(first, begun + rest) and take(fresh) == rest


def test_a_loaders_workers_repeat_nothing_and_keep_the_users_own_seeding():
    def seed(number):
        get_worker_info().dataset.rng = np.random.default_rng(number)
        SHARED.seed(number + 5)

    feed = tp.Feed(DataLoader(Drawing(), 3, num_workers=2))
    assert are_distinct(take(feed), take(feed))
    loader = DataLoader(Drawing(), 3, num_workers=2, worker_init_fn=seed)
    assert torch.equal(torch.cat(list(tp.Feed(loader)))[:, ::2], torch.cat(list(loader))[:, ::2])


class Level(Dataset):
    def __init__(self, step, level=0):
        self.step, self.level = step, level

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.level += self.step
        return self.level

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def test_state_that_a_worker_would_change_is_refused_at_the_first_batch():
    with tp.Feed(Level(1), 2, workers=1) as feed, pytest.raises(tp.PipelineError, match=r"source.*workers="):
        take(feed, 1)


def test_state_that_workers_only_read_resumes():
    with tp.Feed(Level(0, 7), 2, workers=2) as feed, tp.Feed(Level(0), 2, workers=2) as fresh:
        take(feed, 1)
        fresh.load_state_dict(feed.state_dict())
        assert take(fresh) == [[7, 7]]


def test_a_loader_that_allows_any_order_is_read_in_order(tmp_path):
    def collate(rows):
        (tmp_path / str(rows[0])).touch()
        if rows == [0]:
            until((tmp_path / "3").exists)  # the other worker has finished batch 1
        return rows[0]

    loader = DataLoader(range(4), num_workers=2, in_order=False, collate_fn=collate)
    assert take(tp.Feed(loader)) == [0, 1, 2, 3] and not loader.in_order
