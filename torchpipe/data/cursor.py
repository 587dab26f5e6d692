"""One Epoch's position in its data."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torchpipe.core import generators
from torchpipe.core.errors import PipelineError
from torchpipe.data.feed import Feed


class Cursor:
    """One Epoch's position in its data: a Feed, a plain DataLoader or any re-iterable of batches."""

    def __init__(self, data: Any, *, training: bool) -> None:
        if not isinstance(data, Iterable) or hasattr(data, "shape"):
            raise PipelineError("An Epoch's data must give batches. Write Feed(data, batch_size).")
        self._feed = data if isinstance(data, Feed) else Feed(data)
        self._number, self._consumed = 0, 0
        self._start: Any = None
        self._batches: Iterator[tuple[Any, int | None]] | None = None

    def planned(self) -> int | None:
        try:
            return len(self._feed)
        except TypeError:
            return None

    def open(self) -> Iterator[tuple[Any, int | None]]:
        if self._start is None:
            self._start = generators.get_state()
        if self._batches is None:
            self._batches = self._feed._read(self._number)
            if self._consumed:
                with generators.preserved():
                    generators.set_state(self._start)
                    for _ in itertools.islice(self._batches, self._consumed):
                        pass
        for item in self._batches:
            self._consumed += 1
            yield item

    def has_next(self) -> bool | None:
        planned = self.planned()
        return None if planned is None else self._consumed < planned

    def advance(self) -> None:
        if self._start is not None:
            self._number, self._consumed, self._start, self._batches = self._number + 1, 0, None, None

    def why_empty(self) -> str:
        return "The data gave no batch. A one-shot iterator is used up after one pass: give a list or a Feed."

    def state_dict(self) -> dict[str, Any]:
        return {"pass": self._number, "consumed": self._consumed, "start": self._start, "seed": self._feed.seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._number, self._consumed, self._start = state["pass"], state["consumed"], state["start"]
        self._feed.seed, self._batches = state["seed"], None

    def release(self) -> None:
        pass
