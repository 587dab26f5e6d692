"""Keeping in ``run.json`` how the run's latest launch ended."""

from pathlib import Path

from torchpipe.checkpoint import manifest
from torchpipe.loggers.base import Logger, Status


class StatusInManifest(Logger):
    """A launch that is killed leaves ``"running"`` behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self, step: int) -> None:
        manifest.set_status(self._folder, "running", None)

    def ended(self, status: Status, reason: str) -> None:
        manifest.set_status(self._folder, status, reason)
