"""Checking that the datasets of a Loop agree on the index of each class."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.feed import Feed
from torchpipe.utils import nested
from torchpipe.utils.errors import PipelineError

_MAX_PROBED_CLASSES = 4  # one sample of this many classes is loaded, to see whether a transform renumbers them


class _LabelledDataset(NamedTuple):
    """A dataset with ``classes``, as our ImageFolder and torchvision's have."""

    name: str
    numbers: dict[str, int]
    dataset: Any
    functions: dict[str, Any]  # the functions that its samples go through, as arguments of a Feed

    def labels(self, name: str) -> set[int]:
        """The integers in a loaded sample of this class, or else the index of the class in ``classes``."""
        found = set()
        with contextlib.suppress(Exception):  # the run itself will report a sample that cannot be loaded
            row = list(self.dataset.targets).index(self.numbers[name])
            batch = Feed(self.dataset, 1, sampler=[row], **self.functions).peek()
            tensors = (leaf for leaf in nested.leaves(batch) if isinstance(leaf, torch.Tensor))
            found = {int(leaf) for leaf in tensors if leaf.numel() == 1 and not leaf.is_floating_point()}
        return found or {self.numbers[name]}


def check_class_numbers(data: Mapping[str, Any]) -> None:
    """Raise if two datasets give one class different indices. ``data`` maps each Epoch's name to its data."""
    found = [numbered for name, each in data.items() for numbered in _labelled(name, each, {})]
    for first, second in itertools.combinations(found, 2):
        shared = [name for name in first.numbers if name in second.numbers]
        if 2 * len(shared) < min(len(first.numbers), len(second.numbers)):
            continue  # another task, which has a few names in common
        for name in [name for name in shared if first.numbers[name] != second.numbers[name]][:_MAX_PROBED_CLASSES]:
            if first.labels(name).isdisjoint(second.labels(name)):
                raise PipelineError(
                    f"The class {name!r} is number {first.numbers[name]} in the data of {first.name!r} and number "
                    f"{second.numbers[name]} in that of {second.name!r}, so their labels disagree.",
                    "Number both alike, as in tp.data.ImageFolder(folder, classes=train.classes). If they are meant "
                    "to differ, set one dataset's classes to None.",
                )


def _labelled(name: str, data: Any, functions: dict[str, Any]) -> Iterator[_LabelledDataset]:
    if isinstance(data, Feed):
        given = {key: getattr(data._settings, key) for key in ("transform", "collate", "batch_transform")}
        given = {key: function for key, function in given.items() if function is not None}
        yield from _labelled(name, data._settings.source, functions | given)
    elif isinstance(data, DataLoader):
        yield from _labelled(name, data.dataset, functions | {"collate": data.collate_fn})
    elif isinstance(data, Mapping):
        for member in data.values():
            yield from _labelled(name, member, functions)
    else:
        for part in with_wrapped(data):
            if part is not data and isinstance(part, (Feed, DataLoader)):
                yield from _labelled(name, part, functions)
            elif isinstance(names := getattr(part, "__dict__", {}).get("classes"), list):
                numbers = {label: number for number, label in enumerate(names) if isinstance(label, str)}
                yield _LabelledDataset(name, numbers, part, functions)
