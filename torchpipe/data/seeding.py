"""Randomness that depends only on where in the data it is drawn."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchpipe.base.generators import is_generator, set_state_of, state_of

_WORD = 2**64 - 1
# The parts of a pass that have keys. Its samples have the numbers from 0.
SOURCE_KEYS, COLLATE_KEYS, BATCH_KEYS, RANK_KEYS = -1, -2, -3, -4


class _Current(threading.local):
    source: tuple[int, int] | np.random.Generator | None = None  # the arguments of `mix`, until rng() is called


_current = _Current()


def rng() -> np.random.Generator:
    """The NumPy generator of the sample that a Feed is loading, or of the batch that it is transforming.

    Its numbers depend only on the Feed's seed, the pass and the position, under ``threads`` too.
    Anywhere else, each call gives a new generator that is seeded from torch's.
    """
    if _current.source is None:
        return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
    if isinstance(_current.source, tuple):
        _current.source = np.random.default_rng(mix(*_current.source))
    return _current.source


def mix(key: int, word: int) -> int:
    """A 64-bit key for one part, ``word``, of what ``key`` stands for. This is SplitMix64."""
    key = (key + (word + 1) * 0x9E3779B97F4A7C15) & _WORD
    key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _WORD
    return key ^ (key >> 31)


class Generators:
    """Random generators of Python, NumPy or torch, whose states are read and set together as storable values."""

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = list(members)

    @classmethod
    def stored_on(cls, *owners: Any) -> "Generators":
        """The generators that are attributes of ``owners``, such as a sampler's ``generator``."""
        values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        return cls({id(value): value for value in values if is_generator(value)}.values())

    def get(self) -> list[Any]:
        return [state_of(member) for member in self.members]

    def set(self, states: list[Any]) -> None:
        for member, state in zip(self.members, states, strict=True):
            set_state_of(member, state)

    def are_at(self, states: list[Any]) -> bool:
        return all(a.equal(b) if torch.is_tensor(a) else a == b for a, b in zip(self.get(), states))

    @contextlib.contextmanager
    def borrowed(self, states: list[Any] | None = None) -> Iterator[None]:
        """Run a block, from ``states`` if given, and leave the generators as they were before it."""
        before = self.get()
        try:
            if states is not None:
                self.set(states)
            yield
        finally:
            self.set(before)


NONE = Generators([])
TORCH = Generators([torch.default_generator])
OTHERS = Generators([random, np.random])
GLOBALS = Generators([*OTHERS.members, *TORCH.members])


@contextlib.contextmanager
def seeding(chosen: Generators, device: torch.device | None = None) -> Iterator[Callable[[int, int], None]]:
    """Give ``seed(key, word)``, which seeds ``rng()`` and NONE, TORCH or all GLOBALS. They are put back afterwards."""
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        chosen = Generators([*chosen.members, torch.cuda.default_generators[device.index]])
    of_torch = [member.manual_seed for member in chosen.members if isinstance(member, torch.Generator)]
    others = random in chosen.members

    def seed(key: int, word: int) -> None:
        _current.source = key, word
        if of_torch:
            key = mix(key, word)
            for manual_seed in of_torch:
                manual_seed(key)
        if others:
            random.seed(key)
            # NumPy and torch run one algorithm on 32 bits of seed, so equal bits would give them equal numbers.
            np.random.seed(key >> 32)

    outer = _current.source
    try:
        with chosen.borrowed():
            yield seed
    finally:
        _current.source = outer


_told: dict[int, int] = {}


def tell_epoch(listeners: Iterable[Any], epoch: int, *, again: bool = True) -> bool:
    """Call ``set_epoch`` where there is one, and say whether any was called.

    With ``again=False``, only on those that someone has told another epoch in the meantime.
    """
    told = False
    for identity, listener in {id(listener): listener for listener in listeners}.items():
        if hasattr(listener, "set_epoch") and (again or _told.get(identity) != epoch):
            listener.set_epoch(epoch)
            _told[identity], told = epoch, True
    return told


def with_inner(dataset: Any) -> list[Any]:
    """A dataset and those that torch's Subset, ConcatDataset and ChainDataset hide inside it."""
    if isinstance(dataset, torch.utils.data.Subset):
        return [dataset, *with_inner(dataset.dataset)]
    if isinstance(dataset, (torch.utils.data.ConcatDataset, torch.utils.data.ChainDataset)):
        return [dataset, *(inner for part in dataset.datasets for inner in with_inner(part))]
    return [dataset]
