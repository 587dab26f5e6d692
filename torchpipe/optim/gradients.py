"""Operators that clear, make, clip and measure gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.accumulation import ItemCount
from torchpipe.core.context import context
from torchpipe.core.directions import Directions
from torchpipe.core.linking import steps_before
from torchpipe.core.node import SKIP, Node, StatelessNode, StepNode
from torchpipe.core.operation import Operation
from torchpipe.core.update import Role, UpdateNode
from torchpipe.optim.per_update import PerUpdate, PerUpdateNode
from torchpipe.utils.batches import targets_of, why_no_targets
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.modules import graph_of, parameters_of
from torchpipe.utils.nested import detach
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.user_code import is_built_in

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
    role = Role.ZERO

    def __init__(self, op: ZeroGrad) -> None:
        super().__init__(op)
        self.subject = op.obj
        self.accumulate = op.accumulate

    def act(self) -> None:
        waiting = [update for update in self.updates if update.accumulation.open]
        if not waiting:
            _zero_grad(self.subject)
        elif len(waiting) < len(self.updates):
            spared = {parameter for update in waiting for parameter in update.parameters()}
            for parameter in parameters_of(self.subject):
                if parameter not in spared:
                    parameter.grad = None

    def objects(self) -> dict[str, Any]:
        return {}  # it changes no state; whoever does names the object


def _zero_grad(holder: Any) -> None:
    """``holder.zero_grad()``. Where that is torch's own, its profiler and compiler wrappers cost more than its work."""
    if getattr(holder.zero_grad, "__func__", None) is not torch.optim.Optimizer.zero_grad:
        holder.zero_grad()
        return
    for group in holder.zero_grad.__self__.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


class Backward(Operation):
    """Backpropagate the loss, weighted by its batch's share of the window.

    Returns the loss divided by this operator's own ``accumulate``, never multiplied by the scaler's factor.

    Args:
        scaler: A ``torch.amp.GradScaler`` for the whole update.
        accumulate: How many micro-batches make one update.
        gradient: Passed to ``Tensor.backward``, for a loss that is not a scalar.
        create_graph: Passed to ``Tensor.backward``, for an optimizer that differentiates the gradients.
    """

    __node__: "BackwardNode"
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
        if not node.updates[0].enter(node.number, node.weight_of(data)):
            return SKIP
        node.differentiate(data)
        return data if self.accumulate == 1 else data / self.accumulate

    def __make_node__(self) -> Node[Any]:
        return BackwardNode(self)


class BackwardNode(UpdateNode[Backward]):
    role = Role.BACKWARD
    uses_collectives = True

    def __init__(self, op: Backward) -> None:
        super().__init__(op)
        self.scaler = op.scaler
        self.accumulate = op.accumulate
        self.passes_input = op.accumulate == 1
        self.keeps_state = op.accumulate > 1
        self._is_reentrant: bool | None = None
        self._step: StepNode[Any] | None = None

    def directions(self, incoming: Directions) -> Directions:
        return incoming or {"": "min"}  # whatever is backpropagated is a loss

    def bind(self) -> None:
        update = self.updates[0]
        steps = steps_before(self)
        # Alone in its window, a loss is right as it is.
        if len(steps) != 1 or self.adds or (update.accumulation.length == 1 and self.scope.process_group.size == 1):
            self._step = None
            return
        self._step = steps[0]
        self._step.is_weighed = True
        self._gets_loss = all(steps[0].is_loss_at(backward) for backward in update.backwards)

    def weight_of(self, loss: Any) -> ItemCount | None:
        if self._step is None:
            return None
        # One correction serves the whole update, so its Backwards must all weigh alike.
        return self._step.weight_of(loss if len(self.updates[0].backwards) == 1 else None, self._gets_loss)

    def differentiate(self, value: Any) -> None:
        """Add one loss's share to the gradients."""
        update = self.updates[0]
        closing = update.due and self is update.backwards[-1]
        if update.size > 0 or update.reducer.needs_every_backward:
            loss = self.scope.backend.loss_to_differentiate(self.number, value)
            if loss is not None or value is None:
                self._backward(self._weighted(loss), closing)
        if closing:
            update.finish_gradients(again=True)

    def _weighted(self, loss: Any) -> Tensor:
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise _not_a_loss(loss, self.source, self.scope.sample)
        update = self.updates[0]
        if update.size == 0:
            loss = loss * 0
        elif (divisor := update.divisor(self)) != 1:
            loss = loss / divisor
        if update.share is not None:
            loss = loss * update.share.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
        return update.scaling.scale(loss)

    def _backward(self, loss: Tensor, closing: bool) -> None:
        update = self.updates[0]
        if update.alone:
            self._call(update.reducer.watch(loss, closing), inputs=None)
            return
        # With several updates, each Backward reaches only its own parameters.
        own = [parameter for parameter in update.parameters() if parameter.requires_grad]
        if not own:
            return
        if self._is_reentrant is None:
            self._is_reentrant = any(node.name() == "CheckpointFunctionBackward" for node in graph_of([loss]))
        try:
            if any(map(is_sharded, own)):  # the graph holds fully_shard's gathered copies, not these
                self._call(update.reducer.watch(loss, closing), inputs=None)
            elif self._is_reentrant:  # such activation checkpointing refuses `inputs`
                with _gradients_kept(set(parameters_of(*self.scope.run.modules)).difference(own)):
                    self._call(update.reducer.watch(loss, closing), inputs=None)
            else:
                self._call(update.reducer.watch(loss, closing), inputs=own)
        except RuntimeError as error:
            if "inplace operation" in str(error):
                error.add_note(f"An earlier Optimize may have changed weights that this loss used. {_OWN_STEP}")
            raise

    def _call(self, loss: Tensor, inputs: list[Tensor] | None) -> None:
        op = self.live
        loss.backward(op.gradient, self.keeps_graph or op.create_graph, op.create_graph, inputs)

    def end_pass(self) -> Any:
        self._is_reentrant = None  # looking costs a walk of the graph, so it is done once a pass
        return SKIP


