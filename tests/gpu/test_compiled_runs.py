"""``compile=True`` on a GPU: resuming, memory and waits of the host."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.gpu.helpers import Reader, assert_resumes_exactly, forbid_host_syncs, sequences, training
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, run, samples, sgd

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_dropout_and_batch_norm_resume_exactly(precision, tmp_path):
    def build():
        net, feed = noisy_net(), tp.Feed(samples(64), 8, shuffle=True, device="cuda")
        return net, training(net, torch.optim.AdamW(net.parameters()), feed, precision=precision, compile=True)

    assert_resumes_exactly(build, tmp_path)


def test_an_lstm_trains_as_an_eager_one():
    def trained(compile):
        torch.manual_seed(0)
        net = Reader()
        with warnings.catch_warnings(action="ignore", category=tp.TorchpipeWarning):  # that cuDNN's kernels run
            run(training(net, torch.optim.AdamW(net.parameters()), tp.Feed(sequences(), 8), compile=compile))
        return net

    assert_same_weights(trained(True), trained(False), 1e-4)


@pytest.mark.parametrize("compile, precision", [(False, "bf16"), (True, "bf16"), (True, "fp16")])
@pytest.mark.filterwarnings("ignore:train.grad_norm is")  # it is infinite where the scaler skips an update
def test_a_training_batch_makes_no_host_sync(compile, precision, monkeypatch):
    def watch(batch):
        forbid_host_syncs(12 <= tp.context().batch < 23)
        return batch

    monkeypatch.setattr("torchpipe.report.outputs.REFRESH_SECONDS", 1000)
    net = noisy_net()
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = tp.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 2))
    branches = tp.Split(
        learn(optimizer, tp.GradNorm(), tp.ClipGrad(1.0), accumulate=2) ** tp.EMA(net, 0.9) ** schedule,
        tp.Select("loss") ** tp.Split(*(kind() ** tp.Log(kind.__name__) for kind in (tp.Mean, tp.Std, tp.Max))),
        tp.Select("loss") ** tp.Log("loss"),
        tp.Select("predictions", "targets") ** tp.Accuracy(topk=2) ** tp.Log("accuracy"),
    )
    weighted = tp.Step(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), device="cuda", precision=precision)
    feed = tp.Feed(samples(96), 4, shuffle=True)
    try:
        history = run(tp.Epoch(tp.Lambda(watch) ** weighted**branches, net, feed, compile=compile))
    finally:
        forbid_host_syncs(False)
    assert len(history["train/loss"]) == 24


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_frozen_base_is_not_copied(precision):
    def peak(compile):
        gc.collect()
        before = torch.cuda.memory_allocated()
        base = nn.Sequential(nn.Linear(6, 4096), *(nn.Linear(4096, 4096) for _ in range(8))).requires_grad_(False)
        net = nn.Sequential(base, nn.Linear(4096, 3)).to("cuda")
        torch.cuda.reset_peak_memory_stats()
        run(training(net, sgd(net[1]), batches(6, 16), precision=precision, compile=compile))
        return torch.cuda.max_memory_allocated() - before

    eager = peak(False)
    assert peak(True) < 1.3 * eager


def test_finished_runs_give_their_memory_back():
    def reserved_after_a_run():
        net = nn.Sequential(nn.Linear(6, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 3))
        feed = tp.Feed(samples(64), 8, transform=copy.copy, device="cuda")
        run(training(net, torch.optim.AdamW(net.parameters()), feed, compile=True))
        del net, feed
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    reserved = [reserved_after_a_run() for _ in range(5)]
    assert reserved[-1] - reserved[1] < 16 << 20, reserved  # one copy of the wide layer


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_module_that_the_user_compiled_with_reduce_overhead_trains_as_a_plain_one(accumulate):
    nets = plain_net().to("cuda"), plain_net().to("cuda")
    for module in (nets[0], torch.compile(nets[1], mode="reduce-overhead")):
        run(training(module, sgd(module), batches(8, 8), accumulate=accumulate))
    assert_same_weights(*nets, 1e-4)
