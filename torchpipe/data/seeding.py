"""Seeding the RNGs by position, so that a sample's random numbers do not depend on workers, threads or a resume."""

import contextlib
import copy
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch

from torchpipe.utils import rng_state
from torchpipe.utils.rng_state import cuda_generators, is_generator, set_state_of, state_of
from torchpipe.utils.state_dicts import has_state

_MASK = 2**64 - 1
# What `derive_key` is given for each use of a pass's key. The samples of the pass take the numbers from 0.
SOURCE_KEYS, COLLATE_KEYS, BATCH_KEYS, RANK_KEYS = -1, -2, -3, -4


class _CurrentRNG(threading.local):
    value: tuple[int, int] | np.random.Generator | None = None  # the arguments of `derive_key`, until rng() is called


current_rng = _CurrentRNG()


def rng() -> np.random.Generator:
    """The NumPy generator of the sample that a Feed is loading, or of the batch that it is transforming.

    Its numbers depend only on the Feed's seed, the pass and the position, under ``threads`` too.
    Anywhere else, each call gives a new generator that is seeded from torch's.
    """
    if current_rng.value is None:
        return np.random.default_rng(draw_seed())
    if isinstance(current_rng.value, tuple):
        current_rng.value = np.random.default_rng(derive_key(*current_rng.value))
    return current_rng.value


def draw_seed() -> int:
    """Draw a seed from torch's global RNG."""
    return int(torch.randint(2**62, (), device="cpu"))


def derive_key(key: int, *numbers: int) -> int:
    """Derive an independent 64-bit key from ``key``, by one SplitMix64 step for each number."""
    for number in numbers:
        key = (key + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return key


class StateGroup:
    """A group of RNGs, and of objects with a ``state_dict``, whose states are saved and restored together.

    Attributes:
        rng_count: The number of members that come before those that ``with_states_of`` added.
    """

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = list(members)
        self.rng_count = len(self.members)

    @classmethod
    def stored_on(cls, *owners: Any) -> "StateGroup":
        """The RNGs that are attributes of ``owners``, such as a sampler's ``generator``."""
        values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        return cls({id(value): value for value in values if is_generator(value)}.values())

    def with_states_of(self, *others: Any) -> Self:
        """Add those of ``others`` that have a ``state_dict`` or are RNGs."""
        added = [other for other in others if has_state(other) or is_generator(other)]
        self.members = list({id(member): member for member in [*self.members, *added]}.values())
        return self

    def after_globals(self) -> "StateGroup":
        """A group of the global RNGs, followed by these members."""
        group = StateGroup([*GLOBAL_RNGS.members, *self.members])
        group.rng_count = GLOBAL_RNGS.rng_count + self.rng_count
        return group

    def get(self) -> list[Any]:
        """Return a copy of each member's state."""
        return [_copy(each, each.state_dict()) if has_state(each) else state_of(each) for each in self.members]

    def set(self, states: list[Any]) -> None:
        """Restore the first members, as many as there are ``states``."""
        for member, state in zip(self.members, states):
            if has_state(member):
                member.load_state_dict(_copy(member, state))
            else:
                set_state_of(member, state)

    def are_at(self, states: list[Any]) -> bool:
        return all(map(is_same_state, self.get(), states))

    @contextlib.contextmanager
    def borrowed(self, states: list[Any] | None = None) -> Iterator[None]:
        """Run a block, from ``states`` if given, and then restore the states from before the block."""
        before = self.get()
        try:
            self.set(states or [])
            yield
        finally:
            self.set(before)


def _copy(member: Any, state: Any) -> Any:
    return state if hasattr(type(member), "copies_its_state") else copy.deepcopy(state)


def is_same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and first.equal(second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):  # a container with tensors or arrays in it
        if isinstance(first, dict):
            return first.keys() == second.keys() and all(is_same_state(first[key], second[key]) for key in first)
        return len(first) == len(second) and all(map(is_same_state, first, second))


NO_RNGS = StateGroup([])
GLOBAL_RNGS = StateGroup([random, np.random, torch.default_generator])


class DrawDetector:
    """Detects draws from ``rng()`` and, with ``of_globals``, from the global RNGs. A ``with`` block undoes them."""

    def __init__(self, *, of_globals: bool = True) -> None:
        self._of_globals = of_globals
        self.drew = False
        self._python: Any = None
        self._next_words: list[int] = []  # what Python's RNG gives next from that state
        self._had_normal = False

    def _states(self) -> list[Any]:
        """As ``GLOBAL_RNGS.get()``, which takes as long as many cheap samples take to load."""
        return [self._python_state(), rng_state._numpy_state(), torch.get_rng_state()] if self._of_globals else []

    def _python_state(self) -> Any:
        """Setting the state is cheaper than reading it, so it is kept for as long as the next raw draws match it."""
        words = enumerate(self._next_words, 1)
        drawn = next((count for count, word in words if random.getrandbits(32) != word), 0)
        if drawn or not self._next_words:
            version, state, normal = random.getstate()
            self._python = version, (*state[:-1], max(0, state[-1] - drawn)), normal
            # Using a buffered normal value takes no raw draw, and a state that has one may be restored later.
            self._had_normal |= normal is not None
            random.setstate(self._python)
            self._next_words = [] if self._had_normal else [random.getrandbits(32), random.getrandbits(32)]
        random.setstate(self._python)
        return self._python

    def start(self) -> Self:
        self._before = self._states()
        return self

    def has_drawn(self) -> bool:
        """Whether anything has drawn since ``start``. Call this inside a ``with`` block or a ``seed_scope``."""
        return not (isinstance(current_rng.value, tuple) and all(map(is_same_state, self._before, self._states())))

    def __enter__(self) -> Self:
        self._outer, current_rng.value = current_rng.value, (0, 0)
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.drew = self.has_drawn()
        current_rng.value = self._outer
        if self.drew:
            GLOBAL_RNGS.set(self._before)


def reseed(key: int, number: int) -> None:
    """Seed ``rng()`` and the global RNGs. Call this only inside ``seed_scope``, which restores them."""
    current_rng.value = key, number
    key = derive_key(key, number)
    torch.default_generator.manual_seed(key)
    random.seed(key)
    # NumPy and torch run the same algorithm on 32 bits of seed, so equal bits would give them equal numbers.
    np.random.seed(key >> 32)


def reseed_each(generators: Iterable[Any], key: int) -> None:
    """Seed the RNGs that a dataset or a transform holds, each with a different seed."""
    for generator in generators:
        key = derive_key(key, 0)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(key)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(key).state
        else:
            generator.seed(key if isinstance(generator, random.Random) else key >> 32)


@contextlib.contextmanager
def seed_scope(rngs: StateGroup, device: torch.device | None = None) -> Iterator[Callable[[int, int], None]]:
    """Yield a function ``seed(key, number)``, and restore all that it seeds at the end of the block.

    The function seeds ``rng()``, the RNG of a CUDA ``device``, and ``rngs``, which is NO_RNGS or GLOBAL_RNGS.
    """
    on_device = []
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        on_device = [cuda_generators()[device.index]]

    def seed(key: int, number: int) -> None:
        if rngs is GLOBAL_RNGS:
            reseed(key, number)
        else:
            current_rng.value = key, number
        for generator in on_device:
            generator.manual_seed(derive_key(key, number))

    outer, before = current_rng.value, [(each, state_of(each)) for each in [*rngs.members, *on_device]]
    try:
        yield seed
    finally:
        current_rng.value = outer
        for generator, state in before:
            set_state_of(generator, state)
