"""When a checkpoint is written."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

from torchpipe.distributed import ranks
from torchpipe.state.snapshot import Snapshot
from torchpipe.utils.errors import CheckpointError


class WriteFailed(CheckpointError):
    """A checkpoint could not be written. That harms nothing in memory."""


class Store(Protocol):
    """Where checkpoints go."""

    def save(self, state: dict[str, Any]) -> None: ...

    def mark_logs(self) -> None:
        """Note how long the logs are, before AtEnd adds to them."""


class Checkpointer:
    """Saves a run at a clean point, unless it is saved as it stands or has diverged.

    Args:
        snapshot: What is saved.
        flush: Writes out all that was logged, so that a checkpoint can note the logs' lengths.

    Attributes:
        next_step: The step at which the next checkpoint within a pass is due.
        next_time: The same, on the monotonic clock.
    """

    def __init__(self, snapshot: Snapshot, flush: Callable[[], None]) -> None:
        self._snapshot = snapshot
        self._run = snapshot.run
        self._flush = flush
        self._saved_at: tuple[int, ...] | None = None
        self.use(None)

    def use(self, store: Store | None, every: int | timedelta | None = None) -> None:
        self._store = store
        self._every = every
        self.plan_next()

    def plan_next(self) -> None:
        self.next_step = self.next_time = math.inf
        if isinstance(self._every, timedelta):
            self.next_time = time.monotonic() + self._every.total_seconds()
        elif self._every is not None:
            self.next_step = (self._run.step // self._every + 1) * self._every

    def save(self, again: bool = False) -> bool:
        """``again`` says that the run has changed although no counter has. Returns whether it is saved as it stands."""
        if again:
            self.forget_saved()
        if self._store is not None and not self._run.diverged and self._position() != self._saved_at:
            self._flush()
            with self._snapshot.taken() as state:
                self._store.save(state)
            self.note_saved()
        self.plan_next()
        return self._store is not None and not self._run.diverged

    def note_saved(self) -> None:
        self._saved_at = self._position()

    def forget_saved(self) -> None:
        self._saved_at = None

    def mark_logs(self) -> None:
        if self._store is not None:
            self._flush()
            self._store.mark_logs()

    def _position(self) -> tuple[int, ...]:
        run = self._run
        # Ranks evaluate different numbers of batches, and must all decide alike.
        return run.epoch, run.stage, run.step, ranks.share(run.evaluated)
