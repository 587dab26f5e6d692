"""The Feeds whose positions and caches are stored."""

import itertools
import lzma
import random
import warnings

import numpy as np
import torch
from torch.utils import data

import torchpipe as tp

COUNT, BATCH = 22, 2
TAKEN = 4  # the batches of the second pass that came before the stored position


def numbers():
    return torch.arange(COUNT)


def ready():
    return list(numbers().split(BATCH))


def seeded():
    return torch.Generator().manual_seed(5)


def jitter(sample):
    return sample + torch.rand(()) + random.random() + np.random.rand() + tp.rng().random()


class Numbers(data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return torch.as_tensor(index)


class Stream(data.IterableDataset):
    """Differs from pass to pass, so that a lost count of passes shows."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(numbers() + 100 * self.epoch)


class SplitsItself(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(numbers()[info.id :: info.num_workers])


class Bookmarked:
    def __init__(self, items):
        self.items, self.at = items, 0

    def __iter__(self):
        while self.at < len(self.items):
            self.at += 1
            yield self.items[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Shuffling:
    """Keeps a generator, which a position must hold."""

    def __init__(self):
        self.generator = random.Random(5)

    def __iter__(self):
        return iter(sorted(ready(), key=lambda _: self.generator.random()))


def samples():
    yield from numbers()


def batches():
    yield from ready()


def calls():
    return itertools.cycle(ready()).__next__


def distributed_sampler():
    return data.DistributedSampler(Numbers(), tp.distributed.world_size(), tp.distributed.rank())


def own_part():
    return numbers()[tp.distributed.rank() :: tp.distributed.world_size()]


# These draw nothing from torch or NumPy.
FIXED = {
    "tensors": lambda: tp.Feed((numbers(), -numbers()), BATCH),
    "columns": lambda: tp.Feed({"x": numbers().numpy(), "y": numbers()}, 3, drop_last=True),
    "dataset": lambda: tp.Feed(Numbers(), BATCH),
    "listed sampler": lambda: tp.Feed(numbers(), BATCH, sampler=range(COUNT)[::-1]),
    "list of batches": lambda: tp.Feed(ready()),
    "loader": lambda: tp.Feed(data.DataLoader(Numbers(), BATCH)),
    "loader with a batch sampler": lambda: tp.Feed(data.DataLoader(Numbers(), batch_sampler=ready()[::-1])),
    "loader of a stream": lambda: tp.Feed(data.DataLoader(Stream(), BATCH)),
    "stream of samples": lambda: tp.Feed(Stream(), BATCH),
    "stream of samples in workers": lambda: tp.Feed(Stream(), BATCH, workers=2),
    "stream that splits itself": lambda: tp.Feed(SplitsItself(), BATCH, workers=2),
    "stream of samples with state": lambda: tp.Feed(Bookmarked(numbers()), BATCH),
    "stream with state in threads": lambda: tp.Feed(Bookmarked(numbers()), BATCH, threads=2),
    "stream of batches with state": lambda: tp.Feed(Bookmarked(ready())),
    "stream with a generator": lambda: tp.Feed(Shuffling()),
    "generator function of samples": lambda: tp.Feed(samples, BATCH),
    "generator function of batches": lambda: tp.Feed(batches),
    "function of one batch": lambda: tp.Feed(calls()),
    "one-shot iterator": lambda: tp.Feed(itertools.cycle(ready())),
    "feed of a feed": lambda: tp.Feed(tp.Feed(numbers(), BATCH)),
    "sharded": lambda: tp.Feed(own_part(), BATCH, sharded=True),
    # The shorter member has restarted before the stored position.
    "mapping": lambda: tp.Feed({"long": tp.Feed(numbers(), BATCH), "short": ready()[:3]}),
}
DRAWN = {
    "shuffled": lambda: tp.Feed(numbers(), BATCH, shuffle=True),
    "shuffled with a seed": lambda: tp.Feed(numbers(), BATCH, shuffle=True, seed=3),
    "random transform": lambda: tp.Feed(Numbers(), BATCH, shuffle=True, transform=jitter, workers=2),
    "random batch transform": lambda: tp.Feed(numbers(), BATCH, batch_transform=jitter),
    "random stream transform": lambda: tp.Feed(Stream(), BATCH, transform=jitter),
    "random sampler": lambda: tp.Feed(numbers(), BATCH, sampler=data.RandomSampler(Numbers(), generator=seeded())),
    "distributed sampler": lambda: tp.Feed(numbers(), BATCH, sampler=distributed_sampler()),
    "shuffled loader": lambda: tp.Feed(data.DataLoader(Numbers(), BATCH, shuffle=True)),
    "loader with a generator": lambda: tp.Feed(data.DataLoader(Numbers(), BATCH, shuffle=True, generator=seeded())),
    "loader with workers": lambda: tp.Feed(data.DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1)),
    "shuffled mapping": lambda: tp.Feed({n: tp.Feed(numbers()[:n], BATCH, shuffle=True) for n in (COUNT, 6)}),
}
FEEDS = FIXED | DRAWN
ON_TWO_RANKS = [
    "shuffled",
    "distributed sampler",
    "sharded",
    "shuffled loader",
    "stream of samples",
    "stream of batches with state",
    "mapping",
]
# These have no indices and no state of their own, so a resume reads up to the position, and says so.
REPLAYED = {
    "loader of a stream",
    "stream of samples",
    "stream of samples in workers",
    "stream that splits itself",
    "stream with a generator",
    "generator function of samples",
    "generator function of batches",
    "function of one batch",
    "one-shot iterator",
    "random stream transform",
}
# These never end, so they have only one pass.
ENDLESS = {"function of one batch", "one-shot iterator"}


def draws():
    """Tells whether torch and NumPy still draw as they did when the positions were stored."""
    of_torch = torch.randperm(COUNT, generator=seeded()), torch.rand(2, generator=seeded())
    return [*(values.tolist() for values in of_torch), np.random.default_rng(5).random()]


def plain(batch):
    if isinstance(batch, dict):
        return {name: plain(part) for name, part in batch.items()}
    return [plain(part) for part in batch] if isinstance(batch, (tuple, list)) else batch.tolist()


def read(iterator, most=2 * COUNT):
    return [plain(batch) for batch in itertools.islice(iterator, most)]


def up_to_the_position(kind, feed):
    """The batches before the stored position, and the iterator that stands at it."""
    torch.manual_seed(0)
    first_pass = [] if kind in ENDLESS else read(feed)
    iterator = iter(feed)
    return first_pass + read(iterator, TAKEN), iterator


def from_the_position(kind, feed, iterator):
    """The rest of the pass, and the next pass."""
    rest = read(iterator)
    torch.manual_seed(2)  # a plain loader draws each order from here, and that state is a Loop's to keep
    return rest + ([] if kind in ENDLESS else read(feed))


def stored_positions(release, name):
    with lzma.open(release / f"{name}.pt.xz") as file:
        return torch.load(file, weights_only=True)


def assert_resumes(kind, stored):
    with FEEDS[kind]() as unbroken:
        before, iterator = up_to_the_position(kind, unbroken)
        after = from_the_position(kind, unbroken, iterator)
    torch.manual_seed(1)  # so that a Feed that drew its seed afresh would differ
    with FEEDS[kind]() as resumed, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tp.TorchpipeWarning)
        resumed.load_state_dict(stored[kind]["state"])
        assert from_the_position(kind, resumed, iter(resumed)) == after
    ours = [str(each.message) for each in caught if each.category is tp.TorchpipeWarning]
    assert ["reads and discards" in message for message in ours] == [True] * (kind in REPLAYED)
    # Were the order of a pass to change, the two above would agree, and yet a resume would repeat some samples.
    assert before == stored[kind]["before"]


def rows():
    return torch.arange(-12.0, 12.0).reshape(8, 3)


def doubled(sample):
    return 2 * sample


# A cache's key holds the version of each package that it names. So these hold exact numbers, and no function of torch.
CACHED = {
    "list": lambda **options: tp.Feed([(row, index) for index, row in enumerate(rows())], 3, **options),
    "tensors": lambda **options: tp.Feed({"x": rows(), "y": torch.arange(8)}, 3, **options),
    "function": lambda **options: tp.Feed(list(rows()), 3, transform=doubled, **options),
    "chain": lambda **options: tp.Feed(list(rows()), 3, transform=tp.Lambda(abs) ** tp.data.Normalize(1, 2), **options),
}
