"""What the end of a run does, and how that is taken back when the run carries on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torchpipe.core.context import Run
from torchpipe.core.plan import Plan
from torchpipe.report.history import Recorder
from torchpipe.utils.codec import storable_part
from torchpipe.utils.modules import copy_of_weights, load_plain_weights
from torchpipe.utils.optimizer_modes import set_mode_keeping_weights


class Finalization:
    """A checkpoint always holds the run as it was before ``end_run``, since that is what it would carry on from.

    Attributes:
        summaries: Those of the last round, for AtEnd.
        lengths: How much the History held when AtEnd began. None until then.
    """

    def __init__(self, run: Run, plans: list[Plan], recorder: Recorder) -> None:
        self.run = run
        self.plans = plans
        self.recorder = recorder
        self.summaries: dict[str, Any] = {}
        self.lengths: dict[str, int] | None = None
        self._undos: list[Callable[[], Any]] = []
        self._weights: list[dict[str, Any]] | None = None  # as AtEnd left them, while `end_run` is undone

    def apply(self) -> None:
        """Call each operator's ``end_run``."""
        for plan in self.plans:
            with plan.scope.entered():
                self._undos += plan.end_run()
        if self._undos and self.run.optimizers_in_train_mode:
            self._undos.append(self._leave_optimizers_in_eval_mode())
        weights, self._weights = self._weights, None
        for module, own in zip(self.run.modules, weights or ()):
            load_plain_weights(module, own)

    def _leave_optimizers_in_eval_mode(self) -> Callable[[], None]:
        """Restored weights are those that were evaluated, and a later ``optimizer.eval()`` must not move them."""
        training = self.run.optimizers_in_train_mode
        optimizers = list(training)
        set_mode_keeping_weights(optimizers, "eval")
        training.clear()

        def undo() -> None:
            set_mode_keeping_weights(optimizers, "train")
            training[:] = optimizers

        return undo

    def undo(self) -> bool:
        """Take ``apply`` back, and say whether that changed anything."""
        if not self._undos:
            return False
        if self.lengths is not None:
            self._weights = [copy_of_weights(module) for module in self.run.modules]
        while self._undos:
            self._undos.pop()()
        return True

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        was_applied = self.undo()
        try:
            yield
        finally:
            if was_applied:
                self.apply()

    def begin_stages(self) -> None:
        """AtEnd is about to run for the first time."""
        self.lengths = self.recorder.lengths()
        self.run.metrics_buffer.round = dict(self.summaries)

    def forget_stages(self) -> None:
        """The run carries on, so what AtEnd found no longer holds."""
        self.recorder.cut(self.lengths or {})
        self.lengths = self._weights = None
        self.run.metrics_buffer.round = {} if self.run.cut_stage is None else dict(self.summaries)

    def state_dict(self) -> dict[str, Any]:
        return {"summaries": storable_part(self.summaries), "lengths": self.lengths, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.summaries = state["summaries"]
        self.lengths = state["lengths"]
        self._weights = state["weights"]
