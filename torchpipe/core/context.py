"""What a running operator can see: ``tp.context()``."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from torchpipe.core import ranks
from torchpipe.core.errors import PipelineError
from torchpipe.core.logbook import Logbook
from torchpipe.core.nested import snapshot


class Run:
    """What all the stages of one Loop share. A chain that is called directly has one to itself."""

    def __init__(self, trains: bool) -> None:
        self.trains = trains
        self.epoch = 0
        self.step = 0
        self.evaluated = 0
        self.updates: Counter[torch.optim.Optimizer] = Counter()
        self.skipped = 0
        self.stop_reason: str | None = None
        self.diverged = False
        self.trial = False
        self.logbook = Logbook()
        self.started = time.monotonic()

    def seconds(self) -> float:
        """How long the run has gone on. A Loop moves ``started`` so that pauses do not count."""
        return time.monotonic() - self.started

    @property
    def axis(self) -> int:
        """Where a value logged now lies on a chart. Without training, ``step`` would put all points at 0."""
        return self.step if self.trains else self.evaluated


class Context:
    """Where a running operator is. Get it from :func:`torchpipe.context`.

    Attributes:
        batch: The batch's number in this pass, from 0.
        name: The Epoch's name.
        training: Whether this pass trains.
        module: What the Epoch was given as its module.
        device: Where the module and the batch are.
        sample: What the Step received.
        size: The batch's weight: its samples, or what ``Epoch(size=...)`` gave.
    """

    def __init__(self, run: Run, name: str, training: bool, module: Any = None) -> None:
        self.batch = 0
        self.name = name
        self.training = training
        self.module = module
        self.device = torch.device("cpu")
        self.sample: Any = None
        self.size: float = 1
        self._run = run
        self._summary: dict[str, Any] = {}
        # Under either of these, a value must not be logged or accumulated.
        self._replaying = False  # a closure runs the Step again
        self._padding = False  # this rank is out of data, and runs another's batch to stay in step

    @property
    def epoch(self) -> int:
        """The Loop's round, from 0."""
        return self._run.epoch

    @property
    def step(self) -> int:
        """The training batches finished so far."""
        return self._run.step

    @property
    def updates(self) -> int:
        """The optimizer steps taken so far. With several optimizers, those of the one that took the most."""
        return max(self._run.updates.values(), default=0)

    def updates_of(self, optimizer: torch.optim.Optimizer) -> int:
        """The steps that one optimizer has taken so far."""
        return self._run.updates[optimizer]

    @property
    def skipped(self) -> int:
        """The optimizer steps that a gradient scaler has dropped so far."""
        return self._run.skipped

    @property
    def trial(self) -> bool:
        """Whether this run is only tried out, by ``tp.check`` or ``tp.profile``. It should then write no file."""
        return self._run.trial

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return ranks.rank()

    def log(self, name: str, value: Any, *, kind: str | None = None) -> None:
        """Record a value, as :class:`torchpipe.Log` does."""
        if traced.context is None:
            self._run.logbook.add(self, name, value, kind)
        else:
            traced.logged.append((name, snapshot(value), kind))

    @contextlib.contextmanager
    def _on_result(self) -> Iterator[None]:
        """For work on a value that all ranks share, which this rank's own batch has no bearing on."""
        earlier, self.size, self._padding = (self.size, self._padding), 1, False
        try:
            yield
        finally:
            self.size, self._padding = earlier

    def stop(self, reason: str) -> None:
        """End the run at the next safe point: a batch's end with no window open, or a stage's end."""
        if self._run.stop_reason is None and not self._replaying:
            self._run.stop_reason = str(reason)


current: ContextVar[Context | None] = ContextVar("torchpipe_context", default=None)


class Traced:
    """Set only as the tracer of ``compile=True`` sees it, which cannot read a ContextVar or keep a logbook."""

    context: Context | None = None
    logged: list[tuple[str, Any, str | None]]


traced = Traced()


def running_context() -> Context | None:
    """The context, if a chain is running."""
    return traced.context or current.get()


def context() -> Context:
    """Tell the running operator where it is."""
    found = running_context()
    if found is None:
        raise PipelineError(
            "tp.context() only works while a chain runs. Call it in an operator's forward, "
            "and call the operator itself, op(data), and not op.forward(data)."
        )
    return found
