"""What a Reader asks of one kind of data."""

import abc
from collections.abc import Generator, Mapping
from typing import Any, Self

from torchpipe.data.maker import Batch
from torchpipe.data.readers.position import Position
from torchpipe.data.seeding import NONE, Generators
from torchpipe.data.settings import Settings

State = Mapping[str, Any]


class Source(abc.ABC):
    """One kind of data. It reads the Reader's position and does not move it. No subclass is subclassed again."""

    unit = 1  # by how much one batch moves the offset
    is_on_device = False

    def __init__(self, settings: Settings, at: Position) -> None:
        self.settings = settings
        self.at = at

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """What must be the same for a saved position to fit."""

    @abc.abstractmethod
    def total(self) -> int | None:
        """The batches of one pass, before they are dealt to processes."""

    @abc.abstractmethod
    def has_next(self) -> bool | None:
        """Whether this process has another batch in the pass, or None if only reading can tell."""

    @abc.abstractmethod
    def read(self) -> Generator[Batch, None, None]:
        """This process's batches from the offset on. It may run ahead of the consumer."""

    def needs_seed(self) -> bool:
        return False

    def listeners(self) -> list[Any]:
        """The objects that may have ``set_epoch``."""
        return []

    def stored(self) -> Generators:
        """The generators and objects with state that set the order of a pass."""
        return NONE

    def why_empty(self) -> str:
        return "The data holds no batch. Check the path or the filter that it came from."

    def prepare(self) -> None:
        """Build what all processes build together. One that has no batch left must take part as well."""

    def connect(self, *, fresh: bool) -> None:
        """Get ready to read from the offset. Only a ``fresh`` pass may talk to the other processes."""

    def delivered(self) -> None:
        """The oldest batch that ``read`` gave has been consumed."""

    def end_pass(self) -> None:
        """The pass in progress, if there is one, is over or abandoned."""

    def release(self, *, closing: bool) -> None:
        """Stop what reading started. ``closing`` also stops what the data asked to keep."""

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What this kind adds to a position: the keys of format 1, and those under ``more``."""
        return {}, {}

    def check(self, state: State) -> None:
        """Raise a CheckpointError unless ``state`` can be loaded."""

    def load_state_dict(self, state: State) -> None:
        """Called before the position moves to ``state``."""

    def start_over_from(self, state: State) -> None:
        """Keep what still holds of a position in other data."""

    def follow(self, other: Self) -> None:
        """Take from a source at the same position what no state can hold."""
