import contextlib
import io
import itertools
import os
import random
import threading
from multiprocessing.process import BaseProcess
from unittest import mock

import numpy as np
import torch
from torch.utils.data import Dataset

import torchpipe as tp
from torchpipe.distributed import ranks
from torchpipe.utils import launcher, nested


class Noisy(Dataset):
    """Each sample is its index and a draw from every kind of generator."""

    def __init__(self, length):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        draws = [torch.rand(()).item(), np.random.rand(), random.random(), tp.rng().random()]
        return index, torch.tensor(draws, dtype=torch.float64)


def plain(value):
    """Batches as lists, so that == compares them exactly."""
    return nested.map_tensors(lambda tensor: tensor.tolist(), value)


def take(batches, count=None):
    return [plain(batch) for batch in itertools.islice(batches, count)]


def read(cursor, count=None):
    return take((batch for batch, _ in cursor.open()), count)


def whole_pass(cursor):
    batches = read(cursor)
    cursor.advance()
    return batches


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def seed_all(seed):
    torch.default_generator.manual_seed(seed)  # torch.manual_seed also records a traceback for CUDA
    np.random.seed(seed)
    random.seed(seed)


def resources():
    """The processes, threads and descriptors that this process has now."""
    import psutil  # the cuda tests import this file, and run without it

    me = psutil.Process()
    return len(me.children(recursive=True)), threading.active_count(), len(os.listdir("/dev/fd"))


@contextlib.contextmanager
def time_limits():
    """Lists the seconds that the block is ready to wait for each process or thread."""
    limits = []

    def noting(join):
        return lambda self, timeout=None: (limits.append(timeout or 0), join(self, timeout))[1]

    with (
        mock.patch.object(BaseProcess, "join", noting(BaseProcess.join)),
        mock.patch.object(threading.Thread, "join", noting(threading.Thread.join)),
    ):
        yield limits


@contextlib.contextmanager
def as_rank(rank, world, mailbox):
    """Be one of several processes, in turn and rank 0 first. ``mailbox`` carries what rank 0 shares."""
    received = iter(list(mailbox))

    def share(value, source=0):
        if ranks.world_size() == 1:
            return value
        if rank == 0:
            mailbox.append(value)
            return value
        return next(received)

    real = ranks.rank, ranks.world_size, ranks.share
    ranks.rank = lambda: 0 if launcher._alone else rank
    ranks.world_size = lambda: 1 if launcher._alone else world
    ranks.share = share
    try:
        yield
    finally:
        ranks.rank, ranks.world_size, ranks.share = real
