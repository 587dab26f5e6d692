"""Windows, scalers, schedules and closures."""

import functools
import math
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

import torchpipe as tp
from tests.helpers import (
    Spy,
    assert_same_weights,
    batches,
    learn,
    plain_net,
    report,
    run,
    samples,
    sgd,
    step,
    values,
    without_generated_kernels,
)


def joined_step(x, y, reduction="mean"):
    net = plain_net().double()
    cross_entropy(net(x), y, reduction=reduction).backward()
    sgd(net).step()
    return net


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(sum), st.integers(0, 3), st.sampled_from(["mean", "sum"])
)
def test_any_split_into_micro_batches_gives_the_joined_gradient(sizes, spare, reduction):
    x, y = samples(sum(sizes))
    x, net = x.double(), plain_net().double()
    chain = tp.Step(nn.CrossEntropyLoss(reduction=reduction)) ** learn(sgd(net), accumulate=len(sizes) + spare)
    tp.Epoch(chain, net, zip(x.split(sizes), y.split(sizes))).run()
    assert_same_weights(net, joined_step(x, y, reduction), 1e-12)


def test_tokens_weigh_alike_and_a_window_of_none_makes_no_step():
    x, y = samples(800)
    x, net = x.double(), plain_net().double()
    y[2:200], y[400:] = -100, -100
    opt = sgd(net, weight_decay=0)
    updates = Spy(lambda _: tp.context().updates)
    chain = step() ** tp.Split(tp.Select(0) ** tp.StopOnNan() ** learn(opt, accumulate=2)[1:] ** updates, report())
    epoch = tp.Epoch(chain, net, tp.Feed((x, y), 200), size=lambda batch: (batch[1] != -100).sum())
    assert math.isfinite(epoch.run()["loss"])
    assert updates.seen == [0, 1, 1, 1]
    assert_same_weights(net, joined_step(x, y), 1e-12)


def test_the_short_last_window_of_a_stream_is_stepped_at_full_strength():
    net, gradients = plain_net(), []
    opt = sgd(net, lr=0.0)
    opt.register_step_pre_hook(lambda *_: gradients.append(net[0].weight.grad.clone()))
    tp.Epoch(step() ** learn(opt, accumulate=4), net, iter(batches(1) * 5)).run()
    assert len(gradients) == 2
    torch.testing.assert_close(*gradients)


def test_backward_returns_the_loss_divided_by_its_own_accumulate():
    net, batch = plain_net(), batches()[0]
    opt, loss = sgd(net), cross_entropy(net(batch[0]), batch[1])
    start = step() ** tp.Select(0) ** tp.ZeroGrad(opt)
    assert (start ** tp.Backward(torch.amp.GradScaler("cpu"), 4) ** tp.Optimize(opt))(net, batch) == loss / 4
    assert (start ** tp.Backward() ** tp.Optimize(opt, 4))(net, batch) == loss


def test_several_backwards_and_optimizers_in_one_update():
    x, y = samples(12)
    x, net = x.double(), plain_net().double()
    first, second = sgd(net[0]), sgd(net[2])
    half = tp.Select(0) ** (lambda loss: loss / 2) ** tp.Backward()
    chain = step() ** tp.ZeroGrad(net) ** tp.Split(half, half) ** tp.Optimize(first, 3) ** tp.Optimize(second)
    tp.Epoch(chain, net, tp.Feed((x, y), 5)).run()
    assert_same_weights(net, joined_step(x, y), 1e-12)


def test_two_updates_keep_their_own_windows():
    def train(chains):
        nets = nn.ModuleList([plain_net(0), plain_net(1)])
        opts = [sgd(net) for net in nets]
        losses = [tp.Step(forward=lambda m, b, i=i: cross_entropy(m[i](b[0]), b[1])) for i in (0, 1)]
        updates = [loss ** tp.Backward() ** tp.Optimize(opt, n) for loss, opt, n in zip(losses, opts, (2, 3))]
        for chain in chains(nets, opts, updates):
            tp.Epoch(chain, nets, batches(7)).run()
        return nets

    together = train(lambda nets, opts, updates: [tp.ZeroGrad(nets) ** tp.Split(*updates)])
    assert_same_weights(together, train(lambda nets, opts, ups: [tp.ZeroGrad(o) ** u for o, u in zip(opts, ups)]))


