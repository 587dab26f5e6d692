"""Batch samplers, and streams that are packed, mixed or shuffled."""

import collections
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import torchpipe as tp
from tests.data.helpers import Noisy, plain, take, through_disk
from tests.data.test_ranks import on_ranks
from tests.data.test_resume import EVERY
from tests.data.test_streams import SplitsItself, Stateful
from torchpipe.distributed import ranks


def test_a_batch_sampler_gives_what_a_dataloader_gives():
    data, batches = [(torch.rand(2), index) for index in range(9)], [[3], np.array([8, 0, 0]), torch.tensor([1, 2])]
    feed = tp.Feed(data, batch_sampler=batches)
    assert take(feed) == list(map(tuple, take(DataLoader(data, batch_sampler=batches)))) and len(feed) == 3
    assert take(tp.Feed(torch.arange(9), batch_sampler=batches)) == [[3], [8, 0, 0], [1, 2]]
    assert take(tp.Feed(Noisy(9), batch_sampler=BatchSampler(range(9), 2, False), seed=1)) == take(
        tp.Feed(Noisy(9), 2, seed=1)
    )


def test_a_batch_sampler_resumes_by_index_and_needs_no_length():
    class Pairs:
        def __iter__(self):
            return ([index, index + 1] for index in range(0, 8, 2))

    take(feed := tp.Feed(Noisy(8), batch_sampler=Pairs()), 3)
    fresh = tp.Feed(data := Noisy(8), batch_sampler=Pairs())
    fresh.load_state_dict(feed.state_dict())
    assert len(take(fresh)) == 1 and data.loaded == [6, 7]


def test_a_batch_sampler_over_a_distributed_sampler_is_not_dealt_again():
    def work():
        sampler = BatchSampler(DistributedSampler(range(8), 2, ranks.rank(), shuffle=False), 2, False)
        return take(tp.Feed(range(8), batch_sampler=sampler))

    assert on_ranks(2, work) == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]


@given(st.lists(st.integers(0, 60), max_size=80), st.none() | st.integers(1, 9), st.integers(60, 200))
def test_by_length_gives_each_sample_once_within_its_limits(lengths, size, tokens):
    sampler = tp.data.by_length(lengths, batch_size=size, tokens=tokens)
    for batches in (list(sampler), list(sampler)):
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths))) and len(batches) == len(sampler)
        assert all(len(batch) * max(lengths[index] for index in batch) <= tokens for batch in batches)
        assert all(len(batch) <= (size or tokens) for batch in batches)


def test_by_length_pads_little_and_makes_new_batches_in_each_pass():
    lengths = np.random.default_rng(0).permutation(np.arange(100, 2100))
    feed = tp.Feed(lengths, batch_sampler=tp.data.by_length(lengths, batch_size=16), seed=0)
    first, second = take(feed), take(feed)
    assert len(first) == 125 and lengths.sum() / sum(16 * max(batch) for batch in first) > 0.95
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 10
    assert abs(np.corrcoef(range(125), list(map(max, first)))[0, 1]) < 0.3


@given(st.lists(st.lists(st.integers(0, 99), max_size=12), max_size=8), st.integers(1, 7))
def test_pack_joins_and_cuts(sequences, length):
    tokens = list(itertools.chain(*sequences))
    rows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]
    for source in (sequences, tuple(sequences), iter(sequences), [np.array(each, int) for each in sequences]):
        packed = list(tp.data.pack(source, length))
        assert plain(packed) == rows and all(row.dtype == torch.int64 for row in packed)
    fields = [{"ids": each, "labels": [-token for token in each]} for each in sequences]
    assert take(tp.data.pack(fields, length)) == [{"ids": row, "labels": [-token for token in row]} for row in rows]
    assert take(tp.data.pack([(each, each) for each in sequences], length)) == [(row, row) for row in rows]


@pytest.mark.parametrize("wrap", [lambda tokens: tokens, lambda tokens: [{"ids": tokens}]])
def test_pack_neither_reads_nor_saves_the_rest_of_a_corpus(wrap):
    corpus = np.broadcast_to(np.uint16(7), 10**15)  # any copy of it would fail
    feed, fresh = (tp.Feed(tp.data.pack(wrap(corpus), 3), 1) for _ in range(2))
    first = take(feed, 2)
    fresh.load_state_dict(through_disk(feed.state_dict()))
    assert take(fresh, 2) == first and "[[7, 7, 7]]" in str(first)


def test_pack_copies_a_streamed_document_once():
    def places():
        return feed.state_dict()["reader"]["source_state"]["place"]["left"][None]

    feed = tp.Feed(tp.data.pack(tp.data.mix([[torch.arange(99)]], [1]), 3), 2)
    rests = [places() for _ in itertools.islice(feed, 2)]
    assert [rest[0] for rest in rests] == [6, 12] and rests[0][6:].data_ptr() == rests[1].data_ptr()