@contextlib.contextmanager
def _gradients_kept(parameters: set[Tensor]) -> Iterator[None]:
    """Drop whatever gradients the block gives these parameters."""
    kept = {parameter: parameter.grad for parameter in parameters}
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept.items():
            parameter.grad = gradient


def _not_a_loss(value: Any, source: Node[Any] | None, batch: Any) -> PipelineError:
    if value is None and targets_of(batch) is None:
        repair = why_no_targets(batch)
        problem = "There is no loss, since the batch has no targets."
        return PipelineError(problem, f"{repair} Or compute the loss yourself: tp.Step(forward=...).")
    if value is None:
        return PipelineError(
            f"Backward got None as the loss{f', from {source}' if source else ''}.",
            "Give the Step a criterion and the batch its targets, and see that each of your own operators returns its "
            "value.",
        )
    if isinstance(value, Tensor):
        return PipelineError(
            "Backward got a loss that has no graph.",
            "Check that it was not detached or computed under no_grad, and that some parameter is not frozen. "
            "A Step outside this chain needs gradient=True.",
        )
    kind = "a tuple" if isinstance(value, tuple) else short_repr(value)
    return PipelineError(
        f"Backward needs a loss tensor, and got {kind}.",
        'Pick the loss first: ... ** tp.Select("loss") ** tp.Backward().',
    )


class ClipGrad(PerUpdate):
    """Clip the update's gradients, once, after unscaling: each element to ``value``, then their total to ``norm``."""

    def __init__(self, norm: float | None = None, value: float | None = None) -> None:
        limits = [limit for limit in (norm, value) if limit is not None]
        if not limits or not all(isinstance(limit, (int, float)) and limit > 0 for limit in limits):
            raise PipelineError("ClipGrad needs a positive norm or value, such as ClipGrad(norm=1.0).")
        self.norm = norm
        self.value = value

    def op(self, parameters: list[Tensor]) -> None:
        """Clip the gradients of ``parameters``."""
        parameters = [parameter for parameter in parameters if parameter.grad is not None]
        if self.value is not None and parameters:
            torch.nn.utils.clip_grad_value_(parameters, self.value)
        if self.norm is not None and parameters:
            torch.nn.utils.clip_grad_norm_(parameters, self.norm)

    def __make_node__(self) -> Node[Any]:
        return PerUpdateNode(self, Role.GRADIENTS)


class GradNorm(PerUpdate):
    """Log the total norm of the update's true gradients, once per update.

    It stands between Backward and Optimize. Inside a PerUpdate it measures the parameters that it gets.
    """

    def __init__(self, name: str = "grad_norm") -> None:
        self.name = name

    def forward(self, data: Any) -> Any:
        if self.__node__.updates:
            return super().forward(data)
        self.op(data)
        return data

    def op(self, parameters: list[Tensor]) -> None:
        """Log the norm of the gradients of ``parameters``."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm: Any = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        context().log(self.name, norm.full_tensor() if is_sharded(norm) else norm)

    def __make_node__(self) -> Node[Any]:
        node = PerUpdateNode(self, Role.GRADIENTS)
        node.only_looks = True
        node.recorded = False
        return node


class Detach(Operation):
    """Detach every tensor, in any nesting, from its graph."""

    def forward(self, data: Any) -> Any:
        return detach(data)

    def __make_node__(self) -> Node[Any]:
        node = StatelessNode(self)
        node.cuts_graph = True
        node.keeps_direction = is_built_in(type(self).forward)
        return node
