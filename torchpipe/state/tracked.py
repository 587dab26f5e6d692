"""One object in a checkpoint: a random generator, a gradient scaler, or anything else with a ``state_dict``."""

from collections.abc import Mapping
from typing import Any

from torchpipe.state.edits import Edits
from torchpipe.state.rollback import Rollback
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import read_state, write_state

Saved = Mapping[str, Any]
"""What a checkpoint has for one object. Loading adds the object's part of the description, under ``"built"``."""

WEIGHTS_ONLY = "Build the same objects as the run that wrote it, or take just its weights with tp.load_checkpoint."


class Tracked:
    """Saves and loads one object. Modules, optimizers and schedulers have subclasses.

    Attributes:
        name: Its key in a checkpoint.
        roles: All names under which operators hold it.
        is_found: No operator holds it directly. It was found in a closure or a container, maybe on one rank only.
        is_left_out: It was found, and is not saved, because its state holds the Loop's own.
    """

    loads_to_device = True  # its `load_state_dict` does not move tensors to their device

    def __init__(self, value: Any) -> None:
        self.value = value
        self.name = ""
        self.roles: list[str] = []
        self.is_found = self.is_left_out = False

    @property
    def per_rank(self) -> bool:
        return self.is_found or is_generator(self.value)

    def state(self) -> dict[str, Any]:
        return {"state": read_state(self.value)}

    def fits(self, saved: Saved, edits: Edits) -> bool:
        """Report the differences, and return whether ``saved`` is to be loaded. Raises if the run cannot resume."""
        kind = type(self.value).__name__
        if saved["type"] != kind:
            self._conflict(f"{self.name} is {kind} here, and {saved['type']} in the checkpoint", edits)
        return bool(saved["type"] == kind)

    def _conflict(self, difference: str, edits: Edits) -> None:
        (edits.conflict if self.is_found else edits.conflict_now)(difference)

    def reshape(self, saved: Saved, rollback: Rollback) -> None:
        """Repeat the changes of structure that the saved run had made."""

    def load(self, saved: Saved) -> None:
        write_state(self.value, saved["state"])
