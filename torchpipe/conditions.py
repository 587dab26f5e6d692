"""Operators that run a branch under other conditions: in one process only, or as evaluation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchpipe.base.errors import PipelineError
from torchpipe.base.modules import evaluating
from torchpipe.base.optimizer_modes import in_eval_mode
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.pace import Pace
from torchpipe.core.place import SKIP, CopiedPlace, Place
from torchpipe.core.update import Member, Role


class OnMain(Operation):
    """Run ``op`` on rank 0 only, and not under ``tp.check`` or ``tp.profile``, and pass the input on.

    It is for files and uploads. The other processes wait, and a failure is raised on all of them.
    """

    __place__: "_OnMainPlace"

    def __init__(self, op: Operand) -> None:
        self.op = as_operator(op)

    def forward(self, data: Any) -> Any:
        place = self.__place__
        if place.gathered or place.all_here():
            place.on_main(functools.partial(place.branches[0].run, data))
        return data

    def __make_place__(self) -> Place[Any]:
        return _OnMainPlace(self)


class _OnMainPlace(CopiedPlace[OnMain]):
    branch_names = ("op",)
    conditional = passes_input = needs_all_ranks = True
    recorded = False

    def check(self) -> None:
        self.meets = not self.gathered
        for place in self.inside():
            if place.needs_all_ranks:
                self._refuse(place)
            place.meets = False

    def allow_meeting(self, inner: Place[Any]) -> None:
        if not inner.gathered:
            self._refuse(inner)

    def _refuse(self, inner: Place[Any]) -> None:
        raise PipelineError(
            f"{inner} needs all processes, and OnMain runs in one.",
            "Move it out, and give OnMain only what writes or sends its result.",
        )

    def on_main(self, action: Callable[[], Any]) -> None:
        def without_result() -> None:  # which might not be fit to send to the others
            action()

        if not self.scope.run.trial:
            self.scope.team.on_main(without_result)

    def expect(self, pace: Pace) -> Pace:
        self.pace = pace
        self.branches[0].expect(pace)
        return pace

    def end_pass(self) -> Any:
        self.on_main(self.branches[0].end_pass)
        return SKIP


class Evaluating(Operation):
    """Give the output of ``op``, run as an evaluation pass would run it.

    The Loop's modules are in eval mode, autograd is off, and training's random numbers are left alone.
    """

    __place__: "_EvaluatingPlace"

    def __init__(self, op: Operand) -> None:
        self.op = as_operator(op)

    def forward(self, data: Any) -> Any:
        with self.__place__.evaluating():
            return self.__place__.branches[0].run(data)

    def __make_place__(self) -> Place[Any]:
        return _EvaluatingPlace(self)


class _EvaluatingPlace(CopiedPlace[Evaluating]):
    branch_names = ("op",)
    gives_branch_output = cuts_graph = True
    recorded = False

    def check(self) -> None:
        for place in self.inside():
            trains = place.body is not None and any(isinstance(inner, Member) for inner in place.body.places)
            if trains or (isinstance(place, Member) and place.role in (Role.BACKWARD, Role.OPTIMIZE)):
                raise PipelineError(f"{place} trains, and stands inside Evaluating.", "Move it out.")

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

    def expect(self, pace: Pace) -> Pace:
        self.pace = pace
        return self.branches[0].expect(pace)

    def end_pass(self) -> Any:
        with self.evaluating():
            return self.branches[0].end_pass()
