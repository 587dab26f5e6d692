"""Helpers that know nothing of chains."""
