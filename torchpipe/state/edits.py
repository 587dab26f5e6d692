"""The differences between a script and the checkpoint that it resumes, and whether they are allowed."""

from torchpipe.distributed import ranks
from torchpipe.utils.errors import CheckpointError, warn

OPTION = "RunDir(..., allow_changes=True)"
_REPAIR = f"Run the script that wrote the checkpoint, start another run folder, or let this script win with {OPTION}."
_MOST_SHOWN = 8


class Edits:
    """Collects the differences while a checkpoint is loaded.

    Attributes:
        are_allowed: The user has passed ``allow_changes=True``, so the script wins.
        found: All differences, for ``run.json``.
    """

    def __init__(self, are_allowed: bool) -> None:
        self.are_allowed = are_allowed
        self.found: list[str] = []
        self._conflicts: list[str] = []

    def note(self, difference: str) -> None:
        """Record a difference that needs no permission, such as a longer run."""
        self.found.append(difference)

    def conflict(self, difference: str) -> None:
        """Record a difference that changes training. ``check`` refuses it, unless edits are allowed."""
        self.found.append(difference)
        self._conflicts.append(difference)

    def conflict_now(self, difference: str, problem: str | None = None) -> None:
        """Like ``conflict``, but raise at once, since nothing more can be compared."""
        if not self.are_allowed:
            raise CheckpointError(problem or f"{difference}.", _REPAIR)
        self.conflict(difference)

    def check(self) -> None:
        """Raise if there are conflicts, or warn if they are allowed. All ranks call this."""
        # Rank 0's settings are the saved ones. Another rank's may differ on purpose, as a seed does.
        conflicts = ranks.share(self._conflicts)
        if not conflicts:
            return
        more = len(conflicts) - _MOST_SHOWN
        listed = "; ".join(conflicts[:_MOST_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        if not self.are_allowed:
            raise CheckpointError(f"The script differs from the run that it resumes: {listed}.", _REPAIR)
        if ranks.rank() == 0:
            warn(f"The script differs from the run that it resumes. These take effect: {listed}.")
