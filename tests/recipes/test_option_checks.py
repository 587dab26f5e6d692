"""fit, evaluate and predict refuse a wrong argument in their own terms, since their caller wrote no operator."""

import pickle
import re

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler

import torchpipe as tp
from tests.helpers import batches, plain_net, samples, sgd

CE = nn.CrossEntropyLoss()
OPERATORS = r"\b(?:Step|Select|Optimize|ClipGrad|EarlyStop|Save|Metric|Epoch|Loop|Schedule)\b"


def recipe(module=None, train=None, valid=None, **options):
    net = plain_net()
    options = {"optimizer": sgd(net), "criterion": CE, "epochs": 1, "progress": False, "device": "cpu", **options}
    return tp.recipe(net if module is None else module, train or batches(), valid, **options)


def plateau():
    return lr_scheduler.ReduceLROnPlateau(sgd(plain_net()))


def feeds():
    return [tp.Feed(samples(), 4), tp.Feed(samples(), 4)]


MISTAKES = [
    ("clip must be a positive number", lambda: recipe(clip=0)),
    ("clip must be a positive number", lambda: recipe(clip="1")),
    (r"delta is the smallest.*Write 0\.1\.", lambda: recipe(patience=1, delta=-0.1)),
    ("delta is the smallest.*Write 0 ", lambda: recipe(restore=True, delta=float("nan"))),
    ("scheduler= needs a scheduler", lambda: recipe(scheduler="cosine")),
    ("scheduler= needs a scheduler", lambda: recipe(scheduler=lr_scheduler.StepLR)),
    ("scheduler= needs a scheduler", lambda: recipe(scheduler=sgd(plain_net()), schedule_on="epoch")),
    ('Write schedule_on="metric"', lambda: recipe(scheduler=plateau(), schedule_on="epoch")),
    ('Write schedule_on="metric"', lambda: recipe(scheduler=plateau(), schedule_on="update")),
    ("validate_every=4 must be a multiple of accumulate=3", lambda: recipe(validate_every=4, accumulate=3)),
    ("accumulate must be a whole number", lambda: recipe(validate_every=4, accumulate=0)),
    ("model must be a torch.nn.Module", lambda: recipe(torch.relu)),
    ("model must be a torch.nn.Module", lambda: tp.evaluate(torch.relu, samples(), criterion=CE)),
    ("model must be a torch.nn.Module", lambda: tp.predict(torch.relu, samples(), stream=True)),
    ("not one module.*step=lambda", lambda: recipe((plain_net(), plain_net()))),
    ("not one module.*step=lambda", lambda: tp.predict({"a": plain_net()}, samples())),
    ('name them: {"a": feed', lambda: recipe(train=feeds())),
    ('name them: {"a": feed', lambda: recipe(valid=tuple(feeds()))),
    ('name them: {"a": feed', lambda: tp.predict(plain_net(), feeds())),
    ("A metric is an instance", lambda: recipe(metrics={"accuracy": tp.Accuracy})),
    ("A metric is an instance", lambda: recipe(valid=samples(), valid_metrics={"accuracy": "accuracy"})),
    ("A metric is an instance", lambda: tp.evaluate(plain_net(), samples(), metrics={"accuracy": tp.Accuracy})),
    ("monitor='f' is not logged", lambda: recipe(monitor="f")),
    ("monitor='f' better.*mode=\"max\"", lambda: recipe(metrics={"f": F.cross_entropy}, monitor="f", patience=1)),
    ("monitor='f' better", lambda: recipe(metrics={"f": F.cross_entropy}, monitor="f", save="best.pt", mode="auto")),
    ("monitor='own' better", lambda: recipe(step=tp.Step, monitor="own", restore=True)),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_a_wrong_argument_is_refused_before_the_run_and_no_operator_is_named(message, mistake):
    with pytest.raises(tp.PipelineError, match=message) as caught:
        mistake()
    assert not re.findall(OPERATORS, str(caught.value))


def accuracy():
    return torchmetrics.Accuracy("multiclass", num_classes=3)


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 1, "delta": 0.1, "validate_every": 4, "accumulate": 2},
        {"metrics": {"f": F.cross_entropy}, "monitor": "f", "mode": "min"},
        {"metrics": {"f": F.cross_entropy}, "monitor": "f", "patience": None},
        {"metrics": {"plain_Loss": F.cross_entropy}, "monitor": "plain_Loss"},
        {"metrics": {"f": accuracy()}, "monitor": "f"},
        {"metrics": {"f": tp.Metric(accuracy())}, "monitor": "f"},
        {"metrics": {"f": torchmetrics.MetricCollection({"top": accuracy()})}, "monitor": "f/top"},
    ],
)
def test_the_nearest_correct_arguments_are_accepted(options):
    assert recipe(**{"patience": 1, **options}).run()["train/loss"]


@pytest.mark.parametrize("stream", [False, True])
def test_several_modules_work_with_a_step_function(stream):
    nets, x = (nn.Linear(2, 2), nn.Dropout(0.5)), torch.randn(4, 2)
    outputs = tp.predict(nets, x, step=lambda nets, x: (None, nets[1](nets[0](x)), None), stream=stream)
    torch.testing.assert_close(torch.cat(list(outputs)) if stream else outputs, nets[0](x))


@pytest.mark.parametrize("output", [None, 0.5, (), (None,), torch.ones(4, 3), (torch.ones(4, 3), None), {"loss": 0}])
def test_a_step_function_must_give_loss_predictions_and_targets(output):
    with pytest.raises(tp.PipelineError, match=r"step= must give \(loss, predictions, targets\)"):
        tp.predict(plain_net(), samples(), step=lambda module, sample: output)


def test_the_select_after_a_users_step_prints_as_the_public_one_and_its_older_name_unpickles():
    assert re.search(r"\bSelect\(loss=0\) \*\* ZeroGrad", repr(recipe(step=tp.Step)))
    assert pickle.loads(b"ctorchpipe.recipes.parts\nSelect\n.") is tp.Select
