"""A throwaway Loop over the same stages, for a few batches."""

import contextlib
import copy
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from torchpipe.core import generators, ranks
from torchpipe.core.operation import Operation
from torchpipe.core.outline import label_of
from torchpipe.core.plan import Place
from torchpipe.core.state import has_state
from torchpipe.data.cursor import Cursor
from torchpipe.data.feed import Feed
from torchpipe.data.seeding import with_inner
from torchpipe.data.table import is_indexed
from torchpipe.run.epoch import Pass
from torchpipe.run.loop import Loop
from torchpipe.run.trial.memento import Memento


class Trial(Loop):
    """Runs one round of short passes, with no folder, logger or display. Use it inside :meth:`undone`.

    Args:
        stages: As for a Loop.
        epochs: How many rounds the real run plans, for schedules that are made from their total.
    """

    def __init__(self, *stages: Operation, epochs: int | None) -> None:
        super().__init__(*stages, progress=False)
        self._run.trial = True
        self._planned_epochs = epochs
        self.passes: list[Pass] = list(self._passes.values())
        self.places: list[Place] = [place for plan in self._plans for outer in plan.places for place in _within(outer)]
        self._lengths: dict[Pass, int] = {}
        for each in self.passes:
            each.epoch = copy.copy(each.epoch)
            each.cursor = _Unnoticed(each.epoch.data)

    def go(self, lengths: Mapping[Pass, int]) -> None:
        """Run the round. Each pass takes as many batches as ``lengths`` says, wrapping round its data."""
        self._lengths = dict(lengths)
        self.run(1)

    def _plan_schedules(self, epochs: int | None) -> None:
        super()._plan_schedules(self._planned_epochs)
        for each, length in self._lengths.items():
            each.epoch.batches = length
            each.planned = lambda length=length: length  # type: ignore[method-assign,misc]
        for place in self.places:
            # A OneCycleLR refuses to tick past its end, where a finished run has left it.
            if hasattr(scheduler := getattr(place.live, "_ticking", None), "total_steps"):
                scheduler.total_steps += sum(self._lengths.values())  # type: ignore[union-attr]

    @contextlib.contextmanager
    def undone(self) -> Iterator[Memento]:
        """Put back afterwards whatever the block changes, and keep the user's own operators from their writers."""
        parts = [part for each in self.passes for part in _data_parts(each.epoch.data)]
        functions = [part for part in parts if isinstance(part, (types.FunctionType, types.MethodType))]
        objects = [part for part in parts if not any(part is function for function in functions)]
        with generators.preserved(), Memento([*self.stages, *functions], spared=objects) as memento:
            for part in objects:
                memento.note_surface(part)
                if _is_stream(part) and has_state(part):
                    memento.note_state(part)
            for found in memento.objects:
                if isinstance(found, Tensor) and found.is_leaf and found.grad is not None:
                    found.grad = None  # so that a gradient seen later is one of this trial
                elif not isinstance(found, type) and hasattr(type(found), "add_scalar"):
                    _mute(found, memento)
            # On its own, a process cannot be left waiting for one whose run is broken.
            with ranks.alone():
                yield memento


class _Unnoticed(Cursor):
    """Reads as evaluation does, which leaves the data's position alone, and starts again at the data's end."""

    def __init__(self, data: Any) -> None:
        super().__init__(data, training=False)

    def open(self) -> Iterator[tuple[Any, int | None]]:
        while True:
            is_empty = True
            for item in super().open():
                is_empty = False
                yield item
            if is_empty:
                return
            self.advance()


def _within(place: Place) -> list[Place]:
    return [place, *(place.live.plan.places if isinstance(place.live, Pass) else ())]


def _data_parts(data: Any) -> Iterator[Any]:
    """An Epoch's data, and the user's objects that reading it calls."""
    if data is not None:
        yield data
    if isinstance(data, Feed):
        for name in ("source", "sampler", "transform", "batch_transform", "collate"):
            yield from _data_parts(getattr(data._settings, name))
    elif isinstance(data, DataLoader):
        for part in (*with_inner(data.dataset), data.sampler, data.batch_sampler, data.collate_fn):
            yield from _data_parts(part)
    elif isinstance(data, Mapping):
        for part in data.values():
            yield from _data_parts(part)


def _is_stream(part: Any) -> bool:
    return not isinstance(part, (Feed, DataLoader)) and not is_indexed(part) and hasattr(part, "__iter__")


def is_one_shot(data: Any) -> bool:
    """Whether a batch that is read from ``data`` would be lost to the real run."""
    return any(isinstance(part, Iterator) and not has_state(part) for part in _data_parts(data))


def _mute(writer: Any, until: contextlib.ExitStack) -> None:
    own = getattr(writer, "__dict__", {})
    for name in dir(type(writer)):
        if name.startswith("add_") and name not in own:
            own[name] = lambda *args, **kwargs: None
            until.callback(own.pop, name, None)


def indented(place: Place) -> str:
    """A place's operator, set in by the depth of its branch."""
    depth, owner = int(not place.plan.per_round), place.chain.owner
    while owner is not None:
        depth, owner = depth + 1, owner.chain.owner
    return "  " * depth + label_of(place.op)
