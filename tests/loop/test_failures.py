"""A run that goes wrong keeps its work, and says why."""

import copy
import json
import math
import os
import pickle
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, noisy_net, plain_net, report, run, samples, sgd, step, update

BAD = 21  # in batch 5 of 4 samples each


class Root(nn.Module):
    def forward(self, x):
        return (x + 10).sqrt()


def spoiled(value=math.nan, count=40):
    x, y = samples(count)
    x[BAD, 3] = value
    return x, y


def whole_state(net, optimizer, ema):
    return copy.deepcopy((net.state_dict(), optimizer.state_dict()["state"], ema.module.state_dict()))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("verdict", ["on the host", "on the device"])
def test_a_nan_reaches_no_weight_buffer_moment_average_or_file(tmp_path, monkeypatch, accumulate, verdict):
    if verdict == "on the device":
        monkeypatch.setattr("torchpipe.utils.devices.READ_WITHOUT_SYNC", set())

    def build(data):
        net = noisy_net()
        optimizer, ema = torch.optim.AdamW(net.parameters(), 0.1, fused=True), tp.EMA(net, 0.5)
        chain = step() ** learn(optimizer, tp.ClipGrad(1.0), accumulate=accumulate) ** ema
        return (net, optimizer, ema), tp.Epoch(chain, net, tp.Feed(data, 4))

    good = 5 // accumulate
    parts, epoch = build(tuple(each[: 4 * good * accumulate] for each in spoiled()))
    run(epoch)
    expected = whole_state(*parts)
    parts, epoch = build(spoiled())
    with pytest.raises(
        tp.NonFiniteError, match=rf"Update {good} .*Sample {BAD} .*inputs\[3\] is nan.*layer '0'"
    ) as raised:
        run(epoch, run_dir=tp.RunDir(tmp_path / "run", every=3, keep=9, source=False))
    torch.testing.assert_close(whole_state(*parts), expected, rtol=0, atol=0)
    found = pickle.loads(pickle.dumps(raised.value)).explanation
    assert (found.update, found.samples, found.layer, found.cause) == (good, [BAD], "0", "data")
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "diverged"
    for path in (tmp_path / "run/checkpoints").glob("*.pt"):
        assert all(each.isfinite().all() for each in tp.load_checkpoint(path, noisy_net()).state_dict().values())


@pytest.mark.parametrize(
    ("value", "words"), [(-12.0, r"sqrt\(-2\) gives nan"), (-10.0, "gradient of sqrt is not finite")]
)
def test_the_error_names_the_call_and_the_layer(value, words):
    net = nn.Sequential(nn.PReLU(init=1.0), nn.Sequential(Root()), plain_net())
    epoch = tp.Epoch(step() ** learn(sgd(net, 0.0)), net, tp.Feed(spoiled(value), 8, shuffle=True))
    with pytest.raises(tp.NonFiniteError, match=rf"Sample {BAD} of the data causes it: .*{words}.* in layer '1.0'"):
        epoch.run()


def test_divergence_is_blamed_on_the_weights_and_replaces_no_checkpoint(tmp_path):
    net, (x, _) = nn.Linear(6, 1), samples(64)
    epoch = tp.Epoch(tp.Step(nn.MSELoss()) ** learn(sgd(net, 30.0)), net, tp.Feed((x, x[:, :1]), 4))
    with pytest.raises(tp.NonFiniteError, match="Lower the learning rate") as raised:
        run(epoch, epochs=9, run_dir=tp.RunDir(tmp_path, source=False))
    assert raised.value.explanation.cause == "state"
    assert not list(tmp_path.glob("checkpoints/*.pt"))


def test_weights_that_a_finite_gradient_has_spoiled_are_not_written(tmp_path):
    net = plain_net()
    net.register_buffer("mask", torch.full((2,), -math.inf))
    for rate, outcome in [
        (0.1, warnings.catch_warnings()),
        (1e45, pytest.raises(tp.NonFiniteError, match=r"'0.weight'")),
    ]:
        epoch = tp.Epoch(step() ** learn(sgd(net, torch.tensor(rate))), net, [samples(4)])
        with outcome:
            run(epoch ** tp.Save(net, tmp_path / "last.pt", mode=None))
        assert torch.load(tmp_path / "last.pt", weights_only=True)["0.weight"].isfinite().all()


def test_an_operator_may_mend_the_gradients_first():
    net = plain_net()
    mend = tp.PerUpdate(lambda parameters: [each.grad.nan_to_num_(0) for each in parameters])
    tp.Epoch(step() ** learn(sgd(net), mend), net, tp.Feed(spoiled(), 4)).run()
    assert net[0].weight.isfinite().all()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("value", [math.nan, 1e6])
