import collections
import copy
import dataclasses
import itertools
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset, WeightedRandomSampler

import torchpipe as tp
from tests.data.helpers import Noisy, plain, seed_all, take, through_disk
from torchpipe.utils import rng_state

Pair = collections.namedtuple("Pair", "inputs targets")


@dataclasses.dataclass(frozen=True)
class Sample:
    value: torch.Tensor
    name: str


SOURCES = {
    "tensor": lambda n: torch.arange(n),
    "array": lambda n: np.arange(n),
    "list": lambda n: list(range(n)),
    "subset": lambda n: Subset(torch.arange(-2, n), range(2, n + 2)),
}


@given(st.sampled_from(sorted(SOURCES)), st.integers(0, 40), st.integers(1, 9), st.booleans(), st.booleans())
@settings(max_examples=100)
def test_each_sample_comes_once_per_pass(kind, count, size, shuffle, drop_last):
    feed = tp.Feed(SOURCES[kind](count), size, shuffle=shuffle, drop_last=drop_last)
    for _ in range(2):
        batches = take(feed)
        seen = [index for batch in batches for index in batch]
        assert [len(batch) for batch in batches] == list(map(len, BatchSampler(range(count), size, drop_last)))
        assert len(batches) == len(feed)
        assert len(set(seen)) == len(seen) and set(seen) <= set(range(count))
        assert shuffle or seen == list(range(len(seen)))


@given(st.integers(1, 25), st.integers(1, 6), st.integers(1, 2), st.integers(0, 3), st.integers(0, 2**70))
@settings(max_examples=8)
def test_batches_do_not_depend_on_workers_or_prefetch(count, size, workers, prefetch, seed):
    def collate(samples):
        return samples[0][0], torch.stack([draws for _, draws in samples]), random.random()

    options = {"shuffle": True, "seed": seed, "collate": collate, "batch_transform": lambda b: (*b, torch.rand(2))}
    alone = tp.Feed(Noisy(count), size, **options)
    with tp.Feed(Noisy(count), size, workers=workers, prefetch=prefetch, **options) as feed:
        assert take(feed, 1) == take(alone, 1)  # an abandoned pass leaves nothing behind
        assert [take(feed), take(feed)] == [take(alone), take(alone)]


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 3, "prefetch": 0}, {"threads": 2, "workers": 2}])
def test_threads_give_the_same_batches_with_rng(options):
    def feed(**more):
        return tp.Feed(range(23), 4, shuffle=True, seed=1, transform=lambda i: (i, tp.rng().random()), **more)

    with feed(**options) as threaded:
        alone = feed()
        assert [take(threaded), take(threaded)] == [take(alone), take(alone)]


def test_samples_that_draw_from_the_global_generators_are_loaded_without_threads():
    threaded, alone = (tp.Feed(Noisy(8), 2, seed=0, threads=threads) for threads in (2, 0))
    with pytest.warns(tp.TorchpipeWarning, match=r"tp\.rng"):
        assert take(threaded) == take(alone)
    assert take(threaded) == take(alone)


def test_draws_differ_by_sample_pass_and_generator():
    feed = tp.Feed(Noisy(50), 7, sampler=[3] * 50)
    draws = torch.cat([batch[1] for _ in range(2) for batch in feed]).float()
    assert len(draws.unique()) == draws.numel()
    assert abs(draws.mean() - 0.5) < 0.05


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_a_transform_that_seldom_draws_is_seeded_all_the_same(draw):
    def build():
        return tp.Feed(range(100), 10, seed=0, transform=lambda index: draw() if index in (70, 95) else 0.0)

    before, late = plain(rng_state.get_state()), build()
    take(early := build(), 7)
    late.load_state_dict(early.state_dict())  # this one meets a draw in its first sample
    assert take(build())[7:] == take(late)
    assert plain(rng_state.get_state()) == before


def test_the_global_generators_are_put_back():
    seed_all(3)
    np.random.normal()  # leaves a second value waiting
    before = plain(rng_state.get_state())
    take(tp.Feed(Noisy(9), 4, shuffle=True, seed=0, batch_transform=lambda batch: torch.rand(1)))
    assert plain(rng_state.get_state()) == before


