"""One update: the operators that serve one optimizer step, and what they share."""

import enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchpipe.core.accumulation import Accumulation, ItemCount
from torchpipe.core.context import Scope
from torchpipe.core.frequency import Frequency
from torchpipe.core.node import Branch, CopiedNode, Op
from torchpipe.core.process_group import GradientReducer
from torchpipe.core.scaling import Scaling
from torchpipe.utils.devices import named_roots, widest_float
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import overlap, parameters_of, scale_gradients
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.user_code import is_built_in


class Role(enum.Enum):
    ZERO = enum.auto()
    BACKWARD = enum.auto()
    GRADIENTS = enum.auto()  # works on the finished gradients
    OPTIMIZE = enum.auto()
    SCALER = enum.auto()
    FOLLOW = enum.auto()  # acts after each real step


class UpdateNode(CopiedNode[Op]):
    """A place that can be part of an update.

    Attributes:
        role: What it does there.
        subject: The optimizer or module whose parameters say which update it joins.
        updates: Those that it has joined. Only a ZeroGrad may serve several.
        follows: The Optimizes whose steps it waits for.
    """

    role = Role.FOLLOW
    subject: Any = None
    accumulate = 1
    scaler: torch.amp.GradScaler | None = None
    passes_input = True
    needs_all_ranks = True
    by_position = False  # it serves the optimizers next to it, and has no subject
    only_looks = False  # it changes nothing, so it may stand in an If or Every branch of its own
    brings_gradients = False  # an Optimize whose closure needs no Backward
    adds = False  # a Backward whose loss is a sum, not a mean
    keeps_graph = False  # a Backward whose graph is needed again

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self.updates: list[Update] = []
        self.follows: list[UpdateNode[Any]] = []
        self.scaling = Scaling()

    def act(self) -> None:
        """Do its part, which needs no value."""

    def act_without_value(self) -> None:
        """Act when no value is passing: in a closure, or for a short last window."""
        if is_built_in(type(self.op).forward):
            self.act()
        else:
            self.live.forward(None)  # a subclass does its own work there

    def expect(self, frequency: Frequency) -> Frequency:
        is_per_update = self.updates and self.role is not Role.BACKWARD
        super().expect(self.updates[0].frequency(frequency) if is_per_update else frequency)
        return frequency


