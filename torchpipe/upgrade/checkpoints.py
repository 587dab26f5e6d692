"""Bringing a checkpoint of an earlier format up to the present one."""

from collections.abc import Mapping
from typing import Any


def upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """``state`` as this release would have written it, as far as that can be known. ``state`` is not changed."""
    if state["version"] == 2:
        state = _from_2(state)
    return state


def _from_2(state: Mapping[str, Any]) -> Mapping[str, Any]:
    # Accuracy's threshold was 0 by default, so a recorded 0 does not say that the script gave one.
    def without_default(arguments: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in arguments.items() if (key, value) != ("threshold", 0.0)}

    arguments = {name: list(map(without_default, each)) for name, each in state["script"]["arguments"].items()}
    return {**state, "script": {**state["script"], "arguments": arguments}}