def test_a_seed_is_drawn_at_the_first_pass_that_needs_one():
    before = torch.get_rng_state()
    shuffled = tp.Feed(torch.arange(30), 30, shuffle=True)
    take(tp.Feed(torch.arange(30), 30))
    len(shuffled), repr(shuffled), shuffled.state_dict()
    assert torch.equal(torch.get_rng_state(), before)
    first, after = take(shuffled), torch.get_rng_state()
    assert take(shuffled) != first and torch.equal(torch.get_rng_state(), after)
    assert take(tp.Feed(torch.arange(30), 30, shuffle=True)) != first
    torch.set_rng_state(before)
    assert take(tp.Feed(torch.arange(30), 30, shuffle=True)) == first


@given(st.integers(1, 14), st.integers(1, 5), st.booleans(), st.booleans())
def test_resume_from_every_position_loads_only_the_rest(count, size, drop_last, sampled):
    def build():
        own = torch.Generator().manual_seed(4)
        order = {"sampler": WeightedRandomSampler([1] * count, count, generator=own)} if sampled else {"shuffle": True}
        return tp.Feed(data := Noisy(count), size, drop_last=drop_last, **order), data

    feed, _ = build()
    take(feed)
    batches = iter(feed)
    states, whole = [through_disk(feed.state_dict())], []
    for batch in batches:
        whole.append(plain(batch))
        states.append(through_disk(feed.state_dict()))
    between, following = feed.state_dict(), take(feed)
    for position, state in enumerate(states):
        fresh, data = build()
        fresh.load_state_dict(state)
        assert take(fresh) == whole[position:]
        assert data.loaded == [index for batch in whole[position:] for index in batch[0]]
        assert take(fresh) == following
    fresh, _ = build()
    fresh.load_state_dict(between)
    assert take(fresh) == following


def test_the_position_is_what_was_consumed_not_what_was_fetched():
    whole = take(tp.Feed(Noisy(40), 4, shuffle=True, seed=2))
    with tp.Feed(Noisy(40), 4, shuffle=True, seed=2, workers=2, prefetch=3) as feed:
        take(feed, 3)
        fresh = tp.Feed(Noisy(40), 4, shuffle=True)
        fresh.load_state_dict(feed.state_dict())
    assert take(fresh) == whole[3:]


@pytest.mark.parametrize(
    "other", [tp.Feed(torch.arange(11), 2), tp.Feed(torch.arange(10), 2, shuffle=True), tp.Feed([1] * 10)]
)
def test_a_position_in_other_data_is_refused(other):
    feed = tp.Feed(torch.arange(10), 2)
    before = feed.state_dict()
    take(other, 1)
    for state in (other.state_dict(), {}, {**before, "format": 2}):
        with pytest.raises(tp.CheckpointError):
            feed.load_state_dict(state)
    assert feed.state_dict() == before


def test_two_iterators_are_two_passes():
    feed, oracle = (tp.Feed(torch.arange(12), 4, shuffle=True, seed=0) for _ in range(2))
    assert plain(list(zip(feed, feed))) == list(zip(take(oracle), take(oracle)))


def test_arrays_as_people_have_them(tmp_path):
    values = np.arange(12, dtype=np.float32).reshape(6, 2)
    frozen = values.copy()
    frozen.flags.writeable = False
    np.save(tmp_path / "values.npy", values)
    frame = pd.DataFrame(values, index=[9, 8, 7, 6, 5, 4])
    arrays = [frozen, np.load(tmp_path / "values.npy", mmap_mode="r"), values[::-1].copy()[::-1]]
    arrays += [values.astype(">f4"), np.asfortranarray(values), frame, torch.tensor(values).t().contiguous().t()]
    for array in arrays:
        for options in ({}, {"transform": lambda sample: sample}, {"preload": True}):
            batches = list(tp.Feed((array, frame[1]), 4, **options))
            assert [batch[0].dtype for batch in batches] == [torch.float32] * 2
            assert take(batches) == [(values[s].tolist(), values[s, 1].tolist()) for s in (slice(4), slice(4, 6))]


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("options", [{}, {"transform": lambda sample: sample}])
def test_matrices_masked_arrays_and_durations(options):
    rows, durations = [[1, 2], [3, 4]], np.array([1, 2], "m8[s]")
    assert take(tp.Feed((np.matrix(rows), np.ma.array(rows, mask=False)), 2, **options)) == [(rows, rows)]
    assert take(tp.Feed(pd.Series(durations), 2, **options)) == [list(durations)]
    with pytest.raises(tp.PipelineError, match=r"mask.*filled"):
        tp.Feed(np.ma.masked_equal(rows, 4), 2, **options)


