"""Fused kernels for SGD, Adam and AdamW, run on the optimizer's own state and settings.

Tensors and settings are looked up at every step, so nothing can be stale, and the optimizer is never switched to
``fused=True``. Any step that is out of the ordinary is left to ``optimizer.step``.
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

_DTYPES = (torch.float32, torch.float64)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a Python number would be made a tensor once per parameter
_PLAIN = (nn.Parameter, Tensor)
_NO_STATE: dict[str, Any] = {}
# For each group of each optimizer: a test for the layouts that were last found fit. It holds no tensors.
_fit_layouts: WeakKeyDictionary[Optimizer, dict[tuple[int, ...], Callable[..., bool]]] = WeakKeyDictionary()


def fused_step(optimizer: Optimizer) -> bool:
    """Step all groups and return True, or step none and return False."""
    if type(optimizer) not in (SGD, Adam, AdamW) or torch_private.has_step_hooks(optimizer):
        return False
    prepare = _sgd if type(optimizer) is SGD else _adam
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
    torch_private.note_step(optimizer)
    return True


def _columns(optimizer: Optimizer, parameters: list[Tensor], names: tuple[str, ...]) -> list[list[Any]] | None:
    """The gradients, then the state under each name; or None if a fused kernel would get them wrong."""
    states = [optimizer.state.get(parameter, _NO_STATE) for parameter in parameters]
    columns = [[parameter.grad for parameter in parameters], *([state.get(name) for state in states] for name in names)]
    checks, key = _fit_layouts.setdefault(optimizer, {}), (id(parameters[0]), len(parameters), len(names))
    if key in checks and checks[key](*parameters, *itertools.chain(*columns)):
        return columns
    inspected = _inspected_columns(optimizer, parameters, names)
    if inspected is not None:
        checks[key] = torch_private.layout_check([*parameters, *itertools.chain(*inspected)])
    return inspected


def _inspected_columns(
    optimizer: Optimizer, parameters: list[Tensor], names: tuple[str, ...]
) -> list[list[Any]] | None:
    dtype, device = parameters[0].dtype, parameters[0].device
    if dtype not in _DTYPES or device.type not in ("cpu", "cuda"):
        return None
    rows = []
    for parameter in parameters:
        gradient: Any = parameter.grad
        if type(parameter) not in _PLAIN or parameter.dtype is not dtype or parameter.device != device:
            return None
        if gradient.layout is not torch.strided or not _is_dense(parameter):
            return None
        # State is made by the optimizer itself: fused SGD cannot start some momentum buffers later than others.
        state = optimizer.state.get(parameter, {})
        row = [gradient, *map(state.get, names)]
        # The kernels walk all tensors in memory order, and do not check that it is the same order.
        shape, strides = parameter.shape, parameter.stride()
        for column, tensor in enumerate(row):
            if tensor is None or tensor.dtype is not dtype or tensor.shape != shape:
                return None
            if tensor.stride() != strides and not _same_order(tensor, parameter):
                if column == 0:
                    return None
                row[column] = state[names[column - 1]] = torch.empty_like(parameter).copy_(tensor)
        rows.append(row)
    return list(map(list, zip(*rows)))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()


def _same_order(one: Tensor, other: Tensor) -> bool:
    return one.is_cpu and all(a == b for a, b, length in zip(one.stride(), other.stride(), one.shape) if length > 1)


def _sgd(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> Callable[[], None] | None:
    columns = _columns(optimizer, parameters, ("momentum_buffer",) if group["momentum"] else ())
    if columns is None or torch_private.fused_sgd is None or isinstance(group["weight_decay"], Tensor):
        return None
    return functools.partial(
        torch_private.fused_sgd,
        parameters,
        columns[0],
        columns[1] if group["momentum"] else [],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=group["lr"],
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=False,
    )


def _adam(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> Callable[[], None] | None:
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")
    columns = _columns(optimizer, parameters, names)
    kernel = torch_private.fused_adamw if group["decoupled_weight_decay"] else torch_private.fused_adam
    beta1, beta2 = group["betas"]
    if columns is None or kernel is None or isinstance(beta1, Tensor):
        return None
    counts = [optimizer.state[parameter]["step"] for parameter in parameters]

    def step() -> None:
        torch_private.add_to_each(counts, [_ONE] * len(counts) if counts[0].is_cpu else 1)
        kernel(
            parameters,
            *columns[:3],
            columns[3] if group["amsgrad"] else [],
            counts if parameters[0].is_cpu else _mirrored(counts, parameters[0].device),
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )

    return step


def _mirrored(counts: list[Tensor], device: torch.device) -> list[Tensor]:
    """An unfused Adam counts its steps on the host, and the kernel reads them on the device."""
    on_device = functools.cache(lambda count: torch.full((), count, dtype=torch.float32, device=device))
    return [on_device(count.item()) if count.is_cpu else count for count in counts]
