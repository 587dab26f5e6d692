"""Mistakes in an update that show only in the gradients, and so are found while it runs."""

import functools
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchpipe.core.node import Node, with_inside
from torchpipe.core.protocols import Call
from torchpipe.core.update import Update, UpdateNode, is_update_node
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import plain_name
from torchpipe.utils.torch_private import all_keywords, is_unscale_kernel


class NoGradient(PipelineError):
    """An optimizer that was about to take its first step holds other parameters than the model's."""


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
    is_alone = optimize.updates[
        0
    ].is_only_update  # or else a Backward reaches only the parameters of its own optimizers
    for module in run.modules:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and parameter not in stepped and (parameter.grad is not None or not is_alone):
                raise NoGradient(
                    f"No optimizer holds the parameter {plain_name(module, name)!r}, so it would never learn. "
                    f"The {type(optimize.subject).__name__} holds parameters that are no longer in the model.",
                    f"{repair} To leave a parameter out on purpose, freeze it with requires_grad_(False).",
                )


def guard_unfinished_gradients(optimize: UpdateNode[Any]) -> None:
    """Make each opaque operator between Backward and Optimize raise if it uses partial or scaled gradients."""
    update = optimize.updates[0]
    for node in with_inside(optimize.segment.nodes[: optimize.index]):
        is_between = node.number > update.last_backward and not is_update_node(node) and not node.is_reduced
        if is_between and node.traits.is_opaque and not node.branches:
            node.wrappers.append(lambda call, node=node: functools.partial(_call_guarded, node, update, call))  # type: ignore[misc]


def _call_guarded(node: Node[Any], update: Update, call: Call, data: Any) -> Any:
    accumulates = update.accumulation.length > 1
    if not (accumulates or update.scaling.is_enabled):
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
    """Records whether a block reads or sets any ``grad``, and whether it calls a GradScaler's ``unscale_``."""

    touches = unscales = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.touches |= getattr(func, "__self__", None) is Tensor.grad
        self.unscales |= is_unscale_kernel(func)
        return func(*args, **all_keywords(func, kwargs))
