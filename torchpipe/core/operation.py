"""Operators, and the ``**`` that chains them."""

import abc
import copy
import enum
import inspect
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from torchpipe.core.errors import PipelineError
from torchpipe.core.state import has_state, holders_in

if TYPE_CHECKING:
    from torchpipe.core.plan import Place

Counts = list[int] | None
"""How many values reach a place in each planned pass, or None where that is not known."""


class _Skip(enum.Enum):
    SKIP = "SKIP"

    def __repr__(self) -> str:
        return "tp.SKIP"


SKIP = _Skip.SKIP
"""Return this from an operator to end its branch for this value."""


class _OperationType(abc.ABCMeta):
    """Notes how each operator was written, and catches ``tp.Backward ** tp.Detach``."""

    if not TYPE_CHECKING:

        def __call__(cls, *args, **kwargs):
            op = super().__call__(*args, **kwargs)
            vars(op).setdefault("_written", spell_call(cls.__name__, *args, **kwargs))
            return op

        @property
        def __signature__(cls):
            # Otherwise help() and editors would show the signature of __call__ above.
            if cls.__init__ is object.__init__:
                return inspect.Signature()
            signature = inspect.signature(cls.__init__)
            return signature.replace(parameters=list(signature.parameters.values())[1:])

    def __pow__(cls, other: Any) -> Any:
        return as_operator(cls)

    __rpow__ = __pow__


class Operation(metaclass=_OperationType):
    """The base of all operators. Write ``forward(data)``; calling ``super().__init__()`` is optional.

    Your operator is never copied. If it has ``state_dict`` and ``load_state_dict`` it is in every checkpoint;
    if not, the modules, optimizers and random generators among its attributes are.
    """

    # Names with an underscore are the private protocol between operators and plans.
    _role: str | None = None  # "step", "detach", "accumulator", "epoch", or a part of an update
    _passes_input = False  # its output is its input, so a closure need not run it again
    _gates = False  # its branches run for some values only
    _repeats = False  # its branch runs several times for one value
    _meets = False  # with several processes, all ranks must reach it together
    _per_rank = True  # its state differs between processes
    _wants_total = False  # it needs `_expect` before it can run
    _recorded = True  # a checkpoint from a chain without it is from a different chain

    def forward(self, data: Any) -> Any:
        """Return what the next operator gets, or ``tp.SKIP`` to end this branch for this value."""
        raise PipelineError(f"{type(self).__name__} does nothing yet. Give it a method forward(self, data).")

    def __pow__(self, other: Callable[..., Any]) -> "Pipeline":
        return Pipeline(self, other)

    def __rpow__(self, other: Callable[..., Any]) -> "Pipeline":
        return Pipeline(other, self)

    def __call__(self, *args: Any) -> Any:
        """Run without a runner: ``chain(module, sample)``, or ``chain(data)`` where the chain holds no Step."""
        return self._direct().call(*args)

    def finish(self) -> dict[str, Any]:
        """End a pass of direct calls: step an open window, empty the accumulators, and return the summary."""
        summary: dict[str, Any] = self._direct().finish()
        return summary

    def _direct(self) -> Any:
        calls = vars(self).get("_direct_calls")
        if calls is None:
            from torchpipe.core.direct import DirectCalls  # which is built on this module

            calls = vars(self)["_direct_calls"] = DirectCalls(self)
        return calls

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_direct_calls"}

    def __repr__(self) -> str:
        return str(vars(self).get("_written", f"{type(self).__name__}()"))

    def __str__(self) -> str:
        from torchpipe.core.outline import outline, text_tree  # which is built on this module

        nodes = outline(self)
        return text_tree([nodes]) if len(nodes) > 1 or any(node.branches for node in nodes) else repr(self)

    def _repr_html_(self) -> str:
        from torchpipe.core.diagram import diagram  # both are built on this module
        from torchpipe.core.outline import outline

        return diagram([outline(self)])

    def _branches(self) -> "tuple[Operation, ...]":
        """The chains inside this operator."""
        return ()

    def _handed(self) -> dict[str, Any]:
        """The objects with state that this operator was given, by name."""
        if has_state(self):
            return {}
        found = holders_in(vars(self))
        for name, value in vars(self).items():  # an operator that this one calls has no place to save it
            for part in sequence(value) if isinstance(value, Operation) else ():
                is_own = has_state(part) and not isinstance(part, Placed)
                inner = {type(part).__name__: part} if is_own else holders_in(vars(part))
                found |= {f"{name}.{role}": holder for role, holder in inner.items()}
        return found

    def _doubts(self, place: "Place") -> list[str]:
        """What to warn about, where this operator stands at ``place``."""
        return []

    def _instantiate(self, place: "Place") -> "Operation":
        """The object that runs at one place. The methods below are called on it."""
        return self

    def _bind(self) -> None:
        """The module and the device are now known."""

    def _expect(self, counts: Counts) -> Counts:
        """Hear how many values will arrive, and say how many will leave."""
        return counts

    def _end_pass(self) -> Any:
        """Return a value for the operators to the right, or SKIP."""
        return SKIP

    def _abandon_pass(self) -> None:
        """Forget what was gathered in this pass."""

    def _end_run(self) -> None:
        """The run has come to a normal end."""

    def _reopen_run(self) -> bool:
        """Undo ``_end_run``, and say whether there was anything to undo."""
        return False


