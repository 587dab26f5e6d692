"""tp.profile, on a clock that only the test moves."""

import json
import time
import types

import pytest
import torch

import torchpipe as tp
from tests.helpers import learn
from tests.runs import looped, mlp, points, training, validation
from torchpipe.diagnose import profiling


@pytest.fixture
def spend(monkeypatch):
    """``spend(seconds)`` is a function that takes so long and returns its argument."""
    # In a library's object, or the trial would turn the clock back.
    clock = types.ModuleType("clock")
    clock.now = 1.0
    monkeypatch.setattr(profiling, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def spending(seconds):
        def slow(data):
            clock.now += seconds
            return data

        return slow

    return spending


def test_each_operator_gets_its_own_time(spend):
    data = tp.Feed(points(), 16, batch_transform=spend(0.01))
    at_the_end = tp.Select("loss") ** tp.Max() ** spend(5)
    result = tp.profile(training(None, data, tp.Split(spend(0.03)), tp.Every(2, spend(0.02)), at_the_end), batches=10)
    assert [seconds for name, seconds in result.operators if name == "slow"] == pytest.approx([0.03, 0.01])
    assert sum(seconds for _, seconds in result.operators) == pytest.approx(0.04)
    assert (result.waiting, result.seconds, result.end_of_pass) == pytest.approx((0.01, 0.05, 5))
    assert (result.batches, result.samples_per_second) == (10, pytest.approx(16 / 0.05))
    assert result.bottleneck.startswith("The bottleneck is slow, with 60%")
    assert "320 samples/s" in str(result) and "<td" in result._repr_html_()


def test_slow_data_or_a_slow_model_is_named(spend):
    net = mlp()
    net.register_forward_pre_hook(lambda _, args: spend(0.01)(args))
    assert "the model, with 100%" in tp.profile(validation(net)).bottleneck
    slow = tp.profile(training(net, tp.Feed(points(), 16, batch_transform=spend(0.03)))).bottleneck
    assert "waiting for data, with 75%" in slow and "workers=" in slow


def test_warm_up_is_not_timed_and_windows_are_whole(spend):
    net = mlp()
    first = tp.If(lambda _: tp.context().batch < 4, spend(9), spend(1))
    chain = first ** tp.Step(torch.nn.CrossEntropyLoss()) ** learn(torch.optim.SGD(net.parameters()), accumulate=4)
    result = tp.profile(tp.Epoch(chain, net, [points()]), batches=6, warmup=1)
    assert (result.batches, result.seconds) == (8, 1)


def test_the_real_clock_and_memory():
    held = []

    def hungry(data):
        time.sleep(0.002)
        held[:] = held or [torch.ones(200 << 20, dtype=torch.uint8)]

    lean, fat = tp.profile(training(), batches=2), tp.profile(training(None, None, hungry), batches=2)
    assert dict(fat.operators)["hungry"] >= 0.002
    assert 150 << 20 < fat.peak_ram - lean.peak_ram < 300 << 20
    assert fat.peak_gpu is None


def test_the_trace_names_the_operators(tmp_path):
    tp.profile(training(None, None, tp.Log('say "\\"')), batches=2, trace=tmp_path / "trace.json")
    names = [event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("Backward()") == profiling.TRACED_BATCHES and "aten::addmm" in names


def test_what_cannot_be_profiled_is_refused():
    with pytest.raises(tp.PipelineError, match="one Epoch"):
        tp.profile(looped())
    with pytest.raises(tp.PipelineError, match="iterator"):
        tp.profile(training(None, iter([points()])))
    with pytest.raises(tp.PipelineError, match="StopAfter"):
        tp.profile(training(None, None, tp.StopAfter(0)))
