"""SGD and Adam with all their settings in tensors. torch's fused kernels take only the learning rate so.

A step that ``found_inf`` holds back is a step with neutral settings, on gradients of 0.
"""

from typing import Any

import torch
from torch import Tensor

from torchpipe.utils.torch_private import foreach


def _inputs(
    parameters: list[Tensor], gradients: list[Tensor], maximize: bool, found_inf: Tensor | None, *numbers: Any
) -> tuple[Any, ...]:
    """A copy of the gradients, 1 or 0 for whether the step is taken, and the numbers in the parameters' dtype."""
    like = parameters[0]
    is_taken = torch.ones((), dtype=torch.bool, device=like.device) if found_inf is None else found_inf == 0
    gradients = [gradient.where(is_taken, 0) for gradient in gradients]
    if maximize:
        foreach("neg_", gradients)
    wide = [torch.as_tensor(each, dtype=torch.float64, device=like.device).reshape(()) for each in numbers]
    return gradients, is_taken.double(), *wide


def _times(tensors: list[Tensor], factor: Tensor) -> Any:
    return foreach("mul", tensors, factor.to(tensors[0].dtype))


def _scale(tensors: list[Tensor], factor: Tensor) -> None:
    foreach("mul_", tensors, factor.to(tensors[0].dtype))


def sgd(
    parameters: list[Tensor],
    gradients: list[Tensor],
    buffers: list[Tensor],
    options: tuple[bool, ...],
    found_inf: Tensor | None,
    *numbers: Any,
) -> None:
    nesterov, maximize = options
    steps, taken, lr, weight_decay, momentum, dampening = _inputs(parameters, gradients, maximize, found_inf, *numbers)
    foreach("add_", steps, _times(parameters, weight_decay))
    if buffers:
        _scale(buffers, 1 - taken * (1 - momentum))
        foreach("add_", buffers, _times(steps, taken * (1 - dampening)))
        steps = foreach("add", steps, _times(buffers, momentum)) if nesterov else buffers
    foreach("sub_", parameters, _times(steps, taken * lr))


def adam(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    counts: list[Tensor],
    options: tuple[bool, ...],
    found_inf: Tensor | None,
    *numbers: Any,
) -> None:
    is_decoupled, maximize = options
    gradients, taken, lr, weight_decay, beta1, beta2, eps = _inputs(
        parameters, gradients, maximize, found_inf, *numbers
    )
    dtype = parameters[0].dtype
    foreach("add_", counts, taken.to(counts[0].dtype), alpha=1)
    if is_decoupled:
        _scale(parameters, 1 - taken * lr * weight_decay)
    else:
        foreach("add_", gradients, _times(parameters, weight_decay))
    for moments, beta, values in ((means, beta1, gradients), (squares, beta2, foreach("mul", gradients, gradients))):
        _scale(moments, 1 - taken * (1 - beta))
        _scale(values, taken * (1 - beta))
        foreach("add_", moments, values)
    del gradients, values
    if largest_squares:
        foreach("maximum_", largest_squares, squares)
    steps = torch.stack(counts).double()
    divisors = foreach("sqrt", largest_squares or squares)
    foreach("div_", divisors, (1 - beta2**steps).sqrt().to(dtype).unbind())
    foreach("add_", divisors, eps.to(dtype), alpha=1)
    foreach("reciprocal_", divisors)
    foreach("mul_", divisors, (taken * lr / (1 - beta1**steps)).to(dtype).unbind())
    foreach("addcmul_", parameters, means, divisors, -1)
