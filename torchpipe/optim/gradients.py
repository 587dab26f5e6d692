"""Operators that clear and compute gradients, and Detach."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.context import Scope
from torchpipe.core.item_counts import ItemCount, item_count
from torchpipe.core.loss_path import ModelNode
from torchpipe.core.node import SKIP, Node, Role
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.core.traits import Traits
from torchpipe.core.update import LossNode, UpdateNode
from torchpipe.optim.scaled_sums import ScaledSums
from torchpipe.utils.batches import targets_of, why_no_targets
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import autograd_nodes
from torchpipe.utils.nested import detach
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import is_sharded

_COMPILED = "CompiledFunctionBackward"
_OWN_STEP = "Give each update a Step of its own: tp.Split(first_step ** ..., second_step ** ...)."


def checked_scaler(owner: str, scaler: torch.amp.GradScaler | None) -> torch.amp.GradScaler | None:
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise PipelineError(
            f"{owner} got {short_repr(scaler)} as its scaler.", "Give a torch.amp.GradScaler, or leave it out."
        )
    return scaler


class ZeroGrad(Operation):
    """Clear the gradients of a module or an optimizer, once per update. It stands before Backward or after Optimize."""

    __node__: "_ZeroGradNode"
    traits = Traits(is_opaque=False)

    def __init__(self, obj: torch.nn.Module | torch.optim.Optimizer, accumulate: int = 1) -> None:
        if not hasattr(obj, "zero_grad") or isinstance(obj, type):
            raise PipelineError(f"ZeroGrad needs a module or an optimizer, not {short_repr(obj)}.")
        self.obj = obj
        self.accumulate = whole_number("accumulate", accumulate)

    def forward(self, data: Any) -> Any:
        self.__node__.act()
        return data

    def __make_node__(self) -> Node[Any]:
        return _ZeroGradNode(self)


class _ZeroGradNode(UpdateNode[ZeroGrad]):
    role = Role.ZERO_GRAD
    reads_input = False

    def __init__(self, op: ZeroGrad) -> None:
        super().__init__(op)
        self.subject = op.obj
        self.accumulate = op.accumulate
        self.not_searched = tuple(vars(op))  # the operator that changes the object saves it

    def act(self) -> None:
        accumulating = [update for update in self.updates if update.accumulation.is_open]
        if not accumulating:
            _zero_grad(self.subject, self.scope)
        elif len(accumulating) < len(self.updates):
            spared = {parameter for update in accumulating for parameter in update.parameters()}
            for parameter in parameters_of(self.subject):
                if parameter not in spared:
                    parameter.grad = None


def _zero_grad(holder: Any, scope: Scope) -> None:
    """``holder.zero_grad()``. The profiler and compiler wrappers of torch's own method cost more than its work."""
    method = getattr(holder.zero_grad, "__func__", None)
    if method is not torch.optim.Optimizer.zero_grad:
        if method is not torch.nn.Module.zero_grad:
            scope.flush()  # it may write zeros
        holder.zero_grad()
        return
    for group in holder.zero_grad.__self__.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


class Backward(Operation):
    """Backpropagate the loss, weighted by its micro-batch's share of the update.

    Returns the loss divided by this operator's own ``accumulate``, never multiplied by the scaler's factor.

    Args:
        scaler: A ``torch.amp.GradScaler`` for the whole update.
        accumulate: How many micro-batches make one update.
        gradient: Passed to ``Tensor.backward``, for a loss that is not a scalar.
        create_graph: Passed to ``Tensor.backward``, for an optimizer that differentiates the gradients.
    """

    __node__: "_BackwardNode"
    traits = Traits(is_opaque=False)
    create_graph = False

    def __init__(
        self,
        scaler: torch.amp.GradScaler | None = None,
        accumulate: int = 1,
        gradient: Tensor | None = None,
        create_graph: bool = False,
    ) -> None:
        self.scaler = checked_scaler("Backward", scaler)
        self.accumulate = whole_number("accumulate", accumulate)
        self.gradient = gradient
        self.create_graph = bool(create_graph)

    def forward(self, data: Any) -> Any:
        node = self.__node__
        if not node.updates[0].add_microbatch(node.number, node.item_count(data)):
            return SKIP
        node.backpropagate(data)
        if node.keeps_loss:
            node.latest_loss = data.detach()
        return data if self.accumulate == 1 else data / self.accumulate

    def __make_node__(self) -> Node[Any]:
        return _BackwardNode(self)


