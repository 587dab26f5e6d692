"""Parts of a Loop that hold another model or optimizer than the Loop trains, as after a skipped notebook cell."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torchpipe.base.devices import named_roots
from torchpipe.base.modules import parameters_of
from torchpipe.callbacks import EarlyStop, Save, Unfreeze
from torchpipe.checkpoint import reach
from torchpipe.core.place import Place
from torchpipe.core.plan import Plan
from torchpipe.pytorch import EMA, ZeroGrad
from torchpipe.pytorch.schedule import SchedulePlace
from torchpipe.run.stage import EpochPlace

_REPAIR = "Build it again from the {} in use. In a notebook, run its cell again."


class Strays:
    """Compares what each part holds with what the Loop trains, or may change in any other way."""

    def __init__(self, plans: list[Plan], epochs: list[EpochPlace]) -> None:
        self.places = [place for plan in plans for place in plan.places]
        self.epochs = epochs
        self.optimizers = [each for plan in plans for update in plan.updates for each in update.optimizers()]
        trained = [root for epoch in epochs if epoch.op.train for root in named_roots(epoch.op.module).values()]
        self.trained = set(parameters_of(*trained, *self.optimizers))

    def found(self) -> Iterator[tuple[Place[Any], str, str]]:
        """Each such part, with the problem and its repair."""
        if not self.trained:
            return
        for place in self.places:
            module = _module_of(place)
            if module is not None and self._is_stray([module]):
                problem = f"{place} holds a {type(module).__name__} that nothing in this Loop trains."
                yield place, problem, _REPAIR.format("model")
            elif isinstance(place, SchedulePlace) and self._is_never_stepped(place.optimizer):
                problem = f"{place} sets the rate of an optimizer that nothing in this Loop steps."
                yield place, problem, _REPAIR.format("optimizer")
        # What is evaluated only once, in AtStart or AtEnd, is a baseline.
        evaluations = [epoch for epoch in self.epochs if not epoch.op.train and epoch.plan.steps and epoch.once is None]
        strays = [epoch for epoch in evaluations if self._is_stray(list(named_roots(epoch.op.module).values()))]
        # Beside an evaluation of the trained model, that of another is a baseline.
        if len(strays) == len(evaluations):
            for epoch in strays:
                problem = f"The Epoch {epoch.plan.scope.name!r} evaluates a model that nothing in this Loop trains."
                repair = _REPAIR.format("model") + " If it is a baseline, freeze it with requires_grad_(False)."
                yield epoch, problem, repair

    def _is_stray(self, modules: list[nn.Module]) -> bool:
        """A frozen model is a teacher, an average or a baseline."""
        parameters = parameters_of(*modules)
        if not any(parameter.requires_grad for parameter in parameters) or not self.trained.isdisjoint(parameters):
            return False
        return {each for each in self._reached if isinstance(each, Tensor)}.isdisjoint(parameters)

    def _is_never_stepped(self, optimizer: Any) -> bool:
        """A wrapper shares its groups with the optimizer inside it, or holds that one."""
        if not hasattr(optimizer, "param_groups") or any(optimizer is each for each in self.optimizers):
            return False
        others = [each for each in self._reached if not isinstance(each, type) and hasattr(type(each), "step")]
        groups = [group for each in others for group in getattr(each, "param_groups", ())]
        return not any(own is group for own in optimizer.param_groups for group in groups)

    @functools.cached_property
    def _reached(self) -> list[Any]:
        """All that the other operators can reach, and so may change."""
        roots = [epoch.op.module for epoch in self.epochs if epoch.op.train]
        for place in self.places:
            if isinstance(place.op, EMA):
                roots.append(place.op.module)
            elif not (
                _module_of(place) or isinstance(place, (SchedulePlace, EpochPlace)) or isinstance(place.op, ZeroGrad)
            ):
                roots += [value for name, value in vars(place.live).items() if name not in place.branch_names]
                roots.append(type(place.op))
        return [found for _, found in reach.reachable((("", root) for root in roots), set(map(id, self.places)))]


def _module_of(place: Place[Any]) -> nn.Module | None:
    """The module of an operator that is pointless unless something trains it."""
    op = place.op
    if isinstance(op, EMA):
        source: nn.Module = getattr(place, "subject")  # noqa: B009
        return source
    if isinstance(op, EarlyStop):
        return op.restore
    return op.module if isinstance(op, (Save, Unfreeze)) else None