@pytest.mark.parametrize(("option", "item", "size"), [("sampler", 0, 1), ("batch_sampler", [0], None)])
def test_an_endless_sampler_with_a_length_is_refused_and_a_long_one_is_not(option, item, size):
    class Endless:
        def __len__(self):
            return 2

        def __iter__(self):
            return itertools.repeat(item, 5000)  # so that a failure does not exhaust the memory

    with pytest.raises(tp.PipelineError, match="has not ended"):
        take(tp.Feed(range(2), size, **{option: Endless()}))
    assert take(tp.Feed(range(2), size, **{option: [item] * 300})) == [[0]] * 300


def test_a_reversed_axis_of_one():
    assert take(tp.Feed([np.arange(2).reshape(2, 1)[:, ::-1]], 1)) == [[[[0], [1]]]]


@pytest.mark.parametrize("name", ["bool", "uint8", "uint16", "int16", "uint64", "float16", "float64", "complex64"])
def test_dtypes_are_kept(name):
    array = np.ones((3, 2), name)
    for source in (array, torch.from_numpy(array), list(array), array[:, 0], list(array[:, 0])):
        assert next(iter(tp.Feed(source, 2, shuffle=True))).dtype == getattr(torch, name)


def test_batches_keep_the_sources_shape():
    x, names = torch.arange(4), ["a", "b", "c", "d"]
    for options in ({}, {"transform": lambda sample: sample}):
        source = {"pair": Pair(x, [4, 5, 6, 7]), "names": names, "series": pd.Series(names), "text": np.array(names)}
        batch = next(iter(tp.Feed(source, 2, **options)))
        assert type(batch["pair"]) is Pair
        assert plain(batch) == {"pair": ([0, 1], [4, 5]), "names": names[:2], "series": names[:2], "text": names[:2]}
    assert take(tp.Feed([Sample(x[i], names[i]) for i in range(2)], 2)) == [Sample([0, 1], ["a", "b"])]
    assert take(tp.Feed([([1, 2], None, ["a"]), ([3, 4], None, [])], 2)) == [
        ([[1, 2], [3, 4]], [None] * 2, [["a"], []])
    ]
    assert take(tp.Feed(("a", "b", "c"), 2)) == [["a", "b"], ["c"]]


def test_a_dataset_gives_what_a_dataloader_gives():
    samples = [{"x": torch.rand(3), "y": i, "w": i / 2, "a": np.full(2, i, np.int16), "s": str(i)} for i in range(7)]
    for ours, theirs in zip(tp.Feed(samples, 3), DataLoader(samples, 3), strict=True):
        assert plain(ours) == plain(theirs)
        assert all(ours[key].dtype == theirs[key].dtype for key in "xywa")


def test_a_subclass_keeps_its_own_getitem():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] * 2

    assert take(tp.Feed(Subset(Doubled(torch.arange(4)), [3, 1]), 2)) == [[6, 2]]
    assert take(tp.Feed(Subset(TensorDataset(torch.arange(4)), [-1, 1]), 2)) == [([3, 1],)]


