"""Epoch: one pass of a chain over data."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from torchpipe.core import generators, ranks
from torchpipe.core.context import Context, Run, current
from torchpipe.core.devices import named_roots
from torchpipe.core.doubts import doubts
from torchpipe.core.errors import PipelineError, warn, whole_number
from torchpipe.core.modules import evaluating
from torchpipe.core.nested import batch_size
from torchpipe.core.operation import SKIP, Counts, Operation, as_operator, spell
from torchpipe.core.plan import Place, Plan
from torchpipe.core.state import storable_part
from torchpipe.data.cursor import Cursor
from torchpipe.data.feed import Feed
from torchpipe.run.lockstep import Lockstep
from torchpipe.run.supervisor import Interrupted, Supervisor

LEARNING_RATE_INTERVAL = 100
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Epoch(Operation):
    """One pass of a chain over data. Operators on its right run once per pass, and get its summary.

    Args:
        pipeline: The chain.
        module: A module, or a tuple or mapping of them.
        data: A Feed, a mapping of Feeds, or any re-iterable of batches.
        name: The prefix of what it logs: ``"train"`` or ``"valid"`` unless given.
        train: Whether the pass trains. By default, whether its chain holds a Backward or an Optimize.
        batches: The length of a pass. Training carries on where it left off and wraps round the data; evaluation
            starts over, and ends early if the data does.
        size: A function of the batch that gives its weight in windows and means, such as its number of tokens.
        compile: Run forward and backward as one compiled graph, and SGD, Adam and AdamW as fused kernels. What cannot
            be captured runs eagerly, with one warning.
    """

    _role = "epoch"

    def __init__(
        self,
        pipeline: Operation | Callable[..., Any],
        module: Any,
        data: Any,
        *,
        name: str | None = None,
        train: bool | None = None,
        batches: int | None = None,
        size: Callable[[Any], Any] | None = None,
        compile: bool = False,
    ) -> None:
        if isinstance(pipeline, nn.Module) and isinstance(module, Operation):
            raise PipelineError("The chain comes first: write tp.Epoch(chain, module, data).")
        if not named_roots(module):
            raise PipelineError(f"Epoch needs a torch.nn.Module, or a tuple or mapping of them, not {spell(module)}.")
        if isinstance(data, (tuple, list)) and data and isinstance(data[0], (Feed, DataLoader)):
            raise PipelineError(
                'To read several Feeds together, name them: Epoch(chain, module, {"a": feed, "b": other}).'
            )
        if size is not None and not callable(size):
            raise PipelineError(f"size= is a function of the batch, such as its number of tokens, not {spell(size)}.")
        self.pipeline, self.module, self.data = as_operator(pipeline), module, data
        self.batches = None if batches is None else whole_number("batches", batches)
        self.size, self.compile = size, compile
        plan = Plan(self.pipeline, Context(Run(trains=False), "", training=False))
        self._check(plan, train)
        self.train = plan.trains if train is None else train
        self.name = name or ("train" if self.train else "valid")
        Cursor(data, training=self.train)  # it refuses what cannot be data
        for message in doubts(plan):
            warn(message)

    def _check(self, plan: Plan, train: bool | None) -> None:
        for place in plan.places:
            if isinstance(place.op, Epoch):
                raise PipelineError(f"{place} stands inside another Epoch. Make both stages of one tp.Loop.")
        for step in plan.steps:
            if step.gradient and not plan.trains and train is None:
                raise PipelineError(
                    f"{step.place} has gradient=True, but the chain holds no Backward or Optimize. Add them, or say "
                    "which kind of pass this is: Epoch(..., train=True) or Epoch(..., train=False)."
                )
        for update in plan.updates:
            if self.batches is not None and self.batches % update.accumulate:
                raise PipelineError(
                    f"batches={self.batches} would cut a window of accumulate={update.accumulate} short in every pass. "
                    f"Make it a multiple of {update.accumulate}."
                )

    def run(self) -> dict[str, Any]:
        """Run the next pass, and return its summary: the last value logged under each name."""
        from torchpipe.run.loop import SinglePasses  # which is built on this module

        if "_single_passes" not in vars(self):
            self._single_passes = SinglePasses(self)
        return self._single_passes.next()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_single_passes"}

    def _handed(self) -> dict[str, Any]:
        return {f"module/{key}" if key else "module": root for key, root in named_roots(self.module).items()}

    def _instantiate(self, place: Place) -> Operation:
        return Pass(self, place.plan.context._run)


class Pass(Operation):
    """An Epoch in one Loop: its plan, its position in the data, and the loop over batches."""

    def __init__(self, epoch: Epoch, run: Run) -> None:
        self.epoch, self.run = epoch, run
        self.context = Context(run, epoch.name, epoch.train, epoch.module)
        self.plan = Plan(epoch.pipeline, self.context)
        self.cursor = Cursor(epoch.data, training=epoch.train)
        self.supervisor = Supervisor(run)
        self.lockstep: Lockstep | None = None
        self.capture: Any = None
        self._wants_total = any(place.live._wants_total for place in self.plan.places)
        self._paused_generators: dict[str, Any] | None = None
        self._dropout_checked = False

    def _bind(self) -> None:
        if self.lockstep is None and ranks.world_size() > 1:
            self.lockstep = Lockstep(self.plan, self.supervisor)
        self.plan.bind(self.context.module)
        if self.epoch.compile and self.capture is None:
            from torchpipe.run.capture import Capture  # it imports torch's compiler, which takes seconds

            self.capture = Capture(self.plan)

    def planned(self) -> int | None:
        """The number of batches in a pass, where it is known."""
        limit, length = self.epoch.batches, self.cursor.planned()
        if limit is None or self.epoch.train:
            return limit or length
        return limit if length is None else min(limit, length)

    def _expect(self, counts: Counts) -> Counts:
        length = self.planned()
        self.plan.root.expect(None if counts is None or length is None else [length] * sum(counts))
        return counts

    def forward(self, data: Any) -> Any:
        where, run_batch, size_of = self.context, self.plan.run_batch, self.epoch.size
        samples, started = 0, time.monotonic()
        self.supervisor.progress.begin_pass(where, self.planned())
        with self._conditions():
            for batch, count in self._batches():
                count = batch_size(batch) if count is None else count
                samples += count
                if where.training and (where.batch == 0 or self.run.step % LEARNING_RATE_INTERVAL == 0):
                    self._log_learning_rates()
                run_batch(batch, count if size_of is None or not count else _weight(size_of(batch)))
            if self.lockstep is not None:
                samples = self.lockstep.end_pass(samples, self._empty)
            summary = self.plan.end_pass()
        if self.lockstep is not None:
            self.lockstep.share_summary(summary)
        self.supervisor.log_unasked(where, "samples_per_second", samples / max(time.monotonic() - started, 1e-9))
        if self.run.skipped and where.training:
            self.supervisor.log_unasked(where, "skipped_updates", self.run.skipped)
        return SKIP if self.run.diverged else summary

    def _batches(self) -> Iterator[tuple[Any, int | None]]:
        """The rest of this pass. Between two batches lies the clean point for checkpoints, signals and stops."""
        where, run, supervisor, cursor, limit = self.context, self.run, self.supervisor, self.cursor, self.epoch.batches
        lockstep = self.lockstep if self.lockstep is not None and self.lockstep.every_batch else None
        wraps, just_wrapped = limit is not None and where.training, False
        batches = None
        while limit is None or where.batch < limit:
            if lockstep is not None:
                lockstep.agree(cursor.has_next())
            if supervisor.wants_attention():
                supervisor.attend(where, agreed=lockstep is not None)
            if run.stop_reason is not None and (run.diverged or not self.plan.window_open):
                break
            try:
                batches = batches or cursor.open()
                item = next(batches, None)
            except Exception as error:
                if supervisor.signal and self.lockstep is None:
                    raise Interrupted from None  # the signal went to the whole process group, and killed a worker
                error.add_note(f"torchpipe: in the data of {where.name!r}, epoch {where.epoch}, batch {where.batch}")
                raise
            if lockstep is not None:
                item = lockstep.fill(item)
            if item is not None:
                just_wrapped = False
                yield item
                continue
            if just_wrapped or not (wraps or where.batch or (self.lockstep is not None and lockstep is None)):
                cursor.advance()
                raise self._empty()
            if not wraps:
                break
            cursor.advance()
            batches, just_wrapped = None, True
        if not wraps:
            cursor.advance()

    def abandon(self) -> None:
        """Drop the pass in progress, with its open windows and all that it has gathered."""
        self.cursor.advance()
        self.plan.abandon_pass()
        self._paused_generators = None

    def _empty(self) -> PipelineError:
        return PipelineError(f"The Epoch {self.context.name!r} got no batch. {self.cursor.why_empty()}")

    @contextlib.contextmanager
    def _conditions(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(current.reset, current.set(self.context))
            stack.enter_context(torch.set_grad_enabled(self._needs_graph()))
            if self.context.training:
                self._enter_train_mode()
            else:
                stack.enter_context(generators.preserved())
                stack.enter_context(evaluating(self.plan.modules()))
                if self._paused_generators is not None:
                    generators.set_state(self._paused_generators)
                    self._paused_generators = None
            try:
                yield
            except Interrupted:
                self._paused_generators = None if self.context.training else generators.get_state()
                raise

    def _needs_graph(self) -> bool:
        return self.context.training or self.plan.trains or any(step.gradient for step in self.plan.steps)

    def _enter_train_mode(self) -> None:
        optimized = {parameter for update in self.plan.updates for parameter in update.parameters()}
        for root in [*named_roots(self.context.module).values(), *self.plan.criteria()]:
            if not any(p in optimized if self.plan.trains else p.requires_grad for p in root.parameters()):
                continue
            if not root.training:
                root.train()
            asleep = [n for n, m in root.named_modules() if isinstance(m, _DROPOUTS) and m.p and not m.training]
            if asleep and not self._dropout_checked:
                self._dropout_checked = True
                warn(
                    f"The Dropout {asleep[0]!r} is in eval mode inside a module that {self.context.name!r} trains, and "
                    "stays so. If you did not freeze it on purpose, call module.train() before the run."
                )

    def _log_learning_rates(self) -> None:
        optimizes = itertools.chain.from_iterable(update.optimizes for update in self.plan.updates)
        groups = [
            group for optimizer in dict.fromkeys(o.optimizer for o in optimizes) for group in optimizer.param_groups
        ]
        for index, group in enumerate(groups):
            if group.get("lr") is not None:
                self.supervisor.log_unasked(self.context, "lr" if len(groups) == 1 else f"lr/{index}", group["lr"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "batch": self.context.batch,
            "summary": storable_part(self.context._summary),
            "generators": self._paused_generators,
            "data": self.cursor.state_dict(),
            "buffers": None if self.lockstep is None else self.lockstep.own_buffers(),
            "capture": None if self.capture is None else self.capture.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor.load_state_dict(state["data"])
        self.context.batch, self.context._summary = state["batch"], dict(state["summary"])
        self._paused_generators = state["generators"]
        if self.capture is not None and state.get("capture") is not None:
            self.capture.load_state_dict(state["capture"])
        if self.lockstep is not None:
            self.lockstep.loaded_buffers = state["buffers"]

    def _load_ranks(self, states: list[dict[str, Any]]) -> None:
        self.load_state_dict(states[0])


def _weight(size: Any) -> float:
    """What ``size=`` gave, as a plain number. It sees the batch before that moves, so no device is waited for."""
    number = size.item() if hasattr(size, "item") else size
    if not isinstance(number, (int, float)) or not 0 <= number < float("inf"):
        raise PipelineError(f"Epoch's size= must give one number that is not negative, and gave {spell(number)}.")
    return number