class Placed(Operation):
    """A built-in operator whose running state belongs to the place where it is used: each place runs a copy."""

    _per_rank = False
    _at: "Place"

    def _instantiate(self, place: "Place") -> Self:
        twin = copy.copy(self)
        twin._at = place
        twin._start()
        return twin

    def _start(self) -> None:
        """Assign the blank running state."""

    def _handed(self) -> dict[str, Any]:
        return holders_in(vars(self))


class Pipeline(Operation):
    """What ``a ** b`` returns: a flat, immutable sequence of operators, which is itself an operator."""

    def __init__(self, *operators: Callable[..., Any]) -> None:
        self._operators: tuple[Operation, ...] = tuple(part for op in operators for part in sequence(as_operator(op)))
        self._written = ""  # spelled on demand, which keeps a long chain cheap to build

    def forward(self, data: Any) -> Any:
        return self(data)

    def __iter__(self) -> Iterator[Operation]:
        return iter(self._operators)

    def __len__(self) -> int:
        return len(self._operators)

    def __getattr__(self, name: str) -> NoReturn:
        hint = " Write tp.Loop(stage, epochs=1).run(), or tp.Epoch(chain, module, data).run()." if name == "run" else ""
        raise AttributeError(f"A chain has no attribute {name!r}.{hint}")

    def __getitem__(self, index: int | slice) -> Operation:
        return Pipeline(*self._operators[index]) if isinstance(index, slice) else self._operators[index]

    def __repr__(self) -> str:
        return " ** ".join(map(repr, self._operators)) or "Pipeline()"


class Lambda(Operation):
    """Apply a function. A plain callable next to an operator is wrapped in this by itself."""

    _recorded = False

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise PipelineError(f"Lambda needs a function, not {spell(fn)}.")
        self.fn = fn

    def forward(self, data: Any) -> Any:
        return self.fn(data)


def sequence(op: Operation) -> tuple[Operation, ...]:
    """A pipeline's operators, or the one operator."""
    return op._operators if isinstance(op, Pipeline) else (op,)


def as_operator(value: Any) -> Operation:
    """``value`` as an operator, or an error that says what to write instead."""
    if isinstance(value, Operation):
        return value
    if isinstance(value, type) and issubclass(value, Operation):
        name = value.__name__
        raise PipelineError(f"{name} is a class, and a chain needs an instance. Write {name}(...), with parentheses.")
    if is_torchmetric(value):
        raise PipelineError(
            f"A bare torchmetrics object ({type(value).__name__}) cannot stand in a chain: it has its own **. "
            "Wrap it: tp.Metric(metric)."
        )
    if not callable(value):
        raise PipelineError(f"A chain holds operators and functions, and {spell(value)} is neither.")
    return Lambda(value)


def is_torchmetric(value: Any) -> bool:
    """Recognise a torchmetrics object without importing that package."""
    return any(base.__module__.startswith("torchmetrics.") for base in type(value).__mro__)


def spell_call(name: str, /, *args: Any, **kwargs: Any) -> str:
    """A call as its author would recognise it."""
    return f"{name}({', '.join([*map(spell, args), *(f'{key}={spell(value)}' for key, value in kwargs.items())])})"


def spell(value: Any, _depth: int = 0) -> str:
    """A short, one-line name for an argument."""
    if isinstance(value, Operation) or type(value).__name__ in ("dtype", "device", "timedelta"):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, str):
        return repr(value if len(value) <= 200 else value[:197] + "...")
    if value is None or isinstance(value, (int, float, slice)):
        return reprlib.repr(value)
    if type(value) in (tuple, list) and len(value) <= 4 and _depth < 2:
        inner = ", ".join(spell(item, _depth + 1) for item in value)
        return f"[{inner}]" if type(value) is list else f"({inner}{',' * (len(value) == 1)})"
    if type(value) is dict and len(value) <= 4 and _depth < 2:
        return "{" + ", ".join(f"{key!r}: {spell(item, _depth + 1)}" for key, item in value.items()) + "}"
    name = None if isinstance(value, Mapping) else getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__
