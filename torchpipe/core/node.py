"""The protocol between operators and the engine.

An operator is an immutable description. Wherever it stands in a chain it makes a Node, which holds its running state.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeGuard, TypeVar

from torchpipe.core.context import Scope
from torchpipe.core.directions import Direction, Directions
from torchpipe.core.frequency import Frequency
from torchpipe.core.protocols import Call
from torchpipe.core.traits import traits_of
from torchpipe.upgrade.pickles import NODE, RUNNER
from torchpipe.utils.errors import note_origin
from torchpipe.utils.nested import leaves, map_containers
from torchpipe.utils.reprs import HasCallRepr
from torchpipe.utils.state_dicts import has_state, storable_part


class Skip(enum.Enum):
    SKIP = "SKIP"

    def __repr__(self) -> str:
        return "tp.SKIP"


SKIP = Skip.SKIP
"""Return this from an operator to end its branch for this value."""


class Role(enum.Enum):
    """The part that a node plays in a training loop."""

    OTHER = enum.auto()
    EPOCH = enum.auto()
    AT_START = enum.auto()
    AT_END = enum.auto()
    STEP = enum.auto()
    ACCUMULATOR = enum.auto()
    ZERO_GRAD = enum.auto()
    BACKWARD = enum.auto()
    PRE_STEP = enum.auto()  # works on the finished gradients, as clipping does
    OPTIMIZE = enum.auto()
    SCALER = enum.auto()
    POST_STEP = enum.auto()  # acts after each optimizer step, as a scheduler does


class Operator(Protocol):
    """What the engine needs from an operator."""

    @property
    def forward(self) -> Callable[..., Any]: ...

    def __parts__(self) -> "tuple[Operator, ...]":
        """The operators of a chain, or the operator itself."""

    def __make_node__(self) -> "Node[Any]": ...

    def __edited__(self) -> None:
        """Called on a new copy that has other branches, to recompute what depends on them."""


class Branch(Protocol):
    """What a node needs from a ``Segment``: the whole chain, or a branch of ``owner``."""

    owner: "Node[Any] | None"
    number: int
    nodes: "list[Node[Any]]"

    def run(self, data: Any) -> Any: ...

    def end_pass(self) -> Any: ...

    def infer(self, frequency: Frequency) -> Frequency: ...


Op = TypeVar("Op", bound=Operator)


class Node(Generic[Op]):
    """One operator at one position. This base class runs the operator object itself.

    The engine calls the methods in the order in which they are defined here. Nothing before ``start`` runs the user's
    code, so printing a chain is harmless.

    Args:
        op: The operator.
        traits: Traits that hold for this kind of node, whatever the operator declares.

    Attributes:
        live: The object that runs: the operator, or a copy of it.
        stored_name: The node's name in a checkpoint.
        label: The operator on one line without its branches, if its repr does not serve.
        subject: The module or optimizer that the operator acts on.
        holds: Objects with state that a checkpoint saves for the operator, by name. Its attributes are searched too.
        not_searched: The attributes that are left out of that search.
        given: The attributes that hold no running state, if they are fewer than all.
        free_arguments: The arguments that a resumed run may change, since training does not depend on them.
        logs: The name under which it logs its input.
        field_names: The names of the fields that it selects.
        output_directions: Which way its output improves, if that does not follow from its input.
        needs_direction: It cannot run unless ``direction`` is known.
        splits_graph: It may read what the kernels of earlier nodes write, so those cannot wait in a queue.
        wrappers: Each wraps the function that ``bind`` returns, innermost first.
    """

    role = Role.OTHER
    branch_names: tuple[str, ...] = ()  # the operator's attributes that hold its branches
    body: Branch | None = None  # the chain that an Epoch runs
    runs_copy = False
    may_stop = False  # it may end the run
    reads_input = True  # False if it only hands its input to its branches and on

    # The position, which `attach` sets.
    scope: Scope
    segment: Branch
    index: int  # in the segment
    number: int  # in running order, over all segments
    source: "Node[Any] | None"  # the nearest node upstream that made its input
    condition: Branch | None  # the innermost branch around it that runs for some inputs only
    is_stage: bool  # it is in a stage of a Loop, outside any Epoch
    is_reduced: bool  # its input is the result of an accumulator or an Epoch, the same in all processes
    is_main_only = False  # it is inside OnMain

    # What the plan sets.
    call: Call
    call_end: Callable[[], Any]
    direction: Direction | None = None  # which way its input improves
    is_started = False

    def __init__(self, op: Op, **traits: Any) -> None:
        self.op = self.live = op
        self.traits = traits_of(op).replace(**traits)
        self.branches: list[Branch] = []
        self.frequency = Frequency(None)
        self.stored_name = type(op).__name__
        self.label: str | None = None
        self.subject: Any = None
        self.holds: dict[str, Any] = {}
        self.not_searched: tuple[str, ...] = ()
        self.given: dict[str, Any] | None = None
        self.free_arguments: tuple[str, ...] = ()
        self.logs: str | None = None
        self.field_names: tuple[str, ...] = ()
        self.output_directions: Directions | None = None
        self.needs_direction = False
        self.splits_graph = not (self.traits.selects or self.traits.keeps_values)
        self.wrappers: list[Callable[[Call], Call]] = []

    def check(self) -> None:
        """All nodes have their positions and updates. Raise a PipelineError if this node cannot be right."""

    def infer(self, frequency: Frequency) -> Frequency:
        """Given how often inputs arrive, return how often outputs leave."""
        self.frequency = frequency
        for branch in self.branches:
            branch.infer(frequency.conditional() if self.traits.conditional else frequency)
        return frequency

    def start(self) -> None:
        """Make blank running state. The modules are on their device.

        It is called again if the node was added to a resumed run, once the weights are loaded.
        """

    def bind(self) -> Call:
        """A run is about to begin. Return the function that gets each input."""
        return self.live.forward

    def end_pass(self) -> Any:
        """The pass over the data has ended. Return a value for the operators on the right, or SKIP."""
        for branch in self.branches:
            branch.end_pass()
        return SKIP

    def end_run(self) -> Any:
        """The run has ended. May return a function that undoes what this call did."""

    def state_dict(self) -> Any:
        return self.live.state_dict() if has_state(self.live) else None

    def load_state_dict(self, state: Any, of_all_ranks: Sequence[Any] | None = None) -> None:
        """``of_all_ranks`` has what each process saved, if the world size has changed since."""
        if has_state(self.live):
            self.live.load_state_dict(state)

    def __str__(self) -> str:
        written = repr(self.op)
        return f"{written if len(written) <= 80 else written[:76] + '...)'} ({_position(self)})"


class CopiedNode(Node[Op]):
    """Runs a shallow copy of its operator. The copy finds this node in its attribute ``__node__``."""

    runs_copy = True
    given: dict[str, Any]
    saves_all = False  # an attribute that cannot be stored is an error, where it is otherwise left out

    def __init__(self, op: Op, **traits: Any) -> None:
        super().__init__(op, **traits)
        self.traits = self.traits.replace(state_per_rank=self.traits.is_opaque)

    def start(self) -> None:
        if not self.is_started:
            self.live = shallow_copy(self.op)
            vars(self.live)[NODE] = self
            self.given = dict(vars(self.live))

    def state_dict(self) -> Any:
        state = super().state_dict()
        if not self._saves_attributes():
            return state
        assigned = assigned_since(self.live, self.given)
        return {**(state or {}), "assigned": assigned if self.saves_all else storable_part(assigned)}

    def load_state_dict(self, state: Any, of_all_ranks: Sequence[Any] | None = None) -> None:
        if self._saves_attributes() and "assigned" in state:
            state = dict(state)
            vars(self.live).clear()
            vars(self.live).update(self.given | state.pop("assigned"))
        super().load_state_dict(state)

    def _saves_attributes(self) -> bool:
        """Whether the operator may assign state that its ``state_dict`` does not cover.

        A ``state_dict`` covers the methods of the class that defines it. A subclass's methods may assign more.
        """
        owner = next((kind for kind in type(self.op).__mro__ if "state_dict" in vars(kind)), None)
        if owner is type(self.op) or (owner is not None and getattr(vars(owner).get("traits"), "is_opaque", True)):
            return False
        return self.saves_all or self.traits.is_opaque


def attach(node: Node[Any], segment: Branch, scope: Scope, number: int, is_stage: bool) -> None:
    """Give a node the next position in ``segment``."""
    node.segment = segment
    node.scope = scope
    node.number = number
    node.index = len(segment.nodes)
    node.is_stage = node.is_reduced = is_stage
    node.condition = node.source = None
    if (owner := segment.owner) is not None:
        node.condition = segment if owner.traits.conditional else owner.condition
        node.source = owner.source
        node.is_reduced = owner.is_reduced or owner.traits.reduces_branch_input
    if segment.nodes:
        before = segment.nodes[-1]
        node.source = before.source if before.traits.passes_input else before
        node.is_reduced = before.is_reduced or before.traits.reduces
    segment.nodes.append(node)


def inside(node: Node[Any]) -> Iterator[Node[Any]]:
    """The nodes in a node's branches, at any depth."""
    for branch in node.branches:
        yield from with_inside(branch.nodes)


