"""Telling each node how many inputs it will get in the whole run, as a scheduler factory needs to know."""

import bisect

from torchpipe.core.context import Run
from torchpipe.core.frequency import Frequency
from torchpipe.core.node import Role
from torchpipe.core.plan import Plan
from torchpipe.loop.epoch_node import EpochNode

# The work grows with the number of epochs, and a larger number usually stands for "until something stops it".
MOST_EPOCHS = 100_000


class TotalSteps:
    """Works out the number of epochs and the lengths of their passes from ``epochs`` and ``updates``."""

    def __init__(self, run: Run, stages: list[Plan], epochs: list[EpochNode]) -> None:
        self.run = run
        self.stages = stages
        self.epochs = epochs
        self.training = [e for e in epochs if e.steps_optimizers and e.when is not Role.AT_END]
        self.is_needed = any(
            node.traits.needs_total for plan in (*stages, *(e.plan for e in epochs)) for node in plan.nodes
        )

    def make(self) -> None:
        for epoch in self.epochs:
            epoch.measure()
        updates = [update for epoch in self.training for update in epoch.plan.updates]
        for update in updates:
            update.sets_the_count = False
        epoch_count, limit = self.run.epoch_limit, self.run.update_limit
        if limit is not None and (enough := self._epochs_to_reach(limit)) is not None:
            self._cut_last_epoch(enough, limit)
            return
        if len(self.training) == 1 and (epoch_count is None or self._plan_for(1) is None):
            shortest = min(update.accumulation.length for update in updates)
            for update in updates:
                update.sets_the_count = update.condition is None and update.accumulation.length == shortest
        self._plan_for(epoch_count if self._is_within_reach(epoch_count) else None)

    def _is_within_reach(self, epoch_count: int | None) -> bool:
        return epoch_count is not None and epoch_count <= MOST_EPOCHS * (100 if self.is_needed else 1)

    def _epochs_to_reach(self, limit: int) -> int | None:
        """The epochs that it takes to make ``limit`` updates. None if that is not known, or ``epochs`` comes first."""
        most = 1
        while self._is_within_reach(most):
            if self.run.epoch_limit is not None:
                most = min(most, self.run.epoch_limit)
            updates = self._plan_for(most)
            if updates is not None and updates >= limit:
                return bisect.bisect_left(range(most), limit, key=lambda epoch_count: self._plan_for(epoch_count) or 0)
            if updates is None or most == self.run.epoch_limit:
                return None
            most *= 2
        return None

    def _cut_last_epoch(self, epoch_count: int, limit: int) -> None:
        self._plan_for(epoch_count)
        whole = sum((epoch.length or 0) * self._passes_in_last_epoch(epoch) for epoch in self.training)
        batches = bisect.bisect_left(range(whole), limit, key=lambda batches: self._plan_for(epoch_count, batches) or 0)
        # A partial accumulation would count as a step, but a pass is only cut right after a step.
        accumulation = max(update.accumulation.length for epoch in self.training for update in epoch.plan.updates)
        fuller = range(batches, min(batches + accumulation, whole + 1))
        self._plan_for(
            epoch_count,
            max(each for each in fuller if (self._plan_for(epoch_count, each) or 0) <= limit or each == batches),
        )

    def _passes_in_last_epoch(self, epoch: EpochNode) -> int:
        return epoch.frequency.counts[-1] if epoch.frequency.counts and epoch.when is None else 0

    def _plan_for(self, epoch_count: int | None, last_batches: int | None = None) -> int | None:
        """Plan so many epochs, with so many training batches in the last. Returns the number of updates."""
        for stage in self.stages:
            stage.root.infer(Frequency("pass", None if epoch_count is None else [1] * epoch_count))
        steps: dict[int, int] = {}
        for epoch in self.training:
            if last_batches is not None and epoch.length is not None:
                cut = self._passes_in_last_epoch(epoch)
                lengths = [epoch.length] * ((epoch.frequency.total or 0) - cut)
                for _ in range(cut):
                    lengths.append(min(epoch.length, last_batches))
                    last_batches -= lengths[-1]
                epoch.plan.root.infer(Frequency("batch", lengths))
            for optimize in (optimize for update in epoch.plan.updates for optimize in update.optimizes):
                if (planned := optimize.frequency.total) is None:
                    return None
                steps[id(optimize.subject)] = steps.get(id(optimize.subject), 0) + planned
        return max(steps.values(), default=0)