def test_a_scheduler_ticks_once_per_update_and_elsewhere_once_per_value():
    net = plain_net()
    opt = sgd(net)
    per_update, per_pass, per_round = (LambdaLR(opt, lambda _: 1) for _ in range(3))
    chain = step() ** learn(opt, accumulate=4) ** tp.Schedule(per_update) ** tp.Mean() ** tp.Schedule(per_pass)
    run(tp.Epoch(chain, net, batches(9)) ** tp.Schedule(per_round), epochs=2)
    assert [scheduler.last_epoch for scheduler in (per_update, per_pass, per_round)] == [6, 2, 2]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@given(st.integers(1, 7), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(2, 4))
def test_a_schedule_factory_hears_the_number_of_ticks_it_will_get(count, accumulate, every, rounds_apart, epochs):
    net, made = plain_net(), []
    opt = sgd(net)

    def factory(total):
        made.append((total, LambdaLR(opt, lambda _: 1)))
        return made[-1][1]

    first, second, third, fourth = (tp.Schedule(factory) for _ in range(4))
    chain = step() ** tp.Split(
        tp.Every(every, learn(opt, accumulate=accumulate) ** first), tp.Select(0) ** tp.Mean(2) ** second
    )
    run(tp.Every(rounds_apart, tp.Epoch(chain, net, batches(count)) ** third), fourth, epochs=epochs)
    assert len(made) == 4
    assert [total for total, _ in made] == [scheduler.last_epoch for _, scheduler in made]


def test_a_schedule_factory_needs_a_known_and_steady_total():
    net = plain_net()
    opt = sgd(net)
    chain = step() ** learn(opt) ** tp.Schedule(lambda total: LambdaLR(opt, lambda _: 1))
    for attempt in (
        lambda: run(tp.Epoch(chain, net, iter(batches()))),
        lambda: run(tp.Epoch(chain, net, batches()), epochs=None),
        lambda: tp.Epoch(chain, net, batches()).run(),
        lambda: chain(net, batches()[0]),
    ):
        with pytest.raises(tp.PipelineError, match="not known here"):
            attempt()
    loop = tp.Loop(tp.Epoch(chain, net, batches()), epochs=1, progress=False)
    loop.run()
    with pytest.raises(tp.PipelineError, match="made for 5 steps, and the run now plans 10"):
        loop.run(2)
    assert loop.epochs == 1


def test_a_plateau_scheduler_watches_a_summary():
    opt = sgd(plain_net(), 1.0)
    run(values(3, 4, 5, 1) ** tp.Select("value") ** tp.Schedule(ReduceLROnPlateau(opt, patience=1), True), epochs=4)
    assert opt.param_groups[0]["lr"] == pytest.approx(0.1)


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_applies_the_true_norm(fused):
    weight = nn.Linear(1, 1, bias=False)
    before = weight.weight.item()
    opt = torch.optim.SGD(weight.parameters(), 1.0, fused=fused)
    update = tp.ZeroGrad(opt) ** tp.Backward(torch.amp.GradScaler("cpu")) ** tp.GradNorm() ** tp.ClipGrad(1.0)
    chain = tp.Step(forward=lambda net, x: net(x).mean()) ** update ** tp.Optimize(opt, accumulate=4)
    assert tp.Epoch(chain, weight, [torch.full((1, 1), 10.0)] * 3).run() == {"grad_norm": pytest.approx(10)}
    assert before - weight.weight.item() == pytest.approx(1, abs=1e-5)


