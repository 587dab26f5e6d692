"""The state of a run: finding it, saving it, loading it, and comparing the script with a checkpoint's."""
