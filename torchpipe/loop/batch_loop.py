"""One pass: the loop over batches."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from torchpipe.core.node import SKIP
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import Batch, Data
from torchpipe.loop.boundary import Boundary, Phase
from torchpipe.loop.modes import Mode
from torchpipe.utils.batches import holds_tokens, samples_in
from torchpipe.utils.errors import PipelineError, note_origin
from torchpipe.utils.reprs import short_repr

LEARNING_RATE_INTERVAL = 100


class Pass:
    """Takes an Epoch's batches through its plan.

    Args:
        plan: The chain.
        data: The position in the data.
        boundary: What is asked between two batches.
        limit: The number of batches. Training wraps round the data to get them.
        size: Gives a batch's weight.
        counts_updates: It ends early once the run has all its updates.
    """

    def __init__(
        self,
        plan: Plan,
        data: Data,
        boundary: Boundary,
        limit: int | None,
        size: Callable[[Any], Any] | None,
        counts_updates: bool,
    ) -> None:
        self.plan = plan
        self.scope = plan.scope
        self.data = data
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
        with mode.entered():
            for batch, count in self._batches():
                count = samples_in(batch, count)
                samples += count
                if scope.training and (scope.batch == 0 or run.step % LEARNING_RATE_INTERVAL == 0):
                    self.boundary.outputs.log_learning_rates(plan)
                size = None if self.size is None or not count else _weight(self.size(batch))
                scope.tokens = size if size and holds_tokens(batch) else None
                plan.run_batch(batch, count, size)
                if scope.tokens is not None:
                    tokens = tokens + scope.tokens
            totals = scope.process_group.end_batches(samples, scope.batch, float(tokens))
            if totals.signal:
                self.boundary.interrupt(totals.signal, scope)
            if not totals.batches and not run.stopping:
                self.data.advance()
                raise self._empty()
            self.boundary.signals.phase = "working"
            finished = scope.batch
            summary = plan.end_pass()
            if not (self.wraps or self.is_cut):
                self.data.advance()  # only now, so that an error in ending the pass does not bring its batches again
        scope.process_group.share_summary(summary)
        if self.is_cut:  # it goes on from here if the run does
            scope.batch = finished
            scope.summary = dict(summary)
        self.boundary.outputs.end_pass(scope, totals, time.monotonic() - started)
        return SKIP if run.diverged else summary

    def _batches(self) -> Iterator[Batch]:
        scope, data, limit, boundary = self.scope, self.data, self.limit, self.boundary
        # Of several that work together, one cannot leave alone.
        fetching: Phase = "waiting" if scope.process_group.size == 1 else "resting"
        batches = None
        just_wrapped = False
        while limit is None or scope.batch < limit:
            if boundary.reached(self.plan, data):
                return
            if (
                self.counts_updates
                and scope.run.has_all_updates
                and (self.wraps or not scope.process_group.is_out_of_data(data))
            ):
                self._cut()
                return
            try:
                batches = batches or boundary.open(scope, data)
                boundary.signals.phase = fetching
                batch = next(batches, None)
                boundary.signals.phase = "working"
            except Exception as error:
                boundary.data_failed(scope)
                note_origin(error, f"the data of {scope.name!r}", f"epoch {scope.epoch}, batch {scope.batch}")
                raise
            if batch is not None:
                just_wrapped = False
                yield batch
            elif not self.wraps:
                return
            else:
                data.advance()
                if just_wrapped:
                    raise self._empty()
                batches = None
                just_wrapped = True

    def _cut(self) -> None:
        self.is_cut = True
        run = self.scope.run
        if run.cut_stage is None:
            run.cut_stage = run.stage

    def _empty(self) -> PipelineError:
        name, repair = self.scope.name, self.data.why_empty()
        return PipelineError(f"The Epoch {name!r} got no batch.", repair)


def _weight(size: Any) -> float:
    """What ``size=`` gave, as a plain number. It sees the batch before that moves, so no device is waited for."""
    number = size.item() if hasattr(size, "item") else size
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise PipelineError(f"size= must give one number that is not negative, and gave {short_repr(number)}.")
    return number
