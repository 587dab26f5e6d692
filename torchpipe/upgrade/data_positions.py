"""Converting a data position, which is what ``Feed.state_dict()`` returns, from formats 1 and 2 to format 3.

Format 1 is flat: each kind of data adds its keys to the top level.
Format 2 adds the key ``more``, a dict that leaves out its empty entries.
Format 3 has what depends on the kind of data under the key ``reader``.
"""

from collections.abc import Mapping
from typing import Any

_UNCHANGED = ("data", "processes", "seed", "passes", "pass", "offset", "done", "start", "generators")


def upgrade_position(old: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a position of format 1 or 2 in format 3. Return anything else as it is."""
    if old.get("format") != (2 if "more" in old else 1) or not all(key in old for key in _UNCHANGED):
        return old
    more = old.get("more", {})
    reader: dict[str, Any] = {}
    if "members" in old:
        reader = {"members": [upgrade_position(member) for member in old["members"]], "restarted": old["restarted"]}
    elif "step" in old:
        reader = _stream_state(old, more)
    new = {key: old[key] for key in _UNCHANGED}
    return {"format": 3, **new, "samplers": more.get("order", []), "parts": more.get("parts", {}), "reader": reader}


def _stream_state(old: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    source = {new: old[key] for key, new in (("warm", "warm"), ("split among", "split_among")) if key in old}
    return {
        "source_state": old["source"],
        "ended": more.get("ended", False),
        # Format 2 has only the source's state from before the last batch.
        "last_batch": {"state": more["last"][0], "key": None, "index": 0, "torch_rng": None}
        if "last" in more
        else None,
        "step": old["step"],
        "first_read_rng": more.get("first"),
        "evaluation_rng": more.get("hidden", []),
        **source,
    }
