"""The messages by which several processes stay at the same node of the same batch.

Before each collective the ranks compare their positions. A rank that skipped a node is already at a later one. If that
node is a Backward, it comes back and joins the update without a loss. At any other node, the other ranks skip it too.
So no collective ever hangs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torchpipe.core.node import Node, Role, owners, upstream, with_inside
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import RankFailed
from torchpipe.core.update import LossNode
from torchpipe.distributed.wire import Column, wire
from torchpipe.utils.errors import PipelineError

BETWEEN_BATCHES = math.inf
_FAILED = -math.inf
FAILURE_SECONDS = 60.0  # how long a rank with an error waits for the others


class Status(NamedTuple):
    """What the step boundary needs to know of all ranks. The last message of a batch carries it."""

    supply: Column
    stopping: Column
    signal: Column
    timer: Column
    communication: Column


_NO_STATUS = (0,) * len(Status._fields)


class Lockstep:
    """Sends the messages of one plan. ``own_status`` gives this rank's numbers for a Status.

    Attributes:
        status: That of the latest message between two batches, or of the last in a batch.
        has_status: That message has been sent, and the step boundary has not used it yet.
        has_met: A message has been sent in this batch, so the other ranks may be in a collective or a later batch.
        final: The Backward after which no code of the user's and no collective runs. Its message is the batch's last.
    """

    status: Status

    def __init__(self, plan: Plan, own_status: Callable[[], tuple[float, ...]]) -> None:
        self._plan, self._scope, self._own_status = plan, plan.scope, own_status
        self._wire = wire()
        self._backwards = {each.number: each for update in plan.updates for each in update.backwards}
        self.has_status = self.has_met = False
        self.final = None
        if self._backwards:
            last = self._backwards[max(self._backwards)]
            later = [node for node in plan.nodes[last.number + 1 :] if not node.is_reduced]
            may_go_on = any(each.traits.repeats or each.traits.is_opaque for each in (last, *owners(last)))
            self.final = None if may_go_on or any(map(_may_decide, later)) else last.number

    def _send(self, position: float, values: tuple[float, ...], with_status: bool) -> tuple[Column, list[Column]]:
        positions, *columns = self._wire.columns(
            (position, *(self._own_status() if with_status else _NO_STATUS), *values)
        )
        if positions.least == _FAILED:
            raise RankFailed
        if with_status and positions.least == positions.most:
            self.status, self.has_status = Status(*columns[: len(_NO_STATUS)]), True
        return positions, columns[len(_NO_STATUS) :]

    def between_batches(self, *values: float) -> list[Column]:
        """Each of ``values`` over the ranks. No rank can be past this point, and this waits for slower ranks."""
        while True:
            positions, columns = self._send(BETWEEN_BATCHES, values, with_status=True)
            if positions.least == BETWEEN_BATCHES:
                return columns

    def are_all_between_batches(self) -> bool:
        """If not, the others send their message again, and this rank must run a batch."""
        return self._send(BETWEEN_BATCHES, (), with_status=False)[0].least == BETWEEN_BATCHES

    def report_failure(self) -> bool:
        if self.has_met or not self._wire.has_sockets:
            return False
        try:
            with self._wire.waiting_at_most(FAILURE_SECONDS):
                return bool(self._wire.columns([_FAILED]))
        except OSError:
            return False

    def end_skipped_batch(self) -> None:
        """This rank has skipped a Step that talks to the others. They come only if they have skipped it too."""
        try:
            with self._wire.waiting_at_most(FAILURE_SECONDS):
                self.end_batch()
        except TimeoutError:
            raise self._skipped(self._plan.steps[0], "the other ranks wait in its collectives") from None

    def end_batch(self) -> None:
        """Get the Status, unless the batch's last message had it."""
        while not self.has_status:
            self.at(len(self._plan.nodes), ())

    def at(self, node: int, values: tuple[float, ...]) -> list[Column] | None:
        """Each of ``values`` over the ranks, if all are at this node; None if some rank has gone past it."""
        # The batch counts too, for ranks that work through an evaluation pass alone.
        end, self.has_met = len(self._plan.nodes), True
        start = self._scope.batch * (end + 1)
        is_last = self._scope.in_batch and node in (self.final, end) and not self.has_status
        while True:
            positions, columns = self._send(start + node, values, is_last)
            earliest = positions.least - start
            if positions.least == positions.most:
                return columns
            if (backward := self._backwards.get(earliest)) is None:  # type: ignore[call-overload]
                if earliest == node:
                    self._check_loses_no_update(node)
                    return None
            elif earliest != node:
                self._join(backward)
                if node == end:
                    return None

    def _join(self, backward: LossNode[Any]) -> None:
        update = backward.updates[0]
        reasons = ["the Step talks to the other ranks"] if self._scope.process_group.step_communicates else []
        reasons += [f"{node} needs its loss" for node in update.nodes if node.needs_loss]
        later = backward.segment.nodes[backward.index + 1 :]
        missed = [node for node in later if any(map(acts_on_each_rank, with_inside([node])))]
        reasons += [f"{node} would not act on all ranks" for node in with_inside(missed) if not _takes_any_input(node)]
        if reasons and not self._scope.run.diverged:
            raise self._skipped(backward, reasons[0])
        update.join_without_loss(backward, missed)

    def _check_loses_no_update(self, number: int) -> None:
        for node in self._plan.nodes[number : number + 1]:
            if any(node in (*upstream(backward), *owners(backward)) for backward in self._backwards.values()):
                raise self._skipped(node, "the other ranks would lose their batches")

    def _skipped(self, node: Node[Any], reason: str) -> PipelineError:
        return PipelineError(
            f"Only some ranks skip {node} in batch {self._scope.batch}, and {reason}.",
            "Decide alike on all ranks, by tp.context().mean_over_ranks(value), or filter the data beforehand.",
        )


def acts_on_each_rank(node: Node[Any]) -> bool:
    """Whether a node outside any update changes what the ranks must keep alike, with no message before."""
    if node.is_reduced or node.role is Role.ACCUMULATOR or getattr(node, "updates", None):
        return False
    return node.traits.needs_all_ranks and not node.traits.uses_collectives


def _takes_any_input(node: Node[Any]) -> bool:
    return node.traits.passes_input and node.logs is None and not _may_decide(node)


def _may_decide(node: Node[Any]) -> bool:
    """Whether a node may stop the run, change the data or send a message."""
    traits = node.traits
    runs_users_code = traits.is_opaque and node.role is not Role.ACCUMULATOR
    return runs_users_code or node.may_stop or traits.uses_collectives or traits.conditional > traits.counts_inputs
