"""A resume is refused where the script is not the one that wrote the checkpoint, and only there."""

import contextlib
import copy
import functools
import json
import logging
import time

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import Subset, TensorDataset

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, report, samples, sgd


def launch(folder, epochs=2, allow=False, **edits):
    script = {
        "activation": nn.ReLU(),
        "dropout": 0.1,
        "tail": (),
        "criterion": nn.CrossEntropyLoss(torch.ones(3)),
        "lr": 0.1,
        "clip": 1.0,
        "data": samples(),
        "batch_size": 10,
        "prepare": lambda net: None,
        "valid_batch_size": 10,
        "patience": 50,
        "hparams": {"job_id": 1},
        "transform": None,
    } | copy.deepcopy(edits)
    torch.manual_seed(0)
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), script["activation"], nn.Dropout(script["dropout"]), nn.Linear(8, 3)
    net = nn.Sequential(*layers, *script["tail"])
    optimizer = sgd(net, script["lr"])
    script["prepare"](net)
    step = tp.Step(script["criterion"])
    feed = tp.Feed(script["data"], script["batch_size"], shuffle=True, transform=script["transform"])
    train = tp.Epoch(step ** learn(optimizer, tp.ClipGrad(script["clip"])), net, feed)
    valid = tp.Epoch(step ** report(), net, tp.Feed(samples(20, 2), script["valid_batch_size"]))
    stop = tp.Select("loss") ** tp.EarlyStop(script["patience"], delta=100)
    run_dir = tp.RunDir(folder, resume=True, source=False, allow_changes=allow)
    history = tp.Loop(
        train, valid**stop, epochs=epochs, run_dir=run_dir, hparams=script["hparams"], progress=False
    ).run()
    return net, script, history


def fold(number):
    return Subset(TensorDataset(*samples()), [index for index in range(50) if index % 5 != number])


OTHER_RUNS = {
    r"2.type='Tanh' \(was 'ReLU'\)": ({}, {"activation": nn.Tanh()}),
    r"2.negative_slope=0.2": ({"activation": nn.LeakyReLU()}, {"activation": nn.LeakyReLU(0.2)}),
    r"3.p=0.5 \(was 0.1\)": ({}, {"dropout": 0.5}),
    r"5.type='Softmax' \(was None\)": ({}, {"tail": [nn.Softmax(1)]}),
    r"5.type=None \(was 'Softmax'\)": ({"tail": [nn.Softmax(1)]}, {}),
    r"criterion has type='multi_margin_loss'": ({"criterion": F.cross_entropy}, {"criterion": F.multi_margin_loss}),
    r"criterion has weight=": ({}, {"criterion": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}),
    r"label_smoothing=0.2": [{"criterion": functools.partial(F.cross_entropy, label_smoothing=x)} for x in (0.1, 0.2)],
    r"lr=0.01": ({}, {"lr": 0.01}),
    r"ClipGrad has norm=2": ({}, {"clip": 2.0}),
    r"batch_size=5": ({}, {"batch_size": 5}),
    r"0.requires_grad=False": ({}, {"prepare": lambda net: net[0].requires_grad_(False)}),
    r"1.training=False": ({}, {"prepare": lambda net: net[1].eval()}),
    r"other data.*samples\[1\]": ({}, {"data": (samples()[0], 2 - samples()[1])}),
    r"other data.*indices": ({"data": fold(0)}, {"data": fold(1)}),
}


class Timed(nn.Module):
    def __init__(self, start, scale=1.0, every=2):
        super().__init__()
        self.start, self.factor, self.interval = start, scale, every
        self.deadline, self.serial = time.perf_counter() + 3600, time.time_ns()

    def forward(self, inputs):
        parts = [inputs]
        if tp.context().step % self.interval == 0:
            left = self.deadline - time.perf_counter()
            logging.debug("%s seconds are left", left)
        parts.append(inputs * self.factor)
        return sum(parts)


