"""The interface between a FeedReader and one kind of data."""

import abc
from collections.abc import Generator, Mapping
from typing import Any, Self

from torchpipe.data.fetcher import Batch
from torchpipe.data.readers.position import Position
from torchpipe.data.seeding import NO_RNGS, StateGroup
from torchpipe.data.settings import Settings

State = Mapping[str, Any]


class BatchReader(abc.ABC):
    """Reads the batches of one kind of data. It looks at the FeedReader's position, and does not advance it."""

    unit = 1  # how far one batch advances the offset
    is_on_device = False  # the batches need no transfer to the Feed's device
    holds_batches = False  # it keeps each batch until `mark_consumed` is called

    def __init__(self, settings: Settings, position: Position) -> None:
        self.settings = settings
        self.position = position

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """The facts about the data that must be unchanged for a saved position to fit."""

    @abc.abstractmethod
    def total(self) -> int | None:
        """The number of batches in one pass, before they are sharded across ranks."""

    @abc.abstractmethod
    def has_next(self) -> bool | None:
        """Whether this rank has another batch in the pass, or None if only reading can tell."""

    @abc.abstractmethod
    def read(self) -> Generator[Batch, None, None]:
        """Yield this rank's batches from the offset on. The generator may run ahead of the consumer."""

    def rows(self) -> Any:
        """The indices of this rank's batch in the step before the offset, or None if the data has none."""

    def needs_seed(self) -> bool:
        return False

    def epoch_targets(self) -> list[Any]:
        """The datasets and samplers that may have ``set_epoch``."""
        return []

    def order_state(self) -> StateGroup:
        """The RNGs and stateful samplers that set the order of a pass."""
        return NO_RNGS

    def why_empty(self) -> str:
        return "The data holds no batch. Check the path or the filter that it came from."

    def prepare(self) -> None:
        """Build what all ranks build together, such as a cache. A rank with no batch left must call this too."""

    def open(self, *, new_pass: bool) -> None:
        """Get ready to read from the offset. Only a ``new_pass`` may communicate with other ranks."""

    def mark_consumed(self) -> None:
        """Note that the oldest batch from ``read`` has reached the consumer."""

    def end_pass(self) -> None:
        """Finish or abandon the pass in progress, if there is one."""

    def release(self, *, closing: bool) -> None:
        """Stop the workers that reading started. With ``closing``, stop persistent workers too."""

    def state_dict(self) -> dict[str, Any]:
        """The entry ``"reader"`` of a saved position."""
        return {}

    def check(self, saved: State) -> None:
        """Raise a CheckpointError unless the saved position can be loaded."""

    def load(self, saved: State) -> None:
        """Load this reader's part of a saved position. The FeedReader's own position has not moved yet."""

    def start_over_from(self, saved: State) -> None:
        """Keep what still holds of a position that was saved for other data."""

    def share_with(self, live: Self) -> None:
        """For a peek: take what no state dict can hold from the ``live`` reader, which has the same position."""
