"""AtStart, AtEnd, Repeat, ``updates=``, and the operators that change how a branch runs."""

import csv
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import torchpipe as tp
from tests.core.operators import Tripwire, broken_and_unbroken
from tests.helpers import (
    Spy,
    assert_same_weights,
    batches,
    learn,
    noisy_net,
    plain_net,
    run,
    samples,
    sgd,
    step,
    values,
)

MEAN_LOSS = step() ** tp.Select("loss") ** tp.Mean() ** tp.Log("loss")


def bracketed(seed=0, tripwire=None, run_dir=None, epochs=3, last=None):
    """The second round is the best."""
    net, tripwire = noisy_net(seed), tripwire or Tripwire()
    train = tp.Epoch(step() ** learn(sgd(net)) ** tripwire, net, batches(2))
    valid = tp.Epoch(tripwire**MEAN_LOSS, net, batches(2))
    stop = (lambda _: [2, 1, 3, 4, 5][tp.context().epoch]) ** tp.EarlyStop(3, "min", restore=net)
    stages = [tp.AtEnd(valid), train, valid**stop, tp.AtStart(valid), *([tp.AtEnd(last(net))] if last else [])]
    return tp.Loop(*stages, epochs=epochs, run_dir=run_dir, progress=False), net


def rows(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [float(row["value"]) for row in csv.DictReader(file) if row["name"] == name]


@pytest.mark.parametrize("epochs", [3, 9], ids=["planned end", "stop"])
def test_they_run_before_the_first_round_and_on_the_restored_weights(epochs):
    history = bracketed(epochs=epochs)[0].run()
    assert history["start/loss"] == [tp.Epoch(MEAN_LOSS, noisy_net(), batches(2)).run()["loss"]]
    assert history["end/loss"] == [history["valid/loss"][1]]
    assert len(history["valid/loss"]) == min(epochs, 5)


@pytest.mark.parametrize("at", [1, 2, 3, 14, 15, 16])
def test_they_resume_anywhere(at, tmp_path):
    assert_same_weights(*broken_and_unbroken(bracketed, tmp_path, at))
    assert [len(rows(tmp_path, f"{name}/loss")) for name in ("start", "valid", "end")] == [1, 3, 1]


def test_a_relaunch_repeats_neither_and_has_what_at_end_did_to_the_weights(tmp_path):
    def halve(net):
        return lambda summaries: (seen.append(summaries), net[0].weight.data.mul_(0.5))

    seen, calls = [], []
    first, expected = bracketed(0, tp.Split(lambda _: None), tmp_path, last=halve)
    first.run(), first.run(), first.state_dict()
    again, net = bracketed(1, tp.Split(calls.append), tp.RunDir(tmp_path, resume=True), last=halve)
    assert dict(again.run()) == dict(first.history)
    assert not calls and [set(summaries) for summaries in seen] == [{"valid/loss", "end/loss"}]
    assert_same_weights(net, expected)
    plain, best = bracketed()
    plain.run()
    assert torch.equal(net[0].weight, best[0].weight / 2)


@pytest.mark.parametrize("relaunch", [False, True])
def test_carrying_on_drops_what_at_end_logged(relaunch, tmp_path):
    unbroken, expected = bracketed()
    unbroken.run()
    loop, net = bracketed(run_dir=tmp_path, epochs=1)
    loop.run()
    if relaunch:
        loop, net = bracketed(1, run_dir=tp.RunDir(tmp_path, resume=True))
    assert dict(loop.run(3)) == dict(unbroken.history)
    assert rows(tmp_path, "end/loss") == unbroken.history["end/loss"]
    assert_same_weights(net, expected)


def test_at_end_does_not_run_after_divergence_and_a_named_epoch_keeps_its_name(capsys):
    test = tp.AtEnd(tp.Epoch(tp.Log("x"), nn.Identity(), [1], name="test"))
    assert dict(run(tp.Epoch(tp.StopOnNan(), nn.Identity(), [math.nan]), test)) == {}
    assert tp.Loop(values(1), test, epochs=1).run()["test/x"] == [1]
    assert capsys.readouterr().err.splitlines()[-1].startswith("at the end")
    assert all(note.startswith("Tripwire()") for note in tp.check(bracketed()[0]).notes)


@pytest.mark.parametrize("at", [1, 2, 5, 6, 9])
def test_repeat_resumes_in_the_middle_and_schedules_hear_of_it(at, tmp_path):
    def build(seed, tripwire, run_dir):
        net = noisy_net(seed)
        opt = sgd(net)
        decay = tp.Schedule(lambda total: totals.add(total) or LambdaLR(opt, lambda tick: 1 - tick / total))
        train = tp.Epoch(step() ** learn(opt) ** decay**tripwire ** tp.Mean() ** tp.Log("loss"), net, batches(2))
        stage = tp.Repeat(3, train ** tp.Select("loss")) ** tp.Log("last")
        loops.append(tp.Loop(stage, epochs=2, run_dir=run_dir, progress=False))
        return loops[-1], net

    totals, loops = set(), []
    assert_same_weights(*broken_and_unbroken(build, tmp_path, at))
    history = loops[-1].history
    assert totals == {12} and history["train/last"] == history["train/loss"][2::3]
    assert history.epochs("train/loss") == [0, 0, 0, 1, 1, 1]


def test_a_stop_ends_a_repeat():
    stage = tp.Repeat(9, values(1) ** tp.Select("value") ** tp.EarlyStop(1))
    assert len(run(stage)["valid/value"]) == 2


@pytest.mark.parametrize(("limit", "rounds"), [({"epochs": 5}, [1, 3, 4]), ({"updates": 7}, [1, 2])])
def test_every_may_run_in_the_last_round(limit, rounds):
    net, planned = plain_net(), Spy(lambda _: tp.context().planned)
    stages = tp.Epoch(step() ** learn(sgd(net)), net, batches(3)), tp.Every(2, values(*range(9)) ** planned, last=True)
    assert tp.Loop(*stages, progress=False, **limit).run().epochs("valid/value") == rounds
    assert set(planned.seen) == {len(rounds)}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@given(st.integers(1, 5), st.integers(1, 3), st.integers(1, 12), st.none() | st.integers(1, 4), st.integers(1, 2))
def test_updates_ends_the_run_and_factories_hear_the_truth(count, accumulate, updates, epochs, repeats):
    net, made, spy = plain_net(), [], Spy(lambda _: (tp.context().updates, tp.context().planned))
    opt = sgd(net)
    schedule = tp.Schedule(lambda total: made.append((total, LambdaLR(opt, lambda _: 1))) or made[-1][1])
    each_batch = Spy(lambda _: tp.context().planned)
    train = tp.Epoch(step() ** learn(opt, accumulate=accumulate) ** schedule**each_batch, net, batches(count))
    run(tp.Repeat(repeats, train), schedule**spy, epochs=epochs, updates=updates)
    a_round = repeats * -(-count // accumulate)
    expected = min(updates, (epochs or 99) * a_round)
    assert spy.seen[-1] == (expected, -(-expected // a_round)) == (expected, len(spy.seen))
    assert [total for total, _ in made] == [scheduler.last_epoch for _, scheduler in made]
    assert set(each_batch.seen) == {len(each_batch.seen)}


def test_updates_on_an_endless_stream():
    net, totals = plain_net(), []
    opt = sgd(net)
    schedule = tp.Schedule(lambda total: totals.append(total) or LambdaLR(opt, lambda _: 1))
    chain = step() ** learn(opt, accumulate=2) ** schedule ** tp.Mean() ** tp.Log("loss")
    train = tp.Epoch(chain, net, itertools.cycle(batches()))
    assert run(train, epochs=None, updates=6).steps("train/loss") == [12] and totals == [6]
    with pytest.raises(tp.PipelineError, match="not known here"):
        run(train, schedule, epochs=None, updates=6)


@given(st.sets(st.integers(1, 11), min_size=1, max_size=3), st.sampled_from([None, 4]), st.booleans())
def test_carrying_on_continues_the_pass_that_was_cut(cuts, length, through_state_dict):
    def build(seed):
        net = noisy_net(seed)
        feed = tp.Feed(samples(20), 4, shuffle=True, seed=0)
        train = tp.Epoch(step() ** learn(sgd(net), accumulate=2) ** where, net, feed, batches=length)
        return tp.Loop(tp.Every(1, train), tp.Every(2, tp.Epoch(MEAN_LOSS, net, batches(1))), progress=False), net

    where = Spy(lambda _: (tp.context().epoch, tp.context().batch))
    unbroken, expected = build(0)
    unbroken.run(updates=12)
    whole, where.seen = where.seen, []
    loop, net = build(0)
    for cut in sorted(cuts):
        loop.run(updates=cut), loop.run()
        if through_state_dict:
            state = loop.state_dict()
            loop, net = build(1)
            loop.load_state_dict(state)
    history = loop.run(updates=12)
    assert where.seen == whole
    assert_same_weights(net, expected)
    assert set(history.epochs("valid/loss")) == set(unbroken.history.epochs("valid/loss"))


@pytest.mark.parametrize("at", [6, 7, 8])
def test_a_run_with_updates_resumes_around_its_cut(at, tmp_path):
    def build(seed, tripwire, run_dir):
        net = noisy_net(seed)
        train = tp.Epoch(step() ** learn(sgd(net)) ** tripwire ** tp.Mean() ** tp.Log("loss"), net, batches(4))
        valid = tp.Epoch(tripwire**MEAN_LOSS, net, batches(1))
        return tp.Loop(train, valid, updates=6, run_dir=run_dir, progress=False), net

    assert_same_weights(*broken_and_unbroken(build, tmp_path, at))


def test_a_later_training_stage_takes_no_step_past_the_limit():
    net, spy = plain_net(), Spy(lambda _: tp.context().name)
    chain = step() ** learn(sgd(net)) ** spy
    loop = tp.Loop(*(tp.Epoch(chain, net, batches(2), name=name) for name in "ab"), progress=False)
    for updates, expected in ((1, "a"), (2, "aa"), (5, "aabba")):
        loop.run(updates=updates)
        assert "".join(spy.seen) == expected


def test_on_best_counts_a_value_once_its_branch_has_succeeded():
    def fail_once(value):
        if value == 3 and failures:
            raise failures.pop()

    chosen, failures = Spy(), [OSError()]
    on_best = tp.OnBest(tp.Split(fail_once, chosen), "max", 0.5)
    assert [on_best(value) for value in (math.nan, 1, 1.4, 2, 0)][1:] == [1, 1.4, 2, 0]
    with pytest.raises(OSError):
        on_best(3)
    on_best(3), on_best(3)
    assert chosen.seen == [1, 2, 3]


def test_on_main_does_not_run_in_a_check(tmp_path):
    epoch = values(1) ** tp.OnMain(lambda _: (tmp_path / "file").touch()) ** tp.Select("value")
    assert tp.check(epoch).findings == [] and not (tmp_path / "file").exists()
    run(epoch)
    assert (tmp_path / "file").exists()


def test_evaluating_in_the_middle_of_training_changes_nothing():
    def trained(look):
        net = noisy_net()
        return run(tp.Epoch(tp.Split(look(net), step() ** learn(sgd(net))), net, batches())), net

    state = Spy(lambda output: (output.loss.requires_grad, tp.context().training, torch.rand(()).ndim))
    history, net = trained(lambda net: tp.Evaluating(step() ** state) ** tp.Select("loss") ** tp.Log("clean"))
    assert_same_weights(net, trained(lambda net: tp.Pipeline())[1])
    assert set(state.seen) == {(False, False, 0)} and net.training
    assert history["train/clean"][0] == tp.Epoch(MEAN_LOSS, noisy_net(), batches()[:1]).run()["loss"]
    modes = Spy()
    run(tp.Epoch(step() ** learn(sgd(net)), net, batches()), tp.Evaluating(lambda _: net.training) ** modes)
    assert modes.seen == [False]


NET = plain_net()
TRAIN = tp.Epoch(step() ** learn(sgd(NET)), NET, batches())
REFUSED = {
    "AtEnd.*must start a stage": lambda: tp.Loop(TRAIN ** tp.AtEnd(print)),
    "AtStart.*must start a stage": lambda: tp.Epoch(tp.AtStart(print), NET, batches()),
    "named 'end'": lambda: tp.Loop(TRAIN, tp.AtEnd(values(1)), tp.AtEnd(values(2))),
    "last=True.*stage": lambda: tp.Epoch(tp.Every(2, print, last=True), NET, batches()),
    "never reached": lambda: tp.Loop(values(1), updates=3).run(),
    "Backward.*inside Evaluating": lambda: tp.Epoch(tp.Evaluating(TRAIN.pipeline), NET, batches()),
    "Epoch.*needs all processes": lambda: tp.Loop(tp.OnMain(TRAIN)),
    "Mean.*needs all processes": lambda: tp.Epoch(tp.OnMain(tp.Mean()), NET, batches()),
    "EarlyStop.*needs all processes": lambda: tp.Loop(TRAIN ** tp.OnMain(tp.EarlyStop(1))),
    "Lambda.*needs all": lambda: tp.Epoch(tp.OnMain(lambda _: tp.context().mean_over_ranks(1)), NET, [0]).run(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(tp.PipelineError, match=message):
        REFUSED[message]()
