"""Stepping a learning-rate scheduler."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torchpipe.core.metrics_buffer import one_number
from torchpipe.core.node import SKIP, Node
from torchpipe.core.operation import Operation
from torchpipe.core.protocols import Call
from torchpipe.core.traits import Traits
from torchpipe.core.update import UpdateNode
from torchpipe.optim import horizon
from torchpipe.optim.schedule_progress import ScheduleProgress
from torchpipe.state.description import TYPE, BuiltSettings, Edit, scheduler_settings
from torchpipe.state.tracked_optimizers import load_storable_state, placeholders_in, restorable_state, saved_settings
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import has_state


class _LastRates(NamedTuple):
    """An optimizer's learning rates as a scheduler from a factory last left them, and the run in which it did."""

    run: Callable[[], Any]
    rates: list[float | None]


_last_rates: weakref.WeakKeyDictionary[Any, _LastRates] = weakref.WeakKeyDictionary()


def _rates(optimizer: Any) -> list[float | None]:
    """Each group's learning rate. None stands for a tensor, since reading it would be a host sync."""
    return [None if isinstance(group["lr"], torch.Tensor) else group["lr"] for group in optimizer.param_groups]


def set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _is_timms(scheduler: Any) -> bool:
    """timm's schedulers keep no count, and are given the number of the step."""
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")


