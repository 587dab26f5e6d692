"""tp.explain: replaying a run up to an update that was not finite or was dropped."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from torchpipe.core.journal import Journal
from torchpipe.core.plan import Probe
from torchpipe.core.update import Update
from torchpipe.diagnose.dry_run import DryRun, check_can_be_reread
from torchpipe.loop.culprits import Culprits, find_culprits
from torchpipe.loop.explanation import Explanation, explanation_of
from torchpipe.loop.loop import Loop
from torchpipe.utils.errors import NonFiniteError, PipelineError, whole_number
from torchpipe.utils.gradients import gradients_of, read_norm
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.tracebacks import short_traceback

State = Mapping[str, Any]


@short_traceback
def explain(loop: Loop, update: int | None = None) -> Explanation:
    """Say which samples and which layer made an update non-finite, or made a PerUpdate such as SkipSpikes drop it.

    It replays the run from the newest checkpoint before that update, or else from the start, and then puts everything
    back. In a new process, build the Loop as the run's was, with its ``run_dir``. With several processes, all call
    this.

    Args:
        loop: The Loop, which may have run or not.
        update: The update's number, from 0. By default the first that was dropped or was not finite.

    The result prints as prose, and in a notebook also shows a sample that is an image. It has:

    - ``update``: its number, from 0. Dropped updates count too.
    - ``samples``: the indices at fault, at most eight for each process. None for data without indices.
    - ``layer``: its dotted name, ``""`` for the model's own forward, or None for the loss. For a spike, the layer with
      the largest gradient.
    - ``cause``: ``"data"`` if those samples fail on earlier weights too, or, without earlier weights, if other samples
      pass. Otherwise ``"state"``. ``"not repeated"`` if the gradient is finite when it is computed again, or its batch
      could not be searched.

    Example::

        spoiled = x.clone()
        spoiled[5, 0] = float("nan")
        loop = tp.Loop(tp.Epoch(step**learn, net, tp.Feed((spoiled, y), 4)), epochs=1)
        assert tp.explain(loop).samples == [5]
    """
    if not isinstance(loop, Loop):
        raise PipelineError(
            f"explain takes a Loop, not {short_repr(loop)}.", "In place of tp.fit, tp.recipe gives one."
        )
    runner = loop._runner
    update = None if update is None else whole_number("update", update, least=0)
    for epoch in runner.epochs.values():
        check_can_be_reread(epoch.op)
    replay = _Replay(loop)
    with replay.prepared():
        if update is None:
            newest = next(replay.states(), None)
            recorded = None if newest is None else newest["position"].get("first_dropped")
            update = runner.run.first_dropped if recorded is None else recorded
        start = next((each for each in replay.states() if update is None or _updates_in(each) <= update), None)
        if start is not None:
            return replay.explain(start, update)
    latest: Explanation | None = runner.explanation
    if latest is not None and update in (None, latest.update):
        return latest
    raise PipelineError(
        "This Loop has trained, and no checkpoint lies before that update.",
        "Build the model and the Loop anew, after the same tp.seed, and pass that Loop.",
    )


def _updates_in(state: State) -> int:
    """How many updates a checkpoint has behind it. For one of an earlier release, its steps are an upper bound."""
    return int(state["position"].get("updates", state["position"]["step"]))


class _Reached(BaseException):
    """Ends the replay at an update. Its arguments are the journal, and the fault: "spike", "not finite" or None."""


class _Replay(DryRun):
    """A dry run on the real data."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop.stages, Probe(), loop.epochs, loop.updates)
        self.runner.data_parallel = loop._runner.data_parallel
        self._loop = loop
        self._start = loop._runner.start_state

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        with self.undone(is_alone=False), contextlib.ExitStack() as stack:
            for epoch in self.epochs:  # a Feed counts its passes
                stack.callback(epoch.cursor.load_state_dict, epoch.cursor.state_dict())
            self.prepare()
            if not self._loop._runner.run.step:
                self._start = self.runner.state_dict()
            yield

    def states(self) -> Iterator[State]:
        """The checkpoints, the newest first, and then the run's start if that is at hand."""
        if self._loop.run_dir is not None:
            yield from self._loop._disk.stored_states(self._loop.run_dir, self.runner)
        if self._start is not None:
            yield self._start

    def explain(self, start: State, wanted: int | None) -> Explanation:
        def dropped(update: Update) -> None:
            if wanted in (None, update.journal.number):
                norm = read_norm(gradients_of(update.parameters()))
                raise _Reached(update.journal, "spike" if math.isfinite(norm) else "not finite")

        def stepped(update: Update) -> None:
            if update.is_due and wanted is not None and update.journal.number >= wanted:
                raise _Reached(update.journal, None)

        self._load(start)
        run = self.runner.run
        run.on_drop.append(dropped)
        for plan in self.runner.plans:
            for each in plan.updates:
                plan.scope.guard.is_on = plan.scope.guard.reads_at_once = True
                each.observers.append(SimpleNamespace(before_step=lambda: None, after_step=partial(stepped, each)))
        try:
            self.runner.go()
        except NonFiniteError as error:
            if error.journal is None:
                raise
            journal, fault = error.journal, "not finite"
        except _Reached as reached:
            journal, fault = reached.args
        else:
            what = "No update was dropped or not finite" if wanted is None else f"Update {wanted} was not reached"
            raise PipelineError(f"{what} in a replay to the run's end, after {run.attempts} updates.")
        if fault is None:
            text = f"Update {wanted} ({journal.describe()}) is finite in a replay, and is not dropped."
            return Explanation(journal.number, [], None, "not repeated", text)
        is_spike = fault == "spike"
        return explanation_of(journal, is_spike, lambda: self._on_earlier_weights(journal, is_spike))

    def _load(self, state: State) -> None:
        self.runner.start_over()
        self.runner.load_state_dict(state, allow_changes=True)
        self.prepare()

    def _on_earlier_weights(self, journal: Journal, is_spike: bool) -> Culprits | None:
        earlier = next((each for each in self.states() if _updates_in(each) < journal.number), None)
        if earlier is None:
            return None
        self._load(earlier)
        return find_culprits(journal, is_spike)
