"""Every kind of source, from every position, on one rank and on two."""

import copy
import functools
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

import torchpipe as tp
from tests.data.helpers import Noisy, as_rank, plain, read, seed_all, take, through_disk, whole_pass
from tests.data.test_streams import Shuffled, Stateful
from torchpipe.data.cursor import Cursor
from torchpipe.utils import rng_state

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")


class Restarting:
    """Starts afresh unless a state was just loaded, as torchdata's loader does. Its state outlasts a pass."""

    def __init__(self, length):
        self.length, self.at, self.resume_at = length, 0, 0

    def __iter__(self):
        self.at, self.resume_at = self.resume_at, 0
        while self.at < self.length:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.resume_at = state["at"]


class Ageing(Stateful):
    """Counts its own passes."""

    rounds = 0

    def __iter__(self):
        for item in super().__iter__():
            yield item + 100 * self.rounds
        self.rounds += 1

    def state_dict(self):
        return {**super().state_dict(), "rounds": self.rounds}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.rounds = state["rounds"]


class Counter:
    """A dataset or a transform whose results depend on how often it was used."""

    def __init__(self, length=0):
        self.length, self.count = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, value):
        self.count += 1
        return value + 100 * self.count

    __call__ = __getitem__

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Rolling(Counter):
    def __iter__(self):
        self.count += 1
        return iter(np.roll(np.arange(self.length), self.count).tolist())


class Jitter(Dataset):
    def __init__(self, length=0):
        self.length, self.rng = length, np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __getitem__(self, value):
        return value + self.rng.random()

    __call__ = __getitem__


class Composed:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, value):
        return functools.reduce(lambda value, transform: transform(value), self.transforms, value)


class Growing(Dataset):
    def __init__(self, length):
        self.first = self.length = length

    def set_epoch(self, epoch):
        self.length = self.first + 3 * epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


def documents(count):
    return [list(range(10 * number, 10 * number + number % 5)) for number in range(count + 4)]


def streamed_documents(count):
    def each():
        yield from documents(count)

    return each


def hub_stream(count):
    import datasets  # it takes seconds, and other processes import this file

    return datasets.Dataset.from_dict({"x": range(count)}).to_iterable_dataset(num_shards=2)


def seeded():
    return torch.Generator().manual_seed(3)


def calls(count):
    numbers = itertools.count()
    return lambda: next(numbers) + torch.rand(())


