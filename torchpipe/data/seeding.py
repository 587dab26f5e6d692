"""Seeding the RNGs by position, so that a sample's random numbers do not depend on workers, threads or a resume."""

import contextlib
import copy
import functools
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch

from torchpipe.utils.rng_state import is_generator, set_state_of, state_of
from torchpipe.utils.state_dicts import has_state

_MASK = 2**64 - 1
# What `derive_key` is given for each use of a pass's key. The samples of the pass take the numbers from 0.
SOURCE_KEYS, COLLATE_KEYS, BATCH_KEYS, RANK_KEYS = -1, -2, -3, -4


class _CurrentRNG(threading.local):
    value: tuple[int, int] | np.random.Generator | None = None  # the arguments of `derive_key`, until rng() is called


_current = _CurrentRNG()


def rng() -> np.random.Generator:
    """The NumPy generator of the sample that a Feed is loading, or of the batch that it is transforming.

    Its numbers depend only on the Feed's seed, the pass and the position, under ``threads`` too.
    Anywhere else, each call gives a new generator that is seeded from torch's.
    """
    if _current.value is None:
        return np.random.default_rng(draw_seed())
    if isinstance(_current.value, tuple):
        _current.value = np.random.default_rng(derive_key(*_current.value))
    return _current.value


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


class Generators:
    """A group of RNGs, and of objects with a ``state_dict``, whose states are saved and restored together.

    Attributes:
        rng_count: The number of members that come before those that ``with_states_of`` added.
    """

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = list(members)
        self.rng_count = len(self.members)

    @classmethod
    def stored_on(cls, *owners: Any) -> "Generators":
        """The RNGs that are attributes of ``owners``, such as a sampler's ``generator``."""
        values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        return cls({id(value): value for value in values if is_generator(value)}.values())

    def with_states_of(self, *others: Any) -> Self:
        """Add those of ``others`` that have a ``state_dict`` or are RNGs."""
        added = [other for other in others if has_state(other) or is_generator(other)]
        self.members = list({id(member): member for member in [*self.members, *added]}.values())
        return self

    def get(self) -> list[Any]:
        """Return a copy of each member's state."""
        return [copy.deepcopy(each.state_dict()) if has_state(each) else state_of(each) for each in self.members]

    def set(self, states: list[Any]) -> None:
        """Restore the first members, as many as there are ``states``."""
        for member, state in zip(self.members, states):
            if has_state(member):
                member.load_state_dict(copy.deepcopy(state))
            else:
                set_state_of(member, state)

    def are_at(self, states: list[Any]) -> bool:
        return all(map(_is_same, self.get(), states))

    @contextlib.contextmanager
    def borrowed(self, states: list[Any] | None = None) -> Iterator[None]:
        """Run a block, from ``states`` if given, and then restore the states from before the block."""
        before = self.get()
        try:
            self.set(states or [])
            yield
        finally:
            self.set(before)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and first.equal(second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):  # a container with tensors or arrays in it
        if isinstance(first, dict):
            return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
        return len(first) == len(second) and all(map(_is_same, first, second))


NO_RNGS = Generators([])
GLOBAL_RNGS = Generators([random, np.random, torch.default_generator])


def _seed_globals(key: int) -> None:
    torch.default_generator.manual_seed(key)
    random.seed(key)
    # NumPy and torch run the same algorithm on 32 bits of seed, so equal bits would give them equal numbers.
    np.random.seed(key >> 32)


def reseed(key: int, number: int) -> None:
    """Seed ``rng()`` and the global RNGs. Call this only inside ``seed_scope``, which restores them."""
    _current.value = key, number
    _seed_globals(derive_key(key, number))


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
def seed_scope(
    rngs: Generators, device: torch.device | None = None, *, numpy_state: Callable[[], Any] | None = None
) -> Iterator[Callable[[int, int], None]]:
    """Yield a function ``seed(key, number)``, and restore all that it seeds at the end of the block.

    The function seeds ``rng()``, the RNG of a CUDA ``device``, and ``rngs``, which is NO_RNGS or GLOBAL_RNGS.
    ``numpy_state`` is a faster way to read the state of NumPy's global RNG.
    """
    on_device = []
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        on_device = [torch.cuda.default_generators[device.index]]

    def seed(key: int, number: int) -> None:
        if rngs is GLOBAL_RNGS:
            reseed(key, number)
        else:
            _current.value = key, number
        for generator in on_device:
            generator.manual_seed(derive_key(key, number))

    outer, before = _current.value, None
    of_torch = [(each, each.get_state()) for each in on_device + [torch.default_generator] * (rngs is GLOBAL_RNGS)]
    if rngs is GLOBAL_RNGS:
        before = random.getstate(), numpy_state() if numpy_state else state_of(np.random)
    try:
        yield seed
    finally:
        _current.value = outer
        for generator, state in of_torch:
            generator.set_state(state)
        if before is not None:
            random.setstate(before[0])
            np.random.set_state(before[1])


class NumpyStateCache:
    """Reads the state of NumPy's global RNG for a ``seed_scope``. It may advance the RNG, which the scope restores.

    ``get_state`` takes as long as a dozen cheap samples take to load, while a draw and ``set_state`` cost little.
    So if the next two raw draws are those of the cached state, that state still holds.
    If they are not, other code uses the RNG between batches, and nothing is cached any more.
    """

    def __init__(self) -> None:
        self._state: Any = None
        self._next_words: list[int] = []
        self._is_enabled = True

    def __call__(self) -> Any:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
        if type(bits) is not np.random.MT19937:
            return state_of(np.random)
        for drawn, word in enumerate(self._next_words, 1):
            if bits.random_raw() != word:
                self._next_words, self._is_enabled = [], False
                state = state_of(np.random)
                state["state"]["pos"] = max(0, state["state"]["pos"] - drawn)  # undo the draws
                return state
        if not self._next_words:
            self._state = state_of(np.random)
            if self._is_enabled and not self._state["has_gauss"]:  # using a buffered normal value needs no raw draw
                self._next_words = bits.random_raw(2).tolist()
        return self._state


def has_drawn(rngs: Generators) -> bool:
    """Whether anything has drawn from ``rng()`` or from ``rngs`` since the last ``seed`` call of a ``seed_scope``.

    Comparing next draws is far cheaper than comparing RNG states. It advances the global RNGs, so seed them again.
    """
    if not isinstance(_current.value, tuple):
        return True
    return rngs is GLOBAL_RNGS and _next_draws() != _first_draws(derive_key(*_current.value))


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


@functools.lru_cache(1)
def _first_draws(key: int) -> tuple[float, float, float]:
    _seed_globals(key)
    return _next_draws()