def test_a_run_that_skips_equals_the_plain_loop_without_those_batches(accumulate, value):
    x, _ = samples(160)
    y = x[:, :3].clone()
    x[130, 0], y[130, 0] = (value, 0) if math.isnan(value) else (0, value)
    net, twin = (nn.Sequential(*noisy_net()[:3], plain_net()[2]) for _ in range(2))
    optimizer, ema = sgd(net, 0.01, momentum=0.9), tp.EMA(net, 0.5)
    chain = learn(optimizer, tp.SkipSpikes(window=16), accumulate=accumulate) ** ema
    chain **= tp.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99))
    counted = tp.Lambda(lambda _: tp.context().skipped) ** tp.Log("counted")
    mean = tp.Select("loss") ** tp.Mean() ** tp.Log("loss")
    summary = tp.Epoch(tp.Step(nn.MSELoss()) ** tp.Split(chain, mean, counted), net, tp.Feed((x, y), 4)).run()
    optimizer, losses = sgd(twin, 0.01, momentum=0.9), []
    for rows in (rows for rows in torch.arange(160).split(4 * accumulate) if 130 not in rows):
        optimizer.zero_grad()
        for part in rows.split(4):
            losses.append(F.mse_loss(twin(x[part]), y[part]))
            (losses[-1] / accumulate).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.99
    assert_same_weights(net, twin)
    assert summary == pytest.approx({"skipped": 1, "counted": 1, "loss": torch.stack(losses).mean().item()})
    assert ema.state_dict()["count"] == 40 // accumulate - 1


def test_an_accumulator_in_a_per_update_drops_nothing_and_a_guard_before_it_does():
    for guard, updates in [(lambda each: each, 4), (lambda each: tp.SKIP if tp.context().step == 1 else each, 3)]:
        net = plain_net()
        optimizer = torch.optim.Adam(net.parameters())
        branch = tp.Lambda(guard) ** (lambda each: each[0].grad.norm()) ** tp.Mean() ** tp.Log("norm")
        tp.Epoch(step() ** learn(optimizer, tp.PerUpdate(branch)), net, tp.Feed(samples(16), 4)).run()
        assert optimizer.state[net[0].bias]["step"] == updates


def test_skip_spikes_raises_at_its_limit():
    net, (x, y) = plain_net(), samples(16)
    with pytest.raises(tp.NonFiniteError, match="3 updates in a row"):
        tp.Epoch(step() ** learn(sgd(net), tp.SkipSpikes(limit=3)), net, tp.Feed((x * math.nan, y), 4)).run()
    assert_same_weights(net, plain_net())


def spiking(folder=None, **options):
    x, _ = samples(120)
    y = x[:, :3].clone()
    y[77, 1] = 1e5
    net = noisy_net()
    chain = tp.Step(nn.MSELoss()) ** learn(sgd(net, 0.01), tp.SkipSpikes(window=8))
    run_dir = folder and tp.RunDir(folder, resume=True, source=False, **options)
    return net, tp.Loop(
        tp.Epoch(chain, net, tp.Feed((x, y), 4, shuffle=True, seed=3)), epochs=2, run_dir=run_dir, progress=False
    )


@pytest.mark.parametrize("where", ["before the run", "after the run", "in a new loop", "from a checkpoint"])
def test_explain_replays_to_the_first_dropped_update_and_leaves_no_trace(tmp_path, where):
    options = {"every": 2, "keep": 99} if "checkpoint" in where else {}
    twin, expected = spiking(None if "the run" in where else tmp_path, **options)
    expected.run()
    order = torch.cat([batch[0] for batch in tp.Feed((torch.arange(120),), 4, shuffle=True, seed=3)]).tolist()
    net, loop = (twin, expected) if "after" in where else spiking(None if "the run" in where else tmp_path, **options)
    before = copy.deepcopy(net.state_dict()), torch.get_rng_state(), sorted(tmp_path.rglob("*"))
    found = tp.explain(loop)
    assert (found.update, found.samples, found.cause) == (order.index(77) // 4, [77], "data")
    assert "Sample 77" in str(found) and tp.explain(loop, 2).cause == "not repeated"
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0)
    assert sorted(tmp_path.rglob("*")) == before[2]
    loop.run()
    assert_same_weights(net, twin)


