"""Clipping an update's gradients, and logging their norm."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.core.context import context
from torchpipe.core.node import Node, Role
from torchpipe.core.traits import Traits
from torchpipe.optim.per_update import PerUpdate, PerUpdateNode
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.state_dicts import is_sharded


class ClipGrad(PerUpdate):
    """Clip the update's gradients, once, after unscaling: each element to ``value``, then their total to ``norm``."""

    traits = Traits(is_opaque=False)

    def __init__(self, norm: float | None = None, value: float | None = None) -> None:
        limits = [limit for limit in (norm, value) if limit is not None]
        if not limits or not all(isinstance(limit, (int, float)) and limit > 0 for limit in limits):
            raise PipelineError("ClipGrad needs a positive norm or value, such as ClipGrad(norm=1.0).")
        self.norm = norm
        self.value = value

    def op(self, parameters: list[Tensor]) -> None:
        """Clip the gradients of ``parameters``."""
        parameters = [parameter for parameter in parameters if parameter.grad is not None]
        if self.value is not None and parameters:
            torch.nn.utils.clip_grad_value_(parameters, self.value)
        if self.norm is not None and parameters:
            torch.nn.utils.clip_grad_norm_(parameters, self.norm)

    def __make_node__(self) -> Node[Any]:
        return PerUpdateNode(self, Role.PRE_STEP)


class GradNorm(PerUpdate):
    """Log the total norm of the update's unscaled gradients, once per update.

    It stands between Backward and Optimize. Inside a PerUpdate it measures the parameters that it gets.
    """

    traits = Traits(is_opaque=False, required_in_checkpoint=False)

    def __init__(self, name: str = "grad_norm") -> None:
        self.name = name

    def forward(self, data: Any) -> Any:
        if self.__node__.updates:
            return super().forward(data)
        self.op(data)
        return data

    def op(self, parameters: list[Tensor]) -> None:
        """Log the norm of the gradients of ``parameters``."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm: Any = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        context().log(self.name, norm.full_tensor() if is_sharded(norm) else norm)

    def __make_node__(self) -> Node[Any]:
        node = PerUpdateNode(self, Role.PRE_STEP)
        node.is_read_only = True
        return node
