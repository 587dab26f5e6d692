"""Loop: stages that run in order, epoch after epoch."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar, overload

from torchpipe.core.editing import Editor
from torchpipe.core.operation import Operand, Operation, Pipeline, as_operator
from torchpipe.core.outline import outline
from torchpipe.distributed import ranks
from torchpipe.loggers.base import flat_hparams
from torchpipe.loggers.local import run_folder_loggers
from torchpipe.loggers.plain import as_logger
from torchpipe.loop.on_disk import OnDisk
from torchpipe.loop.runner import Runner
from torchpipe.report.history import History
from torchpipe.report.outputs import GuardedLogger, display_for
from torchpipe.storage import layout, manifest
from torchpipe.storage.files import PathLike
from torchpipe.storage.run_folder import RunDir, RunFolder
from torchpipe.utils.diagram import Box, diagram, text_tree
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.reprs import call_repr
from torchpipe.utils.tracebacks import in_place_of_traceback, short_traceback

T = TypeVar("T")


class Loop:
    """Run stages in order, once per epoch.

    Args:
        stages: Each an Epoch or a chain that starts with one, alone or inside ``Every``, ``Repeat``, ``AtStart`` or
            ``AtEnd``. Any other operator gets the epoch's summaries so far, with their prefixes.
        epochs: The number of epochs. With neither this nor ``updates``, it runs until an operator stops it.
        updates: End when ``context().updates`` reaches this, or after ``epochs`` if that comes first. The training
            pass is cut there, and the epoch's later stages still run.
        run_dir: A :class:`RunDir`, or a path for one.
        loggers: More destinations for logged values: see ``torchpipe.loggers``.
        hparams: Hyperparameters, for the loggers and the run folder: a mapping, a dataclass, a pydantic model or an
            ``argparse.Namespace``.
        progress: Whether to show progress.
        data_parallel: The ``DeviceMesh`` whose ranks get different batches. The other ranks share a batch and its
            random numbers. None works it out from how the parameters are sharded.

    Attributes:
        history: Every number logged so far.
        run_dir: The :class:`RunDir`, or None.

    ``updates`` is exact under Repeat and Split too. If it ends the run in mid-epoch and you raise it, training resumes
    inside that epoch. The later stages then run again, but ``Every`` counts the epoch once. An accumulator among the
    stages gives its result when the run ends.

    A Save, EarlyStop, EMA, Unfreeze, Schedule or evaluation is refused if nothing trains its model or optimizer, as
    after a skipped notebook cell. Exempt are frozen models, those that your operators can reach, and a baseline that is
    evaluated beside the trained model, in AtStart or in AtEnd.

    Progress comes from rank 0, and counts epochs from 1. A log file gets a line for each epoch, and one every 30
    seconds. A notebook shows the last eight epochs of the first eight names, six curves, and four images, matrices or
    texts. Drawing takes at most 4% of a long run, so the curves may lag.

    Example::

        loop = tp.Loop(train, valid, epochs=3)
        loop.run()
        assert len(loop.run(more=2)["valid/loss"]) == 5
    """

    def __init__(
        self,
        *stages: Operand,
        epochs: int | None = None,
        updates: int | None = None,
        run_dir: RunDir | PathLike | None = None,
        loggers: Iterable[Any] = (),
        hparams: Any = None,
        progress: bool = True,
        data_parallel: Any = None,
    ) -> None:
        if data_parallel is not None and not hasattr(data_parallel, "get_group"):
            raise PipelineError(f'data_parallel= takes a DeviceMesh, such as mesh["dp"], not {data_parallel!r}.')
        if any(isinstance(stage, (int, list, tuple)) for stage in stages):
            raise PipelineError("Loop takes its stages one by one, and the rest by name: Loop(*stages, epochs=10).")
        self.epochs = _limit("epochs", epochs)
        self.updates = _limit("updates", updates)
        self.run_dir = _as_run_dir(run_dir)
        self.hparams = flat_hparams(hparams or {})
        self.progress = progress
        are_several = isinstance(loggers, Iterable) and not isinstance(loggers, str)
        self._loggers = [GuardedLogger(as_logger(each)) for each in (loggers if are_several else [loggers])]
        self._build(stages, data_parallel)

    def _build(self, stages: Iterable[Operand], data_parallel: Any) -> None:
        self._stages = tuple(map(as_operator, stages))
        self._runner = Runner(self._stages)
        self._runner.data_parallel = data_parallel
        self._runner.snapshot.hparams = self.hparams
        self._disk = OnDisk(self._runner)
        self.history = self._runner.recorder.history
        self.history.hparams = self.hparams
        self._has_trained = False

    @property
    def stages(self) -> tuple[Operation, ...]:
        """The stages. For a Loop with others, use :meth:`replace` or write ``tp.Loop(*loop.stages, more)``."""
        return self._stages

    @short_traceback
    def run(self, epochs: int | None = None, *, updates: int | None = None, more: int | None = None) -> History:
        """Run to the planned end, or to a new total of ``epochs`` or ``updates``. Called again, it continues.

        ``more=n`` runs n more epochs, whatever was planned.

        Ctrl-C finishes the batch, checkpoints, and raises KeyboardInterrupt. A second Ctrl-C aborts at once.
        SIGTERM does the same and exits with 143. So does SIGUSR1 unless you handle it, with 138 on Linux.

        A signal waits three seconds for a batch or a cache, and then checkpoints without it. Earlier handlers are
        called after the checkpoint. Outside the main thread, signals are left alone. Continuing first undoes
        ``EarlyStop(restore=...)``.

        After an error, a note says up to which step the work is saved. A failed evaluation starts over, or from where
        it was last resumed. A stage continues at its failed operator, and those before it give their earlier outputs
        unless their code was edited. No checkpoint follows:

        - an error before any training;
        - with several processes, an error in a stage's other operators, in the first batch, from Backward on, or with
          a Step that runs collectives, as a sharded model does;
        - an error in Optimize, or after the batch has changed weights, as in a GAN's second Step. With a gradient
          scaler, any error after Backward;
        - an error in backward, if the accumulation's earlier inputs exceed 256 MiB or it began before a resume;
        - StopOnNan, SkipSpikes at its ``limit``, or a non-finite gradient whose cause is not the data;
        - a non-finite gradient that several batches have accumulated, or that is found late on a GPU.

        Without a run folder a failed batch is not undone. Calling ``run()`` again then warns that the result may differ
        from an uninterrupted run's.
        """
        runner = self._runner
        more = _limit("more", more)
        if more is None:
            self._check_not_past(_limit("epochs", epochs))
            self._plan(self.epochs if epochs is None else epochs, self.updates if updates is None else updates)
        elif epochs is None and updates is None:
            self._plan(runner.run.epoch + more, None)
        else:
            raise PipelineError("run takes more= or a total, not both.", "For two further epochs, write run(more=2).")
        self.run_dir, runner.snapshot.hparams = _as_run_dir(self.run_dir), self.hparams
        self.history._note_folder(self.run_dir)
        if not runner.run.step and not runner.run.evaluated:
            self._disk.note_start()
        runner.outputs.is_interrupted = False
        try:
            with runner.boundary.signals.deferred(), contextlib.ExitStack() as stack:
                folder = stack.enter_context(self._disk.opened(self.run_dir, self.__str__))
                if more is not None:
                    self._plan(runner.run.epoch + more, None)  # a checkpoint may have said how many are done
                self._go(stack, folder)
        except KeyboardInterrupt as error:
            if runner.outputs.is_interrupted:
                saved = "" if self.run_dir is None else f", with a checkpoint in {self.run_dir}"
                in_place_of_traceback(error, f"Interrupted at step {runner.run.step}{saved}. loop.run() resumes.")
            raise
        return self.history

    def _plan(self, epochs: int | None, updates: int | None) -> None:
        epochs = _limit("epochs", epochs)
        updates = _limit("updates", updates)
        self._runner.prepare(epochs, updates)
        self.epochs = epochs
        self.updates = updates

    def _check_not_past(self, epochs: int | None) -> None:
        """Refuse a total that this Loop has passed. A restarted script may ask for one that its checkpoint has."""
        done = self._runner.run.epoch
        if epochs is not None and epochs < done and self._has_trained:
            raise PipelineError(
                f"run(epochs={epochs}) asks for a total, and this Loop has done {done} already.",
                f"For {epochs} further epochs, write run(more={epochs}).",
            )

    def _go(self, stack: contextlib.ExitStack, folder: RunFolder | None) -> None:
        runner = self._runner
        if runner.forget_ending() and folder is not None:
            folder.drop_at_end_logs()
            runner.checkpointer.save(again=True)
        ranks.on_main(lambda: self._open_outputs(stack, folder))
        runner.keep_start()
        done = runner.run.epoch
        runner.go()
        self._has_trained |= runner.run.epoch > done
        runner.outputs.is_interrupted = bool(runner.boundary.signals.caught)

    def load_checkpoint(self) -> None:
        """Load the run folder's newest checkpoint, and train nothing. A later ``run()`` resumes from it.

        The folder is only read, so another process may be training in it. With several processes, all must call this.
        """
        self.run_dir = _as_run_dir(self.run_dir)
        if self.run_dir is None:
            raise PipelineError("This Loop has no run folder to load from.", "Give it one: tp.Loop(..., run_dir=path).")
        self._disk.load(self.run_dir, self.epochs, self.updates)

    def _open_outputs(self, stack: contextlib.ExitStack, folder: RunFolder | None) -> None:
        runner = self._runner
        display = display_for(runner.run, self.history) if self.progress else None
        if folder is None:
            stack.enter_context(runner.outputs.opened(self._loggers, display, None))
        else:
            # The folder's loggers open last: from then on, the folder counts as holding a run.
            own = run_folder_loggers(folder.logs, runner.recorder)
            loggers = [*self._loggers, *map(GuardedLogger, own)]
            changing = [folder.path / layout.MANIFEST]
            stack.enter_context(runner.outputs.opened(loggers, display, folder.logs.note, changing))
        if self.hparams:
            runner.outputs.call_loggers("hparams", self.hparams)
        if folder is not None:
            for path in manifest.descriptions(folder.path):
                runner.outputs.call_loggers("file", path)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole run, as a checkpoint holds it: with the weights from before any ``restore=``.

        With several processes, all ranks must call it.
        """
        self._runner.set_limits(self.epochs, self.updates)
        return self._runner.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Load what ``state_dict`` returned. ``allow_changes`` is as for a :class:`RunDir`."""
        self._runner.set_limits(self.epochs, self.updates)
        self._runner.load_state_dict(state, allow_changes)

    @overload
    def find(self, target: type[T]) -> list[T]: ...  # type: ignore[overload-overlap]

    @overload
    def find(self, target: Operand) -> list[Operation]: ...

    def find(self, target: Any) -> list[Any]:
        """The operators that are ``target``, a class or one instance, at any depth and in the order of the stages."""
        return [found for stage in self.stages for found in Operation.find(stage, target)]

    def replace(self, target: Operand, new: Operand) -> Self:
        """A new Loop, with blank state and the same settings, that has ``new`` wherever this has ``target``.

        It shares the models, the optimizers and the ``run_dir``. Assign it another ``run_dir`` before it runs.
        """
        editor = Editor(target, Pipeline)
        stages = [as_operator(editor.replace(stage, as_operator(new))) for stage in self.stages]
        editor.require_match(self)
        twin = copy.copy(self)
        twin._build((stage for stage in stages if stage.__parts__()), self._runner.data_parallel)
        return twin

    def without(self, target: Operand) -> Self:
        """A new Loop, with blank state and the same settings, that lacks ``target``."""
        return self.replace(target, Pipeline())

    def _limits(self) -> dict[str, int]:
        limits = {"epochs": self.epochs, "updates": self.updates}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def __repr__(self) -> str:
        return call_repr("Loop", *self.stages, **self._limits())

    def __str__(self) -> str:
        return text_tree(*self._outline())

    def _repr_html_(self) -> str:
        return diagram(*self._outline())

    def _outline(self) -> tuple[list[list[Box]], str]:
        title = call_repr("Loop", **self._limits()).removesuffix("()")
        return [outline(stage, is_stage=True) for stage in self.stages], title


def _limit(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value, least=0)


def _as_run_dir(value: RunDir | PathLike | None) -> RunDir | None:
    return value if value is None or isinstance(value, RunDir) else RunDir(value)
