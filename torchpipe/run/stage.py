"""An Epoch at its place in a Loop."""

from collections.abc import Callable
from typing import Any, Protocol

from torchpipe.base.codec import storable_part
from torchpipe.base.devices import named_roots
from torchpipe.base.errors import PipelineError
from torchpipe.base.spelling import spell
from torchpipe.checkpoint.passes import PassPlace
from torchpipe.core.context import Scope
from torchpipe.core.directions import Directions
from torchpipe.core.pace import Pace
from torchpipe.core.place import Branch, Operator
from torchpipe.core.plan import Plan, Probe
from torchpipe.core.seams import Call, Data
from torchpipe.data.cursor import Cursor
from torchpipe.run.boundary import Boundary
from torchpipe.run.modes import Mode
from torchpipe.run.passes import Pass
from torchpipe.stages import OncePlace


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


class EpochPlace(PassPlace[EpochSettings]):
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
        self.once = next((owner for owner in self.owners() if isinstance(owner, OncePlace)), None)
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
            from torchpipe.capture import Capture  # it imports torch's compiler, which takes seconds

            scope.backend = Capture(self.plan)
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

    def expect(self, pace: Pace) -> Pace:
        self.pace = pace
        self._planned_length = self.length
        is_known = self.length is not None and pace.total is not None
        self.plan.root.expect(Pace("batch", [self.length or 0] * (pace.total or 0) if is_known else None))
        return pace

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
        for place in self.plan.places:
            if place.wants_total:
                change = f"passes of {self._planned_length} batches, and they now have {self.length}"
                raise PipelineError(
                    f"{place} was made for {change}.",
                    "Plan the run in updates, with Loop(updates=...), or fix the length with Epoch(batches=...).",
                    in_recipe=f"scheduler= was made for {change}. Fix the length of a round with validate_every=, or "
                    "pass a ready scheduler.",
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
            "buffers": scope.team.state_dict(),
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
        scope.team.load_state_dict(state["buffers"])
        if state.get("capture") is not None:
            scope.backend.load_state_dict(state["capture"])

    def load_regrouped(self, states: list[Any], rank: int) -> None:
        self.load_state_dict(states[0])

    def label(self) -> str:
        op = self.op
        data = repr(op.data) if hasattr(op.data, "batch_size") and hasattr(op.data, "close") else spell(op.data)
        length = "" if op.batches is None else f", {op.batches} batches a pass"
        return f"{type(op).__name__} {self.plan.scope.name!r}: {spell(op.module)} on {data}{length}"
