"""A script that is edited between two launches: reported without ``allow_changes``, and followed with it."""

import contextlib
import copy
import signal

import pytest
import pytorch_optimizer
import timm.scheduler
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp
from tests.helpers import Spy, assert_same_weights, plain_net, samples, sgd, step
from tests.state.launches import BATCHES, Launches, training
from tests.state.test_changing import thawing

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def script(seed, *, kind=torch.optim.AdamW, schedule=None, after=(), stages=(), data=None, accumulate=1, **settings):
    """Gives the model, its optimizer and the rate of each step. ``after`` and ``stages`` are functions of the model."""
    net = plain_net(seed)
    groups = settings.pop("groups", nn.Module.parameters)
    optimizer = kind(groups(net), **{"lr": 0.05, **settings})
    rates = []
    operators = [*([schedule(optimizer)] if schedule else []), *(make(net) for make in after)]
    note = tp.PerUpdate(lambda _: rates.append(float(optimizer.param_groups[0]["lr"])))
    train = training(net, optimizer, note, *operators, data=data and data(), accumulate=accumulate)
    return (net, optimizer, rates), train, *(make(net) for make in stages)


@pytest.fixture
def launches(tmp_path):
    return Launches(script, tmp_path)


def ready(kind, *args, **kwargs):
    return lambda optimizer: tp.Schedule(kind(optimizer, *args, **kwargs))


def cosine_of_total(optimizer):
    return tp.Schedule(lambda total: lr_scheduler.CosineAnnealingLR(optimizer, total))


def warm_cosine(length, warm=2):
    def make(optimizer):
        parts = (
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=warm),
            lr_scheduler.CosineAnnealingLR(optimizer, length),
        )
        return tp.Schedule(lr_scheduler.SequentialLR(optimizer, list(parts), [warm]))

    return make


def by_hand(gamma):
    def make(optimizer):
        scheduler = lr_scheduler.ExponentialLR(optimizer, gamma)
        return tp.Split(lambda _: scheduler.step())

    return make


def falling(slope):
    return lambda optimizer: tp.Schedule(rate=lambda tick: 0.05 - slope * tick, optimizer=optimizer)


def stop(patience, kind=tp.EarlyStop):
    """No gain is this large."""
    return lambda net: tp.Select("train/loss") ** kind(patience, delta=99)


def feed(count=8 * BATCHES, batch_size=8):
    return lambda: tp.Feed(samples(count), batch_size)


def adam_steps(optimizer):
    return {int(state["step"]) for state in optimizer.state.values()}


