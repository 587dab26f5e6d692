"""Shortcuts in loading, each against loading one seeded sample at a time."""

import random

import datasets
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader, Dataset, Subset

import torchpipe as tp
from tests.data.helpers import plain, seed_all, take
from torchpipe.data import fetcher, seeding
from torchpipe.data.seeding import DrawDetector
from torchpipe.utils import rng_state

DRAWS = {
    "python": random.random,
    "python's normal": lambda: random.gauss(0, 1),
    "numpy": np.random.rand,
    "numpy's normal": np.random.normal,
    "torch": lambda: torch.rand(()).item(),
    "rng": lambda: tp.rng().random(),
}


class OneByOne(Dataset):
    """Hides all shortcuts. Its generator makes a Feed seed every sample."""

    def __init__(self, dataset):
        self.inner, self.generator = dataset, random.Random(0)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Remote(Dataset):
    def __init__(self, value=float):
        self.value, self.queries = value, 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        self.queries += 1
        return [self.value(index) for index in indices]


def both(source, **options):
    return [list(tp.Feed(data, 10, shuffle=True, seed=0, **options)) for data in (source, OneByOne(source))]


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"transform": lambda value: value + random.random()}])
def test_getitems_is_asked_once_for_each_batch(options):
    remote, theirs = Remote(), Remote()
    take(tp.Feed(Subset(remote, range(50)), 10, **options))
    take(DataLoader(Subset(theirs, range(50)), 10))
    assert remote.queries == theirs.queries == 5
    ours, expected = both(remote, **options)
    assert plain(ours) == plain(expected)


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("where", ["getitems", "transform", "transform after getitems"])
def test_work_that_draws_only_late_gives_what_seeding_each_sample_gives(draw, where):
    def seldom(index):
        return DRAWS[draw]() if index == 77 else float(index)

    source = {"getitems": Remote(seldom), "transform": range(100)}.get(where, Remote())
    options = {} if where == "getitems" else {"transform": seldom}
    seed_all(1)
    random.gauss(0, 1), np.random.normal()  # each leaves a second value waiting
    before = plain(rng_state.get_state())
    ours, expected = (take(tp.Feed(data, 10, seed=0, **options)) for data in (source, OneByOne(source)))
    assert ours == expected and plain(rng_state.get_state()) == before


@pytest.mark.parametrize("draw", DRAWS)
def test_every_draw_is_detected(draw):
    detector = DrawDetector()
    for _ in range(700):  # through a whole refill of the generator's words
        with detector:
            pass
        assert not detector.drew
        with detector:
            DRAWS[draw]()
        assert detector.drew
        DRAWS[draw]()


@pytest.mark.parametrize("draw", ["numpy", "numpy's normal", "python", "python's normal"])
@pytest.mark.parametrize("first", [0, 1, 7])
@pytest.mark.parametrize("count", [1, 2, 311, 312])  # 312 uniform draws are one refill of the generator
def test_reading_does_not_change_what_the_consumer_draws(draw, first, count):
    def draws(batches):
        seed_all(0)
        return [DRAWS[draw]() for number, _ in enumerate(batches) for _ in range(count * (number >= first))]

    assert draws(tp.Feed(Remote(), 10, seed=0, transform=abs)) == draws(range(10))


def test_samples_that_draw_nothing_are_not_seeded(monkeypatch):
    seeded, reseed = [], seeding.reseed
    monkeypatch.setattr(seeding, "reseed", lambda *arguments: seeded.append(reseed(*arguments)))
    take(tp.Feed(range(1000), 8, transform=abs))
    assert len(seeded) == fetcher._PROBED_SAMPLES


def test_a_getitems_that_is_not_the_samples_is_not_used():
    class Doubled(Remote):
        def __getitem__(self, index):
            return 2 * index

    class Stacked(Doubled):
        def __getitems__(self, indices):
            return {"x": torch.tensor(indices)}

    assert take(tp.Feed(Doubled(), 3), 1) == take(tp.Feed(Stacked(), 3), 1) == [[0, 2, 4]]


@pytest.fixture(scope="module")
def hub():
    numbers = np.arange(30)
    columns = {
        "ids": numbers[:, None] + np.arange(4),
        "label": numbers % 3,
        "score": numbers / 7,
        "odd": numbers % 2 > 0,
    }
    columns |= {"text": list(map(str, numbers)), "more": [{"a": int(n), "b": [n / 2, 1.0]} for n in numbers]}
    return datasets.Dataset.from_dict(columns).shuffle(seed=0)


@pytest.mark.parametrize("kind", [None, "torch", "numpy"])
@pytest.mark.parametrize("options", [{}, {"collate": tp.data.pad_collate}, {"workers": 1}])
def test_a_hugging_face_dataset_gives_the_batches_of_its_rows(hub, kind, options):
    for source in (
        hub.with_format(kind),
        Subset(hub.select_columns(["ids", "label", "text"]).with_format(kind), range(21)),
    ):
        ours, expected = both(source, **options)
        assert repr(ours) == repr(expected)


def test_a_hugging_face_dataset_is_asked_once_for_each_batch_unless_a_transform_could_tell(hub, monkeypatch):
    padded = hub.with_transform(lambda rows: {"count": [len(rows["label"])] * len(rows["label"])})
    assert take(tp.Feed(padded, 3), 1) == [{"count": [1, 1, 1]}]
    asked, real = [], datasets.Dataset._getitem
    monkeypatch.setattr(datasets.Dataset, "_getitem", lambda self, key: asked.append(key) or real(self, key))
    take(tp.Feed(hub.with_format("torch"), 10))
    assert len(asked) == 3


def test_ragged_columns_name_the_repair():
    ragged = datasets.Dataset.from_dict({"ids": [[1], [2, 3]]}).with_format("torch")
    with pytest.raises(ValueError, match=r"under 'ids'.*pad_collate"):
        take(tp.Feed(ragged, 2))
    assert take(tp.Feed(ragged, 2, collate=tp.data.pad_collate)) == [{"ids": [[1, 0], [2, 3]]}]


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_matrix", "dok_matrix", "lil_array"])
def test_a_sparse_matrix_gives_the_batches_of_its_dense_form(kind, tmp_path):
    dense, labels = np.diag(np.arange(7, dtype=np.float32))[:, :5], np.arange(7)
    sparse = getattr(scipy.sparse, kind)(dense)
    for options in ({}, {"transform": lambda sample: sample}, {"cache": tmp_path}):
        for build in (lambda x: x, lambda x: (x, labels), lambda x: tp.data.split((x, labels), [5, 2])[0]):
            ours, expected = (list(tp.Feed(build(x), 3, shuffle=True, seed=0, **options)) for x in (sparse, dense))
            assert repr(ours) == repr(expected)


def test_an_iterator_beside_a_column_is_a_column():
    feed = tp.Feed(((name for name in "abc"), [0, 1, 2]), 2)
    assert take(feed) == take(feed) == [(["a", "b"], [0, 1]), (["c"], [2])]
    assert take(tp.Feed({"x": map(abs, [-1, -2]), "y": torch.ones(2)}, 2)) == [{"x": [1, 2], "y": [1, 1]}]
