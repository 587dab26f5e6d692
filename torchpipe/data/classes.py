"""Refusing datasets that give one class different numbers."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from torchpipe.data.feed import Feed
from torchpipe.data.seeding import with_inner
from torchpipe.utils import nested
from torchpipe.utils.errors import PipelineError

_MOST_LOADED = 4  # classes, of which one sample each shows whether the user's code renumbers them


class _Numbered(NamedTuple):
    """A dataset with ``classes``, as our ImageFolder and torchvision's have."""

    name: str
    numbers: dict[str, int]
    dataset: Any
    steps: dict[str, Any]  # the functions that its samples go through, as arguments of a Feed

    def labels(self, name: str) -> set[int]:
        """The whole numbers that arrive with a sample of this class, or else the class's place in ``classes``."""
        found = set()
        with contextlib.suppress(Exception):  # a sample that cannot be loaded is for the run to report
            row = list(self.dataset.targets).index(self.numbers[name])
            batch = Feed(self.dataset, 1, sampler=[row], **self.steps).peek()
            tensors = (leaf for leaf in nested.leaves(batch) if isinstance(leaf, torch.Tensor))
            found = {int(leaf) for leaf in tensors if leaf.numel() == 1 and not leaf.is_floating_point()}
        return found or {self.numbers[name]}


def check_class_numbers(data: Mapping[str, Any]) -> None:
    """Raise if the data of these Epochs, by name, disagrees on the number of a class."""
    found = [numbered for name, each in data.items() for numbered in _numbered(name, each, {})]
    for first, second in itertools.combinations(found, 2):
        shared = [name for name in first.numbers if name in second.numbers]
        if 2 * len(shared) < min(len(first.numbers), len(second.numbers)):
            continue  # another task, which has a few names in common
        for name in [name for name in shared if first.numbers[name] != second.numbers[name]][:_MOST_LOADED]:
            if first.labels(name).isdisjoint(second.labels(name)):
                raise PipelineError(
                    f"The class {name!r} is number {first.numbers[name]} in the data of {first.name!r} and number "
                    f"{second.numbers[name]} in that of {second.name!r}, so their labels disagree.",
                    "Number both alike, as in tp.data.ImageFolder(folder, classes=train.classes). If they are meant "
                    "to differ, set one dataset's classes to None.",
                )


def _numbered(name: str, data: Any, steps: dict[str, Any]) -> Iterator[_Numbered]:
    if isinstance(data, Feed):
        given = {step: getattr(data._settings, step) for step in ("transform", "collate", "batch_transform")}
        yield from _numbered(name, data._settings.source, steps | {k: v for k, v in given.items() if v is not None})
    elif isinstance(data, DataLoader):
        yield from _numbered(name, data.dataset, steps | {"collate": data.collate_fn})
    elif isinstance(data, Mapping):
        for member in data.values():
            yield from _numbered(name, member, steps)
    else:
        for part in with_inner(data):
            if part is not data and isinstance(part, (Feed, DataLoader)):
                yield from _numbered(name, part, steps)
            elif isinstance(names := getattr(part, "__dict__", {}).get("classes"), list):
                numbers = {label: number for number, label in enumerate(names) if isinstance(label, str)}
                yield _Numbered(name, numbers, part, steps)
