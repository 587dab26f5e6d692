"""A Step whose trace breaks, as at a branch on a tensor's value. The stretches between the breaks are compiled.

This is ``torch.compile`` with graph breaks and ordinary autograd, under torchpipe's guards and its comparison.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.ops.steps import StepNode

TWICE = "it differentiates a part of its forward twice, and its trace breaks before that"


def forward(step: StepNode, data: Any) -> Any:
    """The function that is traced."""
    return step.run_in_modes(data)


def watch_for_second_derivative(outputs: Sequence[Any], on_found: Callable[[], None]) -> None:
    """A compiled stretch cannot be differentiated twice, which shows only when its gradient is asked for."""

    def look(_: Any) -> None:
        if torch.is_grad_enabled():
            on_found()

    for node in {output.grad_fn for output in outputs if isinstance(output, Tensor)}:
        if node is not None:
            node.register_prehook(look)
