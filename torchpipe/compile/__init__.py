"""What ``Epoch(..., compile=True)`` does: the Backend that runs compiled.

The chain runs in the one loop as ever, and three of its parts get faster insides:

- A Step runs as a guarded graph (``step``), which works out the gradients along with the loss (``graph``).
- Backward then only hands those gradients over (``gradients``).
- Optimize calls one fused kernel on the optimizer's own state (``optimizers``).
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchpipe.compile import fused_optimizers
from torchpipe.compile.compiled_step import CompiledStep
from torchpipe.core.plan import Plan
from torchpipe.core.process_group import Backend, Call
from torchpipe.ops.steps import RunningStep

__all__ = ["Capture"]


class CompiledBackend(Backend):
    """The backend of one plan.

    Its state says which graphs run compiled, so that a resumed run rounds exactly as the unbroken one does.
    """

    def __init__(self, plan: Plan) -> None:
        self.steps = {step.number: CompiledStep(step, plan) for step in plan.steps if isinstance(step, RunningStep)}
        self._feeding = {
            step.backward.number: step for step in self.steps.values() if step.backward and step.selects is not None
        }

    def forward(self, node: int, eager: Call) -> Call:
        return self.steps[node].run

    def loss_to_differentiate(self, node: int, loss: Tensor) -> Tensor | None:
        step = self._feeding.get(node)
        return loss if step is None else step.hand_over(loss)

    def step(self, optimizer: Optimizer) -> None:
        if not fused_optimizers.fused_step(optimizer):
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": [step.state_dict() for step in self.steps.values()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for step, saved in zip(self.steps.values(), state["steps"]):
            step.load_state_dict(saved)
