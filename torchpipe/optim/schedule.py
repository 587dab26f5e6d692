"""Ticking a learning-rate scheduler."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torchpipe.core.directions import Directions, direction_of
from torchpipe.core.metrics_buffer import one_number
from torchpipe.core.node import SKIP, Node
from torchpipe.core.operation import Operation
from torchpipe.core.update import UpdateNode
from torchpipe.optim import horizon
from torchpipe.optim.schedule_progress import Progress
from torchpipe.state.scheduler_states import load_stored_state, provided_by_script, restorable_state
from torchpipe.state.settings import TYPE, Edit, Settings, arguments_in, scheduler_settings
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.state_dicts import has_state

_NOT_A_SCHEDULER = "scheduler= needs a scheduler, or `lambda total: scheduler`."


class _Left(NamedTuple):
    """The learning rates as a run's scheduler last left them."""

    run: Callable[[], Any]
    rates: list[float | None]


_left_by: weakref.WeakKeyDictionary[Any, _Left] = weakref.WeakKeyDictionary()


def _rates(optimizer: Any) -> list[float | None]:
    """None stands for a rate in a tensor, which it would take a host sync to read."""
    return [None if isinstance(group["lr"], torch.Tensor) else group["lr"] for group in optimizer.param_groups]


def set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _is_timms(scheduler: Any) -> bool:
    """timm's schedulers keep no count, and are told the number of the tick."""
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")


def _is_spent(scheduler: Any) -> bool:
    """A OneCycleLR refuses to tick past its end, where a finished run has left it."""
    return hasattr(scheduler, "total_steps") and scheduler.last_epoch >= scheduler.total_steps


def watches_a_value(scheduler: Any) -> bool:
    """Whether it is torch's ReduceLROnPlateau, or timm's wrapper of that."""
    inner = getattr(scheduler, "lr_scheduler", None) if _is_timms(scheduler) else scheduler
    return isinstance(inner, ReduceLROnPlateau)


