"""The description of a script, and which operator stopped a run."""

import pytest
import torch

import torchpipe as tp
from tests.helpers import batches, learn, plain_net, sgd, step


class Halt(tp.Operation):
    """Neither its repr, its attribute's name nor its reason shows its class or its argument."""

    def __init__(self, after):
        self._last = after
        self._unrelated = 7

    def forward(self, data):
        if tp.context().epoch + 1 >= self._last:
            tp.context().stop("enough")
        return data

    def __repr__(self):
        return "a halt"


def build(*stages, **options):
    net = plain_net()
    optimizer = sgd(net, 0.1)
    schedule = tp.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 3))
    train = tp.Epoch(step() ** learn(optimizer, tp.ClipGrad(2.0)) ** schedule, net, batches())
    return tp.Loop(train, *stages, epochs=9, progress=False, **options)


def test_one_description_has_the_settings_of_all_parts():
    settings = build(Halt(2), hparams={"width": 8}).state_dict()["script"]["settings"]
    assert settings["Halt"] == {"_last": 2} and settings["hparams"] == {"width": 8}
    assert settings["train/ClipGrad"]["norm"] == 2.0 and settings["train/module"]["0.type"] == "Linear"
    assert settings["train/optimizer"]["0.lr"] == 0.1 and settings["train/scheduler"]["step_size"] == 3


@pytest.mark.parametrize("afters, epochs", [((4, 8), 4), ((2, 6), 2)])
def test_a_run_continues_past_a_stop_only_if_the_operator_that_stopped_it_is_edited(afters, epochs):
    first, between, second = build(Halt(2), Halt(8)), build(Halt(2), Halt(8)), build(*map(Halt, afters))
    first.run()
    between.load_state_dict(first.state_dict())  # the record survives a resume
    with pytest.warns(tp.TorchpipeWarning, match="Halt has _last="):
        second.load_state_dict(between.state_dict(), allow_changes=True)
    second.run()
    assert second.state_dict()["position"]["epoch"] == epochs