def test_clipping_by_value():
    net = plain_net()
    (step() ** tp.Select(0) ** tp.Backward() ** tp.ClipGrad(value=0.01))(net, batches()[0])
    assert max(parameter.grad.abs().max() for parameter in net.parameters()) == pytest.approx(0.01)


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_update_moves_nothing_and_is_counted(fused):
    def train(data, overflows):
        net = plain_net()
        opt = sgd(net, momentum=0.9, fused=fused)
        ema, counts = tp.EMA(net, 0.5), Spy(lambda _: (tp.context().updates, tp.context().skipped))
        spoil = tp.Lambda(lambda loss: loss * math.inf if tp.context().batch in overflows else loss)
        update = learn(opt, scaler=torch.amp.GradScaler("cpu"))[1:] ** tp.Schedule(ExponentialLR(opt, 0.5)) ** ema
        tp.Epoch(step() ** tp.Select(0) ** spoil**update**counts, net, data).run()
        return nn.ModuleList([net, ema.module]), counts.seen[-1]

    data = batches(6)
    spoilt, counts = train(data, {0, 4})
    assert counts == (4, 2)
    assert_same_weights(spoilt, train([*data[1:4], data[5]], ())[0], 1e-7)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_fused_adamw_with_clipping_and_mixed_precision(precision):
    def train(fused):
        net = plain_net()
        opt = torch.optim.AdamW(net.parameters(), 0.01, fused=fused)
        run(
            tp.Epoch(
                step(precision=precision) ** learn(opt)[:3] ** tp.ClipGrad(1.0) ** tp.Optimize(opt), net, batches()
            )
        )
        return net

    assert_same_weights(train(True), train(False), 1e-3)
    assert not torch.equal(train(True)[0].weight, plain_net()[0].weight)


def test_one_scaler_serves_two_updates_of_which_the_last_is_rare():
    nets, scaler = nn.ModuleList([plain_net(), plain_net()]), torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
    updates = [
        tp.Step(forward=lambda m, b, i=i: cross_entropy(m[i](b[0]), b[1])) ** learn(sgd(nets[i]), scaler=scaler)[1:]
        for i in (0, 1)
    ]
    tp.Epoch(tp.Split(updates[0], tp.Every(2, updates[1])), nets, batches(5)).run()
    assert scaler.get_scale() == 4 * 2**5


def test_extra_arguments_and_a_users_closure_go_to_step():
    class Noting(torch.optim.SGD):
        def step(self, *args, **kwargs):
            calls.append((args, kwargs))

    net, calls = plain_net(), []
    opt = Noting(net.parameters(), 0.1)
    (step() ** learn(opt)[:3] ** tp.Optimize(opt, 1, None, None, "extra", flag=True))(net, batches()[0])
    tp.Optimize(opt, closure=print)(None)
    assert calls == [(("extra",), {"flag": True}), ((print,), {})]


def test_a_nan_is_never_hidden():
    def train(guard):
        net = plain_net()
        spoil = tp.Lambda(lambda loss: loss * math.nan if tp.context().step == 3 else loss)
        chain = step() ** tp.Select(0) ** spoil ** tp.Log("loss") ** guard ** learn(sgd(net))[1:]
        with pytest.warns(tp.TorchpipeWarning, match="train/loss is nan at step 3") as caught:
            history = run(tp.Epoch(chain, net, batches(6)), epochs=2)
        assert len(caught) == 1
        return history, net

    with pytest.raises(tp.NonFiniteError, match="Update 3"), warnings.catch_warnings(action="ignore"):
        train(tp.Pipeline())
    history, net = train(tp.StopOnNan())
    assert len(history["train/loss"]) == 4 and "step 3" in history.stop_reason
    assert net[0].weight.isfinite().all()


def test_no_host_sync_per_batch(monkeypatch):
    monkeypatch.setattr("torchpipe.utils.devices.READ_WITHOUT_SYNC", set())

    class Syncs(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in {"item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__"}
            return func(*args, **kwargs or {})

    def syncs(count):
        net = plain_net()
        opt = sgd(net, momentum=0.9, fused=True)
        update = learn(opt)[:3] ** tp.GradNorm() ** tp.ClipGrad(1.0) ** tp.Optimize(opt, 3) ** tp.EMA(net, 0.9)
        more = tp.Select(0) ** tp.Split(tp.Log("now"), tp.Mean(5) ** tp.Log("recent"), tp.Std() ** tp.Log("spread"))
        more = tp.Split(more, tp.Select(0) ** tp.Max() ** tp.Log("worst"))
        epoch = tp.Epoch(step() ** tp.Split(update, report(), more), net, batches(count))
        with Syncs() as mode:
            epoch.run()
        return mode.count

    # Logged values are also read twice a second, so a slow machine adds a few.
    assert 0 < syncs(10) <= syncs(210) < 40


def test_a_schedule_factory_starts_over_in_a_new_loop_unless_the_rate_was_set():
    net = plain_net()
    opt = sgd(net, 0.1)
    rates = Spy(lambda _: opt.param_groups[0]["lr"])
    cosine = tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total))
    epoch = tp.Epoch(rates ** step() ** learn(opt) ** cosine, net, batches(2))
    run(epoch), run(epoch)
    opt.param_groups[0]["lr"] = 0.02
    run(epoch)
    assert rates.seen == pytest.approx([0.1, 0.05, 0.1, 0.05, 0.02, 0.01])


