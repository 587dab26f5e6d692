"""Operators that watch a value, stop the run or unfreeze a module. All of them pass their input on."""

import functools
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchpipe.core.context import context
from torchpipe.core.metrics_buffer import one_number
from torchpipe.core.node import SKIP, Node
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.protocols import Call
from torchpipe.core.stateful import Stateful, StatefulNode
from torchpipe.core.traits import Traits
from torchpipe.utils.devices import named_roots
from torchpipe.utils.errors import PipelineError, one_of, whole_number
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import copy_of_weights, load_plain_weights, overlap, tie
from torchpipe.utils.nested import leaves
from torchpipe.utils.reprs import short_repr

Mode = Literal["auto", "min", "max"]


CALLBACK_TRAITS = Traits(is_opaque=False, passes_input=True)
_STOP_TRAITS = CALLBACK_TRAITS.replace(needs_history=True, required_in_checkpoint=False)


class CallbackNode(StatefulNode[Stateful]):
    """The node of a built-in callback. It resolves ``mode="auto"``, and uses collectives only where they are needed.

    Args:
        op: The callback.
        subject: The module that it acts on, if any.
        watches: It calls ``mean_over_ranks``.
        needs_all_ranks: It changes or gathers the model, which all processes must do alike.
    """

    saves_all = False

    def __init__(self, op: Stateful, subject: nn.Module | None, *, watches: bool, needs_all_ranks: bool) -> None:
        super().__init__(op, needs_history=watches, needs_all_ranks=needs_all_ranks)
        self.subject = subject
        self.needs_direction = getattr(op, "mode", None) == "auto"
        self.free_arguments = ("patience", "keep", "top", "save_frozen")

    def check(self) -> None:
        traits, gets_batches = self.traits, not self.is_reduced
        self.traits = traits.replace(
            uses_collectives=gets_batches and (traits.needs_history or traits.is_opaque),
            needs_all_ranks=traits.needs_all_ranks or (gets_batches and traits.needs_history),
        )

    def start(self) -> None:
        super().start()
        self._resolve_mode()

    def bind(self) -> Call:
        forward = super().bind()

        def with_mode(data: Any) -> Any:
            self._resolve_mode()  # the first output of an operator upstream may have changed the direction
            return forward(data)

        return with_mode

    def _resolve_mode(self) -> None:
        if self.needs_direction:
            vars(self.live)["mode"] = self.given["mode"] = self.direction


def is_better(value: float, best: float | None, mode: Mode, delta: float = 0.0) -> bool:
    if best is None:
        return not math.isnan(value)
    return value < best - delta if mode == "min" else value > best + delta


def _delta(owner: str, delta: float) -> float:
    if not delta >= 0:
        repair = "Write 0 to count any gain." if math.isnan(delta) else f"Write {-delta}."
        raise PipelineError(f"{owner}'s delta is the least gain that counts, in either mode.", repair)
    return delta


def checked_module(owner: str, module: Any) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise PipelineError(
            f"{owner} needs a module, not {short_repr(module)}.", "Wrap several in a torch.nn.ModuleDict."
        )
    return module


class OnBest(Stateful):
    """Give ``op`` each value that is a new best, and pass the input on. A value is the best once ``op`` has succeeded.

    Args:
        op: The branch. For one that writes a file, write ``OnBest(OnMain(write))``.
        mode: As for :class:`EarlyStop`.
        delta: The least gain that counts.
    """

    traits = CALLBACK_TRAITS
    _best: float | None = None

    def __init__(self, op: Operand, mode: Mode = "auto", delta: float = 0.0) -> None:
        self.op = as_operator(op)
        self.mode = one_of("mode", mode, "auto", "min", "max")
        self.delta = _delta("OnBest", delta)

    def forward(self, data: Any) -> Any:
        value = context().mean_over_ranks(one_number("OnBest", data))
        if value is None:
            return SKIP
        if is_better(value, self._best, self.mode, self.delta):
            self.op(data)
            self._best = value
        return data

    def __make_node__(self) -> Node[Any]:
        node = CallbackNode(self, None, watches=True, needs_all_ranks=False)
        node.saves_all = True
        return node


