"""The engine of one process: operators, the places where they run, and updates."""
