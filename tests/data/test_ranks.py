"""Dealing to several processes. The ranks take turns in this process, except in the last test."""

import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import torchpipe as tp
from tests.data.helpers import Noisy, as_rank, read, take, through_disk, whole_pass
from tests.data.test_streams import Shuffled, Stateful
from tests.processes import run_on_two_ranks
from torchpipe.data.cursor import Cursor
from torchpipe.distributed import ranks


def loader(count, size, drop_last, **options):
    return DataLoader(torch.utils.data.TensorDataset(torch.arange(count)), size, True, drop_last=drop_last, **options)


KINDS = {
    "feed": lambda count, size, drop_last: tp.Feed(Noisy(count), size, shuffle=True, drop_last=drop_last),
    "sampler": lambda count, size, drop_last: tp.Feed(
        Noisy(count), size, sampler=RandomSampler(range(count)), drop_last=drop_last
    ),
    "stream": lambda count, size, drop_last: tp.Feed(Shuffled(count), size, drop_last=drop_last),
    "loader": loader,
    "generator": lambda *arguments: loader(*arguments, generator=torch.Generator().manual_seed(torch.initial_seed())),
}


def on_ranks(world, work):
    mailbox, results = [], []
    for rank in range(world):
        torch.default_generator.manual_seed(rank)  # rank 0's seed must win
        with as_rank(rank, world, mailbox):
            results.append(work())
    return results


def joined(per_rank):
    """Each step's samples, as one process would have them."""
    steps = itertools.zip_longest(*per_rank, fillvalue=[])
    return [[sample for batch in step for sample in zip(*batch)] for step in steps]


@given(st.sampled_from(sorted(KINDS)), st.integers(1, 25), st.integers(1, 4), st.integers(2, 4), st.booleans())
@settings(max_examples=100)
def test_n_ranks_see_what_one_process_sees_with_n_times_the_batch(kind, count, size, world, drop_last):
    def work(size):
        cursor = Cursor(KINDS[kind](count, size, drop_last), training=True)
        passes, planned = [], cursor.planned()
        for _ in range(2):
            passes.append([])
            while True:
                foretold, batch = cursor.has_next(), read(cursor, 1)
                assert foretold in (None, bool(batch))
                if not batch:
                    break
                passes[-1] += batch
            cursor.advance()
        return passes, planned

    ((alone, length),) = on_ranks(1, lambda: work(size * world))
    together = on_ranks(world, lambda: work(size))
    assert [planned for _, planned in together] == [length] * world
    for number in range(2):
        assert joined(passes[number] for passes, _ in together) == joined([alone[number]])


@pytest.mark.filterwarnings("ignore:Resuming reads")
@given(st.sampled_from(sorted(KINDS)), st.lists(st.integers(1, 4), min_size=3, max_size=3), st.integers(1, 4))
@settings(max_examples=50)
def test_other_process_counts_carry_on_with_the_samples_not_yet_consumed(kind, worlds, steps):
    def work(state, steps):
        cursor = Cursor(KINDS[kind](23, 2, False), training=True)
        if state is not None:
            cursor.load_state_dict(state)
        return read(cursor, steps), through_disk(cursor.state_dict())

    state, seen = None, []
    for world, limit in zip(worlds, [steps, steps, None]):
        results = on_ranks(world, lambda: work(state, limit))  # noqa: B023
        seen += itertools.chain(*joined(batches for batches, _ in results))
        state = results[0][1]
    assert seen == list(itertools.chain(*joined([on_ranks(1, lambda: work(None, None))[0][0]])))


@pytest.mark.parametrize("kind", ["feed", "loader"])
def test_a_resume_may_change_the_batch_size(kind):
    def start():
        read(cursor := Cursor(KINDS[kind](20, 2, False), training=True), 2)
        return cursor.state_dict()

    state, whole = on_ranks(2, start)[0], on_ranks(1, lambda: take(KINDS[kind](20, 4, False)))[0]
    (cursor := Cursor(KINDS[kind](20, 4, False), training=True)).load_state_dict(state)
    assert read(cursor) == whole[2:]
    if kind == "loader":
        with pytest.raises(tp.CheckpointError, match="inside a batch of 3"):
            Cursor(loader(20, 3, False), training=True).load_state_dict(state)


