"""Assembles a run from its stages, and runs them epoch after epoch."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchpipe.core import lint
from torchpipe.core.context import Run, Scope
from torchpipe.core.frequency import Frequency
from torchpipe.core.held_objects import modules_of
from torchpipe.core.node import SKIP, Node, Operator, Role
from torchpipe.core.plan import Plan, Probe
from torchpipe.data.classes import check_class_numbers
from torchpipe.distributed import ranks
from torchpipe.distributed.multi_process import process_group_for
from torchpipe.distributed.placement import check_devices
from torchpipe.loop.batch_loop import StepBoundary
from torchpipe.loop.checkpointer import Checkpointer, WriteFailed
from torchpipe.loop.epoch_node import EpochNode, epochs_among
from torchpipe.loop.finalization import Finalization
from torchpipe.loop.recovery import Recovery
from torchpipe.loop.replay_log import ReplayLog
from torchpipe.loop.total_steps import TotalSteps
from torchpipe.loop.unused_objects import UnusedObjects
from torchpipe.report.history import Recorder
from torchpipe.report.outputs import Outputs
from torchpipe.state.snapshot import Snapshot
from torchpipe.storage.run_files import RunFiles
from torchpipe.utils import rng_state
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.optimizer_modes import in_eval_mode, is_schedule_free
from torchpipe.utils.signals import Interrupted


class Runner:
    """The engine behind a Loop, ``epoch.run()`` and the checking tools.

    Attributes:
        output: What the latest stage returned.
    """

    def __init__(
        self, stages: Sequence[Operator], probe: Probe | None = None, trial: bool = False, resumable: bool = True
    ) -> None:
        self._is_resumable = resumable
        self.stages: list[Plan] = []
        self.run = run = Run(trial)
        run.files = RunFiles()
        self.probe = probe or Probe()
        self.recorder = Recorder(directions=run.directions)
        self.outputs = Outputs(run)
        run.metrics_buffer.listeners += [self.recorder.record, self.outputs.record]
        rates = self.recorder.unasked()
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
        self.finalization = Finalization(run, self.plans, self.recorder)
        self._at = {when: [s for s in self.stages if _when(s) == when] for when in ("start", "round", "end")}
        self.snapshot = Snapshot(self.stages, run, self.recorder, self.finalization, keeps_ending=bool(self._at["end"]))
        self.checkpointer = Checkpointer(self.snapshot, self.outputs.flush)
        self.boundary = StepBoundary(self.outputs, self.checkpointer)
        self.replay_log = ReplayLog(self.stages)
        self.recovery = Recovery(run, self.boundary.signals)
        self.snapshot.extras |= {"journal": self.replay_log, "recovery": self.recovery, "rates": rates}
        for epoch in self.epochs.values():
            epoch.connect(self.boundary, self.probe)
        self.output: Any = SKIP
        self._processes = 0
        self._started = False
        self._has_looked_for_strays = trial
        # Where the generators stood at an interruption or a load, so that draws made in a pause change nothing.
        self._generators: dict[str, Any] | None = None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this file's globals may be gone, so the test comes as a default argument.
        if is_finalizing():
            return
        for stage in self.stages:
            stage.close()

    def find_unused_objects(self) -> Iterator[tuple[Node[Any], str, str]]:
        """The parts that hold a model or an optimizer which this run does not train."""
        return UnusedObjects(self.plans, list(self.epochs.values())).found()

    def ready(self) -> None:
        """Choose the teams and backends, move the modules, and give each place its state."""
        is_regrouped = self._processes != ranks.world_size()
        for plan in self.plans:
            if is_regrouped:
                plan.join(process_group_for(plan))
        for epoch in self.epochs.values():
            epoch.move()
        for stage in self.stages:
            if stage not in self.epochs:
                stage.move()
        if is_regrouped:
            check_devices(plan.scope.device for plan in self.plans)
        self._processes = ranks.world_size()
        self._forecast()
        if not self._started:
            self._start()
        if is_regrouped:
            self._start_ranks_alike()

    def _start(self) -> None:
        self._find_modules()
        if any(node.traits.keeps_state and node.traits.is_opaque for plan in self.plans for node in plan.nodes):
            self._start_ranks_alike()  # a reset() may copy the weights
        for plan in self.plans:
            with plan.scope.entered():
                plan.start(self.probe)
        self._find_modules()
        if self._is_resumable:
            self.snapshot.note_script()
        for epoch in self.epochs.values():
            self.recovery.watch(epoch)
        self.replay_log.watch()
        self._started = True

    def _find_modules(self) -> None:
        run_by_epochs = (root for e in self.epochs.values() for root in named_roots(e.plan.scope.module).values())
        held = (
            module for plan in self.plans for node in plan.nodes if node.body is None for module in modules_of(node)
        )
        self.run.modules = list(dict.fromkeys([*run_by_epochs, *held]))
        self.snapshot.find()

    def _start_ranks_alike(self) -> None:
        self.stages[0].scope.process_group.broadcast(self.snapshot.objects.tensors(self.run.modules))

    def _forecast(self) -> None:
        TotalSteps(self.run, self.stages, list(self.epochs.values())).make()

    def _bind(self) -> None:
        for plan in self.plans:
            plan.bind()

    def set_limits(self, epochs: int | None, updates: int | None) -> None:
        self.run.epoch_limit = epochs
        self.run.update_limit = updates

    def prepare(self, epochs: int | None, updates: int | None) -> None:
        """Get ready to run until there are so many rounds or updates."""
        if updates is not None and not any(e.steps_optimizers and e.when is None for e in self.epochs.values()):
            raise PipelineError(f"updates={updates} is never reached: no Epoch holds an Optimize.", "Write epochs=.")
        if self.recovery.broken is not None:
            self.recovery.broken = None
            warn("The last run() broke off in the middle of its work, so this one may not match an unbroken run.")
        self.set_limits(epochs, updates)
        self.ready()
        self.snapshot.variables.begin()
        self._bind()
        if not self._has_looked_for_strays:
            for _, problem, repair in self.find_unused_objects():
                raise PipelineError(problem, repair)
            self._has_looked_for_strays = True
        self.finalization.undo()
        if self._generators is not None:
            rng_state.set_state(self._generators)
            self._generators = None

    def start_over(self) -> None:
        """Drop any pass in progress, and any reason to stop."""
        for epoch in self.epochs.values():
            if epoch is self.recovery.broken or epoch.plan.scope.batch:
                epoch.abandon()
        self.run.forget_stop()
        self.replay_log.clear()
        self.recovery.forget()
        self._generators = None

    def forget_ending(self) -> bool:
        """If the run carries on past an end at which AtEnd ran, forget that. Says whether it did."""
        if self.finalization.lengths is None or not self._wants_round():
            return False
        self.finalization.forget_stages()
        for stage in self._at["end"]:
            _set_done(stage, False)
            if stage in self.epochs:
                self.epochs[stage].abandon()
        return True

    def go(self, one_round: bool = False) -> None:
        """Run to the end. On a signal, checkpoint and return. On an error, checkpoint if that can be exact."""
        with self._running():
            try:
                for stage in self._at["start"]:
                    self._run_once(stage)
                if one_round or self._is_in_round():
                    self._finish_round()
                while not one_round and self._wants_round():
                    self._finish_round()
                self.checkpointer.save()
                self._end()
            except Interrupted:
                self._generators = rng_state.get_state()
                self.checkpointer.save()
            except Exception as error:
                if self.recovery.broken is None:
                    self._generators = rng_state.get_state()
                    self._keep_work(error)
                raise

    def _keep_work(self, error: Exception) -> None:
        """Several processes cannot: the others may be inside a collective."""
        run = self.run
        has_work = run.step if run.trains else run.evaluated
        is_in_stage = self.replay_log.stage is not None and self.replay_log.is_storable
        if not has_work or not is_in_stage or self._processes > 1 or isinstance(error, WriteFailed):
            return
        try:
            if self.checkpointer.save(again=True):
                error.add_note(f"torchpipe: the work up to step {run.step} is in a checkpoint.")
        except Exception as failure:
            error.add_note(f"torchpipe: no checkpoint could be written after this error. {failure}")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Hold the clock and the data's workers."""
        run = self.run
        with contextlib.ExitStack() as stack:
            for epoch in self.epochs.values():
                stack.callback(epoch.data.release)
            self.checkpointer.plan_next()
            self._find_switched_optimizers()
            self.snapshot.variables.begin()
            stack.callback(self.snapshot.variables.end)
            run.started = time.monotonic()
            try:
                yield
            finally:
                run.earlier_seconds = run.seconds
                run.started = None
                run.metrics_buffer.flush()
                self.outputs.rates.flush()

    def _find_switched_optimizers(self) -> None:
        """Those that have stepped are in train mode at every clean point, whatever a pause or a restart did."""
        stepped: list[Any] = [each for each in self.run.updates if is_schedule_free(each)]
        for optimizer in stepped:
            optimizer.train()
        self.run.optimizers_in_train_mode[:] = stepped

    def _is_in_round(self) -> bool:
        if self.run.stage or self.replay_log.is_within(self._at["round"]):
            return True
        epochs = [epoch for epoch in self.epochs.values() if epoch.when is None]
        return self.run.cut_stage is None and any(epoch.plan.scope.batch for epoch in epochs)

    def _wants_round(self) -> bool:
        run = self.run
        has_all_epochs = run.epoch_limit is not None and run.epoch >= run.epoch_limit
        return run.stop_reason is None and not has_all_epochs and not run.has_all_updates and bool(self._at["round"])

    def _finish_round(self) -> None:
        run, stages = self.run, self._at["round"]
        if run.stage == 0 and run.cut_stage is not None and not self.replay_log.is_within(stages):
            run.stage = run.cut_stage
            run.cut_stage = None
        is_over = not stages
        while not is_over:
            signal = self._run_stage(stages[run.stage])
            run.stage += 1
            is_over = run.stage == len(stages) or run.stopping
            if is_over:
                self._end_round()
            if signal:
                self.boundary.interrupt(signal)

    def _run_stage(self, stage: Plan) -> int:
        """Returns the signal to stop for, or 0."""
        trains = stage in self.epochs and self.epochs[stage].op.train
        with stage.scope.entered(), in_eval_mode([] if trains else self.run.optimizers_in_train_mode):
            self.output = self.replay_log.run(stage, dict(self.run.metrics_buffer.round))
        signal = self.boundary.end_stage(stage.scope)
        self.recorder.history.stop_reason = self.run.stop_reason
        return signal

    def _end_round(self) -> None:
        run = self.run
        self.finalization.summaries = dict(run.metrics_buffer.round)
        self.outputs.end_round(self.finalization.summaries)
        run.stage = 0
        if run.cut_stage is None:
            run.epoch += 1
            run.metrics_buffer.round = {}
        self.checkpointer.save(again=run.cut_stage is not None)

    def _run_once(self, stage: Plan) -> None:
        if _is_done(stage) or self.run.diverged:
            return
        signal = self._run_stage(stage)
        with stage.scope.entered():
            stage.end_pass()
        _set_done(stage, True)
        self.checkpointer.save(again=True)
        if signal:
            self.boundary.interrupt(signal)

    def _end(self) -> None:
        """Accumulators among the stages emit, operators end the run, and AtEnd runs."""
        has_ended_before = self.finalization.lengths is not None
        if not has_ended_before:
            for stage in self._at["round"]:
                with stage.scope.entered():
                    stage.end_pass()
        self.finalization.apply()
        waiting = [stage for stage in self._at["end"] if not _is_done(stage)]
        if not waiting or self.run.diverged:
            return
        if not has_ended_before:
            self.finalization.begin_stages()
            self.checkpointer.mark_logs()
        self.outputs.progress.begin_end()
        for stage in waiting:
            self.run.stopping = False  # a stop ends the rounds, and not these passes
            self._run_once(stage)
        self.outputs.end_round(
            {k: v for k, v in self.run.metrics_buffer.round.items() if k not in self.finalization.summaries}
        )

    def state_dict(self) -> dict[str, Any]:
        self.ready()
        self.run.metrics_buffer.flush()
        with rng_state.preserved():
            rng_state.set_state(self._generators or rng_state.get_state())
            with self.snapshot.taken(copy=True) as state:
                return state

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        self.ready()
        self.run.metrics_buffer.flush()
        self.snapshot.restore(state, verify=self.finalization.undo, copy=True, allow_changes=allow_changes)
        self.checkpointer.forget_saved()
        self._generators = rng_state.get_state()

    def resume(self, state: Mapping[str, Any], allow_changes: bool = False) -> list[str]:
        """Carry on from a checkpoint, after ``prepare``. Returns the script's edits that were let in."""
        differences = self.snapshot.restore(state, verify=self._bind, allow_changes=allow_changes)
        if not differences:
            self.checkpointer.note_saved()
        return differences


def _epochs_of(stages: list[Plan]) -> dict[Plan, EpochNode]:
    """The Epoch of each stage that has one. Such a stage logs under its name."""
    epochs: dict[Plan, EpochNode] = {}
    for stage in stages:
        for node in epochs_among(stage.nodes):
            if stage in epochs or not _starts_stage(node):
                raise PipelineError(f"{node} must start its stage.", "Give each Epoch to the Loop as its own stage.")
            name = node.plan.scope.name
            if any(other.plan.scope.name == name for other in epochs.values()):
                raise PipelineError(
                    f"Two Epochs of this Loop are named {name!r}.", 'Give one Epoch(..., name="other").'
                )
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


def _when(stage: Plan) -> str:
    role = stage.nodes[0].role if stage.nodes else None
    return "start" if role is Role.AT_START else "end" if role is Role.AT_END else "round"


def _is_done(once: Plan) -> bool:
    """Whether an AtStart or AtEnd stage has run."""
    return bool(once.nodes[0].state_dict()["done"])


def _set_done(once: Plan, done: bool) -> None:
    once.nodes[0].load_state_dict({"done": done})
