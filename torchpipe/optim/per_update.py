"""Acting once per update."""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import Node
from torchpipe.core.operation import Operand, as_operator
from torchpipe.core.stateful import Stateful, StatefulNode
from torchpipe.core.update import Role, UpdateNode
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import parameters_of
from torchpipe.utils.user_code import is_built_in


class PerUpdate(Stateful):
    """Give ``op`` a list of parameters once per update, under ``no_grad``, and pass the input on.

    Between Backward and Optimize they are those of the optimizers ahead, with finished and unscaled gradients. After
    Optimize they are those just stepped, on real steps only. Both include a short last window. Counters inside count
    updates, and all processes draw the same random numbers there.

    A subclass may write ``op(self, parameters)`` as a method instead, and has the state of any :class:`Stateful`.
    It may set ``works_on`` to ``"gradients"`` or ``"weights"``, and is then refused on the other side of Optimize.

    Example::

        def clamp(parameters):
            for parameter in parameters:
                parameter.clamp_(-0.01, 0.01)

        learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, accumulate=4) ** tp.PerUpdate(clamp)
    """

    __node__: "PerUpdateNode[Any]"
    op: Callable[..., Any]
    works_on: Literal["gradients", "weights"] | None = None

    def __init__(self, op: Operand | None = None) -> None:
        if op is not None:
            self.op = as_operator(op)

    def forward(self, data: Any) -> Any:
        self.__node__.act()
        return data

    def __make_node__(self) -> Node[Any]:
        return PerUpdateNode(self)


P = TypeVar("P", bound=PerUpdate)


class PerUpdateNode(StatefulNode[P], UpdateNode[P]):
    """A built-in operator passes a ``role``, since it is wrong on the other side of Optimize."""

    conditional = False
    gathers_branches = True

    def __init__(self, op: P, role: Role | None = None) -> None:
        super().__init__(op)
        self.role = role or Role.FOLLOW
        self.by_position = self.saves_all = self.keeps_state = role is None
        self._ordered: tuple[list[Tensor], list[Tensor]] = [], []
        # Sharing the generators costs a message, and no built-in operator draws.
        self._may_draw = not is_built_in(getattr(type(op), "op", None))

    def check(self) -> None:
        if not hasattr(self.op, "op"):
            raise PipelineError(
                f"{self} has nothing to give the parameters to.",
                "Write tp.PerUpdate(op), or in a subclass a method op(self, parameters).",
            )
        if self.op.works_on == "gradients" and self.role is Role.FOLLOW:
            raise PipelineError(f"{self} works on finished gradients.", "Move it between Backward and Optimize.")
        if self.op.works_on == "weights" and self.role is Role.GRADIENTS:
            raise PipelineError(f"{self} follows an optimizer's step, but stands before it.", "Move it after Optimize.")
        self.uses_collectives = self._may_draw and not self.is_reduced

    def start(self) -> None:
        super().start()
        # Pruning reorders a model's parameters. A run that was resumed after it must still have this order.
        self._first_order = parameters_of(*self.scope.run.modules)

    def expect(self, frequency: Frequency) -> Frequency:
        leaving = super().expect(frequency)
        if self._has_own_gate and not frequency.sometimes:
            self.frequency = Frequency(frequency.unit, n=math.lcm(frequency.n, self.updates[0].accumulation.length))
        elif self._has_own_gate:
            self.frequency = self.frequency.conditional()
        return leaving

    @property
    def _has_own_gate(self) -> bool:
        """As in ``Every(100, GradNorm())``, where it acts only if the branch runs on a batch that ends a window."""
        return bool(self.updates) and self.condition is not self.updates[0].condition

    def parameters(self) -> list[Tensor] | None:
        """What ``op`` gets now. None if this batch makes no step."""
        if not self.updates:
            return parameters_of(self.subject)
        update = self.updates[0]
        if self.role is Role.GRADIENTS:
            return self._in_model_order(update.true_gradients(after=self.number)) if update.due else None
        stepped = [optimize.subject for optimize in self.follows if optimize in update.stepped]
        return self._in_model_order(parameters_of(*stepped)) if stepped else None

    def _in_model_order(self, parameters: list[Tensor]) -> list[Tensor]:
        """As a hand-written loop has them. In the order of the groups, a sum of norms would round differently."""
        given, ordered = self._ordered
        if len(given) != len(parameters) or not all(map(operator.is_, given, parameters)):
            known = dict.fromkeys([*self._first_order, *parameters_of(*self.scope.run.modules)])
            ranks = {parameter: rank for rank, parameter in enumerate(known)}
            ordered = sorted(parameters, key=lambda parameter: ranks.get(parameter, len(ranks)))
            self._ordered = parameters, ordered
        return list(ordered)

    def act(self) -> None:
        scope = self.scope
        parameters = self.parameters()
        if parameters is None or (self.uses_collectives and scope.in_batch and not self.all_here()):
            return
        had_diverged = scope.run.diverged
        with torch.no_grad(), scope.process_group.same_draws() if self._may_draw else contextlib.nullcontext():
            scope.on_result(self.live.op, parameters)
        if scope.run.diverged and not had_diverged and self.updates:
            self.updates[0].due = False  # keep these gradients away from the weights

    def mean_over_ranks(self, number: float) -> float | None:
        return number
