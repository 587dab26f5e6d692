"""Clipping an update's gradients, and logging their norm."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.core.context import context, running_scope
from torchpipe.core.node import Node, Role
from torchpipe.core.traits import Traits
from torchpipe.optim.per_update import PerUpdate, PerUpdateNode
from torchpipe.utils import devices
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import gradients_of, multiply, total_norm, whole_norm
from torchpipe.utils.sharding import local_shard
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import foreach


class ClipGrad(PerUpdate):
    """Clip the update's gradients, once, after unscaling: each element to ``value``, then their total to ``norm``."""

    traits = Traits(is_opaque=False, capturable=True)

    def __init__(self, norm: float | None = None, value: float | None = None) -> None:
        limits = [limit for limit in (norm, value) if limit is not None]
        if not limits or not all(isinstance(limit, (int, float)) and limit > 0 for limit in limits):
            raise PipelineError("ClipGrad needs a positive norm or value, such as ClipGrad(norm=1.0).")
        self.norm = norm
        self.value = value

    def op(self, parameters: list[Tensor]) -> None:
        """Clip the gradients of ``parameters``."""
        if not (gradients := gradients_of(parameters)) or self._clips_on_host(gradients):
            return None
        if any(map(is_sharded, gradients)):
            return self._clip_shards(gradients)
        if self.value is not None:
            torch.nn.utils.clip_grad_value_(parameters, self.value)
        if self.norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, self.norm)

    def _clip_shards(self, gradients: list[Tensor]) -> None:
        """torch's functions refuse a mix of plain tensors and DTensors, and DTensors on different meshes."""
        for shard in () if self.value is None else map(local_shard, gradients):
            shard.clamp_(-self.value, self.value)  # type: ignore[operator]
        if self.norm is not None:
            multiply(gradients, (self.norm / (whole_norm(gradients) + 1e-6)).clamp(max=1.0))

    def _clips_on_host(self, gradients: list[Tensor]) -> bool:
        """On the CPU the norm can be read for nothing. That gives torch's bits, and most often spares the product."""
        node = getattr(self, "__node__", None)
        if node is None or not (node.updates and node.reads_norm):
            return False
        update = node.updates[0]
        norm, update.known_norm = update.known_norm, None
        kinds = {(type(each), each.is_cpu, each.dtype, each.is_sparse) for each in gradients}
        is_plain = kinds == {(Tensor, True, torch.float32, False)} and "cpu" in devices.READ_WITHOUT_SYNC
        if self.value is not None or not is_plain:
            return False
        if norm is None or node.number != update.last_backward + 1:  # an operator between may change the gradients
            norm = total_norm(gradients).item()
        if not math.isfinite(norm):
            return False
        factor = float(np.float32(1) / (np.float32(norm) + np.float32(1e-6)) * np.float32(self.norm))
        if factor < 1:
            foreach("mul_", gradients, factor)
        update.known_norm = norm * min(factor, 1)
        return True

    def __make_node__(self) -> Node[Any]:
        node = PerUpdateNode(self, Role.PRE_STEP)
        node.reads_norm = not node.traits.is_opaque
        return node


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
        scope = running_scope()
        if scope is not None and scope.may_drop_updates:  # an infinite norm is then no cause for a warning
            scope.run.metrics_buffer.warned.add(f"{scope.name}/{self.name}")
        context().log(self.name, whole_norm(gradients_of(parameters)))

    def __make_node__(self) -> Node[Any]:
        node = PerUpdateNode(self, Role.PRE_STEP)
        node.is_read_only = True
        return node
