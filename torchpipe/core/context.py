"""The position of a run: what operators see through ``tp.context()``, and what only the engine uses."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np
import torch

from torchpipe.core.directions import Direction
from torchpipe.core.frequency import Frequency
from torchpipe.core.item_counts import NOTED, ItemCount, item_count
from torchpipe.core.metrics_buffer import Kind, Listener, MetricsBuffer, Record, one_number
from torchpipe.core.process_group import ProcessGroup
from torchpipe.core.protocols import Backend, Call, Queue
from torchpipe.core.traits import Traits
from torchpipe.utils import launcher, rng_state
from torchpipe.utils.errors import NonFiniteError, PipelineError
from torchpipe.utils.nested import snapshot


class Run:
    """What all the stages of one Loop share. A chain that is called directly has a Run of its own.

    Attributes:
        stage: The number of the stage that is running, or is next.
        cut_stage: The stage whose pass ``update_limit`` cut short. The epoch is not over until that pass is.
        stopping: Passes end at their next step boundary.
        stopped_by: The node that gave the ``stop_reason`` on this rank. A resumed run continues if that node is edited.
        evaluated: The number of batches evaluated so far.
        evaluations: The number of finished evaluations, which seeds the next one.
        updates: The number of steps that each optimizer has taken.
        optimizers_in_train_mode: Optimizers that have ``train()`` and ``eval()``, and that evaluation has to switch.
        directions: Which way each logged value improves, by its full name, where that is known.
        schedules: The nodes of each Schedule, by the operator's ``id``.
        unsettled: What the host has to do once it knows whether a gradient scaler has dropped the latest step.
        is_recoverable: An error inside a batch leads to a checkpoint, so each batch has to be undoable.
        on_drop: Each is called with an update that a PerUpdate is dropping.
        first_dropped: The number of the first update that a PerUpdate has dropped.
        mesh: With several processes, the Mesh that says which of them get different batches.
        files: The ``RunFiles`` that the run folder and each Save share, once there is one of them.
    """

    def __init__(self, trial: bool = False) -> None:
        self.trial = trial
        self.trains = False
        self.modules: list[torch.nn.Module] = []
        self.plans: list[Any] = []
        self.optimizers_in_train_mode: list[torch.optim.Optimizer] = []
        self.directions: dict[str, Direction] = {}
        self.schedules: dict[int, list[Any]] = {}
        self.metrics_buffer = MetricsBuffer(warns=not trial)
        self.files: Any = None
        self.mesh: Any = None
        self.epoch_limit: int | None = None
        self.update_limit: int | None = None
        self.epoch = self.stage = self.step = self.evaluated = self.evaluations = self.skipped = 0
        self.updates: Counter[torch.optim.Optimizer] = Counter()
        self.cut_stage: int | None = None
        self.stop_reason: str | None = None
        self.stopped_by: list[Any] = []
        self.stopping = self.diverged = False
        self.unsettled: list[Callable[[], None]] = []
        self.is_recoverable = False
        self.first_dropped: int | None = None
        self.on_drop: list[Callable[[Any], None]] = []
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
        """The x value of what is logged now. In a run without training, ``step`` would put all points at 0."""
        return self.step if self.trains else self.evaluated

    @property
    def attempts(self) -> int:
        """The updates so far, with the dropped ones."""
        return max(self.updates.values(), default=0) + self.skipped

    @property
    def has_all_updates(self) -> bool:
        if self.update_limit is None or max(self.updates.values(), default=0) < self.update_limit:
            return False
        self.settle()
        return max(self.updates.values()) >= self.update_limit if self.updates else True

    def settle(self) -> None:
        """Make the counts and the schedules final."""
        while self.unsettled:
            self.unsettled.pop(0)()

    def check_state_is_finite(self, gather: Callable[[Any], list[Any]] = lambda own: [own]) -> None:
        """Raise NonFiniteError before a write, if training has spoiled a weight or a buffer."""
        self.settle()
        names = [plan.guard.spoiled_state() for plan in self.plans if plan.guard is not None]
        for name in filter(None, itertools.chain(*gather(names))):
            raise NonFiniteError(
                f"After {self.attempts} updates, {name!r} is not finite, although their gradients were. Nothing was "
                "written. Lower the learning rate, or scale the inputs down."
            )

    @contextlib.contextmanager
    def own_rng(self) -> Iterator[None]:
        """Give an evaluation an RNG state that no other evaluation has, and restore training's afterwards."""
        with rng_state.preserved():
            rng_state.branch(self.evaluations)
            yield
        self.evaluations += 1

    def forget_stop(self) -> None:
        self.stop_reason = None
        self.stopped_by = []
        self.stopping = self.diverged = False


