"""``Epoch(..., compile=True)``. The chain runs in the same loop, and three of its nodes get faster implementations:

- A Step runs as a guarded graph (``compiled_step``), which computes the gradients along with the loss (``graph``).
- Backward then only hands those gradients to the parameters (``joint_gradients``).
- Optimize calls one fused kernel on the optimizer's own state (``fused_optimizers``).
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchpipe.compile import fused_optimizers
from torchpipe.compile.compiled_step import CompiledStep
from torchpipe.core.plan import Plan
from torchpipe.core.protocols import Call
from torchpipe.ops.steps import steps_among


class CompiledBackend:
    """The backend of one plan.

    Its state says which graphs run compiled, so that a resumed run rounds exactly as an uninterrupted run does.
    """

    def __init__(self, plan: Plan) -> None:
        self.steps = {step.number: CompiledStep(step, plan) for step in steps_among(plan.nodes)}
        self._feeding = {
            step.backward.number: step for step in self.steps.values() if step.backward and step.selects is not None
        }

    def forward(self, step: int) -> Call:
        return self.steps[step].run

    def loss_to_differentiate(self, backward: int, loss: Tensor) -> Tensor | None:
        step = self._feeding.get(backward)
        return loss if step is None else step.hand_over_gradients(loss)

    def step(self, optimizer: Optimizer) -> None:
        if not fused_optimizers.fused_step(optimizer):
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": [step.state_dict() for step in self.steps.values()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for step, saved in zip(self.steps.values(), state["steps"]):
            step.load_state_dict(saved)