class Schedule(Operation):
    """Tick a learning-rate schedule: in an update once per real step, and elsewhere once per value.

    Args:
        scheduler: A scheduler of torch or timm, or ``lambda total: ...`` that makes one from the number of ticks that
            the Loop plans. A Schedule that stands in several places is one schedule, which all of them advance.
        use_data: Give the input to ``scheduler.step``, as ``ReduceLROnPlateau`` needs.
        rate: Instead of a scheduler, a function from the number of ticks so far to the learning rate. ``rate(0)`` is
            set before the first step. It is the first group's rate, and the others keep their initial ratios to that.
        optimizer: The optimizer for ``rate``.

    Example::

        cosine = tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total))
        tp.Loop(tp.Epoch(step ** learn ** cosine, net, feed), epochs=3).run()
    """

    __node__: "ScheduleNode"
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
                    "Schedule's rate= is a function of the tick, which goes with optimizer= and nothing else.",
                    "Write tp.Schedule(rate=lambda tick: ..., optimizer=optimizer).",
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
            node.latest = node.mean_over_ranks(one_number("Schedule", data))
            if node.latest is None:
                return SKIP
        node.act()
        return data

    def state_dict(self) -> dict[str, Any]:
        node = self.__node__
        is_made = node.total is not None and has_state(node.scheduler)
        made = restorable_state(node.scheduler, node.provided) if is_made else None
        return {
            "total": node.total,
            "made": made,
            "latest": node.latest,
            "ticks": node.ticks,
            "keeps_total": node.keeps_total,
            "built": None if node.settings is None else node.settings.constant(),
            "progress": node.progress.state_dict(node.frequency),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        node = self.__node__
        node.latest = state["latest"]
        node.ticks = state.get("ticks", (state["made"] or {}).get("last_epoch", 0))
        node.progress.load_state_dict(state.get("progress"))
        # In format 1, fit(validate_every=...) planned whole rounds where it now plans updates.
        node.keeps_total = state.get("keeps_total", node.scope.run.update_limit is not None)
        if node.leader is not node:
            return
        if node.wants_total and state["total"] is None:
            node.scheduler = node.total = node.settings = None
        elif node.wants_total and state["total"] != node.total:
            node.make(state["total"])
        node.take_over(state["made"], state.get("built"))

    def __make_node__(self) -> Node[Any]:
        return ScheduleNode(self)


class ScheduleNode(UpdateNode[Schedule]):
    """Holds the scheduler that ticks here.

    Attributes:
        total: The number of ticks from which a factory has made ``scheduler``.
        latest: The last value that it got, which a short last window still needs.
        keeps_total: That total holds whatever is planned.
        settings: Those of a rate function, or of the scheduler that a factory has made.
        edits: How they differ from those of the state that was last loaded.
        leader: The first place of this Schedule in the run. It holds the scheduler and the count for all of them.
    """

    follows_series = True

    def __init__(self, op: Schedule) -> None:
        super().__init__(op)
        self.wants_total = op.rate is None and not hasattr(op.scheduler, "step")
        self.keeps_state = op.rate is not None or _is_timms(op.scheduler)
        self.scheduler: Any = None if self.wants_total else op.scheduler
        self.subject = getattr(op.scheduler, "optimizer", None) if op.rate is None else op.optimizer
        self.total: int | None = None
        self.latest: float | None = None
        self.ticks = 0
        self.keeps_total = self._has_warned = False
        self.progress = Progress()
        self.settings: Settings | None = None
        self.edits: list[Edit] = []
        self.leader = self
        self._sharers = [self]
        self._direction: str | None = None
        self._last_step_was_at_zero: bool | None = None

    @property
    def optimizer(self) -> Any:
        """The one whose rate it sets, once a factory has been called."""
        return self.subject or getattr(self.scheduler, "optimizer", None)

    def check(self) -> None:
        self.uses_collectives = self.op.use_data and not self.is_reduced
        self._check_scheduler(self.scheduler)

    def directions(self, incoming: Directions) -> Directions:
        self._direction = direction_of(incoming)
        nodes = (node for plan in self.scope.run.plans for node in plan.nodes)
        if not any(node.is_taken_to_pass_input for node in (*nodes, *self.upstream())):
            self.check_mode()
        return incoming

    def check_mode(self) -> None:
        """Refuse a ReduceLROnPlateau that waits for a rising value to fall."""
        scheduler = self.leader.scheduler
        mode = getattr(getattr(scheduler, "lr_scheduler", scheduler), "mode", None)
        if watches_a_value(scheduler) and self._direction not in (None, mode):
            raise PipelineError(
                f"The {type(scheduler).__name__} has mode={mode!r}, but watches a value that improves the other way.",
                f"Give it mode={self._direction!r}.",
            )

    def _check_scheduler(self, scheduler: Any) -> None:
        if watches_a_value(scheduler) and not self.op.use_data:
            raise PipelineError(
                f"{self.op!r} holds a {type(scheduler).__name__}, which needs a value to watch.",
                'Write valid ** tp.Select("loss") ** tp.Schedule(scheduler, use_data=True).',
            )

    def start(self) -> None:
        super().start()
        if self.wants_total or self.keeps_state:  # one of torch's schedulers keeps its own count
            self._sharers = self.scope.run.schedules.setdefault(id(self.op), [])
            self._sharers.append(self)
            self.leader = self._sharers[0]
        if self.op.rate is not None and self.leader is self:
            self.settings = Settings(functools.partial(scheduler_settings, self.op.rate))
            self._set_rates(self.op.rate(0))

    @property
    def planned(self) -> int | None:
        """The ticks of all places that share the schedule."""
        totals = [node.frequency.total for node in self._sharers]
        if None in totals:
            return None
        total, limit = sum(filter(None, totals)), self.scope.run.update_limit
        return min(total, limit) if limit is not None and all(node.updates for node in self._sharers) else total

    def bind(self) -> None:
        if self.leader is not self:
            return
        if not self.wants_total:
            self._check_end()
            return
        if self.planned is None:
            raise PipelineError(
                f"{self} needs the number of ticks, which is not known here.",
                "Run it in a Loop with epochs=, over data with a length or with Epoch(batches=), and outside any If; "
                "or pass a ready scheduler.",
            )
        if self.total is None:
            self.make(self.planned + self.progress.surplus)
        elif self.wanted_total != self.total and not self.keeps_total:
            change = f"was made for {self.total} ticks, and the run now plans {self.wanted_total}."
            repair = (
                "Keep the epochs and the batches as they were, or resume in a new Loop with "
                "RunDir(..., allow_changes=True), which makes the scheduler anew."
            )
            raise PipelineError(f"{self} {change}", repair)

    @property
    def wanted_total(self) -> int | None:
        """What a factory has to be given: the ticks that are planned, less any that an edit has made up."""
        return None if self.planned is None else self.planned + self.progress.surplus

    def _check_end(self) -> None:
        """A run that is planned past its schedule's end from the start means it. One that is made longer does not."""
        earlier, planned = self.progress.planned, self.planned
        if earlier is not None and planned is not None and planned > earlier and not self.op.use_data:
            end = horizon.last_step(self.scheduler)
            if end is None or not earlier <= end + 1 < planned:
                end = horizon.first_step_at_zero(self._rehearsal(), earlier, planned)
            if end is not None:
                raise PipelineError(
                    f"The learning-rate schedule ends after {end} steps, and the run now plans {planned}.",
                    "Build the scheduler for the new length, and resume in a new Loop with "
                    "RunDir(..., allow_changes=True).",
                )
        self.progress.planned = planned

    def _rehearsal(self) -> Callable[[int], float]:
        """A function that gives the learning rate at rising ticks, and changes nothing."""
        if self.op.rate is not None:
            return self.op.rate
        if not (_is_timms(self.scheduler) or hasattr(self.scheduler, "last_epoch")):
            return lambda _: 1.0  # nothing tells how far it has got

        def advance(scheduler: Any, tick: int) -> None:
            if _is_timms(scheduler):
                (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(tick)
            else:
                for _ in range(scheduler.last_epoch, tick):
                    scheduler.step()

        rate_at = horizon.rehearsal(self.scheduler, advance)
        if self._last_step_was_at_zero is None:
            return rate_at
        return lambda tick: rate_at(tick) if tick >= self.ticks else float(not self._last_step_was_at_zero)

    def take_over(self, made: Any, built: dict[str, Any] | None) -> None:
        """Load the state of a factory's scheduler, and note how the script differs from the one that saved it."""
        self.edits = []
        if self.settings is None:
            return
        built = arguments_in(made, self.scheduler) if built is None else built
        self.edits = self.settings.edits(built)
        if made is not None and self.wants_total and not any(edit.key == TYPE for edit in self.edits):
            load_stored_state(self.scheduler, made)
            self.settings.follow(built)

    def replay(self) -> Iterator[None]:
        """Go back to the first tick, and then forward to the present one. The optimizer is as the script built it."""
        ticks, self.ticks = self.ticks, 0
        if self.live.rate is not None:
            self._set_rates(self.live.rate(0))
        elif self.total is not None:
            self.make(self.total)
        return self._ticks_up_to(ticks)

    def _ticks_up_to(self, ticks: int) -> Iterator[None]:
        while self.ticks < ticks:
            if _is_spent(self.scheduler) or (self.total is not None and self.ticks >= self.total):
                self.ticks += 1
            else:
                self._tick()
            yield

    def end_pass(self) -> Any:
        self.progress.end_pass(self.ticks)
        return SKIP

    def make(self, total: int) -> None:
        """Call the factory."""
        rates = {optimizer: _rates(optimizer) for optimizer in _left_by}
        made = self.op.scheduler(total)
        if not hasattr(made, "step"):
            raise PipelineError(f"The function in {self.op!r} must return a scheduler, and gave {short_repr(made)}.")
        self._check_scheduler(made)
        optimizer: Any = getattr(made, "optimizer", None)
        if optimizer in rates and _left_by[optimizer].run() is not self.scope.run:
            # An earlier run has left the rate where its schedule ended, often at 0. This one starts over.
            left = _left_by[optimizer].rates
            for index, (group, rate) in enumerate(zip(optimizer.param_groups, rates[optimizer])):
                initial = group.pop("initial_lr", rate)
                is_users = index >= len(left) or rate != left[index]
                set_rate(group, rate if is_users else initial)
            made = self.op.scheduler(total)
        self.scheduler = made
        self.provided = provided_by_script(made) if has_state(made) else set()
        self.total = total
        self.settings = Settings(functools.partial(scheduler_settings, made))
        self._note_rates()

    def _note_rates(self) -> None:
        run, optimizer = self.scope.run, getattr(self.scheduler, "optimizer", None)
        if self.wants_total and optimizer is not None and not run.trial:
            _left_by[optimizer] = _Left(weakref.ref(run), _rates(optimizer))

    def end_run(self) -> None:
        self._note_rates()

    def act(self) -> None:
        if self.updates and self.follows[0] not in self.updates[0].stepped:
            return
        leader = self.leader
        leader.latest = self.latest
        if leader.total is not None and leader.ticks >= leader.total and not self.scope.trial:
            leader._hold()
        else:
            leader._tick()

    def _tick(self) -> None:
        self.ticks += 1
        if self.live.rate is not None:
            self._set_rates(self.live.rate(self.ticks))
        else:
            if self.ticks == self.progress.planned and self.subject is not None:
                self._last_step_was_at_zero = all(rate == 0 for rate in _rates(self.subject))
            self._step(self.scheduler)
            self._note_rates()

    def _hold(self) -> None:
        """Past its total, a cosine would climb back and a OneCycleLR raise."""
        # Under updates=, steps that a scaler drops make the run longer than planned.
        if not self._has_warned and not self.scope.skipped:
            self._has_warned = True
            warn(
                f"The scheduler was made for {self.total} ticks, and gets more, so it keeps its last rate. The data "
                "has more batches than its length said: plan the run in updates, or fix the length of a pass."
            )

    def _step(self, scheduler: Any) -> None:
        is_timms = _is_timms(scheduler)
        if is_timms and watches_a_value(scheduler):
            scheduler.step(self.ticks, self.latest)
        elif self.live.use_data:
            scheduler.step(self.latest)
        elif is_timms:
            (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(self.ticks)
        elif not (self.scope.trial and _is_spent(scheduler)):
            scheduler.step()

    def _set_rates(self, rate: float) -> None:
        groups = self.subject.param_groups
        for group in groups:
            if "initial_lr" not in group:  # torch's schedulers keep it under this name too
                group["initial_lr"] = float(group["lr"])
        initial = [group["initial_lr"] for group in groups]
        reference = initial[0] or max(initial)
        for group, own in zip(groups, initial):
            set_rate(group, rate if own == reference else rate * own / reference)

    def objects(self) -> dict[str, Any]:
        found = {"optimizer": self.subject, "scheduler": self.op.scheduler}
        return {name: value for name, value in found.items() if has_state(value)}
