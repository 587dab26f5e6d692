"""What a pass switches while it runs: train or eval mode, autograd, and for evaluation the random generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.base import generators
from torchpipe.base.devices import named_roots
from torchpipe.base.errors import warn
from torchpipe.base.modules import evaluating
from torchpipe.base.optimizer_modes import has_modes
from torchpipe.core.plan import Plan

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Mode:
    """The mode of one Epoch's passes.

    Attributes:
        generators: Where an evaluation pass had got with its random numbers when it broke off.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.generators: dict[str, Any] | None = None
        self._warned = False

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
        with generators.preserved(), evaluating(self.plan.modules()):
            if self.generators is not None:
                generators.set_state(self.generators)
                self.generators = None
            try:
                yield
            except BaseException:
                self.generators = generators.get_state()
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
            if not self._warned and (doubt := next(_doubts(root, left_asleep, trained, plan.scope.name), None)):
                self._warned = True
                warn(f"{doubt} If you did not freeze it on purpose, call module.train() before the run.")
        switched = plan.scope.run.switched_optimizers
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


def _doubts(root: nn.Module, asleep: set[nn.Module], trained: set[Tensor], epoch: str) -> Iterator[str]:
    frozen: set[nn.Module] = set()
    for name, part in root.named_modules():
        if part not in asleep or part in frozen:
            continue
        layers = [layer for layer in part.modules() if "norm" not in type(layer).__name__.lower()]
        if any(p.requires_grad and p in trained for layer in layers for p in layer.parameters(recurse=False)):
            yield (
                f"The part {name!r} ({type(part).__name__}) is in eval mode although {epoch!r} trains parameters in "
                "it, and stays so. Its dropout is off, and so is any activation checkpointing, which costs memory."
            )
        elif isinstance(part, _DROPOUTS) and part.p:
            yield f"The Dropout {name!r} is in eval mode inside a module that {epoch!r} trains, and stays so."
        elif next(part.parameters(), None) is not None:
            frozen.update(part.modules())
