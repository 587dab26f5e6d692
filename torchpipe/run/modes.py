"""What a pass switches while it runs: train or eval mode, autograd, and for evaluation the random generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchpipe.base import generators
from torchpipe.base.devices import named_roots
from torchpipe.base.errors import warn
from torchpipe.base.modules import evaluating
from torchpipe.core.plan import Plan
from torchpipe.run.signals import Interrupted

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Mode:
    """The mode of one Epoch's passes.

    Attributes:
        generators: Where an evaluation pass had got with its random numbers when it was interrupted.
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
            except Interrupted:
                self.generators = generators.get_state()
                raise

    def _train(self) -> None:
        plan = self.plan
        optimized = {parameter for update in plan.updates for parameter in update.parameters()}
        for root in [*named_roots(plan.scope.module).values(), *plan.criteria()]:
            if not any(p in optimized if plan.trains else p.requires_grad for p in root.parameters()):
                continue
            if not root.training:
                root.train()
            asleep = [n for n, m in root.named_modules() if isinstance(m, _DROPOUTS) and m.p and not m.training]
            if asleep and not self._warned:
                self._warned = True
                warn(
                    f"The Dropout {asleep[0]!r} is in eval mode inside a module that {plan.scope.name!r} trains, and "
                    "stays so. If you did not freeze it on purpose, call module.train() before the run."
                )
