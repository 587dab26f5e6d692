"""Keeping in ``run.json`` how the run's latest launch ended, and which logged values should rise or fall."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchpipe.loggers.base import Logger, Status
from torchpipe.storage import manifest


class StatusInManifest(Logger):
    """A launch that is killed leaves ``"running"`` behind."""

    def __init__(self, folder: Path, directions: Callable[[], Mapping[str, Any]]) -> None:
        self._folder = folder
        self._directions = directions
        self._written: dict[str, Any] = {}

    def open(self, step: int) -> None:
        manifest.update(self._folder, status="running", reason=None)

    def flush(self) -> None:
        directions = {name: direction for name, direction in self._directions().items() if direction}
        if directions != self._written:
            manifest.update(self._folder, directions=directions)
            self._written = directions

    def ended(self, status: Status, reason: str) -> None:
        self.flush()
        manifest.update(self._folder, status=status, reason=reason)
