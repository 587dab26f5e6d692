"""What a printed chain shows: its operators, their branches, and how often each one runs."""

import contextlib
from typing import Any

from torchpipe.core.context import Run, Scope
from torchpipe.core.frequency import Frequency
from torchpipe.core.linking import link
from torchpipe.core.node import Branch, Node, Operator, Role, branch_operators
from torchpipe.core.plan import Segment, release
from torchpipe.utils.diagram import Box
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.text import printable

_LONGEST_LABEL = 120


def outline(op: Operator, is_stage: bool = False) -> list[Box]:
    """The boxes of a chain. They show no frequency if the chain could not run as it is, or could stand anywhere."""
    nodes: list[Node[Any]] = []
    root = Segment(op, Scope(Run()), nodes, is_stage)
    try:
        if not is_stage and any(node.role is Role.EPOCH for node in nodes):
            return outline(op, is_stage=True)
        with contextlib.suppress(PipelineError):
            updates = link(nodes)
            if is_stage:
                root.infer(Frequency("pass"))
            elif updates or any(node.role is Role.STEP or node.traits.reduces for node in nodes):
                root.infer(Frequency("batch"))
        return _boxes(root)
    finally:
        release(nodes)


def _boxes(branch: Branch) -> list[Box]:
    boxes = []
    for node in branch.nodes:
        frequency, is_epoch = node.frequency, node.body is not None
        branches = tuple(map(_boxes, node.branches if node.body is None else [node.body]))
        is_rare = frequency.n > 1 or frequency.sometimes
        boxes.append(Box(label_of(node), str(frequency), frequency.unit, is_rare, branches, is_frame=is_epoch))
    return boxes


def label_of(node: Node[Any]) -> str:
    """A node's operator on one line, without its branches."""
    text = node.label
    if text is None:
        text = repr(node.op)
        for branch in branch_operators(node):
            text = text.replace(repr(branch), "...")
        text = text.removesuffix("(...)")
    if len(text) > _LONGEST_LABEL and node.body is None:
        text = text[: _LONGEST_LABEL - 4] + "...)"
    return printable(text)
