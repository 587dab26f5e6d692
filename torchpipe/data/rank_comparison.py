"""Checking, once, that the ranks between which data is sharded have the same data."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from torchpipe.data import digest, held_state
from torchpipe.data.dataset_tree import with_wrapped
from torchpipe.data.feed import Feed
from torchpipe.data.readers.feed_reader import FeedReader
from torchpipe.data.readers.zipped import ZipReader
from torchpipe.data.seeding import GLOBAL_RNGS, StateGroup, seed_scope
from torchpipe.data.table import is_indexed, length_of
from torchpipe.distributed import ranks
from torchpipe.distributed.mesh import Mesh
from torchpipe.state import reach
from torchpipe.utils.errors import PipelineError

_FIRST_READ = "order or first batch"
_LOADED = 4  # samples


class RankComparison:
    """Compares the data's checksums, and what each rank has read first: an order of indices, or a stream's batch.

    Data that is split by rank already is compared only among the ranks that share a batch.
    """

    def __init__(self, feed: Feed, reader: FeedReader, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sources = list(_sources(feed, reader, ""))
        for _, _, member, seen in self._sources:
            if not member.position.sharding.presharded or len(mesh.peers) > 1:
                member.position.sharding.observer = functools.partial(_note, seen)

    def check(self) -> None:
        """Call this on all ranks, once each has asked for its first batch."""
        for name, feed, reader, seen in self._sources:
            sharding = reader.position.sharding
            if sharding.observer is None:
                continue
            # A sampler's attributes may differ by rank. What it draws from rank 0's random numbers may not.
            own = {path: each for path, each in digest.describe(feed).items() if "sampler" not in path}
            own |= _loaded_samples(feed._settings.source)
            of_ranks = ranks.gather((self._mesh.peers[0], {"length": length_of(reader), **own, **seen}))
            for rank, (leader, theirs) in enumerate(of_ranks):
                first = leader if sharding.presharded else 0
                if paths := [path for path, each in theirs.items() if of_ranks[first][1].get(path, each) != each]:
                    raise _difference(f"The data{name} differs between ranks {first} and {rank}", paths, sharding)
            sharding.observer = None


def _sources(feed: Feed, reader: FeedReader, name: str) -> Iterator[tuple[str, Feed, FeedReader, dict[str, str]]]:
    """Each Feed that is no mapping, with its reader and a place for what that has read."""
    source = feed._settings.source
    if isinstance(source, Mapping) and isinstance(reader.inner, ZipReader):
        for key, member in reader.inner.members.items():
            yield from _sources(source[key], member, f" under {key!r}")
    else:
        yield name, feed, reader, {}


def _loaded_samples(source: Any) -> dict[str, str]:
    """A checksum of a few samples, if some number or path in the dataset differs between the ranks."""
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    values = (value for part in with_wrapped(dataset) for value in reach.attributes(part).values())
    settings = [repr(value) for value in values if isinstance(value, (int, str, os.PathLike))]
    if all(each == settings for each in ranks.gather(settings)) or not is_indexed(dataset) or not len(dataset):
        return {}
    with StateGroup(held_state.find(source=dataset).values()).borrowed(), seed_scope(GLOBAL_RNGS) as seed:
        seed(0, 0)
        samples = [dataset[number * len(dataset) // _LOADED] for number in range(_LOADED)]
    return {"samples": digest.column_checksum(tuple(samples))}


def _note(seen: dict[str, str], read: Any) -> None:
    if not seen:
        seen[_FIRST_READ] = digest.column_checksum(read)


def _difference(problem: str, paths: list[str], sharding: Any) -> PipelineError:
    problem = f"{problem}, in its {', '.join(paths[:3])}."
    if sharding.presharded:
        return PipelineError(
            f"{problem} These ranks hold parts of one model, so they need the same batches.",
            'Split the data by the data-parallel rank, such as mesh["dp"].get_local_rank(), or leave it whole.',
        )
    return PipelineError(
        f"{problem} Each rank would take only its share of its own data.",
        "If the script has split it by rank, write tp.Feed(data, ..., sharded=True). If not, give all ranks one seed "
        "before the data is made or split, as tp.seed(0) does. Each rank still draws its own dropout masks.",
    )
