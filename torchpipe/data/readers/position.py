"""A reader's position in a pass, and the sharding of the remaining batches across ranks."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torchpipe.data.dataset_tree import call_set_epoch
from torchpipe.data.seeding import GLOBAL_RNGS, RANK_KEYS, StateGroup, derive_key, seed_scope
from torchpipe.data.settings import Passes, Settings
from torchpipe.distributed import ranks

T = TypeVar("T")


class Purpose(enum.Enum):
    """Why the data is read, which decides what the reader may change."""

    TRAINING = enum.auto()  # advances the Feed's pass count, and the RNGs that set the order
    PLAIN = enum.auto()  # as TRAINING, for evaluation outside a Loop; leaves a DataLoader's persistent workers alone
    EVALUATION = enum.auto()  # advances neither, and reads the samples of its first pass in each
    OUTSIDE = enum.auto()  # iter(feed) while a Loop trains on the Feed; also restores all state of the data
    PEEK = enum.auto()  # as OUTSIDE; also consumes nothing of a one-shot source, and waits for no other rank

    @property
    def is_detached(self) -> bool:
        """Whether the reader must leave no trace in the data."""
        return self in (Purpose.OUTSIDE, Purpose.PEEK)


@dataclasses.dataclass
class Sharding:
    """Shards batches across ranks: rank r of N takes the batches r, r + N and so on."""

    settings: Settings
    presharded: bool  # the source holds only this rank's shard
    drop_last: bool
    communicates: bool  # the reader may wait for other ranks
    fills_last_step: bool = False  # a rank that has no batch in the last step repeats another rank's
    observer: Callable[[Any], None] | None = None  # gets what all ranks must have read alike, until they compare it

    @property
    def world_size(self) -> int:
        return 1 if self.presharded else self.settings.place[1]

    @property
    def rank(self) -> int:
        return 0 if self.presharded else self.settings.place[0]

    def kept(self, batches: int) -> int:
        """How many of the remaining ``batches`` go to some rank, and are not dropped."""
        return batches - batches % self.world_size if self.drop_last else batches

    def own(self, batches: int) -> Sequence[int]:
        """Which of the remaining ``batches`` go to this rank."""
        kept, rank, size = self.kept(max(0, batches)), self.rank, self.world_size
        own, left = range(rank, kept, size), kept % size
        return [*own, kept - left + rank % left] if self.fills_last_step and 0 < left <= rank else own

    def broadcast(self, value: T) -> T:
        """Return the ``value`` of the first rank that reads the same source."""
        if not self.communicates or not self.presharded:
            return ranks.share(value) if self.communicates else value
        mesh = self.settings.mesh if ranks.world_size() > 1 else None
        return value if mesh is None or len(mesh.peers) == 1 else ranks.gather(value)[mesh.peers[0]]

    def note(self, read: Any) -> None:
        """Show the observer an order of indices, or the first items of a stream."""
        if self.observer is not None:
            self.observer(read)


@dataclasses.dataclass
class Position:
    """How far a reader has come.

    ``offset`` counts what all ranks together have consumed: samples if the batch size is known, and else batches.
    So it stays valid when a run resumes with another world size.
    """

    purpose: Purpose
    sharding: Sharding
    passes: Passes
    number: int | None = None  # of the pass in progress
    offset: int = 0
    done: bool = False
    start_rng: Any = None  # the RNG states at the start of the pass
    has_begun: bool = False  # some pass has begun, in this process or before a resume
    announced_epoch: int | None = None  # what this reader last gave to set_epoch
    world_size_changed: bool = False  # since the pass began

    @property
    def training(self) -> bool:
        return self.purpose in (Purpose.TRAINING, Purpose.PLAIN)

    @property
    def starts_over(self) -> bool:
        """Whether each pass reads the same samples in the same order."""
        return self.purpose is Purpose.EVALUATION

    @property
    def epoch(self) -> int:
        """The number that chooses the samples of this pass, and their order."""
        return 0 if self.starts_over else self.number or 0

    @property
    def order_key(self) -> int:
        """The key that seeds the shuffle, the sampler or the stream."""
        return self._key_of(self.epoch)

    @property
    def key(self) -> int:
        """The key that seeds the transforms of this pass."""
        return self._key_of(self.number or 0)

    def _key_of(self, number: int) -> int:
        key = derive_key(self.passes.seed or 0, 0, number)
        rank = self.sharding.settings.place[0] if self.sharding.presharded else 0
        return derive_key(key, RANK_KEYS, rank) if rank else key

    def leave_pass(self) -> None:
        self.number = self.start_rng = None
        self.offset = 0
        self.done = self.world_size_changed = False

    def announce_epoch(self, targets: list[Any], epoch: int | None = None) -> bool:
        """Call ``set_epoch`` on the targets that do not have the pass's number yet. True if there were any."""
        epoch = self.epoch if epoch is None or self.starts_over else epoch
        is_new, self.announced_epoch = self.announced_epoch != epoch, epoch
        mesh = self.sharding.settings.mesh
        if mesh is None or mesh.key is None or ranks.world_size() == 1:
            return call_set_epoch(targets, epoch, force=is_new)
        with seed_scope(GLOBAL_RNGS) as seed:  # a dataset may shuffle itself there, and each rank has its own numbers
            seed(mesh.key, epoch)
            return call_set_epoch(targets, epoch, force=is_new)

    @contextlib.contextmanager
    def drawing_order(self, generators: StateGroup, *, new_pass: bool) -> Iterator[None]:
        """Run a block that draws the order of the pass, so that every rank and every resume gets the same order."""
        if new_pass:
            own = generators.get()
            self.start_rng = self.sharding.broadcast(own) if own else own
        # Only the first draw of a training pass advances the generators, as it would in a hand-written loop.
        advances = new_pass and self.training and generators.are_at(self.start_rng)
        with contextlib.nullcontext() if advances else generators.borrowed(self.start_rng):
            yield
