"""Looking ahead in an iterator that cannot be read twice."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchpipe.data.seeding import GLOBAL_RNGS
from torchpipe.utils.nested import copied


class _Peeked(NamedTuple):
    item: Any
    rng_before: list[Any]
    rng_after: list[Any]

    def take(self) -> Any:
        # The draws that made the item take effect only now. Otherwise the next item would repeat its random numbers.
        if GLOBAL_RNGS.are_at(self.rng_before):
            GLOBAL_RNGS.set(self.rng_after)
        return self.item


class Peekable(Iterator[Any]):
    """The only iterator over a one-shot source. All readers of the Feed share it."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._peeked: collections.deque[_Peeked] = collections.deque()

    def __next__(self) -> Any:
        return self._peeked.popleft().take() if self._peeked else next(self._items)

    def peek(self) -> Iterator[Any]:
        """Yield copies of the coming items, without consuming them."""
        for number in itertools.count():
            if number < len(self._peeked):
                yield copied(self._peeked[number].take())
                continue
            before = GLOBAL_RNGS.get()
            try:
                item = next(self._items)
            except StopIteration:
                return
            self._peeked.append(_Peeked(copied(item), before, GLOBAL_RNGS.get()))
            yield copied(item)
