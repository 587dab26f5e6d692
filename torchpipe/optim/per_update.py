"""Running an operator once per optimizer step, on the parameters."""

import contextlib
import math
import operator
from typing import Any, Literal, TypeVar

from torch import Tensor

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import SKIP, Node, Role, barrier
from torchpipe.core.operation import Operand, as_operator
from torchpipe.core.stateful import Stateful, StatefulNode
from torchpipe.core.traits import Traits, overridden_methods
from torchpipe.core.update import UpdateNode
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.torch_private import without_grad


class PerUpdate(Stateful):
    """Give ``op`` a list of parameters once per update, under ``no_grad``, and pass the input on.

    Between Backward and Optimize, ``op`` gets the parameters of the optimizers that are about to step, with finished
    and unscaled gradients. After Optimize it gets the parameters that were just stepped, unless the step was
    dropped. Both hold for a short last accumulation too. An ``Every`` inside counts updates, and all processes draw the
    same random numbers there.

    If ``op`` returns ``tp.SKIP`` before Optimize, all processes drop the update. There is no step, scheduler step or
    EMA, the buffers are put back, the batch enters no later accumulator, and ``context().skipped`` counts it.

    A subclass may write ``op(self, parameters)`` as a method instead, and has the state of any :class:`Stateful`.
    It may set ``works_on`` to ``"gradients"`` or ``"weights"``, and is then refused on the other side of Optimize.

    Before Optimize, the gradients are averaged over the processes, but not yet checked for NaNs. Of the built-in
    operators of an update, only GradNorm may stand inside it.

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
        return SKIP if self.__node__.act() is SKIP else data

    def __make_node__(self) -> Node[Any]:
        return PerUpdateNode(self)


_OWN_RNG = contextlib.nullcontext()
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
        self.launches = False  # `op` launches its kernels through the queue, and heeds `found_inf`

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
        self.may_drop = self.role is Role.PRE_STEP and self._may_draw and not self.traits.capturable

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

    def act(self) -> Any:
        """Returns SKIP if ``op`` has dropped the update."""
        scope, update = self.scope, self.updates[0] if self.updates else None
        shares_rng = self._may_draw and scope.process_group.size > 1
        joins_queue = scope.queue is not None and self.traits.capturable and not (shares_rng or self.branches)
        if self.role is Role.POST_STEP and not (self.launches or joins_queue) and scope.guard is not None:
            scope.run.settle()  # it has to know whether the step was held back
            scope.guard.verify()
        parameters = self._parameters()
        if parameters is None or (self.traits.uses_collectives and scope.in_batch and not barrier(self)):
            return None
        if update is not None and not (self.is_read_only or self.reads_norm):
            update.known_norm = None
        if joins_queue and scope.queue is not None:
            held_back = update.found_inf if update is not None and self.role is Role.POST_STEP else None
            return scope.queue.add_operator(self, self.live, "op", parameters, held_back)
        if not self.launches:
            scope.flush()
        had_diverged = scope.run.diverged
        with scope.process_group.shared_rng() if shares_rng else _OWN_RNG:
            result = without_grad(scope.call_on_result, self.live.op, parameters)
        if update is not None and scope.run.diverged and not had_diverged:
            update.is_due = False  # keep these gradients away from the weights
        elif update is not None and self.may_drop and self._is_dropped(result):
            update.drop()
            return SKIP
        return None

    def _is_dropped(self, result: Any) -> bool:
        """An accumulator in the branch returns SKIP too, and means something else."""
        is_own = result is SKIP and not (self.branches and self.live.op.__last_node__.traits.reduces)
        return any(self.scope.process_group.all_reduce(self.number, is_own) or ())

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
