"""The protocol between operators and the engine.

An operator is a description. Wherever it stands in a chain it makes a Place, and the engine talks to that alone.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeGuard, TypeVar

import torch

from torchpipe.core.accumulation import ItemCount
from torchpipe.core.context import Scope
from torchpipe.core.directions import Directions
from torchpipe.core.frequency import Frequency
from torchpipe.core.process_group import Call
from torchpipe.upgrade import pickles
from torchpipe.utils.codec import storable_part
from torchpipe.utils.devices import Device
from torchpipe.utils.errors import note_origin
from torchpipe.utils.nested import leaves, map_containers
from torchpipe.utils.reprs import HasCallRepr
from torchpipe.utils.state_dicts import has_state, objects_in
from torchpipe.utils.user_code import is_built_in


class Skip(enum.Enum):
    SKIP = "SKIP"

    def __repr__(self) -> str:
        return "tp.SKIP"


SKIP = Skip.SKIP
"""Return this from an operator to end its branch for this value."""


class Operator(Protocol):
    """What the engine needs of an operator."""

    @property
    def forward(self) -> Callable[..., Any]: ...

    def __parts__(self) -> "tuple[Operator, ...]":
        """A chain's operators, or the one operator."""

    def __make_node__(self) -> "Node[Any]": ...

    def __edited__(self) -> None:
        """It is a new copy with other branches, and derives again what it had derived from the old ones."""


class Branch(Protocol):
    """The places of one sequence: a whole chain, or a branch of its ``owner``."""

    owner: "Node[Any] | None"
    number: int
    nodes: "list[Node[Any]]"

    def run(self, data: Any) -> Any: ...

    def end_pass(self) -> Any: ...

    def expect(self, frequency: Frequency) -> Frequency: ...

    def directions(self, incoming: Directions) -> Directions: ...


Op = TypeVar("Op", bound=Operator)


