"""A throwaway run of the same stages, for a few batches."""

import contextlib
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from torchpipe.core.operation import Operation
from torchpipe.core.plan import Probe
from torchpipe.core.protocols import Batch
from torchpipe.data.cursor import Cursor, data_parts
from torchpipe.data.feed import Feed
from torchpipe.data.table import is_indexed, length_of
from torchpipe.diagnose.rollback import Rollback
from torchpipe.distributed import ranks
from torchpipe.loop.runner import Runner
from torchpipe.state.entries import nodes_of
from torchpipe.utils import rng_state
from torchpipe.utils.state_dicts import has_state


class DryRun:
    """Runs one round under a probe, with no folder, logger or display. Use it inside :meth:`undone`.

    Args:
        stages: As for a Loop.
        probe: It gives each Epoch a few batches, and observes.
        epochs: What the real run plans, for schedules that are made from their total.
        updates: The same.
    """

    def __init__(
        self, stages: Sequence[Operation], probe: Probe, epochs: int | None, updates: int | None = None
    ) -> None:
        self._stages = stages
        self._limits = epochs, updates
        self.runner = Runner(stages, probe, trial=True)
        self.epochs = list(self.runner.epochs.values())
        self.nodes = [node for stage in self.runner.stages for node in nodes_of(stage)]

    def prepare(self) -> None:
        self.runner.prepare(*self._limits)

    def go(self) -> None:
        with self.runner.boundary.signals.deferred():
            self.runner.go(one_round=True)

    @contextlib.contextmanager
    def undone(self) -> Iterator[Rollback]:
        """Put back afterwards whatever the block changes, and keep the user's own operators from their writers."""
        parts = [part for epoch in self.epochs for part in data_parts(epoch.op.data)]
        functions = [part for part in parts if isinstance(part, (types.FunctionType, types.MethodType))]
        objects = [part for part in parts if not any(part is function for function in functions)]
        with rng_state.preserved(), Rollback([*self._stages, *functions], spared=objects) as rollback:
            for part in objects:
                rollback.note_surface(part)
                if _is_stream(part) and has_state(part):
                    rollback.note_state(part)
            for found in rollback.objects:
                if isinstance(found, Tensor) and found.is_leaf and found.grad is not None:
                    found.grad = None  # so that a gradient seen later is one of this run
                elif not isinstance(found, type) and hasattr(type(found), "add_scalar"):
                    _mute(found, rollback)
            # On its own, a process cannot be left waiting for one whose run is broken.
            with ranks.alone():
                yield rollback


class FewBatches(Cursor):
    """Reads ``count`` batches as evaluation does, which leaves the data's position alone. Short data is read again."""

    def __init__(self, data: Any, count: int) -> None:
        super().__init__(data, training=False)
        self.count = count

    def open(self) -> Iterator[Batch]:
        return itertools.islice(self._endless(), self.count)

    def has_next(self) -> None:
        return None

    def _endless(self) -> Iterator[Batch]:
        while True:
            is_empty = True
            for batch in super().open():
                is_empty = False
                yield batch
            if is_empty:
                return
            self.advance()


def _is_stream(part: Any) -> bool:
    return not isinstance(part, (Feed, DataLoader)) and not is_indexed(part) and hasattr(part, "__iter__")


def is_one_shot(data: Any) -> bool:
    """Whether a batch that is read from ``data`` would be lost to the real run."""
    return any(isinstance(part, Iterator) and not has_state(part) for part in data_parts(data))


def last_batch_size(data: Any) -> int | None:
    """How many samples the short last batch of a pass has, where that can be told without reading it."""
    if isinstance(data, Feed):
        settings = data._settings
        order, drop_last = settings.source if settings.sampler is None else settings.sampler, settings.drop_last
    elif isinstance(data, DataLoader):
        order, drop_last = data.sampler if is_indexed(data.dataset) else data.dataset, data.drop_last
    else:
        return None
    if drop_last or data.batch_size is None or (samples := length_of(order)) is None:
        return None
    return samples % data.batch_size or None


def _mute(writer: Any, until: contextlib.ExitStack) -> None:
    own = getattr(writer, "__dict__", {})
    for name in dir(type(writer)):
        if name.startswith("add_") and name not in own:
            own[name] = lambda *args, **kwargs: None
            until.callback(own.pop, name, None)
