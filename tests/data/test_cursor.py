import contextlib
import functools
import itertools
import signal
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Sampler

import torchpipe as tp
from tests import paths
from tests.data.helpers import Noisy, plain, read, resources, seed_all, take, through_disk, whole_pass
from torchpipe.data.cursor import Cursor
from torchpipe.utils import rng_state


class OwnGenerator(Sampler):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __iter__(self):
        return (int(self.generator.integers(12)) for _ in range(12))


LOADERS = {
    "plain": lambda: DataLoader(Noisy(12), 4, shuffle=True),
    "generator": lambda: DataLoader(Noisy(12), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "sampler": lambda: DataLoader(Noisy(12), 5, sampler=OwnGenerator()),
    "workers": lambda: DataLoader(Noisy(12), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Noisy(12), 4, shuffle=True, num_workers=2, persistent_workers=True),
}


@functools.cache
def by_hand(kind, passes=3):
    loader = LOADERS[kind]()
    seed_all(7)
    # The draw after each batch stands for dropout.
    return [(plain(batch), torch.rand(()).item()) for _ in range(passes) for batch in loader]


def steps(cursor):
    """Like a runner that believes has_next, and so never asks for the batch after the last."""
    while True:
        batches = cursor.open()
        while cursor.has_next() is not False and (item := next(batches, None)) is not None:
            yield plain(item[0]), torch.rand(()).item()
        cursor.advance()


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_draws_as_in_a_plain_loop_whatever_evaluation_does(kind):
    expected, loader = by_hand(kind, 2), LOADERS[kind]()
    training, evaluation = Cursor(loader, training=True), Cursor(loader, training=False)
    seed_all(7)
    seen = []
    for step in itertools.islice(steps(training), len(expected)):
        seen.append(step)
        if len(seen) % 2:
            with rng_state.preserved():
                assert len(whole_pass(evaluation)) == 3
    evaluation.release()
    assert seen == expected


@pytest.mark.parametrize("position", [1, 3, 5])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_resumes_exactly(kind, restart, position):
    expected, cursor = by_hand(kind), Cursor(LOADERS[kind](), training=True)
    seed_all(7)
    seen = list(itertools.islice(steps(cursor), position))
    cursor.release()
    if restart:
        state = through_disk([cursor.state_dict(), rng_state.get_state()])
        seed_all(99)
        cursor = Cursor(LOADERS[kind](), training=True)
        cursor.load_state_dict(state[0])
        rng_state.set_state(state[1])
    inexact = kind == "persistent" and position > 3
    with pytest.warns(tp.TorchpipeWarning, match="Feed") if inexact else contextlib.nullcontext():
        seen += itertools.islice(steps(cursor), len(expected) - position)
    cursor.release()
    if inexact:
        seen, expected = ([(batch[0], draw) for batch, draw in run] for run in (seen, expected))
    assert seen == expected


def test_persistent_workers_warn_after_a_restart_between_passes_and_keep_the_order():
    expected, cursor = by_hand("persistent", 2), Cursor(LOADERS["persistent"](), training=True)
    seed_all(7)
    list(itertools.islice(steps(cursor), 3))
    cursor.advance()
    fresh = Cursor(LOADERS["persistent"](), training=True)
    fresh.load_state_dict(cursor.state_dict())
    with pytest.warns(tp.TorchpipeWarning, match="persistent workers"):
        seen = list(itertools.islice(steps(fresh), 3))
    assert [(batch[0], draw) for batch, draw in seen] == [(batch[0], draw) for batch, draw in expected[3:]]
    assert seen[0][0][1] != expected[0][0][1]  # the new workers do not repeat the first pass's draws


def test_a_loader_without_workers_skips_by_index():
    cursor = Cursor(LOADERS["plain"](), training=True)
    read(cursor, 2)
    fresh = Cursor(loader := LOADERS["plain"](), training=True)
    fresh.load_state_dict(cursor.state_dict())
    assert read(fresh)[0][0] == loader.dataset.loaded


def test_set_epoch_reaches_all_parts_of_a_loader_after_resume_too():
    heard = []

    def listening(kind, name):
        return type(name, (kind,), {"set_epoch": lambda self, epoch: heard.append((name, epoch))})

    def build():
        batches = listening(BatchSampler, "batches")(listening(list, "sampler")([0, 1]), 1, False)
        return Cursor(DataLoader(listening(list, "data")([5, 6]), batch_sampler=batches), training=True)

    cursor, fresh = build(), build()
    whole_pass(cursor)
    read(cursor, 1)
    fresh.load_state_dict(cursor.state_dict())
    assert read(fresh) == [[6]]
    assert heard == [(name, epoch) for epoch in (0, 1, 1) for name in ("data", "batches", "sampler")]


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"threads": 2}])
def test_evaluation_leaves_no_trace_in_a_feed(options):
    class Aging(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return index, self.epoch

    def build(**more):
        return tp.Feed(Aging(range(12)), 2, sampler=OwnGenerator(), transform=lambda s: (*s, tp.rng().random()), **more)

    oracle, feed = build(), build(**options)
    expected = take(oracle) + take(oracle)
    torch.manual_seed(0)
    training, evaluation, seen = Cursor(feed, training=True), Cursor(feed, training=False), []
    for _ in range(4):
        with rng_state.preserved():
            whole_pass(evaluation)
        seen += read(training, 3)
        if not training.has_next():
            training.advance()
    feed.close()
    assert seen == expected


def test_new_cursors_carry_on_the_feeds_passes():
    feed, oracle = (tp.Feed(torch.arange(9), 4, shuffle=True, seed=0) for _ in range(2))
    assert [whole_pass(Cursor(feed, training=True)) for _ in range(3)] == [take(oracle) for _ in range(3)]


def test_a_batch_and_a_checkpoint_of_a_tensor_feed_run_few_files(tmp_path):
    batch, checkpoint = ({file for file in files if file.startswith("data/")} for files in paths.paths(tmp_path))
    assert len(batch) <= 3 and len(checkpoint) <= 2


def test_the_life_of_a_pass():
    cursor = Cursor(tp.Feed(torch.arange(5), 2), training=True)
    assert cursor.planned() == 3 and cursor.has_next()
    assert [size for _, size in itertools.islice(cursor.open(), 2)] == [2, 2]
    assert [size for _, size in cursor.open()] == [1]
    assert cursor.has_next() is False and not read(cursor)
    cursor.advance()
    assert len(read(cursor)) == 3
    ready = Cursor([batch := torch.zeros(2)], training=True)
    assert [(item is batch, size) for item, size in ready.open()] == [(True, None)]
    endless = Cursor(itertools.count(), training=True)
    assert endless.planned() is None and endless.has_next() is None


@pytest.mark.parametrize(
    ("data", "reason"),
    [(tp.Feed(torch.arange(3), 4, drop_last=True), "drop_last=False"), (tp.Feed([], 2), "no sample"), ([], "no batch")],
)
def test_an_empty_pass_says_why(data, reason):
    cursor = Cursor(data, training=True)
    assert not read(cursor) and reason in cursor.why_empty()


def test_asking_for_the_length_has_no_side_effect():
    class Longer(torch.utils.data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(range(3))

    cursor = Cursor(DataLoader(Longer()), training=True)
    with warnings.catch_warnings(action="error"):
        assert cursor.planned() == 1 and len(read(cursor)) == 3


def test_evaluating_many_times_keeps_processes_and_descriptors_flat():
    before, cursor, counts = resources(), Cursor(LOADERS["persistent"](), training=False), []
    for _ in range(50):
        whole_pass(cursor)
        counts.append(resources())
    assert counts[-1] == counts[1] and counts[-1][0] == before[0] + 2
    cursor.release()
    assert all(now <= then for now, then in zip(resources(), before))


def test_the_users_own_worker_init_still_runs():
    def mark(number):
        torch.utils.data.get_worker_info().dataset[:] = [number] * 2

    loader = DataLoader([9, 9], num_workers=2, worker_init_fn=mark)
    assert whole_pass(Cursor(loader, training=True)) == [[0], [1]] and loader.worker_init_fn is mark


def test_persistent_workers_stay_between_runs_as_in_a_plain_loop_until_close():
    expected, before = by_hand("persistent", 2), resources()
    seed_all(7)
    with tp.Feed(LOADERS["persistent"]()) as feed:
        cursor, seen = Cursor(feed, training=True), []
        for _ in range(2):
            seen += itertools.islice(steps(cursor), 3)
            cursor.advance()
            cursor.release()
    assert seen == expected and resources()[0] <= before[0]


@pytest.mark.parametrize("kind", ["feed", "workers", "generator"])
def test_a_loop_resumes_to_the_same_weights(kind):
    def build(interrupt_at=None, seed=0):
        def forward(module, batch):
            if tp.context().training and tp.context().step == interrupt_at:
                signal.raise_signal(signal.SIGINT)
            return module(batch[1].float() + batch[0][:, None] / 12).square().mean()  # the index shows the order

        seed_all(seed)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        data = tp.Feed(Noisy(12), 4, shuffle=True, workers=2) if kind == "feed" else LOADERS[kind]()
        optimizer, step = torch.optim.SGD(net.parameters(), 0.1), tp.Step(forward=forward)
        train = tp.Epoch(
            step ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer), net, data, batches=2
        )
        return tp.Loop(train, tp.Epoch(step ** tp.Mean() ** tp.Log("loss"), net, data), epochs=4, progress=False), net

    unbroken, expected = build()
    history = unbroken.run()
    broken, _ = build(interrupt_at=4)
    with pytest.raises(KeyboardInterrupt):
        broken.run()
    state = through_disk(broken.state_dict())
    resumed, net = build(seed=1)  # so that only the state can lead to the unbroken result
    resumed.load_state_dict(state)
    assert resumed.run()["valid/loss"] == history["valid/loss"] and torch.equal(net[0].weight, expected[0].weight)
