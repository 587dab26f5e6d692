"""Telling what kind of source a Feed was given, and refusing what cannot be right."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from torchpipe.base.errors import PipelineError
from torchpipe.data.settings import Settings
from torchpipe.data.streams import length_of
from torchpipe.data.table import Table, is_array, is_indexed, is_table


def name_of(value: Any) -> str:
    """A few words for a source or a function, without its contents."""
    if isinstance(value, Table):
        return " + ".join(
            f"{str(column.dtype).removeprefix('torch.')}{list(column.shape)}" if is_array(column) else name_of(column)
            for column in value.flat
        )
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {feed!r}" for name, feed in value.items()) + "}"
    return str(getattr(value, "__name__", type(value).__name__))


class _Calls:
    """A generator function as an iterable: each pass calls it afresh."""

    def __init__(self, function: Callable[[], Iterator[Any]]) -> None:
        self.function, self.__name__ = function, name_of(function)

    def __iter__(self) -> Iterator[Any]:
        return self.function()


def _refuse_non_data(source: Any) -> None:
    if isinstance(source, (str, bytes, os.PathLike)):
        raise PipelineError(
            f"{source!r} is one name, not data. Write Feed(tp.data.ImageFolder(folder), batch_size), "
            "or Feed(paths, batch_size, transform=load) with a list of paths."
        )
    if isinstance(source, (torch.nn.Module, type)) or not (
        isinstance(source, Iterable) or is_indexed(source) or callable(source)
    ):
        raise PipelineError(
            f"{name_of(source)} cannot be data. Give a Feed, such as Feed((x, y), 64), a DataLoader, "
            "or any iterable of batches."
        )


def as_samples(source: Any) -> Any:
    """The source of a Feed that has a batch size."""
    _refuse_non_data(source)
    if inspect.isgeneratorfunction(source):
        return _Calls(source)
    if isinstance(source, DataLoader) or not (isinstance(source, Iterable) or is_indexed(source)):
        raise PipelineError(f"{name_of(source)} gives whole batches already. Leave out the Feed's batch_size.")
    if type(source) is TensorDataset:
        return Table(tuple(source.tensors))
    if is_table(source):
        return Table(source)
    if isinstance(source, Mapping):
        raise PipelineError(
            "With a batch_size, a mapping must hold columns of one length, such as tensors, arrays or lists. "
            "For a mapping of Feeds, leave out the batch_size."
        )
    if getattr(source, "ndim", 1) == 0:
        raise PipelineError("A Feed's tensor needs a first dimension, with one row per sample.")
    return source


def as_batches(source: Any) -> Any:
    """The source of a Feed that has none."""
    _refuse_non_data(source)
    if inspect.isgeneratorfunction(source):
        return _Calls(source)
    parts = list(source.values()) if isinstance(source, Mapping) else source if isinstance(source, tuple) else [source]
    has_arrays = bool(parts) and is_table(tuple(parts)) and any(map(is_array, parts))
    is_map_dataset = is_indexed(source) and (isinstance(source, Dataset) or not isinstance(source, Iterable))
    if has_arrays or is_map_dataset or getattr(source, "ndim", 1) == 0:
        raise PipelineError(
            f"This {type(source).__name__} holds single samples, not batches. Write Feed(data, batch_size), "
            "such as Feed((x, y), 64). Ready batches go in a list."
        )
    if isinstance(source, Mapping) and not source:
        raise PipelineError("A mapping of Feeds needs at least one Feed.")
    return source


def check_options(settings: Settings) -> None:
    """Refuse options that would do nothing for this kind of source."""

    def refuse(names: Iterable[str], reason: str) -> None:
        for name in names:
            value = getattr(settings, name)
            if value is not None and (not isinstance(value, int) or value):
                raise PipelineError(f"A Feed's {name}= {reason}")

    for name in ("transform", "batch_transform", "collate"):
        if getattr(settings, name) is not None and not callable(getattr(settings, name)):
            refuse([name], f"must be a function, not a {type(getattr(settings, name)).__name__}.")
    by_index = ("shuffle", "sampler", "preload", "cache")
    if settings.batch_size is None:
        refuse(["transform"], "is for single samples, and these are ready batches. Use batch_transform=.")
        refuse(
            [*by_index, "drop_last", "collate", "workers", "threads"],
            "needs single samples and a batch_size. Without one, the source must give ready batches, "
            "which pass through as they come.",
        )
    elif not is_indexed(settings.source):
        refuse(by_index, "needs a source with a length and indices. If the stream fits in memory, give list(source).")
        if isinstance(settings.source, Iterator) and not isinstance(settings.source, IterableDataset):
            refuse(
                ["workers"], "cannot share a one-shot iterator. Use threads=, or give the generator function itself."
            )
    elif settings.sampler is not None:
        refuse(["shuffle"], "cannot go with sampler=, which sets the order itself. Leave out one of them.")
        if length_of(settings.sampler) is None:
            refuse(["sampler"], "needs a length. For endless training give the Epoch batches=, which wraps round.")