def test_explain_tells_a_sample_that_was_harmless_on_earlier_weights():
    net = nn.Linear(1, 1, bias=False)
    nn.init.ones_(net.weight)
    data = tp.Feed(torch.tensor([[0.0]] * 9 + [[0.65]] + [[0.0]] * 2), 2)
    chain = tp.Step(forward=lambda net, x: net.weight.sum() + 1e-9 * (net.weight - x).sqrt().sum()) ** update(sgd(net))
    found = tp.explain(tp.Loop(tp.Epoch(chain, net, data), epochs=1))
    assert (found.update, found.samples, found.cause) == (4, [9], "state")


def test_an_explanation_draws_the_image_and_escapes_its_text():
    x = torch.rand(8, 1, 6, 6)
    x[5, 0, 2, 2] = math.inf
    net = nn.ModuleDict({"<b>": nn.Conv2d(1, 1, 3)})
    chain = tp.Step(forward=lambda net, x: net["<b>"](x).square().mean()) ** update(sgd(net))
    shown = tp.explain(tp.Loop(tp.Epoch(chain, net, tp.Feed(x, 4)), epochs=1))._repr_html_()
    assert "&lt;b&gt;" in shown and "<b>" not in shown and "data:image/png" in shown


def on_two_ranks():
    net = plain_net()
    guard = tp.PerUpdate(lambda each: tp.SKIP if (tp.context().rank, tp.context().step) == (1, 0) else each)
    epoch = tp.Epoch(step() ** learn(sgd(net), guard), net, tp.Feed(spoiled(), 4))
    with pytest.raises(tp.NonFiniteError) as raised:
        epoch.run()
    return raised.value.explanation, net.state_dict()


def test_all_ranks_drop_and_raise_alike():
    found, weights = tp.distributed.launch(on_two_ranks, 2)
    assert (found.update, found.samples, found.layer, found.cause) == (2, [BAD], "0", "data")
    net, (x, y) = plain_net(), spoiled()
    F.cross_entropy(net(x[8:16]), y[8:16]).backward()
    sgd(net).step()
    assert_same_weights(weights, net, 1e-6)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(6), y


def stream():
    yield from zip(*samples(160))


DATA = {
    "feed": lambda: tp.Feed(samples(160), 4, shuffle=True),
    "loader": lambda: DataLoader(Noisy(*samples(160)), 4, shuffle=True),
    "stream": lambda: tp.Feed(stream, 4, seek="replay"),
}


def failing(folder, data, place, at, accumulate):
    calls = 0

    def check(here):
        if here == place and tp.context().step == at and os.environ.get("FAILS", "1"):
            raise torch.OutOfMemoryError("one long batch")

    def forward(net, batch):
        nonlocal calls
        calls += 1
        hidden = net[:2](batch[0] * (1 + random.random() + np.random.rand() + calls % 3))
        hidden.register_hook(lambda _: check("backward"))
        logits = net[2:](hidden)
        check("forward")
        return {"loss": F.cross_entropy(logits, batch[1]), "predictions": logits, "targets": batch[1]}

    tp.seed(0)
    net = noisy_net()
    early = tp.Split(report(), tp.Select("loss") ** tp.Log("each") ** tp.Every(3, tp.Log("third")))
    chain = tp.Step(forward=forward) ** early ** learn(sgd(net, momentum=0.9), accumulate=accumulate)
    run_dir = tp.RunDir(folder, resume=True, source=False)
    return net, tp.Loop(tp.Epoch(chain, net, DATA[data]()), epochs=2, run_dir=run_dir, progress=False)


@pytest.mark.parametrize(
    ("data", "place", "at", "accumulate"),
    [
        ("feed", "forward", 37, 1),
        ("feed", "backward", 38, 4),
        ("feed", "forward", 42, 4),
        ("loader", "backward", 40, 1),
        ("loader", "forward", 47, 2),
        ("stream", "backward", 11, 3),
    ],
)
def test_an_error_in_a_batch_checkpoints_and_a_relaunch_carries_on_exactly(tmp_path, data, place, at, accumulate):
    twin, whole = failing(tmp_path / "whole", data, None, None, accumulate)
    expected = dict(whole.run())
    with pytest.raises(torch.OutOfMemoryError) as raised:
        failing(tmp_path / "run", data, place, at, accumulate)[1].run()
    assert f"up to step {at} is in a checkpoint" in "".join(raised.value.__notes__)
    net, loop = failing(tmp_path / "run", data, None, None, accumulate)
    assert dict(loop.run()) == expected
    assert_same_weights(net, twin)


def test_the_same_loop_carries_on_exactly_too(tmp_path, monkeypatch):
    twin, whole = failing(tmp_path / "whole", "loader", None, None, 2)
    whole.run()
    with pytest.raises(torch.OutOfMemoryError), monkeypatch.context() as patch:
        patch.setenv("FAILS", "1")
        net, loop = failing(tmp_path / "run", "loader", "backward", 9, 2)
        loop.run()
    monkeypatch.setenv("FAILS", "")
    loop.run()
    assert_same_weights(net, twin)


