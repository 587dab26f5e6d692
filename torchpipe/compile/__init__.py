"""``Epoch(..., compile=True)``. The chain runs in the same loop, and its nodes get faster implementations:

- A Step runs as a guarded graph (``compiled_step``), which computes the gradients along with the loss (``graph``).
- Backward then only hands those gradients to the parameters (``joint_gradients``).
- Optimize calls one fused kernel on the optimizer's own state (``fused_optimizers``).
- On CUDA the Step is one CUDA graph (``cuda_graph``), and the kernels of all later nodes are a second (``queue``).
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchpipe.compile import cuda_graph, torch_private
from torchpipe.compile.compiled_step import CompiledStep
from torchpipe.compile.fused_optimizers import FusedOptimizer
from torchpipe.compile.gradient_buffers import GradientBuffers
from torchpipe.compile.queue import KernelQueue
from torchpipe.compile.queued_scaling import QueuedScaling
from torchpipe.core.node import Node, Role
from torchpipe.core.plan import Plan
from torchpipe.core.protocols import Call
from torchpipe.core.update import Update
from torchpipe.ops.steps import steps_among
from torchpipe.utils.modules import has_collectives_in_forward


class CompiledBackend:
    """The backend of one plan.

    Its state says which graphs run compiled, so that a resumed run rounds exactly as an uninterrupted run does.
    """

    def __init__(self, plan: Plan) -> None:
        self._scope = scope = plan.scope
        buffers = None
        if scope.device.type in cuda_graph.CAPTURE_BY_DEVICE and not has_collectives_in_forward(scope.module):
            buffers = GradientBuffers(scope.device)
            scope.queue = queue = KernelQueue(scope.device, buffers)
            for update in filter(functools.partial(_can_queue_scaler, plan), plan.updates):
                update.scaling = QueuedScaling(update, queue)
        self.steps = {step.number: CompiledStep(step, plan, buffers) for step in steps_among(plan.nodes)}
        self._feeding = {
            step.backward.number: step for step in self.steps.values() if step.backward and step.selects is not None
        }
        self._optimizers = {node.number: FusedOptimizer(scope) for update in plan.updates for node in update.optimizes}

    def forward(self, step: int) -> Call:
        return self.steps[step].run

    def loss_to_differentiate(self, backward: int, loss: Tensor) -> Tensor | None:
        step = self._feeding.get(backward)
        return loss if step is None else step.hand_over_gradients(loss)

    def with_graph(self, step: int, loss: Any) -> Any:
        return self.steps[step].with_graph(loss)

    def fused_step(self, optimize: int, optimizer: Optimizer) -> Callable[[Tensor | None], None] | None:
        return self._optimizers[optimize].prepare(optimizer)

    def wrap(self, node: Node[Any], call: Call) -> Call:
        """An operator that may read what the queued kernels write splits the graph."""
        if self._scope.queue is None or node.role is Role.STEP or not (node.splits_graph or node.traits.is_opaque):
            return call
        return functools.partial(self._call_after_queue, call, node.traits.is_opaque)

    def _call_after_queue(self, call: Call, is_opaque: bool, data: Any) -> Any:
        scope, queue = self._scope, self._scope.queue
        scope.flush()
        scope.run.settle()
        scope.queue = None if is_opaque else queue  # its code may go on after a branch, or after `super().forward`
        try:
            return call(data)
        finally:
            scope.queue = queue

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": [step.state_dict() for step in self.steps.values()],
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers.values()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for step, saved in zip(self.steps.values(), state["steps"]):
            step.load_state_dict(saved)
        for optimizer, saved in zip(self._optimizers.values(), state.get("optimizers", ())):
            optimizer.load_state_dict(saved)


def _can_queue_scaler(plan: Plan, update: Update) -> bool:
    """No other code may use the scaler, since the scaler does not learn what has been unscaled."""
    if not (update.is_only_update and update.updates_scaler and len(update.optimizes) == 1):
        return False
    between = plan.nodes[update.last_backward : update.optimizes[0].number + 1]
    parameters = [each for each in update.parameters() if each.requires_grad]
    are_alike = len({(each.dtype, each.device) for each in parameters}) == 1 and parameters[0].itemsize >= 4
    has_sparse = any(getattr(layer, "sparse", False) is True for each in plan.modules() for layer in each.modules())
    is_plain = are_alike and not has_sparse and not any(node.traits.is_opaque for node in between)
    return is_plain and torch_private.can_queue_scaler(update.scaling.scaler)