def with_inside(nodes: Sequence[Node[Any]]) -> Iterator[Node[Any]]:
    """Each of ``nodes``, followed by the nodes in its branches."""
    for node in nodes:
        yield node
        yield from inside(node)


def owners(node: Node[Any]) -> Iterator[Node[Any]]:
    """The nodes in whose branches a node stands, nearest first."""
    while node.segment.owner is not None:
        node = node.segment.owner
        yield node


def upstream(node: Node[Any]) -> Iterator[Node[Any]]:
    """The nodes that made a node's input, nearest first."""
    while node.source is not None:
        node = node.source
        yield node


def barrier(node: Node[Any]) -> bool:
    """Wait for the other processes at this node. Returns False if one of them has skipped it."""
    return node.scope.process_group.all_reduce(node.number) is not None


def annotate(error: BaseException, node: Node[Any]) -> None:
    """Add a note to an exception that says where in the run it was raised."""
    scope = node.scope
    when = f"batch {scope.batch}" if scope.in_batch else "at the end of the pass"
    name = f" of {scope.name!r}" if scope.name else ""
    note_origin(error, str(node), f"epoch {scope.epoch}, {when}{name}")


def _position(node: Node[Any]) -> str:
    owner = node.segment.owner
    if owner is None:
        return f"operator {node.index + 1} of the chain"
    branch = f"branch {node.segment.number + 1} of " if len(owner.branches) > 1 else ""
    return f"operator {node.index + 1} in {branch}{type(owner.op).__name__}, {_position(owner)}"


def is_operator(value: object) -> TypeGuard[Operator]:
    return isinstance(value, HasCallRepr)


def operators_in(value: Any) -> list[Operator]:
    """The operators in an attribute, which may be a tuple, list or dict of them."""
    return [leaf for leaf in leaves(value, map_containers) if is_operator(leaf)]


def branch_operators(node: Node[Any]) -> list[Operator]:
    """The operator of each branch. An Epoch's chain is no branch, since it has a plan of its own."""
    return [] if node.role is Role.EPOCH else operators_in([getattr(node.op, name) for name in node.branch_names])


def shallow_copy(op: Op) -> Op:
    """``copy.copy`` would use ``__getstate__``, which may drop what cannot be pickled."""
    copy = object.__new__(type(op))
    vars(copy).update({name: value for name, value in vars(op).items() if name != RUNNER})
    return copy


def assigned_since(copy: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of ``copy`` that are new, or no longer the objects in ``given``."""
    return {name: value for name, value in vars(copy).items() if name not in given or value is not given[name]}
