"""What a chain looks like: its operators, their branches, and how often each one runs."""

import contextlib
from typing import Any

from torchpipe.core.context import Run, Scope
from torchpipe.core.frequency import Frequency
from torchpipe.core.linking import link
from torchpipe.core.node import Branch, Node, Operator, StepNode
from torchpipe.core.plan import Chain
from torchpipe.utils.diagram import Box
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.text import printable

_LONGEST_LABEL = 120


def outline(op: Operator, is_stage: bool = False) -> list[Box]:
    """The nodes of a chain. One that could not run as it is, or could stand anywhere, shows no pace."""
    nodes: list[Node[Any]] = []
    chain = Chain(op, Scope(Run()), nodes, is_stage)
    try:
        if not is_stage and any(node.body is not None for node in nodes):
            return outline(op, is_stage=True)
        with contextlib.suppress(PipelineError):
            updates = link(nodes)
            if is_stage:
                chain.expect(Frequency("pass"))
            elif updates or any(isinstance(node, StepNode) or node.gathers for node in nodes):
                chain.expect(Frequency("batch"))
        return _nodes(chain)
    finally:
        for node in nodes:
            node.close()


def _nodes(chain: Branch) -> list[Box]:
    nodes = []
    for node in chain.nodes:
        frequency = node.frequency
        branches = tuple(map(_nodes, node.branches if node.body is None else [node.body]))
        is_rare = frequency.n > 1 or frequency.sometimes
        nodes.append(
            Box(label_of(node), str(frequency), frequency.unit, is_rare, branches, is_frame=node.body is not None)
        )
    return nodes


def label_of(node: Node[Any]) -> str:
    """A place's operator on one line, without its branches."""
    text = node.label()
    if len(text) > _LONGEST_LABEL and node.body is None:
        text = text[: _LONGEST_LABEL - 4] + "...)"
    return printable(text)
