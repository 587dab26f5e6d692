"""One update: the operators that serve one optimizer step, and the window of micro-batches that they share."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchpipe.core.averager import GradientAverager
from torchpipe.core.devices import named_roots
from torchpipe.core.errors import PipelineError
from torchpipe.core.operation import Placed, spell
from torchpipe.core.state import is_sharded

if TYPE_CHECKING:
    from torchpipe.core.plan import Place, Plan

_OWN_STEP = "Give each update a Step of its own: tp.Split(first_step ** ..., second_step ** ...)."


def parameters_of(holder: Any) -> list[Tensor]:
    """The parameters of an optimizer or a module."""
    if hasattr(holder, "param_groups"):
        return [parameter for group in holder.param_groups for parameter in group["params"]]
    return list(holder.parameters())


def overlap(first: Any, second: Any) -> bool:
    """Whether two optimizers or modules share a parameter."""
    return not set(parameters_of(first)).isdisjoint(parameters_of(second))


class Member(Placed):
    """An operator that can be part of an update.

    Its ``_role`` is "zero", "backward", "gradient" (works on finished gradients), "optimize", "scaler" or "follow"
    (acts after each real step).
    """

    _passes_input = True
    _subject: Any = None  # the optimizer or module whose parameters say which update it joins
    _follows: Any = None  # the Optimize that it waits for
    _brings_gradients = False  # an Optimize whose closure needs no Backward
    _only_looks = False  # it changes nothing, so it may stand in an If or Every branch of its own
    accumulate = 1
    scaler: Any = None

    def _start(self) -> None:
        self._updates: list[Update] = []

    def _close_window(self) -> None:
        """Act for a short last window, which closes when no value is passing."""
        self.forward(None)


class Follower(Member):
    """A member that acts once after each real step."""

    _role = "follow"

    @property
    def _acts(self) -> bool:
        """In an update, whether its optimizer has just stepped. Anywhere else, always."""
        return not self._updates or self._follows in self._updates[0].stepped


class Update:
    """The shared state of one update's members.

    Each micro-batch's gradient is weighted by ``size / (unit * accumulate)``, where ``unit`` is the size of the
    window's first one. Even windows thus repeat the hand-written ``loss / accumulate`` bit for bit, and others need
    one correction when their total is known.
    """

    def __init__(self, plan: "Plan") -> None:
        self.plan = plan
        self.members: list[Member] = []
        self.zeros: list[Any] = []
        self.backwards: list[Any] = []
        self.optimizes: list[Any] = []
        self.accumulate = 1
        self.alone = True
        self.scaler: Any = None
        self.owns_scaler = self.updates_scaler = self.scaler_waits = False
        self.scaler_peers: list[Update] = []
        self.averager: GradientAverager | None = None
        self.computed: Any = None  # the gradients that a captured Step has worked out along with its loss
        self.seen = 0
        self.unit: float = 0
        self.weight: float = 0
        # These last for one batch.
        self.begun = self.due = self.complete = False
        self.stepped: list[Any] = []
        self.unscaled: list[Optimizer] = []

    def join(self, member: Member) -> None:
        self.members.append(member)
        member._updates.append(self)
        lists = {"zero": self.zeros, "backward": self.backwards, "optimize": self.optimizes}
        lists.get(member._role or "", []).append(member)

    @property
    def gate(self) -> Any:
        return (self.backwards or self.optimizes)[0]._at.chain.gate

    @property
    def first(self) -> int:
        """The number of the place that opens the update."""
        return int((self.backwards or self.optimizes)[0]._at.number)

    @property
    def last(self) -> int:
        """The number of the place after which the gradients are whole."""
        return int(self.backwards[-1]._at.number if self.backwards else self.first)

    @property
    def open(self) -> bool:
        """Whether gradients are waiting for more micro-batches."""
        return 0 < self.seen < self.accumulate

    def parameters(self) -> list[Tensor]:
        """Those of its optimizers, or of the modules where it has none. Asked afresh, since groups may be added."""
        holders = [optimize.optimizer for optimize in self.optimizes] or named_roots(self.plan.context.module).values()
        return list(dict.fromkeys(parameter for holder in holders for parameter in parameters_of(holder)))

    def bind(self) -> None:
        if self.owns_scaler and self.scaler is None:
            self.scaler = torch.amp.GradScaler(self.plan.context.device.type)
        if self.scaler is not None:
            # A scaler only makes its tensors at its first loss, and a resumed window may close before there is one.
            self.scaler.scale(torch.zeros((), device=self.plan.context.device))
        if self.plan.team is not None and self.averager is None:
            self.averager = GradientAverager(self, self.plan.team)

    def move_optimizer_state(self) -> None:
        for optimize in self.optimizes:
            if optimize.optimizer.state:
                # Loading is the public way to put each entry where its parameter now is.
                optimize.optimizer.load_state_dict(optimize.optimizer.state_dict())

    def enter(self, place: "Place") -> bool:
        """Count this batch in the window, by its size over all ranks. False if a rank skipped ``place``."""
        total, team = self.plan.context.size, self.plan.team
        if team is not None:
            sums = team.total(place, total)
            if sums is None:
                return False
            total = sums[0]
        if self.begun:
            return True
        if self.seen == self.accumulate:
            self.seen, self.unit, self.weight = 0, 0, 0
        self.begun = True
        self.seen += 1
        self.weight += total
        self.unit = self.unit or total
        self.due = self.seen == self.accumulate and self.weight > 0
        return True

    def divisor(self, backward: Any) -> float:
        """What this batch's loss is divided by. Processes' gradients are averaged, so it makes up for that too."""
        world = 1 if self.plan.team is None else self.plan.team.size
        return 1 / world if backward._adds else self.unit * self.accumulate / (self.plan.context.size * world)

    def differentiate(self, backward: Any, loss: Any) -> None:
        """Add one loss's share to the gradients."""
        closing = self.due and backward is self.backwards[-1]
        averager = self.averager
        computed, self.computed = self.computed, None
        if computed is not None and computed.loss is loss:
            if computed.deposit(self, backward):
                if closing:
                    self.finish_gradients()
                return
            loss = computed.attached()
        if self.plan.context.size > 0 or (averager is not None and averager.needs_every_backward):
            if not isinstance(loss, Tensor) or not loss.requires_grad:
                raise PipelineError(_not_a_loss(loss, backward._at.source))
            if self.plan.context.size == 0:
                loss = loss * 0
            elif (divisor := self.divisor(backward)) != 1:
                loss = loss / divisor
            if self.scaler is not None:
                loss = self.scaler.scale(loss)
            inputs = None if self.alone else [parameter for parameter in self.parameters() if parameter.requires_grad]
            if averager is not None:
                loss, inputs = averager.watch(loss, inputs, closing)
            if inputs != []:
                try:
                    loss.backward(backward.gradient, retain_graph=backward._keeps_graph, inputs=inputs)
                except RuntimeError as error:
                    if not self.alone and "inplace operation" in str(error):
                        error.add_note("An earlier Optimize may have changed weights that this loss used. " + _OWN_STEP)
                    raise
        if closing:
            self.finish_gradients()

    def finish_gradients(self) -> None:
        """Make the gradients those of the one joined batch."""
        if self.complete:
            return
        self.complete = True
        if self.averager is not None:
            self.averager.finish()
        planned = self.unit * self.accumulate
        if planned != self.weight and self.backwards and not self.backwards[0]._adds:
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(planned / self.weight)

    def unscale(self, after: int) -> list[Tensor]:
        """Remove the scaler's factor, once, for the optimizers after place ``after``. Gives their parameters."""
        self.finish_gradients()
        waiting = [optimize.optimizer for optimize in self.optimizes if optimize._at.number > after]
        for optimizer in waiting if self.scaler is not None else ():
            if optimizer not in self.unscaled:
                self.unscaled.append(optimizer)
                self.scaler.unscale_(optimizer)
                self.scaler_waits = True
        return list(dict.fromkeys(p for optimizer in waiting for p in parameters_of(optimizer))) or self.parameters()

    def update_scaler(self) -> None:
        """Let the scaler adapt, if any of its optimizers has used it since it last did."""
        if any(peer.scaler_waits for peer in self.scaler_peers):
            for peer in self.scaler_peers:
                peer.scaler_waits = False
            self.scaler.update()

    def end_batch(self) -> None:
        self.begun = self.due = self.complete = False
        self.computed = None
        self.stepped.clear()
        if self.scaler_waits:  # the operator that would have seen to it did not run for this batch
            self.update_scaler()
        self.unscaled.clear()

    def end_pass(self, step: bool) -> None:
        """Close a short last window, by running the members that follow the last Backward."""
        was_open, self.seen = self.open, self.accumulate
        if was_open:
            self.begun, self.due = True, step and self.weight > 0
            try:
                for member in self.members:
                    if member._at.number > self.last and (not member._only_looks or member._at.chain.gate is self.gate):
                        member._close_window()
                if self.due:
                    self.finish_gradients()
            except Exception as error:
                member._at.annotate(error)
                raise
            finally:
                self.end_batch()
        self.seen, self.unit, self.weight = 0, 0, 0

    def state_dict(self) -> dict[str, Any]:
        kept = self.open or not self.zeros
        return {
            "seen": self.seen,
            "unit": self.unit,
            "weight": self.weight,
            "gradients": [parameter.grad for parameter in self.parameters()] if kept else None,
            "scaler": self.scaler.state_dict() if self.owns_scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen, self.unit, self.weight = state["seen"], state["unit"], state["weight"]
        parameters = self.parameters()
        for parameter, gradient in zip(parameters, state["gradients"] or [None] * len(parameters)):
            if gradient is None or gradient.is_sparse:
                parameter.grad = None if gradient is None else gradient.to(parameter.device)
            else:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)  # in the parameter's memory layout
        if self.owns_scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _load_ranks(self, states: list[dict[str, Any]]) -> None:
        """Carry on from a different number of processes. What must be kept is the mean of the ranks' gradients."""
        gradients = None
        if states[0]["gradients"] is not None:
            gradients = []
            for shares in zip(*(state["gradients"] for state in states)):
                held = [share for share in shares if share is not None]
                gradients.append(
                    None if not held else held[0] if is_sharded(held[0]) else sum(held[1:], held[0]) / len(states)
                )
        self.load_state_dict({**states[0], "gradients": gradients})


def _not_a_loss(value: Any, source: "Place | None") -> str:
    if value is None:
        return (
            f"Backward got None as the loss{f', from {source}' if source else ''}. Give the Step a criterion and the "
            "batch its targets, and see that each of your own operators returns its value."
        )
    if isinstance(value, Tensor):
        return (
            "Backward got a loss that has no graph. Check that it was not detached or computed under no_grad, "
            "and that some parameter is not frozen. A Step outside this chain needs gradient=True."
        )
    kind = "a tuple" if isinstance(value, tuple) else spell(value)
    return (
        f'Backward needs a loss tensor, and got {kind}. Pick the loss first: ... ** tp.Select("loss") ** tp.Backward().'
    )
