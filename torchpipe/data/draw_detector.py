"""Detecting cheaply whether a dataset or a transform draws random numbers.

Reading the state of Python's or NumPy's global RNG takes as long as many cheap samples take to load.
A raw draw and setting the state cost little. So the state is cached, and is valid while the next raw draws match it.
"""

import abc
import random
from typing import Any, Self

import numpy as np
import torch

from torchpipe.data.seeding import current_rng, is_same_state
from torchpipe.utils.rng_state import state_of


class _CachedRNGState(abc.ABC):
    """Reads the state of a global Mersenne Twister."""

    def __init__(self) -> None:
        self._state: Any = None
        self._next_words: list[int] = []
        self._can_cache = True

    def get(self) -> Any:
        """Return the RNG's state. While the RNG is unused, each call returns the same object."""
        drawn = 0
        if words := self._next_words:
            if self.draw() != words[0]:
                drawn = 1
            elif self.draw() != words[1]:
                drawn = 2
            else:
                self.set(self._state)
                return self._state
        self._state, can_cache = self.read(drawn)
        self._can_cache &= can_cache  # for good: a state with a buffered value may be restored later
        self.set(self._state)
        self._next_words = [self.draw(), self.draw()] if self._can_cache else []
        self.set(self._state)
        return self._state

    @abc.abstractmethod
    def read(self, drawn: int) -> tuple[Any, bool]:
        """Return the state from before the last ``drawn`` raw draws, and whether raw draws can validate it.

        They cannot if the RNG has buffered a normal value, since using that value takes no raw draw.
        """

    @abc.abstractmethod
    def draw(self) -> int:
        """Draw one 32-bit word."""

    @abc.abstractmethod
    def set(self, state: Any) -> None: ...


class _PythonState(_CachedRNGState):
    def read(self, drawn: int) -> tuple[Any, bool]:
        version, words, normal = random.getstate()
        return (version, (*words[:-1], max(0, words[-1] - drawn)), normal), normal is None

    def draw(self) -> int:
        return random.getrandbits(32)

    def set(self, state: Any) -> None:
        random.setstate(state)


class _NumpyState(_CachedRNGState):
    def read(self, drawn: int) -> tuple[Any, bool]:
        state = state_of(np.random)
        if state["bit_generator"] != "MT19937":
            return state, False
        state["state"]["pos"] = max(0, state["state"]["pos"] - drawn)
        return state, not state["has_gauss"]

    def draw(self) -> int:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
        return int(bits.random_raw()) if type(bits) is np.random.MT19937 else -1

    def set(self, state: Any) -> None:
        np.random.set_state(state)


class DrawDetector:
    """Detects draws from ``rng()`` and, with ``of_globals``, from the global RNGs. A ``with`` block undoes them."""

    def __init__(self, *, of_globals: bool = True) -> None:
        self._python, self._numpy = _PythonState(), _NumpyState()
        self._of_globals = of_globals
        self.drew = False

    def start(self) -> Self:
        if self._of_globals:
            self._before = self._python.get(), self._numpy.get(), torch.default_generator.get_state()
        return self

    def has_drawn(self) -> bool:
        """Whether anything has drawn since ``start``. Call this inside a ``with`` block or a ``seed_scope``."""
        if not isinstance(current_rng.value, tuple):
            return True
        if not self._of_globals:
            return False
        python, numpy, of_torch = self._before
        return not (
            ((now := self._python.get()) is python or now == python)
            and ((now := self._numpy.get()) is numpy or is_same_state(now, numpy))
            and of_torch.equal(torch.default_generator.get_state())
        )

    def __enter__(self) -> Self:
        self.start()
        self._outer, current_rng.value = current_rng.value, (0, 0)
        return self

    def __exit__(self, *_: object) -> None:
        self.drew = self.has_drawn()
        current_rng.value = self._outer
        if self.drew and self._of_globals:
            self._python.set(self._before[0])
            self._numpy.set(self._before[1])
            torch.default_generator.set_state(self._before[2])
