"""``tp.find_learning_rate``: a dry run at rising learning rates, until the loss diverges."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchpipe.core.context import Scope
from torchpipe.core.metrics_buffer import one_number
from torchpipe.core.node import Node, Role
from torchpipe.core.protocols import Batch, Call
from torchpipe.diagnose.dry_run import DryRun, FewBatches, check_can_be_reread
from torchpipe.loop.epoch import Epoch
from torchpipe.optim.schedule import Schedule, set_rate
from torchpipe.report import plots
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.tracebacks import short_traceback

SMOOTHING = 0.85
MOST_RISE = 3.0  # the test ends this far above the lowest loss, in units of the first loss
BELOW_LEAST = 10.0


@dataclasses.dataclass(frozen=True, repr=False)
class RangeTest:
    """What :func:`find_learning_rate` returns. A notebook draws it.

    Attributes:
        rates: The first parameter group's learning rate in each update.
        losses: The loss of each update, from before its step.
        suggestion: A tenth of the learning rate at which the smoothed loss was lowest. None if the loss never fell.
    """

    rates: list[float]
    losses: list[float]
    suggestion: float | None

    def __repr__(self) -> str:
        tried = f"{len(self.rates)} rates from {self.rates[0]:.1e} to {self.rates[-1]:.1e}"
        found = "the loss never fell" if self.suggestion is None else f"suggestion={self.suggestion:.2g}"
        return f"RangeTest({tried}; {found})"

    def plot(self) -> Any:
        """Return a matplotlib figure of the loss against the learning rate."""
        figure = plots.new_figure(1, 1)
        axes = figure.add_subplot()
        smooth = _smoothed(self.losses)
        axes.plot(self.rates, self.losses, color=plots.COLOURS[0], linewidth=0.8, alpha=0.35)
        axes.plot(self.rates, smooth, color=plots.COLOURS[0], label="smoothed")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color=plots.COLOURS[1], linestyle="--", label=f"{self.suggestion:.2g}")
        if finite := [loss for loss in self.losses if math.isfinite(loss)]:
            room = finite[0] - min(finite) or abs(finite[0]) or 1
            axes.set_ylim(min(finite) - 0.1 * room, finite[0] + 0.6 * room)  # the last losses would flatten the rest
        plots.style_axes(axes, "loss", "learning rate")
        axes.set_xscale("log")
        return figure

    def _repr_png_(self) -> bytes | None:
        return plots.png(self.plot()) if plots.can_draw() else None


@short_traceback
def find_learning_rate(epoch: Epoch, *, start: float = 1e-6, end: float = 10.0, updates: int = 100) -> RangeTest:
    """Train at learning rates that rise by a constant factor, and restore everything, as :func:`check` does.

    It ends early once the loss diverges. Schedules are left out, and parameter groups keep their ratios.

    Args:
        epoch: A training Epoch with one update.
        start: The first learning rate.
        end: The last learning rate.
        updates: How many learning rates are tried. Short data is read again.

    The result has ``rates``, ``losses``, ``plot()`` and ``suggestion``: a tenth of the learning rate with the lowest
    smoothed loss, or None if the loss never fell.
    """
    if not isinstance(epoch, Epoch):
        raise PipelineError(
            f"find_learning_rate takes one training Epoch, not {short_repr(epoch)}.",
            "For a Loop, give loop.find(tp.Epoch)[0].",
        )
    if not 0 < start < end < math.inf:
        raise PipelineError(f"The rates must rise from above 0, and start={start!r} and end={end!r} do not.")
    check_can_be_reread(epoch)
    rates: list[float] = np.geomspace(start, end, whole_number("updates", updates, least=2)).tolist()
    losses = _Sweep(epoch, rates).run()
    if not losses:
        raise PipelineError("No loss reached Backward, so no rate was tried.", "Call tp.check to find the cause.")
    return RangeTest(rates[: len(losses)], losses, _suggestion(rates, losses))


class _Sweep(FewBatches):
    wants_eager = True  # compiling would take longer than the test

    def __init__(self, epoch: Epoch, rates: list[float]) -> None:
        self._rates = rates
        self._dry_run = DryRun([epoch.without(Schedule) if epoch.find(Schedule) else epoch], self, epochs=1)
        updates = [update for update in self._dry_run.epochs[0].plan.updates if update.optimizes]
        if len(updates) != 1:
            raise PipelineError(
                f"A range test needs one update, and the chain of {epoch.name!r} has {len(updates)}.",
                "Give it an Epoch with one Backward and Optimize: try each update of a GAN on its own.",
            )
        self._update = updates[0]
        self._in_batch: list[float] = []
        self._losses: list[float] = []

    def run(self) -> list[float]:
        with self._dry_run.undone():
            self._dry_run.prepare()
            self._dry_run.go()
        return self._losses

    def wrap(self, node: Node[Any], call: Call) -> Call:
        def noting(loss: Any) -> Any:
            self._in_batch.append(one_number("find_learning_rate", loss))
            return call(loss)

        return noting if node.role is Role.BACKWARD else call

    def take(self, scope: Scope, batches: Iterator[Batch]) -> Iterator[Batch]:
        groups = [group for optimizer in self._update.optimizers() for group in optimizer.param_groups]
        # A scheduler may have left the rates at 0.
        own = [float(group.get("initial_lr", group["lr"])) for group in groups]
        reference = own[0] or max(own)
        for rate in self._rates:
            for group, initial in zip(groups, own):
                set_rate(group, rate * initial / reference if reference else rate)
            accumulation = []
            for batch in itertools.islice(batches, self._update.accumulation.length):
                self._in_batch = []
                yield batch
                accumulation += self._in_batch[:1]  # a closure gives more losses, from after its first step
            if accumulation:
                self._losses.append(sum(accumulation) / len(accumulation))
            if self._losses and _has_diverged(self._losses):
                return


def _smoothed(losses: list[float]) -> list[float]:
    """A moving average, in which the first values have their full weight."""
    smooth, total, weight = [], 0.0, 0.0
    for loss in losses:
        total = SMOOTHING * total + loss
        weight = SMOOTHING * weight + 1
        smooth.append(total / weight)
    return smooth


def _has_diverged(losses: list[float]) -> bool:
    smooth = _smoothed(losses)
    return not smooth[-1] <= min(smooth) + MOST_RISE * abs(smooth[0])


def _suggestion(rates: list[float], losses: list[float]) -> float | None:
    smooth = np.nan_to_num(_smoothed(losses), nan=np.inf)
    settled = max(len(smooth) // 10, 1)  # before this, the average is of too few batches
    if len(smooth) <= settled:
        return None
    least = settled + int(np.argmin(smooth[settled:]))
    noise = np.median(np.abs(np.diff(losses[: least + 1])))
    has_fallen = smooth[least] < np.mean(losses[:settled]) - 2 * noise
    return rates[least] / BELOW_LEAST if has_fallen else None
