"""Undoing a training batch that has failed before its optimizer stepped, so that the run can be checkpointed."""

import copy
from collections.abc import Callable
from typing import Any

from torch.nn.parameter import is_lazy

from torchpipe.core.held_objects import objects_of
from torchpipe.core.journal import MicroBatch
from torchpipe.core.node import Role
from torchpipe.core.plan import Plan
from torchpipe.core.saved_buffers import SavedBuffers
from torchpipe.core.update import Update, is_update_node
from torchpipe.state.rollback import Rollback
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError, NonFiniteError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.torch_private import tensor_version

INTERVAL = 32  # batches between two copies of the data's position, and between two searches for changed variables


def _nothing() -> None:
    pass


class BatchUndo:
    """Notes before each batch of one pass what little a forward and a backward pass can change.

    Args:
        plan: The chain.
        position: Gives the data's position.
        mark_variables: Returns the function that puts the user's variables back, or None if none is known to change.
            With True it looks for new ones.

    Attributes:
        position: The data's position ``batches_since`` batches before the present one.
    """

    def __init__(self, plan: Plan, position: Callable[[], Any], mark_variables: Callable[[bool], Any]) -> None:
        self._plan, self._scope = plan, plan.scope
        self._read_position, self._mark_variables = position, mark_variables
        self._buffers = SavedBuffers(plan.modules())
        self._fetched = self.batches_since = 0
        self._is_fetching = False
        self._has_variables = True
        self._variable_marks: dict[int, Callable[[], None]] = {}  # of each batch of this accumulation
        first_step = min((node.number for update in plan.updates for node in update.optimizes), default=len(plan.nodes))
        early = [node for node in plan.nodes[:first_step] if not node.is_reduced and node.role is not Role.ACCUMULATOR]
        early = [node for node in early if not is_update_node(node) or node.by_position]
        keeping = [node for node in early if node.traits.keeps_state or has_state(node.op)]
        self._holders = [node for node in keeping if not hasattr(node.op, "parameters")]
        self._holders += [each for node in early for each in objects_of(node).values() if is_generator(each)]

    def before_fetch(self, is_first: bool) -> None:
        """Opening the data draws random numbers, so the position after the first batch is kept too."""
        self._fetched = 0 if is_first else self._fetched + 1
        self._is_thorough = self._fetched < 3 or self._fetched % INTERVAL == 0
        self.batches_since += 1
        if self._is_thorough:
            self.position, self.batches_since = copy.deepcopy(self._read_position()), 0
        self._rewind, self._is_fetching = rng_state.mark(self._scope.device), True

    def undo_fetch(self) -> bool:
        """Go back to before a batch that has not begun. Returns False if none is being fetched."""
        if self._is_fetching:
            self._rewind()
        return self._is_fetching

    def after_last_batch(self) -> None:
        self._is_fetching = False

    def before_batch(self) -> None:
        plan, self._is_fetching = self._plan, False
        if self._is_thorough:
            self._weights = [each for each in parameters_of(*self._scope.run.modules) if not is_lazy(each)]
        self._steps = self._signs_of_steps()
        self._accumulations = [vars(update.accumulation).copy() for update in plan.updates]
        self._was_accumulating = plan.is_accumulating
        if self._was_accumulating:  # otherwise the guard has these buffers
            self._buffers.save()
        else:
            self._variable_marks.clear()
        mark = self._mark_variables(self._is_thorough) if self._is_thorough or self._has_variables else None
        self._has_variables = mark is not None
        self._variable_marks[self._scope.batch] = mark or _nothing
        if self._holders:
            self._rollback = Rollback(ignore=(CheckpointError,))
            for holder in self._holders:
                self._rollback.snapshot_state(holder)

    def _signs_of_steps(self) -> tuple[int, ...]:
        """Numbers that change with the weights. Their versions show a step that the user's own code makes."""
        run, begun = self._scope.run, sum(update.steps_begun for update in self._plan.updates)
        return sum(run.updates.values()), run.skipped, begun, sum(map(tensor_version, self._weights))

    def undo(self, error: Exception, failed: Any) -> bool:
        """Go back to before the batch in which the node ``failed`` raised. Returns False if that cannot be done."""
        plan, scope = self._plan, self._scope
        is_caught = isinstance(error, NonFiniteError)
        has_stepped = self._steps != self._signs_of_steps()
        is_before_step = is_caught or failed.role is not Role.OPTIMIZE
        is_unscaled = any(each.scaling.is_present and failed.number > each.last_backward for each in plan.updates)
        if plan.guard is None or has_stepped or is_unscaled or not is_before_step:
            return False
        if is_caught and (error.is_late or self._was_accumulating):  # type: ignore[attr-defined]
            return False  # an earlier micro-batch may be the one at fault
        spoiled = [update for update in plan.updates if update.first.number <= failed.number]
        if self._was_accumulating and not all(update.journal.is_whole for update in spoiled):
            return False
        if spoiled or not self._was_accumulating:
            plan.guard.restore_buffers()
        for update, accumulation in zip(plan.updates, self._accumulations):
            vars(update.accumulation).update(accumulation)
            self._forget_micro_batch(update, recomputes=update in spoiled)
        if self._was_accumulating:
            self._buffers.restore()
        if self._holders:
            self._rollback.restore()
        self._variable_marks[scope.batch]()
        self._rewind()
        scope.repeats_before = failed.number
        scope.in_batch = False
        return True

    def _forget_micro_batch(self, update: Update, recomputes: bool) -> None:
        """A backward pass that has failed has left part of its gradients among those of the earlier micro-batches."""
        earlier = update.journal.micro_batches
        earlier[:] = [each for each in earlier if each.batch != self._scope.batch and each.weighting is not None]
        if not recomputes:
            return
        for parameter in update.parameters():
            parameter.grad = None
        for micro_batch in earlier if update.accumulation.is_open else ():
            self._recompute(update, micro_batch)
        self._scope.flush()

    def _recompute(self, update: Update, micro_batch: MicroBatch) -> None:
        """Add an earlier micro-batch's gradients, with the context and the variables that it had."""
        scope, run = self._scope, self._scope.run
        batch, step = scope.batch, run.step
        scope.batch, run.step = micro_batch.batch, step - batch + micro_batch.batch
        scope.samples = scope.size = micro_batch.samples
        scope.rows = lambda: micro_batch.indices
        try:
            self._variable_marks[micro_batch.batch]()
            update.grads(micro_batch)
        finally:
            scope.batch, run.step = batch, step
