"""Loop: stages, run in order, round after round."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchpipe.core import generators, ranks
from torchpipe.core.context import Context, Run, current
from torchpipe.core.diagram import diagram
from torchpipe.core.errors import PipelineError, warn, whole_number
from torchpipe.core.files import PathLike
from torchpipe.core.operation import SKIP, Operation, as_operator, spell_call
from torchpipe.core.outline import Node, outline, text_tree
from torchpipe.core.plan import Place, Plan
from torchpipe.loggers.base import Guarded, as_logger, flat_hparams
from torchpipe.run import progress as displays
from torchpipe.run import record
from torchpipe.run.epoch import Epoch, Pass
from torchpipe.run.folder import RunDir, RunFolder
from torchpipe.run.history import History
from torchpipe.run.inventory import Inventory
from torchpipe.run.notebook import Live, in_notebook
from torchpipe.run.signals import deferred_signals
from torchpipe.run.supervisor import Interrupted, Supervisor


class Loop:
    """Run stages in order, once per round.

    Args:
        stages: Each an Epoch, a chain that starts with one, or ``Every(n, stage)``. Any other operator gets the
            round's summaries so far, with their prefixes.
        epochs: The number of rounds. None runs until an operator stops the run.
        run_dir: A :class:`RunDir`, or a path for one.
        loggers: More places for logged values: see ``torchpipe.loggers``.
        hparams: Hyperparameters, for the loggers and the run folder.
        progress: Whether to show progress.

    Attributes:
        history: Every number logged so far.
        run_dir: The :class:`RunDir`, or None.
    """

    def __init__(
        self,
        *stages: Operation | Callable[..., Any],
        epochs: int | None = None,
        run_dir: RunDir | PathLike | None = None,
        loggers: Iterable[Any] = (),
        hparams: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> None:
        if any(isinstance(stage, (int, list, tuple)) for stage in stages):
            raise PipelineError("Loop takes its stages one by one, and the rest by name: Loop(*stages, epochs=10).")
        self.stages = tuple(map(as_operator, stages))
        self.epochs = None if epochs is None else whole_number("epochs", epochs, least=0)
        self.run_dir = run_dir if run_dir is None or isinstance(run_dir, RunDir) else RunDir(run_dir)
        self.hparams = flat_hparams(hparams or {})
        self.progress = progress
        self.history = History()
        self._run = Run(trains=False)
        self._supervisor = Supervisor(self._run)
        self._run.logbook.readers += [self.history._record, self._supervisor.record]
        self._loggers = [Guarded(as_logger(each)) for each in (loggers if isinstance(loggers, Iterable) else [loggers])]
        self._plans = [Plan(stage, Context(self._run, "", training=False), per_round=True) for stage in self.stages]
        self._passes = self._find_passes()
        self._run.trains = any(each.context.training for each in self._passes.values())
        self._folder = None if self.run_dir is None else RunFolder(self.run_dir)
        self._inventory: Inventory | None = None
        self._stage = 0
        self._seconds = 0.0
        self._saved_at: tuple[int, ...] | None = None
        self._torn = False  # a stage is under way, or broke off at no clean point
        self._output: Any = SKIP
        # Where the generators stood at an interruption or a load, so that draws made before `run` change nothing.
        self._paused_generators: dict[str, Any] | None = None

    def _find_passes(self) -> dict[Plan, Pass]:
        passes: dict[Plan, Pass] = {}
        for plan in self._plans:
            for place in plan.places:
                if isinstance(place.live, Pass):
                    if plan in passes or not _starts_stage(place):
                        raise PipelineError(
                            f"{place} must start its stage. Give each Epoch to the Loop as its own stage."
                        )
                    name = place.live.context.name
                    if any(other.context.name == name for other in passes.values()):
                        raise PipelineError(
                            f'Two Epochs of this Loop are named {name!r}. Give one Epoch(..., name="other").'
                        )
                    passes[plan], place.live.supervisor, plan.context.name = place.live, self._supervisor, name
        if not passes:
            raise PipelineError("A Loop needs an Epoch among its stages: tp.Loop(tp.Epoch(chain, module, data), ...).")
        for plan in self._plans:
            if plan.steps:
                raise PipelineError(
                    f"{plan.steps[0].place} needs batches. Wrap its chain: tp.Epoch(chain, module, data)."
                )
        return passes

    def __repr__(self) -> str:
        return spell_call("Loop", *self.stages, **({} if self.epochs is None else {"epochs": self.epochs}))

    def __str__(self) -> str:
        return text_tree(*self._outline())

    def _repr_html_(self) -> str:
        return diagram(*self._outline())

    def _outline(self) -> tuple[list[list[Node]], str]:
        title = "Loop" if self.epochs is None else f"Loop(epochs={self.epochs})"
        return [outline(stage, "pass") for stage in self.stages], title

    def run(self, epochs: int | None = None) -> History:
        """Run to the planned end, or to a new total of ``epochs``. Called again, it carries on.

        Ctrl-C stops at a clean point, checkpoints, and raises KeyboardInterrupt; a second one aborts at once.
        SIGTERM does the same and exits with 143.
        """
        total = self.epochs if epochs is None else whole_number("epochs", epochs, least=0)
        if self._torn:
            self._torn = False
            self._mend()
        inventory = self._bind()
        self._plan_schedules(total)
        self.epochs = total
        self._reopen()
        if self._paused_generators is not None:
            generators.set_state(self._paused_generators)
            self._paused_generators = None
        with deferred_signals(self._supervisor), self._outputs(inventory), contextlib.suppress(Interrupted):
            try:
                self._rounds()
            except Interrupted:
                self._paused_generators = generators.get_state()
                self._checkpoint()
                raise
            self._checkpoint()
            self._end()
        return self.history

    def _mend(self) -> None:
        """Deal with a stage that broke off at no clean point. Evaluation can simply start over."""
        broken = self._passes.get(self._plans[self._stage])
        if broken is not None and not broken.context.training:
            broken.abandon()
        else:
            warn("The last run() broke off in the middle of its work, so this one may not match an unbroken run.")

    def _rounds(self) -> None:
        run = self._run
        while (
            self._stage
            or self._in_pass
            or (run.stop_reason is None and (self.epochs is None or run.epoch < self.epochs))
        ):
            plan = self._plans[self._stage]
            self._torn = True
            try:
                with _running(plan):
                    self._output = plan.root.run(dict(run.logbook.round))
            except Interrupted:
                self._torn = False
                raise
            self._torn = False
            signal = self._supervisor.end_stage()
            self._stage += 1
            if self._stage == len(self._plans) or run.stop_reason is not None:
                self._end_round()
            if signal:
                raise Interrupted

    @property
    def _in_pass(self) -> bool:
        return any(each.context.batch for each in self._passes.values())

    def _end_round(self) -> None:
        run = self._run
        summaries, run.logbook.round = run.logbook.round, {}
        self._stage, self.history.stop_reason = 0, run.stop_reason
        run.epoch += 1
        self._supervisor.progress.end_round(run.epoch - 1, summaries)
        if self._folder is not None:
            self._folder.note(f"epoch {run.epoch} is over, at step {run.step}: {displays.numbers_line(summaries)}")
        self._checkpoint()

    def _bind(self) -> Inventory:
        """Move modules to their devices, and find all state."""
        for plan in self._plans:
            plan.bind(None)
            if plan in self._passes:
                inner = self._passes[plan].context
                plan.context.module, plan.context.device = inner.module, inner.device
        if self._inventory is None:
            self._inventory = Inventory(self._plans, self._run, self.history)
            self._inventory.start_ranks_alike()
        return self._inventory

    def _plan_schedules(self, epochs: int | None) -> None:
        for plan in self._plans:
            if any(place.live._wants_total for place in plan.places):
                plan.root.expect(None if epochs is None else [1] * epochs)

    def _lives(self) -> list[Operation]:
        plans = [*self._plans, *(each.plan for each in self._passes.values())]
        return [place.live for plan in plans for place in plan.places]

    def _end(self) -> None:
        """The run's normal end: accumulators among the stages emit, and best weights come back."""
        for plan in self._plans:
            with _running(plan):
                plan.end_pass()
        for live in self._lives():
            live._end_run()

    def _reopen(self) -> list[Operation]:
        return [live for live in reversed(self._lives()) if live._reopen_run()][::-1]

    @contextlib.contextmanager
    def _outputs(self, inventory: Inventory) -> Iterator[None]:
        """Hold the run folder, the loggers, the display and the data's workers for one call of ``run``."""
        supervisor, run, folder = self._supervisor, self._run, self._folder
        is_main = ranks.rank() == 0
        with contextlib.ExitStack() as stack:
            if folder is not None:
                if not folder.claimed:
                    inventory.collect(0, 0.0)  # state that cannot be stored fails now, and not an epoch later
                stack.enter_context(folder.held(self._resume, inventory.objects.tensors()))
                modules, source = inventory.objects.modules(), folder.settings.source
                ranks.on_main(lambda: record.describe(folder.path, str(self), modules, self.hparams, source))
            supervisor.loggers = [*([] if folder is None else folder.loggers), *self._loggers] if is_main else []
            stack.callback(supervisor.tell_loggers, "close")
            supervisor.tell_loggers("open", run.axis)
            if self.hparams:
                supervisor.tell_loggers("hparams", self.hparams)
            if folder is not None:
                for name in record.DESCRIPTIONS:
                    supervisor.tell_loggers("file", folder.path / name)
            supervisor.progress = self._display() if self.progress and is_main else displays.Progress()
            supervisor.begin(self._checkpoint, None if self.run_dir is None else self.run_dir.every)
            for each in self._passes.values():
                stack.callback(each.cursor.release)
            run.started = time.monotonic() - self._seconds
            outcome = None
            try:
                yield
                outcome = f"interrupted at step {run.step}" if supervisor.signal else run.stop_reason
            except BaseException as error:
                outcome = f"failed at step {run.step}: {type(error).__name__}"
                raise
            finally:
                self._seconds = run.seconds()
                stack.callback(supervisor.progress.close, outcome)
                if folder is not None:
                    folder.note(outcome or "the planned end is reached")
                run.logbook.flush()

    def _display(self) -> displays.Progress:
        if in_notebook():
            return Live(self.epochs, self._run, self.history)
        in_terminal = getattr(sys.stderr, "isatty", bool)()
        return (displays.Bar if in_terminal else displays.Lines)(self.epochs)

    def _position(self) -> tuple[int, ...]:
        # Ranks evaluate different numbers of batches, and must all decide alike.
        return self._run.epoch, self._stage, self._run.step, ranks.share(self._run.evaluated)

    def _checkpoint(self) -> None:
        if self._folder is not None and not self._run.diverged and (position := self._position()) != self._saved_at:
            torn, self._torn = self._torn, False  # a failed write harms nothing in memory
            self._run.logbook.flush()
            self._supervisor.tell_loggers("flush")
            self._folder.save(self._bind_once().collect(self._stage, self._run.seconds()))
            self._saved_at, self._torn = position, torn
        self._supervisor.saved()

    def _bind_once(self) -> Inventory:
        return self._inventory or self._bind()

    def _resume(self, state: dict[str, Any]) -> None:
        self._stage, self._seconds = self._bind_once().restore(state, lambda: self._plan_schedules(self.epochs))
        self._saved_at = self._position()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole run, as a checkpoint holds it: with the weights from before any ``restore=``.

        With several processes, all ranks must call it.
        """
        inventory = self._bind_once()
        self._run.logbook.flush()
        reopened = self._reopen()
        try:
            with generators.preserved():
                generators.set_state(self._paused_generators or generators.get_state())
                return inventory.collect(self._stage, self._seconds, copy=True)
        finally:
            for live in reopened:
                live._end_run()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from what ``state_dict`` gave. State from a different model or chain is refused."""
        inventory = self._bind_once()
        self._run.logbook.flush()
        self._stage, self._seconds = inventory.restore(state, self._reopen, copy=True)
        self._saved_at, self._torn, self._paused_generators = None, False, generators.get_state()


class SinglePasses(Loop):
    """What ``epoch.run()`` drives: a Loop that goes one round at a time, and keeps no history."""

    def __init__(self, epoch: Epoch) -> None:
        super().__init__(epoch, progress=False)
        self._run.logbook.readers.clear()

    def _plan_schedules(self, epochs: int | None) -> None:
        super()._plan_schedules(None)

    def next(self) -> dict[str, Any]:
        if self._torn or self._in_pass:  # a summary must cover a whole pass, and the weights may have changed since
            self._passes[self._plans[0]].abandon()
        self._run.stop_reason, self._run.diverged, self._torn = None, False, False
        self._paused_generators = None
        self.run(self._run.epoch + 1)
        if self._run.diverged:
            warn(f"This pass was abandoned, and its summary is empty. {self._run.stop_reason}.")
        return {} if self._output is SKIP else dict(self._output)


def _starts_stage(place: Place) -> bool:
    owner = place.chain.owner
    return place.index == 0 and (
        owner is None or ((owner.op._gates or len(owner.branches) == 1) and _starts_stage(owner))
    )


@contextlib.contextmanager
def _running(plan: Plan) -> Iterator[None]:
    token = current.set(plan.context)
    try:
        yield
    finally:
        current.reset(token)
