"""Optimizers that have ``train()`` and ``eval()``. A schedule-free one steps some weights, and is judged by others."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchpipe.utils.modules import parameters_of


def has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


@contextlib.contextmanager
def in_eval_mode(training: list[Any]) -> Iterator[None]:
    """Switch the optimizers in ``training`` for the block, and have that list empty meanwhile.

    Switching back rounds, so each weight that the block left alone gets its bits back.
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
        for parameter, bits, is_untouched in zip(parameters, trained, untouched):
            if is_untouched:
                parameter.detach().copy_(bits)


def switch_without_moving(optimizers: list[Any], mode: str) -> None:
    """Set their mode, for weights that are already those of that mode."""
    parameters = parameters_of(*optimizers)
    kept = _copies(parameters)
    for optimizer in optimizers:
        getattr(optimizer, mode)()
    for parameter, bits in zip(parameters, kept):
        parameter.detach().copy_(bits)


def _copies(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.detach().to("cpu", copy=True) for parameter in parameters]