def test_a_packed_row_shares_no_memory_with_its_source():
    source = [torch.zeros(8)]
    take(tp.Feed(tp.data.pack(source, 4), 1, transform=lambda row: row.add_(1)))
    assert not source[0].any()


def test_mix_draws_by_weight_and_starts_each_source_again():
    def letters():
        yield from "xy"

    mixed = tp.data.mix([["a", "b", "c"], letters, ["never"]], [3, 1, 0])
    drawn = list(itertools.chain(*take(tp.Feed(mixed, 100, seed=0), 20)))
    counts = collections.Counter(drawn)
    assert abs((counts["x"] + counts["y"]) / 2000 - 0.25) < 0.03 and not counts["never"]
    assert "".join(letter for letter in drawn if letter in "abc").startswith("abc" * 400)
    assert take(pickle.loads(pickle.dumps(tp.Feed(tp.data.mix([[1]], [1]), 2))), 1) == [[1, 1]]


def test_mix_tells_each_source_how_often_it_has_started():
    class Ageing(list):
        def set_epoch(self, epoch):
            self[:] = [epoch] * 2

    assert take(tp.Feed(tp.data.mix([Ageing([9, 9])], [1]), 6), 1) == [[0, 0, 1, 1, 2, 2]]


@given(st.integers(0, 40), st.integers(1, 12))
def test_a_buffer_gives_each_sample_once_and_none_too_early(count, buffer):
    order = list(itertools.chain(*take(tp.Feed(Stateful(count), 3, shuffle=True, buffer=buffer))))
    assert sorted(order) == list(range(count)) and all(item < place + buffer for place, item in enumerate(order))


def test_a_buffer_shuffles_anew_in_each_pass_and_resumes_from_close_by():
    feed = tp.Feed(Stateful(2000), 10, shuffle=True, buffer=20, seed=0)
    first, batches = take(feed), iter(feed)
    assert take(batches, 190) != first[:190] and list(itertools.chain(*first)) != list(range(2000))
    fresh = tp.Feed(source := Stateful(2000), 10, shuffle=True, buffer=20)
    fresh.load_state_dict(feed.state_dict())
    assert take(fresh) == take(batches) and source.reads < 300


def test_workers_that_split_a_shuffled_stream_draw_apart():
    with tp.Feed(SplitsItself(), 4, workers=2, shuffle=True, buffer=8) as feed:
        indices, draws, _ = (torch.cat(column).tolist() for column in zip(*feed))
    assert sorted(indices) == list(range(21)) and len(set(draws)) >= 20


NEW = ["batch sampler", "by_length", "buffer", "buffer with state", "pack", "shuffled pack", "mix of streams"]


