"""After any stop, any nesting of sources gives the unbroken run's batches, and each evaluation the same ones."""

import copy
import functools
import itertools
import re

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchpipe as tp
from tests.data.helpers import Noisy, as_rank, plain, read, seed_all, through_disk, whole_pass
from tests.data.test_resume import Ageing, Counter, Jitter, Restarting, hub_stream
from tests.data.test_streams import Shuffled, Stateful
from torchpipe.data.cursor import Cursor
from torchpipe.utils import rng_state

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads", "ignore:.*loaded without threads")


def document(item):
    number = item["x"] if isinstance(item, dict) else item[0] if isinstance(item, tuple) else item
    return torch.arange(1 + int(number) % 3) + float(number)


def of_documents(kind):
    """A source of this kind, whose items are sequences that ``pack`` takes."""
    if hasattr(kind, "__getitem__"):
        methods = {"__getitem__": lambda self, index: document(kind.__getitem__(self, index))}
    else:
        methods = {"__iter__": lambda self: map(document, kind.__iter__(self))}
    return type(kind.__name__, (kind,), methods)


@functools.cache
def hub_documents(count):
    return hub_stream(count).map(lambda row: {"x": [row["x"]] * 2})


LEAVES = {
    "list": lambda count: [document(number) for number in range(count)],
    "hub": lambda count: copy.deepcopy(hub_documents(count)),
    **{kind.__name__: of_documents(kind) for kind in (Ageing, Restarting, Stateful, Shuffled, Jitter, Counter)},
}
INDEXED = ("list", "Jitter", "Counter")


def built(plan):
    """The data that a nested tuple describes."""
    kind, *parts = plan
    if kind in LEAVES:
        return LEAVES[kind](*parts)
    if kind == "pack":
        return tp.data.pack(built(parts[0]), 2)
    if kind == "mix":
        return tp.data.mix([built(part) for part in parts], [1] * len(parts))
    if kind == "mapping":
        return tp.Feed({number: built(part) for number, part in enumerate(parts)})
    if kind == "wrapped":
        return tp.Feed(built(parts[0]))
    if kind == "loader":
        return DataLoader(range(parts[0]), 2, shuffle=True)
    source, shuffle, threads = parts
    buffer = 3 if shuffle and source[0] not in INDEXED else None
    return tp.Feed(built(source), 2, shuffle=shuffle, buffer=buffer, threads=threads, collate=list)


def nested(leaves, *ways):
    def extend(inner):
        return st.one_of(st.tuples(st.just(way), *[inner] * count) for way, count in ways)

    return st.recursive(leaves, extend, max_leaves=3)


def leaves(*kinds):
    return st.tuples(st.sampled_from(kinds), st.integers(3, 7))


# The rows of a Hugging Face stream are mappings, and `pack` does not join them with bare sequences.
SAMPLES = nested(leaves(*sorted(LEAVES.keys() - {"hub"})), ("pack", 1), ("mix", 2))
SAMPLES |= nested(leaves("hub"), ("pack", 1), ("mix", 2))
FEEDS = st.tuples(st.just("feed"), SAMPLES, st.booleans(), st.sampled_from([0, 0, 2]))
PLANS = nested(FEEDS | leaves("loader"), ("mapping", 2), ("mix", 2), ("wrapped", 1))


def is_endless(plan):
    return plan[0] == "mix" or any(is_endless(part) for part in plan if isinstance(part, tuple))


def run(plan, training, limit, stops):
    """What a run reads, where ``stops`` says after which moves it is paused, rolled back or launched again."""
    seed_all(0)
    cursor = Cursor(built(plan), training=training)
    passes, moves = [], itertools.count()

    def stop():
        nonlocal cursor
        how = stops.get(next(moves))
        if how is not None:
            state, generators = through_disk(cursor.state_dict()), rng_state.get_state()
            cursor.release()
        if how == "launch":
            seed_all(99)
            cursor = Cursor(built(plan), training=training)
            cursor.load_state_dict(state)
            rng_state.set_state(generators)

    # Training wraps round to get its batches, and an evaluation is cut short.
    for _ in range(1 if training and is_endless(plan) else 3):
        passes.append([])
        while len(passes[-1]) != limit and (batch := read(cursor, 1)):
            passes[-1] += batch
            torch.rand(())  # as dropout does
            stop()
        cursor.advance()
        stop()
    return passes