def test_ema_of_a_half_precision_model_does_not_stall():
    net = nn.Linear(1, 1).bfloat16()
    ema = tp.EMA(net, 0.999)
    nn.init.ones_(net.weight)  # before the first update, the average follows
    ema(None)
    nn.init.constant_(net.weight, 2)
    for _ in range(1000):
        ema(None)
    assert ema.module.weight.item() == pytest.approx(2 - 0.999**1000, abs=0.01)


def test_a_fixed_if_and_an_occasional_grad_norm_may_stand_inside_an_update():
    def train(*inside):
        net = plain_net()
        opt = sgd(net)
        return run(tp.Epoch(tp.Pipeline(step(), learn(opt)[:3], *inside, tp.Optimize(opt)), net, batches(6))), net

    history, net = train(tp.Every(3, tp.GradNorm()), tp.If(True, tp.ClipGrad(0.1)), tp.If(False, tp.ClipGrad(1e-9)))
    expected, clipped = train(tp.GradNorm(), tp.ClipGrad(0.1))
    assert history["train/grad_norm"] == expected["train/grad_norm"][2::3]
    assert_same_weights(net, clipped)


def test_a_step_inside_a_step_keeps_its_graph():
    inner, nets = step(), (plain_net(), plain_net())
    (tp.Step(forward=lambda net, batch: inner(net, batch)) ** learn(sgd(nets[0])))(nets[0], batches()[0])
    (step() ** learn(sgd(nets[1])))(nets[1], batches()[0])
    assert_same_weights(*nets)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("how", ["hook", "global hook", "on the instance", "on the class"])
def test_whatever_wraps_an_optimizers_step_is_called(how, compile):
    def wrapped(function):
        return functools.wraps(function)(lambda *args: calls.append(how) or function(*args))

    net, calls = plain_net(), []
    opt = sgd(net)
    wrappers = {
        "hook": lambda: opt.register_step_post_hook(lambda *_: calls.append(how)),
        "global hook": lambda: register_optimizer_step_pre_hook(lambda *_: calls.append(how)),
        "on the instance": lambda: mock.patch.object(opt, "step", wrapped(opt.step)),
        "on the class": lambda: mock.patch.object(type(opt), "step", wrapped(type(opt).step)),
    }
    with wrappers[how](), without_generated_kernels():
        tp.Epoch(step() ** learn(opt), net, batches(3), compile=compile).run()
    assert len(calls) == 3


def test_a_profiler_sees_the_optimizers_step():
    net = plain_net()
    with torch.autograd.profiler.profile() as profile:
        tp.Epoch(step() ** learn(sgd(net)), net, batches(3)).run()
    assert sum(event.name == "Optimizer.step#SGD.step" for event in profile.function_events) == 3


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("how", ["closure", "twice"])
def test_each_clipping_measures_the_gradients_that_it_gets(how, compile):
    def tenfold(value):
        for parameter in net.parameters():
            parameter.grad *= 10
        return value

    net, expected = plain_net(), plain_net()
    opt, clip = sgd(net), tp.ClipGrad(0.01)
    chain = learn(opt, clip, closure=True) if how == "closure" else learn(opt, clip, tenfold, clip)
    with without_generated_kernels():
        tp.Epoch(step() ** chain, net, batches(), compile=compile).run()
    for x, y in batches():
        expected.zero_grad()
        torch.nn.functional.cross_entropy(expected(x), y).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.01)
        sgd(expected).step()
    assert_same_weights(net, expected, 1e-6)
