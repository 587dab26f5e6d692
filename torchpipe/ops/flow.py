"""Operators that pick, branch and gate values."""

from collections.abc import Callable, Mapping
from types import BuiltinMethodType
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.frequency import Frequency
from torchpipe.core.node import SKIP, CopiedNode, Node, Op, Role, barrier, branch_operators, inside
from torchpipe.core.operation import Operand, Operation, as_operator
from torchpipe.core.traits import Traits, overridden_methods
from torchpipe.utils.devices import Device, resolve_device
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.nested import MAX_DEPTH, map_tensors, parts_of, rebuild, to_device
from torchpipe.utils.reprs import call_repr, short_repr
from torchpipe.utils.state_dicts import named_tuple

_STATELESS = Traits(is_opaque=False, required_in_checkpoint=False)


class Select(Operation):
    """Pick by index, key or attribute. One key gives the value, several a tuple.

    ``Select(loss=0)`` is index 0 with a label. Where all of several keys have labels, the tuple is a named one.

    Example::

        assert tp.Select("loss")({"loss": 0.5, "accuracy": 0.9}) == 0.5
        assert tp.Select(2, 0)(["a", "b", "c"]) == ("c", "a")
    """

    traits = _STATELESS

    def __init__(self, *keys: Any, **named: Any) -> None:
        self.keys = (*keys, *named.values())
        self._labels = () if keys else tuple(named)
        if not self.keys:
            raise PipelineError('Select needs at least one key, such as Select("loss") or Select(0).')

    def forward(self, data: Any) -> Any:
        keys = self.keys
        if len(keys) == 1:
            return pick(data, keys[0])
        picked = tuple([pick(data, key) for key in keys])
        return named_tuple("Selected", self._labels)(*picked) if self._labels else picked

    def __make_node__(self) -> Node[Any]:
        node = Node(self) if "forward" in overridden_methods(self) else Node(self, selects=self.keys)
        node.field_names = self._labels
        return node


def pick(data: Any, key: Any) -> Any:
    """An item or an attribute of ``data``."""
    try:
        if type(key) is str and (isinstance(data, tuple) or not isinstance(data, Mapping)) and hasattr(data, key):
            found = getattr(data, key)
            if type(found) is not BuiltinMethodType:  # "count" is no field of a tuple, nor "mean" of a tensor
                return found
        return data[key]
    except (LookupError, TypeError, ValueError):
        got, repair = _offers(data)
        raise PipelineError(f"Select found no {key!r} in its input, {got}.", repair) from None


def _offers(data: Any) -> tuple[str, str]:
    """For an error message: what the input is, and what could be selected from it."""
    kind = type(data).__name__
    if (parts := parts_of(data)) is not None:
        names = list(getattr(data, "_fields", parts) if isinstance(data, tuple) else parts)
    else:
        names = [] if isinstance(data, Tensor) else [name for name in getattr(data, "__dict__", ()) if name[0] != "_"]
    if type(data) is dict and not data:
        return "an empty dict", 'A summary holds what its Epoch logs: add ... ** tp.Log("name") to that chain.'
    if not names:
        return f"a {kind} with no keys", "Drop this Select, or look at what the operator before it gives."
    return f"a {kind}", f"Choose among {', '.join(map(repr, names[:50]))}{', ...' * (len(names) > 50)}."


class BranchingNode(CopiedNode[Op]):
    """The node of an operator that keeps its branches in ``_inner``."""

    branch_names = ("_inner",)

    def __init__(self, op: Op, **traits: Any) -> None:
        super().__init__(op, **traits)
        self.label = type(op).__name__ if branch_operators(self) else None
        self.reads_input = self.splits_graph = callable(getattr(op, "condition", None))


class Split(Operation):
    """Give the input to each branch in order, then pass that input on.

    With ``return_modified=True`` it passes on the tuple of the branches' outputs instead, with None for a branch that
    gave nothing. So ``Split(Mean(), Max(), return_modified=True)`` gives one pair when the pass ends.

    Example::

        chain = step ** tp.Split(learn, tp.Select("loss") ** tp.Mean() ** tp.Log("loss"))
    """

    __node__: "_SplitNode"
    traits = _STATELESS

    def __init__(self, *branches: Operand, return_modified: bool = False) -> None:
        self._inner = tuple(map(as_operator, branches))
        self._passes_input = not return_modified

    def forward(self, data: Any) -> Any:
        if not self._passes_input:
            return _together([branch.run(data) for branch in self.__node__.branches])
        for branch in self.__node__.branches:
            branch.run(data)
        return data

    def __make_node__(self) -> Node[Any]:
        return _SplitNode(self, self._passes_input)


