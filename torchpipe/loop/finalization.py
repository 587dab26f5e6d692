"""Ending a run, and undoing that when the run is extended."""

from typing import Any

from torchpipe.core.context import Run
from torchpipe.core.plan import Plan
from torchpipe.report.history import Recorder
from torchpipe.state.rollback import Rollback
from torchpipe.utils.modules import copy_of_weights, load_plain_weights
from torchpipe.utils.optimizer_modes import set_mode_keeping_weights
from torchpipe.utils.state_dicts import storable_part


class Finalization:
    """Calls the operators' ``end_run``. A checkpoint always holds the run as it was before that.

    Attributes:
        has_stages: The Loop has AtEnd stages.
        is_applied: An ``end_run`` has changed something that is not undone yet.
        summaries: The summaries of the last epoch, for AtEnd.
        lengths: The lengths of the History's series when AtEnd began. None until then.
    """

    def __init__(self, run: Run, plans: list[Plan], recorder: Recorder, has_stages: bool) -> None:
        self._run = run
        self._plans = plans
        self._recorder = recorder
        self.has_stages = has_stages
        self.is_applied = False
        self.summaries: dict[str, Any] = {}
        self.lengths: dict[str, int] | None = None
        self._rollback = Rollback()
        self._weights: list[dict[str, Any]] | None = None  # as AtEnd left them, while `end_run` is undone

    def apply(self) -> None:
        """Call each operator's ``end_run``."""
        for plan in self._plans:
            with plan.scope.entered():
                for undo in plan.end_run():
                    self._rollback.callback(undo)
                    self.is_applied = True
        if self.is_applied and (optimizers := self._run.optimizers_in_train_mode):
            # The restored weights are those that were evaluated, so a later `optimizer.eval()` must not move them.
            self._rollback.snapshot(optimizers)
            self._rollback.callback(set_mode_keeping_weights, list(optimizers), "train")
            set_mode_keeping_weights(optimizers, "eval")
            optimizers.clear()
        weights, self._weights = self._weights, None
        for module, own in zip(self._run.modules, weights or ()):
            load_plain_weights(module, own)

    def undo(self) -> None:
        """Undo ``apply``."""
        if self.is_applied and self.lengths is not None:
            self._weights = [copy_of_weights(module) for module in self._run.modules]
        self.is_applied = False
        self._rollback.restore()

    def begin_stages(self) -> None:
        """The AtEnd stages are about to run for the first time."""
        self.lengths = self._recorder.lengths()
        self._run.metrics_buffer.epoch_values = dict(self.summaries)

    def forget_stages(self) -> None:
        """The run is extended, so what the AtEnd stages have logged no longer holds."""
        self._recorder.cut(self.lengths or {})
        self.lengths = self._weights = None
        self._run.metrics_buffer.epoch_values = {} if self._run.cut_stage is None else dict(self.summaries)

    def state_dict(self) -> dict[str, Any]:
        return {"summaries": storable_part(self.summaries), "lengths": self.lengths, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.summaries = state["summaries"]
        self.lengths = state["lengths"]
        self._weights = state["weights"]