def _step_timms(scheduler: Any, step: int) -> None:
    (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(step)


def _is_at_its_end(scheduler: Any) -> bool:
    """A OneCycleLR raises if it is stepped past its end, which is where a finished run has left it."""
    return hasattr(scheduler, "total_steps") and scheduler.last_epoch >= scheduler.total_steps


def watches_a_value(scheduler: Any) -> bool:
    """Whether a scheduler is torch's ReduceLROnPlateau, or timm's wrapper of that."""
    inner = getattr(scheduler, "lr_scheduler", None) if _is_timms(scheduler) else scheduler
    return isinstance(inner, ReduceLROnPlateau)


class Schedule(Operation):
    """Step a learning-rate scheduler: in an update after each optimizer step, and elsewhere on each input.

    Args:
        scheduler: A scheduler of torch or timm, or a factory ``lambda total: ...`` that makes one from the number of
            scheduler steps that the Loop plans. One Schedule at several positions is one schedule, which each advances.
        use_data: Give the input to ``scheduler.step``, as ``ReduceLROnPlateau`` needs.
        rate: In place of a scheduler, a function from the number of steps so far to the learning rate. ``rate(0)`` is
            set before the first step. It is the first group's learning rate; other groups keep their initial ratios.
        optimizer: The optimizer for ``rate``.

    timm's schedulers are told the number of the step. A group's ``lr_scale``, from timm's layer decay, scales its
    learning rate.

    A factory's total must be known and must not change, so passes of changing length need ``Loop(updates=...)``. In a
    new Loop it starts from the optimizer's initial learning rate, unless you have set another since.

    Example::

        cosine = tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total))
        tp.Loop(tp.Epoch(step ** learn ** cosine, net, feed), epochs=3).run()
    """

    __node__: "ScheduleNode"
    traits = Traits(is_opaque=False, needs_history=True)
    rate: Callable[[int], float] | None = None
    optimizer: Optimizer | None = None

    def __init__(
        self,
        scheduler: Any = None,
        use_data: bool = False,
        *,
        rate: Callable[[int], float] | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        if rate is not None or optimizer is not None:
            if scheduler is not None or use_data or not callable(rate) or not hasattr(optimizer, "param_groups"):
                raise PipelineError(
                    "Schedule's rate= is a function of the step, which goes with optimizer= and nothing else.",
                    "Write tp.Schedule(rate=lambda step: ..., optimizer=optimizer).",
                )
            self.rate = rate
            self.optimizer = optimizer
        elif isinstance(scheduler, (type, Optimizer)) or not (hasattr(scheduler, "step") or callable(scheduler)):
            raise PipelineError(
                f"Schedule needs a scheduler or `lambda total: scheduler`, not {short_repr(scheduler)}."
            )
        self.scheduler = scheduler
        self.use_data = use_data

    def forward(self, data: Any) -> Any:
        node = self.__node__
        if self.use_data:
            node.check_mode()
            node.latest = node.scope.mean_over_ranks(one_number("Schedule", data))
            if node.latest is None:
                return SKIP
        node.act()
        return data

    def state_dict(self) -> dict[str, Any]:
        node = self.__node__
        is_made = node.total is not None and has_state(node.scheduler)
        return {
            "total": node.total,
            "made": restorable_state(node.scheduler, node.placeholders) if is_made else None,
            "latest": node.latest,
            "ticks": node.steps,
            "keeps_total": node.keeps_total,
            "built": None if node.settings is None else node.settings.describe(),
            "progress": node.progress.state_dict(node.frequency),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        node = self.__node__
        node.latest = state["latest"]
        node.steps = state["ticks"]
        node.progress.load_state_dict(state["progress"])
        node.keeps_total = state["keeps_total"]
        if node.leader is not node:
            return
        if node.has_factory and state["total"] is None:
            node.scheduler = node.total = node.settings = None
        elif node.has_factory and state["total"] != node.total:
            node.make(state["total"])
        node.load_scheduler(state["made"], state["built"])

    def __make_node__(self) -> Node[Any]:
        return ScheduleNode(self)


def schedules_among(nodes: Iterable[Node[Any]]) -> "list[ScheduleNode]":
    return [node for node in nodes if isinstance(node, ScheduleNode)]


class ScheduleNode(UpdateNode[Schedule]):
    """Holds the scheduler that is stepped here.

    Attributes:
        steps: The number of scheduler steps so far.
        total: The number of steps from which the factory has made ``scheduler``.
        keeps_total: That total stays, whatever the run plans.
        latest: The last input, which a short last accumulation still needs.
        settings: The settings of a ``rate`` function, or of the scheduler that the factory has made.
        edits: How those settings differ from the ones in the checkpoint.
        leader: The first node of this Schedule in the run. It holds the scheduler and the count for all of them.
    """

    def __init__(self, op: Schedule) -> None:
        self.has_factory = op.rate is None and not hasattr(op.scheduler, "step")
        super().__init__(op, needs_total=self.has_factory, keeps_state=op.rate is not None or _is_timms(op.scheduler))
        self.scheduler: Any = None if self.has_factory else op.scheduler
        self.subject = getattr(op.scheduler, "optimizer", None) if op.rate is None else op.optimizer
        held = {"optimizer": self.subject, "scheduler": op.scheduler}
        self.holds = {name: value for name, value in held.items() if has_state(value)}
        self.not_searched = tuple(vars(op))
        self.total: int | None = None
        self.latest: float | None = None
        self.steps = 0
        self.keeps_total = self._has_warned = False
        self.progress = ScheduleProgress()
        self.settings: BuiltSettings | None = None
        self.edits: list[Edit] = []
        self.leader = self
        self._sharing_nodes = [self]
        self._last_step_was_at_zero: bool | None = None

    @property
    def optimizer(self) -> Any:
        """The optimizer whose learning rate it sets. With a factory, None until that has been called."""
        return self.subject or getattr(self.scheduler, "optimizer", None)

    @property
    def planned(self) -> int | None:
        """The planned steps of all nodes that share the schedule."""
        totals = [node.frequency.total for node in self._sharing_nodes]
        if None in totals:
            return None
        total, limit = sum(filter(None, totals)), self.scope.run.update_limit
        return min(total, limit) if limit is not None and all(node.updates for node in self._sharing_nodes) else total

    @property
    def wanted_total(self) -> int | None:
        """The total to give a factory: the planned steps, corrected for edits to the script."""
        return None if self.planned is None else self.planned + self.progress.surplus

    def check(self) -> None:
        self.needs_loss = self.op.use_data and not self.is_reduced
        self.traits = self.traits.replace(uses_collectives=self.needs_loss)
        self._check_gets_a_value(self.scheduler)

    def _check_gets_a_value(self, scheduler: Any) -> None:
        if watches_a_value(scheduler) and not self.op.use_data:
            raise PipelineError(
                f"{self.op!r} holds a {type(scheduler).__name__}, which needs a value to watch.",
                'Write valid ** tp.Select("loss") ** tp.Schedule(scheduler, use_data=True), or in fit '
                'schedule_on="metric".',
            )

    def check_mode(self) -> None:
        """Refuse a ReduceLROnPlateau whose ``mode`` is against the direction of its input."""
        scheduler = self.leader.scheduler
        mode = getattr(getattr(scheduler, "lr_scheduler", scheduler), "mode", None)
        if watches_a_value(scheduler) and self.direction not in (None, mode):
            raise PipelineError(
                f"The {type(scheduler).__name__} has mode={mode!r}, but watches a value that improves the other way.",
                f"Give it mode={self.direction!r}.",
            )

    def start(self) -> None:
        if self.is_started:
            return
        super().start()
        if self.has_factory or self.traits.keeps_state:  # a ready scheduler of torch's keeps its own count
            self._sharing_nodes = self.scope.run.schedules.setdefault(id(self.op), [])
            self._sharing_nodes.append(self)
            self.leader = self._sharing_nodes[0]
        if self.op.rate is not None and self.leader is self:
            self.settings = BuiltSettings(functools.partial(scheduler_settings, self.op.rate))
            self._set_rates(self.op.rate(0))

    def bind(self) -> Call:
        if self.leader is self and self.has_factory:
            self._make_for_planned_total()
        elif self.leader is self:
            self._check_reaches_the_end()
        if not any(plan.directions.unconfirmed for plan in self.scope.run.plans):
            self.check_mode()
        return super().bind()

    def _make_for_planned_total(self) -> None:
        if self.wanted_total is None:
            raise PipelineError(
                f"{self} needs the number of scheduler steps, which is not known here.",
                "Run it in a Loop with epochs=, outside any If, and over data with a length, or with Epoch(batches=) "
                "or fit's validate_every=. Or pass a ready scheduler.",
            )
        if self.total is None:
            self.make(self.wanted_total)
        elif self.wanted_total != self.total and not self.keeps_total:
            raise PipelineError(
                f"{self} was made for {self.total} steps, and the run now plans {self.wanted_total}.",
                "Keep the epochs and the batches as they were, or resume in a new Loop with "
                "RunDir(..., allow_changes=True), which makes the scheduler anew.",
            )

    def _check_reaches_the_end(self) -> None:
        """Refuse a run that is extended past its schedule's end. A run that was planned so from the start means it."""
        earlier, planned = self.progress.planned, self.planned
        if earlier is not None and planned is not None and planned > earlier and not self.op.use_data:
            end = horizon.last_step(self.scheduler)
            if end is None or not earlier <= end + 1 < planned:
                end = horizon.first_step_at_zero(self._simulation(), earlier, planned)
            if end is not None:
                raise PipelineError(
                    f"The learning-rate schedule ends after {end} steps, and the run now plans {planned}.",
                    "Build the scheduler for the new length, and resume in a new Loop with "
                    "RunDir(..., allow_changes=True).",
                )
        self.progress.planned = planned

    def _simulation(self) -> Callable[[int], float]:
        """A function from a step to its learning rate, without side effects. The steps must not fall."""
        if self.op.rate is not None:
            return self.op.rate
        if not (_is_timms(self.scheduler) or hasattr(self.scheduler, "last_epoch")):
            return lambda _: 1.0  # nothing tells how far this scheduler has got

        def advance(scheduler: Any, step: int) -> None:
            if _is_timms(scheduler):
                _step_timms(scheduler, step)
            else:
                for _ in range(scheduler.last_epoch, step):
                    scheduler.step()

        rate_at = horizon.simulate(self.scheduler, advance)
        if self._last_step_was_at_zero is None:
            return rate_at
        # The scheduler has run in this process, and its copy cannot go back.
        return lambda step: rate_at(step) if step >= self.steps else float(not self._last_step_was_at_zero)

    def make(self, total: int) -> None:
        """Call the factory."""
        rates_before = {optimizer: _rates(optimizer) for optimizer in _last_rates}
        made = self.op.scheduler(total)
        if not hasattr(made, "step"):
            raise PipelineError(f"The function in {self.op!r} must return a scheduler, and gave {short_repr(made)}.")
        self._check_gets_a_value(made)
        optimizer: Any = getattr(made, "optimizer", None)
        if optimizer in rates_before and _last_rates[optimizer].run() is not self.scope.run:
            # An earlier run has left the learning rate where its schedule ended, often at 0. This run starts over.
            left = _last_rates[optimizer].rates
            for index, (group, rate) in enumerate(zip(optimizer.param_groups, rates_before[optimizer])):
                initial = group.pop("initial_lr", rate)
                is_set_by_user = index >= len(left) or rate != left[index]
                set_rate(group, rate if is_set_by_user else initial)
            made = self.op.scheduler(total)
        self.scheduler = made
        self.subject = optimizer
        self.placeholders = placeholders_in(made) if has_state(made) else set()
        self.total = total
        self.settings = BuiltSettings(functools.partial(scheduler_settings, made))
        self._remember_rates()

    def _remember_rates(self) -> None:
        run, optimizer = self.scope.run, getattr(self.scheduler, "optimizer", None)
        if self.has_factory and optimizer is not None and not run.trial:
            _last_rates[optimizer] = _LastRates(weakref.ref(run), _rates(optimizer))

    def load_scheduler(self, made: Any, built: Any) -> None:
        """Load the state of the factory's scheduler, and find the edits to its settings."""
        self.edits = []
        if self.settings is None:
            return
        built = saved_settings(built, made, self.scheduler)
        self.edits = self.settings.edits(built)
        if made is not None and self.has_factory and not any(edit.key == TYPE for edit in self.edits):
            load_storable_state(self.scheduler, made)
            self.settings.note_loaded(built)

    def replay(self) -> Iterator[None]:
        """Start the schedule over, and return an iterator that steps it back to its present position."""
        steps, self.steps = self.steps, 0
        if self.live.rate is not None:
            self._set_rates(self.live.rate(0))
        elif self.total is not None:
            self.make(self.total)
        return self._step_up_to(steps)

    def _step_up_to(self, steps: int) -> Iterator[None]:
        while self.steps < steps:
            if _is_at_its_end(self.scheduler) or (self.total is not None and self.steps >= self.total):
                self.steps += 1
            else:
                self._step()
            yield

    def act(self) -> None:
        if not self.updates:
            self._advance()
        elif self.follows[0] in self.updates[0].stepped:
            self.updates[0].after_step(self._advance)

    def _advance(self) -> None:
        leader = self.leader
        leader.latest = self.latest
        # Past its total, a cosine would rise again and a OneCycleLR would raise.
        if leader.total is None or leader.steps < leader.total or self.scope.trial:
            leader._step()
        elif not leader._has_warned and not self.scope.skipped:  # steps that a scaler drops lengthen a run
            leader._has_warned = True
            warn(
                f"The scheduler was made for {leader.total} steps, and gets more, so it keeps its last rate. The data "
                "has more batches than its length said: plan the run in updates, or fix the length of a pass."
            )

    def _step(self) -> None:
        self.steps += 1
        scheduler = self.scheduler
        if self.live.rate is not None:
            self._set_rates(self.live.rate(self.steps))
            return
        if self.steps == self.progress.planned and self.subject is not None:
            self._last_step_was_at_zero = all(rate == 0 for rate in _rates(self.subject))
        if _is_timms(scheduler) and watches_a_value(scheduler):
            scheduler.step(self.steps, self.latest)
        elif self.live.use_data:
            scheduler.step(self.latest)
        elif _is_timms(scheduler):
            _step_timms(scheduler, self.steps)
        elif not (self.scope.trial and _is_at_its_end(scheduler)):
            scheduler.step()
        self._remember_rates()

    def _set_rates(self, rate: float) -> None:
        groups = self.subject.param_groups
        for group in groups:
            if "initial_lr" not in group:  # torch's schedulers use this key too
                group["initial_lr"] = float(group["lr"])
        initial = [group["initial_lr"] for group in groups]
        reference = initial[0] or max(initial)
        for group, own in zip(groups, initial):
            set_rate(group, rate if own == reference else rate * own / reference)

    def end_pass(self) -> Any:
        self.progress.end_pass(self.steps)
        return SKIP

    def end_run(self) -> None:
        self._remember_rates()
