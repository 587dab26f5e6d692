"""Epoch and Loop: running stages, batch by batch."""
