"""An Epoch at its place in a Loop."""

from collections.abc import Callable
from typing import Any, Protocol

from torchpipe.core.context import Scope
from torchpipe.core.directions import Directions
from torchpipe.core.frequency import Frequency
from torchpipe.core.node import Branch, Operator
from torchpipe.core.plan import Plan, Probe
from torchpipe.core.process_group import Call, Data
from torchpipe.data.cursor import Cursor
from torchpipe.loop.batch_loop import Pass
from torchpipe.loop.boundary import Boundary
from torchpipe.loop.modes import Mode
from torchpipe.ops.stages import OnceNode
from torchpipe.state.epochs import PassNode
from torchpipe.utils.codec import storable_part
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr


class EpochSettings(Operator, Protocol):
    """The attributes of an Epoch."""

    module: Any
    data: Any
    name: str
    train: bool
    batches: int | None
    size: Callable[[Any], Any] | None
    compile: bool
    __draws_freely__: bool

    @property
    def pipeline(self) -> Operator: ...


class EpochNode(PassNode[EpochSettings]):
    """Holds the Epoch's own plan and its position in the data, and runs a pass for each value.

    Args:
        op: The Epoch.
        is_named: Its name was given, and so stays in AtStart and AtEnd.
    """

    branch_names = ("pipeline",)
    needs_all_ranks = True

    def __init__(self, op: EpochSettings, is_named: bool) -> None:
        super().__init__(op)
        self._is_named = is_named
        self.length: int | None = None
        self._weighs_by_size = False  # the pass in progress does, as all did in checkpoints of format 1

    def attach(self, chain: Branch, scope: Scope, number: int, is_stage: bool) -> None:
        super().attach(chain, scope, number, is_stage)
        self.once = next((owner for owner in self.owners() if isinstance(owner, OnceNode)), None)
        name = self.op.name if self._is_named or self.once is None else self.once.when
        scope.name = name  # the rest of its stage logs under that name too
        self.plan = Plan(self.op.pipeline, Scope(scope.run, name, self.op.train, self.op.module))
        self.body = self.plan.root
        self.mode = Mode(self.plan, self.op.__draws_freely__)

    def branch_operators(self) -> list[Operator]:
        return []  # its chain has a plan of its own

    def check(self) -> None:
        if not self.is_stage:
            raise PipelineError(
                f"{self} stands inside another Epoch, or is called.",
                "Make it a stage of a tp.Loop, or write epoch.run().",
            )

    def connect(self, boundary: Boundary, probe: Probe) -> None:
        """Join a Loop."""
        self._boundary = boundary
        self._probe = probe
        self._is_compiled = False
        self.cursor = Cursor(self.op.data, training=self.op.train, in_loop=not self.op.__draws_freely__)
        self.data: Data = probe.data(self.plan.scope, self.op.data) or self.cursor

    def move(self) -> None:
        """Put the module on its device, and choose the backend."""
        scope = self.plan.scope
        self.plan.move()
        self.scope.module = scope.module
        self.scope.device = scope.device
        if self.op.compile and not self._probe.wants_eager and not self._is_compiled:
            from torchpipe.compile import CompiledBackend  # it imports torch's compiler, which takes seconds

            scope.backend = CompiledBackend(self.plan)
            self._is_compiled = True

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

    def expect(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        self._planned_length = self.length
        is_known = self.length is not None and frequency.total is not None
        self.plan.root.expect(Frequency("batch", [self.length or 0] * (frequency.total or 0) if is_known else None))
        return frequency

    def directions(self, incoming: Directions) -> Directions:
        return self.plan.scope.directions

    def forward(self) -> Call:
        return self._run_pass

    def _run_pass(self, summaries: Any) -> Any:
        self.move()  # an earlier stage may have moved a module that this one follows
        self.measure()
        self._check_length()
        scope = self.plan.scope
        scope.weighs_losses = self.op.size is None and not (self._weighs_by_size and scope.batch)
        self._weighs_by_size = not scope.weighs_losses
        self._boundary.outputs.progress.begin_pass(self.plan.scope, self.length)
        limit = self.op.batches if self.data is self.cursor else None
        counts_updates = self.scope.run.update_limit is not None and self.steps_optimizers and self.once is None
        scope.update_limit = scope.run.update_limit if counts_updates else None
        return Pass(self.plan, self.data, self._boundary, limit, self.op.size, counts_updates).run(self.mode)

    def _check_length(self) -> None:
        """A schedule that was made from the planned length would be over too soon, or never."""
        if self.length == self._planned_length or self.scope.run.update_limit is not None or self.scope.trial:
            return
        for node in self.plan.nodes:
            if node.wants_total:
                change = f"passes of {self._planned_length} batches, and they now have {self.length}"
                raise PipelineError(
                    f"{node} was made for {change}.",
                    "Plan the run in updates, with Loop(updates=...), or fix the length with Epoch(batches=...).",
                )

    def abandon(self) -> None:
        """Drop the pass in progress, with its open windows and all that it has gathered."""
        self.data.advance()
        self.drop_pass()

    def drop_pass(self) -> None:
        self.plan.abandon_pass()
        self.mode.generators = None

    def close(self) -> None:
        self.plan.close()
        super().close()

    def objects(self) -> dict[str, Any]:
        return {f"module/{key}" if key else "module": root for key, root in named_roots(self.op.module).items()}

    def state_dict(self) -> dict[str, Any]:
        scope = self.plan.scope
        return {
            "batch": scope.batch,
            "weighs_by_size": self._weighs_by_size,
            "summary": storable_part(scope.summary),
            "generators": self.mode.generators,
            "data": self.cursor.state_dict(),
            "buffers": scope.process_group.state_dict(),
            "capture": scope.backend.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor.load_state_dict(state["data"])
        self._load_pass(state)

    def start_over_from(self, state: dict[str, Any]) -> None:
        self.cursor.start_over_from(state["data"])
        self._load_pass(state)

    def _load_pass(self, state: dict[str, Any]) -> None:
        scope = self.plan.scope
        scope.batch = state["batch"]
        self._weighs_by_size = state.get("weighs_by_size", True)
        scope.summary = dict(state["summary"])
        self.mode.generators = state["generators"]
        scope.process_group.load_state_dict(state["buffers"])
        if state.get("capture") is not None:
            scope.backend.load_state_dict(state["capture"])

    def load_regrouped(self, states: list[Any], rank: int) -> None:
        self.load_state_dict(states[0])

    def label(self) -> str:
        op = self.op
        data = repr(op.data) if hasattr(op.data, "batch_size") and hasattr(op.data, "close") else short_repr(op.data)
        length = "" if op.batches is None else f", {op.batches} batches a pass"
        return f"{type(op).__name__} {self.plan.scope.name!r}: {short_repr(op.module)} on {data}{length}"
