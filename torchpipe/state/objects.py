"""The objects that a Loop's operators hold or reach: modules, optimizers, schedulers, scalers and generators."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchpipe.core.held_objects import objects_of
from torchpipe.core.node import Node
from torchpipe.state.edits import Edits
from torchpipe.state.scheduler_states import is_optimizer, is_scheduler
from torchpipe.state.search import search
from torchpipe.state.tracked import WEIGHTS_ONLY, Saved, Tracked, TrackedScheduler
from torchpipe.state.tracked_modules import TrackedModule, weights_difference
from torchpipe.state.tracked_optimizers import Name, TrackedOptimizer
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import parameters_of, unwrap
from torchpipe.utils.state_dicts import is_sharded, objects_in

__all__ = ["Objects", "weights_difference"]

T = TypeVar("T", bound=Tracked)


class Objects:
    """Each object once, named for the Epoch and the role in which it first appears, as in ``train/optimizer``.

    One that no operator names has the path to it for a role, as in ``train/Lambda.fn.critic``.
    """

    def __init__(self) -> None:
        self.named: dict[str, Tracked] = {}
        self.device = torch.device("cpu")
        self._by_id: dict[int, Tracked] = {}
        self._inside: set[int] = set()  # the layers of known modules
        self._strays: dict[Tensor, Name] = {}  # the parameters that were in no module when they were first seen
        self._names: dict[Tensor, Name] = {}
        self._called: dict[Name, Tensor] = {}
        self._in_modules: set[Tensor] = set()
        self._renamed: dict[str, str] = {}  # the own name of each object in the checkpoint that is being loaded

    def find(self, nodes: Sequence[Node[Any]]) -> None:
        """Look again. What was noted of an object that is known already stays."""
        earlier, self._by_id = self._by_id, {}
        self.named = {}
        self._inside = set()
        # Epochs first, so that a module is named for the Epoch that runs it.
        nodes = sorted(nodes, key=lambda node: node.body is None)
        for node in nodes:
            scope = node.scope
            if self.device.type == "cpu":
                self.device = scope.device
            for role, value in objects_of(node).items():
                self._add(f"{scope.name}/{role}" if scope.name else role, value, earlier, is_found=False)
        if all(node.is_started for node in nodes):
            self._add_found(list(search(nodes)), earlier)
            self._note_trained(nodes)

    def _add_found(self, found: list[tuple[str, Any]], earlier: dict[int, Tracked]) -> None:
        for name, value in found:
            if not isinstance(value, Tensor) and id(value) not in self._by_id:
                self._add(name, value, earlier, is_found=True)
        self.name_parameters()
        for optimizer in self.of_kind(TrackedOptimizer):
            strays = (parameter for parameter in parameters_of(optimizer.value) if parameter not in self._names)
            for number, parameter in enumerate(strays):
                self._strays.setdefault(parameter, (optimizer.name, str(number)))
        taken = set(self._strays.values())
        for name, value in found:
            if isinstance(value, Tensor) and value not in self._names and value not in self._strays:
                free = next((name, str(number)) for number in itertools.count() if (name, str(number)) not in taken)
                self._strays[value] = free
                taken.add(free)
        self.name_parameters()
        for optimizer in self.of_kind(TrackedOptimizer):
            optimizer.note_members()

    def _add(self, name: str, value: Any, earlier: dict[int, Tracked], is_found: bool) -> None:
        value = unwrap(value) if isinstance(value, nn.Module) else value
        if id(value) in self._by_id:
            self._by_id[id(value)].roles.append(name)
            return
        if isinstance(value, nn.Module):
            if id(value) in self._inside or not value.state_dict():  # as most criteria have none
                return
            self._inside.update(map(id, value.modules()))
        tracked = self._by_id[id(value)] = earlier.get(id(value)) or self._tracked(value)
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        tracked.name = next(free for free in names if free not in self.named)
        tracked.roles = [name]
        tracked.is_found = is_found
        self.named[tracked.name] = tracked
        if is_optimizer(value):
            # A wrapper such as SAM often leaves its inner optimizer out of its own state.
            for role, inner in objects_in(vars(value)).items():
                self._add(f"{tracked.name}/{role}", inner, earlier, is_found)

    def _tracked(self, value: Any) -> Tracked:
        if isinstance(value, nn.Module):
            return TrackedModule(value)
        if is_optimizer(value):
            return TrackedOptimizer(value, weakref.proxy(self))  # a cycle would keep a dropped model alive
        return TrackedScheduler(value) if is_scheduler(value) else Tracked(value)

    def _note_trained(self, nodes: Sequence[Node[Any]]) -> None:
        stepped = set(parameters_of(*(each.value for each in self.of_kind(TrackedOptimizer))))
        run = {id(unwrap(root)) for node in nodes if node.body is not None for root in objects_of(node).values()}
        for module in self.of_kind(TrackedModule):
            is_stepped = not stepped.isdisjoint(module.value.parameters())
            module.is_trained = is_stepped and id(module.value) in run

    def of_kind(self, kind: type[T]) -> list[T]:
        return [tracked for tracked in self.named.values() if isinstance(tracked, kind)]

    def tracked(self, value: Any) -> Tracked | None:
        return self._by_id.get(id(value))

    def modules(self) -> dict[str, nn.Module]:
        return {each.name: each.value for each in self.of_kind(TrackedModule) if not each.is_left_out}

    def _named_by_operators(self, kind: type[T]) -> list[Any]:
        return [tracked.value for tracked in self.of_kind(kind) if not tracked.is_found]

    def parameters(self) -> list[Tensor]:
        """Those of all modules and optimizers, each once, in the order in which a checkpoint numbers them."""
        holders = [*self._named_by_operators(TrackedModule), *self._named_by_operators(TrackedOptimizer)]
        found = [each.value for each in self.named.values() if isinstance(each, (TrackedModule, TrackedOptimizer))]
        return list(dict.fromkeys(parameters_of(*holders, *found)))

    def tensors(self, more: Iterable[nn.Module] = ()) -> list[Tensor]:
        """The weights and buffers that all processes have, and those of ``more`` modules."""
        modules = dict.fromkeys([*self._named_by_operators(TrackedModule), *more])
        stored = [value for module in modules for value in module.state_dict(keep_vars=True).values()]
        in_modules = set(parameters_of(*self._named_by_operators(TrackedModule)))
        loose = [p for p in parameters_of(*self._named_by_operators(TrackedOptimizer)) if p not in in_modules]
        sharded = filter(is_sharded, self.parameters())
        return list(dict.fromkeys(value for value in (*stored, *loose, *sharded) if isinstance(value, Tensor)))

    def name_parameters(self) -> None:
        """Call this before ``name_of``, ``called`` and ``is_loose``, since a run may have replaced some."""
        modules = self.of_kind(TrackedModule)
        self._called = {(each.name, key): value for each in modules for key, value in each.parameters().items()}
        self._called |= {name: parameter for parameter, name in self._strays.items()}
        self._names = {parameter: name for name, parameter in reversed(self._called.items())}
        self._in_modules = set(parameters_of(*self._named_by_operators(TrackedModule)))

    def name_of(self, parameter: Tensor) -> Name | None:
        return self._names.get(parameter)

    def called(self, name: Name | None) -> Tensor | None:
        return None if name is None else self._called.get((self._renamed.get(name[0], name[0]), name[1]))

    def is_loose(self, parameter: Tensor) -> bool:
        return parameter not in self._in_modules

    def match(self, saved: Mapping[str, Saved], edits: Edits, knows_found: bool) -> dict[Tracked, Saved]:
        """The saved state that each object is to load. It raises if the run cannot carry on, and changes nothing.

        ``knows_found`` says that the checkpoint is from a release that saves the objects that are found.
        """
        self._renamed = self._partners(saved)
        self.name_parameters()
        sources = {self.named[own]: saved[theirs] for theirs, own in self._renamed.items()}
        for tracked in self.named.values():
            if tracked not in sources and (knows_found or not tracked.is_found):
                self._report_new(tracked, edits)
        for name in (name for name in saved if name not in self._renamed):
            difference = f"{name} is gone"
            if saved[name].get("found"):
                is_replaced = any(
                    each.kind == saved[name]["type"] and each not in sources for each in self.named.values()
                )
                (edits.conflict if is_replaced else edits.note)(difference)  # renamed, it would lose its state
            else:
                edits.require(difference, f"This checkpoint has {name}, and this Loop does not.")
        return {each: state for each, state in sources.items() if "left out" not in state and each.fits(state, edits)}

    def _partners(self, saved: Mapping[str, Saved]) -> dict[str, str]:
        """An object has the name of its first role, which changes when an edit puts another role before that."""
        partners = {name: name for name in self.named if name in saved}
        for tracked in (each for each in self.named.values() if each.name not in saved):
            free = (name for name in saved if name not in partners and saved[name]["type"] == tracked.kind)
            alike = [name for name in free if not {*saved[name].get("roles", [name])}.isdisjoint(tracked.roles)]
            if len(alike) == 1:
                partners[alike[0]] = tracked.name
        return dict(sorted(partners.items(), key=lambda pair: list(self.named).index(pair[1])))

    def _report_new(self, tracked: Tracked, edits: Edits) -> None:
        problem = f"This Loop has {tracked.name}, and this checkpoint does not."
        if isinstance(tracked, TrackedModule) and tracked.is_trained:
            raise CheckpointError(problem, WEIGHTS_ONLY)
        if tracked.is_found:
            edits.note(f"{tracked.name} is new")
        else:
            edits.require(f"{tracked.name} is new", problem)
        if isinstance(tracked, TrackedOptimizer):
            tracked.check_can_start_afresh()

    @contextlib.contextmanager
    def groups_kept(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.of_kind(TrackedOptimizer):
                stack.enter_context(optimizer.groups_kept())
            yield
