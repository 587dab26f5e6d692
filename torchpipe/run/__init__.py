"""Epoch and Loop, and the passes and rounds that they run."""
