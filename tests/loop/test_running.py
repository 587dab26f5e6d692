"""Epoch, Loop, History, the callbacks, and progress."""

import contextlib
import csv
import io
import itertools
import math
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter
from torch import nn

import torchpipe as tp
from tests.helpers import (
    Spy,
    assert_same_weights,
    batches,
    learn,
    noisy_net,
    plain_net,
    report,
    run,
    samples,
    sgd,
    step,
    values,
)
from torchpipe.report import outputs, progress


def test_training_with_validation_early_stopping_and_a_run_folder(tmp_path):
    net, (x, y), (xv, yv) = noisy_net(), samples(600), samples(200, seed=2)
    opt = torch.optim.AdamW(net.parameters(), 0.02)
    sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)

    step = tp.Step(torch.nn.CrossEntropyLoss(), device="auto")
    learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt) ** tp.Schedule(sched)
    train = tp.Epoch(step ** tp.Split(learn, report()), net, tp.Feed((x, y), 64, shuffle=True))
    valid = tp.Epoch(step ** report(), net, tp.Feed((xv, yv), 512))
    stop = tp.Select("accuracy") ** tp.EarlyStop(patience=3, mode="max", restore=net)
    history = tp.Loop(train, valid**stop, epochs=50, run_dir=tp.RunDir.new(tmp_path)).run()

    epoch, best = history.best("valid/accuracy", "max")
    assert len(history["valid/accuracy"]) == epoch + 4 < 50
    assert valid.run()["accuracy"] == best > 0.6
    (folder,) = tmp_path.iterdir()
    events = EventAccumulator(str(folder)).Reload().Scalars("valid/accuracy")
    assert [event.value for event in events] == pytest.approx(history["valid/accuracy"])
    assert [event.step for event in events] == history.steps("valid/accuracy")
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == "train/loss"]
    assert [float(row["value"]) for row in rows] == history["train/loss"]
    assert set(history) == {f"{name}/{value}" for name in ("train", "valid") for value in ("loss", "accuracy")}


@pytest.mark.parametrize("source", ["tensorboardX", "torch"])
def test_the_spelling_of_torchtraining(tmp_path, source):
    from torch.utils import tensorboard

    class Step(tp.steps.Step):
        def forward(self, module, sample):
            predictions = module(sample[0].to(self.device))
            return self.criterion(predictions, sample[1]), predictions

    network, criterion, device = plain_net(), nn.CrossEntropyLoss(), torch.device("cpu")
    optimizer, writer = (
        sgd(network),
        (SummaryWriter if source == "tensorboardX" else tensorboard.SummaryWriter)(tmp_path),
    )
    training = (
        Step(criterion, gradient=True, device=device)
        ** tp.Select(loss=0)
        ** tp.pytorch.ZeroGrad(network)
        ** tp.pytorch.Backward()
        ** tp.pytorch.Optimize(optimizer)
        ** tp.pytorch.Detach()
    )
    evaluation = (
        Step(criterion, gradient=False, device=device)
        ** tp.Select(predictions=1)
        ** tp.callbacks.Log(writer, "Predicted")
    )
    losses = [training(network, batch) for batch in batches(1) * 3]
    predictions = [evaluation(network, batch) for batch in batches(2)]
    writer.close()
    assert losses[0] > losses[2] and not losses[0].requires_grad
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload().Histograms("Predicted")
    assert [(e.step, e.histogram_value.max) for e in events] == [(i, p.max()) for i, p in enumerate(predictions)]


def test_batches_carries_on_in_training_and_starts_over_in_evaluation():
    train, valid, whole, data = Spy(int), Spy(int), Spy(int), list(torch.arange(5))
    run(
        tp.Epoch(train, nn.Identity(), data, train=True, batches=3),
        tp.Epoch(valid, nn.Identity(), data, batches=2),
        tp.Epoch(whole, nn.Identity(), data, batches=9, name="whole"),
        epochs=3,
    )
    assert (train.seen, valid.seen, whole.seen) == ([0, 1, 2, 3, 4, 0, 1, 2, 3], [0, 1] * 3, [0, 1, 2, 3, 4] * 3)