class _BackwardNode(LossNode[Backward]):
    def __init__(self, op: Backward) -> None:
        super().__init__(op, uses_collectives=True, passes_input=op.accumulate == 1, keeps_state=op.accumulate > 1)
        self.scaler = op.scaler
        self.accumulate = op.accumulate
        self._autograd_names: set[str] | None = None
        self._scaled_sums = ScaledSums(self)

    def bind(self) -> Call:
        update, steps = self.updates[0], self.path.steps
        # The only loss of an update needs no weight, so its items are not counted.
        self._is_weighted = update.accumulation.length > 1 or self.scope.process_group.size > 1
        self._step: ModelNode[Any] | None = steps[0] if len(steps) == 1 else None
        for step in steps:
            step.counts_items |= self._is_weighted
        # One correction serves the whole update, so all its Backwards must have the same count.
        gets_same_loss = all(each.path.step is self._step and each.path.is_loss for each in update.backwards)
        self._has_own_count = len(update.backwards) == 1 or gets_same_loss
        return super().bind()

    def item_count(self, value: Any) -> ItemCount | None:
        """What its input is a mean over. None if the batch's size stands for that."""
        scope, count = self.scope, None
        if not scope.counts_loss_items or not isinstance(value, Tensor):
            return None
        if id(value) in scope.item_counts:
            count = scope.item_counts[id(value)][1]
        elif self._is_weighted or (self._step is not None and self._step.counts_items):  # then for a Mean
            count = item_count(value, scope.samples)
            scope.item_counts[id(value)] = value, count
        if not self._is_weighted:
            return None
        if count is not None and self._has_own_count:
            return self._scaled_sums.settled(value, count)
        return None if self._step is None else self._step.unseen_item_count()

    def backpropagate(self, value: Any) -> None:
        update, backend = self.updates[0], self.scope.backend
        update.known_norm = None
        is_last = update.is_due and self is update.backwards[-1]
        summed = None if self._step is None else self._step.summed_gradients
        if summed is not None and summed.loss is value and self._step is not None:
            self._step.summed_gradients = None
            if update.items > 0:
                summed.deposit()
        elif update.items > 0 or self.scope.is_padding or self.scope.process_group.step_communicates:
            loss = value if backend is None else backend.loss_to_differentiate(self.number, value)
            if loss is not None or value is None:
                self._backward(self._weighted(loss), is_last)
        if is_last:
            update.finish_gradients(again=True)

    def _weighted(self, loss: Any) -> Tensor:
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise not_a_loss(loss, self.source, self.scope.sample)
        update = self.updates[0]
        if update.items == 0:
            loss = loss * 0
        elif (divisor := update.divisor()) != 1:
            loss = loss / divisor
        if update.counted_fraction is not None:
            loss = loss * update.counted_fraction.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
        return update.scaling.scale(loss) if update.scaling.is_present else loss

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        update = self.updates[0]
        if update.is_only_update:
            self._call_backward(loss, is_last, inputs=None)
            return
        # With several updates, each Backward reaches only the parameters of its own.
        own = [parameter for parameter in update.parameters() if parameter.requires_grad]
        if not own:
            return
        try:
            # Reentrant activation checkpointing refuses `inputs`, and fully_shard's graph holds gathered copies.
            if self._graph_has(loss, "CheckpointFunctionBackward") or any(map(is_sharded, own)):
                run = self.scope.run
                with _gradients_preserved(set(parameters_of(*run.modules, *run.optimizers)).difference(own)):
                    self._call_backward(loss, is_last, inputs=None)
            else:
                self._call_backward(loss, is_last, inputs=own)
        except RuntimeError as error:
            if "inplace operation" in str(error):
                error.add_note(f"An earlier Optimize may have changed weights that this loss used. {_OWN_STEP}")
            raise

    def _graph_has(self, loss: Tensor, name: str) -> bool:
        """Whether the autograd graph has such a node. That takes a walk, so a pass's first batch stands for all."""
        if self._autograd_names is None:
            self._autograd_names = {function.name() for function in autograd_nodes([loss])}
        return name in self._autograd_names

    def _call_backward(self, loss: Tensor, is_last: bool, inputs: list[Tensor] | None) -> None:
        op, update = self.live, self.updates[0]
        self.scope.flush()
        if update.reducer is not None and is_last:
            update.reducer.before_last_backward()
        # Under mode="reduce-overhead", a first gradient lies in memory that the next forward pass overwrites.
        may_be_lent = not update.is_due and self.scope.backend is None and self._graph_has(loss, _COMPILED)
        blank = [each for each in update.parameters() if each.grad is None] if may_be_lent else ()
        loss.backward(op.gradient, self.retains_graph or op.create_graph, op.create_graph, inputs)
        for parameter in blank:
            if type(parameter.grad) is Tensor:
                parameter.grad = parameter.grad.clone()

    def end_pass(self) -> Any:
        self._autograd_names = None
        return SKIP


@contextlib.contextmanager
def _gradients_preserved(parameters: set[Tensor]) -> Iterator[None]:
    """Drop whatever gradients the block gives these parameters."""
    before = {parameter: parameter.grad for parameter in parameters}
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in before.items():
            parameter.grad = gradient


def not_a_loss(value: Any, source: Node[Any] | None, batch: Any) -> PipelineError:
    if value is None and targets_of(batch) is None:
        return PipelineError(
            "There is no loss, since the batch has no targets.",
            f"{why_no_targets(batch)} Or compute the loss yourself: tp.Step(forward=...).",
        )
    if value is None:
        return PipelineError(
            f"Backward got None as the loss{f', from {source}' if source else ''}.",
            "Pass criterion=, and see that each of your own operators returns its value.",
        )
    if isinstance(value, Tensor):
        return PipelineError(
            "Backward got a loss that has no graph.",
            "Check that it was not detached or computed under no_grad, and that some parameter is not frozen. "
            "A Step outside this chain needs gradient=True.",
        )
    return PipelineError(
        f"Backward needs a loss tensor, and got {'a tuple' if isinstance(value, tuple) else short_repr(value)}.",
        'Pick the loss first: ... ** tp.Select("loss") ** tp.Backward(). Check what the criterion returns.',
    )


class Detach(Operation):
    """Detach every tensor, in any nesting, from its graph."""

    traits = Traits(
        is_opaque=False, cuts_graph=True, keeps_values=True, keeps_direction=True, required_in_checkpoint=False
    )

    def forward(self, data: Any) -> Any:
        return detach(data)