STOPS = st.dictionaries(st.integers(0, 11), st.sampled_from(["launch", "launch", "pause"]), min_size=1, max_size=5)


@given(PLANS, STOPS)
@example(("wrapped", ("feed", ("hub", 6), True, 2)), {3: "launch", 4: "launch"})
@example(("mix", ("loader", 3), ("loader", 5)), {4: "launch"})
@settings(max_examples=40)
def test_training_reads_the_unbroken_runs_batches_after_any_stops(plan, stops):
    limit = 12 if is_endless(plan) else None
    assert run(plan, True, limit, stops) == run(plan, True, limit, {})


@given(PLANS, STOPS, st.sampled_from([1, 3, 9]))
@example(("wrapped", ("feed", ("pack", ("hub", 3)), False, 0)), {0: "pause"}, 1)
@example(("feed", ("mix", ("Jitter", 5), ("Ageing", 5)), False, 0), {6: "launch"}, 9)
@settings(max_examples=40)
def test_each_evaluation_reads_the_same_batches_after_any_stops(plan, stops, limit):
    passes = run(plan, False, limit, stops)
    assert passes == run(plan, False, limit, {})
    # The state of a Dataset with indices is that of its transforms, which goes on.
    assert re.search(r"'feed', \('(Jitter|Counter)", str(plan)) or passes == [passes[0]] * 3


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    "build",
    [
        lambda: tp.Feed(Noisy(12), 2, shuffle=True),
        lambda: tp.Feed(Stateful(12), 2, transform=lambda index: (index, torch.rand(())), workers=1),
        lambda: DataLoader(Noisy(12), 2, shuffle=True, num_workers=1, persistent_workers=True),
    ],
)
def test_evaluations_read_the_same_samples_and_transform_them_anew(build, world):
    with as_rank(0, world, []):
        cursor, passes = Cursor(build(), training=False), []
        for _ in range(2):
            passes.append(list(zip(*read(cursor, 2))))
            cursor.advance()
        cursor.release()
    (indices, draws), (later_indices, later_draws) = passes
    assert indices == later_indices and draws != later_draws


@pytest.mark.parametrize("source", [Ageing, Restarting, hub_stream])
def test_evaluating_on_the_stream_that_is_trained_on_leaves_no_trace(source):
    def trained(evaluates):
        feed = tp.Feed(source(9), 2)
        training, evaluation, seen = Cursor(feed, training=True), Cursor(feed, training=False), []
        for _ in range(3):
            seen += read(training, 1)
            assert not evaluates or whole_pass(evaluation)
        fresh = Cursor(tp.Feed(source(9), 2), training=True)
        fresh.load_state_dict(training.state_dict())
        return seen + read(fresh)

    assert trained(True) == trained(False)


def test_a_first_evaluation_goes_back_to_its_start_on_data_whose_length_set_epoch_gives():
    class Sized(Noisy):
        def set_epoch(self, epoch):
            self.length = 4 + epoch

    cursor, fresh = (Cursor(tp.Feed(Sized(9), 2, seed=0), training=False) for _ in range(2))
    start, first = cursor.state_dict(), read(cursor, 1)
    cursor.advance()
    cursor.load_state_dict(start)
    fresh.load_state_dict(cursor.state_dict())
    assert read(cursor, 1) == read(fresh, 1) == first


def test_a_stream_whose_state_dict_takes_arguments_is_replayed():
    class Asks(Stateful):
        def state_dict(self, consumed):
            raise NotImplementedError

    assert plain(whole_pass(Cursor(tp.Feed(Asks(3), 2), training=False))) == [[0, 1], [2]]
