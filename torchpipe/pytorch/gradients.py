"""Operators that clear, make, clip and measure gradients."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.core.context import context
from torchpipe.core.errors import PipelineError, whole_number
from torchpipe.core.nested import detach
from torchpipe.core.operation import SKIP, Operation, spell
from torchpipe.core.state import is_sharded
from torchpipe.core.update import Member, parameters_of


def checked_scaler(owner: str, scaler: Any) -> Any:
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise PipelineError(f"{owner} got {spell(scaler)} as its scaler. Give a torch.amp.GradScaler, or leave it out.")
    return scaler


class ZeroGrad(Member):
    """Clear the gradients of a module or an optimizer, once per update. It stands before Backward or after Optimize."""

    _role = "zero"

    def __init__(self, obj: torch.nn.Module | torch.optim.Optimizer, accumulate: int = 1) -> None:
        if not hasattr(obj, "zero_grad") or isinstance(obj, type):
            raise PipelineError(f"ZeroGrad needs a module or an optimizer, not {spell(obj)}.")
        self.obj = self._subject = obj
        self.accumulate = whole_number("accumulate", accumulate)

    def _clear(self) -> None:  # compile=True replaces it
        self.obj.zero_grad()

    def forward(self, data: Any) -> Any:
        waiting = [update for update in self._updates if update.open]
        if not waiting:
            self._clear()
        elif len(waiting) < len(self._updates):
            spared = {parameter for update in waiting for parameter in update.parameters()}
            for parameter in parameters_of(self.obj):
                if parameter not in spared:
                    parameter.grad = None
        return data

    def _handed(self) -> dict[str, Any]:
        return {}  # it changes no state; whoever does names the object


class Backward(Member):
    """Backpropagate the loss, weighted by its batch's share of the window.

    Returns the loss divided by this operator's own ``accumulate``, never multiplied by the scaler's factor.

    Args:
        scaler: A ``torch.amp.GradScaler`` for the whole update.
        accumulate: How many micro-batches make one update.
        gradient: Passed to ``Tensor.backward``, for a loss that is not a scalar.
    """

    _role = "backward"
    _meets = True
    _adds = False  # the loss is a sum, not a mean
    _keeps_graph = False  # a later Backward needs the same graph

    def __init__(self, scaler: Any = None, accumulate: int = 1, gradient: Tensor | None = None) -> None:
        self.scaler = checked_scaler("Backward", scaler)
        self.accumulate = whole_number("accumulate", accumulate)
        self.gradient = gradient
        self._passes_input = self.accumulate == 1

    def forward(self, data: Any) -> Any:
        update = self._updates[0]
        if not update.enter(self._at):
            return SKIP
        update.differentiate(self, data)
        return data if self.accumulate == 1 else data / self.accumulate


class ClipGrad(Member):
    """Clip the update's gradients, once, after unscaling: each element to ``value``, then their total to ``norm``."""

    _role = "gradient"

    def __init__(self, norm: float | None = None, value: float | None = None) -> None:
        limits = [limit for limit in (norm, value) if limit is not None]
        if not limits or not all(isinstance(limit, (int, float)) and limit > 0 for limit in limits):
            raise PipelineError("ClipGrad needs a positive norm or value, such as ClipGrad(norm=1.0).")
        self.norm, self.value = norm, value

    def forward(self, data: Any) -> Any:
        update = self._updates[0]
        if update.due:
            parameters = [p for p in update.unscale(self._at.number) if p.grad is not None]
            if self.value is not None and parameters:
                torch.nn.utils.clip_grad_value_(parameters, self.value)
            if self.norm is not None and parameters:
                torch.nn.utils.clip_grad_norm_(parameters, self.norm)
        return data


class GradNorm(Member):
    """Log the total norm of the update's true gradients, once per update. It stands between Backward and Optimize."""

    _role = "gradient"
    _recorded = False
    _only_looks = True

    def __init__(self, name: str = "grad_norm") -> None:
        self.name = name

    def forward(self, data: Any) -> Any:
        update = self._updates[0]
        if update.due:
            gradients = [p.grad for p in update.unscale(self._at.number) if p.grad is not None]
            norm: Any = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
            with context()._on_result():
                context().log(self.name, norm.full_tensor() if is_sharded(norm) else norm)
        return data


class Detach(Operation):
    """Detach every tensor, in any nesting, from its graph."""

    _role = "detach"
    _recorded = False

    def forward(self, data: Any) -> Any:
        return detach(data)
