"""Step SGD, Adam and AdamW with torch's fused kernels, on the optimizer's own state and settings.

Tensors and settings are read at every step, so they cannot go stale. The optimizer is never set to ``fused=True``.
Any unusual case is left to ``optimizer.step``.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from torchpipe.compile import optimizer_formulas as formulas
from torchpipe.compile import torch_private
from torchpipe.core.context import Scope
from torchpipe.utils.devices import is_dense
from torchpipe.utils.torch_private import foreach, mark_stepped, without_grad

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a Python number would become a tensor once per parameter
_NO_STATE: dict[str, Any] = {}
# For each parameter group: a guard for the layouts that last passed `_checked_tensor_lists`. It holds no tensors.
_layout_guards: WeakKeyDictionary[Optimizer, dict[tuple[int, ...], Callable[..., bool]]] = WeakKeyDictionary()


_MOST_CHANGES = 2  # of the settings that a fused kernel takes as constants, each of which costs a new CUDA graph

_Step = Callable[[Tensor | None], None]


class FusedOptimizer:
    """Steps one Optimize's optimizer.

    Attributes:
        changes: How often a setting other than the learning rate has changed, as momentum does under OneCycleLR.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.changes = 0
        self._settings: list[Any] = []

    def prepare(self, optimizer: Optimizer) -> _Step | None:
        """The function that steps all groups unless its ``found_inf`` flag is set. None for an unusual optimizer."""
        if type(optimizer) not in (SGD, Adam, AdamW) or torch_private.has_step_hooks(optimizer):
            return None
        prepare = _prepare_sgd if type(optimizer) is SGD else _prepare_adam
        calls = []
        for group in optimizer.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                call = None if group["differentiable"] else prepare(optimizer, group, parameters)
                if call is None or any(isinstance(each, Tensor) for each in call.settings):
                    return None
                calls.append((call, group["lr"]))
        return functools.partial(without_grad, self._step, optimizer, calls)

    def _step(self, optimizer: Optimizer, calls: list[tuple["_Call", Any]], found_inf: Tensor | None) -> None:
        scope = self._scope
        if scope.queue is not None:
            settings = [call.settings for call, _ in calls]
            self.changes += bool(self._settings) and settings != self._settings
            self._settings = settings
        for call, lr in calls:
            # A scheduler fills a tensor in place, before the queue has run.
            inputs, numbers = ([lr.clone()], []) if isinstance(lr, Tensor) and not lr.is_cpu else ([], [float(lr)])
            arguments = *call.tensors, call.options, found_inf
            if self.changes > _MOST_CHANGES:
                scope.launch(call.formula, *arguments, inputs=inputs, numbers=[*numbers, *call.settings])
            else:
                scope.launch(call.kernel, *arguments, call.settings, inputs=inputs, numbers=numbers)
        mark_stepped(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"changes": self.changes, "settings": list(self._settings)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.changes, self._settings = state["changes"], list(map(tuple, state["settings"]))


class _Call(NamedTuple):
    """The step of one parameter group: as a fused kernel, and as a formula that takes its settings as tensors."""

    kernel: Callable[..., None]
    formula: Callable[..., None]
    tensors: tuple[list[Tensor], ...]
    options: tuple[bool, ...]
    settings: tuple[Any, ...]


def _tensor_lists(optimizer: Optimizer, parameters: list[Tensor], states: list[Any], names: tuple[str, ...]) -> Any:
    """A list of the gradients, then a list for each state name. None if a fused kernel cannot take these tensors."""
    lists = [[parameter.grad for parameter in parameters], *([state.get(name) for state in states] for name in names)]
    guards, key = _layout_guards.setdefault(optimizer, {}), (id(parameters[0]), len(parameters), len(names))
    if key in guards and guards[key](*parameters, *itertools.chain(*lists)):
        return lists
    checked = _checked_tensor_lists(parameters, states, names)
    if checked is not None:
        guards[key] = torch_private.layout_guard([*parameters, *itertools.chain(*checked)])
    return checked


def _checked_tensor_lists(parameters: list[Tensor], states: list[dict[str, Any]], names: tuple[str, ...]) -> Any:
    """The slow path of ``_tensor_lists``: check each tensor, and give state tensors their parameter's layout."""
    dtype, device = parameters[0].dtype, parameters[0].device
    if dtype not in (torch.float32, torch.float64) or device.type not in ("cpu", "cuda"):
        return None
    rows = []
    for parameter, state in zip(parameters, states):
        gradient: Any = parameter.grad
        if type(parameter) not in (nn.Parameter, Tensor) or parameter.dtype is not dtype or parameter.device != device:
            return None
        if gradient.layout is not torch.strided or not is_dense(parameter):
            return None
        row = [gradient, *map(state.get, names)]
        for column, tensor in enumerate(row):
            # The optimizer creates missing state: fused SGD cannot start some momentum buffers later than others.
            if tensor is None or tensor.dtype is not dtype or tensor.shape != parameter.shape:
                return None
            # The kernels read all tensors in memory order, and do not check that their orders agree.
            if tensor.stride() != parameter.stride() and not _same_order(tensor, parameter):
                if column == 0:
                    return None
                row[column] = state[names[column - 1]] = torch.empty_like(parameter).copy_(tensor)
        rows.append(row)
    return list(map(list, zip(*rows)))


def _states(optimizer: Optimizer, parameters: list[Tensor]) -> list[Any]:
    return [optimizer.state.get(parameter, _NO_STATE) for parameter in parameters]


def _same_order(one: Tensor, other: Tensor) -> bool:
    return one.is_cpu and all(a == b for a, b, size in zip(one.stride(), other.stride(), one.shape) if size > 1)


def _prepare_sgd(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> _Call | None:
    names = ("momentum_buffer",) if group["momentum"] else ()
    lists = torch_private.fused_kernel("sgd") and _tensor_lists(
        optimizer, parameters, _states(optimizer, parameters), names
    )
    if lists is None:
        return None
    tensors = parameters, lists[0], lists[1] if names else []
    settings = group["weight_decay"], group["momentum"], group["dampening"]
    return _Call(_fused_sgd, formulas.sgd, tensors, (group["nesterov"], group["maximize"]), settings)


def _fused_sgd(*arguments: Any) -> None:
    *tensors, (nesterov, maximize), found_inf, (weight_decay, momentum, dampening), lr = arguments
    torch_private.fused_kernel("sgd")(
        *tensors,
        lr=_kernels_rate(lr),
        weight_decay=weight_decay,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov,
        maximize=maximize,
        is_first_step=False,
        found_inf=found_inf,
    )


def _prepare_adam(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> _Call | None:
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")
    is_decoupled = group["decoupled_weight_decay"]
    kernel = torch_private.fused_kernel("adamw" if is_decoupled else "adam")
    lists = kernel and _tensor_lists(optimizer, parameters, states := _states(optimizer, parameters), names)
    if lists is None:
        return None
    if not parameters[0].is_cpu:  # an unfused Adam counts its steps on the host, and works with either
        for state in (state for state in states if state["step"].is_cpu):
            state["step"] = state["step"].to(parameters[0].device, torch.float32)
    tensors = parameters, *lists[:3], lists[3] if group["amsgrad"] else [], [state["step"] for state in states]
    settings = group["weight_decay"], *group["betas"], group["eps"]
    return _Call(_fused_adam, formulas.adam, tensors, (is_decoupled, group["maximize"]), settings)


def _fused_adam(*arguments: Any) -> None:
    *tensors, (is_decoupled, maximize), found_inf, (weight_decay, beta1, beta2, eps), lr = arguments
    counts = tensors[-1]
    if found_inf is not None:
        foreach("add_", counts, 1 - found_inf, alpha=1)
    else:
        foreach("add_", counts, [_ONE] * len(counts) if counts[0].is_cpu else 1)
    torch_private.fused_kernel("adamw" if is_decoupled else "adam")(
        *tensors,
        lr=_kernels_rate(lr),
        weight_decay=weight_decay,
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        amsgrad=bool(tensors[4]),
        maximize=maximize,
        found_inf=found_inf,
    )


def _kernels_rate(lr: Any) -> Any:
    """CUDA's kernels read a tensor as float32."""
    return lr.float() if isinstance(lr, Tensor) and lr.is_cuda else lr