class EarlyStop(Stateful):
    """Stop at the ``patience``-th value in a row that does not beat the best by more than ``delta``.

    Args:
        patience: How many such values end the run. With None it never stops, and only does what ``restore`` says.
        mode: ``"min"`` or ``"max"``, whichever is better. With ``"auto"``, a loss falls, and so does a value whose name
            ends in "loss". A metric has ``higher_is_better``. Any other value is refused. NaN is never best.
        delta: The least gain that counts.
        restore: A module that gets its best weights back at any normal end of the run. So do the criteria of its
            Steps, and those parameters of its optimizers that are in no module, such as a learned temperature.

    Example::

        stop = tp.Select("loss") ** tp.EarlyStop(patience=3, restore=net)
        tp.Loop(train, valid ** stop, epochs=20).run()
    """

    traits = CALLBACK_TRAITS
    _best: float | None = None
    _misses = 0
    _best_weights: dict[str, Any] | None = None
    _best_others: list[Tensor | None] | None = None

    def __init__(
        self, patience: int | None, mode: Mode = "auto", delta: float = 0.0, restore: nn.Module | None = None
    ) -> None:
        self.patience = None if patience is None and restore is not None else whole_number("patience", patience)
        self.mode = one_of("mode", mode, "auto", "min", "max")
        self.delta = _delta("EarlyStop", delta)
        self.restore = None if restore is None else checked_module("EarlyStop(restore=...)", restore)

    def forward(self, data: Any) -> Any:
        value = context().mean_over_ranks(one_number("EarlyStop", data))
        if value is None:
            return SKIP
        if is_better(value, self._best, self.mode, self.delta):
            self._best, self._misses = value, 0
            if self.restore is not None:
                self._best_weights = tie(copy_of_weights(self.restore), self.restore)
                self._best_others = list(map(_copy_if_learned, _trained_with(self.restore)))
            return data
        self._misses += 1
        if self.patience is None:
            return data
        if self._misses >= self.patience:
            best = "none was a number" if self._best is None else f"the best was {self._best:.6g}"
            context().stop(f"EarlyStop: no gain in {self._misses} values; {best}")
        return data

    def end_run(self) -> Callable[[], Any] | None:
        if self.restore is None or self._best_weights is None:
            return None
        others = _trained_with(self.restore)
        last = copy_of_weights(self.restore), list(map(_copy_if_learned, others))
        _load(self.restore, others, self._best_weights, self._best_others or [])
        return functools.partial(_load, self.restore, others, *last)

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "misses": self._misses,
            "best_weights": self._best_weights,
            "best_others": self._best_others,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"]
        self._misses = state["misses"]
        self._best_weights = state["best_weights"]
        self._best_others = state["best_others"]

    def __make_node__(self) -> Node[Any]:
        return CallbackNode(self, self.restore, watches=True, needs_all_ranks=True)


def _trained_with(module: nn.Module) -> list[Tensor]:
    """The tensors of the module's criteria, and those parameters of its optimizers that are in no module."""
    run = context()._scope.run
    plans = [
        plan for plan in run.plans if any(overlap(module, root) for root in named_roots(plan.scope.module).values())
    ]
    criteria = [criterion for plan in plans for criterion in plan.criteria()]
    stepped = parameters_of(*(optimizer for optimizer in run.optimizers if overlap(optimizer, module)))
    in_modules = set(parameters_of(*run.modules))
    found = [tensor for criterion in criteria for tensor in (*criterion.parameters(), *criterion.buffers())]
    return list(dict.fromkeys([*found, *(parameter for parameter in stepped if parameter not in in_modules)]))


def _copy_if_learned(tensor: Tensor) -> Tensor | None:
    """None for a frozen parameter, such as a teacher's."""
    return None if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else tensor.detach().clone()


def _load(module: nn.Module, others: list[Tensor], weights: dict[str, Any], values: list[Tensor | None]) -> None:
    load_plain_weights(module, weights)
    for tensor, value in zip(others, values):
        if value is not None and value.shape == tensor.shape:
            tensor.detach().copy_(value)


class StopAfter(Operation):
    """Stop at the first value that arrives after the run has gone on for ``seconds``, counting across restarts.

    For a job's time limit, rely on SIGTERM instead.
    """

    traits = _STOP_TRAITS

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not self.seconds >= 0:
            raise PipelineError(f"StopAfter needs a time that is not negative, not {seconds!r}.")

    def forward(self, data: Any) -> Any:
        here = context()
        if here.seconds >= self.seconds:
            here.stop(f"StopAfter: {self.seconds:g} seconds have passed")
        return data

    def __make_node__(self) -> Node[Any]:
        node = Node(self)
        node.may_stop = True
        node.free_arguments = ("seconds",)
        return node


class StopOnNan(Operation):
    """On a NaN or an infinity anywhere in the input, return SKIP and end the run without a checkpoint.

    Before Backward, it keeps the value away from the weights. It reads each value, which is a host sync.
    """

    traits = _STOP_TRAITS

    def forward(self, data: Any) -> Any:
        here = context()
        if here.size == 0 or all(map(_is_finite, leaves(data))):
            return data
        when = f"at step {here.step} (epoch {here.epoch}, batch {here.batch})"
        here.stop(f"StopOnNan: a value is not finite {when}", checkpoint=False)
        return SKIP

    def __make_node__(self) -> Node[Any]:
        node = Node(self)
        node.may_stop = True
        return node


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    return not hasattr(value, "__float__") or bool(torch.as_tensor(value, dtype=torch.float64).isfinite().all())


class Unfreeze(Stateful):
    """Let ``n`` values pass, and at the next one make all of a module's parameters trainable.

    The optimizer must already hold them; it skips them while they are frozen.

    A batch norm that ``tp.models.freeze`` has frozen keeps its statistics until ``tp.models.unfreeze``.
    """

    traits = CALLBACK_TRAITS

    _seen = 0

    def __init__(self, module: nn.Module, n: int = 0) -> None:
        self.module = checked_module("Unfreeze", module)
        self.n = whole_number("Unfreeze's n", n, least=0)

    def forward(self, data: Any) -> Any:
        if self._seen == self.n:
            for parameter in self.module.parameters():
                parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
        self._seen += 1
        return data

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = state["seen"]

    def __make_node__(self) -> Node[Any]:
        return CallbackNode(self, self.module, watches=False, needs_all_ranks=True)
