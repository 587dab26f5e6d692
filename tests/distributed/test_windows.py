"""Signals that find several processes inside a window, or each at another batch."""

import signal

import pytest
import torch

import torchpipe as tp
from tests.distributed.scenario import build, outcome
from tests.distributed.test_ranks import assert_close, interrupt
from tests.helpers import learn, plain_net, report, run, samples, sgd, step
from tests.state.scenario import at_calls
from torchpipe.distributed import launch, rank
from torchpipe.loop import batch_loop


def saved_windows(folder):
    state = torch.load(max(folder.glob("checkpoints/*.pt")))
    updates = [own for each in state["ranks"] for own in each["operators"] if own and "gradients" in own]
    return state["position"]["step"], sum(update["gradients"] is not None for update in updates)


def relaunched(folder, **options):
    return outcome(*build(seed=9, run_dir=tp.RunDir(folder, resume=True), **options))


def test_a_signal_waits_for_the_window_to_close(tmp_path):
    launch(lambda: interrupt(tmp_path, 3), 3)
    assert saved_windows(tmp_path) == (4, 0)


@pytest.mark.parametrize("processes", [1, 3])
def test_a_large_window_that_takes_too_long_is_stored_once(processes, tmp_path, monkeypatch):
    monkeypatch.setattr("torchpipe.core.update.MOST_GRADIENT_BYTES", 0)
    monkeypatch.setattr(batch_loop, "ACCUMULATION_SECONDS", 0)
    launch(lambda: interrupt(tmp_path, 3), 3)
    assert saved_windows(tmp_path) == (3, 1)
    assert_close(launch(lambda: relaunched(tmp_path), processes), outcome(*build()))


def test_an_evaluation_that_a_signal_ends_starts_over(tmp_path):
    def script(folder, at=0):
        net = plain_net()
        evaluated = []
        ctrl_c = at_calls({at}, lambda: rank() == 0 and signal.raise_signal(signal.SIGINT))
        watch = tp.Split(report(), tp.Select("loss") ** tp.Log("now"), ctrl_c, evaluated.append)
        train = tp.Epoch(step() ** learn(sgd(net)), net, tp.Feed(samples(), 5))
        valid = tp.Epoch(step() ** watch, net, tp.Feed(samples(), 5))
        return dict(run(train, valid, epochs=2, run_dir=tp.RunDir(tmp_path / folder, resume=True))), len(evaluated)

    with pytest.raises(KeyboardInterrupt):
        launch(lambda: script("broken", at=7), 2)
    assert launch(lambda: script("broken"), 2) == (launch(lambda: script("unbroken"), 2)[0], 5)