@pytest.mark.parametrize("clock", [time.time, time.perf_counter])
def test_a_value_that_the_result_does_not_come_from_is_no_setting(clock, tmp_path):
    def options(every, warmup=1, scale=1.0):
        deadline, seconds = clock() + 3600, []

        def criterion(logits, labels):
            loss = F.cross_entropy(logits, labels)
            if tp.context().step % every == 0:
                seconds.append(deadline - clock())
            if tp.context().step > warmup:
                loss = loss * 2
            return loss

        def prepare(net):
            net.deadline = deadline

        return {"criterion": criterion, "tail": [Timed(clock(), scale, every)], "prepare": prepare}

    launch(tmp_path / "resumed", 1, **options(2))
    for edit, difference in (({"warmup": 2}, "criterion has warmup=2"), ({"scale": 2.0}, "5.factor=2.0")):
        with pytest.raises(tp.CheckpointError, match=difference):
            launch(tmp_path / "resumed", **options(2, **edit))
    resumed, whole = (launch(tmp_path / name, **options(3))[0] for name in ("resumed", "whole"))
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("difference", OTHER_RUNS)
def test_another_script_is_refused_until_it_is_allowed_to_win(difference, tmp_path):
    before, after = OTHER_RUNS[difference]
    launch(tmp_path, **before)
    files = {path: path.read_bytes() for path in tmp_path.glob("checkpoints/*")}
    with pytest.raises(tp.CheckpointError, match=f"{difference}.*allow_changes=True"):
        launch(tmp_path, **after)
    assert files == {path: path.read_bytes() for path in tmp_path.glob("checkpoints/*")}
    with pytest.warns(tp.TorchpipeWarning, match=difference):
        net, script, _ = launch(tmp_path, 3, allow=True, **after)
    if "weight=" in difference:
        assert script["criterion"].weight.tolist() == [1, 2, 3]
    assert (net[0].weight.requires_grad, net[1].training) == (
        "requires_grad" not in difference,
        "training" not in difference,
    )
    assert len(launch(tmp_path, 4, **after)[2]["valid/loss"]) == 4  # it is the run's script now


SAME_RUNS = {
    "hparams": {"hparams": {"job_id": 2}},
    "patience": {"patience": 60},
    "evaluation's batch size": {"valid_batch_size": 7},
    "inplace": {"activation": nn.ReLU(inplace=True)},
    "a private attribute": {"prepare": lambda net: setattr(net, "_built_at", time.time())},
    "a model in eval mode": {"prepare": lambda net: net.eval()},
    "a compiled part": {"prepare": lambda net: net.__setitem__(2, torch.compile(net[2], backend="eager"))},
}


@pytest.mark.parametrize("edit", SAME_RUNS)
def test_the_same_run_carries_on_without_a_word(edit, tmp_path):
    def jitter(sample):
        return sample[0] + torch.randn(6), sample[1]

    launch(tmp_path / "broken", transform=jitter)
    resumed, *_ = launch(tmp_path / "broken", 4, transform=jitter, **SAME_RUNS[edit])
    unbroken, *_ = launch(tmp_path / "unbroken", 4, transform=jitter)
    assert_same_weights(resumed, unbroken)


def test_new_hparams_are_recorded_and_more_patience_carries_on_past_a_stop(tmp_path):
    assert len(launch(tmp_path, 9, patience=1)[2]["valid/loss"]) == 2
    assert len(launch(tmp_path, 9, patience=3, hparams={"job_id": 2})[2]["valid/loss"]) == 4
    assert json.loads((tmp_path / "run.json").read_text())["changes"][-1]["hparams"] == {"job_id": 2}


ENDING = {
    "cosine": lambda opt: tp.Schedule(lr_scheduler.CosineAnnealingLR(opt, 4, eta_min=0.01)),
    "one cycle": lambda opt: tp.Schedule(lr_scheduler.OneCycleLR(opt, 0.1, total_steps=4)),
    "linear": lambda opt: tp.Schedule(lr_scheduler.LinearLR(opt, 1.0, 0.0, 4)),
    "linear, a little later": lambda opt: tp.Schedule(lr_scheduler.LinearLR(opt, 1.0, 0.0, 6)),
    "transformers": lambda opt: tp.Schedule(transformers.get_cosine_schedule_with_warmup(opt, 1, 4)),
    "a function": lambda opt: tp.Schedule(rate=lambda tick: max(0, 1 - tick / 4), optimizer=opt),
}
ENDLESS = {
    "restarts": lambda opt: tp.Schedule(lr_scheduler.CosineAnnealingWarmRestarts(opt, 2)),
    "steps": lambda opt: tp.Schedule(lr_scheduler.StepLR(opt, 2)),
    "a long cosine": lambda opt: tp.Schedule(lr_scheduler.CosineAnnealingLR(opt, 8)),
    "a floor": lambda opt: tp.Schedule(lr_scheduler.LinearLR(opt, 1.0, 0.1, 4)),
}


