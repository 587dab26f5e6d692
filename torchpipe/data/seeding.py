"""Randomness that depends only on where in the data it is drawn."""

import contextlib
import copy
import ctypes
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch

from torchpipe.utils.rng_state import is_generator, set_state_of, state_of
from torchpipe.utils.state_dicts import has_state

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
    """Random generators, and objects with a ``state_dict``, whose states are read and set together.

    Attributes:
        random: How many members come before those that ``with_states_of`` added. Format 1 knows only these.
    """

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = list(members)
        self.random = len(self.members)

    @classmethod
    def stored_on(cls, *owners: Any) -> "Generators":
        """The generators that are attributes of ``owners``, such as a sampler's ``generator``."""
        values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        return cls({id(value): value for value in values if is_generator(value)}.values())

    def with_states_of(self, *others: Any) -> Self:
        """Add those of ``others`` that have a state, or are generators."""
        added = [other for other in others if has_state(other) or is_generator(other)]
        self.members = list({id(member): member for member in [*self.members, *added]}.values())
        return self

    def get(self) -> list[Any]:
        return [copy.deepcopy(each.state_dict()) if has_state(each) else state_of(each) for each in self.members]

    def set(self, states: list[Any]) -> None:
        """Set the first members, as many as there are ``states``."""
        for member, state in zip(self.members, states):
            if has_state(member):
                member.load_state_dict(copy.deepcopy(state))
            else:
                set_state_of(member, state)

    def are_at(self, states: list[Any]) -> bool:
        return all(map(_is_same, self.get(), states))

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


NONE = Generators([])
GLOBALS = Generators([random, np.random, torch.default_generator])


def _global_states() -> tuple[Any, Any, torch.Tensor]:
    """As ``GLOBALS.get``, in forms that are faster to set, and cannot be stored."""
    return random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()


def _set_global_states(states: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.default_generator.set_state(states[2])


class _KnownStates:
    """Python and NumPy take longer to give their states than a batch of cheap samples takes to load.

    A look at a generator's bytes tells when the state that it last gave still holds. Both generators may also keep a
    normal value for the next draw, which is not among those bytes.
    """

    _MT19937_BYTES = 624 * 4 + 4  # the words, and the position among them
    _python: tuple[bytes, Any] = (b"", None)
    _numpy: tuple[bytes, Any] = (b"", None)

    def python(self) -> Any:
        generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        content = ctypes.string_at(id(generator) + object.__basicsize__, self._MT19937_BYTES)
        known, state = self._python
        if content != known or state[2] != generator.gauss_next:
            state = random.getstate()
            self._python = content, state
        return state

    def numpy(self) -> Any:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
        if type(bits) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        content = ctypes.string_at(bits.ctypes.state_address, self._MT19937_BYTES)
        known, state = self._numpy
        if content != known or state["has_gauss"]:
            state = np.random.get_state(legacy=False)
            self._numpy = content, state
        return state


_known = _KnownStates()


class Watch:
    """Notices draws from ``rng()`` and the global generators. As a ``with`` block it also undoes them."""

    def __init__(self, *, of_globals: bool = True) -> None:
        self._before = None
        if of_globals:
            self._before = _known.python(), _known.numpy(), torch.default_generator.get_state()
        self.drew = False

    def has_seen_a_draw(self) -> bool:
        if not isinstance(_current.source, tuple):
            return True
        if self._before is None:
            return False
        now = _known.python(), _known.numpy(), torch.default_generator.get_state()
        return not all(first is second or _is_same(first, second) for first, second in zip(self._before, now))

    def __enter__(self) -> Self:
        self._outer, _current.source = _current.source, (0, 0)
        return self

    def __exit__(self, *_: object) -> None:
        self.drew = self.has_seen_a_draw()
        _current.source = self._outer
        if self.drew and self._before is not None:
            _set_global_states(self._before)


def reseed(key: int, word: int) -> None:
    """Seed ``rng()`` and the global generators. Call it only inside ``seeding``, which puts them back."""
    _current.source = key, word
    key = mix(key, word)
    torch.default_generator.manual_seed(key)
    random.seed(key)
    # NumPy and torch run one algorithm on 32 bits of seed, so equal bits would give them equal numbers.
    np.random.seed(key >> 32)


def reseed_own(generators: Iterable[Any], key: int) -> None:
    """Seed the generators that a dataset or a transform keeps, each in another way."""
    for generator in generators:
        key = mix(key, 0)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(key)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(key).state
        else:
            generator.seed(key if isinstance(generator, random.Random) else key >> 32)


@contextlib.contextmanager
def seeding(chosen: Generators, device: torch.device | None = None) -> Iterator[Callable[[int, int], None]]:
    """Give ``seed(key, word)``, which seeds ``rng()`` and NONE or all GLOBALS. They are put back afterwards."""
    on_device = NONE
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        on_device = Generators([torch.cuda.default_generators[device.index]])

    def seed(key: int, word: int) -> None:
        if chosen is GLOBALS:
            reseed(key, word)
        else:
            _current.source = key, word
        for generator in on_device.members:
            generator.manual_seed(mix(key, word))

    outer = _current.source
    before = _global_states() if chosen is GLOBALS else None
    before_on_device = on_device.get()
    try:
        yield seed
    finally:
        _current.source = outer
        on_device.set(before_on_device)
        if before is not None:
            _set_global_states(before)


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
    """A dataset and those that torch's Subset, ConcatDataset and ChainDataset, or pack and mix, hide inside it."""
    if isinstance(dataset, torch.utils.data.Subset):
        return [dataset, *with_inner(dataset.dataset)]
    if isinstance(dataset, (torch.utils.data.ConcatDataset, torch.utils.data.ChainDataset)):
        return [dataset, *(inner for part in dataset.datasets for inner in with_inner(part))]
    if type(dataset).__module__ == "torchpipe.data.streams" and hasattr(dataset, "sources"):
        return [dataset, *(inner for part in dataset.sources for inner in with_inner(part))]
    return [dataset]
