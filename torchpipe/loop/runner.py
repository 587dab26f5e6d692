"""Assembling a run from its stages, and running them epoch after epoch."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from torchpipe.core import lint
from torchpipe.core.context import Run, Scope
from torchpipe.core.frequency import Frequency
from torchpipe.core.held_objects import modules_of
from torchpipe.core.node import SKIP, Node, Operator, Role
from torchpipe.core.plan import Plan, Probe
from torchpipe.core.process_group import ProcessGroup
from torchpipe.data.classes import check_class_numbers
from torchpipe.distributed import ranks, replicas
from torchpipe.distributed.mesh import mesh_for
from torchpipe.distributed.multi_process import MultiProcess
from torchpipe.distributed.placement import check_devices
from torchpipe.loop.batch_loop import StepBoundary
from torchpipe.loop.checkpointer import Checkpointer
from torchpipe.loop.epoch_node import EpochNode, epochs_among
from torchpipe.loop.finalization import Finalization
from torchpipe.loop.recovery import Recovery, ReplayLog
from torchpipe.loop.total_steps import TotalSteps
from torchpipe.loop.unused_objects import UnusedObjects
from torchpipe.optim.learning_rates import LearningRates
from torchpipe.report.history import Recorder
from torchpipe.report.outputs import Outputs
from torchpipe.state import search
from torchpipe.state.loading import CheckpointLoader
from torchpipe.state.snapshot import Snapshot
from torchpipe.storage.run_files import RunFiles
from torchpipe.utils import launcher, rng_state
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import CheckpointError, NonFiniteError, PipelineError, WriteFailed, warn
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.optimizer_modes import in_eval_mode, is_schedule_free
from torchpipe.utils.signals import Interrupted

_SMALL_MODEL = 64 << 20  # bytes


class Runner:
    """The engine behind a Loop, ``epoch.run()`` and dry runs.

    Attributes:
        data_parallel: The DeviceMesh that the Loop was given.
        output: What the latest stage returned.
        explanation: That of the latest NonFiniteError.
        start_state: The state before the first batch, which ``tp.explain`` needs if updates may be dropped.
    """

    def __init__(
        self, stages: Sequence[Operator], probe: Probe | None = None, trial: bool = False, resumable: bool = True
    ) -> None:
        self.stages: list[Plan] = []  # for `__del__`, if building a plan raises
        self.run = run = Run(trial)
        run.files = RunFiles()
        self.probe = probe or Probe()
        self.recorder = Recorder(directions=run.directions)
        self.outputs = Outputs(run, self.recorder.history)
        run.metrics_buffer.listeners += [self.recorder.record, self.outputs.record]
        rates = self.recorder.automatic()
        self.outputs.rates.listeners.append(rates.record)
        self.stages = [Plan(stage, Scope(run), is_stage=True) for stage in stages]
        self.epochs = _epochs_of(self.stages)
        for plan in self.stages:
            plan.root.infer(Frequency("pass"))
            lint.check_complete(plan)
        self.plans = [*self.stages, *(epoch.plan for epoch in self.epochs.values())]
        check_class_numbers({epoch.plan.scope.name: epoch.op.data for epoch in self.epochs.values()})
        run.trains = any(epoch.op.train for epoch in self.epochs.values())
        run.metrics_buffer.evaluations = {epoch.plan.scope.name for epoch in self.epochs.values() if not epoch.op.train}
        self._at_start = [stage for stage in self.stages if stage.nodes and stage.nodes[0].role is Role.AT_START]
        self._at_end = [stage for stage in self.stages if stage.nodes and stage.nodes[0].role is Role.AT_END]
        self._each_epoch = [stage for stage in self.stages if stage not in (*self._at_start, *self._at_end)]
        self.finalization = Finalization(run, self.plans, self.recorder, has_stages=bool(self._at_end))
        self.snapshot = Snapshot(self.stages, run, self.recorder, self.finalization)
        self.checkpointer = Checkpointer(self.snapshot, self.outputs.flush)
        self.boundary = StepBoundary(self.outputs, self.checkpointer)
        self.replay_log = ReplayLog(self.stages)
        self.recovery = Recovery(run, self.boundary.signals)
        self.snapshot.extras |= {"journal": self.replay_log, "recovery": self.recovery, "rates": rates}
        for epoch in self.epochs.values():
            epoch.connect(self.boundary, self.probe, functools.partial(_mark_variables, self.snapshot))
        self.data_parallel: Any = None
        self.output: Any = SKIP
        self.explanation: Any = None
        self.start_state: dict[str, Any] | None = None
        self._is_resumable = resumable
        self._world_size = 0
        self._is_started = False
        self._has_checked_unused = trial
        # The RNG state at an interruption or a load, so that random numbers drawn in a pause change nothing.
        self._paused_rng: dict[str, Any] | None = None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this file's globals may be gone, so the test comes as a default argument.
        for stage in [] if is_finalizing() else self.stages:
            stage.close()

    def find_unused_objects(self) -> Iterator[tuple[Node[Any], str, str]]:
        """The nodes that hold a model or an optimizer which this run does not train, with the problem and repair."""
        return UnusedObjects(self.plans, list(self.epochs.values())).found()

    def ready(self) -> None:
        """Choose the process groups and backends, move the modules, and give each node its state."""
        has_new_world_size = self._world_size != ranks.world_size()
        if has_new_world_size:
            self._join_processes()
        for epoch in self.epochs.values():
            epoch.move()
        for stage in (stage for stage in self.stages if stage not in self.epochs):
            stage.move()
        if has_new_world_size:
            check_devices(plan.scope.device for plan in self.plans)
        self._world_size = ranks.world_size()
        TotalSteps(self.run, self.stages, list(self.epochs.values())).make()
        if not self._is_started:
            self._start()
        if has_new_world_size:
            self._broadcast_weights()
        self._note_schedulers()

    def _join_processes(self) -> None:
        mesh, modules = None, [each for plan in self.plans for each in plan.modules()]
        if ranks.world_size() > 1:
            reached = [each for *_, each in search.walk(self.snapshot.nodes)]
            replicas.check_no_pipeline(reached)
            modules += [each for each in reached if isinstance(each, nn.Module)]
            mesh = mesh_for(modules, self.data_parallel)
        elif not ranks.is_connected():
            launcher.check_tasks_are_joined()
        self.run.mesh = mesh
        for plan in self.plans:
            plan.join(ProcessGroup() if mesh is None else MultiProcess(plan, mesh, modules))

    def _start(self) -> None:
        self._find_objects()
        if any(node.traits.keeps_state and node.traits.is_opaque for plan in self.plans for node in plan.nodes):
            self._broadcast_weights()  # a reset() may copy the weights
        for plan in self.plans:
            with plan.scope.entered():
                plan.start(self.probe)
        self._find_objects()
        if self._is_resumable:
            self.snapshot.note_script()
        generators = self._generators_of_models()
        for epoch in self.epochs.values():
            epoch.mode.generators = generators
            epoch.wrappers.append(functools.partial(self.recovery.wrap, epoch))
        for node in (node for stage in self.stages for node in stage.nodes):
            node.wrappers.append(functools.partial(self.replay_log.wrap, node))
        self._is_started = True

    def _generators_of_models(self) -> list[Any]:
        if not any(rng_state.is_generator(each.value) for each in self.snapshot.objects.named.values()):
            return []
        training = [epoch for epoch in self.epochs.values() if epoch.op.train]
        found = search.walk(training, roots=lambda epoch: [("", epoch.op.module)])
        return [each for *_, each in found if rng_state.is_generator(each)]

    def _find_objects(self) -> None:
        of_epochs = (root for epoch in self.epochs.values() for root in named_roots(epoch.plan.scope.module).values())
        held = (each for plan in self.plans for node in plan.nodes if node.body is None for each in modules_of(node))
        self.run.modules = list(dict.fromkeys([*of_epochs, *held]))
        self.snapshot.objects.find(self.snapshot.nodes)

    def _broadcast_weights(self) -> None:
        if self.run.mesh is not None:
            objects = self.snapshot.objects
            replicas.broadcast_weights(self.run.mesh, objects.tensors(self.run.modules), objects.found_tensors())

    def _note_schedulers(self) -> None:
        self.snapshot.schedules = LearningRates(self.snapshot.objects, self.snapshot.nodes).scheduler_classes()

    def _bind(self) -> None:
        for plan in self.plans:
            plan.bind()
        self._note_schedulers()  # a factory makes its scheduler only now

    def set_limits(self, epochs: int | None, updates: int | None) -> None:
        self.run.epoch_limit = epochs
        self.run.update_limit = updates

    def prepare(self, epochs: int | None, updates: int | None) -> None:
        """Get ready to run until there are so many epochs or updates."""
        if updates is not None and not any(e.steps_optimizers and e.when is None for e in self.epochs.values()):
            raise PipelineError(f"updates={updates} is never reached: no Epoch holds an Optimize.", "Write epochs=.")
        if self.recovery.broken is not None:
            self.recovery.broken = None
            warn("The last run() was interrupted inside a batch, so this one may not match an uninterrupted run.")
        self.set_limits(epochs, updates)
        self.ready()
        self.snapshot.variables.begin()
        self._bind()
        for _, problem, repair in () if self._has_checked_unused else self.find_unused_objects():
            raise PipelineError(problem, repair)
        self._has_checked_unused = True
        self.finalization.undo()
        if self._paused_rng is not None:
            rng_state.set_state(self._paused_rng)
            self._paused_rng = None

    def start_over(self) -> None:
        """Drop any pass in progress, and any reason to stop."""
        for epoch in self.epochs.values():
            if epoch is self.recovery.broken or epoch.plan.scope.batch:
                epoch.abandon()
        self.run.forget_stop()
        self.replay_log.clear()
        self.recovery.forget()
        self._paused_rng = None

    def forget_ending(self) -> bool:
        """If the run is extended after its AtEnd stages have run, forget that they did, and return True."""
        if self.finalization.lengths is None or not self._wants_epoch():
            return False
        self.finalization.forget_stages()
        for stage in self._at_end:
            stage.nodes[0].load_state_dict({"done": False})
            if stage in self.epochs:
                self.epochs[stage].abandon()
        return True

    def go(self, one_epoch: bool = False) -> None:
        """Run to the end, or for one epoch. A signal saves a checkpoint and returns. An exception tries to save one."""
        with self._running():
            try:
                for stage in self._at_start:
                    self._run_once(stage)
                if one_epoch or self._is_in_epoch():
                    self._finish_epoch()
                while not one_epoch and self._wants_epoch():
                    self._finish_epoch()
                self.checkpointer.save()
                self._end_run()
            except Interrupted:
                self._paused_rng = rng_state.get_state()
                self.checkpointer.save()
            except Exception as error:
                if self.recovery.broken is None:
                    self._paused_rng = rng_state.get_state()
                    self._checkpoint_after_error(error)
                if isinstance(error, NonFiniteError):
                    self.explanation = error.explanation
                    self.run.diverged = self.run.stopping = True
                    self.run.stop_reason = self.recorder.history.stop_reason = str(error)
                raise

    def keep_start(self) -> None:
        """Set ``start_state``, if the model is small."""
        may_drop = any(node.may_drop for plan in self.plans for update in plan.updates for node in update.nodes)
        if may_drop and not self.run.step and sum(p.nbytes for p in parameters_of(*self.run.modules)) <= _SMALL_MODEL:
            with contextlib.suppress(CheckpointError):  # a run without a folder may hold what cannot be stored
                self.start_state = self.state_dict()

    def _checkpoint_after_error(self, error: Exception) -> None:
        """Save a checkpoint after an exception, unless other ranks may know nothing of it."""
        if self._world_size > 1 and not self.recovery.is_shared:
            return
        has_work = self.run.step if self.run.trains else self.run.evaluated
        can_replay = self.replay_log.stage is not None and self.replay_log.is_storable
        if not all(ranks.gather(bool(has_work) and can_replay and not isinstance(error, WriteFailed))):
            return
        try:
            if self.checkpointer.save(again=True):
                error.add_note(f"torchpipe: the work up to step {self.run.step} is in a checkpoint.")
        except Exception as failure:
            error.add_note(f"torchpipe: no checkpoint could be written after this error. {failure}")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Count the block's time as the run's. Afterwards flush the logs, and stop the data's workers."""
        run = self.run
        with contextlib.ExitStack() as stack:
            for epoch in self.epochs.values():
                stack.callback(epoch.data.release)
            self.checkpointer.plan_next()
            run.is_recoverable = run.files.folder is not None
            # An optimizer with modes is in train mode at each step boundary, whatever was done to it in a pause.
            stepped: list[Any] = list(filter(is_schedule_free, run.updates))
            for optimizer in stepped:
                optimizer.train()
            run.optimizers_in_train_mode[:] = stepped
            self.snapshot.variables.begin()
            stack.callback(self.snapshot.variables.end)
            run.started = time.monotonic()
            try:
                yield
            finally:
                run.settle()
                run.earlier_seconds = run.seconds
                run.started = None
                run.metrics_buffer.flush()
                self.outputs.rates.flush()

    def _is_in_epoch(self) -> bool:
        if self.run.stage or self.replay_log.is_within(self._each_epoch):
            return True
        return self.run.cut_stage is None and any(e.when is None and e.plan.scope.batch for e in self.epochs.values())

    def _wants_epoch(self) -> bool:
        run = self.run
        has_all_epochs = run.epoch_limit is not None and run.epoch >= run.epoch_limit
        return run.stop_reason is None and not has_all_epochs and not run.has_all_updates and bool(self._each_epoch)

    def _finish_epoch(self) -> None:
        run, stages = self.run, self._each_epoch
        if run.stage == 0 and run.cut_stage is not None and not self.replay_log.is_within(stages):
            run.stage, run.cut_stage = run.cut_stage, None
        is_over = not stages
        while not is_over:
            signal = self._run_stage(stages[run.stage])
            run.stage += 1
            if is_over := run.stage == len(stages) or run.stopping:
                self._end_epoch()
            if signal:
                self.boundary.interrupt(signal)

    def _run_stage(self, stage: Plan) -> int:
        """Returns the signal to stop for, or 0."""
        trains = stage in self.epochs and self.epochs[stage].op.train
        with stage.scope.entered(), in_eval_mode([] if trains else self.run.optimizers_in_train_mode):
            self.output = self.replay_log.run(stage, dict(self.run.metrics_buffer.epoch_values))
        signal = self.boundary.end_stage(stage.scope)
        self.recorder.history.stop_reason = self.run.stop_reason
        return signal

    def _end_epoch(self) -> None:
        run = self.run
        self.finalization.summaries = dict(run.metrics_buffer.epoch_values)
        self.outputs.end_epoch(self.finalization.summaries)
        run.stage = 0
        if run.cut_stage is None:
            run.epoch += 1
            run.metrics_buffer.epoch_values = {}
        self.checkpointer.save(again=run.cut_stage is not None)

    def _run_once(self, stage: Plan) -> None:
        """Run an AtStart or AtEnd stage, unless it has run already."""
        if _is_done(stage) or self.run.diverged:
            return
        signal = self._run_stage(stage)
        with stage.scope.entered():
            stage.end_pass()
        stage.nodes[0].load_state_dict({"done": True})
        self.checkpointer.save(again=True)
        if signal:
            self.boundary.interrupt(signal)

    def _end_run(self) -> None:
        """Let the accumulators among the stages emit, call each ``end_run``, and run the AtEnd stages."""
        has_ended_before = self.finalization.lengths is not None
        for stage in () if has_ended_before else self._each_epoch:
            with stage.scope.entered():
                stage.end_pass()
        self.finalization.apply()
        if all(map(_is_done, self._at_end)) or self.run.diverged:
            return
        if not has_ended_before:
            self.finalization.begin_stages()
            self.checkpointer.mark_logs()
        self.outputs.progress.begin_end()
        for stage in [stage for stage in self._at_end if not _is_done(stage)]:
            self.run.stopping = False  # a stop ends the epochs, but not these passes
            self._run_once(stage)
        summaries = self.run.metrics_buffer.epoch_values.items()
        self.outputs.end_epoch({name: each for name, each in summaries if name not in self.finalization.summaries})

    def state_dict(self) -> dict[str, Any]:
        self.ready()
        self.run.metrics_buffer.flush()
        with rng_state.preserved():
            rng_state.set_state(self._paused_rng or rng_state.get_state())
            with self.snapshot.taken(copy=True) as state:
                return state

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        self.ready()
        self.run.metrics_buffer.flush()
        self._load(CheckpointLoader(self.snapshot, state, allow_changes, copy=True), verify=self.finalization.undo)
        self.checkpointer.forget_saved()
        self._paused_rng = rng_state.get_state()

    def resume(self, state: Mapping[str, Any], allow_changes: bool = False) -> list[str]:
        """Load a checkpoint after ``prepare``. Returns the script's edits."""
        edits = self._load(CheckpointLoader(self.snapshot, state, allow_changes), verify=self._bind)
        if not edits:
            self.checkpointer.note_saved()
        return edits

    def _load(self, loader: CheckpointLoader, verify: Callable[[], None]) -> list[str]:
        edits = loader.load(LearningRates(self.snapshot.objects, self.snapshot.nodes), verify)
        self._note_schedulers()
        return edits


