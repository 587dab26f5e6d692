"""One object in a checkpoint: a generator, a scaler, a scheduler, or anything else that has a ``state_dict``."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from torchpipe.state.edits import Edits
from torchpipe.state.scheduler_states import load_stored_state, provided_by_script, restorable_state
from torchpipe.state.settings import TYPE, Edit, Settings, arguments_in, scheduler_settings
from torchpipe.utils.rng_state import is_generator, set_state_of, state_of

Saved = Mapping[str, Any]

WEIGHTS_ONLY = "Build the same objects as the run that wrote it, or take just its weights with tp.load_checkpoint."


class Tracked:
    """An object, and what was noted of it before the run began.

    Attributes:
        name: Its key in a checkpoint.
        roles: All names under which operators hold it.
        is_found: No operator names it. It was found in a closure or a container, and may be in one process only.
        is_left_out: It was found, and its state holds the Loop's own.
    """

    goes_to_device = True  # loading has to put its tensors back there

    def __init__(self, value: Any) -> None:
        self.value = value
        self.name = ""
        self.roles: list[str] = []
        self.is_found = self.is_left_out = False

    @property
    def kind(self) -> str:
        return type(self.value).__name__

    @property
    def per_rank(self) -> bool:
        return self.is_found or is_generator(self.value)

    def state(self) -> dict[str, Any]:
        return {"state": state_of(self.value) if is_generator(self.value) else self.value.state_dict()}

    def fits(self, saved: Saved, edits: Edits) -> bool:
        """Whether ``saved`` is to be loaded. It raises if the run cannot carry on, and changes nothing."""
        if saved["type"] != self.kind:
            self._differs(f"{self.name} is {self.kind} here, and {saved['type']} in the checkpoint", edits)
        return bool(saved["type"] == self.kind)

    def _differs(self, difference: str, edits: Edits) -> None:
        (edits.conflict if self.is_found else edits.require)(difference)

    def reshape(self, saved: Saved, undo: contextlib.ExitStack) -> None:
        """Make the changes of structure that the run had made."""

    def load(self, saved: Saved) -> None:
        if is_generator(self.value):
            set_state_of(self.value, saved["state"])
        else:
            self.value.load_state_dict(saved["state"])


class TrackedScheduler(Tracked):
    """A scheduler that the script has built.

    Attributes:
        edits: How it differs from the one whose state it is to load.
    """

    per_rank = False

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.settings = Settings(functools.partial(scheduler_settings, value))
        self.edits: list[Edit] = []
        self._provided = provided_by_script(value)

    def state(self) -> dict[str, Any]:
        return {"state": restorable_state(self.value, self._provided), "built": self.settings.constant()}

    def _built(self, saved: Saved) -> dict[str, Any]:
        return saved["built"] if "built" in saved else arguments_in(saved["state"], self.value)

    def fits(self, saved: Saved, edits: Edits) -> bool:
        self.edits = []
        if not super().fits(saved, edits):
            return False
        self.edits = self.settings.edits(self._built(saved))
        return report_scheduler(self.name, self.edits, edits)

    def load(self, saved: Saved) -> None:
        load_stored_state(self.value, saved["state"])
        self.settings.follow(self._built(saved))


def report_scheduler(name: str, found: list[Edit], edits: Edits) -> bool:
    """Report a scheduler's edits, and say whether it is still of the same kind."""
    for edit in found:
        if edit.key == TYPE:
            edits.require(f"{name} is {edit.new} here, and {edit.old} in the checkpoint")
            return False
        edits.conflict(f"{name} has {edit}")
    return True