class RunningNode(Protocol):
    """What a context needs from the node that is running."""

    number: int
    traits: Traits
    frequency: Frequency
    is_reduced: bool
    is_main_only: bool


class Context:
    """Where a running operator is. Get it from :func:`torchpipe.context`.

    Attributes:
        batch: The batch's number in this pass, from 0.
        name: The Epoch's name.
        training: Whether this pass trains.
        module: What the Epoch was given as its module.
        device: Where the module and the batch are.
        sample: What the Step received.
        size: The batch's item count: its samples, or what ``Epoch(size=...)`` gave.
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
        """The Loop's epoch, from 0."""
        return self._scope.run.epoch

    @property
    def step(self) -> int:
        """The training batches finished so far."""
        return self._scope.run.step

    @property
    def updates(self) -> int:
        """The optimizer steps taken so far. With several optimizers, the highest count."""
        return max(self._scope.run.updates.values(), default=0)

    def updates_of(self, optimizer: torch.optim.Optimizer) -> int:
        """The steps that one optimizer has taken so far."""
        return self._scope.run.updates[optimizer]

    @property
    def skipped(self) -> int:
        """The updates that a gradient scaler or a :class:`PerUpdate` has dropped so far."""
        return self._scope.run.skipped

    @property
    def indices(self) -> torch.Tensor | None:
        """The present batch's indices in its dataset, on the CPU. None outside a batch, and for data without any.

        They are int64, in the order in which ``collate`` got the samples. A stream, ready batches, a mapping of Feeds
        and a loader with an ``__iter__`` of its own have none.
        """
        scope = self._scope
        if traced.scope is not None:
            return scope.traced_indices
        rows = scope.rows() if scope.in_batch and not scope.is_padding else None
        return None if rows is None else torch.from_numpy(np.array(rows, dtype=np.int64))

    @property
    def planned(self) -> int | None:
        """How many values this operator will get here in the whole run, or None if that is not known.

        It assumes that no update is dropped. A dropped one counts towards ``epochs=`` but not towards ``updates=``, so
        with a gradient scaler or SkipSpikes only ``updates=`` takes a ramp to its end.
        """
        return self._scope.node.frequency.total

    @property
    def seconds(self) -> float:
        """How long the run has gone on, across restarts and without the pauses."""
        return self._scope.run.seconds

    @property
    def modules(self) -> list[torch.nn.Module]:
        """The Loop's modules: first the Epochs' modules, then the modules that operators hold."""
        return list(self._scope.run.modules)

    @property
    def trial(self) -> bool:
        """Whether this is a dry run of ``tp.check`` or ``tp.profile``. An operator should then write no file."""
        return self._scope.run.trial

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return launcher.rank()

    def mean_over_ranks(self, x: Any) -> float | None:
        """The mean of a number over the processes, weighted by their batch sizes, so that all of them decide alike.

        It is None if a process skipped this operator. With one process, after an accumulator or an Epoch, and inside
        PerUpdate, it is ``x`` as a float. Reading a tensor is a host sync.
        """
        scope, node, number = self._scope, self._scope.node, one_number("mean_over_ranks", x)
        if node.is_reduced or node.traits.reduces_branch_input:
            return number
        if node.is_main_only:
            raise needs_all_ranks(node)
        if scope.process_group.size == 1:
            return number
        sums = scope.process_group.all_reduce(node.number, number * scope.size if scope.size else 0, scope.size)
        if sums is None:
            return None
        return sums[0] / sums[1] if sums[1] else math.nan

    def log(self, name: str, value: Any, *, kind: Kind | None = None) -> None:
        """Record a value, as :class:`torchpipe.Log` does."""
        if traced.scope is None:
            self._scope.record(name, value, kind)
        else:
            traced.calls.append((traced.scope, "record", (name, snapshot(value), kind), {}))

    def set_num_items(self, count: Any) -> None:
        """In a Step's forward: say what the loss is a mean over, as a number or a tensor that stays on its device."""
        if traced.scope is None:
            self._scope.num_items = count
        else:
            traced.calls.append((traced.scope, "set_num_items", (count,), {}))

    def stop(self, reason: str, checkpoint: bool = True) -> None:
        """End the run after the present optimizer step, or at the end of the stage.

        ``checkpoint=False`` says that the run has diverged. It then ends with this batch, accumulated gradients are
        dropped, and no further checkpoint is written.

        Otherwise the stage still finishes, so its accumulators give their results. The later stages do not run.
        """
        run = self._scope.run
        if self._scope.in_closure:
            return
        run.stopping = True
        run.diverged = run.diverged or not checkpoint
        if run.stop_reason is None:
            run.stop_reason = str(reason)
            run.stopped_by = [getattr(self._scope, "node", None)]


