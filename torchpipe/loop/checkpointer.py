"""Deciding when a checkpoint is due, and preparing the run's state for the disk."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

from torchpipe.distributed import ranks
from torchpipe.state.snapshot import Snapshot
from torchpipe.storage.frozen import FrozenWeights


class CheckpointTarget(Protocol):
    """Where checkpoints go: a run folder's CheckpointWriter, or memory for ``tp.testing``."""

    def save(self, state: dict[str, Any]) -> None: ...

    def mark_logs(self) -> None:
        """Record the sizes of the logs before AtEnd adds to them."""


class Checkpointer:
    """Saves a checkpoint at a step boundary, unless nothing has changed since the last one or the run has diverged.

    Args:
        snapshot: Collects the state to save.
        flush: Flushes the loggers, so that a checkpoint can record the sizes of the logs.

    Attributes:
        next_step: The step at which the next mid-epoch checkpoint is due.
        next_time: The ``time.monotonic()`` at which it is due.
    """

    def __init__(self, snapshot: Snapshot, flush: Callable[[], None]) -> None:
        self._snapshot = snapshot
        self._run = snapshot.run
        self._flush = flush
        self._saved_at: tuple[int, ...] | None = None
        self.use(None)

    def use(self, target: CheckpointTarget | None, every: int | timedelta | None = None) -> None:
        """Save to ``target`` from now on, or nowhere for None. ``every`` is as for a RunDir."""
        self._target = target
        self._every = every
        self.plan_next()

    def plan_next(self) -> None:
        """Set when the next mid-epoch checkpoint is due."""
        self.next_step = self.next_time = math.inf
        if isinstance(self._every, timedelta):
            self.next_time = time.monotonic() + self._every.total_seconds()
        elif self._every is not None:
            self.next_step = (self._run.step // self._every + 1) * self._every

    def save(self, again: bool = False) -> bool:
        """Returns whether the present state is now saved. ``again`` saves even if no counter has changed."""
        if again:
            self.forget_saved()
        if self._target is not None and not self._run.diverged and self._position() != self._saved_at:
            self._run.check_state_is_finite(ranks.gather)
            self._flush()
            with self._snapshot.taken() as state:
                self._target.save(state)
            self.note_saved()
        self.plan_next()
        return self._target is not None and not self._run.diverged

    def note_saved(self) -> None:
        self._saved_at = self._position()

    def forget_saved(self) -> None:
        self._saved_at = None

    def mark_logs(self) -> None:
        if self._target is not None:
            self._flush()
            self._target.mark_logs()

    def _position(self) -> tuple[int, ...]:
        run = self._run
        # Ranks evaluate different numbers of batches, but must all make the same decision.
        return run.epoch, run.stage, run.step, ranks.share(run.evaluated)


def prepare_for_disk(snapshot: Snapshot, frozen: FrozenWeights, state: dict[str, Any]) -> dict[str, Any]:
    """``state`` with placeholders for the frozen weights that are left out."""
    leaves_out = frozen.uses_files or not snapshot.run.files.saves_frozen
    return frozen.leave_out(state, snapshot.objects.modules()) if leaves_out else state
