"""The objects that a Loop's operators hold or reach: modules, optimizers, schedulers, scalers and generators."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchpipe.core.held_objects import objects_of
from torchpipe.core.node import Node
from torchpipe.state.edits import Edits
from torchpipe.state.entries import full_name, numbered
from torchpipe.state.search import objects_with_state, without_hook_ids
from torchpipe.state.tracked import WEIGHTS_ONLY, Saved, Tracked
from torchpipe.state.tracked_modules import ParameterNames, TrackedModule
from torchpipe.state.tracked_optimizers import TrackedOptimizer, TrackedScheduler
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import overlap, unwrap
from torchpipe.utils.nested import tensors
from torchpipe.utils.state_dicts import is_optimizer, is_scheduler, is_sharded, objects_in

T = TypeVar("T", bound=Tracked)


class Objects:
    """Each object once, named after the Epoch and the attribute in which it first appears: ``train/optimizer``.

    An object that no operator holds directly is named by the path to it: ``train/Lambda.fn.critic``.
    """

    def __init__(self) -> None:
        self.named: dict[str, Tracked] = {}
        self.by_id: dict[int, Tracked] = {}
        self.device = torch.device("cpu")
        self.names = ParameterNames()

    def find(self, nodes: Sequence[Node[Any]]) -> None:
        """Search the nodes again. An object that is known already keeps what was recorded of it."""
        self._earlier, self.by_id, self.named = self.by_id, {}, {}
        self._layers: set[int] = set()
        # Epochs first, so that a module is named after the Epoch that runs it.
        nodes = sorted(nodes, key=lambda node: node.body is None)
        for node in nodes:
            if self.device.type == "cpu":
                self.device = node.scope.device
            for role, value in objects_of(node).items():
                self._add(full_name(node, role), value, is_found=False)
        if all(node.is_started for node in nodes):
            found = list(objects_with_state(nodes))
            for name, value in found:
                if not isinstance(value, Tensor) and id(value) not in self.by_id:
                    self._add(name, value, is_found=True)
            self._name_other_parameters([(name, value) for name, value in found if isinstance(value, Tensor)])
            self._mark_trained(nodes)
        del self._earlier

    def _add(self, name: str, value: Any, is_found: bool) -> None:
        value = unwrap(value) if isinstance(value, nn.Module) else value
        if id(value) in self.by_id:
            self.by_id[id(value)].roles.append(name)
            return
        if isinstance(value, nn.Module):
            if id(value) in self._layers or not value.state_dict():  # most criteria have no state
                return
            self._layers.update(map(id, value.modules()))
        tracked = self.by_id[id(value)] = self._earlier.get(id(value)) or self._track(value)
        tracked.name = next(free for n in itertools.count(1) if (free := numbered(name, n)) not in self.named)
        tracked.roles = [name]
        tracked.is_found = is_found
        self.named[tracked.name] = tracked
        if is_optimizer(value):
            # A wrapper such as SAM often leaves its inner optimizer out of its own state.
            for role, inner in objects_in(vars(value)).items():
                self._add(f"{tracked.name}/{role}", inner, is_found)

    def _track(self, value: Any) -> Tracked:
        if isinstance(value, nn.Module):
            return TrackedModule(value)
        if is_optimizer(value):
            return TrackedOptimizer(value, self.names)
        return TrackedScheduler(value) if is_scheduler(value) else Tracked(value)

    def _name_other_parameters(self, found: list[tuple[str, Tensor]]) -> None:
        """A parameter that is in no module is named after its optimizer, or else by the path to it."""
        named, outside = self.parameter_names().of, self.names.outside_modules
        for optimizer in self.of_kind(TrackedOptimizer):
            for number, parameter in enumerate(each for each in parameters_of(optimizer.value) if each not in named):
                outside.setdefault(parameter, (optimizer.name, str(number)))
        taken = set(outside.values())
        for path, parameter in found:
            if parameter not in named and parameter not in outside:
                outside[parameter] = next(name for n in itertools.count() if (name := (path, str(n))) not in taken)
                taken.add(outside[parameter])
        self.parameter_names()
        for optimizer in self.of_kind(TrackedOptimizer):
            optimizer.built_members = optimizer.built_members or optimizer.members()

    def _mark_trained(self, nodes: Sequence[Node[Any]]) -> None:
        stepped = set(parameters_of(*(each.value for each in self.of_kind(TrackedOptimizer))))
        of_epochs = {id(unwrap(root)) for node in nodes if node.body is not None for root in objects_of(node).values()}
        for module in self.of_kind(TrackedModule):
            module.is_trained = id(module.value) in of_epochs and not stepped.isdisjoint(module.value.parameters())

    def of_kind(self, kind: type[T]) -> list[T]:
        return [tracked for tracked in self.named.values() if isinstance(tracked, kind)]

    def modules(self) -> dict[str, nn.Module]:
        return {each.name: each.value for each in self.of_kind(TrackedModule) if not each.is_left_out}

    def trained_modules(self) -> dict[str, list[str]]:
        """By optimizer. ``load_checkpoint`` needs this to tell optimizers of equal shapes apart."""
        modules, optimizers = self.modules().items(), self.of_kind(TrackedOptimizer)
        return {each.name: [name for name, module in modules if overlap(each.value, module)] for each in optimizers}

    def _held(self, kind: type[T]) -> list[Any]:
        """The objects that operators hold directly. All ranks have these."""
        return [tracked.value for tracked in self.of_kind(kind) if not tracked.is_found]

    def parameters(self) -> list[Tensor]:
        """The parameters of all modules and optimizers, each once, in the order in which a checkpoint numbers them."""
        everything = [each.value for each in self.named.values() if isinstance(each, (TrackedModule, TrackedOptimizer))]
        return list(
            dict.fromkeys(parameters_of(*self._held(TrackedModule), *self._held(TrackedOptimizer), *everything))
        )

    def parameter_names(self) -> ParameterNames:
        """``names``, brought up to date."""
        self.names.update(self.of_kind(TrackedModule))
        return self.names

    def tensors(self, more: Iterable[nn.Module] = ()) -> list[Tensor]:
        """The weights and buffers that all ranks have, and those of ``more`` modules."""
        modules = dict.fromkeys([*self._held(TrackedModule), *more])
        stored = [value for module in modules for value in module.state_dict(keep_vars=True).values()]
        in_modules = set(parameters_of(*self._held(TrackedModule)))
        loose = [each for each in parameters_of(*self._held(TrackedOptimizer)) if each not in in_modules]
        sharded = filter(is_sharded, self.parameters())
        return list(dict.fromkeys(value for value in (*stored, *loose, *sharded) if isinstance(value, Tensor)))

    def found_tensors(self) -> dict[str, list[Tensor]]:
        """The weights and buffers of each module that no operator holds directly."""
        found = {each.name: each.value for each in self.of_kind(TrackedModule) if each.is_found}
        return {name: tensors(module.state_dict(keep_vars=True)) for name, module in found.items()}

    def describe(self) -> dict[str, dict[str, Any]]:
        """The settings of the optimizers and schedulers."""
        kinds = (TrackedOptimizer, TrackedScheduler)
        return {name: each.describe() for name, each in self.named.items() if isinstance(each, kinds)}

    def match(self, saved: Mapping[str, Saved], edits: Edits) -> dict[Tracked, Saved]:
        """The saved state that each object is to load. Raises if the run cannot resume, and changes nothing."""
        renamed = self.parameter_names().renamed = self._match_names(saved)
        sources = {self.named[own]: saved[theirs] for theirs, own in renamed.items()}
        new = [tracked for tracked in self.named.values() if tracked not in sources]
        for tracked in new:
            _report_new(tracked, edits)
        for name in (name for name in saved if name not in renamed):
            if not saved[name]["found"]:
                edits.conflict_now(f"{name} is gone", f"This checkpoint has {name}, and this Loop does not.")
            elif any(type(each.value).__name__ == saved[name]["type"] for each in new):
                edits.conflict(f"{name} is gone")  # if it was only renamed, it would lose its state
            else:
                edits.note(f"{name} is gone")
        return {each: state for each, state in sources.items() if "left out" not in state and each.fits(state, edits)}

    def _match_names(self, saved: Mapping[str, Saved]) -> dict[str, str]:
        """The script's name for each saved object. It differs if an edit has put another role before the first."""
        names: dict[str, str] = {}
        for tracked in self.named.values():
            free = (name for name in saved if name not in names and name not in self.named)
            of_its_type = (name for name in free if saved[name]["type"] == type(tracked.value).__name__)
            roles = set(map(without_hook_ids, tracked.roles))
            alike = [name for name in of_its_type if not roles.isdisjoint(map(without_hook_ids, saved[name]["roles"]))]
            if tracked.name in saved or len(alike) == 1:
                names[tracked.name if tracked.name in saved else alike[0]] = tracked.name
        return names


def _report_new(tracked: Tracked, edits: Edits) -> None:
    problem = f"This Loop has {tracked.name}, and this checkpoint does not."
    if isinstance(tracked, TrackedModule) and tracked.is_trained:
        raise CheckpointError(problem, WEIGHTS_ONLY)
    if tracked.is_found:
        edits.note(f"{tracked.name} is new")
    else:
        edits.conflict_now(f"{tracked.name} is new", problem)
    if isinstance(tracked, TrackedOptimizer):
        tracked.check_can_start_blank()