def test_an_endless_stream():
    spy = Spy()
    run(tp.Epoch(spy, nn.Identity(), itertools.count(), train=True, batches=3), epochs=2)
    assert spy.seen == list(range(6))


def test_stages():
    spy = Spy()
    history = run(
        values(1, 2, 3, 4) ** tp.Select("value") ** tp.Split(tp.Log("again"), tp.Max() ** tp.Log("most")),
        tp.Every(2, values(5, 6, 7, 8, name="rare")),
        spy ** tp.Select("valid/value") ** tp.Log("bare"),
        epochs=4,
    )
    assert spy.seen[:2] == [{"valid/value": 1, "valid/again": 1}, {"valid/value": 2, "valid/again": 2, "rare/value": 6}]
    assert (history.epochs("rare/value"), history["bare"], history["valid/most"]) == ([1, 3], [1, 2, 3, 4], [4])


def test_run_carries_on_to_a_new_total():
    loop = tp.Loop(values(1, 2, 3, 4), epochs=2, progress=False)
    assert loop.run()["valid/value"] == loop.run()["valid/value"] == [1, 2]
    assert loop.run(4) is loop.history
    assert loop.history["valid/value"] == [1, 2, 3, 4]


def test_stop_waits_for_the_window_to_close():
    net, spy = plain_net(), Spy()
    chain = (
        step()
        ** learn(sgd(net), accumulate=3)
        ** spy
        ** tp.If(lambda _: tp.context().step == 3, lambda _: tp.context().stop("enough"))
    )
    loop = tp.Loop(tp.Epoch(chain, net, batches(10)), values(1), progress=False)
    assert (loop.run().stop_reason, len(spy.seen), list(loop.history)) == ("enough", 6, [])
    loop.run(9)
    assert len(spy.seen) == 6


@pytest.mark.filterwarnings("ignore:.*is nan at step")
@pytest.mark.parametrize(
    ("numbers", "options", "rounds"),
    [
        ((5, 4, 4, 4.5, 0, 0), {}, 4),
        ((5, 4.95, 4.91, 0), {"delta": 0.1}, 3),
        ((1, 2, 1, 3, 3, 2, 9), {"mode": "max"}, 6),
        ((math.nan, 5, math.nan, math.nan, 0), {}, 4),
    ],
)
def test_early_stop(numbers, options, rounds):
    history = run(values(*numbers) ** tp.Select("value") ** tp.EarlyStop(2, **options), epochs=len(numbers))
    assert len(history["valid/value"]) == rounds and "EarlyStop" in history.stop_reason


def test_restore_at_the_planned_end_is_undone_when_carrying_on():
    def build():
        net = noisy_net()
        weights = Spy(lambda _: net[0].weight.detach().clone())
        stop = values(3, 1, 2, 2) ** weights ** tp.Select("value") ** tp.EarlyStop(9, restore=net)
        return tp.Loop(tp.Epoch(step() ** learn(sgd(net)), net, batches()), stop, progress=False), net, weights.seen

    loop, _, expected = build()
    loop.run(4)
    loop, net, seen = build()
    loop.run(3)
    assert torch.equal(loop.state_dict()["objects"]["train/module"]["weights"]["0.weight"], seen[2])
    assert torch.equal(net[0].weight, seen[1])
    loop.run(4)
    assert torch.equal(seen[3], expected[3]) and torch.equal(net[0].weight, seen[1])