cosine = lr_scheduler.CosineAnnealingLR
REFUSED = {
    r"train/optimizer has lr=0.01 \(was 0.05\)": ({}, {"lr": 0.01}),
    r"betas=\(0.5, 0.9\)": ({}, {"betas": (0.5, 0.9)}),
    "lr=0.2 .* in group 1": tuple(
        {"groups": lambda net, lr=lr: [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": lr}]}
        for lr in (0.1, 0.2)
    ),
    r"train/scheduler has T_max=24 \(was 12\)": (
        {"schedule": ready(cosine, 12)},
        {"schedule": ready(cosine, 24)},
    ),
    "CosineAnnealingLR#2.T_max=20": ({"schedule": warm_cosine(10)}, {"schedule": warm_cosine(20)}),
    "milestones=.3, 9": tuple({"schedule": ready(lr_scheduler.MultiStepLR, [3, n])} for n in (8, 9)),
    "gamma=0.5": ({"schedule": by_hand(0.9)}, {"schedule": by_hand(0.5)}),
    "EMA has decay=0.9": tuple({"after": [lambda net, d=d: tp.EMA(net, d)]} for d in (0.5, 0.9)),
    r"batch_size=4 \(was 8\)": ({"data": feed()}, {"data": feed(batch_size=4)}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_edit_is_refused_and_the_run_is_left_as_it_was(launches, message):
    before, after = REFUSED[message]
    launches.run(epochs=1, **before)
    launches.refused(message, epochs=2, **after)
    assert launches.run(epochs=2, **before)[2] == launches.run(folder="whole", epochs=2, **before)[2][BATCHES:]


FREE = {
    "EarlyStop has patience=9": ({"stages": [stop(5)]}, {"stages": [stop(9)]}),
    "StopAfter has seconds=900": tuple({"stages": [lambda _, n=n: tp.StopAfter(n)]} for n in (800, 900)),
    "dropout=0.5": (
        {"hparams": {"dropout": 0.1, "a": 1, "same": float("nan"), "object": object()}},
        {"hparams": {"dropout": 0.5, "b": 1, "same": float("nan"), "object": object()}},
    ),
}


@pytest.mark.parametrize("change", FREE)
def test_an_edit_that_leaves_training_as_it_was_is_only_recorded(launches, change, tmp_path):
    before, after = FREE[change]
    launches.run(epochs=1, **before)
    launches.run(epochs=2, **after)
    record = (tmp_path / "run" / "run.json").read_text()
    assert launches.steps[0] == BATCHES and change in record and "same=" not in record


def test_an_edit_that_was_refused_can_be_allowed_later(launches):
    launches.run(epochs=1)
    launches.refused("lr=0.01", epochs=2, lr=0.01)
    launches.run(epochs=2)
    assert launches.edited("take effect.*lr=0.01", lr=0.01)[2] == [0.01] * BATCHES


class Limit(tp.Operation):
    def __init__(self, limit):
        self.most = limit

    def forward(self, data):
        return data

    def state_dict(self):
        return {"most": self.most}

    def load_state_dict(self, state):
        self.most = state["most"]


def test_an_argument_that_an_operator_keeps_in_its_state(launches):
    launches.run(epochs=1, after=[lambda _: Limit(3)])
    limit = Limit(4)
    launches.refused("train/Limit has most=4", after=[lambda _: limit])
    launches.edited("train/Limit has most=4", after=[lambda _: limit])
    assert limit.most == 4


@pytest.mark.parametrize("schedule", [ready(cosine, BATCHES), warm_cosine(2)])
def test_a_run_that_is_extended_past_its_cosine_is_refused(launches, schedule):
    launches.run(epochs=1, schedule=schedule)
    with pytest.raises(tp.PipelineError, match=r"ends after 4 steps.*allow_changes=True"):
        launches.run(epochs=2, schedule=schedule)
    launches.run(epochs=2, schedule=schedule, allow_changes=True)
    assert len(launches.steps) == BATCHES


def test_the_same_objects_in_a_new_loop_are_no_edit(tmp_path):
    net = plain_net()
    optimizer = sgd(net, momentum=0.9)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    stage = training(net, optimizer) ** tp.Select("loss") ** tp.Schedule(plateau, use_data=True)
    for epochs in 2, 3:
        tp.Loop(
            stage, epochs=epochs, run_dir=tp.RunDir(tmp_path, resume=True, allow_changes=True), progress=False
        ).run()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001)


SCHEDULES = {
    "rate": ({}, {"lr": 0.01}),
    "rate under a cosine": ({"schedule": warm_cosine(10)}, {"schedule": warm_cosine(10), "lr": 0.01}),
    "longer cosine": ({"schedule": ready(cosine, 12)}, {"schedule": ready(cosine, 24)}),
    "longer warm-up": ({"schedule": warm_cosine(10)}, {"schedule": warm_cosine(10, warm=8)}),
    "more epochs": ({"schedule": cosine_of_total, "epochs": 2}, {"schedule": cosine_of_total}),
    "added": ({}, {"schedule": cosine_of_total}),
    "removed": ({"schedule": ready(lr_scheduler.OneCycleLR, 0.5, total_steps=12)}, {}),
    "another": ({"schedule": cosine_of_total}, {"schedule": ready(lr_scheduler.OneCycleLR, 0.5, total_steps=12)}),
    "another factory": (
        {"schedule": cosine_of_total},
        {"schedule": lambda optimizer: tp.Schedule(lambda total: lr_scheduler.PolynomialLR(optimizer, total))},
    ),
    "lambda": tuple({"schedule": ready(lr_scheduler.LambdaLR, f)} for f in (lambda t: 0.9**t, lambda t: 0.7**t)),
    "function": ({"schedule": falling(0.001)}, {"schedule": falling(0.002)}),
    "by hand": ({"schedule": by_hand(0.9)}, {"schedule": by_hand(0.5)}),
    "timm": tuple({"schedule": ready(timm.scheduler.CosineLRScheduler, n, t_in_epochs=False)} for n in (12, 20)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rates_become_those_that_the_edited_script_has_from_the_start(launches, name):
    before, after = SCHEDULES[name]
    _, whole, expected = launches.run(folder="whole", **after)
    launches.run(crash_at=6, **before)
    *_, first = launches.edited("take effect", crash_at=9, **after)
    _, optimizer, second = launches.run(8, allow_changes=True, **after)  # an ordinary resume
    assert first + second == expected[6:] and adam_steps(optimizer) == {12}
    assert optimizer.state_dict()["param_groups"] == whole.state_dict()["param_groups"]


def test_new_settings_meet_the_old_moments_as_in_a_plain_loop(launches):
    launches.run(crash_at=6, data=feed())
    launches.edited("lr=0.01.*weight_decay=0.3", crash_at=9, data=feed(), lr=0.01, weight_decay=0.3)
    net, *_ = launches.run(8, data=feed(), lr=0.01, weight_decay=0.3)

    expected = plain_net()
    optimizer = torch.optim.AdamW(expected.parameters(), 0.05)
    for number, (inputs, targets) in enumerate(list(feed()()) * 3):
        if number == 6:
            optimizer.param_groups[0].update(lr=0.01, weight_decay=0.3)
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(inputs), targets).backward()
        optimizer.step()
    assert_same_weights(net, expected)


def test_a_plateau_keeps_its_count_and_its_cuts(tmp_path):
    def build(seed, lr=0.1, patience=0):
        net = plain_net(seed)
        optimizer = sgd(net, lr)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)
        return plateau, training(net, optimizer), tp.Lambda(lambda _: 1.0) ** tp.Schedule(plateau, use_data=True)

    launches = Launches(build, tmp_path)
    launches.run()  # cut twice
    launches.edited("lr=0.4.*patience=5", epochs=4, lr=0.4, patience=5)
    plateau = launches.run(epochs=5, lr=0.4, patience=5)
    assert (plateau.optimizer.param_groups[0]["lr"], plateau.patience, plateau.num_bad_epochs) == (0.1, 5, 2)


def test_a_group_that_the_run_added_follows_an_edited_schedule(tmp_path):
    def build(seed, length):
        _, train, thaw = thawing(seed, lambda optimizer: cosine(optimizer, length))
        return train.find(tp.Optimize)[0].optimizer, train, thaw

    launches = Launches(build, tmp_path)
    launches.run(crash_at=6, length=12)
    optimizer = launches.edited("T_max=24", length=24)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.025, 0.005])


@pytest.mark.parametrize(("crash_at", "batch_size", "ticks"), [(4, 4, 20), (4, 16, 8), (6, 4, 18), (5, 16, 9)])
def test_a_made_schedule_still_ends_with_the_run_after_a_change_of_batch_size(launches, crash_at, batch_size, ticks):
    launches.run(crash_at=crash_at, schedule=cosine_of_total, data=feed())
    edits = {"schedule": cosine_of_total, "data": feed(batch_size=batch_size)}
    launches.edited(f"made for {ticks} steps", crash_at=crash_at + 1, **edits)
    _, optimizer, _ = launches.run(**edits)
    assert adam_steps(optimizer) == {ticks} and optimizer.param_groups[0]["lr"] == pytest.approx(0)


def test_half_the_batch_and_twice_the_accumulation(launches):
    expected, *_ = launches.run(folder="whole", data=feed())
    launches.run(crash_at=6, data=feed())
    net, *_ = launches.edited(r"is now update\(accumulate=2\).*batch_size=4", data=feed(batch_size=4), accumulate=2)
    assert_same_weights(net, expected, 1e-5)


def test_a_window_of_another_length_is_dropped(launches):
    net, *_ = launches.run(crash_at=3, data=feed(), kind=torch.optim.SGD, accumulate=2)
    expected = copy.deepcopy(net)
    net, *_ = launches.edited("gradients.*dropped", epochs=1, data=feed(), kind=torch.optim.SGD, accumulate=4)
    inputs, targets = list(feed()())[3]
    expected.zero_grad()
    nn.functional.cross_entropy(expected(inputs), targets).backward()
    sgd(expected, 0.05).step()
    assert_same_weights(net, expected, 1e-6)


def rows(kind, count, batch_size=8):
    return lambda: kind(TensorDataset(*samples(count)), batch_size)


@pytest.mark.parametrize("kind", [tp.Feed, DataLoader])
@pytest.mark.parametrize("crash_at", [5, 7])
def test_other_data_starts_its_pass_over(launches, kind, crash_at):
    launches.run(crash_at=crash_at, data=rows(tp.Feed, 32), accumulate=2)
    losses = Spy(torch.Tensor.item)
    edits = {"data": rows(kind, 24), "accumulate": 2, "after": [lambda _: losses]}
    _, optimizer, _ = launches.edited("train has other data, and starts its pass over", **edits)
    assert len(losses.seen) == 6 and adam_steps(optimizer) == {crash_at // 2 + 4}
    assert launches.loop.history["train/loss"][1] == pytest.approx(sum(losses.seen[:3]) / 3)
    launches.run(epochs=4, **edits)


@pytest.mark.parametrize("kind", [tp.Feed, DataLoader])
def test_another_batch_size_in_the_middle_of_a_pass_skips_no_sample(launches, kind):
    launches.run(crash_at=1, data=rows(kind, 32))
    seen = Spy(lambda _: tp.context().sample[0])
    launches.edited("batch_size=5", epochs=1, data=rows(kind, 32, 5), after=[lambda _: seen])
    assert torch.equal(torch.cat(seen.seen)[-24:], samples(32)[0][8:])


def test_operators_come_and_go_and_the_others_carry_on(launches):
    def ema(net):
        averages.append(tp.EMA(net, 1.0))
        return averages[-1]

    averages, every = [], Spy(lambda _: tp.context().step)
    net, *_ = launches.run(crash_at=6, after=[lambda _: tp.Every(5, every), lambda _: Limit(1)], stages=[stop(2)])
    expected = copy.deepcopy(net)
    edits = {"after": [ema, lambda _: tp.Every(4, every)], "stages": [stop(2)], "epochs": 9}
    launches.edited(r"Every\(5\) is now Every\(4\); train/Limit is gone; train/EMA is new", **edits)
    assert_same_weights(averages[0].module, expected)  # and not the weights that the script built
    assert every.seen == [4, 7, 11] and len(launches.loop.history["train/loss"]) == 3


def test_an_average_carries_on_when_an_epoch_begins_to_evaluate_it(tmp_path):
    def build(seed, validates):
        net = plain_net(seed)
        ema = tp.EMA(net, 0.5)
        return ema.module, training(net, sgd(net), ema), *[tp.Epoch(step(), ema.module, feed()())] * validates

    launches = Launches(build, tmp_path)
    expected = launches.run(folder="whole", validates=False)
    launches.run(crash_at=6, validates=False)
    assert_same_weights(launches.edited("valid/Epoch is new", validates=True), expected)


class Second(tp.EarlyStop):
    pass


def test_an_ambiguous_match_is_refused_and_a_class_of_its_own_settles_it(launches):
    launches.run(epochs=1, stages=[stop(5)])
    with pytest.raises(tp.CheckpointError, match=r"1 of EarlyStop and this Loop has 2.*a class of its own"):
        launches.run(3, allow_changes=True, stages=[stop(5), stop(7)])
    assert_same_weights(launches.result[0], plain_net(3))
    launches.edited("Second is new", stages=[stop(7, Second), stop(5)])


def test_neighbours_tell_which_of_two_has_gone(launches):
    first, second = (lambda _, n=n: Limit(n) for n in (1, 2))
    launches.run(epochs=1, after=[first, lambda _: Spy(), second])
    limit = Limit(3)
    launches.edited("Limit is gone", after=[lambda _: Spy(), lambda _: limit])
    assert limit.most == 2


@pytest.mark.parametrize("stages", [[stop(9)], []])
def test_a_run_carries_on_past_the_stop_of_an_operator_that_is_edited(launches, stages):
    launches.run(epochs=4, stages=[stop(1)])
    launches.edited("lr=0.01", epochs=4, stages=[stop(1)], lr=0.01)
    assert launches.loop.history.stop_reason and not launches.steps
    if stages:
        launches.run(epochs=4, stages=stages, lr=0.01)
    else:
        launches.edited("EarlyStop is gone", epochs=4, lr=0.01)
    assert launches.loop.history.stop_reason is None and len(launches.steps) == 2 * BATCHES


@pytest.mark.parametrize(("names", "expected"), [("abc", "cabc"), ("xabc", "cxabc"), ("bc", "cbc"), ("a", "a")])
def test_the_round_goes_on_at_the_same_stage(tmp_path, names, expected):
    def run(names, epochs, interrupts=""):
        def chain(name):
            return tp.Lambda(lambda _: ran.append(name) or (name == interrupts and signal.raise_signal(signal.SIGINT)))

        def stage(name):
            return tp.Epoch(chain(name), nn.Identity(), [0], name=name)

        run_dir = tp.RunDir(tmp_path, resume=True, allow_changes=True)
        tp.Loop(*map(stage, names), epochs=epochs, run_dir=run_dir, progress=False).run()

    ran = []
    with pytest.raises(KeyboardInterrupt):
        run("abc", 2, interrupts="b")
    ran.clear()
    with contextlib.nullcontext() if names == "abc" else pytest.warns(tp.TorchpipeWarning, match="Epoch is"):
        run(names, 2)
    assert "".join(ran) == expected


def test_parameters_keep_their_moments_in_other_groups(launches):
    _, before, _ = launches.run(epochs=1, groups=lambda net: [net[2].bias, net[0].bias, net[0].weight])
    expected = [before.state[parameter]["exp_avg"] for parameter in before.param_groups[0]["params"]]
    edits = {"groups": lambda net: [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.2}]}
    with pytest.raises(tp.CheckpointError, match=r"other parameters or groups.*allow_changes=True"):
        launches.run(**edits)
    net, optimizer, _ = launches.edited("other parameters or groups", epochs=1, **edits)
    torch.testing.assert_close(
        [optimizer.state[p]["exp_avg"] for p in (net[2].bias, net[0].bias, net[0].weight)], expected
    )
    assert net[2].weight not in optimizer.state and [group["lr"] for group in optimizer.param_groups] == [0.05, 0.2]
    assert adam_steps(launches.run(epochs=2, **edits)[1]) == {4, 8}


def test_another_optimizer_starts_afresh_unless_it_has_copied_the_weights(launches):
    launches.run(crash_at=5, kind=torch.optim.SGD, accumulate=2, schedule=cosine_of_total)

    def lookahead(parameters, lr):
        return pytorch_optimizer.Lookahead(torch.optim.SGD(parameters, lr))

    with pytest.raises(tp.CheckpointError, match="untrained weights"):
        launches.run(kind=lookahead, accumulate=2, allow_changes=True)
    _, optimizer, rates = launches.edited("AdamW here, and SGD", accumulate=2, schedule=cosine_of_total)
    assert adam_steps(optimizer) == {4} and rates[0] == pytest.approx(0.05 * 0.75)


def test_a_warning_that_is_an_error_changes_nothing(launches):
    launches.run(epochs=1)
    with pytest.raises(tp.TorchpipeWarning):
        launches.run(3, allow_changes=True, lr=0.01, schedule=cosine_of_total)
    net, optimizer, _ = launches.result
    assert_same_weights(net, plain_net(3))
    assert not optimizer.state
