"""Mistakes in an update that show only in the gradients, and so are found while it runs."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchpipe.core.node import Node
from torchpipe.core.process_group import Call
from torchpipe.core.update import Update, UpdateNode
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import parameters_of, plain_name


class NoGradient(PipelineError):
    """An optimizer was about to take its first step, and it holds other parameters than the model's."""


def check_gradients(optimize: UpdateNode[Any]) -> None:
    """Before an optimizer's first step, refuse one that was built for another model, or before a layer was replaced."""
    run, held = optimize.scope.run, parameters_of(optimize.subject)
    repair = "Build it from the module that is trained, after any copying or replacing of layers."
    if all(parameter.grad is None for parameter in held):
        raise NoGradient(
            f"None of the parameters of {optimize.op!r} got a gradient.",
            f"The optimizer usually holds another model's parameters. {repair}",
        )
    in_modules, stepped = set(parameters_of(*run.modules)), set(parameters_of(*run.optimizers))
    if not any(each.requires_grad and each.grad is None and each not in in_modules for each in held):
        return
    is_alone = optimize.updates[0].alone  # or else a Backward reaches only the parameters of its own optimizers
    for module in run.modules:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and parameter not in stepped and (parameter.grad is not None or not is_alone):
                raise NoGradient(
                    f"No optimizer holds the parameter {plain_name(module, name)!r}, so it would never learn. "
                    f"The {type(optimize.subject).__name__} holds parameters that are no longer in the model.",
                    f"{repair} To leave a parameter out on purpose, freeze it with requires_grad_(False).",
                )


def refuse_unfinished_gradients(node: Node[Any], update: Update, call: Call, data: Any) -> Any:
    """Call an operator between Backward and Optimize, and raise if it uses gradients that are partial or scaled."""
    accumulates = update.accumulation.length > 1
    if not (accumulates or update.scaling.enabled):
        return call(data)
    with _GradientUse() as use:
        output = call(data)
    if use.touches and (accumulates or not use.unscales):
        state = "only a part of the accumulated ones" if accumulates else "still multiplied by the scaler's factor"
        raise PipelineError(
            f"{node} uses the gradients between Backward and Optimize, where they are {state}.",
            "Write tp.PerUpdate(function), which gets the parameters once their gradients are finished.",
        )
    return output


class _GradientUse(TorchFunctionMode):
    """Notes whether a block reads or sets any ``grad``, and whether it calls a GradScaler's ``unscale_``."""

    touches = unscales = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.touches |= getattr(func, "__self__", None) is Tensor.grad
        self.unscales |= func is torch._amp_foreach_non_finite_check_and_unscale_
        return func(*args, **(kwargs or {}))
