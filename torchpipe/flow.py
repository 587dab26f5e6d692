"""Operators that pick, branch and gate values."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from types import BuiltinMethodType
from typing import Any

import torch
from torch import Tensor

from torchpipe.core.devices import Device, resolve_device
from torchpipe.core.errors import PipelineError, whole_number
from torchpipe.core.nested import MAX_DEPTH, map_tensors, rebuild, to_device
from torchpipe.core.operation import SKIP, Counts, Lambda, Operation, Placed, as_operator, spell
from torchpipe.core.state import named_tuple

__all__ = ["Every", "Flatten", "If", "Lambda", "Select", "Split", "To", "ToAll"]


class Select(Operation):
    """Pick by index, key or attribute. One key gives the value, several a tuple.

    ``Select(loss=0)`` is index 0 with a label. Where all of several keys have labels, the tuple is a named one.
    """

    _recorded = False

    def __init__(self, *keys: Any, **named: Any) -> None:
        self.keys = (*keys, *named.values())
        self._labels = () if keys else tuple(named)
        if not self.keys:
            raise PipelineError('Select needs at least one key, such as Select("loss") or Select(0).')

    def forward(self, data: Any) -> Any:
        keys = self.keys
        if len(keys) == 1:
            return _pick(data, keys[0])
        picked = tuple([_pick(data, key) for key in keys])
        return named_tuple("Selected", self._labels)(*picked) if self._labels else picked


def _pick(data: Any, key: Any) -> Any:
    try:
        if type(key) is str and (isinstance(data, tuple) or not isinstance(data, Mapping)) and hasattr(data, key):
            found = getattr(data, key)
            if type(found) is not BuiltinMethodType:  # "count" is no field of a tuple, nor "mean" of a tensor
                return found
        return data[key]
    except (LookupError, TypeError, ValueError):
        raise PipelineError(f"Select found no {key!r} in its input, {_offers(data)}.") from None


def _offers(data: Any) -> str:
    kind = type(data).__name__
    if isinstance(data, Mapping):
        names = list(data)
    elif dataclasses.is_dataclass(data):
        names = [field.name for field in dataclasses.fields(data)]
    elif isinstance(data, (tuple, list)):
        names = list(getattr(data, "_fields", range(len(data))))
    else:
        names = [] if isinstance(data, Tensor) else [name for name in getattr(data, "__dict__", ()) if name[0] != "_"]
    if type(data) is dict and not data:
        return 'an empty dict. A summary holds what its Epoch logs: add ... ** tp.Log("name") to that chain'
    if not names:
        return f"a {kind} with no keys. Drop this Select, or look at what the operator before it gives"
    return f"a {kind}. Choose among {', '.join(map(repr, names[:50]))}{', ...' * (len(names) > 50)}"


class _Branching(Placed):
    _recorded = False
    _inner: tuple[Operation, ...]

    def _branches(self) -> tuple[Operation, ...]:
        return self._inner

    def _start(self) -> None:
        self._chains = self._at.branches

    def _expect(self, counts: Counts) -> Counts:
        for chain in self._chains:
            chain.expect(counts)
        return counts

    def _end_pass(self) -> Any:
        for chain in self._chains:
            chain.end_pass()
        return SKIP


class Split(_Branching):
    """Give the input to each branch in order, then pass that input on.

    With ``return_modified=True`` it passes on the tuple of the branches' outputs instead, with None for a branch that
    gave nothing. So ``Split(Mean(), Max(), return_modified=True)`` gives one pair when the pass ends.
    """

    def __init__(self, *branches: Callable[..., Any], return_modified: bool = False) -> None:
        self._inner = tuple(map(as_operator, branches))
        self._passes_input = not return_modified

    def forward(self, data: Any) -> Any:
        if not self._passes_input:
            return _together([chain.run(data) for chain in self._chains])
        for chain in self._chains:
            chain.run(data)
        return data

    def _expect(self, counts: Counts) -> Counts:
        leaving = [chain.expect(counts) for chain in self._chains]
        if self._passes_input:
            return counts
        return leaving[0] if leaving and all(other == leaving[0] for other in leaving) else None

    def _end_pass(self) -> Any:
        emitted = [chain.end_pass() for chain in self._chains]
        return SKIP if self._passes_input else _together(emitted)


def _together(outputs: list[Any]) -> Any:
    if all(output is SKIP for output in outputs):
        return SKIP
    return tuple(None if output is SKIP else output for output in outputs)


class If(_Branching):
    """Give the output of ``op`` where ``condition(data)`` holds, and else that of ``otherwise``, or the input.

    With a plain True or False as ``condition`` the choice is made once, so ``If(flag, ClipGrad(1.0))`` may stand inside
    an update.
    """

    _gates = True

    def __init__(
        self,
        condition: Callable[[Any], Any] | bool,
        op: Callable[..., Any],
        otherwise: Callable[..., Any] | None = None,
    ) -> None:
        if not callable(condition) and not isinstance(condition, bool):
            raise PipelineError(
                f"If needs a function of the data, or a bool, as its condition, not {spell(condition)}."
            )
        self.condition = condition
        self._inner = tuple(as_operator(branch) for branch in (op, otherwise) if branch is not None)
        if not callable(condition):
            self._inner, self._gates = self._inner[:1] if condition else self._inner[1:], False

    def forward(self, data: Any) -> Any:
        chosen = 1 if callable(self.condition) and not self.condition(data) else 0
        return self._chains[chosen].run(data) if chosen < len(self._chains) else data

    def _expect(self, counts: Counts) -> Counts:
        if not self._gates:
            return self._chains[0].expect(counts) if self._chains else counts
        super()._expect(None)
        return None if any(chain.gathers for chain in self._chains) else counts

    def _end_pass(self) -> Any:
        emitted = [chain.end_pass() for chain in self._chains]
        return next((value for value in emitted if value is not SKIP), SKIP) if self._at.gathers else SKIP


class Every(_Branching):
    """Run ``op`` on the nth, 2nth, ... value, counting across passes, and pass the input on."""

    _gates = _passes_input = _recorded = True

    def __init__(self, n: int, op: Callable[..., Any]) -> None:
        self.n = whole_number("Every's n", n)
        self._inner = (as_operator(op),)

    def _start(self) -> None:
        super()._start()
        self._count = 0
        # Ranks whose counts had drifted apart would never meet inside again.
        self._meets = any(inner.live._meets for place in self._chains[0].places for inner in place.inside())

    def forward(self, data: Any) -> Any:
        if self._meets and not self._at.all_here():
            return data
        if (self._count + 1) % self.n == 0:
            self._chains[0].run(data)
        self._count += 1  # only now, so that an interrupted Epoch in the branch is entered again
        return data

    def _expect(self, counts: Counts) -> Counts:
        if counts is None:
            return super()._expect(None)
        turns = [total // self.n for total in itertools.accumulate(counts, initial=0)]
        super()._expect([after - before for before, after in itertools.pairwise(turns)])
        return counts

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]


class ToAll(_Branching):
    """Apply ``op`` to each item of a tuple or list, or each value of a mapping, and keep the container's type."""

    _repeats = True

    def __init__(self, op: Callable[..., Any]) -> None:
        self._inner = (as_operator(op),)

    def _start(self) -> None:
        super()._start()
        if any(inner.op._role == "accumulator" for place in self._chains[0].places for inner in place.inside()):
            raise PipelineError(
                f"{self!r} would pour all items into one accumulator. "
                "Give Mean the whole mapping, or use tp.Split with a Select for each item."
            )

    def forward(self, data: Any) -> Any:
        if not isinstance(data, (tuple, list, Mapping)):
            raise PipelineError(f"ToAll needs a tuple, list or mapping, and got {spell(data)}. Use its operator alone.")
        outputs = [self._chains[0].run(item) for item in (data.values() if isinstance(data, Mapping) else data)]
        return SKIP if any(output is SKIP for output in outputs) else rebuild(data, outputs)

    def _expect(self, counts: Counts) -> Counts:
        super()._expect(None)
        return counts


class Flatten(Operation):
    """Turn nested tuples and lists into one flat tuple."""

    _recorded = False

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

    _recorded = False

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
