"""What a pass switches while it runs: train or eval mode, autograd, and for evaluation the RNG state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core.plan import Plan
from torchpipe.utils import rng_state
from torchpipe.utils.devices import named_roots
from torchpipe.utils.modules import evaluating
from torchpipe.utils.optimizer_modes import has_modes


class Mode:
    """The mode of one Epoch's passes.

    Args:
        plan: The Epoch's chain.
        draws_freely: Evaluation advances the global RNG state, as a plain loop does.

    Attributes:
        generators: The RNG state of an evaluation pass that was interrupted.
    """

    def __init__(self, plan: Plan, draws_freely: bool) -> None:
        self.plan = plan
        self.generators: dict[str, Any] | None = None
        self._draws_freely = draws_freely

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        plan, scope = self.plan, self.plan.scope
        needs_graph = scope.training or plan.trains or any(step.gradient for step in plan.steps)
        with scope.entered(), torch.set_grad_enabled(needs_graph):
            if scope.training:
                self._train()
                yield
            else:
                with self._evaluating():
                    yield

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        numbers = contextlib.nullcontext() if self._draws_freely else self.plan.scope.run.own_rng()
        with numbers, evaluating(self.plan.modules()):
            if self.generators is not None:
                rng_state.set_state(self.generators)
                self.generators = None
            try:
                yield
            except BaseException:
                self.generators = rng_state.get_state()
                raise

    def _train(self) -> None:
        plan = self.plan
        optimized = {parameter for update in plan.updates for parameter in update.parameters()}
        for root in [*named_roots(plan.scope.module).values(), *plan.criteria()]:
            trained: set[Tensor] = {
                p for p in root.parameters() if (p in optimized if plan.trains else p.requires_grad)
            }
            if not trained:
                continue
            left_asleep = _wake(root)
            if not plan.scope.batch:  # a pass that is resumed keeps its modes
                _wake_trained_parts(root, left_asleep, {each for each in trained if each.requires_grad})
        switched = plan.scope.run.optimizers_in_train_mode
        for optimizer in filter(has_modes, (each for update in plan.updates for each in update.optimizers())):
            optimizer.train()  # type: ignore[attr-defined]
            if not any(optimizer is known for known in switched):
                switched.append(optimizer)


def _wake(root: nn.Module) -> set[nn.Module]:
    """Put a module in train mode. Returns the parts that stay in eval mode only because the user left them so."""
    if not root.training:
        root.train()
        return set()
    asleep = [part for part in root.modules() if not part.training]
    overriding = {part for part in root.modules() if type(part).train is not nn.Module.train}
    if not overriding:
        return set(asleep)
    # A new module is in train mode although its train() has never run, and that may be what freezes its BatchNorm.
    root.train()
    woken = {part for part in asleep if part.training}
    flags = {part: part.training and part not in woken for part in root.modules()}
    for part in asleep:
        if part in woken and part in overriding:
            part.train(False)  # it may have work to undo
    for part, training in flags.items():
        part.training = training
    return woken


def _wake_trained_parts(module: nn.Module, asleep: set[nn.Module], trained: set[Tensor]) -> None:
    """Put each part in train mode that is in eval mode while its parameters are trained, as after ``from_pretrained``.

    Frozen parts keep their modes, and so do single dropout and normalization layers.
    """
    if not asleep:
        return
    for part in module.children():
        layers = [layer for layer in part.modules() if not _has_running_statistics(layer)]
        if part in asleep and any(each in trained for layer in layers for each in layer.parameters(recurse=False)):
            flags = {layer: layer.training for frozen in _frozen_parts(part, trained) for layer in frozen.modules()}
            part.train()
            for layer, training in flags.items():
                layer.training = training
        else:
            _wake_trained_parts(part, asleep, trained)


def _has_running_statistics(layer: nn.Module) -> bool:
    return "running_mean" in layer._buffers


def _frozen_parts(module: nn.Module, trained: set[Tensor]) -> Iterator[nn.Module]:
    for part in module.children():
        parameters = list(part.parameters())
        yield from [part] if parameters and trained.isdisjoint(parameters) else _frozen_parts(part, trained)