class Update:
    """The shared state of one update's members.

    Attributes:
        alone: It is the only update of its chain.
        leads: No other update steps more often, so ``Loop(updates=...)`` counts its steps.
        steps_on_nothing: An empty batch makes a step too, as differential privacy requires.
        adapts_scaler: Its last Optimize lets the scaler adapt.
        size: This batch's size in this process.
        share: How much of that size its loss counts, if that is only known on the device.
        due: The optimizers step in this batch.
        stepped: The Optimizes that really have.
        leftovers: The gradients that no ZeroGrad clears, each with its Optimize, its parameter and its version.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.members: list[UpdateNode[Any]] = []
        self.zeros: list[UpdateNode[Any]] = []
        self.backwards: list[UpdateNode[Any]] = []
        self.optimizes: list[UpdateNode[Any]] = []
        self.accumulation = Accumulation()
        self.scaling = Scaling()
        self.reducer = GradientReducer()
        self.alone = self.adapts_scaler = True
        self.leads = self.due = self.steps_on_nothing = False
        self.size: float = 0
        self.share: Tensor | None = None
        self.stepped: list[UpdateNode[Any]] = []
        self._counted = self._finished = False
        self.leftovers: list[tuple[UpdateNode[Any], Tensor, Tensor, int]] = []

    def join(self, member: UpdateNode[Any]) -> None:
        member.updates.append(self)
        self.members.append(member)
        self.members.sort(key=lambda each: each.number)
        self.zeros = [each for each in self.members if each.role is Role.ZERO]
        self.backwards = [each for each in self.members if each.role is Role.BACKWARD]
        self.optimizes = [each for each in self.members if each.role is Role.OPTIMIZE]

    @property
    def opener(self) -> UpdateNode[Any]:
        """The member that counts a batch into the window."""
        return (self.backwards or self.optimizes)[0]

    @property
    def condition(self) -> Branch | None:
        return self.opener.condition

    @property
    def last(self) -> int:
        """The number of the place after which the gradients are whole."""
        return (self.backwards[-1] if self.backwards else self.opener).number

    def optimizers(self, after: int = -1) -> list[Optimizer]:
        return [optimize.subject for optimize in self.optimizes if optimize.number > after]

    def parameters(self) -> list[Tensor]:
        """Those of its optimizers, or of the modules where it has none. Asked afresh, since groups may be added."""
        return parameters_of(*(self.optimizers() or named_roots(self.scope.module).values()))

    def frequency(self, batches: Frequency) -> Frequency:
        """How often it steps, given how often its members get a value."""
        counts = batches.grouped(self.accumulation.length).counts
        if counts is None and self.leads and self.scope.run.update_limit is not None:
            counts = [self.scope.run.update_limit]
        return Frequency(batches.unit and "update", counts)

    def enter(self, node: int, weight: ItemCount | None = None) -> bool:
        """Count this batch in the window, by its size in all processes. False if one of them skipped ``place``."""
        scope = self.scope
        if scope.update_limit is not None and self.has_reached_limit:
            return False
        if self.leftovers:
            self._check_cleared()
        size, counted = weight[:2] if weight is not None and scope.size else (scope.size, None)
        if self.steps_on_nothing and not scope.padding:
            size = size or 1
        sums = scope.process_group.total(node, size, counted is not None)
        if sums is None:
            return False
        if not self._counted:
            if self.due:
                self.end_batch()  # a branch that is repeated has come round again
            self._counted = True
            self.size = size
            self.share = shortfall = None
            if counted is not None and size:
                self.share = counted / size
                shortfall = size - counted
            elif sums[1]:  # all processes must add theirs up together
                shortfall = torch.zeros((), dtype=widest_float(scope.device), device=scope.device)
            self.due = self.accumulation.add(sums[0], shortfall)
        return True

    @property
    def has_reached_limit(self) -> bool:
        """Whether its optimizers have taken the steps of ``Loop(updates=...)``, also in the middle of a batch."""
        limit, steps = self.scope.update_limit, self.scope.run.updates
        return limit is not None and bool(self.optimizes) and all(steps[each] >= limit for each in self.optimizers())

    def note_leftovers(self, optimize: UpdateNode[Any]) -> None:
        """After an optimizer's first step, note its gradients if no ZeroGrad clears them."""
        if self.backwards and not any(overlap(zero.subject, optimize.subject) for zero in self.zeros):
            held = parameters_of(optimize.subject)
            self.leftovers += [
                (optimize, each, each.grad, each.grad._version) for each in held if each.grad is not None
            ]

    def _check_cleared(self) -> None:
        leftovers, self.leftovers = self.leftovers, []
        for optimize, parameter, gradient, version in leftovers:
            if parameter.grad is gradient and gradient._version == version and gradient.any():
                raise never_cleared(optimize)

    def leave(self) -> None:
        """The last Optimize has had its turn."""
        self._counted = False
        if self.adapts_scaler:
            self.scaling.adapt()

    def divisor(self, backward: UpdateNode[Any]) -> float:
        """What this batch's loss is divided by. Processes' gradients are averaged, so it makes up for that too."""
        processes = self.scope.process_group.size
        if backward.adds:
            return 1 / processes
        return self.accumulation.assumed / (self.size * processes)

    def finish_gradients(self, again: bool = False) -> None:
        """Make the gradients those of the one joined batch. A later Backward may still add to them."""
        if self._finished and not again:
            return
        self._finished = True
        self.reducer.finish()
        accumulation = self.accumulation
        shortfall = (
            None
            if accumulation.shortfall is None
            else self.scope.process_group.add_up(self.last, accumulation.shortfall)
        )
        if shortfall is not None and self.share is not None:
            self.share = self.share * (accumulation.weight / (accumulation.weight - shortfall)).nan_to_num(0, 0, 0)
        factor = accumulation.correction(shortfall)
        if (isinstance(factor, Tensor) or factor != 1) and self.backwards and not self.backwards[0].adds:
            scale_gradients(self.parameters(), factor)

    def true_gradients(self, after: int) -> list[Tensor]:
        """Finish and unscale the gradients of the optimizers after place ``after``. Returns their parameters."""
        self.finish_gradients()
        ahead = self.optimizers(after)
        for optimizer in ahead:
            self.scaling.unscale(optimizer)
        return parameters_of(*ahead) or self.parameters()

    def end_batch(self) -> None:
        self._counted = self._finished = self.due = False
        self.stepped.clear()
        if self.scaling.used:  # the operator that lets it adapt did not run for this batch
            self.scaling.adapt()

    def end_pass(self, step: bool) -> None:
        """Close a short last window, by running the members that follow the last Backward."""
        accumulation = self.accumulation
        if accumulation.open:
            accumulation.seen = accumulation.length
            self.due = step and accumulation.weight > 0
            try:
                self._close_window()
            finally:
                self.end_batch()
        accumulation.set(0, 0, 0)

    def _close_window(self) -> None:
        for member in self.members:
            if member.number > self.last and (not member.only_looks or member.condition is self.condition):
                self.scope.node = member
                try:
                    member.act_without_value()
                except Exception as error:
                    member.annotate(error)
                    raise
        if self.due:
            self.finish_gradients()

    def state_dict(self) -> dict[str, Any] | None:
        """None where the first process speaks for all."""
        accumulation, scaler = self.accumulation, self.scaling.scaler
        shortfall = accumulation.shortfall if accumulation.open else None
        gradients = [parameter.grad for parameter in self.parameters()] if accumulation.open or not self.zeros else None
        if gradients is not None and accumulation.open and not any(map(is_sharded, gradients)):
            # They are averaged before the next step anyway, so that changes only how their sum rounds.
            means = self.scope.process_group.mean_on_main([shortfall, *gradients])
            if means is None:
                return None
            shortfall, *gradients = means
        return {
            "seen": accumulation.seen,
            "unit": accumulation.unit,
            "weight": accumulation.weight,
            "shortfall": shortfall,
            "gradients": gradients,
            "scaler": scaler.state_dict() if scaler is not None and self.scaling.owned else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accumulation.set(state["seen"], state["unit"], state["weight"])
        self.accumulation.shortfall = state.get("shortfall")
        parameters = self.parameters()
        for parameter, gradient in zip(parameters, state["gradients"] or [None] * len(parameters)):
            if gradient is None:
                parameter.grad = None
            elif gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device)
            else:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)  # in the parameter's memory layout
        if self.scaling.owned and self.scaling.scaler is not None and state["scaler"]:
            self.scaling.scaler.load_state_dict(state["scaler"])

    def load_regrouped(self, states: list[dict[str, Any]], rank: int) -> None:
        """Load what a different number of processes saved. What must be kept is the mean of their gradients."""
        gradients = None
        if states[0]["gradients"] is not None:
            gradients = [_mean(shares) for shares in zip(*(state["gradients"] for state in states))]
        shortfall = states[0].get("shortfall")
        if shortfall is not None:  # the first process takes that of all
            shortfall = sum(state["shortfall"] for state in states) * (rank == 0)
        self.load_state_dict({**states[0], "gradients": gradients, "shortfall": shortfall})


def never_cleared(optimize: UpdateNode[Any]) -> PipelineError:
    return PipelineError(
        f"Nothing clears the gradients of {optimize}, so they would add up over the whole run.",
        "Put tp.ZeroGrad(optimizer) before Backward.",
    )


def _mean(shares: tuple[Tensor | None, ...]) -> Tensor | None:
    held = [share for share in shares if share is not None]
    if not held:
        return None
    return held[0] if is_sharded(held[0]) else sum(held[1:], held[0]) / len(shares)
