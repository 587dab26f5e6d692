"""Running an operator once per optimizer step, on the parameters."""

import contextlib
import math
import operator
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import Node, Role, barrier
from torchpipe.core.operation import Operand, as_operator
from torchpipe.core.stateful import Stateful, StatefulNode
from torchpipe.core.traits import Traits, overridden_methods
from torchpipe.core.update import UpdateNode
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import parameters_of


class PerUpdate(Stateful):
    """Give ``op`` a list of parameters once per update, under ``no_grad``, and pass the input on.

    Between Backward and Optimize, ``op`` gets the parameters of the optimizers that are about to step, with finished
    and unscaled gradients. After Optimize it gets the parameters that were just stepped, unless a scaler dropped the
    step. Both hold for a short last accumulation too. An ``Every`` inside counts updates, and all processes draw the
    same random numbers there.

    A subclass may write ``op(self, parameters)`` as a method instead, and has the state of any :class:`Stateful`.
    It may set ``works_on`` to ``"gradients"`` or ``"weights"``, and is then refused on the other side of Optimize.

    Example::

        def clamp(parameters):
            for parameter in parameters:
                parameter.clamp_(-0.01, 0.01)

        learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, accumulate=4) ** tp.PerUpdate(clamp)
    """

    __node__: "PerUpdateNode[Any]"
    traits = Traits(is_opaque=False)
    op: Any = None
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
    """With a ``role``, the operator is refused on the other side of Optimize. Without one, its position decides."""

    def __init__(self, op: P, role: Role | None = None) -> None:
        super().__init__(op, conditional=False, reduces_branch_input=True, keeps_state=role is None)
        self.role = role or Role.POST_STEP
        self.by_position = self.saves_all = role is None
        self._ordered: tuple[list[Tensor], list[Tensor]] = [], []
        # Sharing the RNG state costs a message, and ClipGrad, GradNorm and EMA draw no random numbers.
        self._may_draw = role is None or "op" in overridden_methods(op)

    def check(self) -> None:
        if self.op.op is None:
            raise PipelineError(
                f"{self} has nothing to give the parameters to.",
                "Write tp.PerUpdate(op), or in a subclass a method op(self, parameters).",
            )
        if self.op.works_on == "gradients" and self.role is Role.POST_STEP:
            raise PipelineError(f"{self} works on finished gradients.", "Move it between Backward and Optimize.")
        if self.op.works_on == "weights" and self.role is Role.PRE_STEP:
            raise PipelineError(f"{self} follows an optimizer's step, but stands before it.", "Move it after Optimize.")
        self.traits = self.traits.replace(uses_collectives=self._may_draw and not self.is_reduced)

    def infer(self, frequency: Frequency) -> Frequency:
        leaving = super().infer(frequency)
        # In Every(100, GradNorm()), it acts only if the branch runs on a batch that ends an accumulation.
        if self.updates and self.condition is not self.updates[0].condition:
            n = math.lcm(frequency.n, self.updates[0].accumulation.length)
            self.frequency = self.frequency.conditional() if frequency.sometimes else Frequency(frequency.unit, n=n)
        return leaving

    def start(self) -> None:
        super().start()
        if not self.is_started:
            # Pruning reorders a model's parameters. A run that is resumed after pruning must still have this order.
            self._first_order = parameters_of(*self.scope.run.modules)

    def act(self) -> None:
        scope = self.scope
        parameters = self._parameters()
        if parameters is None or (self.traits.uses_collectives and scope.in_batch and not barrier(self)):
            return
        had_diverged = scope.run.diverged
        with torch.no_grad(), scope.process_group.shared_rng() if self._may_draw else contextlib.nullcontext():
            scope.call_on_result(self.live.op, parameters)
        if scope.run.diverged and not had_diverged and self.updates:
            self.updates[0].is_due = False  # keep these gradients away from the weights

    def _parameters(self) -> list[Tensor] | None:
        """The parameters that ``op`` gets now. None if this batch makes no step."""
        if not self.updates:
            return parameters_of(self.subject)
        update = self.updates[0]
        if self.role is Role.PRE_STEP:
            return self._in_model_order(update.unscale_gradients(after=self.number)) if update.is_due else None
        stepped = [optimize.subject for optimize in self.follows if optimize in update.stepped]
        return self._in_model_order(parameters_of(*stepped)) if stepped else None

    def _in_model_order(self, parameters: list[Tensor]) -> list[Tensor]:
        """The order of ``model.parameters()``. In the order of the groups, a sum of norms would round differently."""
        given, ordered = self._ordered
        if len(given) != len(parameters) or not all(map(operator.is_, given, parameters)):
            known = dict.fromkeys([*self._first_order, *parameters_of(*self.scope.run.modules)])
            positions = {parameter: position for position, parameter in enumerate(known)}
            ordered = sorted(parameters, key=lambda parameter: positions.get(parameter, len(positions)))
            self._ordered = parameters, ordered
        return list(ordered)
