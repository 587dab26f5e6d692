"""A chain, resolved once: each operator gets a place that holds its running state."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchpipe.core.context import Context
from torchpipe.core.devices import device_of, named_roots, resolve_device
from torchpipe.core.errors import PipelineError
from torchpipe.core.linking import link_updates
from torchpipe.core.nested import map_leaves, mover
from torchpipe.core.operation import SKIP, Counts, Operation, sequence

if TYPE_CHECKING:
    from torchpipe.core.team import Team


class Place:
    """One operator at one position.

    Attributes:
        op: The operator as it was written.
        live: The object that runs here.
        call: What a value is given to. Tools that time or capture a place replace it.
        number: Its rank in running order.
        source: The nearest place upstream that made the value it gets.
        gathered: Whether it gets results, which all ranks share, and not batches: right of an accumulator or an Epoch.
    """

    def __init__(self, op: Operation, chain: "Chain", before: "Place | None") -> None:
        self.op, self.chain, self.plan = op, chain, chain.plan
        self.index, self.number = len(chain.places), len(self.plan.places)
        self.plan.places.append(self)
        self.source: Place | None
        self.gathered: bool
        if before is not None:
            self.source = before.source if before.op._passes_input else before
            self.gathered = before.gathered or before.gathers
        else:
            owner = chain.owner
            self.source, self.gathered = (
                (None, self.plan.per_round) if owner is None else (owner.source, owner.gathered)
            )
        self.branches = [Chain(branch, self.plan, self, number) for number, branch in enumerate(op._branches())]
        self.gathers: bool = op._role == "accumulator" or (
            not op._passes_input and bool(self.branches) and all(branch.gathers for branch in self.branches)
        )
        self.live = op._instantiate(self)
        self.call: Callable[[Any], Any] = self._on_result if self.gathered else self.live.forward

    def _on_result(self, data: Any) -> Any:
        with self.plan.context._on_result():
            return self.live.forward(data)

    def inside(self) -> "Iterator[Place]":
        """This place and all those in its branches."""
        yield self
        for branch in self.branches:
            for place in branch.places:
                yield from place.inside()

    def upstream(self) -> "Iterator[Place]":
        """The places that made the value it gets, nearest first."""
        place = self.source
        while place is not None:
            yield place
            place = place.source

    def agreed(self, number: float) -> float | None:
        """A batch's number, averaged over the ranks so that all decide alike. None if one skipped this place."""
        team, size = self.plan.team, self.plan.context.size
        if team is None or self.gathered:
            return number
        sums = team.total(self, number * size if size else 0, size)
        return None if sums is None else sums[0] / sums[1] if sums[1] else math.nan

    def all_here(self) -> bool:
        """With several processes, meet the other ranks at this place, and say whether all of them came."""
        team = self.plan.team
        return team is None or team.total(self) is not None

    def __str__(self) -> str:
        written = repr(self.op)
        return f"{written if len(written) <= 80 else written[:76] + '...)'} ({self.position})"

    @property
    def position(self) -> str:
        """Where it stands, in words."""
        owner = self.chain.owner
        if owner is None:
            return f"operator {self.index + 1} of the chain"
        branch = f"branch {self.chain.number + 1} of " if len(owner.branches) > 1 else ""
        return f"operator {self.index + 1} in {branch}{type(owner.op).__name__}, {owner.position}"

    def annotate(self, error: BaseException) -> None:
        """Tell an exception where it came from, unless a place further in has."""
        if not any(note.startswith("torchpipe: in ") for note in getattr(error, "__notes__", ())):
            where = self.plan.context
            when = f"batch {where.batch}" if self.plan.in_batch else "at the end of the pass"
            name = f" of {where.name!r}" if where.name else ""
            error.add_note(f"torchpipe: in {self}, epoch {where.epoch}, {when}{name}")