@pytest.mark.parametrize("by", ["a closure", "forward"])
def test_a_batch_that_has_changed_the_weights_is_not_checkpointed(tmp_path, by):
    net, climbs = plain_net(), []

    class Climbing(torch.optim.SGD):
        def step(self, closure):
            net[0].bias.data += 1
            climbs.append(tp.context().step)
            closure()

    def forward(net, batch):
        if by == "forward" and tp.context().step == 2:
            net[0].bias.detach().add_(1)
        if tp.context().step == 2 and (by == "forward" or 2 in climbs):
            raise torch.OutOfMemoryError
        return F.cross_entropy(net(batch[0]), batch[1])

    optimizer = sgd(net) if by == "forward" else Climbing(net.parameters())
    chain = tp.Step(forward=forward) ** update(optimizer, closure=by != "forward")
    with pytest.raises(torch.OutOfMemoryError):
        run(tp.Epoch(chain, net, tp.Feed(samples(16), 4)), run_dir=tp.RunDir(tmp_path, source=False))
    assert not list(tmp_path.glob("checkpoints/*.pt"))


def dying(sample):
    if os.environ.get("DIES") and sample[0][0] == samples(40)[0][30, 0]:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


def test_a_worker_that_dies_leaves_a_checkpoint(tmp_path, monkeypatch):
    def launch(folder):
        net = noisy_net()
        epoch = tp.Epoch(
            step() ** learn(sgd(net)), net, tp.Feed(samples(40), 4, transform=dying, workers=1, prefetch=1)
        )
        run(epoch, run_dir=tp.RunDir(tmp_path / folder, resume=True, source=False))
        return net

    with monkeypatch.context() as patch, pytest.raises(Exception, match="worker") as raised:
        patch.setenv("DIES", "1")
        launch("run")
    assert "is in a checkpoint" in "".join(raised.value.__notes__)
    assert_same_weights(launch("run"), launch("whole"))


def test_no_optimizer_of_an_update_steps_if_a_later_ones_gradient_is_not_finite():
    net, scale = plain_net(), torch.nn.Parameter(torch.zeros(()))
    first, second = sgd(net), torch.optim.SGD([scale], 0.1)
    forward = tp.Step(forward=lambda net, batch: net(batch[0]).mean() + scale.sqrt())
    chain = (
        forward
        ** tp.ZeroGrad(first)
        ** tp.ZeroGrad(second)
        ** tp.Backward()
        ** tp.Optimize(first)
        ** tp.Optimize(second)
    )
    with pytest.raises(tp.NonFiniteError):
        tp.Epoch(chain, net, tp.Feed(samples(), 8)).run()
    assert_same_weights(net, plain_net())


@pytest.mark.parametrize("is_relaunched", [True, False])
def test_a_batch_that_fails_again_and_again_logs_each_value_once(tmp_path, is_relaunched):
    def build(folder):
        def criterion(logits, labels):
            for place, name in enumerate(["mean", "mean", "late"]):
                tp.context().log(name, logits.mean() + place)
                if os.environ.get("FAILS") == f"{tp.context().step} {place}":
                    raise OSError
            return F.cross_entropy(logits, labels)

        net = plain_net()
        epoch = tp.Epoch(tp.Step(criterion) ** learn(sgd(net)), net, tp.Feed(samples(8), 4))
        return tp.Loop(epoch, epochs=2, run_dir=tp.RunDir(tmp_path / folder, resume=True, source=False), progress=False)

    def logged(folder):
        lines = (tmp_path / folder / "metrics.csv").read_text().splitlines()
        return sorted(line for line in lines if "per_second" not in line)

    loop = build("broken")
    for fault in "1 2", "2 1", "2 0", "2 2":
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError):
            patch.setenv("FAILS", fault)
            loop.run()
        loop = build("broken") if is_relaunched else loop
    assert dict(loop.run()) == dict(build("whole").run())
    assert logged("broken") == logged("whole") and any("train/lr" in line for line in logged("whole"))


def test_a_first_update_that_is_dropped_leaves_nothing_in_an_accumulator():
    net, data = plain_net(), tp.Feed(samples(16), 4)
    drop_first = tp.PerUpdate(lambda parameters: None if tp.context().skipped else tp.SKIP)
    ones = tp.Lambda(lambda _: torch.ones(())) ** tp.Sum() ** tp.Log("batches")
    assert tp.Epoch(step() ** learn(sgd(net), drop_first, accumulate=2) ** ones, net, data).run()["batches"] == 2
