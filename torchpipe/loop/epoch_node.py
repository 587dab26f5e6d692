"""The node of an Epoch: its own plan, and its position in the data."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from torchpipe.core.context import Scope
from torchpipe.core.frequency import Frequency
from torchpipe.core.node import Node, Operator, Role, owners
from torchpipe.core.plan import Plan, Probe
from torchpipe.core.protocols import Call, Data
from torchpipe.data.cursor import Cursor, reads_once
from torchpipe.data.feed import Feed
from torchpipe.loop.batch_loop import Pass, StepBoundary
from torchpipe.loop.batch_undo import BatchUndo
from torchpipe.loop.modes import Mode
from torchpipe.slicing.sliced_step import slice_steps
from torchpipe.state.entries import PassNode
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import storable_part

_DEFAULT_NAMES = {Role.AT_START: "start", Role.AT_END: "end"}


class EpochSettings(Operator, Protocol):
    """The attributes of an Epoch."""

    module: Any
    data: Any
    name: str
    train: bool
    batches: int | None
    size: Callable[[Any], Any] | None
    compile: bool
    micro_batch: Any
    split: Any
    __draws_freely__: bool

    @property
    def pipeline(self) -> Operator: ...


class EpochNode(PassNode[EpochSettings]):
    """Runs one pass over the data for each input.

    Args:
        op: The Epoch.
        is_named: The user gave its name, which then stays inside AtStart and AtEnd.

    Attributes:
        when: The role of the AtStart or AtEnd around it, or None if it runs in each epoch.
        length: The number of batches in a pass, if that is known.
    """

    branch_names = ("pipeline",)
    feed_class = Feed

    def __init__(self, op: EpochSettings, is_named: bool) -> None:
        super().__init__(op, needs_all_ranks=True)
        self._is_named = is_named
        self.holds = {f"module/{key}" if key else "module": root for key, root in named_roots(op.module).items()}
        self.not_searched = tuple(vars(op))
        self.length: int | None = None
        self._undo: BatchUndo | None = None
        self._failed_at: dict[str, Any] | None = None  # the data's position before a batch that was undone
        self._unread = [0]  # how many batches lie between the cursor's position and the pass's
        self._weighs_by_size = False  # a pass keeps the weighting that it began with

    def check(self) -> None:
        if not self.is_stage:
            raise PipelineError(
                f"{self} stands inside another Epoch, or is called.",
                "Make it a stage of a tp.Loop, or write epoch.run().",
            )
        op = self.op
        self.when = next((owner.role for owner in owners(self) if owner.role in _DEFAULT_NAMES), None)
        # The rest of the stage logs under the Epoch's name too.
        self.scope.name = name = op.name if self._is_named or self.when is None else _DEFAULT_NAMES[self.when]
        self.plan = Plan(op.pipeline, Scope(self.scope.run, name, op.train, op.module))
        self.body = self.plan.root
        self.plan.scope.is_output_dropped = True
        self._sliced = slice_steps(self.plan, op.micro_batch, op.split)
        self.output_directions = self.plan.scope.directions
        self.mode = Mode(self.plan, op.__draws_freely__)
        data = repr(op.data) if isinstance(op.data, Feed) else short_repr(op.data)
        length = "" if op.batches is None else f", {op.batches} batches a pass"
        self.label = f"{type(op).__name__} {name!r}: {short_repr(op.module)} on {data}{length}"

    def connect(self, boundary: StepBoundary, probe: Probe, mark_variables: Callable[[bool], Any]) -> None:
        """Join a Loop."""
        self._mark_variables = mark_variables
        self._boundary = boundary
        self._probe = probe
        self.cursor = Cursor(self.op.data, training=self.op.train, in_loop=not self.op.__draws_freely__)
        self.data: Data = probe.data(self.plan.scope, self.op.data) or self.cursor

    def move(self) -> None:
        """Put the module on its device, and choose the backend."""
        scope = self.plan.scope
        self.plan.move()
        self.cursor.join(scope.run.mesh)
        self.scope.module = scope.module
        self.scope.device = scope.device
        if self.op.compile and not self._probe.wants_eager and scope.backend is None:
            from torchpipe.compile import CompiledBackend  # it imports torch's compiler, which takes seconds

            scope.backend = CompiledBackend(self.plan)

    def measure(self) -> None:
        """Find the number of batches in a pass, where it is known."""
        limit, length = self.op.batches, self.cursor.planned()
        if limit is None or length is None:
            self.length = limit or length
        else:
            self.length = limit if self.op.train else min(limit, length)

    @property
    def steps_optimizers(self) -> bool:
        return any(update.optimizes for update in self.plan.updates)

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        self._planned_length = self.length
        is_known = self.length is not None and frequency.total is not None
        self.plan.root.infer(Frequency("batch", [self.length or 0] * (frequency.total or 0) if is_known else None))
        return frequency

    def bind(self) -> Call:
        return self._run_pass

    def _run_pass(self, summaries: Any) -> Any:
        self.move()  # an earlier stage may have moved a module that this one follows
        self.measure()
        self._check_length()
        scope = self.plan.scope
        scope.counts_loss_items = self.op.size is None and not (self._weighs_by_size and scope.batch)
        self._weighs_by_size = not scope.counts_loss_items
        self._boundary.outputs.progress.begin_pass(self.plan.scope, self.length)
        limit = self.op.batches if self.data is self.cursor else None
        counts_updates = self.scope.run.update_limit is not None and self.steps_optimizers and self.when is None
        scope.update_limit = scope.run.update_limit if counts_updates else None
        if (failed_at := self._failed_at) is not None and not reads_once(self.op.data):
            self.cursor.load_state_dict(failed_at["data"])
            self._unread[0] = failed_at["unread"]
        self._failed_at = self._undo = None
        if scope.run.is_recoverable and self.plan.trains and scope.training:
            self._undo = BatchUndo(self.plan, self.cursor.state_dict, self._mark_variables)
        if scope.process_group.size > 1:
            reaches_the_end = limit is None and scope.update_limit is None
            scope.process_group.will_pad = reaches_the_end and self.cursor.is_uneven()
        options = limit, self.op.size, counts_updates, self._undo, self._unread
        return Pass(self.plan, self.data, self._boundary, *options).run(self.mode)

    def undo_batch(self, error: Exception, failed: Any) -> bool:
        """After an error at the node ``failed``, go back to the step boundary before. False if that cannot be done."""
        undo = self._undo
        with self.plan.scope.entered():
            if undo is None or not (undo.undo(error, failed) if self.plan.scope.in_batch else undo.undo_fetch()):
                return False
        self._failed_at = {"data": undo.position, "unread": undo.batches_since}
        return True

    def _check_length(self) -> None:
        """Refuse a pass of another length than planned, if a scheduler was made for the planned number of steps."""
        if self.length == self._planned_length or self.scope.run.update_limit is not None or self.scope.trial:
            return
        for node in self.plan.nodes:
            if node.traits.needs_total:
                change = f"passes of {self._planned_length} batches, and they now have {self.length}"
                raise PipelineError(
                    f"{node} was made for {change}.",
                    "Plan the run in updates, with Loop(updates=...), or fix the length with Epoch(batches=...) or "
                    "fit's validate_every=.",
                )

    def abandon(self) -> None:
        """Drop the pass in progress, with its accumulated gradients and values."""
        self.data.advance()
        self.drop_pass()

    def drop_pass(self) -> None:
        self._failed_at, self._unread[0], self.plan.scope.repeats_before = None, 0, 0
        self.plan.abandon_pass()
        self.mode.rng_states = None

    @property
    def _round_size(self) -> int:
        """The samples in one batch of each rank, or without a batch size the batches."""
        return (self.cursor.batch_size or 1) * self.plan.scope.process_group.data_size

    def state_dict(self) -> dict[str, Any]:
        scope = self.plan.scope
        return {
            "batch": scope.batch,
            "weighs_by_size": self._weighs_by_size,
            "summary": storable_part(scope.summary),
            "generators": self.mode.rng_states,
            **(self._failed_at or {"data": self.cursor.state_dict(), "unread": self._unread[0]}),
            "round size": self._round_size,
            "repeats before": (scope.repeats_before, len(self.plan.nodes)),
            "slices": [None if each.automatic is None else each.automatic.state_dict() for each in self._sliced],
            **scope.process_group.state_dict(),
            "capture": None if scope.backend is None else scope.backend.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], of_all_ranks: Sequence[Any] | None = None) -> None:
        state = state if of_all_ranks is None else of_all_ranks[0]
        self.cursor.load_state_dict(state["data"])
        self._load_pass(state)
        self._unread[0] = state.get("unread", 0) * state.get("round size", self._round_size) // self._round_size
        failed, nodes = state.get("repeats before", (0, 0))
        self.plan.scope.repeats_before = failed if nodes == len(self.plan.nodes) else 0

    def start_over_from(self, state: dict[str, Any]) -> None:
        self.cursor.start_over_from(state["data"])
        self._load_pass(state)

    def _load_pass(self, state: dict[str, Any]) -> None:
        scope = self.plan.scope
        scope.batch = state["batch"]
        self._failed_at, self._unread[0] = None, 0
        for sliced, saved in zip(self._sliced, state.get("slices", ())):
            if sliced.automatic is not None and saved is not None:
                sliced.automatic.load_state_dict(saved)
        self._weighs_by_size = state["weighs_by_size"]
        scope.summary = dict(state["summary"])
        self.mode.rng_states = state["generators"]
        scope.process_group.load_state_dict(state)
        if state["capture"] is not None and scope.backend is not None:
            scope.backend.load_state_dict(state["capture"])


def epochs_among(nodes: Iterable[Node[Any]]) -> list[EpochNode]:
    return [node for node in nodes if isinstance(node, EpochNode)]
