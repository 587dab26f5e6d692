"""Making a checkpoint look like one of format 1, for the cases that no stored file has."""

_OF_OBJECTS = ("type", "weights", "eval", "frozen", "state", "shapes", "loose")


def as_format_1(state):
    """The operators' states stay as they are."""
    objects = {
        name: {key: each[key] for key in _OF_OBJECTS if key in each} | ({"built with": {}} if "shapes" in each else {})
        for name, each in state["objects"].items()
        if not each["found"]
    }
    ranks = [{key: rank[key] for key in ("generators", "operators")} for rank in state["ranks"]]
    kept = {key: state[key] for key in ("format", "position", "chain", "round", "history")}
    return {**kept, "version": 1, "objects": objects, "ranks": ranks}
