"""Looking ahead in a source that cannot be read twice."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchpipe.data.collate import copied
from torchpipe.data.seeding import GLOBALS


class _Seen(NamedTuple):
    item: Any
    before: list[Any]  # the states of the global generators
    after: list[Any]


class Tap:
    """The one iterator over a one-shot source, which all readers of a Feed share."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._seen: collections.deque[_Seen] = collections.deque()

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Any:
        return _taken(self._seen.popleft()) if self._seen else next(self._items)

    def ahead(self) -> Iterator[Any]:
        """Copies of the items to come, which stay where they are."""
        for number in itertools.count():
            if number < len(self._seen):
                yield copied(_taken(self._seen[number]))
                continue
            before = GLOBALS.get()
            try:
                item = next(self._items)
            except StopIteration:
                return
            self._seen.append(_Seen(copied(item), before, GLOBALS.get()))
            yield copied(item)


def _taken(seen: _Seen) -> Any:
    # The draws that made the item count only now. Without them the next item would repeat its numbers.
    if GLOBALS.are_at(seen.before):
        GLOBALS.set(seen.after)
    return seen.item
