"""Bytes on disk and at URLs: run folders, checkpoint files and weight files."""
