"""The nodes, updates and stages of a run, under the names that they have in a checkpoint."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

from torchpipe.core.context import Scope
from torchpipe.core.node import Node, Op, Role, owners, with_inside
from torchpipe.core.plan import Plan
from torchpipe.core.update import Update, is_update_node
from torchpipe.utils.state_dicts import has_state


class PassNode(Node[Op]):
    """What a checkpoint needs from the node of an Epoch.

    Attributes:
        feed_class: The class that keeps a position in data. An instance that the user's own code reads is saved too.
    """

    role = Role.EPOCH
    plan: Plan
    cursor: Any
    feed_class: type

    def start_over_from(self, state: dict[str, Any]) -> None:
        """Load a state whose position does not fit the data."""
        raise NotImplementedError

    def drop_pass(self) -> None:
        """Forget what the pass in progress has accumulated, but not the position in the data."""
        raise NotImplementedError


def is_pass(node: Node[Any]) -> TypeGuard[PassNode[Any]]:
    return node.role is Role.EPOCH


class Entry(NamedTuple):
    """One node or update in a checkpoint's ``chain``.

    Attributes:
        log: Set if an edit may add or remove the entry freely. If it only serves a Log, this is that Log's name.
        may_hold_parameters: A user's ``reset`` may keep the model's parameters, in a list or as the keys of a dict.
    """

    name: str
    log: str | None
    holder: Node[Any] | Update
    scope: Scope
    may_hold_parameters: bool = False

    @property
    def per_rank(self) -> bool:
        return isinstance(self.holder, Update) or self.holder.traits.state_per_rank


def nodes_of(stage: Plan) -> Iterator[Node[Any]]:
    """A stage's nodes in running order. The nodes of an Epoch's chain follow the Epoch."""
    for node in stage.nodes:
        yield node
        if node.body is not None:
            yield from with_inside(node.body.nodes)


def full_name(node: Node[Any], name: str | None = None) -> str:
    """``name``, or the operator's class, after the name of the node's Epoch: ``train/Optimize``."""
    return (f"{node.scope.name}/" if node.scope.name else "") + (name or type(node.op).__name__)


def numbered(name: str, number: int) -> str:
    """``name`` for the first of its kind, then ``name#2`` and so on."""
    return f"{name}#{number}" if number > 1 else name


def entries_of(node: Node[Any]) -> Iterator[Entry]:
    name, is_subclass = full_name(node, node.stored_name), node.traits.is_opaque and node.runs_copy
    if node.traits.required_in_checkpoint:
        log = log_served_by(node)
        yield Entry(name, log and full_name(node, log), node, node.scope, is_subclass)
    elif has_state(node.op) or is_subclass:  # a subclass may have state where its base has none
        yield Entry(name, name, node, node.scope, is_subclass)
    if is_update_node(node) and node.updates and node is node.updates[0].first:
        update = node.updates[0]
        yield Entry(full_name(node, f"update(accumulate={update.accumulation.length})"), None, update, node.scope)


def log_served_by(node: Node[Any]) -> str | None:
    """The name of the Log after an accumulator or inside an Every, if nothing else depends on that node."""
    if node.role is Role.ACCUMULATOR:
        served = node.segment.nodes[node.index + 1 :]
        for owner in itertools.takewhile(lambda owner: not owner.traits.passes_input, owners(node)):
            served += owner.segment.nodes[owner.index + 1 :]
    elif _is_every(node):
        served = node.branches[0].nodes
    else:
        return None
    others = [each for each in with_inside(served) if each.role is not Role.ACCUMULATOR and not _is_every(each)]
    if any(each.traits.required_in_checkpoint for each in others):
        return None
    return next((each.logs for each in others if each.logs is not None), "-")


def _is_every(node: Node[Any]) -> bool:
    return node.traits.counts_inputs and node.traits.passes_input


def stage_names(stages: Sequence[Plan]) -> list[str]:
    """For each stage that runs in every epoch, the name of its Epoch, or else the classes of its operators."""
    repeated = [stage for stage in stages if not (stage.nodes and stage.nodes[0].role in (Role.AT_START, Role.AT_END))]
    return [stage.scope.name or " ".join(type(node.op).__name__ for node in stage.nodes) for stage in repeated]
