"""When a run is saved, what is saved, and the folder that holds it."""
