"""Noticing data sets that give one class different numbers."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from torchpipe.base.errors import warn
from torchpipe.data.feed import Feed
from torchpipe.data.seeding import with_inner


def warn_of_other_numbers(data: Mapping[str, Any]) -> None:
    """Warn once if the data of these Epochs, by name, disagrees on the number of a class."""
    found = [(name, numbers) for name, each in data.items() for numbers in _numberings(each)]
    for (name, numbers), (other_name, others) in itertools.combinations(found, 2):
        for label, number in numbers.items():
            if others.get(label, number) != number:
                warn(
                    f"The class {label!r} is number {number} in the data of {name!r} and number {others[label]} in "
                    f"that of {other_name!r}, so their labels disagree. Number both alike, as in "
                    "tp.data.ImageFolder(folder, classes=train.classes)."
                )
                return


def _numberings(data: Any) -> Iterator[dict[str, int]]:
    if isinstance(data, Feed):
        yield from _numberings(data._settings.source)
    elif isinstance(data, DataLoader):
        yield from _numberings(data.dataset)
    else:
        for part in with_inner(data):
            names = getattr(part, "__dict__", {}).get("classes")
            # torchvision's ImageFolder has the attribute too. A target_transform may be the user's own repair.
            if isinstance(names, list) and getattr(part, "target_transform", None) is None:
                yield {name: number for number, name in enumerate(names) if isinstance(name, str)}
