"""The differences between a script and the run that it resumes, and what becomes of each."""

from torchpipe.base import ranks
from torchpipe.base.errors import CheckpointError, warn

OPTION = "RunDir(..., allow_changes=True)"


class Edits:
    """Collects the differences while a checkpoint is loaded.

    Attributes:
        are_allowed: The script wins.
        taken: Those that take effect.
        ignored: Those in which the checkpoint wins.
    """

    def __init__(self, are_allowed: bool) -> None:
        self.are_allowed = are_allowed
        self.taken: list[str] = []
        self.ignored: list[str] = []

    def note(self, difference: str) -> None:
        """One that takes effect in any case."""
        self.taken.append(difference)

    def offer(self, difference: str) -> None:
        """One that takes effect if it is allowed to."""
        (self.taken if self.are_allowed else self.ignored).append(difference)

    def require(self, difference: str, problem: str | None = None) -> None:
        """One that has to be allowed, or there is no carrying on."""
        if not self.are_allowed:
            raise CheckpointError(
                problem or f"{difference}.",
                f"Run the script that wrote the checkpoint, or let this one win with {OPTION}.",
            )
        self.taken.append(difference)

    def announce(self) -> None:
        # The other processes compare their own settings, such as a seed, with those that the first one saved.
        if ranks.rank() != 0 or not (self.taken or self.ignored):
            return
        parts = ["The script differs from the run that it resumes."]
        if self.ignored:
            parts.append(f"The checkpoint's settings win over these: {'; '.join(self.ignored)}.")
        if self.taken:
            parts.append(f"These take effect: {'; '.join(self.taken)}.")
        if not self.are_allowed:
            parts.append(f"To have every edit take effect and be recorded, resume with {OPTION}.")
        warn(" ".join(parts))
