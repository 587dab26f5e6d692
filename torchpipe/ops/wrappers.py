"""Operators that run a branch on rank 0 only, or in eval mode."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchpipe.core.context import needs_all_ranks
from torchpipe.core.frequency import Frequency
from torchpipe.core.node import SKIP, CopiedNode, Node, Role, barrier, inside
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.traits import Traits
from torchpipe.core.update import is_update_node
from torchpipe.utils import launcher
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import evaluating
from torchpipe.utils.optimizer_modes import in_eval_mode

_WRAPPER = Traits(is_opaque=False, required_in_checkpoint=False)


class OnMain(Operation):
    """Run ``op`` on rank 0 only, and not under ``tp.check`` or ``tp.profile``, and pass the input on.

    It is for files and uploads. The other processes wait, and a failure is raised on all of them.

    A ``tp.predict``, a Loop or a Feed inside it works alone, on all the data, unless the model is sharded. It refuses
    operators that need all processes.
    """

    __node__: "_OnMainNode"
    traits = _WRAPPER

    def __init__(self, op: Operand) -> None:
        self.op = as_operator(op)

    def forward(self, data: Any) -> Any:
        node = self.__node__
        if node.is_reduced or barrier(node):
            node.on_main(functools.partial(node.branches[0].run, data))
        return data

    def __make_node__(self) -> Node[Any]:
        return _OnMainNode(self)


class _OnMainNode(CopiedNode[OnMain]):
    branch_names = ("op",)

    def __init__(self, op: OnMain) -> None:
        super().__init__(op, conditional=True, passes_input=True, needs_all_ranks=True)
        self.label = type(op).__name__

    def check(self) -> None:
        self.traits = self.traits.replace(uses_collectives=not self.is_reduced)
        for node in inside(self):
            if node.traits.needs_all_ranks:
                raise needs_all_ranks(node)
            node.traits = node.traits.replace(uses_collectives=False)
            node.is_main_only = True

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        self.branches[0].infer(frequency)
        return frequency

    def on_main(self, action: Callable[[], Any]) -> None:
        def without_result() -> None:  # the result would be sent to the other ranks, and may not pickle
            with launcher.alone(is_seen=False):
                action()

        if not self.scope.run.trial:
            self.scope.process_group.on_main(without_result)

    def end_pass(self) -> Any:
        self.on_main(self.branches[0].end_pass)
        return SKIP


class Evaluating(Operation):
    """Give the output of ``op``, run as an evaluation pass would run it.

    The Loop's modules are in eval mode, autograd is off, and training's random numbers are left alone.
    """

    __node__: "_EvaluatingNode"
    traits = _WRAPPER

    def __init__(self, op: Operand) -> None:
        self.op = as_operator(op)

    def forward(self, data: Any) -> Any:
        with self.__node__.evaluating():
            return self.__node__.branches[0].run(data)

    def __make_node__(self) -> Node[Any]:
        return _EvaluatingNode(self)


class _EvaluatingNode(CopiedNode[Evaluating]):
    branch_names = ("op",)

    def __init__(self, op: Evaluating) -> None:
        super().__init__(op, returns_branch_output=True, cuts_graph=True)
        self.label = type(op).__name__

    def check(self) -> None:
        for node in inside(self):
            is_training_epoch = node.body is not None and any(map(is_update_node, node.body.nodes))
            if is_training_epoch or node.role in (Role.BACKWARD, Role.OPTIMIZE):
                raise PipelineError(f"{node} trains, and stands inside Evaluating.", "Move it out.")

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        scope = self.scope
        training, sample = scope.training, scope.sample
        scope.training = False
        try:
            with (
                torch.no_grad(),
                scope.run.own_rng(),
                evaluating(scope.run.modules),
                in_eval_mode(scope.run.optimizers_in_train_mode),
            ):
                yield
        finally:
            scope.training, scope.sample = training, sample

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        return self.branches[0].infer(frequency)

    def end_pass(self) -> Any:
        with self.evaluating():
            return self.branches[0].end_pass()
