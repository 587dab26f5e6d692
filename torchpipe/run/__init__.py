"""Running chains: Epoch, Loop, and all that a run leaves behind."""
