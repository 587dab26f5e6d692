"""The one clean point, between two batches: the display, signals, checkpoints and stops."""

import math
import time
from collections.abc import Iterator
from types import FrameType
from typing import Literal

from torchpipe.core.context import Scope
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import Batch, Data
from torchpipe.loop.checkpointer import Checkpointer
from torchpipe.report.outputs import Outputs
from torchpipe.utils.signals import Interrupted, Signals

WINDOW_SECONDS = 15.0
"""How long a signal waits for several processes to close a window. torchrun kills them after 30."""

_COUNTS_BATCHES = ("torchpipe.loop.", "torchpipe.data.readers.")

Phase = Literal["resting", "waiting", "working"]
"""What a pass is doing. A wait for data may be broken off. Only while it works can it not carry on from where it is."""


class PassSignals(Signals):
    """Ends a long wait for data."""

    phase: Phase = "resting"
    _latest_wait: tuple[int, int] | None = None

    @property
    def is_working(self) -> bool:
        return self.phase == "working"

    def remind(self, frame: FrameType | None) -> None:
        """Code that counts a batch as consumed is left to finish, unless it hangs."""
        if self.phase != "waiting" or frame is None:
            return
        earlier, self._latest_wait = self._latest_wait, (id(frame), frame.f_lasti)
        if earlier == self._latest_wait or not frame.f_globals.get("__name__", "").startswith(_COUNTS_BATCHES):
            self.phase = "resting"
            raise Interrupted


class Boundary:
    """All that a pass knows of its Loop."""

    def __init__(self, outputs: Outputs, checkpointer: Checkpointer) -> None:
        self.outputs = outputs
        self.checkpointer = checkpointer
        self.signals = PassSignals()
        self._deadline = math.inf

    def reached(self, plan: Plan, data: Data) -> bool:
        """Do what is due before the next batch is fetched, and say whether the pass has to stop."""
        scope, checkpointer = plan.scope, self.checkpointer
        run = scope.run
        self.signals.phase = "resting"
        now = time.monotonic()
        signal, timer_is_due = scope.process_group.agree(data, self.signals.caught, now >= checkpointer.next_time)
        if now >= self.outputs.next_refresh:
            self.outputs.refresh()
        if run.diverged:
            return True
        if signal and (not _gradients_differ(plan) or self._is_overdue(scope)):
            self.interrupt(signal, scope)
        if (timer_is_due or run.step >= checkpointer.next_step) and scope.training and not _gradients_differ(plan):
            checkpointer.save()
        return run.stopping and not plan.is_accumulating

    def _is_overdue(self, scope: Scope) -> bool:
        self._deadline = min(self._deadline, time.monotonic() + WINDOW_SECONDS)
        return scope.process_group.on_main(lambda: time.monotonic() >= self._deadline)

    def open(self, scope: Scope, data: Data) -> Iterator[Batch]:
        """The rest of the pass. Building a cache may take long, so a signal ends that in all processes."""
        signal = 0
        try:
            self.signals.phase = "waiting"
            batches = data.open()
            self.signals.phase = "resting"
        except (Interrupted, Exception):
            self.signals.phase = "resting"
            if not (signal := self.signals.caught):
                raise
        if signal := max(scope.process_group.gather(signal)):
            self.interrupt(signal)
        return scope.process_group.batches(batches)

    def data_failed(self, scope: Scope) -> None:
        """A signal that went to the whole process group may have killed a loader's worker."""
        self.signals.phase = "resting"
        if self.signals.caught and scope.process_group.size == 1:
            raise Interrupted from None

    def end_stage(self, scope: Scope) -> int:
        """Settle what a stage has logged and decided. Returns the signal to stop for, or 0."""
        scope.run.metrics_buffer.flush()
        return scope.process_group.end_stage(self.signals.caught)

    def interrupt(self, signal: int, scope: Scope | None = None) -> None:
        """``scope`` is that of the pass, if the processes may have got to different batches in it."""
        self.signals.caught = signal  # it may have reached another process only
        self._deadline = math.inf
        if scope is not None and not scope.process_group.in_step:
            self.signals.phase = "working"
        raise Interrupted


def _gradients_differ(plan: Plan) -> bool:
    """Inside a window each process has its own, and a checkpoint could be exact only by holding them all."""
    return plan.scope.process_group.size > 1 and plan.is_accumulating
