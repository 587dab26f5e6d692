"""The loop over batches, and the step boundary between two batches, where signals, checkpoints and stops act."""

import math
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

from torchpipe.core.context import Scope
from torchpipe.core.node import SKIP
from torchpipe.core.plan import Plan
from torchpipe.core.protocols import Batch, Data
from torchpipe.data import readers
from torchpipe.loop.batch_undo import BatchUndo
from torchpipe.loop.checkpointer import Checkpointer
from torchpipe.loop.modes import Mode
from torchpipe.report.outputs import Outputs
from torchpipe.utils import rng_state
from torchpipe.utils.batches import holds_tokens, samples_in
from torchpipe.utils.errors import PipelineError, note_origin
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.signals import Interrupted, Signals

_COUNTS_BATCHES = (__package__, readers.__name__)  # the packages whose code a signal does not interrupt
LEARNING_RATE_INTERVAL = 100
ACCUMULATION_SECONDS = 15.0
"""How long a signal waits for several processes to finish a gradient accumulation. torchrun kills them after 30."""

Phase = Literal["resting", "waiting", "working"]
"""What a pass is doing. It may be interrupted while it waits for data, and cannot be checkpointed while it works."""


class PassSignals(Signals):
    """Defers signals to the step boundary, but interrupts a long wait for data."""

    phase: Phase = "resting"
    _latest_wait: tuple[int, int] | None = None

    @property
    def is_working(self) -> bool:
        return self.phase == "working"

    def remind(self, frame: FrameType | None) -> None:
        """Raise Interrupted during a wait for data. Code that counts a batch may finish, unless it hangs."""
        if self.phase != "waiting" or frame is None:
            return
        earlier, self._latest_wait = self._latest_wait, (id(frame), frame.f_lasti)
        if earlier == self._latest_wait or frame.f_globals.get("__package__") not in _COUNTS_BATCHES:
            self.phase = "resting"
            raise Interrupted


class StepBoundary:
    """What a pass needs from its Loop: the display and the loggers, signals and checkpoints."""

    def __init__(self, outputs: Outputs, checkpointer: Checkpointer) -> None:
        self.outputs = outputs
        self.checkpointer = checkpointer
        self.signals = PassSignals()
        self._deadline = math.inf

    def reached(self, plan: Plan) -> bool:
        """Do what is due before the next batch is fetched. Returns whether the pass has to stop."""
        scope, checkpointer = plan.scope, self.checkpointer
        run = scope.run
        self.signals.phase = "resting"
        if (now := time.monotonic()) >= self.outputs.next_refresh:
            self.outputs.refresh()
            if plan.guard is not None and plan.guard.has_failed():
                run.stopping = True  # all processes then end the pass, and raise
        if scope.process_group.size > 1:
            signal, timer_is_due, is_stopping = scope.process_group.sync_step()
        else:
            signal, timer_is_due, is_stopping = self.signals.caught, now >= checkpointer.next_time, run.stopping
        if is_stopping and run.diverged:
            return True
        if signal and (not _gradients_differ(plan) or self._is_overdue(scope)):
            self.interrupt(signal, scope)
        if (timer_is_due or run.step >= checkpointer.next_step) and scope.training and not _gradients_differ(plan):
            checkpointer.save()
        return is_stopping and not plan.is_accumulating

    def alarms(self) -> tuple[int, bool]:
        """The signal that this process has caught, and whether its clock says that a checkpoint is due."""
        return self.signals.caught, time.monotonic() >= self.checkpointer.next_time

    def _is_overdue(self, scope: Scope) -> bool:
        self._deadline = min(self._deadline, time.monotonic() + ACCUMULATION_SECONDS)
        return scope.process_group.on_main(lambda: time.monotonic() >= self._deadline)

    def open(self, scope: Scope, data: Data) -> Iterator[Batch]:
        """The remaining batches of the pass. Building a cache may take long, so a signal ends that in all processes."""
        signal = 0
        try:
            self.signals.phase = "waiting"
            batches = data.open()
            self.signals.phase = "resting"
        except (Interrupted, Exception):
            self.signals.phase = "resting"
            if not (signal := self.signals.caught):
                raise
        if signal := scope.process_group.largest(signal):
            self.interrupt(signal)
        return batches

    def data_failed(self, scope: Scope) -> None:
        """Loading has raised. If a signal has come, that may have killed a loader's worker, and is the real cause."""
        self.signals.phase = "resting"
        if self.signals.caught and scope.process_group.size == 1:
            raise Interrupted from None

    def end_stage(self, scope: Scope) -> int:
        """Flush what a stage has logged, and share any stop. Returns the signal to stop for, or 0."""
        scope.run.metrics_buffer.flush()
        return scope.process_group.end_stage(self.signals.caught)

    def interrupt(self, signal: int, scope: Scope | None = None) -> None:
        """Raise Interrupted. Pass the ``scope`` of the pass if the processes may be at different batches of it."""
        self.signals.caught = signal  # the signal may have reached another process only
        self._deadline = math.inf
        if scope is not None and not scope.process_group.in_lockstep:
            self.signals.phase = "working"
        raise Interrupted


def _gradients_differ(plan: Plan) -> bool:
    """Inside an accumulation each process has its own gradients, and an exact checkpoint would have to hold all."""
    return plan.scope.process_group.data_size > 1 and plan.is_accumulating


