"""What a pass switches while it runs: train or eval mode, autograd, and for evaluation the RNG state."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.core.plan import Plan
from torchpipe.state.rollback import Rollback
from torchpipe.utils import rng_state
from torchpipe.utils.devices import named_roots
from torchpipe.utils.modules import evaluating
from torchpipe.utils.optimizer_modes import is_schedule_free
from torchpipe.utils.torch_private import own_buffers


class Mode:
    """The mode of one Epoch's passes.

    Args:
        plan: The Epoch's chain.
        draws_freely: Evaluation advances the global RNG state, as a plain loop does.

    Attributes:
        rng_states: The RNG state of an evaluation pass that was interrupted.
        generators: The generators that the trained models hold.
    """

    def __init__(self, plan: Plan, draws_freely: bool) -> None:
        self.plan = plan
        self.rng_states: dict[str, Any] | None = None
        self.generators: list[Any] = []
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
        run, modules = self.plan.scope.run, self.plan.modules()
        numbers = contextlib.nullcontext() if self._draws_freely else run.own_rng()
        with numbers, evaluating(modules), Rollback() as rollback:
            rollback.snapshot(*self.generators)
            for generator in self.generators:
                _branch(generator, run.evaluations)
            trained = (module for plan in run.plans if plan.trains and run.step for module in plan.modules())
            for layer in dict.fromkeys(layer for module in trained for layer in module.modules()):
                if (switch := dict(own_buffers(layer).items()).get("observer_enabled")) is not None:
                    rollback.snapshot(switch)  # a fake quantizer observes in eval mode too
                    switch.zero_()
            if self.rng_states is not None:
                rng_state.set_state(self.rng_states)
                for generator, state in zip(self.generators, self.rng_states.get("held", ())):
                    rng_state.set_state_of(generator, state)
                self.rng_states = None
            try:
                yield
            except BaseException:
                self.rng_states = rng_state.get_state() | {"held": list(map(rng_state.state_of, self.generators))}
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
            left_in_eval = _to_train_mode(root)
            if not plan.scope.batch:  # a pass that is resumed keeps its modes
                _trained_submodules_to_train_mode(root, left_in_eval, {each for each in trained if each.requires_grad})
        switched = plan.scope.run.optimizers_in_train_mode
        for optimizer in filter(is_schedule_free, (each for update in plan.updates for each in update.optimizers())):
            optimizer.train()  # type: ignore[attr-defined]
            if not any(optimizer is known for known in switched):
                switched.append(optimizer)


def _branch(generator: Any, number: int) -> None:
    """Reseed a generator from its present state. Each ``number`` gives other random numbers."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(zlib.crc32(generator.get_state().numpy().data, number))
        return
    seed = zlib.crc32(repr(rng_state.state_of(generator)).encode(), number)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _to_train_mode(root: nn.Module) -> set[nn.Module]:
    """Put a module in train mode. Returns the submodules that stay in eval mode only because the user left them so."""
    if not root.training:
        root.train()
        return set()
    in_eval = [part for part in root.modules() if not part.training]
    overriding = {part for part in root.modules() if type(part).train is not nn.Module.train}
    if not overriding:
        return set(in_eval)
    # A new module is in train mode although its train() has never run, and that may be what freezes its BatchNorm.
    root.train()
    switched_on = {part for part in in_eval if part.training}
    flags = {part: part.training and part not in switched_on for part in root.modules()}
    for part in in_eval:
        if part in switched_on and part in overriding:
            part.train(False)  # its override of train() may have work to undo
    for part, training in flags.items():
        part.training = training
    return switched_on


def _trained_submodules_to_train_mode(module: nn.Module, in_eval: set[nn.Module], trained: set[Tensor]) -> None:
    """Put each part in train mode that is in eval mode while its parameters are trained, as after ``from_pretrained``.

    Frozen parts keep their modes, and so do single dropout and normalization layers.
    """
    if not in_eval:
        return
    for part in module.children():
        layers = [layer for layer in part.modules() if not _has_running_statistics(layer)]
        if part in in_eval and any(each in trained for layer in layers for each in layer.parameters(recurse=False)):
            flags = {layer: layer.training for frozen in _frozen_parts(part, trained) for layer in frozen.modules()}
            part.train()
            for layer, training in flags.items():
                layer.training = training
        else:
            _trained_submodules_to_train_mode(part, in_eval, trained)


def _has_running_statistics(layer: nn.Module) -> bool:
    return "running_mean" in own_buffers(layer)


def _frozen_parts(module: nn.Module, trained: set[Tensor]) -> Iterator[nn.Module]:
    for part in module.children():
        parameters = list(part.parameters())
        yield from [part] if parameters and trained.isdisjoint(parameters) else _frozen_parts(part, trained)
