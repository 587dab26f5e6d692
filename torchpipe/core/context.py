"""Where a run is: the part that operators see through ``tp.context()``, and the part that the engine keeps."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from torchpipe.core.directions import Direction
from torchpipe.core.metrics_buffer import Kind, Listener, MetricsBuffer, Record, one_number
from torchpipe.core.process_group import Backend, Call, ProcessGroup, SingleProcess
from torchpipe.storage.run_files import RunFiles
from torchpipe.utils import launcher, rng_state
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import snapshot


class Run:
    """What all the stages of one Loop share. A chain that is called directly has one to itself.

    Attributes:
        stage: The number of the round's stage that runs, or is next.
        cut_stage: The stage whose pass ``update_limit`` cut short. Its round is not over until that pass is.
        switched_optimizers: Those that have a train mode and are in it, so that evaluation has to switch them.
        stopping: Whether passes end at their next safe point.
        directions: Which way each logged value improves, by its full name, where that is known.
        schedules: The places of each Schedule, by the operator's ``id``.
        evaluations: How many evaluations are finished. It keeps their random numbers apart.
    """

    def __init__(self, trial: bool = False) -> None:
        self.trial = trial
        self.trains = False
        self.modules: list[torch.nn.Module] = []
        self.plans: list[Any] = []
        self.switched_optimizers: list[torch.optim.Optimizer] = []
        self.directions: dict[str, Direction] = {}
        self.schedules: dict[int, list[Any]] = {}
        self.metrics_buffer = MetricsBuffer(warns=not trial)
        self.files = RunFiles()
        self.epoch_limit: int | None = None
        self.update_limit: int | None = None
        self.epoch = self.stage = self.step = self.evaluated = self.evaluations = self.skipped = 0
        self.updates: Counter[torch.optim.Optimizer] = Counter()
        self.cut_stage: int | None = None
        self.stop_reason: str | None = None
        self.stopping = self.diverged = False
        self.earlier_seconds = 0.0
        self.started: float | None = None

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + (0 if self.started is None else time.monotonic() - self.started)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for plan in self.plans for update in plan.updates for optimizer in update.optimizers()]

    @property
    def axis(self) -> int:
        """Where a value logged now lies on a chart. Without training, ``step`` would put all points at 0."""
        return self.step if self.trains else self.evaluated

    @property
    def has_all_updates(self) -> bool:
        return self.update_limit is not None and max(self.updates.values(), default=0) >= self.update_limit

    @contextlib.contextmanager
    def own_random_numbers(self) -> Iterator[None]:
        """Give an evaluation random numbers that no other evaluation draws, and leave those of training alone."""
        with rng_state.preserved():
            rng_state.branch(self.evaluations)
            yield
        self.evaluations += 1

    def forget_stop(self) -> None:
        self.stop_reason = None
        self.stopping = self.diverged = False


class Running(Protocol):
    """What a context needs of the place that runs."""

    @property
    def planned(self) -> int | None: ...

    def mean_over_ranks(self, number: float) -> float | None: ...


class Context:
    """Where a running operator is. Get it from :func:`torchpipe.context`.

    Attributes:
        batch: The batch's number in this pass, from 0.
        name: The Epoch's name.
        training: Whether this pass trains.
        module: What the Epoch was given as its module.
        device: Where the module and the batch are.
        sample: What the Step received.
        size: The batch's weight: its samples, or what ``Epoch(size=...)`` gave.
    """

    def __init__(self, scope: "Scope") -> None:
        self._scope = scope
        self.batch = 0
        self.name = ""
        self.training = False
        self.module: Any = None
        self.device = torch.device("cpu")
        self.sample: Any = None
        self.size: float = 1

    @property
    def epoch(self) -> int:
        """The Loop's round, from 0."""
        return self._scope.run.epoch

    @property
    def step(self) -> int:
        """The training batches finished so far."""
        return self._scope.run.step

    @property
    def updates(self) -> int:
        """The optimizer steps taken so far. With several optimizers, those of the one that took the most."""
        return max(self._scope.run.updates.values(), default=0)

    def updates_of(self, optimizer: torch.optim.Optimizer) -> int:
        """The steps that one optimizer has taken so far."""
        return self._scope.run.updates[optimizer]

    @property
    def skipped(self) -> int:
        """The optimizer steps that a gradient scaler has dropped so far."""
        return self._scope.run.skipped

    @property
    def planned(self) -> int | None:
        """How many values this operator will get here in the whole run, or None if that is not known."""
        return self._scope.node.planned

    @property
    def seconds(self) -> float:
        """How long the run has gone on, across restarts and without the pauses."""
        return self._scope.run.seconds

    @property
    def modules(self) -> list[torch.nn.Module]:
        """The Loop's modules: first those that its Epochs run, then those that its operators hold."""
        return list(self._scope.run.modules)

    @property
    def trial(self) -> bool:
        """Whether this run is only tried out, by ``tp.check`` or ``tp.profile``. It should then write no file."""
        return self._scope.run.trial

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return launcher.rank()

    def mean_over_ranks(self, x: Any) -> float | None:
        """A batch's number as a float, weighted over the processes, so that all of them decide alike.

        It is None if a process did not come here. With one process, right of an accumulator or an Epoch, and inside
        PerUpdate, it is ``x``. Reading a tensor waits for its device.
        """
        return self._scope.node.mean_over_ranks(one_number("mean_over_ranks", x))

    def log(self, name: str, value: Any, *, kind: Kind | None = None) -> None:
        """Record a value, as :class:`torchpipe.Log` does."""
        if traced.scope is None:
            self._scope.record(name, value, kind)
        else:
            traced.calls.append((traced.scope, "record", (name, snapshot(value), kind), {}))

    def stop(self, reason: str, checkpoint: bool = True) -> None:
        """End the run at the next safe point: a batch's end with no window open, or a stage's end.

        With ``checkpoint=False`` the run has diverged. It ends with this batch, an open window is dropped, and no
        further checkpoint is written.
        """
        run = self._scope.run
        if self._scope.replaying:
            return
        run.stopping = True
        run.diverged = run.diverged or not checkpoint
        if run.stop_reason is None:
            run.stop_reason = str(reason)