class Pass:
    """One pass over an Epoch's data.

    Args:
        plan: The chain.
        data: The position in the data.
        boundary: Called between two batches.
        limit: The number of batches. Training wraps round the data to get that many.
        size: Gives a batch's item count.
        counts_updates: The pass is cut short once the run has all its updates.
        undo: Notes what each batch may change, if an error is to lead to a checkpoint.
        unread: Holds the number of batches that the data gives again before the next one, after such a checkpoint.
    """

    def __init__(
        self,
        plan: Plan,
        data: Data,
        boundary: StepBoundary,
        limit: int | None,
        size: Callable[[Any], Any] | None,
        counts_updates: bool,
        undo: BatchUndo | None,
        unread: list[int],
    ) -> None:
        self.undo = undo
        self.unread = unread
        self.plan = plan
        self.scope = plan.scope
        self.data = data
        self.scope.rows = data.rows
        self.boundary = boundary
        self.limit = limit
        self.size = size
        self.counts_updates = counts_updates
        self.wraps = limit is not None and self.scope.training
        self.is_cut = False

    def run(self, mode: Mode) -> Any:
        """Run the rest of the pass. Returns its summary, or SKIP if it has none."""
        scope, run, plan = self.scope, self.scope.run, self.plan
        if self.counts_updates and not scope.batch and (run.has_all_updates or run.cut_stage is not None):
            self._cut()
            return SKIP
        samples = 0
        tokens: Any = 0
        started = time.monotonic()
        with mode.entered(), scope.process_group.in_pass(self.data, self.boundary.alarms):
            for batch, count in self._batches():
                count = samples_in(batch, count)
                samples += count
                if scope.training and (scope.batch == 0 or run.step % LEARNING_RATE_INTERVAL == 0):
                    run.settle()
                    self.boundary.outputs.log_learning_rates(plan)
                size = None if self.size is None or not count else _checked_size(self.size(batch))
                scope.tokens = size if size and holds_tokens(batch) else None
                plan.run_batch(batch, count, size)
                if scope.tokens is not None:
                    tokens = tokens + scope.tokens
            totals = scope.process_group.end_batches(samples, scope.batch, float(tokens))
            if totals.signal:
                self.boundary.interrupt(totals.signal, scope)
            if not totals.batches and not run.stopping:
                self.data.advance()
                raise self._no_batch()
            self.boundary.signals.phase = "working"
            finished = scope.batch
            summary = plan.end_pass()
            if not (self.wraps or self.is_cut):
                self.data.advance()  # only now, so that an error in ending the pass does not repeat its batches
            scope.process_group.end_pass(summary, self.is_cut)
        if self.is_cut:  # if the run is continued, the pass resumes here
            scope.batch = finished
            scope.summary = dict(summary)
        self.boundary.outputs.end_pass(scope, totals, time.monotonic() - started)
        return SKIP if run.diverged else summary

    def _batches(self) -> Iterator[Batch]:
        scope, data, limit, boundary = self.scope, self.data, self.limit, self.boundary
        # One process of several must not be interrupted alone, or the others would wait for it.
        fetching: Phase = "waiting" if scope.process_group.size == 1 else "resting"
        batches = None
        just_wrapped = False
        while limit is None or scope.batch < limit:
            if boundary.reached(self.plan):
                return
            has_all_updates = self.counts_updates and scope.run.has_all_updates
            if has_all_updates and (self.wraps or not scope.process_group.is_out_of_data(data)):
                self._cut()
                return
            try:
                if self.unread[0]:
                    with rng_state.preserved():
                        own = boundary.open(scope, data)
                        while self.unread[0]:
                            next(own, None)
                            self.unread[0] -= 1
                    batches = scope.process_group.batches(own)
                    continue  # the ranks have to tell each other again which of them have data
                if self.undo is not None:
                    self.undo.before_fetch(is_first=batches is None)
                batches = batches or scope.process_group.batches(boundary.open(scope, data))
                boundary.signals.phase = fetching
                batch = next(batches, None)
                boundary.signals.phase = "working"
            except Exception as error:
                boundary.data_failed(scope)
                note_origin(error, f"the data of {scope.name!r}", f"epoch {scope.epoch}, batch {scope.batch}")
                raise
            if batch is not None:
                just_wrapped = False
                if self.undo is not None:
                    self.undo.before_batch()
                yield batch
                continue
            if self.undo is not None:
                self.undo.after_last_batch()
            if not self.wraps:
                return
            data.advance()
            if just_wrapped:
                raise self._no_batch()
            batches = None
            just_wrapped = True

    def _cut(self) -> None:
        self.is_cut = True
        run = self.scope.run
        if run.cut_stage is None:
            run.cut_stage = run.stage

    def _no_batch(self) -> PipelineError:
        return PipelineError(f"The Epoch {self.scope.name!r} got no batch.", self.data.why_empty())


def _checked_size(size: Any) -> float:
    """What ``size=`` returned, as a plain number. It is called before the batch is moved, so this is no host sync."""
    number = size.item() if hasattr(size, "item") else size
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise PipelineError(f"size= must give one number that is not negative, and gave {short_repr(number)}.")
    return number
