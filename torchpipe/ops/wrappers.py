"""Operators that run a branch under other conditions: in one process only, or as evaluation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import SKIP, CopiedNode, Node
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.update import Role, UpdateNode
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.modules import evaluating
from torchpipe.utils.optimizer_modes import in_eval_mode


class OnMain(Operation):
    """Run ``op`` on rank 0 only, and not under ``tp.check`` or ``tp.profile``, and pass the input on.

    It is for files and uploads. The other processes wait, and a failure is raised on all of them.
    """

    __node__: "_OnMainNode"

    def __init__(self, op: Operand) -> None:
        self.op = as_operator(op)

    def forward(self, data: Any) -> Any:
        node = self.__node__
        if node.is_reduced or node.all_here():
            node.on_main(functools.partial(node.branches[0].run, data))
        return data

    def __make_node__(self) -> Node[Any]:
        return _OnMainNode(self)


class _OnMainNode(CopiedNode[OnMain]):
    branch_names = ("op",)
    conditional = passes_input = needs_all_ranks = True
    recorded = False

    def check(self) -> None:
        self.uses_collectives = not self.is_reduced
        for node in self.inside():
            if node.needs_all_ranks:
                self._refuse(node)
            node.uses_collectives = False

    def allow_meeting(self, inner: Node[Any]) -> None:
        if not inner.is_reduced:
            self._refuse(inner)

    def _refuse(self, inner: Node[Any]) -> None:
        raise PipelineError(
            f"{inner} needs all processes, and OnMain runs in one.",
            "Move it out, and give OnMain only what writes or sends its result.",
        )

    def on_main(self, action: Callable[[], Any]) -> None:
        def without_result() -> None:  # which might not be fit to send to the others
            action()

        if not self.scope.run.trial:
            self.scope.process_group.on_main(without_result)

    def expect(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        self.branches[0].expect(frequency)
        return frequency

    def end_pass(self) -> Any:
        self.on_main(self.branches[0].end_pass)
        return SKIP


class Evaluating(Operation):
    """Give the output of ``op``, run as an evaluation pass would run it.

    The Loop's modules are in eval mode, autograd is off, and training's random numbers are left alone.
    """

    __node__: "_EvaluatingNode"

    def __init__(self, op: Operand) -> None:
        self.op = as_operator(op)

    def forward(self, data: Any) -> Any:
        with self.__node__.evaluating():
            return self.__node__.branches[0].run(data)

    def __make_node__(self) -> Node[Any]:
        return _EvaluatingNode(self)


class _EvaluatingNode(CopiedNode[Evaluating]):
    branch_names = ("op",)
    gives_branch_output = cuts_graph = True
    recorded = False

    def check(self) -> None:
        for node in self.inside():
            trains = node.body is not None and any(isinstance(inner, UpdateNode) for inner in node.body.nodes)
            if trains or (isinstance(node, UpdateNode) and node.role in (Role.BACKWARD, Role.OPTIMIZE)):
                raise PipelineError(f"{node} trains, and stands inside Evaluating.", "Move it out.")

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        scope = self.scope
        training, sample = scope.training, scope.sample
        scope.training = False
        try:
            with (
                torch.no_grad(),
                scope.run.own_random_numbers(),
                evaluating(scope.run.modules),
                in_eval_mode(scope.run.switched_optimizers),
            ):
                yield
        finally:
            scope.training, scope.sample = training, sample

    def expect(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        return self.branches[0].expect(frequency)

    def end_pass(self) -> Any:
        with self.evaluating():
            return self.branches[0].end_pass()