class Node(Generic[Op]):
    """One operator at one position. This base class runs the user's own object, and knows nothing of it.

    A place is made, attached to its chain and checked, without running any of the user's code. Only a run starts it.

    Attributes:
        op: The operator as it was written.
        live: The object that runs here.
        call: What a value is given to.
        call_end: What ends a pass here.
        number: Its position in running order.
        source: The nearest place upstream that made the value it gets.
        gate: The innermost branch around it that runs for some values only.
        gathered: It gets results, which all processes share, and not batches: right of an accumulator or an Epoch.
        pace: How often it acts.
    """

    branch_names: tuple[str, ...] = ()  # the operator's attributes that hold its branches
    selects: tuple[Any, ...] = ()  # the keys that it picks from its input
    body: Branch | None = None  # the chain that an Epoch runs
    passes_input = False  # its output is its input, so a closure need not run it again
    keeps_direction = False  # its output improves when its input does
    may_pass_input = True  # no output has yet shown that it does not
    is_taken_to_pass_input = False  # directions go by that, and no output has confirmed it
    gives_branch_output = False  # its output is what its branches give
    conditional = False  # its branches run for some values only
    counts_values = False  # a count decides which: it states its own pace
    repeats = False  # its branch runs several times for one value
    gathers = False  # it gives results, and not batches
    gathers_branches = False  # its branches get results
    cuts_graph = False  # no gradient flows back through it
    keeps_state = False  # it is wrong to run where no plan ends and saves it
    follows_series = False  # it is pointless on a single value
    wants_total = False  # it cannot run unless its pace has counts
    uses_collectives = False  # it may wait for the other processes
    needs_all_ranks = False  # it is wrong to run on one process of several
    per_rank = True  # its state may differ between processes
    recorded = True  # a checkpoint from a chain without it is from a different chain

    call: Call
    call_end: Callable[[], Any]

    def __init__(self, op: Op) -> None:
        self.op = self.live = op
        self.branches: list[Branch] = []
        self.frequency = Frequency(None)

    def attach(self, chain: Branch, scope: Scope, number: int, is_stage: bool) -> None:
        """Take the next position in ``chain``."""
        self.chain = chain
        self.scope = scope
        self.number = number
        self.is_stage = is_stage
        self.index = len(chain.nodes)
        self.condition: Branch | None = None
        self.source: Node[Any] | None = None
        self.is_reduced = is_stage
        if (owner := chain.owner) is not None:
            self.condition = chain if owner.conditional else owner.condition
            self.source = owner.source
            self.is_reduced = owner.is_reduced or owner.gathers_branches
        if chain.nodes:
            before = chain.nodes[-1]
            self.source = before.source if before.passes_input else before
            self.is_reduced = before.is_reduced or before.gathers

    def branch_operators(self) -> list[Operator]:
        return operators_in([getattr(self.op, name) for name in self.branch_names])

    def check(self) -> None:
        """All places are attached and linked. Raise a PipelineError if this one cannot be right."""

    def check_result_is_used(self) -> None:
        """Raise a PipelineError if its only work is a result that no operator gets."""

    def expect(self, frequency: Frequency) -> Frequency:
        """Hear how often values arrive, and say how often they leave."""
        self.frequency = frequency
        for branch in self.branches:
            branch.expect(frequency.conditional() if self.conditional else frequency)
        return frequency

    def directions(self, incoming: Directions) -> Directions:
        """Given which way its input improves, say which way its output does.

        The user's code is taken to pass its input on, until its first output has shown otherwise.
        """
        outgoing = [branch.directions({} if self.runs_users_code else incoming) for branch in self.branches]
        self.is_taken_to_pass_input = bool(incoming) and self.may_pass_input and self.runs_users_code
        if self.passes_input or self.keeps_direction or self.is_taken_to_pass_input:
            return incoming
        return outgoing[0] if self.gives_branch_output and len(outgoing) == 1 else {}

    def start(self) -> None:
        """Make the blank running state. The modules are on their device."""

    @property
    def has_started(self) -> bool:
        return hasattr(self, "call")

    def join_late(self) -> None:
        """It was added to a run that is resumed, and the modules now have their trained weights."""

    def bind(self) -> None:
        """A run, or a direct call, is about to begin."""

    def forward(self) -> Call:
        """What is to be called with each value."""
        return self.live.forward

    def end_pass(self) -> Any:
        """Return a value for the operators on the right, or SKIP."""
        for branch in self.branches:
            branch.end_pass()
        return SKIP

    def abandon_pass(self) -> None:
        """Forget what was gathered in this pass."""

    def end_run(self) -> Any:
        """The run has come to an end. May return a function that undoes what this did."""

    def close(self) -> None:
        """Let go of the user's objects. Places refer to each other, so only the garbage collector would free them."""
        vars(self).clear()

    def modules(self) -> list[torch.nn.Module]:
        """The modules that the operator holds. Evaluation puts them in eval mode, and ranks start them alike."""
        held = [self.live, *self.objects().values(), *objects_in(vars(self.live)).values()]
        return [value for value in held if isinstance(value, torch.nn.Module)]

    def objects(self) -> dict[str, Any]:
        """The objects with state that a checkpoint has to hold for the operator, by name."""
        if has_state(self.live):
            return {}
        found = objects_in(vars(self.live))
        for name, value in vars(self.live).items():
            if is_operator(value):  # one that this operator calls has no place to save it
                for part in value.__parts__():
                    is_whole = not isinstance(part.__make_node__(), CopiedNode) and has_state(part)
                    inner = {type(part).__name__: part} if is_whole else objects_in(vars(part))
                    found |= {f"{name}.{role}": held for role, held in inner.items()}
        return found

    def attributes(self) -> dict[str, Any]:
        """Those of the operator's attributes in which further objects with state may lie, at any depth."""
        return dict(vars(self.live))

    def state_dict(self) -> Any:
        return self.live.state_dict() if has_state(self.live) else None

    def load_state_dict(self, state: Any) -> None:
        if has_state(self.live):
            self.live.load_state_dict(state)

    def load_regrouped(self, states: list[Any], rank: int) -> None:
        """Load what a different number of processes saved."""
        self.load_state_dict(states[rank % len(states)])

    def stored_name(self) -> str:
        return type(self.op).__name__

    def label(self) -> str:
        """The operator without its branches."""
        return type(self.op).__name__ if self.branches else repr(self.op)

    @property
    def runs_users_code(self) -> bool:
        return not is_built_in(type(self.op))

    @property
    def planned(self) -> int | None:
        return self.frequency.total

    def mean_over_ranks(self, number: float) -> float | None:
        for owner in self.owners():
            owner.allow_meeting(self)
        if self.is_reduced or self.scope.process_group.size == 1:
            return number
        return self.scope.weighted_mean(self.number, number)

    def allow_meeting(self, inner: "Node[Any]") -> None:
        """Raise if a place in a branch may not wait for the other processes."""

    def all_here(self) -> bool:
        """Meet the other processes at this place, and say whether all of them came."""
        return self.scope.process_group.total(self.number) is not None

    def inside(self) -> "Iterator[Node[Any]]":
        """The places in its branches, at any depth."""
        for branch in self.branches:
            for node in branch.nodes:
                yield node
                yield from node.inside()

    def owners(self) -> "Iterator[Node[Any]]":
        """The places in whose branches it stands, nearest first."""
        if self.chain.owner is not None:
            yield self.chain.owner
            yield from self.chain.owner.owners()

    def upstream(self) -> "Iterator[Node[Any]]":
        """The places that made the value it gets, nearest first."""
        node = self.source
        while node is not None:
            yield node
            node = node.source

    def __str__(self) -> str:
        written = repr(self.op)
        return f"{written if len(written) <= 80 else written[:76] + '...)'} ({self._position()})"

    def _position(self) -> str:
        owner = self.chain.owner
        if owner is None:
            return f"operator {self.index + 1} of the chain"
        branch = f"branch {self.chain.number + 1} of " if len(owner.branches) > 1 else ""
        return f"operator {self.index + 1} in {branch}{type(owner.op).__name__}, {owner._position()}"

    def annotate(self, error: BaseException) -> None:
        """Tell an exception where it came from."""
        scope = self.scope
        when = f"batch {scope.batch}" if scope.in_batch else "at the end of the pass"
        name = f" of {scope.name!r}" if scope.name else ""
        note_origin(error, str(self), f"epoch {scope.epoch}, {when}{name}")