class _SplitNode(BranchingNode[Split]):
    def __init__(self, op: Split, passes_input: bool) -> None:
        super().__init__(op, passes_input=passes_input, returns_branch_output=not passes_input)
        if self.label is not None and not passes_input:
            self.label += "(return_modified=True)"

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        leaving = [branch.infer(frequency) for branch in self.branches]
        if self.traits.passes_input:
            return frequency
        are_equal = bool(leaving) and all(other == leaving[0] for other in leaving)
        return leaving[0] if are_equal else frequency._replace(counts=None)

    def end_pass(self) -> Any:
        emitted = [branch.end_pass() for branch in self.branches]
        return SKIP if self.traits.passes_input else _together(emitted)


def _together(outputs: list[Any]) -> Any:
    if all(output is SKIP for output in outputs):
        return SKIP
    return tuple(None if output is SKIP else output for output in outputs)


class If(Operation):
    """Give the output of ``op`` where ``condition(data)`` holds, and else that of ``otherwise``, or the input.

    With a plain True or False as ``condition`` the choice is made once, so ``If(flag, ClipGrad(1.0))`` may stand inside
    an update. If ``op`` accumulates batches, as in ``If(condition, Mean())``, only its result is passed on.
    """

    __node__: "_IfNode"
    traits = _STATELESS
    _gates = True

    def __init__(self, condition: Callable[[Any], Any] | bool, op: Operand, otherwise: Operand | None = None) -> None:
        if not callable(condition) and not isinstance(condition, bool):
            raise PipelineError(
                f"If needs a function of the data, or a bool, as its condition, not {short_repr(condition)}."
            )
        self.condition = condition
        self._inner = tuple(as_operator(branch) for branch in (op, otherwise) if branch is not None)
        if not callable(condition):
            self._inner = self._inner[:1] if condition else self._inner[1:]
            self._gates = False

    def forward(self, data: Any) -> Any:
        node = self.__node__
        chosen = 1 if callable(self.condition) and not self.condition(data) else 0
        if chosen < len(node.branches):
            return node.branches[chosen].run(data)
        return SKIP if node.traits.reduces and not node.is_reduced else data

    def __make_node__(self) -> Node[Any]:
        return _IfNode(self, self._gates)


class _IfNode(BranchingNode[If]):
    def __init__(self, op: If, conditional: bool) -> None:
        super().__init__(op, conditional=conditional, returns_branch_output=True)
        if self.label is not None:
            self.label = call_repr(self.label, op.condition)

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        if not self.traits.conditional:
            return self.branches[0].infer(frequency) if self.branches else frequency
        leaving = [branch.infer(frequency.conditional()) for branch in self.branches]
        if self.traits.reduces:
            return leaving[0]
        return frequency.conditional() if any(node.traits.reduces for node in inside(self)) else frequency

    def end_pass(self) -> Any:
        emitted = [branch.end_pass() for branch in self.branches]
        return next((value for value in emitted if value is not SKIP), SKIP) if self.traits.reduces else SKIP


class Every(Operation):
    """Run ``op`` on the nth, 2nth, ... value that it gets, counting across passes, and pass the input on.

    So it counts batches in an Epoch's chain, updates inside PerUpdate, and epochs as a stage.

    Args:
        n: How many values apart.
        op: The branch.
        last: As a stage, also run ``op`` in the epoch that reaches the Loop's ``epochs`` or ``updates``.

    Example::

        tp.Loop(train, tp.Every(5, valid), epochs=10).run()
    """

    __node__: "_EveryNode"
    traits = Traits(is_opaque=False)
    __last = False

    def __init__(self, n: int, op: Operand, *, last: bool = False) -> None:
        self.n = whole_number("Every's n", n)
        self._inner = (as_operator(op),)
        self.__last = bool(last)

    def forward(self, data: Any) -> Any:
        node = self.__node__
        if node.traits.uses_collectives and not barrier(node):
            return data
        run = node.scope.run
        is_last = self.__last and (run.epoch + 1 == run.epoch_limit or run.has_all_updates)
        if is_last or (node.count + 1) % self.n == 0:
            node.branches[0].run(data)
        # Counted only now, so that an Epoch in the branch that was interrupted or cut short is entered again.
        if not node.is_stage or run.cut_stage is None:
            node.count += 1
        return data

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.__node__.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__node__.count = state["count"]

    def __make_node__(self) -> Node[Any]:
        return _EveryNode(self, self.__last)


