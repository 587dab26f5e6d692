"""The size of the slices for ``micro_batch="auto"``."""

import math
from typing import Any

LONGEST_WAIT = 1024  # batches


class AutomaticSize:
    """Halves a batch until its slices are smaller than one that has run out of memory, going by their elements.

    After a wait it tries larger slices again. Each failure doubles that wait, so one long batch costs nothing later,
    and a batch that never fits is seldom tried.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self._wait = self._left = 0

    def for_batch(self, samples: int, elements: int) -> int:
        size = samples
        while size > 1 and elements * size / samples >= self.limit:
            size = -(-size // 2)
        return size

    def failed(self, elements: float) -> None:
        self.limit = min(self.limit, elements)
        self._wait = self._left = min(max(2 * self._wait, 1), LONGEST_WAIT)

    def finished(self, was_whole: bool) -> None:
        """A batch has run."""
        if was_whole:
            self._wait //= 2
        elif (left := self._left - 1) > 0:
            self._left = left
        else:
            self.limit *= 2
            self._left = self._wait

    def state_dict(self) -> dict[str, Any]:
        return {"limit": self.limit, "wait": self._wait, "left": self._left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.limit, self._wait, self._left = state["limit"], state["wait"], state["left"]