class StatelessNode(Node[Op]):
    """For a built-in operator that has nothing to save. A checkpoint allows it to come and go."""

    recorded = False

    def __init__(self, op: Op, passes_input: bool = False) -> None:
        super().__init__(op)
        self.passes_input = passes_input and is_built_in(type(op).forward)


class CopiedNode(Node[Op]):
    """Runs a shallow copy of its operator, which finds this place as its ``__node__``."""

    per_rank = False
    saves_all = False  # an attribute that cannot be stored is an error, and not left out

    def start(self) -> None:
        self.live = shallow_copy(self.op)
        vars(self.live)[pickles.NODE] = self
        self.given = dict(vars(self.live))  # the attributes that are no running state
        self.per_rank = self.per_rank or not is_built_in(type(self.op))

    def objects(self) -> dict[str, Any]:
        return objects_in({name: value for name, value in vars(self.live).items() if name != pickles.NODE})

    def modules(self) -> list[torch.nn.Module]:
        return [value for value in self.objects().values() if isinstance(value, torch.nn.Module)]

    def attributes(self) -> dict[str, Any]:
        return self.given  # loading replaces the others

    def _saves_attributes(self) -> bool:
        """Whether the user's code may assign state that no ``state_dict`` of theirs covers."""
        kind: Any = type(self.op)
        if has_state(self.op) and not is_built_in(kind.state_dict):
            return False
        return self.saves_all or not is_built_in(kind)

    def state_dict(self) -> Any:
        state = super().state_dict()
        if not self._saves_attributes():
            return state
        assigned = assigned_since(self.live, self.given)
        return {**(state or {}), "assigned": assigned if self.saves_all else storable_part(assigned)}

    def load_state_dict(self, state: Any) -> None:
        if self._saves_attributes() and "assigned" in state:
            state = dict(state)
            vars(self.live).clear()
            vars(self.live).update(self.given | state.pop("assigned"))
        super().load_state_dict(state)


class StepNode(Node[Op]):
    """A place that runs the model."""

    criterion: Any
    gradient: bool | None
    device: Device | None
    precision: str | None
    is_default = False  # its forward is ours, so its output begins with (loss, predictions, targets)
    wants_graph = False
    adds = False  # its loss is a sum, not a mean
    is_weighed = False  # something asks for the weight of its loss

    def weight_of(self, value: Any, is_loss: bool) -> ItemCount | None:
        """What this batch's loss is a mean over, if ``value`` is that loss and that can be seen.

        ``is_loss`` says that the chain has made ``value`` from the loss alone.
        """
        raise NotImplementedError

    def is_loss_at(self, node: "Node[Any]") -> bool:
        """Whether what ``place`` gets was made from this Step's loss alone."""
        path = list(itertools.takewhile(lambda each: each is not self, node.upstream()))
        while path and len(path[-1].selects) > 1 and path[-1].selects[0] == "loss":
            path.pop()  # it only drops some of the other fields
        return self in node.upstream() and bool(path) and path[-1].selects in (("loss",), (0,))


def is_operator(value: object) -> TypeGuard[Operator]:
    return isinstance(value, HasCallRepr)


def operators_in(value: Any) -> list[Operator]:
    """The operators in an attribute, which may be a tuple, list or dict of them."""
    return [leaf for leaf in leaves(value, map_containers) if is_operator(leaf)]


def shallow_copy(op: Op) -> Op:
    """``copy.copy`` would go by ``__getstate__``, which may drop what cannot be pickled."""
    twin = object.__new__(type(op))
    vars(twin).update({name: value for name, value in vars(op).items() if name != pickles.RUNNER})
    return twin


def assigned_since(copy: object, given: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a copy that are not those it was given."""
    return {name: value for name, value in vars(copy).items() if name not in given or value is not given[name]}
