"""Step SGD, Adam and AdamW with torch's fused kernels, on the optimizer's own state and settings.

Tensors and settings are read at every step, so they cannot go stale. The optimizer is never set to ``fused=True``.
Any unusual case is left to ``optimizer.step``.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from torchpipe.compile import torch_private
from torchpipe.utils.devices import is_dense

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a Python number would become a tensor once per parameter
_NO_STATE: dict[str, Any] = {}
# For each parameter group: a guard for the layouts that last passed `_checked_tensor_lists`. It holds no tensors.
_layout_guards: WeakKeyDictionary[Optimizer, dict[tuple[int, ...], Callable[..., bool]]] = WeakKeyDictionary()


def fused_step(optimizer: Optimizer) -> bool:
    """Step all parameter groups and return True, or step none and return False."""
    if type(optimizer) not in (SGD, Adam, AdamW) or torch_private.has_step_hooks(optimizer):
        return False
    prepare = _prepare_sgd if type(optimizer) is SGD else _prepare_adam
    steps = []
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if parameters:
            step = None if group["differentiable"] else prepare(optimizer, group, parameters)
            if step is None:
                return False
            steps.append(step)
    with torch.no_grad():
        for step in steps:
            step()
    torch_private.mark_stepped(optimizer)
    return True


def _tensor_lists(optimizer: Optimizer, parameters: list[Tensor], names: tuple[str, ...]) -> Any:
    """A list of the gradients, then a list for each state name. None if a fused kernel cannot take these tensors."""
    states = [optimizer.state.get(parameter, _NO_STATE) for parameter in parameters]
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


def _same_order(one: Tensor, other: Tensor) -> bool:
    return one.is_cpu and all(a == b for a, b, size in zip(one.stride(), other.stride(), one.shape) if size > 1)


def _prepare_sgd(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> Callable[[], None] | None:
    kernel = torch_private.fused_kernel("sgd")
    lists = kernel and _tensor_lists(optimizer, parameters, ("momentum_buffer",) if group["momentum"] else ())
    if lists is None or isinstance(group["weight_decay"], Tensor):
        return None
    return functools.partial(
        kernel,
        parameters,
        lists[0],
        lists[1] if group["momentum"] else [],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=False,
    )


def _prepare_adam(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> Callable[[], None] | None:
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")
    kernel = torch_private.fused_kernel("adamw" if group["decoupled_weight_decay"] else "adam")
    lists = kernel and _tensor_lists(optimizer, parameters, names)
    beta1, beta2 = group["betas"]
    if lists is None or isinstance(beta1, Tensor):
        return None
    counts = [optimizer.state[parameter]["step"] for parameter in parameters]

    def step() -> None:
        torch_private.add_to_each(counts, [_ONE] * len(counts) if counts[0].is_cpu else 1)
        kernel(
            parameters,
            *lists[:3],
            lists[3] if group["amsgrad"] else [],
            counts if parameters[0].is_cpu else _counts_on_device(counts, parameters[0].device),
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )

    return step


def _counts_on_device(counts: list[Tensor], device: torch.device) -> list[Tensor]:
    """An unfused Adam counts its steps on the host, and the fused kernel reads them on the device."""
    on_device = functools.cache(lambda count: torch.full((), count, dtype=torch.float32, device=device))
    return [on_device(count.item()) if count.is_cpu else count for count in counts]
