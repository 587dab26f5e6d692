"""Classifying a Feed's source, and checking that the Feed's options suit it."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchpipe.data.cache_key import shallow_walk
from torchpipe.data.settings import Settings
from torchpipe.data.streams import Calls, DerivedStream, is_one_shot
from torchpipe.data.table import Table, as_table, is_array, is_indexed, is_table, length_of
from torchpipe.utils.errors import PipelineError

_Calls = Calls  # the name that pickled Feeds hold
# Larger values are mistakes: the Feed would exhaust the machine before it gave a batch.
_LIMITS = {"prefetch": 10_000, "workers": 1024, "threads": 1024}


def name_of(value: Any) -> str:
    """A short name for a source or a function, without its contents."""
    if isinstance(value, Table):
        return " + ".join(
            f"{str(column.dtype).removeprefix('torch.')}{list(column.shape)}" if is_array(column) else name_of(column)
            for column in value.flat
        )
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {feed!r}" for name, feed in value.items()) + "}"
    return str(getattr(value, "__name__", type(value).__name__))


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
    """Check and convert the source of a Feed that has a batch size."""
    _refuse_non_data(source)
    if inspect.isgeneratorfunction(source):
        return Calls(source)
    if isinstance(source, DataLoader) or not (isinstance(source, Iterable) or is_indexed(source)):
        raise PipelineError(f"{name_of(source)} gives whole batches already. Leave out the Feed's batch_size.")
    if (table := as_table(source)) is not None:
        return table
    if isinstance(source, Mapping):
        raise PipelineError(
            "With a batch_size, a mapping must hold columns of one length, such as tensors, arrays or lists. "
            "For a mapping of Feeds, leave out the batch_size."
        )
    if getattr(source, "ndim", 1) == 0:
        raise PipelineError("A Feed's tensor needs a first dimension, with one row per sample.")
    return source


def as_batches(source: Any) -> Any:
    """Check and convert the source of a Feed that has no batch size."""
    _refuse_non_data(source)
    if inspect.isgeneratorfunction(source):
        return Calls(source)
    is_table(source)  # refuses a nesting that is too deep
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
    for name, limit in _LIMITS.items():
        if getattr(settings, name) > limit:
            refuse([name], f"may be at most {limit:,}, not {getattr(settings, name):,}. A few are nearly always best.")
    if settings.cache is None:
        refuse(["cache_key"], "names a version of what cache= keeps. Give a folder as cache=, or leave it out.")
    source = settings.source
    by_index = ("sampler", "batch_sampler", "preload", "cache")
    if not settings.holds_samples:
        refuse(["transform"], "is for single samples, and these are ready batches. Use batch_transform=.")
        refuse(
            ["shuffle", "buffer", *by_index, "drop_last", "collate", "workers", "threads"],
            "needs single samples and a batch_size. Without one, the source must give ready batches, "
            "which pass through as they come.",
        )
    elif not is_indexed(source):
        refuse(by_index, "needs a source with a length and indices. If the stream fits in memory, give list(source).")
        if settings.buffer is None:
            refuse(["shuffle"], "needs buffer= for a stream, which has no length and indices: the samples to hold.")
        if not settings.shuffle:
            refuse(["buffer"], "is for shuffling. Add shuffle=True.")
        is_own_dataset = isinstance(source, IterableDataset) and not isinstance(source, DerivedStream)
        if is_one_shot(source) and not is_own_dataset:
            refuse(
                ["workers"], "cannot share a one-shot iterator. Use threads=, or give the generator function itself."
            )
    else:
        refuse(["buffer"], "is for a stream. A source with indices is shuffled whole, so leave it out.")
        if settings.batch_sampler is not None:
            refuse(
                ["batch_size", "shuffle", "sampler", "drop_last"],
                "cannot go with batch_sampler=, which makes the batches itself. Leave out one of them.",
            )
            if not isinstance(settings.batch_sampler, Iterable) or isinstance(settings.batch_sampler, Iterator):
                refuse(["batch_sampler"], "is read in each pass. Give a list of lists of indices, or a Sampler.")
        elif settings.sampler is not None:
            refuse(["shuffle"], "cannot go with sampler=, which sets the order itself. Leave out one of them.")
            if length_of(sampler := settings.sampler) is None and (
                not isinstance(sampler, Iterable) or isinstance(sampler, Iterator)
            ):
                refuse(["sampler"], "is read in each pass. Give a list of indices, or a Sampler of any length.")
    has_indices = is_indexed(source) if settings.holds_samples else isinstance(source, (Sequence, Mapping))
    if settings.seek != "auto" and has_indices:
        refuse(["seek"], "is for a stream or a function. Leave it out, or in a mapping give it to that member's Feed.")
    if settings.seek == "stateless" and (settings.holds_samples or isinstance(source, DataLoader)):
        refuse(["seek"], '"stateless" is for a function that makes ready batches. Use "auto" or "replay".')
    if settings.cache is not None:
        settings.cache_inputs().require_key_if_opaque(shallow_walk([source, settings.transform]))
