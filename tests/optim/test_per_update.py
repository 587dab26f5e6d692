"""tp.PerUpdate, and the other members of an update, against hand-written loops."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torchpipe as tp
from tests.core.operators import broken_and_unbroken
from tests.helpers import Spy, assert_same_weights, batches, learn, plain_net, run, samples, sgd, step, values


def add_noise(parameters):
    for parameter in parameters:
        parameter.grad += 0.1 * torch.randn_like(parameter)


def clamp(parameters):
    for parameter in parameters:
        parameter.clamp_(-0.2, 0.2)


@given(st.integers(1, 7), st.sampled_from([1, 2, 4]), st.booleans(), st.booleans())
def test_it_equals_the_hand_written_loop(count, accumulate, scaled, direct):
    data, expected = batches(count), plain_net()
    opt = sgd(expected)
    for number, start in enumerate(range(0, count, accumulate), 1):
        window = data[start : start + accumulate]
        opt.zero_grad()
        for x, y in window:
            (cross_entropy(expected(x), y) / len(window)).backward()
        add_noise(expected.parameters())
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        opt.step()
        if number % 2 == 0:
            with torch.no_grad():
                clamp(expected.parameters())
    net = plain_net()
    opt = sgd(net)
    optimize = tp.Optimize(opt, accumulate, scaler=torch.amp.GradScaler("cpu", enabled=scaled))
    update = learn(opt)[:3] ** tp.PerUpdate(add_noise) ** tp.ClipGrad(0.5) ** optimize
    chain = step() ** update ** tp.PerUpdate(tp.Every(2, clamp))
    if direct:
        [chain(net, batch) for batch in data], chain.finish()
    else:
        tp.Epoch(chain, net, data).run()
    assert_same_weights(net, expected, 1e-6 if count % accumulate == 3 else 0)


def test_which_parameters_it_gets_and_when():
    net = plain_net()
    first, second = sgd(net[0]), sgd(net[2])
    spies = [Spy(lambda got: (len(got), tp.context().size, torch.is_grad_enabled())) for _ in range(3)]
    before, between, after = map(tp.PerUpdate, spies)
    spoil = tp.Lambda(lambda loss: loss * math.inf if tp.context().batch == 1 else loss)
    backward = tp.Select(0) ** spoil ** tp.ZeroGrad(net) ** tp.Backward(torch.amp.GradScaler("cpu"))
    passed = Spy(lambda loss: loss.ndim)
    update = backward**before ** tp.Optimize(first) ** between ** tp.Optimize(second) ** after**passed
    tp.Epoch(step() ** update, net, batches(3)).run()
    assert [spy.seen for spy in spies] == [[(4, 1, False)] * 3, [(2, 1, False)] * 3, [(4, 1, False)] * 2]
    assert passed.seen == [0] * 3


def test_counters_inside_count_updates_and_resume(tmp_path):
    def build(seed, tripwire, run_dir):
        net = plain_net(seed)
        opt = sgd(net)
        size = (lambda parameters: parameters[0].norm()) ** tp.Mean() ** tp.Log("size")
        update = learn(opt)[:3] ** tp.PerUpdate(tp.Every(2, tp.GradNorm())) ** tp.Optimize(opt, 2) ** tp.PerUpdate(size)
        train = tp.Epoch(step() ** update**tripwire, net, batches())
        loops.append(tp.Loop(train, epochs=2, run_dir=run_dir, progress=False))
        return loops[-1], net

    loops = []
    assert_same_weights(*broken_and_unbroken(build, tmp_path, 3))
    assert loops[0].history.steps("train/grad_norm") == [3, 6, 10]
    assert len(loops[0].history["train/size"]) == 2


@pytest.mark.parametrize(
    ("inside", "accumulate", "shown", "times"),
    [
        (tp.Every(4, tp.GradNorm()), 1, "every 4 batches", 6),
        (tp.Every(4, tp.GradNorm()), 3, "every 12 batches", 2),
        (tp.PerUpdate(tp.Every(4, tp.GradNorm())), 3, "every 4 updates", 2),
        (tp.GradNorm(), 3, "per update", 8),
    ],
)
def test_every_says_what_it_counts(inside, accumulate, shown, times):
    net = plain_net()
    opt = sgd(net)
    chain = step() ** learn(opt)[:3] ** inside ** tp.Optimize(opt, accumulate)
    assert next(line for line in str(chain).splitlines() if "GradNorm" in line).endswith(shown)
    assert len(run(tp.Epoch(chain, net, batches(24)))["train/grad_norm"]) == times


def test_divergence_found_in_the_gradients_stays_away_from_the_weights():
    net = plain_net()
    opt = sgd(net)
    guard = tp.PerUpdate((lambda parameters: [p.grad for p in parameters]) ** tp.StopOnNan())
    chain = step() ** tp.Select(0) ** (lambda loss: loss * math.nan) ** learn(opt)[1:3] ** guard ** tp.Optimize(opt)
    assert "StopOnNan" in run(tp.Epoch(chain, net, batches())).stop_reason
    assert_same_weights(net, plain_net())


class Noise(tp.PerUpdate):
    works_on = "gradients"
    op = staticmethod(add_noise)


NET = plain_net()
OPT, LBFGS = sgd(NET), torch.optim.LBFGS(NET.parameters(), max_iter=2)
REFUSED = {
    "is in no update": lambda: step() ** tp.PerUpdate(clamp) ** learn(OPT),
    r"tp.PerUpdate\(tp.Every": lambda: step() ** learn(OPT) ** tp.Every(2, tp.PerUpdate(clamp)),
    "in no update.*after Optimize": lambda: step() ** learn(OPT) ** tp.Mean() ** tp.PerUpdate(clamp),
    "ClipGrad.*inside PerUpdate": lambda: step() ** learn(OPT) ** tp.PerUpdate(tp.ClipGrad(1.0)),
    "EMA.*inside PerUpdate": lambda: step() ** learn(OPT) ** tp.PerUpdate(tp.Every(2, tp.EMA(NET, 0.5))),
    "closure.*makes anew": lambda: step() ** learn(LBFGS)[:3] ** tp.PerUpdate(add_noise) ** tp.Optimize(LBFGS),
    "Noise.*between Backward and Optimize": lambda: step() ** learn(OPT) ** Noise(),
    "nothing to give the parameters to": lambda: step() ** learn(OPT) ** tp.PerUpdate(),
    "rate=.*optimizer=": lambda: tp.Schedule(rate=abs),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(tp.PipelineError, match=message):
        tp.Epoch(REFUSED[message](), NET, batches())


def test_after_a_closure_it_runs_once_a_step():
    spy = Spy(len)
    tp.Epoch(step() ** learn(LBFGS) ** tp.PerUpdate(spy), NET, batches(3)).run()
    assert spy.seen == [4] * 3


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 1))
def test_several_losses_through_to_all_give_the_joined_gradient(sizes, spare):
    def losses(net, batch):
        output = net(batch[0])
        return cross_entropy(output, batch[1]), output.square().mean(), output.mean()

    x, y = samples(sum(sizes))
    x, net, expected = x.double(), plain_net().double(), plain_net().double()
    opt = sgd(net)
    chain = (
        tp.Step(forward=losses) ** tp.ZeroGrad(opt) ** tp.ToAll(tp.Backward()) ** tp.Optimize(opt, len(sizes) + spare)
    )
    tp.Epoch(chain, net, list(zip(x.split(sizes), y.split(sizes)))).run()
    sum(losses(expected, (x, y))).backward()
    sgd(expected).step()
    assert_same_weights(net, expected, 1e-12)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_reentrant_checkpointing_with_two_updates(accumulate):
    def trained(reentrant):
        def score(nets, batch):
            hidden = checkpoint(nets[0][1:], nets[0][0](batch[0]), use_reentrant=reentrant)
            return nets[1](hidden).square().mean()

        nets = nn.ModuleList([plain_net(), nn.Linear(3, 1)])
        updates = [tp.Step(forward=score) ** learn(sgd(net), accumulate=accumulate)[1:] for net in nets]
        tp.Epoch(tp.Split(*updates), nets, batches(4)).run()
        return nets

    assert_same_weights(trained(True), trained(False))


def test_an_update_may_be_repeated_within_a_batch():
    def trained(wrap, data):
        net = plain_net()
        opt = sgd(net)
        update = learn(opt)[:3] ** tp.ClipGrad(0.1) ** tp.Optimize(opt, 2, scaler=torch.amp.GradScaler("cpu"))
        tp.Epoch(wrap(step() ** update ** tp.Schedule(torch.optim.lr_scheduler.StepLR(opt, 1, 0.5))), net, data).run()
        return net

    thrice = [batch for batch in batches(3) for _ in range(3)]
    assert_same_weights(trained(lambda chain: tp.Repeat(3, chain), batches(3)), trained(lambda chain: chain, thrice))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_create_graph_lets_an_optimizer_differentiate_the_gradients():
    class Newton(torch.optim.SGD):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            (curvature,) = torch.autograd.grad(weight.grad.sum(), weight)
            weight.data -= weight.grad.data / curvature

    net = nn.Linear(1, 1, bias=False)
    opt = Newton(net.parameters())
    chain = tp.Step(nn.MSELoss()) ** learn(opt)[:2] ** tp.Backward(create_graph=True) ** tp.Optimize(opt)
    chain(net, (torch.tensor([[2.0]]), torch.tensor([[6.0]])))
    assert net.weight.item() == pytest.approx(3)


def test_a_rate_function_keeps_the_groups_ratios_in_a_new_loop_and_after_a_resume(tmp_path):
    def build(seed, tripwire, run_dir, opt=None):
        net = plain_net(seed)
        opt = opt or torch.optim.SGD([{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.5}], 2.0)
        rates = tp.Lambda(lambda _: {"a": opt.param_groups[0]["lr"], "b": opt.param_groups[1]["lr"]}) ** tp.Log("lr")
        schedule = tp.Schedule(rate=lambda tick: tick * (4 - tick) / 8, optimizer=opt)
        chain = tp.Split(rates) ** step() ** learn(opt, accumulate=2) ** schedule**tripwire
        loops.append(tp.Loop(tp.Epoch(chain, net, batches(4)), epochs=2, run_dir=run_dir, progress=False))
        return loops[-1], net

    loops = []
    assert_same_weights(*broken_and_unbroken(build, tmp_path, 3))
    for history in (loops[0].history, tp.Loop(*loops[0].stages, epochs=2, progress=False).run()):
        assert history["train/lr/a"][::2] == [0, 3 / 8, 4 / 8, 3 / 8]
        assert history["train/lr/b"] == [rate / 4 for rate in history["train/lr/a"]]


@pytest.mark.parametrize("in_epochs", [True, False])
def test_timms_schedulers_tick_as_in_its_own_script(in_epochs, tmp_path):
    from timm.scheduler import CosineLRScheduler

    def parts(seed):
        net = plain_net(seed)
        opt = sgd(net)
        return net, opt, CosineLRScheduler(opt, 3 if in_epochs else 15, warmup_t=1, t_in_epochs=in_epochs)

    def build(seed, tripwire, run_dir):
        net, opt, scheduler = parts(seed)
        schedule = tp.Schedule(scheduler)
        train = tp.Epoch(step() ** learn(opt) ** tp.If(not in_epochs, schedule) ** tripwire, net, batches())
        return tp.Loop(train ** tp.If(in_epochs, schedule), epochs=3, run_dir=run_dir, progress=False), net

    expected, opt, scheduler = parts(0)
    for epoch in range(3):
        for number, (x, y) in enumerate(batches(), 1):
            opt.zero_grad()
            cross_entropy(expected(x), y).backward()
            opt.step()
            scheduler.step_update(5 * epoch + number)
        scheduler.step(epoch + 1)
    assert_same_weights(broken_and_unbroken(build, tmp_path, 7)[0], expected)


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_plateau_scheduler_gets_the_value():
    from timm.scheduler import PlateauLRScheduler

    opt = sgd(plain_net(), 1.0)
    plateau = PlateauLRScheduler(opt, patience_t=1, mode="min")
    with pytest.raises(tp.PipelineError, match="use_data=True"):
        tp.Loop(values(1) ** tp.Schedule(plateau))
    run(values(3, 4, 5, 1) ** tp.Select("value") ** tp.Schedule(plateau, use_data=True), epochs=4)
    assert opt.param_groups[0]["lr"] == pytest.approx(0.1)