class Scope(Context):
    """The context of one plan, with what only the engine uses.

    Attributes:
        place: The place that runs.
        samples: How many the batch holds.
        tokens: The batch's weight, where that is its tokens. It may be a tensor on the device.
        weighs_losses: A loss counts by what it is a mean over, and not by the batch's size.
        update_limit: No optimizer steps more often than this in the present pass.
        replaying: A closure runs the Step again, so nothing is logged or accumulated.
        padding: This process is out of data, and runs another's batch to stay in step. The same holds.
    """

    node: Running

    def __init__(self, run: Run, name: str = "", training: bool = False, module: Any = None) -> None:
        super().__init__(self)
        self.run = run
        self.name = name
        self.training = training
        self.module = module
        self.process_group: ProcessGroup = SingleProcess()
        self.backend = Backend()
        self.summary: dict[str, Any] = {}
        self.directions: dict[str, Direction] = {}  # of the summary's entries
        self.samples = 0
        self.tokens: Any = None
        self.weighs_losses = True
        self.update_limit: int | None = None
        self.in_batch = self.replaying = self.padding = False

    def record(self, name: str, value: Any, kind: Kind | None, writer: Listener | None = None) -> None:
        if not (self.replaying or self.padding):
            run = self.run
            record = Record(name, value, kind, run.axis, run.epoch)
            run.metrics_buffer.add(record, self.name, self.summary, None if run.trial else writer)

    def on_result(self, call: Call, value: Any) -> Any:
        """Work on a value that all processes share, on which this one's own batch has no bearing."""
        size, padding = self.size, self.padding
        self.size, self.padding = 1, False
        try:
            return call(value)
        finally:
            self.size, self.padding = size, padding

    def weighted_mean(self, node: int, number: float) -> float | None:
        sums = self.process_group.total(node, number * self.size if self.size else 0, self.size)
        if sums is None:
            return None
        return sums[0] / sums[1] if sums[1] else math.nan

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


current: ContextVar[Scope | None] = ContextVar("torchpipe_context", default=None)


class Traced:
    """Set only as the tracer of ``compile=True`` sees it, which cannot read a ContextVar or keep a logbook."""

    scope: Scope | None = None
    calls: list[tuple[Any, str, tuple[Any, ...], dict[str, Any]]]  # methods to call once the graph has run


traced = Traced()


def running_scope() -> Scope | None:
    """The scope, if a chain is running."""
    return traced.scope or current.get()


def context() -> Context:
    """Tell the running operator where it is."""
    found = traced.scope or current.get()
    if found is None:
        raise PipelineError(
            "tp.context() only works while a chain runs.",
            "Call it in an operator's forward, and call the operator itself, op(data), and not op.forward(data).",
        )
    return found