@pytest.mark.filterwarnings("ignore:.*is nan at step")
def test_save(tmp_path):
    net = nn.Linear(1, 1)
    mark = Spy(lambda _: net.bias.data.fill_(tp.context().epoch))
    saves = tp.Save(net, tmp_path / "a" / "best.pt", keep=3) ** tp.Save(net, tmp_path / "last.pt", None)
    run(values(5, 4, 6, 3, 2, math.nan, 7) ** mark ** tp.Select("value") ** saves, epochs=7)
    found = {path.name: torch.load(path, weights_only=True)["bias"].item() for path in tmp_path.rglob("*.pt")}
    assert found == {"best.pt": 4, "best-0004.pt": 3, "best-0002.pt": 1, "last.pt": 6}


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    net = plain_net()
    save = tp.Save(net, tmp_path / "best.pt", "min")
    save(2)
    monkeypatch.setattr(torch, "save", lambda _, path: (open(path, "w").close(), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        save(1)
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]
    assert_same_weights(torch.load(tmp_path / "best.pt"), net)


def test_stop_after():
    slow = Spy(lambda _: time.sleep(0.05))
    history = run(tp.Epoch(slow ** tp.StopAfter(0.2), nn.Identity(), range(100)), epochs=None)
    assert "StopAfter" in history.stop_reason and 1 <= len(slow.seen) <= 4


def test_unfreeze():
    net = plain_net()
    net[0].requires_grad_(False)
    before = net[0].weight.clone()
    moved = Spy(lambda _: not torch.equal(net[0].weight, before))
    run(tp.Epoch(step() ** learn(sgd(net)), net, batches()) ** moved ** tp.Unfreeze(net[0], 1), epochs=3)
    assert moved.seen == [False, False, True]


def test_log_names_and_summaries():
    logged = {"n": torch.tensor([2]), "inner": {"flag": True}, "text": "hello", "many": torch.arange(3)}
    epoch = tp.Epoch(tp.Log("all"), nn.Identity(), [logged])
    summary = epoch.run()
    assert torch.equal(summary.pop("all/many"), logged["many"])
    assert summary == {"all/n": 2.0, "all/inner/flag": 1.0, "all/text": "hello"}
    assert dict(run(epoch)) == {"valid/all/n": [2.0], "valid/all/inner/flag": [1.0]}


def test_history(tmp_path):
    history = run(values(3, 1, 1, 4, name="=cmd"), epochs=4)
    assert (history.best("=cmd/value"), history.best("=cmd/value", "max")) == ((1, 1), (3, 4))
    with pytest.raises(KeyError, match="There are: '=cmd/value'"):
        history["value"]
    history.to_csv(tmp_path / "history.csv")
    assert (tmp_path / "history.csv").read_text().splitlines()[:2] == ["name,epoch,step,value", "'=cmd/value,0,1,3.0"]
    assert history.to_pandas().value.tolist() == [3, 1, 1, 4]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, **options):
    net = plain_net()
    train = tp.Epoch(step() ** tp.Split(learn(sgd(net)), report()), net, batches(3))
    with contextlib.redirect_stderr(stream):
        tp.Loop(train, values(1, 2, name="va\rlid\x1b"), epochs=2, **options).run()
    return stream.getvalue()


def test_progress_in_a_log_file_is_a_plain_line_per_epoch(monkeypatch):
    lines = shown(io.StringIO()).split("\n")
    assert [line[:9] for line in lines] == ["epoch 1/2", "epoch 2/2", ""]
    assert "train/loss=" in lines[0] and all(line.isprintable() for line in lines)
    assert shown(io.StringIO(), progress=False) == ""
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(outputs, "REFRESH_SECONDS", 0)
    assert "\nepoch 2/2  train batch 2/3  train/loss=" in shown(io.StringIO())


def test_progress_in_a_terminal_is_one_bar():
    text = shown(Terminal())
    assert text.count("\n") == 1 and "\x1b" not in text
    assert text.rpartition("\r")[2].startswith("epoch 2/2") and "train/loss=" in text.rpartition("\r")[2]


def test_a_pass_that_broke_off_starts_over_where_that_is_right():
    def fail_once(value):
        if value == 2 and failures:
            raise failures.pop()
        return value

    epoch = tp.Epoch(fail_once ** tp.Sum() ** tp.Log("sum"), nn.Identity(), [1, 2, 4])
    loop = tp.Loop(epoch, epochs=1, progress=False)
    for attempt, expected in ((epoch.run, {"sum": 7}), (loop.run, {"valid/sum": [7]})):
        failures = [ConnectionError()]
        with pytest.raises(ConnectionError):
            attempt()
        assert dict(attempt()) == expected


def test_evaluation_does_not_change_a_module_that_stands_in_the_chain():
    norm = nn.BatchNorm1d(6)
    tp.Epoch(tp.Select(0) ** norm, plain_net(), batches()).run()
    assert norm.training and norm.num_batches_tracked == 0
