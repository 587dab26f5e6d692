"""Operators that act once after each real optimizer step."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchpipe.core.devices import device_of
from torchpipe.core.errors import PipelineError
from torchpipe.core.modules import unwrap
from torchpipe.core.nested import detach
from torchpipe.core.operation import SKIP, Counts, spell
from torchpipe.core.state import has_state
from torchpipe.core.update import Member


class _Follower(Member):
    _role = "follow"

    @property
    def _acts(self) -> bool:
        """In an update, whether its optimizer has just stepped. Anywhere else, always."""
        return not self._updates or self._follows in self._updates[0].stepped


class Schedule(_Follower):
    """Tick a learning-rate scheduler: in an update once per real step, and elsewhere once per value.

    Args:
        scheduler: A scheduler, or ``lambda total: ...`` that makes one from the number of ticks that the Loop plans.
        use_data: Give the input to ``scheduler.step``, as ``ReduceLROnPlateau`` needs.
    """

    def __init__(self, scheduler: Any, use_data: bool = False) -> None:
        self._wants_total = not hasattr(scheduler, "step")
        if isinstance(scheduler, type) or (self._wants_total and not callable(scheduler)):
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
        self._ticking, self._total = self._checked(self.scheduler(total)), total

    def forward(self, data: Any) -> Any:
        if self.use_data:
            self._latest, plan = detach(data), self._at.plan
            if self._meets and plan.team is not None:
                size = plan.context.size
                sums = plan.team.total(self._at, float(self._latest) * size if size else 0, size)
                if sums is None:
                    return SKIP
                self._latest = sums[0] / (sums[1] or 1)  # every rank must take the same decision
        self._close_window()
        return data

    def _close_window(self) -> None:
        if self._acts:
            self._ticking.step(*([self._latest] if self.use_data else []))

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


class EMA(_Follower):
    """Keep an exponential moving average of a module's weights, once per real update.

    Args:
        module: The module that is trained.
        decay: The share that the average keeps, or for a warm-up a function of the number of averaging steps so far.

    Attributes:
        module: The one shared, eval-mode, averaged copy. It follows its source's device and copies its buffers.
    """

    def __init__(self, module: nn.Module, decay: float | Callable[[int], float]) -> None:
        if not isinstance(module, nn.Module):
            raise PipelineError(f"EMA needs the module that is trained, not {spell(module)}.")
        if not callable(decay) and not 0 <= decay <= 1:
            raise PipelineError(f"EMA's decay must lie between 0 and 1, such as 0.999, not {decay!r}.")
        self.decay = decay
        self._subject = unwrap(module)
        self.module = copy.deepcopy(self._subject).eval().requires_grad_(False)
        self._shared = {"count": 0}  # it belongs to the average, which all places share

    def _bind(self) -> None:
        device = device_of(self._subject)
        if device != device_of(self.module):
            self.module.to(device)

    def forward(self, data: Any) -> Any:
        if self._acts:
            self._average()
        return data

    @torch.no_grad()
    def _average(self) -> None:
        self._bind()
        decay = self.decay(self._shared["count"]) if callable(self.decay) else self.decay
        self._shared["count"] += 1
        averages, sources = [], []
        for average, source in zip(self.module.parameters(), self._subject.parameters(), strict=True):
            if average.is_floating_point() or average.is_complex():
                averages.append(average)
                sources.append(source.to(average.dtype))
            else:
                average.copy_(source)
        if averages:
            torch.optim.swa_utils.get_ema_multi_avg_fn(decay)(averages, sources, None)
        for copied, source_buffer in zip(self.module.buffers(), self._subject.buffers(), strict=True):
            copied.copy_(source_buffer)

    def _handed(self) -> dict[str, Any]:
        return {"source": self._subject, "ema": self.module}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._shared)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shared.update(state)
