"""What a chain looks like: its operators, their branches, and how often each one runs."""

import contextlib
from typing import Any

from torchpipe.base.diagram import Node
from torchpipe.base.errors import PipelineError
from torchpipe.base.text import printable
from torchpipe.core.context import Run, Scope
from torchpipe.core.linking import link
from torchpipe.core.pace import Pace
from torchpipe.core.place import Branch, Operator, Place, StepPlace
from torchpipe.core.plan import Chain

_LONGEST_LABEL = 120


def outline(op: Operator, is_stage: bool = False) -> list[Node]:
    """The nodes of a chain. One that could not run as it is, or could stand anywhere, shows no pace."""
    places: list[Place[Any]] = []
    chain = Chain(op, Scope(Run()), places, is_stage)
    try:
        if not is_stage and any(place.body is not None for place in places):
            return outline(op, is_stage=True)
        with contextlib.suppress(PipelineError):
            updates = link(places)
            if is_stage:
                chain.expect(Pace("pass"))
            elif updates or any(isinstance(place, StepPlace) or place.gathers for place in places):
                chain.expect(Pace("batch"))
        return _nodes(chain)
    finally:
        for place in places:
            place.close()


def _nodes(chain: Branch) -> list[Node]:
    nodes = []
    for place in chain.places:
        pace = place.pace
        branches = tuple(map(_nodes, place.branches if place.body is None else [place.body]))
        is_rare = pace.n > 1 or pace.sometimes
        nodes.append(Node(label_of(place), str(pace), pace.unit, is_rare, branches, is_frame=place.body is not None))
    return nodes


def label_of(place: Place[Any]) -> str:
    """A place's operator on one line, without its branches."""
    text = place.label()
    if len(text) > _LONGEST_LABEL and place.body is None:
        text = text[: _LONGEST_LABEL - 4] + "...)"
    return printable(text)
