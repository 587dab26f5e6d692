"""A dry run: the same stages for a few batches, after which everything is restored."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from torchpipe.core.context import Scope
from torchpipe.core.operation import Operation
from torchpipe.core.plan import Probe
from torchpipe.core.protocols import Batch, Data
from torchpipe.data.cursor import Cursor, data_parts, reads_once
from torchpipe.data.feed import Feed
from torchpipe.data.table import is_indexed, length_of
from torchpipe.distributed import ranks
from torchpipe.loop.runner import Runner
from torchpipe.state.rollback import Rollback
from torchpipe.utils import rng_state
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state


class DryRun:
    """Runs one epoch under a probe, with no folder, logger or display. Use it inside :meth:`undone`.

    Args:
        stages: As for a Loop.
        probe: Gives each Epoch a few batches, and observes the nodes.
        epochs: The epochs that the real run plans, for schedulers that are made from their total steps.
        updates: The updates that the real run plans.
    """

    def __init__(
        self, stages: Sequence[Operation], probe: Probe, epochs: int | None, updates: int | None = None
    ) -> None:
        self._stages = stages
        self._limits = epochs, updates
        self.runner = Runner(stages, probe, trial=True)
        self.epochs = list(self.runner.epochs.values())
        self.nodes = self.runner.snapshot.nodes

    def prepare(self) -> None:
        self.runner.prepare(*self._limits)

    def go(self) -> None:
        with self.runner.boundary.signals.deferred():
            self.runner.go(one_epoch=True)

    @contextlib.contextmanager
    def undone(self, is_alone: bool = True) -> Iterator[Rollback]:
        """Restore whatever the block changes, and mute the summary writers in the user's code."""
        parts = [part for epoch in self.epochs for part in data_parts(epoch.op.data)]
        functions = [part for part in parts if isinstance(part, (types.FunctionType, types.MethodType))]
        objects = [part for part in parts if not any(part is function for function in functions)]
        with restored([*self._stages, *functions], skip=objects) as rollback:
            for part in objects:  # nothing deeper, since a dataset may hold all its samples
                rollback.snapshot_attributes(part)
                rollback.snapshot(*filter(is_generator, getattr(part, "__dict__", {}).values()))
                if _is_stream(part) and has_state(part):
                    rollback.snapshot_state(part, any_type=True)
            for found in rollback.objects:
                if isinstance(found, Tensor) and found.is_leaf and found.grad is not None:
                    found.grad = None  # so that a gradient seen later is one of this run
                elif not isinstance(found, type) and hasattr(type(found), "add_scalar"):
                    _mute(found, rollback)
            # Each rank runs alone, so that none waits for a rank whose run has failed.
            with ranks.alone() if is_alone else contextlib.nullcontext():
                yield rollback


@contextlib.contextmanager
def restored(roots: list[Any], skip: Sequence[Any] = ()) -> Iterator[Rollback]:
    """After the block, restore the global RNG state and all that can be reached from ``roots``."""
    # A faulty state_dict must not end a check, whose job is to find faults.
    with rng_state.preserved(), Rollback(ignore=(Exception,)) as rollback:
        rollback.callback(rng_state.reseed_cudnn_dropout)
        rollback.snapshot_reachable(roots, skip)
        yield rollback


class FewBatches(Probe):
    """A probe that chooses the batches of each pass."""

    def take(self, scope: Scope, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Get the Epoch's batches, repeated without end, and yield those that the pass is to run."""
        raise NotImplementedError

    def data(self, scope: Scope, source: Any) -> Data:
        return _DryRunData(source, functools.partial(self.take, scope))


class _DryRunData(Cursor):
    """Reads as evaluation does, which leaves the data's position alone."""

    def __init__(self, data: Any, take: Callable[[Iterator[Batch]], Iterator[Batch]]) -> None:
        super().__init__(data, training=False)
        self._take = take

    def open(self) -> Iterator[Batch]:
        return self._take(self._endless())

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


def check_can_be_reread(epoch: Any) -> None:
    if reads_once(epoch.data):
        raise PipelineError(
            f"The data of {epoch.name!r} is an iterator, and the batches that are read could not be put back.",
            "Give a Feed the generator function itself, or any object whose __iter__ starts afresh.",
        )


def last_batch_size(data: Any) -> int | None:
    """The number of samples in the short last batch of a pass, if that is known without reading the data."""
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