class _EveryNode(BranchingNode[Every]):
    def __init__(self, op: Every, last: bool) -> None:
        super().__init__(op, conditional=True, counts_inputs=True, passes_input=True, keeps_state=True)
        self.last = last
        self.count = 0
        self.stored_name = f"{type(op).__name__}({op.n})"
        self.label = f"{type(op).__name__}({op.n}{', last=True' * last})"

    def check(self) -> None:
        if self.last and not self.is_stage:
            raise PipelineError(f"{self} has last=True, which is for a stage of a Loop.", "Leave it out here.")
        # If the processes' counts drifted apart, they would never enter the branch together again.
        self.traits = self.traits.replace(uses_collectives=any(node.traits.uses_collectives for node in inside(self)))

    def infer(self, frequency: Frequency) -> Frequency:
        self.frequency = frequency
        inner = frequency.every(self.op.n)
        if self.last and inner.counts and frequency.counts:
            inner.counts[-1] = frequency.counts[-1]
        self.branches[0].infer(inner)
        return frequency


def make_due(node: Node[Any]) -> None:
    """If ``node`` is an Every's, make it run its branch on the next input."""
    if isinstance(node, _EveryNode):
        node.count = node.op.n - 1


class ToAll(Operation):
    """Apply ``op`` to each item of a tuple or list, or each value of a mapping, and keep the container's type."""

    __node__: "_ToAllNode"
    traits = _STATELESS

    def __init__(self, op: Operand) -> None:
        self._inner = (as_operator(op),)

    def forward(self, data: Any) -> Any:
        if not isinstance(data, (tuple, list, Mapping)):
            raise PipelineError(
                f"ToAll needs a tuple, list or mapping, and got {short_repr(data)}.", "Use its operator alone."
            )
        items = data.values() if isinstance(data, Mapping) else data
        outputs = [self.__node__.branches[0].run(item) for item in items]
        return SKIP if any(output is SKIP for output in outputs) else rebuild(data, outputs)

    def __make_node__(self) -> Node[Any]:
        return _ToAllNode(self, repeats=True, returns_branch_output=True)


class _ToAllNode(BranchingNode[ToAll]):
    def check(self) -> None:
        if any(node.role is Role.ACCUMULATOR for node in inside(self)):
            raise PipelineError(
                f"{self.op!r} would pour all items into one accumulator.",
                "Give Mean the whole mapping, or use tp.Split with a Select for each item.",
            )

    def infer(self, frequency: Frequency) -> Frequency:
        super().infer(frequency._replace(counts=None))
        self.frequency = frequency
        return frequency


class Flatten(Operation):
    """Turn nested tuples and lists into one flat tuple."""

    traits = _STATELESS

    def forward(self, data: Any) -> Any:
        return tuple(_flat(data, 0))


def _flat(value: Any, depth: int) -> list[Any]:
    if not isinstance(value, (tuple, list)):
        return [value]
    if depth >= MAX_DEPTH:
        raise PipelineError(f"Flatten's input is nested more than {MAX_DEPTH} deep, or contains itself.")
    return [leaf for item in value for leaf in _flat(item, depth + 1)]


class To(Operation):
    """Move any nesting of tensors to a device, or cast it to a dtype.

    A lone tensor is always cast. Within a batch, a floating dtype takes the floating and uint8 tensors and an integer
    dtype the integer ones, so ``To(torch.float32)`` leaves class labels alone.
    """

    traits = _STATELESS.replace(keeps_values=True, keeps_direction=True)

    def __init__(self, target: Device | torch.dtype) -> None:
        self.target = target if isinstance(target, torch.dtype) else resolve_device(target)

    def forward(self, data: Any) -> Any:
        if isinstance(self.target, torch.device):
            return to_device(data, self.target)
        return data.to(self.target) if isinstance(data, Tensor) else map_tensors(self._cast, data)

    def _cast(self, tensor: Tensor) -> Tensor:
        floating = isinstance(self.target, torch.dtype) and self.target.is_floating_point
        same_family = tensor.is_floating_point() == floating and tensor.dtype != torch.bool and not tensor.is_complex()
        return tensor.to(self.target) if same_family or tensor.dtype == torch.uint8 else tensor
