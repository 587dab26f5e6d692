import itertools
import os
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import torchpipe as tp
from tests.data.helpers import read, take, through_disk, whole_pass
from torchpipe.data.cursor import Cursor


class Shuffled(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        order = list(range(self.length))
        random.shuffle(order)
        return ((index, torch.rand(())) for index in order)


class SplitsItself(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        part = range(21) if info is None else range(info.id, 21, info.num_workers)
        return ((index, torch.rand(()), os.getpid()) for index in part)


class Stateful:
    def __init__(self, length):
        self.length, self.position, self.reads = length, 0, 0

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            self.reads += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 2}, {"threads": 2}])
def test_a_stream_of_samples_is_the_same_for_any_workers(options, drop_last):
    def build(**more):
        return tp.Feed(
            Shuffled(14), 4, seed=1, drop_last=drop_last, transform=lambda s: (*s, tp.rng().random()), **more
        )

    alone = build()
    with build(**options) as feed:
        assert take(feed, 1) == take(alone, 1)
        passes = [take(feed), take(feed)]
    assert passes == [take(alone), take(alone)] and passes[0] != passes[1]
    assert len({index for batch in passes[0] for index in batch[0]}) == (12 if drop_last else 14)


def test_a_dataset_that_splits_itself_is_not_split_again():
    with tp.Feed(SplitsItself(), 4, workers=2) as feed:
        indices, draws, pids = (torch.cat(column).tolist() for column in zip(*feed))
        assert sorted(indices) == list(range(21)) and len(set(pids)) == 2
        assert len(set(draws)) >= 20
        take(feed, 2)
        with pytest.raises(tp.CheckpointError, match="workers=2"):
            tp.Feed(SplitsItself(), 4).load_state_dict(feed.state_dict())


@pytest.mark.parametrize("alike", [0, 200])
def test_a_stream_that_differs_between_workers_is_refused(alike):
    def unseeded():
        yield from range(alike)
        yield from random.SystemRandom().sample(range(alike, 1000), 1000 - alike)

    with tp.Feed(unseeded, 10, workers=2) as feed, pytest.raises(tp.PipelineError, match="workers=1"):
        take(feed)
    with tp.Feed(unseeded, 10, workers=1) as feed:
        assert sorted(torch.cat(list(feed)).tolist()) == list(range(1000))


def test_a_stream_that_shuffles_with_its_own_generator_loses_nothing_in_workers():
    class Own(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rng = random.Random(1)

        def __iter__(self):
            for start in range(0, 120, 6):
                yield from self.rng.sample(range(start, start + 6), 6)

    with tp.Feed(Own(), 4, workers=2, seek="replay") as feed, tp.Feed(Own(), 4, workers=1, seek="replay") as fresh:
        first = take(feed)
        begun = take(batches := iter(feed), 2)
        fresh.load_state_dict(feed.state_dict())
        rest = take(batches)
        assert take(fresh) == rest and first == take(tp.Feed(Own(), 4)) != begun + rest
        take(feed, 1)
        assert sorted(torch.cat(list(feed)).tolist()) == list(range(120))


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"workers": 2}])
@pytest.mark.parametrize("position", [1, 4])
def test_a_stream_is_replayed_with_a_message(position, options):
    oracle = tp.Feed(Shuffled(14), 4, seed=5)
    whole, following = take(oracle), take(oracle)
    with tp.Feed(Shuffled(14), 4, seed=5, **options) as feed, tp.Feed(Shuffled(14), 4, **options) as fresh:
        take(feed, position)
        fresh.load_state_dict(through_disk(feed.state_dict()))
        with pytest.warns(tp.TorchpipeWarning, match=f"discards {position} batches"):
            assert take(fresh) == whole[position:]
        assert take(fresh) == following


@given(st.integers(0, 6), st.sampled_from([(None, 0), (2, 0), (2, 2)]))
def test_a_source_with_state_is_not_replayed(position, setting):
    size, threads = setting
    whole = take(tp.Feed(Stateful(12), size))
    feed = tp.Feed(Stateful(12), size, threads=threads)
    take(feed, position)
    fresh = tp.Feed(source := Stateful(12), size, threads=threads)
    fresh.load_state_dict(through_disk(feed.state_dict()))
    assert through_disk(fresh.state_dict())["reader"]["source_state"] == {"position": position * (size or 1)}
    assert take(fresh) == whole[position:]
    assert source.reads == 12 - position * (size or 1)
    assert take(fresh) == whole


