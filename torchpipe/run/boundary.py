"""The one clean point, between two batches: the display, signals, checkpoints and stops."""

import time

from torchpipe.checkpoint.checkpointer import Checkpointer
from torchpipe.core.context import Scope
from torchpipe.core.plan import Plan
from torchpipe.core.seams import Data
from torchpipe.report.outputs import Outputs
from torchpipe.run.signals import Interrupted, Signals


class Boundary:
    """All that a pass knows of its Loop."""

    def __init__(self, outputs: Outputs, checkpointer: Checkpointer) -> None:
        self.outputs = outputs
        self.checkpointer = checkpointer
        self.signals = Signals()

    def reached(self, plan: Plan, data: Data) -> bool:
        """Do what is due before the next batch is fetched, and say whether the pass has to stop."""
        scope, checkpointer = plan.scope, self.checkpointer
        run = scope.run
        now = time.monotonic()
        signal, timer_is_due = scope.team.agree(data, self.signals.caught, now >= checkpointer.next_time)
        if now >= self.outputs.next_refresh:
            self.outputs.refresh()
        if run.diverged:
            return True
        if signal:
            self.interrupt(signal)
        if (timer_is_due or run.step >= checkpointer.next_step) and scope.training:
            checkpointer.save()
        return run.stopping and not plan.window_open

    def data_failed(self, scope: Scope) -> None:
        """A signal that went to the whole process group may have killed a loader's worker."""
        if self.signals.caught and scope.team.size == 1:
            raise Interrupted from None

    def end_stage(self, scope: Scope) -> int:
        """Settle what a stage has logged and decided. Returns the signal to stop for, or 0."""
        scope.run.logbook.flush()
        return scope.team.end_stage(self.signals.caught)

    def interrupt(self, signal: int) -> None:
        self.signals.caught = signal  # it may have reached another process only
        raise Interrupted