def test_a_rank_loads_only_its_own_samples():
    def work(build):
        batches = whole_pass(Cursor(build(data := Noisy(11)), training=True))
        return data.loaded == [index for batch in batches for index in batch[0]]

    assert all(on_ranks(3, lambda: work(lambda data: DataLoader(data, 2, shuffle=True))))
    assert all(on_ranks(3, lambda: work(lambda data: tp.Feed(data, 2, shuffle=True))))


def test_workers_of_a_loader_draw_apart_by_rank_and_pass_and_resume_exactly():
    def work():
        torch.manual_seed(0)
        cursor, fresh = (Cursor(DataLoader(Noisy(12), 2, num_workers=2), training=True) for _ in range(2))
        batches = whole_pass(cursor) + read(cursor, 1)
        fresh.load_state_dict(through_disk(cursor.state_dict()))
        rest = read(fresh)
        assert rest == read(cursor)
        return [draw for batch in batches + rest for sample in batch[1] for draw in sample]

    draws = list(itertools.chain(*on_ranks(2, work)))
    assert len(set(draws)) == len(draws) == 2 * 12 * 4


def test_other_iterables_are_dealt_by_batch_unless_they_are_sharded():
    for build in (lambda: list(range(7)), lambda: iter(range(7)), lambda: Stateful(7)):
        assert on_ranks(3, lambda: take(tp.Feed(build()))) == [[0, 3, 6], [1, 4], [2, 5]]  # noqa: B023
        assert on_ranks(2, lambda: take(tp.Feed(build(), sharded=True))) == [list(range(7))] * 2  # noqa: B023


def test_a_source_with_state_resumes_on_other_ranks_but_a_sharded_one_does_not():
    def work(state, steps, sharded=False):
        feed = tp.Feed(Stateful(9), sharded=sharded)
        if state:
            feed.load_state_dict(state)
        return take(feed, steps), feed.state_dict()

    state = on_ranks(2, lambda: work(None, 2))[0][1]
    assert [batches for batches, _ in on_ranks(3, lambda: work(state, None))] == [[4, 7], [5, 8], [6]]
    state = on_ranks(2, lambda: work(None, 2, True))[0][1]
    with pytest.raises(tp.CheckpointError, match="Resume with 2"):
        on_ranks(3, lambda: work(state, None, True))


def test_a_distributed_sampler_is_left_alone_but_told_the_epoch():
    def work():
        sampler = DistributedSampler(range(12), 2, ranks.rank())
        cursor = Cursor(DataLoader(range(12), 6, sampler=sampler), training=True)
        return [(whole_pass(cursor), [list(sampler)]) for _ in range(2)]

    for first, second in on_ranks(2, work):
        assert first[0] == first[1] != second[0] == second[1]


def test_a_mapping_restarts_at_the_same_step_on_all_ranks():
    def work():
        feed = tp.Feed({"long": list(range(7)), "short": loader(5, 1, False)})
        return [take(feed), take(feed)], len(feed), feed.state_dict()["reader"]["members"][1]["passes"]

    (first, *facts), (second, *same) = on_ranks(2, work)
    assert facts == same == [4, 4]
    for number in range(2):
        assert [batch["long"] for batch in first[number] + second[number]] == [0, 2, 4, 6, 1, 3, 5]
        assert len({batch["short"][0][0] for batch in first[number][:2] + second[number][:2]}) == 4


SCRIPT = """
import json, os, pathlib, sys, torch, torchpipe as tp
from torchpipe.data.cursor import Cursor

folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])

def noted(index):
    open(os.path.join(sys.argv[1], f"made-{os.environ['RANK']}-{index}"), "w").close()
    return index

torch.manual_seed(rank)
feed = tp.Feed(range(9), 2, shuffle=True, transform=noted, cache=folder / "cache")
result = {"length": len(feed), "feed": [batch.tolist() for batch in feed]}
result["loader"] = [b.tolist() for b, _ in Cursor(torch.utils.data.DataLoader(range(9), 2, True), training=True).open()]
result["longest"] = Cursor(tp.Feed([0] * (3 + rank), sharded=True), training=True).planned()
(folder / f"{rank}.json").write_text(json.dumps(result))
"""


def test_real_processes_share_the_seed_and_build_the_cache_once(tmp_path):
    run_on_two_ranks("-c", SCRIPT, tmp_path)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for kind in ("feed", "loader"):
        assert sorted(index for result in results for batch in result[kind] for index in batch) == list(range(9))
    assert [(result["length"], result["longest"]) for result in results] == [(3, 4)] * 2
    assert sorted(path.name for path in tmp_path.glob("made-*")) == [f"made-0-{index}" for index in range(9)]
