"""Continuing after an exception: replaying a stage up to the operator that failed, and restarting an evaluation."""

import collections
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from torchpipe.core.context import Run
from torchpipe.core.held_objects import objects_of
from torchpipe.core.metrics_buffer import Record
from torchpipe.core.node import SKIP, Node, Role
from torchpipe.core.outline import label_of
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import RankFailed
from torchpipe.core.protocols import Call
from torchpipe.distributed import ranks
from torchpipe.loop.batch_loop import PassSignals
from torchpipe.loop.epoch_node import EpochNode
from torchpipe.loop.explanation import explain_error
from torchpipe.state.rollback import Rollback
from torchpipe.utils import rng_state
from torchpipe.utils.errors import CheckpointError, NonFiniteError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.memory import is_out_of_memory
from torchpipe.utils.state_dicts import has_state, is_optimizer, storable_part


class _FinishedCall(NamedTuple):
    """``path`` leads to the call's node through the branches, and names each operator on the way."""

    path: tuple[str, ...]
    output: Any


class ReplayLog:
    """An interrupted stage runs again from its start, but each call that had finished just returns its old output.

    Attributes:
        stage: The number of the stage that is running or was interrupted.
    """

    def __init__(self, stages: list[Plan]) -> None:
        self._stages = stages
        self._next: int | None = None  # the call to replay, while a stage runs
        self.clear()

    def clear(self) -> None:
        self._calls: list[_FinishedCall] = []
        self.stage: int | None = None

    def wrap(self, node: Node[Any], call: Call) -> Call:
        """Wrap the call of a stage's node."""
        return functools.partial(self._call, node, _path(node), call)

    def run(self, stage: Plan, data: Any) -> Any:
        number = self._stages.index(stage)
        if number != self.stage:
            self.clear()
        self.stage = number
        self._next = 0
        try:
            output = stage.root.run(data)
        finally:
            self._next = None
        self.clear()
        return output

    def is_within(self, stages: list[Plan]) -> bool:
        """Whether one of these stages is partly done."""
        return bool(self._calls) and self.stage is not None and self._stages[self.stage] in stages

    def _call(self, node: Node[Any], path: tuple[str, ...], call: Call, data: Any) -> Any:
        if self._next is None:
            return call(data)
        start = self._next
        recorded = self._calls[start].path if start < len(self._calls) else ()
        if recorded == path:
            self._next += 1
            return self._calls[start].output
        if recorded[: len(path)] != path:  # otherwise a branch of this node was interrupted, and is replayed
            owner = node.segment.owner
            # If the branch has run before, that run is forgotten. Only ToAll needs it, since it keeps no count itself.
            if owner is not None and not owner.traits.repeats:
                start = next((at for at, earlier in enumerate(self._calls[:start]) if earlier.path == path), start)
            self._next = start
            del self._calls[start:]
        before = rng_state.get_state() if node.body is None and not node.branches else None
        try:
            output = call(data)
        except BaseException:
            if before is not None:
                rng_state.set_state(before)  # so that the next attempt draws the same numbers
            raise
        self._calls[start:] = [_FinishedCall(path, output)]
        self._next = start + 1
        return output

    @property
    def is_storable(self) -> bool:
        """Whether a checkpoint can hold the latest output of each branch, which is all that a replay needs."""
        latest = {str(path[:-1]): output for path, output in self._calls}
        needed = {branch: output for branch, output in latest.items() if output is not SKIP}
        return len(storable_part(needed)) == len(needed)

    def state_dict(self) -> dict[str, Any] | None:
        calls = [
            storable_part({"path": path, "output": storable_part(output) if type(output) is dict else output})
            for path, output in self._calls
        ]
        return {"stage": self.stage, "calls": calls} if calls else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.clear()
        if state is not None and state["stage"] < len(self._stages):
            self.stage = state["stage"]
            self._calls = [_FinishedCall(tuple(call["path"]), call.get("output", SKIP)) for call in state["calls"]]


def _path(node: Node[Any]) -> tuple[str, ...]:
    """A path has a checksum of the user's code, so that an output is not replayed once that code is edited."""
    owner = node.segment.owner
    name = label_of(node) if node.body is None else node.stored_name
    if node.body is None and node.traits.is_opaque:
        function = getattr(node.op, "fn", type(node.op).forward)
        name += f" {_checksum(getattr(function, '__code__', None))}"
    branch = () if owner is None else (*_path(owner), f"branch {node.segment.number}")
    return (*branch, f"{node.index}: {name}")


