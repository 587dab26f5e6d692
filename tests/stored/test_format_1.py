"""A run folder of format 1, interrupted inside a window, which every release must resume. Never rewrite the folder."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights

STORED = Path(__file__).with_name("format-1")


def build(run_dir=None, probe=lambda _: None):
    """Nothing here is random, so that the result does not depend on how a torch release draws."""
    inputs = torch.arange(40.0).reshape(20, 2).sin()
    data = inputs, (inputs[:, 0] > 0).long()
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    net[0].load_state_dict({"weight": inputs[:2], "bias": inputs[2]})
    opt, ema = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), tp.EMA(net, 0.5)
    step = tp.Step(nn.CrossEntropyLoss())
    cosine = tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total))
    learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, 2, scaler=torch.amp.GradScaler("cpu")) ** cosine**ema
    statistics = [kind() ** tp.Log(kind.__name__) for kind in (tp.Mean, tp.Sum, tp.Min, tp.Max, tp.Std)]
    report = tp.Split(
        tp.Select("loss") ** tp.Split(*statistics, tp.Every(3, tp.Log("now"))),
        tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy"),
        tp.Select("predictions") ** tp.Collect() ** torch.std ** tp.Log("spread"),
    )
    train = tp.Epoch(step ** tp.Split(tp.Select("loss") ** learn, report, probe), net, tp.Feed(data, 4))
    valid = tp.Epoch(step**report, ema.module, torch.utils.data.DataLoader(list(zip(*data)), 8))
    watch = tp.Select("Mean") ** tp.Unfreeze(net) ** tp.EarlyStop(5, restore=net)
    return tp.Loop(train, valid**watch, epochs=3, run_dir=run_dir, progress=False), net


def test_it_resumes(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    (loop, net), (unbroken, expected) = build(tp.RunDir(folder, resume=True)), build()
    loop.run(), unbroken.run()
    assert "resumed from 000002-step-8.pt" in (folder / "log.txt").read_text()
    assert_same_weights(net, expected, 1e-5)
    assert dict(loop.history) == {name: pytest.approx(values, abs=1e-5) for name, values in unbroken.history.items()}
    assert (folder / "metrics.csv").read_text().count("train/Mean") == 3


def test_its_weights_load():
    assert tp.load_checkpoint(STORED, build()[1])[1].num_batches_tracked == 8
