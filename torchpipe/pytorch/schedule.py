"""Ticking a learning-rate scheduler."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchpipe.core.errors import PipelineError
from torchpipe.core.logbook import one_number
from torchpipe.core.operation import SKIP, Counts, spell
from torchpipe.core.state import has_state
from torchpipe.core.update import Follower


class _Left(NamedTuple):
    """The learning rates as a run's scheduler last left them."""

    run: Callable[[], Any]
    rates: list[float | None]


_left_by: weakref.WeakKeyDictionary[Any, _Left] = weakref.WeakKeyDictionary()


def _rates(optimizer: Any) -> list[float | None]:
    """None stands for a rate in a tensor, which it would take a host sync to read."""
    return [None if isinstance(group["lr"], torch.Tensor) else group["lr"] for group in optimizer.param_groups]


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


class Schedule(Follower):
    """Tick a learning-rate scheduler: in an update once per real step, and elsewhere once per value.

    Args:
        scheduler: A scheduler, or ``lambda total: ...`` that makes one from the number of ticks that the Loop plans.
        use_data: Give the input to ``scheduler.step``, as ``ReduceLROnPlateau`` needs.
    """

    def __init__(self, scheduler: Any, use_data: bool = False) -> None:
        self._wants_total = not hasattr(scheduler, "step")
        if isinstance(scheduler, (type, torch.optim.Optimizer)) or (self._wants_total and not callable(scheduler)):
            raise PipelineError(f"Schedule needs a scheduler or `lambda total: scheduler`, not {spell(scheduler)}.")
        self.scheduler, self.use_data = scheduler, use_data
        self._subject = getattr(scheduler, "optimizer", None)

    def _start(self) -> None:
        super()._start()
        self._total: int | None = None
        self._latest: Any = None
        self._meets = self.use_data and not self._at.gathered
        self._ticking: Any = None if self._wants_total else self._checked(self.scheduler)

    def _checked(self, scheduler: Any) -> Any:
        if not hasattr(scheduler, "step"):
            raise PipelineError(f"The function in {self!r} must return a scheduler, and gave {spell(scheduler)}.")
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) and not self.use_data:
            raise PipelineError(
                f"{self!r} holds a ReduceLROnPlateau, which needs a value to watch. "
                'Write valid ** tp.Select("loss") ** tp.Schedule(scheduler, use_data=True).'
            )
        return scheduler

    def _expect(self, counts: Counts) -> Counts:
        if not self._wants_total:
            return counts
        if counts is None:
            raise PipelineError(
                f"{self._at} needs the number of ticks, which is not known here. Run it in a Loop with epochs=, over "
                "data with a length or with Epoch(batches=), and outside any If; or pass a ready scheduler."
            )
        window = self._updates[0].accumulate if self._updates else 1
        total = sum(-(-count // window) for count in counts)
        if self._total is None:
            self._make(total)
        elif total != self._total:
            raise PipelineError(
                f"{self._at} was made for {self._total} ticks, and the Loop now plans {total}. Keep the epochs and "
                "the batches as they were, or start a new Loop from these weights."
            )
        return counts

    def _make(self, total: int) -> None:
        rates = {optimizer: _rates(optimizer) for optimizer in _left_by}
        made = self._checked(self.scheduler(total))
        optimizer: Any = getattr(made, "optimizer", None)
        if optimizer in rates and _left_by[optimizer].run() is not self._at.plan.context._run:
            # An earlier run has left the rate where its schedule ended, often at 0. This one starts over.
            for index, (group, rate) in enumerate(zip(optimizer.param_groups, rates[optimizer])):
                initial = group.pop("initial_lr", rate)
                is_users = index >= len(_left_by[optimizer].rates) or rate != _left_by[optimizer].rates[index]
                _set_rate(group, rate if is_users else initial)
            made = self.scheduler(total)
        self._ticking, self._total = made, total
        self._note_rates()

    def _note_rates(self) -> None:
        run, optimizer = self._at.plan.context._run, getattr(self._ticking, "optimizer", None)
        if self._wants_total and optimizer is not None and not run.trial:
            _left_by[optimizer] = _Left(weakref.ref(run), _rates(optimizer))

    _end_run = _note_rates

    def forward(self, data: Any) -> Any:
        if self.use_data:
            self._latest = self._at.agreed(one_number("Schedule", data))
            if self._latest is None:
                return SKIP
        self._close_window()
        return data

    def _close_window(self) -> None:
        if self._acts:
            self._ticking.step(*([self._latest] if self.use_data else []))
            self._note_rates()

    def _handed(self) -> dict[str, Any]:
        found = {"optimizer": self._subject, "scheduler": self.scheduler}
        return {name: value for name, value in found.items() if has_state(value)}

    def state_dict(self) -> dict[str, Any]:
        made = self._ticking.state_dict() if self._total is not None and has_state(self._ticking) else None
        return {"total": self._total, "made": made, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest = state["latest"]
        if not self._wants_total:
            return
        if state["total"] is None:
            self._ticking = self._total = None
        elif state["total"] != self._total:
            self._make(state["total"])
        if state["made"] is not None:
            self._ticking.load_state_dict(state["made"])
