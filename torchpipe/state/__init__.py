"""The state tree of a run: discover, snapshot, restore and compare."""
