"""What ``Epoch(..., compile=True)`` does to a plan.

The chain runs in the one loop as ever, and three of its parts get faster insides:

- A Step runs as a guarded graph (``step``), which works out the gradients along with the loss (``graph``).
- Backward then only hands those gradients over (``gradients``).
- Optimize calls one fused kernel on the optimizer's own state (``optimizers``).
"""

from typing import Any

from torchpipe.core.plan import Plan
from torchpipe.run.capture.optimizers import speed_up
from torchpipe.run.capture.step import CapturedStep

__all__ = ["Capture"]


class Capture:
    """The captured parts of one plan.

    Its state says which graphs run compiled, so that a resumed run rounds exactly as the unbroken one does.
    """

    def __init__(self, plan: Plan) -> None:
        self.steps = [CapturedStep(running) for running in plan.steps]
        for update in plan.updates:
            speed_up(update)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": [step.state_dict() for step in self.steps]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for step, saved in zip(self.steps, state["steps"]):
            step.load_state_dict(saved)