def _mark_variables(snapshot: Snapshot, searches: bool) -> Callable[[], None] | None:
    return snapshot.variables.mark(searches)


def _epochs_of(stages: list[Plan]) -> dict[Plan, EpochNode]:
    """The Epoch of each stage that has one."""
    epochs: dict[Plan, EpochNode] = {}
    for stage in stages:
        for node in epochs_among(stage.nodes):
            if stage in epochs or not _starts_stage(node):
                raise PipelineError(f"{node} must start its stage.", "Give each Epoch to the Loop as its own stage.")
            name = node.plan.scope.name
            if any(other.plan.scope.name == name for other in epochs.values()):
                problem = f"Two Epochs of this Loop are named {name!r}."
                raise PipelineError(problem, 'Give one Epoch(..., name="other").')
            epochs[stage] = node
    if not epochs:
        raise PipelineError("A Loop needs an Epoch among its stages: tp.Loop(tp.Epoch(chain, module, data), ...).")
    for stage in stages:
        if stage.steps:
            raise PipelineError(f"{stage.steps[0]} needs batches.", "Wrap its chain: tp.Epoch(chain, module, data).")
    return epochs


def _starts_stage(node: Node[Any]) -> bool:
    owner = node.segment.owner
    if node.index or owner is None:
        return not node.index
    return (owner.traits.conditional or len(owner.branches) == 1) and _starts_stage(owner)


def _is_done(stage: Plan) -> bool:
    """Whether an AtStart or AtEnd stage has run."""
    return bool(stage.nodes[0].state_dict()["done"])