class Chain:
    """The places of one sequence: the whole chain, or one branch."""

    def __init__(self, op: Operation, plan: "Plan", owner: Place | None = None, number: int = 0) -> None:
        self.plan, self.owner, self.number = plan, owner, number
        # The If or Every branch that decides whether this sequence runs.
        self.gate: Chain | None = None if owner is None else self if owner.op._gates else owner.chain.gate
        self.places: list[Place] = []
        for part in sequence(op):
            self.places.append(Place(part, self, self.places[-1] if self.places else None))
        self.gathers = any(place.gathers for place in self.places)

    def run(self, data: Any, start: int = 0) -> Any:
        """Feed a value through. This is the one loop that runs operators."""
        try:
            for place in self.places[start:] if start else self.places:
                data = place.call(data)
                if data is SKIP:
                    break
        except Exception as error:
            place.annotate(error)
            raise
        return data

    def end_pass(self) -> Any:
        """Let each place emit to those on its right. Returns what came out at the end, or SKIP."""
        result = SKIP
        for place in self.places:
            try:
                emitted = place.live._end_pass()
            except Exception as error:
                place.annotate(error)
                raise
            if emitted is not SKIP:
                result = self.run(emitted, place.index + 1)
        return result

    def expect(self, counts: Counts) -> Counts:
        """Tell each place how many values will reach it."""
        for place in self.places:
            counts = place.live._expect(counts)
        return counts


class Plan:
    """A chain that is checked and ready to run. Building one touches nothing outside it."""

    def __init__(self, op: Operation, context: Context, per_round: bool = False) -> None:
        self.context, self.per_round = context, per_round
        self.places: list[Place] = []
        self.team: Team | None = None
        self.in_batch = False
        self.root = Chain(op, self)
        self.steps: list[Any] = [place.live for place in self.places if place.op._role == "step"]
        self.updates = link_updates(self)
        self.trains = bool(self.updates)
        devices = {resolve_device(step.device) for step in self.steps if step.device is not None}
        if len(devices) > 1:
            raise PipelineError(
                f"The Steps of one chain name different devices ({', '.join(sorted(map(str, devices)))}), but they "
                "share one module. Name the device once, or move tensors with tp.To."
            )
        self._asked_device = devices.pop() if devices else None
        self._move: Callable[[Any], Any] = lambda leaf: leaf

    def criteria(self) -> list[torch.nn.Module]:
        """The Steps' criteria that are modules."""
        return [step.criterion for step in self.steps if isinstance(step.criterion, torch.nn.Module)]

    def modules(self) -> list[torch.nn.Module]:
        """The Epoch's modules, and all that its operators were handed."""
        handed = (value for place in self.places for value in place.op._handed().values())
        found = [*named_roots(self.context.module).values(), *(m for m in handed if isinstance(m, torch.nn.Module))]
        return list(dict.fromkeys(found))

    def bind(self, module: Any) -> None:
        """Choose the device, and move the module and the criteria there."""
        self.context.module = module
        device = self._asked_device or device_of(module)
        if device is not None:
            self.context.device, self._move = device, mover(device)
            # With no device asked for, the module stays as it is: its parts may lie on several on purpose.
            roots = named_roots(module).values() if self._asked_device else ()
            strays = [part for part in (*roots, *self.criteria()) if _strays_from(part, device)]
            for part in strays:
                part.to(device)
            for update in self.updates if strays else ():
                update.move_optimizer_state()
        for update in self.updates:
            update.bind()
        for place in self.places:
            place.live._bind()

    def run_batch(self, batch: Any, size: float) -> Any:
        """Take one batch to the device and through the chain."""
        where = self.context
        where.size, self.in_batch = size, True
        where.sample = batch = map_leaves(self._move, batch)
        try:
            result = self.root.run(batch)
        finally:
            for update in self.updates:
                update.end_batch()
        self.in_batch = False
        where.batch += 1
        if where.training:
            where._run.step += 1
        else:
            where._run.evaluated += 1
        return result

    @property
    def window_open(self) -> bool:
        """Whether gradients are waiting for more micro-batches."""
        return any(update.open for update in self.updates)

    def end_pass(self) -> dict[str, Any]:
        """Step open windows, let accumulators emit, and return the summary."""
        where = self.context
        if where._run.diverged:
            return self.abandon_pass()
        where.size, where._padding, self.in_batch = 1, False, False
        for update in self.updates:
            update.end_pass(step=True)
        self.root.end_pass()
        return self._take_summary()

    def abandon_pass(self) -> dict[str, Any]:
        """End the pass with no further step and no emission."""
        for update in self.updates:
            update.end_pass(step=False)
        for place in self.places:
            place.live._abandon_pass()
        return self._take_summary()

    def _take_summary(self) -> dict[str, Any]:
        where = self.context
        where._run.logbook.flush()
        summary, where._summary, where.batch, where.sample = where._summary, {}, 0, None
        where._padding = self.in_batch = False
        return summary


def _strays_from(module: torch.nn.Module, device: torch.device) -> bool:
    return any(tensor.device != device for tensor in itertools.chain(module.parameters(), module.buffers()))