@pytest.mark.parametrize("relaunches", [True, False])
@pytest.mark.parametrize("kind", [*ENDING, *ENDLESS])
def test_a_longer_run_needs_a_schedule_that_reaches_its_end(kind, relaunches, tmp_path):
    def build(folder):
        torch.manual_seed(0)
        net = nn.Linear(6, 3)
        optimizer = sgd(net)
        chain = tp.Step(F.cross_entropy) ** learn(optimizer) ** (ENDING | ENDLESS)[kind](optimizer)
        run_dir = tp.RunDir(tmp_path / folder, resume=True, source=False)
        return tp.Loop(tp.Epoch(chain, net, tp.Feed(samples(), 25)), run_dir=run_dir, progress=False), net

    loop, net = build("longer")
    loop.run(2)
    loop, net = build("longer") if relaunches else (loop, net)
    with (
        pytest.raises(tp.PipelineError, match=r"schedule ends after.*allow_changes")
        if kind in ENDING
        else contextlib.nullcontext()
    ):
        loop.run(4)
    if kind in ENDLESS:
        whole, twin = build("whole")
        whole.run(4)
        assert_same_weights(net, twin)


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("copies", [parameter.float().clone()])[0].sub_(parameter.grad, alpha=0.01)
            state["has_moved"] = state.get("has_moved", torch.tensor(False)) | parameter.grad.any()
            parameter.copy_(state["copies"][0])


def test_optimizer_state_keeps_its_dtypes_unless_the_script_changes_those_of_the_weights(tmp_path):
    def launch(folder, epochs, make=MasterWeights, dtype=torch.bfloat16, **options):
        torch.manual_seed(0)
        net, (x, y) = nn.Linear(6, 3).to(dtype), samples()
        optimizer = make(net.parameters())
        run_dir = tp.RunDir(tmp_path / folder, resume=True, source=False, **options)
        tp.fit(
            net,
            (x.to(dtype), y),
            optimizer=optimizer,
            criterion=F.cross_entropy,
            epochs=epochs,
            run_dir=run_dir,
            progress=False,
        )
        return optimizer.state[net.weight]

    launch("broken", 2)
    unbroken = launch("unbroken", 4)
    torch.testing.assert_close(launch("broken", 4), unbroken, rtol=0, atol=0)
    net = nn.Linear(6, 3).bfloat16()
    optimizer = MasterWeights(net.parameters())
    tp.load_checkpoint(tmp_path / "unbroken", net, optimizer=optimizer)
    torch.testing.assert_close(optimizer.state[net.weight], unbroken, rtol=0, atol=0)

    launch("cast", 1, torch.optim.Adam, torch.float32)
    with pytest.warns(tp.TorchpipeWarning, match="dtype='torch.bfloat16'"):
        assert launch("cast", 2, torch.optim.Adam, allow_changes=True)["exp_avg"].dtype is torch.bfloat16


def test_a_branch_may_train_on_other_data_but_not_validate_on_it(tmp_path):
    def run(run_dir, train_seed, valid_seed, epochs):
        torch.manual_seed(0)
        net, step = nn.Linear(6, 3), tp.Step(nn.CrossEntropyLoss())
        train = tp.Epoch(step ** learn(sgd(net)), net, tp.Feed(samples(20, train_seed), 10))
        valid = tp.Epoch(step ** report(), net, tp.Feed(samples(20, valid_seed), 10))
        return tp.Loop(train, valid, epochs=epochs, run_dir=run_dir, progress=False).run()

    run(tmp_path / "source", 1, 2, epochs=1)
    assert len(run(tp.RunDir(tmp_path / "a", start_from=tmp_path / "source"), 3, 2, epochs=2)["valid/loss"]) == 2
    with pytest.raises(tp.CheckpointError, match="valid has other data"):
        run(tp.RunDir(tmp_path / "b", start_from=tmp_path / "source"), 3, 4, epochs=2)