@pytest.mark.parametrize("kind", ["tensor", "array", "samples", "batches", "preload", "cache", "collate", "transform"])
def test_work_in_place_never_reaches_the_source(kind, tmp_path):
    x = torch.zeros(4, 2)
    options = {"batch_transform": lambda batch: batch.add_(1)}
    feed = {
        "tensor": lambda: tp.Feed(x, 4, **options),
        "array": lambda: tp.Feed(x.numpy(), 4, **options),
        "samples": lambda: tp.Feed(list(x), 1, **options),
        "batches": lambda: tp.Feed([x], **options),
        "preload": lambda: tp.Feed(list(x), 4, preload=True, **options),
        "cache": lambda: tp.Feed(list(x), 4, cache=tmp_path, **options),
        "collate": lambda: tp.Feed(list(x), 1, collate=lambda samples: samples[0], **options),
        "transform": lambda: tp.Feed(list(x), 4, transform=lambda sample: sample.add_(1)),
    }[kind]()
    assert all((batch == 1).all() for _ in range(2) for batch in feed)
    assert not x.any()


def test_set_epoch_reaches_dataset_and_sampler_in_workers_too():
    class Aging(list):
        def set_epoch(self, epoch):
            self[:] = [epoch] * len(self)

    for workers in (0, 2):
        with tp.Feed(Subset(Aging([9] * 4), range(4)), 2, workers=workers) as feed:
            assert [take(feed) for _ in range(3)] == [[[epoch] * 2] * 2 for epoch in range(3)]
    feed = tp.Feed(torch.arange(3), 2, sampler=Aging([9, 9]))
    assert [take(feed), take(feed)] == [[[0, 0]], [[1, 1]]]


X = torch.arange(4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tp.Feed((X, torch.arange(5)), 2), "4 and 5"),
        (lambda: tp.Feed(X), "batch_size"),
        (lambda: tp.Feed((X, X)), "batch_size"),
        (lambda: tp.Feed({"x": X}), "batch_size"),
        (lambda: tp.Feed(Noisy(3)), "batch_size"),
        (lambda: tp.Feed(5, 2), "cannot be data"),
        (lambda: tp.Feed(torch.nn.Linear(1, 1)), "cannot be data"),
        (lambda: tp.Feed("photos", 2), "ImageFolder"),
        (lambda: tp.Feed(X[0], 2), "first dimension"),
        (lambda: tp.Feed(X, 0), "batch_size"),
        (lambda: tp.Feed(X, 2, workers=-1), "workers"),
        (lambda: tp.Feed(X, 2, cache=True), "folder"),
        (lambda: tp.Feed(X, 2, transform=[abs]), "function"),
        (lambda: tp.Feed(X, 2, shuffle=True, sampler=[0]), "sampler"),
        (lambda: tp.Feed(X, 2, sampler=iter([0])), "length"),
        (lambda: take(tp.Feed(X, 2, sampler=[0, 4])), "0 to 3"),
        (lambda: take(tp.Feed(X, 2, sampler=[[0, 1]])), "batch_sampler"),
        (lambda: tp.Feed(DataLoader(X), 2), "whole batches"),
        (lambda: tp.Feed(DataLoader(X), shuffle=True), "shuffle"),
        (lambda: tp.Feed(DataLoader(X), transform=abs), "batch_transform"),
        (lambda: tp.Feed(iter([1]), 2, shuffle=True), "length"),
        (lambda: tp.Feed(iter([1]), 2, workers=1), "one-shot"),
        (lambda: tp.Feed(pd.DataFrame({"a": [1], "b": ["x"]}), 1), r"dict\(frame\)"),
        (lambda: take(tp.Feed([X, X[:2]], 2)), r"\(4,\) and \(2,\).*pad_collate"),
        (lambda: take(tp.Feed([{"a": 1}, {"b": 1}], 2)), "different fields"),
    ],
)
def test_mistakes_name_the_repair(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_feed_describes_itself_copies_and_pickles():
    feed = tp.Feed((torch.zeros(10, 3), np.arange(10)), 4, shuffle=True, seed=0)
    assert repr(feed) == "Feed(float32[10, 3] + int64[10], samples=10, batch_size=4, batches=3, shuffle=True, seed=0)"
    take(feed)
    twins = copy.deepcopy(feed), pickle.loads(pickle.dumps(feed))
    assert take(twins[0]) == take(twins[1]) == take(feed)
    page = tp.Feed({"<b>": feed, "endless": tp.Feed(lambda: 1)})._repr_html_()
    assert "&lt;b&gt;" in page and "&lt;lambda&gt;" in page and "color" not in page
