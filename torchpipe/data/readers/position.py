"""Where a reader stands, and which batches from there on are this process's."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, TypeVar

from torchpipe.data.seeding import RANK_KEYS, Generators, mix, tell_epoch
from torchpipe.data.settings import Passes
from torchpipe.distributed import ranks

T = TypeVar("T")


class Purpose(enum.Enum):
    """Why data is read, which decides what the reading may change."""

    TRAINING = enum.auto()  # moves the Feed's count of passes, and the generators that set its order
    PLAIN = enum.auto()  # as TRAINING, for an evaluation outside a Loop; it leaves a DataLoader's kept workers alone
    EVALUATION = enum.auto()  # moves neither
    OUTSIDE = enum.auto()  # a loop over a Feed that a Loop trains on: it also puts back all state of the data
    PEEK = enum.auto()  # as OUTSIDE; it also loses nothing of a one-shot source, and waits for no other process


ASIDE = (Purpose.OUTSIDE, Purpose.PEEK)


@dataclasses.dataclass
class Deal:
    """Rank r of N takes the batches r, r + N and so on."""

    sharded: bool  # the source holds only this process's part
    drop_last: bool
    talks: bool
    whole_rounds: bool = False  # leave out a last step in which some process would have no batch

    @property
    def world(self) -> int:
        return 1 if self.sharded else ranks.world_size()

    @property
    def rank(self) -> int:
        return 0 if self.sharded else ranks.rank()

    def dealt(self, batches: int) -> int:
        """How many of a pass's remaining ``batches`` go to some process."""
        return batches - batches % self.world if self.drop_last or self.whole_rounds else batches

    def own(self, batches: int) -> range:
        """Which of them go to this one."""
        return range(self.rank, self.dealt(batches), self.world)

    def share(self, value: T) -> T:
        """Rank 0's ``value``."""
        return ranks.share(value) if self.talks and self.world > 1 else value


@dataclasses.dataclass
class Position:
    """A place in a pass.

    ``offset`` counts what all processes together have consumed, in samples where the batch size is known and else in
    batches. So it means the same after a resume with another number of processes.
    """

    purpose: Purpose
    deal: Deal
    passes: Passes
    number: int | None = None  # of the pass in progress
    offset: int = 0
    done: bool = False
    start: Any = None  # the states that the generators had when the pass began
    has_begun: bool = False  # a pass, in this process or before a resume
    told: int | None = None  # the epoch that this reader last gave to set_epoch
    regrouped: bool = False  # the pass was begun by another number of processes

    @property
    def training(self) -> bool:
        return self.purpose is Purpose.TRAINING or self.purpose is Purpose.PLAIN

    @property
    def aside(self) -> bool:
        return self.purpose in ASIDE

    @property
    def key(self) -> int:
        """The key from which all of this pass's randomness comes."""
        key = mix(mix(self.passes.seed or 0, 0), self.number or 0)
        return mix(mix(key, RANK_KEYS), ranks.rank()) if self.deal.sharded and ranks.rank() else key

    def leave_pass(self) -> None:
        self.number = self.start = None
        self.offset = 0
        self.done = self.regrouped = False

    def tell(self, listeners: list[Any], epoch: int | None = None) -> bool:
        """Call ``set_epoch`` on those that do not know the pass's number yet, and say whether there were any."""
        epoch = (self.number or 0) if epoch is None else epoch
        is_news = self.told != epoch
        self.told = epoch
        return tell_epoch(listeners, epoch, again=is_news)

    @contextlib.contextmanager
    def from_start(self, generators: Generators, *, fresh: bool) -> Iterator[None]:
        """Run a block that draws the order of the pass, so that all processes and any resume get the same one."""
        if fresh:
            own = generators.get()
            self.start = self.deal.share(own) if own else own
        # Only the first draw of a training pass moves the generators on, as it would in a hand-written loop.
        for_real = fresh and self.training and generators.are_at(self.start)
        with contextlib.nullcontext() if for_real else generators.borrowed(self.start):
            yield
