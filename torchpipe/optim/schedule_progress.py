"""The position of a schedule in the planned run, for resuming with another number of scheduler steps per pass."""

from collections.abc import Mapping
from typing import Any

from torchpipe.core.frequency import Frequency


class ScheduleProgress:
    """Keeps the end of a schedule at the end of the run when an edit changes the number of steps in a pass.

    Attributes:
        planned: The number of scheduler steps that the run planned when it last began.
        surplus: How many more steps the scheduler has taken than the present plan gives it up to here.
    """

    def __init__(self) -> None:
        self.planned: int | None = None
        self.surplus = 0
        self._passes = 0
        self._steps_before_pass = 0
        self._saved: Mapping[str, Any] | None = None

    def end_pass(self, steps: int) -> None:
        self._passes += 1
        self._steps_before_pass = steps

    def _counts(self, frequency: Frequency) -> tuple[int, int] | None:
        """The steps that are planned for the finished passes, and for the next pass."""
        if frequency.counts is None:
            return None
        return sum(frequency.counts[: self._passes]), sum(frequency.counts[self._passes : self._passes + 1])

    def state_dict(self, frequency: Frequency) -> dict[str, Any]:
        return {
            "planned": self.planned,
            "surplus": self.surplus,
            "passes": self._passes,
            "ticks before pass": self._steps_before_pass,
            "unit": frequency.unit,
            "counts": self._counts(frequency),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._saved = state
        if state is not None:
            self.planned = state["planned"]
            self.surplus = state["surplus"]
            self._passes = state["passes"]
            self._steps_before_pass = state["ticks before pass"]

    def had_another_unit(self, frequency: Frequency) -> bool:
        """Whether the saved schedule stepped at another frequency, such as per pass and not per update."""
        return self._saved is not None and self._saved["unit"] != frequency.unit

    def replan(self, frequency: Frequency, steps: int, starts_over: bool) -> None:
        """Follow the plan of an edited script. ``starts_over`` says that the pass in progress starts over."""
        counts = self._counts(frequency)
        if self._saved is None or self._saved["counts"] is None or counts is None:
            return
        if self._passes > len(frequency.counts or ()):
            return  # the run is past its new end
        (finished_then, whole_then), (finished_now, whole_now) = self._saved["counts"], counts
        in_pass = steps - self._steps_before_pass
        in_pass_now = 0 if starts_over or not whole_then else in_pass * whole_now // whole_then
        self.surplus += finished_then + in_pass - finished_now - in_pass_now
        self._steps_before_pass = steps - in_pass_now

    def join(self, frequency: Frequency, passes: int, steps: int) -> None:
        """Start in the middle of a run, for a Schedule that was added to it."""
        self._saved = None
        self.surplus = 0
        self._passes = passes
        self._steps_before_pass = min(steps, sum((frequency.counts or ())[:passes]))