KINDS = {
    "tensors": lambda n, b: tp.Feed(torch.arange(n), b, shuffle=True),
    "dataset": lambda n, b: tp.Feed(Noisy(n), b, shuffle=True, drop_last=True),
    "sampler": lambda n, b: tp.Feed(Noisy(n), b, sampler=RandomSampler(range(n), generator=seeded())),
    "batch sampler": lambda n, b: tp.Feed(Noisy(n), batch_sampler=BatchSampler(RandomSampler(range(n)), b, False)),
    "by_length": lambda n, b: tp.Feed(Noisy(n), batch_sampler=tp.data.by_length([1, 2] * (n // 2), tokens=b + 1)),
    "list of batches": lambda n, b: list(range(n)),
    "growing dataset": lambda n, b: tp.Feed(Growing(n), b, shuffle=True),
    "growing loader": lambda n, b: DataLoader(Growing(n), b, shuffle=True),
    "dataset with state": lambda n, b: tp.Feed(Counter(n), b),
    "dataset with a generator": lambda n, b: tp.Feed(Jitter(n), b),
    "transforms with state": lambda n, b: tp.Feed(
        range(n), b, transform=Composed(Jitter(), Counter()), batch_transform=Counter()
    ),
    "sampler with state": lambda n, b: tp.Feed(range(n), b, sampler=Rolling(n)),
    "loader": lambda n, b: DataLoader(Noisy(n), b, shuffle=True),
    "loader with a generator": lambda n, b: DataLoader(range(n), b, shuffle=True, generator=seeded()),
    "loader with state in its parts": lambda n, b: DataLoader(Counter(n), b, sampler=Rolling(n)),
    "mapping of loaders": lambda n, b: {size: DataLoader(range(size), b, shuffle=True) for size in (n, n + 5)},
    "mapping of Feeds": lambda n, b: {size: tp.Feed(Noisy(size), b, shuffle=True) for size in (n, n + 5)},
    "stream": lambda n, b: tp.Feed(Shuffled(n), b, transform=Composed()),
    "stream with state": lambda n, b: tp.Feed(Ageing(n), b, transform=Jitter()),
    "stream with state in threads": lambda n, b: tp.Feed(Ageing(n), b, threads=2),
    "restarting stream": lambda n, b: tp.Feed(Restarting(n), b),
    "batches with state": lambda n, b: Ageing(n),
    "replayed stream with state": lambda n, b: tp.Feed(Restarting(n), b, seek="replay"),
    "buffer": lambda n, b: tp.Feed(Shuffled(n), b, shuffle=True, buffer=3),
    "buffer with state": lambda n, b: tp.Feed(Ageing(2 * n), b + 1, shuffle=True, buffer=b),
    "buffer in threads": lambda n, b: tp.Feed(Restarting(n), b, shuffle=True, buffer=20, threads=2),
    "pack": lambda n, b: tp.Feed(tp.data.pack(documents(n), 2), b),
    "pack of a stream": lambda n, b: tp.Feed(tp.data.pack(streamed_documents(n), 3), b),
    "shuffled pack": lambda n, b: tp.Feed(tp.data.pack(documents(n), 2), b, shuffle=True, buffer=2),
    "hub stream": lambda n, b: tp.Feed(hub_stream(n), b),
    "shuffled hub stream": lambda n, b: tp.Feed(hub_stream(n).shuffle(seed=0, buffer_size=4), b),
}
ENDLESS = {
    "mix": lambda n, b: tp.Feed(tp.data.mix([range(-3, 0), Ageing(2), Restarting(2), Jitter(2)], [1, 2, 2, 1]), b),
    "mix of streams": lambda n, b: tp.Feed(tp.data.mix([Shuffled(2), Shuffled(n)], [1, 1]), b),
    "mix of Feeds": lambda n, b: tp.data.mix([tp.Feed(range(k), b, shuffle=True) for k in (2, n)], [2, 1]),
    "shuffled mix": lambda n, b: tp.Feed(tp.data.mix([range(n), Ageing(3)], [1, 1]), b, shuffle=True, buffer=2),
    "function": lambda n, b: calls(n),
    "stateless function": lambda n, b: tp.Feed(lambda: torch.rand(b), seek="stateless"),
    "one-shot iterator": lambda n, b: tp.Feed(itertools.count(), b),
}
EVERY = KINDS | ENDLESS


def moves(cursor, passes, limit=None, taken=0):
    """Yields after each batch and each end of a pass, with the passes left and the batches of this one."""
    for left in range(passes, 0, -1):
        for batch, _ in itertools.islice(cursor.open(), None if limit is None else limit - taken):
            taken += 1
            yield (plain(batch), torch.rand(()).item()), left, taken  # the draw stands for dropout
        cursor.advance()
        taken = 0
        yield "end", left - 1, 0


def assert_resumes_from_everywhere(build, world, *, training=True, passes=2, limit=None):
    mailbox, sent = [], {}
    for rank in range(world):
        with as_rank(rank, world, mailbox):
            seed_all(rank)
            cursor = Cursor(build(), training=training)
            whole, places = [], []
            for seen, left, taken in moves(cursor, passes, limit):
                whole.append(seen)
                places.append((cursor.state_dict(), rng_state.get_state(), left, taken))
                sent.setdefault((left, taken), len(mailbox))
        states = through_disk([state for state, *_ in places])  # at once, since they share their RNG states
        for number, (state, (_, generators, left, taken)) in enumerate(zip(states, places)):
            # Rank 1 hears what rank 0 shared from the same place on.
            with as_rank(rank, world, mailbox[sent[left, taken] :]):
                seed_all(99)
                fresh = Cursor(build(), training=training)
                fresh.load_state_dict(state)
                rng_state.set_state(generators)
                assert [seen for seen, *_ in moves(fresh, left, limit, taken)] == whole[number + 1 :], (rank, number)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("kind", EVERY)
@given(count=st.sampled_from([7, 6, 8, 9]), size=st.integers(2, 3))
@settings(max_examples=2)
def test_every_kind_resumes_from_every_position(kind, world, count, size):
    build = functools.partial(EVERY[kind], count, size)
    assert_resumes_from_everywhere(
        build, world, passes=1 if kind in ENDLESS else 2, limit=6 if kind in ENDLESS else None
    )


@pytest.mark.parametrize("limit", [None, 1, 2])
@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("source", [Ageing, Restarting, hub_stream])
def test_a_stream_with_state_resumes_in_evaluation(source, threads, limit):
    def build():
        return tp.Feed(source(7), 2, threads=threads)

    assert_resumes_from_everywhere(build, 1, training=False, passes=3, limit=limit)


@pytest.mark.parametrize(
    "kind", ["dataset with state", "transforms with state", "loader with state in its parts", "shuffled pack"]
)
def test_state_in_the_data_resumes_in_evaluation(kind):
    assert_resumes_from_everywhere(lambda: EVERY[kind](5, 2), 1, training=False, limit=2)


CUT_SHORT = ["pack", "shuffled pack", "buffer with state", "restarting stream", "stream with state in threads"]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [*CUT_SHORT, "shuffled mix", "mix of Feeds", "loader with a generator"])
def test_a_stream_resumes_after_a_pass_that_was_cut_short(kind, training):
    assert_resumes_from_everywhere(lambda: EVERY[kind](9, 2), 1, training=training, passes=3, limit=2)


@pytest.mark.parametrize("kind", CUT_SHORT)
def test_a_stream_in_a_mapping_resumes_from_every_position(kind):
    assert_resumes_from_everywhere(lambda: {"stream": EVERY[kind](5, 2), "long": list(range(7))}, 1, passes=3)


def test_reading_ahead_loses_nothing_when_a_training_pass_is_cut_short():
    def passes(threads):
        cursor = Cursor(tp.Feed(Stateful(20), 2, threads=threads), training=True)
        return [seen for seen, *_ in moves(cursor, 3, 2) if seen != "end"]

    assert [batch for batch, _ in passes(2)] == [batch for batch, _ in passes(0)]


def test_an_evaluation_that_went_back_to_its_start_is_saved_at_its_start():
    cursor, fresh = (Cursor(EVERY["pack"](9, 2), training=False) for _ in range(2))
    start = cursor.state_dict()
    first = read(cursor, 2)
    cursor.load_state_dict(start)
    fresh.load_state_dict(cursor.state_dict())
    assert read(fresh, 2) == first


@pytest.mark.parametrize("worlds", [(2, 1), (1, 2)])
def test_a_loaders_generator_carries_on_with_other_ranks(worlds):
    def work(world, state, counts):
        mailbox, results = [], []
        for rank in range(world):
            with as_rank(rank, world, mailbox):
                cursor = Cursor(DataLoader(range(12), 4 // world, shuffle=True, generator=seeded()), training=True)
                if state is not None:
                    cursor.load_state_dict(state)
                passes = [whole_pass(cursor) if count is None else read(cursor, count) for count in counts]
                results.append((list(itertools.chain(*passes)), cursor.state_dict()))
        return [list(itertools.chain(*step)) for step in zip(*(batches for batches, _ in results))], results[0][1]

    loader = DataLoader(range(12), 4, shuffle=True, generator=seeded())
    first, state = work(worlds[0], None, [1])
    assert first + work(worlds[1], state, [None, None])[0] == take(loader) + take(loader)


def feed_of(kind):
    seed_all(0)
    data = EVERY[kind](7, 2)
    return data if isinstance(data, tp.Feed) else tp.Feed(data)


@pytest.mark.parametrize("kind", EVERY)
def test_a_peek_gives_the_next_batch_and_moves_nothing(kind):
    def run(peeks):
        feed = feed_of(kind)
        seen = []
        for _ in range(2):
            batches = None
            for _ in range(3):
                before = plain(rng_state.get_state())
                peeked = [plain(feed.peek()) for _ in range(peeks)]
                assert plain(rng_state.get_state()) == before
                batches = batches or iter(feed)
                seen.append(plain(next(batches)))
                assert peeked == [seen[-1]] * peeks
                seen.append(torch.rand(()).item())
            seen += take(batches, 20)
            batches.close()
        return seen

    assert run(2) == run(0)


@pytest.mark.parametrize("kind", sorted(EVERY.keys() - {"function", "one-shot iterator"}))
def test_a_loop_over_a_feed_does_not_move_the_run_that_trains_on_it(kind):
    def run(looks):
        feed = feed_of(kind)
        seen = []
        for batch, *_ in moves(Cursor(feed, training=True), 2, 5):
            seen.append(batch)
            if looks:
                with rng_state.preserved():  # a DataLoader draws from them, whoever reads it
                    take(feed, 9)
                    feed.peek()
        return seen

    assert run(True) == run(False)


def test_loops_from_outside_are_new_passes_and_a_peek_is_the_runs_next_batch():
    feed, oracle = (tp.Feed(torch.arange(20), 5, shuffle=True, seed=0) for _ in range(2))
    passes = [take(oracle) for _ in range(3)]
    cursor = Cursor(feed, training=True)
    read(cursor, 1)
    assert [take(feed), take(feed)] == passes[1:]
    assert feed.peek().tolist() == passes[0][1]
    assert [whole_pass(cursor), whole_pass(cursor)] == [passes[0][1:], passes[1]]


def test_a_peek_waits_for_no_other_rank_and_an_empty_feed_says_why():
    with as_rank(1, 2, []):  # anything that rank 1 asked of this empty mailbox would raise
        assert tp.Feed(range(8), 2, seed=0, transform=abs).peek().tolist() == [2, 3]
    with pytest.raises(tp.PipelineError, match="no sample"):
        tp.Feed([], 2).peek()


def test_a_position_of_a_newer_format_is_refused():
    feed = tp.Feed(Counter(4), 2)
    assert feed.state_dict()["format"] == 3
    with pytest.raises(tp.CheckpointError, match="newer"):
        feed.load_state_dict({**feed.state_dict(), "format": 4})


def test_format_1_opens_for_data_whose_state_it_lacks():
    state = {"format": 1, "data": {"kind": "samples", "length": 4, "order": "fixed"}, "processes": 1, "seed": 0}
    feed = tp.Feed(Counter(4), 2)
    feed.load_state_dict(state | {"passes": 1, "pass": 0, "offset": 2, "done": False, "start": None, "generators": []})
    assert take(feed) == [[102, 203]]


def test_format_2_still_opens():
    tape = {"taken": 2, "source": None}
    state = {"format": 2, "data": {"kind": "stream of samples", "length": None}, "processes": 1, "seed": 0}
    state |= {"passes": 1, "pass": 0, "offset": 1, "done": False, "start": [], "generators": [], "step": 1}
    state |= {"source": {"place": {"tape": tape, "left": {None: torch.tensor([3])}}}}
    state |= {"more": {"parts": {"transform": {"count": 1}}}}
    feed = tp.Feed(tp.data.pack([[1], [2, 3], [4]], 2), 1, transform=Counter())
    feed.load_state_dict(state)
    assert take(feed) == [[[203, 204]]]


def test_state_that_no_checkpoint_can_hold_is_refused_at_the_first_one(tmp_path):
    class Odd(Counter):
        def state_dict(self):
            return {"count": self.count, "function": abs}

    def run(**options):
        tp.Loop(tp.Epoch(len, torch.nn.Linear(1, 1), tp.Feed(Odd(4), 2)), epochs=1, progress=False, **options).run()

    run()
    with pytest.raises(tp.CheckpointError, match="cannot store"):
        run(run_dir=tmp_path)


@pytest.mark.filterwarnings("ignore:.*loaded without threads")
@pytest.mark.parametrize("make", [Jitter, Counter])
def test_state_that_loading_changes_resumes_under_threads(make):
    feed, fresh = (tp.Feed(range(8), 2, transform=make(), threads=2) for _ in range(2))
    expected = take(tp.Feed(range(8), 2, transform=make()))
    take(feed, 1)
    fresh.load_state_dict(through_disk(feed.state_dict()))
    assert take(fresh) == expected[1:]


def test_a_module_that_transforms_batches_is_saved():
    feed, fresh = (tp.Feed(torch.rand(8, 1), 4, batch_transform=torch.nn.BatchNorm1d(1)) for _ in range(2))
    take(feed)
    fresh.load_state_dict(through_disk(feed.state_dict()))
    assert fresh._settings.batch_transform.num_batches_tracked == 2


def test_the_owner_of_a_transform_may_save_its_feed():
    class Module:
        def __init__(self):
            self.rng = random.Random(0)
            self.feed = tp.Feed(range(8), 2, transform=self.jitter)

        def jitter(self, value):
            return value + self.rng.random()

        def state_dict(self):
            return self.feed.state_dict()

        def load_state_dict(self, state):
            self.feed.load_state_dict(state)

    batches, fresh = iter((first := Module()).feed), Module()
    next(batches)
    fresh.load_state_dict(first.state_dict())
    assert take(fresh.feed) == take(batches)


@pytest.mark.parametrize("kind", ["dataset", "mapping of Feeds", "stream", "growing loader"])
def test_other_data_starts_the_pass_over_with_the_same_seed(kind):
    def build(count, seed):
        torch.manual_seed(seed)
        if kind == "mapping of Feeds":
            return Cursor({"a": KINDS["dataset"](count, 2)}, training=True)
        data = KINDS[kind](count, 2)
        return Cursor(tp.Feed(data, seed=seed) if isinstance(data, DataLoader) else data, training=True)

    whole_pass(oracle := build(12, 0))
    expected = [whole_pass(oracle), whole_pass(oracle)]
    whole_pass(earlier := build(8, 0))
    read(earlier, 2)
    edited = build(12, 1)
    edited.start_over_from(through_disk(earlier.state_dict()))
    assert [whole_pass(edited), whole_pass(edited)] == expected


class Interrupt(BaseException):
    pass


@pytest.mark.parametrize("where", ["source", "stream", "transform", "batch_transform"])
def test_an_interruption_inside_a_batch_leaves_the_position_before_it(where):
    def build(fuse):
        def trip(value):
            if next(fuse):
                raise Interrupt
            return value

        class Source(Counter):
            def __getitem__(self, index):
                return trip(super().__getitem__(index))

        class Stream(Stateful):
            def __iter__(self):
                return map(trip, super().__iter__())

        options = {where: Composed(Counter(), trip)} if "transform" in where else {}
        source = {"source": Source(18), "stream": Stream(18)}.get(where, Counter(18))
        return Cursor(tp.Feed(source, 3, **options), training=True)

    expected = read(build(itertools.repeat(False)))
    cursor, seen = build(number == 4 for number in itertools.count()), []
    with pytest.raises(Interrupt):
        seen.extend(batch.tolist() for batch, _ in cursor.open())
    fresh = build(itertools.repeat(False))
    fresh.load_state_dict(copy.deepcopy(cursor.state_dict()))
    assert seen + read(fresh) == seen + read(cursor) == expected


def test_a_local_variable_makes_no_counter_of_the_setting_of_its_name():
    class Noise:
        def __init__(self, sigma):
            self.sigma = sigma

        def __call__(self, row):
            sigma = self.sigma * 2
            return row + sigma

    earlier, edited = (tp.Feed(range(8), 4, transform=Noise(sigma)) for sigma in (1, 0))
    next(iter(earlier))
    edited.load_state_dict(earlier.state_dict())
    assert next(iter(edited)).tolist() == [4, 5, 6, 7]


def test_a_generator_in_a_hugging_face_transform_resumes():
    import datasets

    def feed():
        generator = seeded()
        rows = datasets.Dataset.from_dict({"x": range(8)})
        return tp.Feed(rows.with_transform(lambda batch: {"x": torch.rand(len(batch["x"]), generator=generator)}), 4)

    whole, resumed = feed(), feed()
    next(batches := iter(whole))
    resumed.load_state_dict(whole.state_dict())
    assert torch.equal(next(iter(resumed))["x"], next(batches)["x"])