@pytest.mark.parametrize("kind", NEW)
def test_the_batches_are_the_same_for_any_workers_and_are_dealt_to_ranks(kind, monkeypatch):
    def batches(**options):
        monkeypatch.setattr(tp, "Feed", lambda *given, **more: tp.data.Feed(*given, **more, **options, seed=0))
        with EVERY[kind](9, 2) as feed:
            return take(feed, 12 // ranks.world_size())

    alone = batches()
    assert batches(workers=2) == alone
    assert on_ranks(2, batches) == [alone[0::2], alone[1::2]]


def test_seek_chooses_how_a_position_is_reached():
    calls = []

    def draw():
        calls.append(None)
        return torch.rand(2)

    batches = iter(feed := tp.Feed(draw, seed=0, seek="stateless"))
    take(batches, 50)
    fresh = tp.Feed(draw, seek="stateless", seed=0)
    fresh.load_state_dict(feed.state_dict())
    assert take(fresh, 2) == take(batches, 2) and len(calls) == 54
    take(feed := tp.Feed(Stateful(9)), 4)
    fresh = tp.Feed(source := Stateful(9), seek="replay")
    fresh.load_state_dict(feed.state_dict())
    assert take(fresh) == [4, 5, 6, 7, 8] and source.reads == 9


class Endless:
    def __iter__(self):
        return itertools.repeat([0])


def nested_columns(depth):
    columns = torch.arange(4)
    for _ in range(depth):
        columns = {"inner": columns}
    return columns


X = torch.arange(4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tp.Feed(X, 2, batch_sampler=[[0]]), "batch_size= cannot go with"),
        (lambda: tp.Feed(X, batch_sampler=[[0]], shuffle=True), "shuffle= cannot go with"),
        (lambda: tp.Feed(X, batch_sampler=iter([[0]])), "each pass"),
        (lambda: tp.Feed(Stateful(3), batch_sampler=[[0]]), "indices"),
        (lambda: take(tp.Feed(X, batch_sampler=[0, 1])), "write sampler="),
        (lambda: take(tp.Feed(X, batch_sampler=[[]])), "one index or more"),
        (lambda: take(tp.Feed(X, batch_sampler=[[4]])), "0 to 3"),
        (lambda: take(tp.Feed(X, batch_sampler=Endless())), "batches="),
        (lambda: tp.Feed(Stateful(3), 2, shuffle=True), "buffer="),
        (lambda: tp.Feed(Stateful(3), 2, buffer=2), "shuffle=True"),
        (lambda: tp.Feed(Stateful(3), 2, shuffle=True, buffer=0), "at least 1"),
        (lambda: tp.Feed(X, 2, shuffle=True, buffer=2), "shuffled whole"),
        (lambda: tp.Feed(Stateful(3), seek="fast"), "'stateless'"),
        (lambda: tp.Feed(X, 2, seek="replay"), "stream or a function"),
        (lambda: tp.Feed(DataLoader(X), seek="stateless"), "function"),
        (lambda: tp.data.by_length([1]), "batch_size=, tokens="),
        (lambda: tp.data.by_length([[1], [2]], batch_size=2), r"len\(row\)"),
        (lambda: tp.data.by_length([1, 9], tokens=8), "Sample 1 has the length 9"),
        (lambda: tp.data.pack("text", 2), "cannot read a str"),
        (lambda: tp.data.pack([[1]], 0), "length"),
        (lambda: list(tp.data.pack([{"ids": [1], "text": "a"}], 1)), "under 'text'"),
        (lambda: list(tp.data.pack([{"ids": [1], "labels": [1, 2]}], 1)), "one value for each token"),
        (lambda: tp.Feed(tp.data.pack(iter([[1]]), 1), 1, workers=1), "one-shot"),
        (lambda: tp.data.mix([[1], [2]], [1]), "2 sources"),
        (lambda: tp.data.mix([[1]], [float("nan")]), "not negative"),
        (lambda: take(tp.data.mix([iter([1])], [1]), 2), "Source 0.*used up"),
        (lambda: tp.Feed(X, 2, prefetch=10**12), "at most 10,000"),
        (lambda: tp.Feed(X, 2, workers=10**6), "at most 1,024"),
        (lambda: tp.Feed(nested_columns(10_000), 2), "more than 64 deep"),
        (lambda: tp.Feed(nested_columns(10_000)), "more than 64 deep"),
        (lambda: tp.data.split(nested_columns(10_000), [1]), "more than 64 deep"),
        (lambda: tp.Feed((itertools.count(), X), 2), "5 and 4"),
        (lambda: tp.Feed((iter(X), iter(X)), 2), "zip"),
    ],
)
def test_mistakes_name_the_repair(build, message):
    with pytest.raises(tp.PipelineError, match=message):
        build()


class Keyed:
    def __len__(self):
        return 3

    def __getitem__(self, key):
        return repr(key)


@pytest.mark.parametrize("keys", [[(1, 224), (0, 96), (2, 96)], ["b", "a", "c"], [-1, 70, 0]])
def test_a_dataset_gets_any_keys_from_a_sampler_without_a_length(keys):
    class Unsized:
        def __iter__(self):
            return iter(keys)

    expected = list(DataLoader(Keyed(), 2, sampler=Unsized()))
    assert list(tp.Feed(Keyed(), batch_sampler=[keys[:2], keys[2:]])) == expected
    feed, fresh = (tp.Feed(Keyed(), 2, sampler=Unsized()) for _ in range(2))
    first = take(feed, 1)
    fresh.load_state_dict(feed.state_dict())
    assert first + list(fresh) == expected
    seen = []
    note = tp.Step(forward=lambda module, batch: seen.append((batch, tp.context().indices is None)))
    tp.Loop(tp.Epoch(note, torch.nn.Identity(), tp.Feed(Keyed(), 2, sampler=Unsized())), epochs=2, progress=False).run()
    assert seen == [(batch, not isinstance(keys[0], int)) for batch in expected] * 2


def test_rows_count_from_the_end_too_and_other_keys_or_no_end_are_refused():
    class Forever:
        def __iter__(self):
            return itertools.repeat(0)

    assert take(tp.Feed((torch.arange(4),), 2, sampler=[-1, 0])) == [([3, 0],)]
    with pytest.raises(tp.PipelineError, match="without preload="):
        take(tp.Feed(Keyed(), 2, sampler=["a"], preload=True))
    with pytest.raises(tp.PipelineError, match="batches="):
        take(tp.Feed(Keyed(), 2, sampler=Forever()))
