"""How often a node gets an input. Printed chains, scheduler factories and ``context().planned`` all use this."""

import itertools
from typing import Literal, NamedTuple

_PLURALS = {"batch": "batches", "update": "updates", "pass": "passes", "run": "runs"}


class Frequency(NamedTuple):
    """Inputs come ``times`` times on every ``n``-th ``unit``.

    Attributes:
        unit: None in a chain that does not show where it will be used.
        counts: The number of inputs in each planned pass, or for a stage in each epoch. None where that is not known.
        sometimes: A condition lets only some inputs through.
    """

    unit: Literal["batch", "update", "pass", "run"] | None
    counts: list[int] | None = None
    n: int = 1
    times: int = 1
    sometimes: bool = False

    def __str__(self) -> str:
        if self.unit is None:
            return ""
        if self.sometimes:
            return f"some {_PLURALS[self.unit]}"
        words = f"per {self.unit}" if self.n == 1 else f"every {self.n} {_PLURALS[self.unit]}"
        return words if self.times == 1 else f"{self.times} times {words}"

    @property
    def total(self) -> int | None:
        return None if self.counts is None else sum(self.counts)

    def conditional(self) -> "Frequency":
        """The frequency of the inputs that meet some condition."""
        return self._replace(counts=None, sometimes=True)

    def repeated(self, times: int) -> "Frequency":
        """The frequency if each input comes several times."""
        counts = None if self.counts is None else [count * times for count in self.counts]
        # Each repeat of a stage is a pass of its own.
        return self._replace(counts=counts, times=self.times if self.unit == "pass" else self.times * times)

    def every(self, n: int) -> "Frequency":
        """The frequency of the nth, 2nth, ... input, counting across passes."""
        if self.counts is None:
            return self._replace(n=self.n * n)
        turns = [total // n for total in itertools.accumulate(self.counts, initial=0)]
        return self._replace(n=self.n * n, counts=[after - before for before, after in itertools.pairwise(turns)])

    def grouped(self, n: int) -> "Frequency":
        """The frequency of one output for each ``n`` inputs, and one for the remainder of each pass."""
        counts = None if self.counts is None else [-(-count // n) for count in self.counts]
        return self._replace(n=self.n * n, counts=counts)
