"""What the tests of files, folders and stores share."""

import threading

import torch

import torchpipe as tp
from tests.helpers import batches, learn, plain_net, report, step


def loop_at(where, *more, net=None, epochs=2, side=None, hparams=None, name="train", **options):
    """A Loop of five batches a round. ``more`` are further stages, and ``options`` are the RunDir's."""
    net = net or plain_net()
    opt = torch.optim.Adam(net.parameters(), 0.01)
    chain = step() ** tp.Split(learn(opt), report(), tp.Lambda(side or (lambda _: None)))
    run_dir = where and tp.RunDir(where, **{"resume": True, "source": False, **options})
    train = tp.Epoch(chain, net, batches(), name=name)
    return tp.Loop(train, *more, epochs=epochs, run_dir=run_dir, hparams=hparams, progress=False)


def scores(*values):
    """A stage that gives the next of ``values`` in each round, as a loss."""
    return (lambda _: {"loss": values[tp.context().epoch]}) ** tp.Select("loss")


class Died(BaseException):
    """Ends a launch as a kill would: with no checkpoint, and without waiting for uploads."""


def dies_in(epoch):
    def die(value):
        if tp.context().epoch == epoch:
            raise Died
        return value

    return tp.Lambda(die)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def wait_for_uploads(_=None):
    for thread in threading.enumerate():
        if thread.name == "torchpipe-upload":
            thread.join()