def test_saved_state_that_would_go_unused_is_an_error():
    feed = tp.Feed(Stateful(5))
    take(feed, 2)
    with pytest.raises(tp.CheckpointError, match="source's own state_dict"):
        tp.Feed(iter(range(5))).load_state_dict(feed.state_dict())


@pytest.mark.filterwarnings("ignore:Resuming reads")
def test_a_stream_that_is_too_short_or_used_up_cannot_resume():
    feed = tp.Feed(iter(range(9)))
    take(feed, 5)
    state = feed.state_dict()
    feed.load_state_dict(state)
    assert take(feed, 2) == [5, 6]
    with pytest.raises(tp.CheckpointError, match="cannot go back"):
        feed.load_state_dict(state)
    short = tp.Feed(iter(range(4)))
    short.load_state_dict(state)
    with pytest.raises(tp.CheckpointError, match="ended before"):
        take(short)


def test_a_function_gives_one_batch_per_call_and_draws_as_by_hand():
    feed = tp.Feed(lambda: torch.rand(2))
    batches = take(feed, 3)
    torch.manual_seed(0)
    assert batches == [torch.rand(2).tolist() for _ in range(3)]
    with pytest.raises(TypeError, match="batches="):
        len(feed)


def test_a_seed_makes_any_source_repeatable():
    for build in (lambda: lambda: torch.rand(2), lambda: DataLoader(torch.arange(20), 4, shuffle=True)):
        before = torch.get_rng_state()
        assert (
            take(tp.Feed(build(), seed=1), 3) == take(tp.Feed(build(), seed=1), 3) != take(tp.Feed(build(), seed=2), 3)
        )
        assert torch.equal(torch.get_rng_state(), before)


def test_a_one_shot_stream_loses_nothing_that_was_read_ahead():
    cursor = Cursor(tp.Feed(iter(range(20)), 2, threads=2), training=True)
    seen = read(cursor, 3)
    cursor.release()
    seen += read(cursor, 2)
    cursor.advance()
    seen += whole_pass(cursor)
    assert list(itertools.chain(*seen)) == list(range(20))
    assert not read(cursor) and "used it up" in cursor.why_empty()


@pytest.mark.filterwarnings("ignore:Resuming reads")
@pytest.mark.parametrize("threads", [0, 2])
def test_reading_carries_on_after_the_source_has_failed(threads):
    faults = [OSError("lost")]

    def flaky():
        for index in range(10):
            if index == 7 and faults:
                raise faults.pop()
            yield index

    cursor, seen = Cursor(tp.Feed(flaky, 2, threads=threads), training=True), []
    with pytest.raises(OSError, match="lost"):
        seen.extend(batch.tolist() for batch, _ in cursor.open())
    assert len(seen) == 3
    assert list(itertools.chain(*seen, *read(cursor))) == list(range(10))


def mapping(seed=None):
    return {
        "short": tp.Feed(torch.arange(5), 2, shuffle=True, seed=seed),
        "long": tp.Feed(torch.arange(21), 3, shuffle=True, seed=seed),
    }


def test_a_mapping_of_feeds_restarts_the_shorter_ones():
    oracle, feed = mapping(1), tp.Feed(mapping(1))
    assert len(feed) == 7
    for _ in range(2):
        short = [batch for _ in range(3) for batch in take(oracle["short"])]
        assert take(feed) == [{"short": a, "long": b} for a, b in zip(short, take(oracle["long"]))]


def test_a_mapping_without_lengths_ends_with_its_longest():
    def count(length):
        def numbers():
            yield from range(length)

        return numbers

    for lengths in itertools.permutations([2, 5, 3]):
        batches = take(tp.Feed({length: count(length) for length in lengths}))
        assert batches == [{length: step % length for length in lengths} for step in range(5)]
    with pytest.raises(tp.PipelineError, match="'empty' gave no batch"):
        take(tp.Feed({"full": [1, 2], "empty": []}))


@pytest.mark.parametrize("position", range(8))
def test_a_mapping_resumes_from_every_position(position):
    cursor = Cursor(mapping(), training=True)
    whole_pass(cursor)
    read(cursor, position)
    fresh = Cursor(mapping(), training=True)
    fresh.load_state_dict(through_disk(cursor.state_dict()))
    assert fresh.has_next() == (position < 7)
    assert [whole_pass(fresh), whole_pass(fresh)] == [whole_pass(cursor), whole_pass(cursor)]
