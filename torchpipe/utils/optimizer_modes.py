"""Schedule-free optimizers, whose ``train()`` and ``eval()`` swap between training and evaluation weights."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchpipe.utils.gradients import parameters_of


def is_schedule_free(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


@contextlib.contextmanager
def in_eval_mode(training: list[Any]) -> Iterator[None]:
    """Put the optimizers in ``training`` in eval mode during the block. The list is empty meanwhile.

    Switching back causes rounding errors, so each weight that the block did not change is restored exactly.
    """
    optimizers = list(training)
    training.clear()
    parameters = parameters_of(*optimizers)
    trained = _copies(parameters)
    for optimizer in optimizers:
        optimizer.eval()
    evaluated = _copies(parameters)
    try:
        yield
    finally:
        untouched = [torch.equal(now.detach().to(then.device), then) for now, then in zip(parameters, evaluated)]
        for optimizer in optimizers:
            optimizer.train()
        training[:] = optimizers
        for parameter, values, is_untouched in zip(parameters, trained, untouched):
            if is_untouched:
                parameter.detach().copy_(values)


def set_mode_keeping_weights(optimizers: list[Any], mode: str) -> None:
    """Set the optimizers' mode without changing the weights, which are already the weights of that mode."""
    parameters = parameters_of(*optimizers)
    kept = _copies(parameters)
    for optimizer in optimizers:
        getattr(optimizer, mode)()
    for parameter, values in zip(parameters, kept):
        parameter.detach().copy_(values)


def _copies(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.detach().to("cpu", copy=True) for parameter in parameters]