def _checksum(code: Any) -> str:
    if not isinstance(code, types.CodeType):
        return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)
    parts = code.co_code, code.co_names, [_checksum(constant) for constant in code.co_consts]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class Recovery:
    """Handles an exception in the middle of a batch.

    An evaluation is rolled back to its start, so that nothing is counted or logged twice.
    A training pass has changed the weights, so only its latest batch is undone, and only before that has stepped.

    Attributes:
        broken: The training pass that was interrupted in the middle of a batch.
        is_shared: All processes raise the latest error, and are back at the same step boundary.
    """

    def __init__(self, run: Run, signals: PassSignals) -> None:
        self._run = run
        self._signals = signals
        self.forget()
        run.metrics_buffer.listeners.append(self._count)

    def forget(self) -> None:
        self.broken: EpochNode | None = None
        self.is_shared = False
        self._logged: collections.Counter[Any] = collections.Counter()
        self._latest: list[tuple[str | None, int, int]] = []  # what was logged at the latest step
        self._undone: collections.Counter[Any] = collections.Counter()
        self._run.metrics_buffer.repeats.clear()

    def _count(self, record: Record) -> None:
        self._logged[record.name] += 1
        if self._latest and self._latest[0][1] != record.step:
            self._latest.clear()
        self._latest.append((record.name, record.step, record.epoch))

    def wrap(self, epoch: EpochNode, call: Call) -> Call:
        """Wrap the call of an Epoch's node."""
        return functools.partial(self._run_pass, epoch, call)

    def _run_pass(self, epoch: EpochNode, call: Call, data: Any) -> Any:
        self._signals.phase, self.is_shared = "resting", False
        rollback = None if epoch.op.train or epoch.plan.trains else self._snapshot(epoch)
        try:
            summary = call(data)
        except BaseException as error:
            if is_out_of_memory(error) and epoch.op.micro_batch != "auto" and epoch.plan.scope.in_batch:
                error.add_note('torchpipe: Epoch(..., micro_batch="auto") makes the same update in less memory.')
            is_shared = self._reaches_all_ranks(epoch, error)
            is_working = self._signals.is_working or is_shared
            if isinstance(error, NonFiniteError) or (is_working and rollback is None):
                self.broken, was_in_batch = epoch, epoch.plan.scope.in_batch
                if isinstance(error, Exception) and _undo_batch(epoch, error):
                    self.broken = None
                    self._repeat_batch(was_in_batch)
            elif is_working and rollback is not None:
                epoch.abandon()
                self._run.metrics_buffer.repeats = self._logged.copy()
                rollback.restore()
            if is_shared and isinstance(error, Exception):
                self._agree_on(epoch, error)
            raise
        self.forget()
        return summary

    def _repeat_batch(self, has_begun: bool) -> None:
        """Leave out of the batch's next attempt what any earlier attempt has logged."""
        run = self._run
        run.metrics_buffer.flush()
        self._undone.update(self._latest + [(None, run.axis, run.epoch)] * has_begun)
        self._latest.clear()
        run.metrics_buffer.repeats = self._undone.copy()

    def _reaches_all_ranks(self, epoch: EpochNode, error: BaseException) -> bool:
        group = epoch.plan.scope.process_group
        if group.size == 1 or not self._run.is_recoverable or not isinstance(error, Exception):
            return False
        return isinstance(error, (RankFailed, NonFiniteError)) or group.report_failure()

    def _agree_on(self, epoch: EpochNode, error: Exception) -> None:
        """A rank that had no error of its own raises that of the first rank which had one."""
        own = None if isinstance(error, RankFailed) else ranks.picklable(error)
        errors, steps = zip(*ranks.gather((own, self._run.step if self.broken is None else None)))
        self.is_shared = None not in steps and len(set(steps)) == 1
        if not self.is_shared:
            self.broken = epoch
        if own is None:
            rank, theirs = next(pair for pair in enumerate(errors) if pair[1] is not None)
            theirs.add_note(f"torchpipe: raised on rank {rank}")
            raise theirs from None

    def _snapshot(self, epoch: EpochNode) -> Rollback:
        run = self._run
        run.metrics_buffer.flush()
        self._logged = run.metrics_buffer.repeats.copy()
        # A run without a folder may hold state that cannot be stored, and a one-shot iterator cannot go back.
        rollback = Rollback(parameters_of(*run.modules), ignore=(CheckpointError,))
        for holder in reversed(list(_changed_by_evaluation(epoch))):
            rollback.snapshot_state(holder)
        rollback.callback(vars(run).update, evaluated=run.evaluated, evaluations=run.evaluations)
        return rollback

    def state_dict(self) -> dict[str, Any]:
        return {"repeats": self._run.metrics_buffer.repeats}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.forget()
        self._run.metrics_buffer.repeats.update(state["repeats"])
        self._undone.update(state["repeats"])


def _undo_batch(epoch: EpochNode, error: Exception) -> bool:
    """Whether the run is back at a step boundary that is worth a checkpoint."""
    scope = epoch.plan.scope
    failed = getattr(scope, "node", None)
    if isinstance(error, NonFiniteError) and not explain_error(error):
        return False  # weights that are about to overflow must not replace a good checkpoint
    try:
        return not scope.run.diverged and epoch.undo_batch(error, failed)
    except Exception as failure:
        error.add_note(f"torchpipe: the batch could not be undone for a checkpoint. {failure}")
        return False


def _changed_by_evaluation(epoch: EpochNode) -> Iterator[Any]:
    """The objects with state that an evaluation may change. It changes no module or optimizer, and those are large."""
    yield epoch
    for node in epoch.plan.nodes:
        is_blank = node.role is Role.ACCUMULATOR and not epoch.plan.scope.batch
        if (node.traits.keeps_state or has_state(node.op)) and not is_blank and not isinstance(node.op, nn.Module):
            yield node
        yield from (
            held for held in objects_of(node).values() if not (isinstance(held, nn.Module) or is_optimizer(held))
        )
