"""Copies of data that give each sample once: without padding for evaluation, and in order for ``predict``."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils import data

from torchpipe.data import hugging_face, torch_private
from torchpipe.data.dataset_tree import call_set_epoch, with_wrapped
from torchpipe.data.feed import Feed
from torchpipe.data.lengths import ByLength
from torchpipe.data.readers.indexed import MAX_VISITS
from torchpipe.data.seeding import GLOBAL_RNGS, seed_scope
from torchpipe.data.settings import splits_by_rank
from torchpipe.data.table import is_indexed, length_of
from torchpipe.distributed import ranks
from torchpipe.utils.errors import PipelineError

_FEW = 20  # this few indices may come in the same order twice by chance


def without_padding(batches: Any) -> Any:
    """``batches``, or a copy whose DistributedSampler repeats no sample to give all ranks the same number."""
    if isinstance(batches, Mapping):
        members = {name: without_padding(member) for name, member in batches.items()}
        return batches if all(members[name] is batches[name] for name in members) else members
    if isinstance(batches, (Feed, data.DataLoader, data.BatchSampler)):
        owner = batches._settings if isinstance(batches, Feed) else batches
        parts = {name: getattr(owner, name, None) for name in ("source", "sampler", "batch_sampler")}
        changes = {name: new for name, part in parts.items() if (new := without_padding(part)) is not part}
    elif getattr(type(batches), "__iter__", None) is data.DistributedSampler.__iter__:
        count = len(batches.dataset)
        own = len(range(batches.rank, count, batches.num_replicas))
        changes = {"total_size": count, "num_samples": own} if batches.total_size > count else {}
    else:
        return batches
    if not changes or isinstance(batches, Feed):
        return batches._variant(**changes) if changes else batches
    copied = torch_private.copy_loader(batches) if isinstance(batches, data.DataLoader) else copy.copy(batches)
    vars(copied).update(changes)
    return copied


def in_dataset_order(batches: Any) -> Any:
    """Return a copy of ``batches`` without shuffling and ``drop_last``, or ``batches`` itself if it has neither.

    The argument is not changed. A sampler that gives the same indices in each pass is kept.
    """
    if isinstance(batches, Feed):
        return _feed(batches)
    if isinstance(batches, data.DataLoader):
        return _loader(batches)
    if isinstance(batches, Mapping):
        members = {name: in_dataset_order(member) for name, member in batches.items()}
        if len(set(map(length_of, members.values())) - {None}) > 1:
            raise PipelineError(
                "The members of this mapping differ in their number of batches, so the shorter ones would repeat.",
                "Give data= one member at a time.",
            )
        return batches if all(members[name] is batches[name] for name in members) else members
    if any(map(hugging_face.is_shuffled_stream, with_wrapped(batches))):
        raise PipelineError(
            "This stream shuffles itself, so its rows cannot be put in order.",
            "Give data= the stream before shuffle().",
        )
    return batches


def _feed(feed: Feed) -> Feed:
    settings = feed._settings
    source = settings.source
    changes = {"source": in_dataset_order(source), "shuffle": False, "drop_last": False, "buffer": None}
    if settings.holds_samples and is_indexed(source):
        changes |= {name: _sampler(getattr(settings, name), source, name) for name in ("sampler", "batch_sampler")}
    elif settings.workers > 1:
        changes["workers"] = 1  # several workers would interleave their shards
    if any(map(splits_by_rank, settings.samplers)) and ranks.world_size() > 1:
        changes["sharded"] = False
    if settings.buffer is not None and settings.peekable is not None:
        raise PipelineError("This one-shot stream has begun to shuffle.", "Make a new Feed, without shuffle=.")
    changes = {name: value for name, value in changes.items() if value is not getattr(settings, name)}
    return feed._variant(**changes) if changes else feed


def _loader(loader: data.DataLoader[Any]) -> data.DataLoader[Any]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    changes: dict[str, Any] = {"drop_last": False}
    if isinstance(loader.dataset, data.IterableDataset):
        in_dataset_order(loader.dataset)
        if loader.num_workers > 1:
            changes["num_workers"] = 1
        if loader.drop_last:
            changes[name] = data.BatchSampler(loader.sampler, loader.batch_size or 1, drop_last=False)
    elif (ordered := _sampler(getattr(loader, name), loader.dataset, name)) is not getattr(loader, name):
        changes |= {"sampler": getattr(ordered, "sampler", loader.sampler), name: ordered}
    if all(value is getattr(loader, name) for name, value in changes.items()):
        return loader
    copied = torch_private.copy_loader(loader)
    vars(copied).update(changes)  # a loader refuses a plain assignment
    return copied


def _sampler(sampler: Any, dataset: Any, argument: str) -> Any:
    """A sampler or batch sampler without its randomness and its ``drop_last``."""
    kind = getattr(type(sampler), "__iter__", None)
    if kind in (None, data.SequentialSampler.__iter__) or isinstance(sampler, Iterator) or is_indexed(sampler):
        return sampler
    if kind is data.BatchSampler.__iter__:
        inner = _sampler(sampler.sampler, dataset, "sampler")
        is_same = inner is sampler.sampler and not sampler.drop_last
        return sampler if is_same else data.BatchSampler(inner, sampler.batch_size, drop_last=False)
    if splits_by_rank(sampler) and ranks.world_size() > 1:
        return _of_all_ranks(sampler)
    if kind is data.DistributedSampler.__iter__:
        is_in_order = sampler.num_replicas == 1 and not sampler.shuffle
        return sampler if is_in_order else range(sampler.rank, len(dataset), sampler.num_replicas)
    if kind is data.RandomSampler.__iter__:
        return range(len(sampler.data_source))
    if kind is data.WeightedRandomSampler.__iter__:
        return range(len(sampler.weights))
    if kind is data.SubsetRandomSampler.__iter__:
        return np.asarray(sampler.indices).tolist()
    return sampler.in_order() if isinstance(sampler, ByLength) else _probed_sampler(sampler, dataset, argument)


def _of_all_ranks(sampler: Any) -> Any:
    """The indices that the ranks' samplers give between them, each once. Their batches are then sharded anew."""
    if isinstance(sampler, data.DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    drawn = [item for own in ranks.gather([np.asarray(item).tolist() for item in sampler]) for item in own]
    if not any(isinstance(item, list) for item in drawn):
        return sorted(set(drawn))
    return data.BatchSampler(sorted(set(itertools.chain(*drawn))), min(map(len, drawn)), drop_last=False)


def _probed_sampler(sampler: Any, dataset: Any, argument: str) -> Any:
    """Iterate a few times over a copy of an unknown sampler. If its order is random, return its indices sorted."""
    try:
        probe = copy.deepcopy(sampler, {id(part): part for part in with_wrapped(dataset)})
    except TypeError:  # it holds a lock, a file or the like
        probe = copy.copy(sampler)
    passes: list[list[Any]] = []
    with seed_scope(GLOBAL_RNGS) as seed:
        for epoch in range(2 if len(dataset) > _FEW and (length_of(sampler) or 0) > _FEW else _FEW):
            seed(0, epoch)
            call_set_epoch([probe], epoch)
            drawn = itertools.islice(probe, MAX_VISITS * len(dataset))
            passes.append([item if isinstance(item, int) else np.asarray(item).tolist() for item in drawn])
    if all(drawn == passes[0] for drawn in passes):
        return sampler
    are_batches = any(isinstance(item, list) for item in passes[0][:1])
    first, *others = (sorted(itertools.chain(*drawn) if are_batches else drawn) for drawn in passes)
    if any(other != first for other in others):
        raise PipelineError(
            f"This {argument}= picks other samples in each pass, so it is not known which rows are wanted.",
            f"Leave {argument}= out, or give it a list.",
        )
    rows = list(dict.fromkeys(first))
    return data.BatchSampler(rows, min(map(len, passes[0])), drop_last=False) if are_batches else rows
