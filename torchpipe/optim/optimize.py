"""The optimizer's step, with its scaler or its closure."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from torchpipe.core.node import SKIP, Node
from torchpipe.core.operation import Operation
from torchpipe.core.update import Role, UpdateNode
from torchpipe.optim.closure import Closures
from torchpipe.optim.gradients import checked_scaler
from torchpipe.optim.mistakes import check_gradients, refuse_unfinished_gradients
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.modules import learning_rates, parameters_of
from torchpipe.utils.reprs import short_repr


class Optimize(Operation):
    """Step the optimizer, once per window of ``accumulate`` micro-batches.

    Args:
        optimizer: The optimizer.
        accumulate: How many micro-batches make one update. Each counts by its size, and a short last window is stepped
            when the pass ends.
        closure: True gives ``step`` a closure that runs the chain's own ZeroGrad, Step, Backward and ClipGrad again,
            without side branches. LBFGS gets that unasked. A function is passed on as it is.
        scaler: A ``torch.amp.GradScaler`` for the whole update.
        args: Passed to ``optimizer.step``, as are ``kwargs``.

    Example::

        learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, accumulate=4)
    """

    __node__: "OptimizeNode"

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
        return data if self.__node__.take_turn() else SKIP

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

    def __init__(self, op: Optimize) -> None:
        super().__init__(op)
        self.subject = op.optimizer
        self.scaler = op.scaler
        self.accumulate = op.accumulate
        self.keeps_state = op.accumulate > 1
        self.brings_gradients = callable(op.closure)
        self._has_had_gradients = self.brings_gradients
        self._closures: Closures | None = None

    def check(self) -> None:
        update = self.updates[0]
        is_lbfgs = isinstance(self.subject, torch.optim.LBFGS)
        if not (self.op.closure or (is_lbfgs and self.op.closure is None)):
            # An operator between the two might skip in one process only, and the weights would part.
            next_to_backward = [each for each in update.members if update.last < each.number < self.number]
            known = sum(1 + len(list(each.inside())) for each in next_to_backward)
            self.uses_collectives = self.number - update.last - 1 > known
            return
        if update.scaling.present:
            raise PipelineError(
                f"{self} steps with a closure, which a GradScaler cannot do.",
                'Drop the scaler; precision="bf16" needs none.',
            )
        if update.accumulation.length > 1:
            raise PipelineError(
                f"{self} steps with a closure, which runs one batch again and so cannot accumulate.",
                "Drop accumulate and use a larger batch.",
            )
        for member in update.members:
            if member.by_position and member.role is Role.GRADIENTS and member.number < self.number:
                raise PipelineError(
                    f"{member} would work on gradients that the closure of {self} then makes anew.",
                    "Move it after Optimize, or put that work into the loss.",
                )
        if not self.brings_gradients:
            self._closures = Closures(self, reuses_first=is_lbfgs)

    def start(self) -> None:
        super().start()
        if self._closures is not None:
            self._closures.start()
        # Gradients that are left on another model's parameters would pass for this run's, and damage that model.
        for parameter in set(parameters_of(self.subject)).difference(parameters_of(*self.scope.run.modules)):
            parameter.grad = None
        update = self.updates[0]
        if self is update.optimizes[0] and (update.accumulation.length > 1 or update.scaling.present):
            for node in (each for outer in self.chain.nodes[: self.index] for each in (outer, *outer.inside())):
                is_between = node.number > update.last and not isinstance(node, UpdateNode) and not node.is_reduced
                if is_between and node.runs_users_code and not node.branches:
                    node.call = functools.partial(refuse_unfinished_gradients, node, update, node.call)

    def bind(self) -> None:
        self._has_layer_decay = any("lr_scale" in group for group in self.subject.param_groups)
        if self.brings_gradients and self.scope.process_group.size > 1:
            raise PipelineError(
                f"The closure of {self} makes gradients that no other process hears of.", "Write closure=True."
            )

    def act(self) -> None:
        self.take_turn()

    def take_turn(self) -> bool:
        """Step if it is time. False if another process skipped this place."""
        update, scope = self.updates[0], self.scope
        if not update.backwards and not update.enter(self.number):
            return False
        if update.due:
            if self.uses_collectives and scope.in_batch and not self.all_here():
                return False
            update.finish_gradients()
            if not self._has_had_gradients:
                check_gradients(self)
            has_stepped = self._step_with_layer_decay() if self._has_layer_decay else self._step()
            if not self._has_had_gradients:
                update.note_leftovers(self)
                self._has_had_gradients = True
            if has_stepped:
                update.stepped.append(self)
                scope.run.updates[self.subject] += 1
            else:
                scope.run.skipped += 1
        if self is update.optimizes[-1]:
            update.leave()
        return True

    def _step_with_layer_decay(self) -> bool:
        groups = self.subject.param_groups
        given = [group["lr"] for group in groups]
        for group, rate in zip(groups, learning_rates(self.subject)):
            group["lr"] = rate
        try:
            return self._step()
        finally:
            for group, rate in zip(groups, given):
                group["lr"] = rate

    def _step(self) -> bool:
        """Step, and say whether the weights really moved."""
        op, scaling = self.live, self.updates[0].scaling
        if scaling.enabled:
            return scaling.step(op.optimizer, *op.args, **op.kwargs)
        closure = op.closure if self._closures is None else self._closures.for_this_batch()
        arguments: tuple[Any, ...] = (closure, *op.args) if closure else op.args
        if arguments or op.kwargs:
            op.optimizer.step(*arguments, **op.kwargs)
        else:
            self.scope.backend.step(op.optimizer)
        return True


class UpdateGradScaler(Operation):
    """Let a ``torch.amp.GradScaler`` adapt, once per update. Without one, that happens after its last Optimize."""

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
        self.scaling.adapt()
