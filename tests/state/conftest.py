import os

import pytest


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would show the difference, and syncing takes a third of a small run's time."""
    monkeypatch.setattr(os, "fsync", os.fstat)