class Scope(Context):
    """The context of one plan, with the attributes that only the engine uses.

    Attributes:
        node: The node that is running.
        backend: The compiler, or None for an eager run.
        queue: Where kernels wait to be replayed as a CUDA graph, or None if they are launched at once.
        guard: The FiniteGuard of a plan that has updates.
        item_counts: What each loss of this batch is a mean over, by the loss's ``id``.
        num_items: What the running Step has given to ``set_num_items``.
        gathered_rows: How many rows ``tp.distributed.gather`` has last given, and how many were this rank's.
        label_use: The LabelUse that the module's own loss has shown.
        reductions: The ReductionWatch for a default Step's criterion, while there is no autograd graph.
        repeats_before: This batch runs again after an error. Nodes with lower numbers have accumulated it.
        is_dropped: A PerUpdate has dropped this batch's update, so nothing is accumulated.
        samples: The number of samples in the batch.
        rows: Gives the latest batch's indices without copying them, as an array or a list, or None.
        traced_indices: ``indices`` for a compiled Step, whose tracer cannot follow ``rows``.
        traces_indices: Some trace has read those.
        tokens: The number of tokens in the batch, if its loss is a mean over tokens. It may be a tensor on the device.
        counts_loss_items: A loss is weighted by what it is a mean over, and not by the batch's size.
        in_slices: A Step is running on a slice of its batch.
        slice_logs: What the latest slice has logged: the name and kind, the value, and its item count.
        wants_plain_steps: Steps are neither compiled nor sliced.
        is_output_dropped: Nothing reads what the chain returns for a batch.
        may_drop_updates: The chain has a gradient scaler, or a PerUpdate that may return SKIP.
        update_limit: No optimizer steps more often than this in the present pass.
        in_closure: A closure is running the Step again, so nothing is logged or accumulated.
        is_padding: This process is out of data, and runs another's batch to stay in lockstep. Nothing is logged or
            accumulated then either.
    """

    node: RunningNode

    def __init__(self, run: Run, name: str = "", training: bool = False, module: Any = None) -> None:
        super().__init__(self)
        self.run = run
        self.name = name
        self.training = training
        self.module = module
        self.process_group = ProcessGroup()
        self.backend: Backend | None = None
        self.queue: Queue | None = None
        self.guard: Any = None
        self.item_counts: dict[int, tuple[Any, ItemCount | None]] = {}
        self.num_items: Any = None
        self.gathered_rows: tuple[int, int] | None = None
        self.label_use: Any = None
        self.reductions: Any = None
        self.summary: dict[str, Any] = {}
        self.directions: dict[str, Direction] = {}  # of the summary's entries
        self.samples = self.repeats_before = 0
        self.rows: Callable[[], Any] = lambda: None
        self.traced_indices: torch.Tensor | None = None
        self.tokens: Any = None
        self.counts_loss_items = True
        self.traces_indices = False
        self.slice_logs: list[tuple[tuple[str, Kind | None], Any, ItemCount | None]] = []
        self.may_drop_updates = self.in_slices = self.wants_plain_steps = self.is_output_dropped = False
        self.update_limit: int | None = None
        self.in_batch = self.in_closure = self.is_padding = self.is_dropped = False

    def launch(
        self,
        function: Callable[..., None],
        *resident: Any,
        inputs: Sequence[torch.Tensor] = (),
        numbers: Sequence[float] = (),
    ) -> None:
        """Call ``function(*resident, *inputs, *numbers)``, which only launches kernels: now, or through the queue.

        Args:
            function: With a queue it gets each number as a 0-d tensor, and does not run for a batch that is replayed.
            resident: Tensors and lists of them, which stay in place from batch to batch, and constants.
            inputs: Tensors of this batch, which it only reads.
            numbers: Numbers that may change with each batch.
        """
        if self.queue is None:
            function(*resident, *inputs, *numbers)
        else:
            self.queue.add(function, resident, inputs, numbers)

    def flush(self) -> None:
        """Launch the kernels that wait in the queue."""
        if self.queue is not None:
            self.queue.flush()

    def note_item_count(self, loss: torch.Tensor, count: ItemCount | None) -> None:
        """Let the count travel with the loss, and with what is computed from the loss under autograd."""
        self.item_counts[id(loss)] = loss, count
        if loss.grad_fn is not None:
            loss.grad_fn.metadata[NOTED] = count  # type: ignore[index]

    def record(self, name: str, value: Any, kind: Kind | None, writer: Listener | None = None) -> None:
        if self.in_slices:
            count = item_count(value, self.samples) if isinstance(value, torch.Tensor) and not value.ndim else None
            self.slice_logs.append(((name, kind), snapshot(value), count))
        elif not (self.in_closure or self.is_padding):
            run = self.run
            record = Record(name, value, kind, run.axis, run.epoch)
            run.metrics_buffer.add(record, self.name, self.summary, None if run.trial else writer)

    def call_on_result(self, call: Call, value: Any) -> Any:
        """Call a node on a value that all processes share, to which this process's batch size does not apply."""
        size, padding = self.size, self.is_padding
        self.size, self.is_padding = 1, False
        try:
            return call(value)
        finally:
            self.size, self.is_padding = size, padding

    @contextlib.contextmanager
    def closure(self) -> Iterator[None]:
        self.in_closure = True
        try:
            yield
        finally:
            self.in_closure = False

    def close(self) -> None:
        """Drop the references to the user's objects, the run's too."""
        self.module = self.sample = self.backend = self.queue = self.guard = None
        self.item_counts.clear()
        self.rows = lambda: None
        self.process_group = ProcessGroup()
        run = self.run
        run.modules, run.plans, run.schedules, run.optimizers_in_train_mode = [], [], {}, []
        run.updates.clear()
        run.on_drop.clear()
        run.unsettled.clear()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


current: ContextVar[Scope | None] = ContextVar("torchpipe_context", default=None)


class Traced:
    """The scope while ``compile=True`` traces a Step. The tracer can neither read a ContextVar nor log."""

    scope: Scope | None = None
    calls: list[tuple[Any, str, tuple[Any, ...], dict[str, Any]]]  # methods to call once the graph has run


traced = Traced()


def needs_all_ranks(node: RunningNode) -> PipelineError:
    return PipelineError(
        f"{node} needs all processes, and OnMain runs in one.",
        "Move it out, and give OnMain only what writes or sends its result.",
    )


def running_scope() -> Scope | None:
    """The scope, if a chain is running."""
    return traced.scope or current.get()


def context() -> Context:
    """The :class:`Context` of the operator that is running."""
    found = traced.scope or current.get()
    if found is None:
        raise PipelineError(
            "tp.context() only works while a chain runs.",
            "Call it in an operator's forward, and call the operator itself, op(data), and not op.forward(data).",
        )
    return found
