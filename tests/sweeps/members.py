"""A small member that shuffles and drops out, and its run alone."""

import os
import signal

import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, samples

X, Y = samples(36)
FOLDS = torch.arange(len(X)) % 2


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


def build(lr=0.1, fold=0, *, epochs=2, net=None, after=None, **options):
    net, held = net or network(), fold == FOLDS
    options |= {"optimizer": torch.optim.SGD(net.parameters(), lr, momentum=0.9), "criterion": nn.CrossEntropyLoss()}
    options |= {"metrics": {"accuracy": tp.Accuracy()}, "epochs": epochs, "batch_size": 6, "after": after}
    return tp.recipe(net, (X[~held], Y[~held]), (X[held], Y[held]), **options)


def build_and_die_once(lr, fold, *, marker, epoch=1):
    """The member with fold 1 kills its process after an epoch whose checkpoint is not written yet."""

    def die(summaries):
        if fold == 1 and tp.context().epoch == epoch and not os.path.exists(marker):
            open(marker, "x").close()
            os.kill(os.getpid(), signal.SIGKILL)

    return build(lr, fold, after=die)


def alone(point, make=build):
    """The History and the model of one run, as a user would write it without a sweep."""
    tp.seed(point.get("seed", 0))
    loop = make(**{key: value for key, value in point.items() if key != "seed"})
    loop.progress = False
    return loop.run(), loop.find(tp.Epoch)[0].module


def assert_each_equals_its_run_alone(runs, make=build):
    for point, history in zip(runs.points, runs, strict=True):
        expected, net = alone(point, make)
        assert dict(history) == dict(expected)
        if history.run_dir is None:
            assert torch.equal(runs.predict(X, **point)[0], tp.predict(net, X))
        else:
            assert_same_weights(tp.load_checkpoint(history.run_dir, network()), net)
