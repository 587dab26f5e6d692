"""The optimizer step, and the update of a gradient scaler."""

import contextlib
import difflib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from torchpipe.core.node import SKIP, Node, Role, barrier, with_inside
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.core.traits import Traits
from torchpipe.core.update import UpdateNode
from torchpipe.optim.closure import check_closure, make_closure
from torchpipe.optim.gradients import checked_scaler
from torchpipe.optim.mistakes import check_gradients, guard_unfinished_gradients
from torchpipe.utils import devices
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.memory import is_out_of_memory, release_after
from torchpipe.utils.modules import learning_rates
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import step_optimizer


class Optimize(Operation):
    """Step the optimizer, once per ``accumulate`` micro-batches.

    Args:
        optimizer: The optimizer.
        accumulate: How many micro-batches make one update. Each is weighted by its size. Micro-batches that are
            left over at the end of a pass make one more step.
        closure: True gives ``step`` a closure that runs the chain's own ZeroGrad, Step, Backward and ClipGrad again,
            without side branches. LBFGS gets that unasked. A function is passed on as it is.
        scaler: A ``torch.amp.GradScaler`` for the whole update.
        args: Passed to ``optimizer.step``, as are ``kwargs``.

    It raises at its first step if the optimizer got no gradient, or was made before a layer was replaced.

    - A ZeroGrad joins the updates whose parameters it clears, and Schedule and EMA the update whose optimizer they
      follow. An accumulator ends an update. An update's operators must share one If or Every branch.
    - ``accumulate`` and ``scaler`` on any of them hold for all, and two different values are an error. So is a function
      that uses partial or scaled gradients between Backward and Optimize: wrap it in :class:`PerUpdate`.
    - Only the update's own operators run for the step on leftover micro-batches.
    - A closure cannot go with a scaler, ``accumulate``, a PerUpdate before Optimize, or a :class:`Stateful` between the
      Step and Backward. LBFGS's first call reuses the loss at hand.

    Example::

        learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, accumulate=4)
    """

    __node__: "OptimizeNode"
    traits = Traits(is_opaque=False)

    def __init__(
        self,
        optimizer: Optimizer,
        accumulate: int = 1,
        closure: Callable[[], Any] | bool | None = None,
        scaler: torch.amp.GradScaler | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise PipelineError(
                f"Optimize needs an optimizer, such as torch.optim.AdamW(...), not {short_repr(optimizer)}."
            )
        self.optimizer = optimizer
        self.accumulate = whole_number("accumulate", accumulate)
        self.closure = closure
        self.scaler = checked_scaler("Optimize", scaler)
        _check_step_arguments(optimizer, bool(closure), args, kwargs)
        self.args = args
        self.kwargs = kwargs

    def forward(self, data: Any) -> Any:
        return data if self.__node__.act() else SKIP

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.__node__.scope.updates_of(self.optimizer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__node__.scope.run.updates[self.optimizer] = state["updates"]

    def __make_node__(self) -> Node[Any]:
        return OptimizeNode(self)


def _check_step_arguments(optimizer: Any, has_closure: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    step = getattr(type(optimizer), "step", None)
    if step is None or not (args or kwargs):
        return
    try:
        inspect.signature(step).bind_partial(optimizer, *[None] * has_closure, *args, **kwargs)
    except TypeError as error:
        meant = [
            near for name in kwargs for near in difflib.get_close_matches(name, ["accumulate", "closure", "scaler"])
        ]
        raise PipelineError(
            f"Optimize passes further arguments on to {type(optimizer).__name__}.step, which refuses them: {error}.",
            f"Did you mean {meant[0]}=?" if meant else "Leave them out.",
        ) from None


class OptimizeNode(UpdateNode[Optimize]):
    role = Role.OPTIMIZE
    reads_norm = True

    def __init__(self, op: Optimize) -> None:
        super().__init__(op, keeps_state=op.accumulate > 1)
        self.subject = op.optimizer
        self.scaler = op.scaler
        self.accumulate = op.accumulate
        self.has_own_closure = self._has_stepped = callable(op.closure)
        self._is_lbfgs = isinstance(op.optimizer, torch.optim.LBFGS)
        uses_closure = bool(op.closure) or (self._is_lbfgs and op.closure is None)
        self._makes_closure = self.needs_loss = uses_closure and not self.has_own_closure
        self._may_see_new_tensors = False
        self._may_see_other_gradients = True  # than those whose norm clipping has read

    def check(self) -> None:
        if self._makes_closure or self.has_own_closure:
            check_closure(self)
            return
        # Any other operator between Backward and here might skip in one process only, and the weights would diverge.
        update = self.updates[0]
        between = [node for node in update.nodes if update.last_backward < node.number < self.number]
        has_others = self.number - update.last_backward - 1 > len(list(with_inside(between)))
        self.traits = self.traits.replace(uses_collectives=has_others)
        self._may_see_new_tensors = has_others or not all(node.traits.capturable for node in between)
        self._may_see_other_gradients = has_others or len(update.optimizes) > 1

    def start(self) -> None:
        if self.is_started:
            return
        super().start()
        update = self.updates[0]
        for backward in update.backwards:
            backward.keeps_loss |= self._makes_closure and self._is_lbfgs
        # Gradients that are left on another model's parameters would pass for this run's, and damage that model.
        for parameter in set(parameters_of(self.subject)).difference(parameters_of(*self.scope.run.modules)):
            parameter.grad = None
        if self is update.optimizes[0] and (update.accumulation.length > 1 or update.scaling.is_present):
            guard_unfinished_gradients(self)

    def bind(self) -> Call:
        self._has_layer_decay = any("lr_scale" in group for group in self.subject.param_groups)
        if self.has_own_closure and self.scope.process_group.size > 1:
            raise PipelineError(
                f"The closure of {self} makes gradients that are not averaged over the processes.",
                "Write closure=True.",
            )
        return super().bind()

    def act(self) -> bool:
        """Step if that is due. Returns False if the batch is skipped, as when another process has skipped this node."""
        update, scope = self.updates[0], self.scope
        if not update.backwards and not update.add_microbatch(self.number):
            return False
        if update.is_due:
            if self.traits.uses_collectives and scope.process_group.size > 1 and scope.in_batch and not barrier(self):
                return False
            update.finish_gradients()
            if not self._has_stepped:
                check_gradients(self)
            step = self._step_with_layer_decay if self._has_layer_decay else self._step
            is_first = update.retries_first_step and not (self._has_stepped or self.subject.state)
            weights_moved = self._retried(step) if is_first else step()
            if not self._has_stepped:
                update.watch_uncleared(self)
                self._has_stepped = True
            if weights_moved:
                update.stepped.append(self)
                update.journal.stepped.append(self.subject)
                scope.run.updates[self.subject] += 1
            else:
                scope.run.skipped += 1
                scope.guard.restore_buffers(only_non_finite=True)
        if self is update.optimizes[-1]:
            update.end_microbatch()
        return True

    def _retried(self, step: Callable[[], bool]) -> bool:
        """The first step makes the optimizer's state. If that runs out of memory, try again one tensor at a time."""
        parameters = [each for each in parameters_of(self.subject) if each.grad is not None]
        before = [each.detach().to("cpu", copy=True) for each in parameters]
        try:
            return step()
        except Exception as error:
            if not is_out_of_memory(error) or self.updates[0].scaling.is_enabled:
                raise
            self.subject.state.clear()
            release_after(error)
        for parameter, values in zip(parameters, before):
            parameter.detach().copy_(values)
        groups = [group for group in self.subject.param_groups if "foreach" in group and not group.get("fused")]
        with contextlib.ExitStack() as stack:
            for group in groups:
                stack.callback(group.update, foreach=group["foreach"])
                group["foreach"] = False
            return step()

    def _step_with_layer_decay(self) -> bool:
        groups = self.subject.param_groups
        unscaled = [group["lr"] for group in groups]
        for group, lr in zip(groups, learning_rates(self.subject)):
            group["lr"] = lr
        try:
            return self._step()
        finally:
            for group, lr in zip(groups, unscaled):
                group["lr"] = lr

    def _step(self) -> bool:
        """Call ``optimizer.step``. Returns False if a gradient scaler has dropped the step."""
        op, update, scope = self.live, self.updates[0], self.scope
        optimizer, scaling = op.optimizer, update.scaling
        if self._may_see_new_tensors and scope.queue is not None:
            scope.queue.keep_gradients(parameters_of(optimizer))
        is_plain = not (self._makes_closure or op.closure or op.args or op.kwargs)
        fused = scope.backend.fused_step(self.number, optimizer) if scope.backend and is_plain else None
        if scaling.is_present and scaling.is_enabled:
            update.found_inf = scaling.flag_for(optimizer) if fused else None
            if update.found_inf is None:
                scope.flush()
                return scaling.step(optimizer, *op.args, **op.kwargs)
        else:
            if self._may_see_other_gradients:
                update.known_norm = None
            would_sync = scope.device.type not in devices.READ_WITHOUT_SYNC
            can_hold_back = would_sync and (fused is not None or (is_plain and _takes_found_inf(optimizer)))
            ahead = update.optimizers(after=self.number - 1) if len(update.optimizes) > 1 else [optimizer]
            update.found_inf = scope.guard.check(update, ahead, can_hold_back)
        if fused is not None:
            fused(update.found_inf)
            return True
        scope.flush()
        closure = make_closure(self, reuses_first=self._is_lbfgs) if self._makes_closure else op.closure
        arguments: tuple[Any, ...] = (closure, *op.args) if closure else op.args
        update.steps_begun += 1
        if update.found_inf is None:
            step_optimizer(optimizer, *arguments, **op.kwargs)
            return True
        vars(optimizer)["found_inf"] = update.found_inf
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["found_inf"]
        return True


def _takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether it is a fused optimizer of torch's. One that is held back at its first step makes spoiled state."""
    is_torchs = type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    if not is_torchs or not all(group["fused"] for group in optimizer.param_groups):
        return False
    is_stateless = type(optimizer) is torch.optim.SGD and not any(group["momentum"] for group in optimizer.param_groups)
    stepped = [each for each in parameters_of(optimizer) if each.grad is not None]
    return not any(map(is_sharded, stepped)) and (is_stateless or all(each in optimizer.state for each in stepped))


class UpdateGradScaler(Operation):
    """Call ``scaler.update()``, once per update. Without this operator, that happens after the last Optimize."""

    traits = Traits(is_opaque=False)

    __node__: "_UpdateGradScalerNode"

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        if checked_scaler("UpdateGradScaler", scaler) is None:
            raise PipelineError("UpdateGradScaler needs a torch.amp.GradScaler.", "Without one, leave it out.")
        self.scaler = scaler

    def forward(self, data: Any) -> Any:
        self.__node__.act()
        return data

    def __make_node__(self) -> Node[Any]:
        return _UpdateGradScalerNode(self)


class _UpdateGradScalerNode(UpdateNode[UpdateGradScaler]):
    role = Role.SCALER

    def __init__(self, op: UpdateGradScaler) -> None:
        super().__init__(op)
        self.scaler = op.scaler

    def act(self) -> None:
        self.scaling.update()
