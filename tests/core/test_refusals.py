"""Mistakes fail early, and the message names the repair."""

import pytest
import torch
import torchmetrics
from torch import nn

import torchpipe as tp
from tests.helpers import batches, learn, plain_net, run, sgd, step, values

net = plain_net()
opt = sgd(net)
scaler = torch.amp.GradScaler("cpu")
scheduler = torch.optim.lr_scheduler.StepLR(opt, 1)
loss, zero, backward, optimize = step() ** tp.Select(0), tp.ZeroGrad(opt), tp.Backward(), tp.Optimize(opt)
accuracy = torchmetrics.Accuracy("binary")

WRONG_CHAINS = {
    r"Optimize\(SGD\).*no Backward before it.*tp.Backward": lambda: loss**zero**optimize,
    r"ZeroGrad\(SGD\).*between Backward and.*Move it": lambda: loss**backward**zero**optimize,
    r"Detach\(\).*cuts the graph.*Move it": lambda: loss ** tp.Detach() ** zero**backward**optimize,
    r"Mean\(\).*cuts the graph": lambda: loss ** tp.Mean() ** tp.Split(zero**backward**optimize),
    r"gradient=False.*Leave gradient unset": lambda: step(gradient=False) ** learn(opt),
    r"disagree on accumulate.*once": lambda: loss ** tp.ZeroGrad(opt, 2) ** backward ** tp.Optimize(opt, 4),
    r"disagree on scaler": lambda: (
        loss**zero ** tp.Backward(scaler) ** tp.Optimize(opt, scaler=torch.amp.GradScaler("cpu"))
    ),
    r"Backward is a class.*Backward\(\.\.\.\)": lambda: loss**tp.Backward**optimize,
    r"Backward is a class": lambda: loss**tp.Backward**tp.Detach,
    r"Mean is a class": lambda: tp.Split(tp.Mean),
    r"torchmetrics.*tp.Metric": lambda: step() ** tp.Select(1, 2) ** accuracy,
    r"bare torchmetrics": lambda: step() ** tp.Select(1, 2) ** accuracy ** tp.Log("accuracy"),
    r"share one If or Every.*accumulate=n": lambda: loss**zero**backward ** tp.Every(4, optimize),
    r"no accumulator stands between": lambda: loss**zero**backward ** tp.Mean() ** optimize,
    r"ClipGrad.*between Backward and Optimize": lambda: step() ** learn(opt) ** tp.ClipGrad(1.0),
    r"Schedule.*Move it after Optimize": lambda: loss**zero**backward ** tp.Schedule(scheduler) ** optimize,
    r"closure.*GradScaler": lambda: step() ** learn(opt, closure=True, scaler=scaler),
    r"closure.*bf16": lambda: step(precision="fp16") ** learn(torch.optim.LBFGS(net.parameters())),
    r"closure.*cannot accumulate": lambda: step() ** learn(opt, closure=True, accumulate=2),
    r"gradients would mix": lambda: tp.Split(step() ** learn(opt, accumulate=2), step() ** learn(opt)),
    r"use_data=True": lambda: loss ** tp.Schedule(torch.optim.lr_scheduler.ReduceLROnPlateau(opt)),
    r"one accumulator": lambda: step() ** tp.ToAll(tp.Mean()),
    r"different devices": lambda: tp.Split(step(device="cpu"), step(device="meta")),
    r"precision must be one of": lambda: step(precision="half"),
    r"accumulate must be a whole number": lambda: step() ** learn(opt, accumulate=0),
    r"Optimize needs an optimizer": lambda: tp.Optimize(net),
    r"Schedule needs a scheduler": lambda: tp.Schedule(opt),
    r"Write device='cpu'": lambda: tp.Step(nn.MSELoss(), "cpu"),
    r"tp.Step\(forward=": lambda: tp.Step(lambda module, sample: module(sample)),
    r"lazy module": lambda: tp.EMA(nn.LazyLinear(1), 0.9),
    r"Log needs a name": lambda: tp.Log(),
    r"is neither": lambda: step() ** "loss",
}


@pytest.mark.parametrize("message", WRONG_CHAINS)
def test_a_wrong_chain_is_refused_by_its_epoch_and_by_a_direct_call(message):
    with pytest.raises(tp.PipelineError, match=message):
        tp.Epoch(WRONG_CHAINS[message](), net, batches())
    with pytest.raises(ValueError, match=message):
        WRONG_CHAINS[message]()(net, batches()[0])


valid = tp.Epoch(step(), net, batches())
WRONG_RUNS = {
    r"train=True": lambda: tp.Epoch(step(gradient=True), net, batches()),
    r"multiple of 4": lambda: tp.Epoch(step() ** learn(opt, accumulate=4), net, batches(), batches=6),
    r"chain comes first": lambda: tp.Epoch(net, step(), batches()),
    r"inside another Epoch": lambda: tp.Epoch(valid, net, batches()),
    r"named 'valid'.*name=": lambda: tp.Loop(valid, values(1)),
    r"must start its stage": lambda: tp.Loop(tp.Split(valid, print)),
    r"epochs=10": lambda: tp.Loop(valid, 3),
    r"name them": lambda: tp.Epoch(step(), net, (tp.Feed(batches()), tp.Feed(batches()))),
    r"empty dict.*tp.Log": lambda: run(valid ** tp.Select("loss")),
    r"no 'count'": lambda: tp.Select("count")((1, 2)),
    r"needs an Epoch": lambda: tp.Loop(step()),
    r"got no batch": lambda: tp.Epoch(step(), net, []).run(),
    r"'valid' got no batch.*(iterator|generator)": lambda: run(tp.Epoch(step(), net, iter(batches())), epochs=2),
    r"'train' got no batch": lambda: run(tp.Epoch(step() ** learn(opt), net, iter(batches(2)), batches=5)),
    r"no 'los'.*'loss', 'predictions', 'targets'": lambda: (step() ** tp.Select("los"))(net, batches()[0]),
    r"no 'valid/value'.*among 'value'": lambda: run(values(1) ** tp.Select("valid/value")),
    r"watches one number.*tp.Select.*, one of 'value'": lambda: run(values(1) ** tp.EarlyStop(1, "min")),
    r"another model's parameters": lambda: (step() ** learn(sgd(plain_net())))(net, batches()[0]),
    r"needs a loss tensor.*Select": lambda: (step() ** zero**backward**optimize)(net, batches()[0]),
    r"Pass criterion=": lambda: (tp.Step() ** learn(opt))(net, batches()[0]),
    r"3 parts.*forward=": lambda: step()(net, (*batches()[0], 1)),
    r"chain\(module, sample\)": lambda: step()(batches()[0]),
    r"size= must give one number": lambda: tp.Epoch(step(), net, batches(), size=lambda _: -1).run(),
    r"calls one module": lambda: tp.Epoch(step(), (net, nn.Identity()), batches()).run(),
}


@pytest.mark.parametrize("message", WRONG_RUNS)
def test_a_wrong_run_is_refused(message):
    with pytest.raises(tp.PipelineError, match=message):
        WRONG_RUNS[message]()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_cuda_points_to_auto():
    with pytest.raises(tp.PipelineError, match='device="auto"'):
        tp.Epoch(step(device="cuda"), net, batches())


def test_a_detach_in_another_branch_is_fine():
    chain = loss ** tp.Split(tp.Detach() ** tp.Mean() ** tp.Log("loss"), zero**backward**optimize)
    assert tp.Epoch(chain, net, batches()).run().keys() == {"loss"}
