"""Operators, and the ``**`` that chains them."""

import abc
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, cast, overload

from torchpipe.core.direct import DirectCalls
from torchpipe.core.editing import Editor
from torchpipe.core.node import Node
from torchpipe.core.outline import outline
from torchpipe.core.traits import Traits, traits_of
from torchpipe.upgrade import pickles
from torchpipe.utils.diagram import diagram, text_tree
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.nested import leaves, map_containers
from torchpipe.utils.redaction import notice
from torchpipe.utils.reprs import HasCallRepr, call_repr, note_call, short_repr

T = TypeVar("T")
Operand = Callable[..., Any]
"""An operator, or a function that is wrapped in a Lambda."""


class _OperationType(abc.ABCMeta):
    """Records each operator's constructor call for its repr, and catches ``tp.Backward ** tp.Detach``."""

    if not TYPE_CHECKING:

        def __call__(cls, *args, **kwargs):
            op = super().__call__(*args, **kwargs)
            if pickles.WRITTEN not in vars(op):
                notice(vars(op))  # an attribute names a secret that was given by position
                vars(op)[pickles.WRITTEN] = call_repr(cls.__name__, *args, **kwargs)
                _note_arguments(op, [*args, *kwargs.values()])
            return note_call(op, *args, **kwargs)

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


def _note_arguments(op: Any, arguments: list[Any]) -> None:
    """Record the attributes that keep a number from the constructor's call. A resumed run compares them."""
    numbers = {name: value for name, value in vars(op).items() if type(value) in (int, float)}
    if numbers and traits_of(op).is_opaque:
        given = {(type(each), each) for each in leaves(arguments, map_containers) if type(each) in (int, float)}
        if names := tuple(name for name, value in numbers.items() if (type(value), value) in given):
            vars(op)[pickles.ARGUMENTS] = names


class Operation(HasCallRepr, metaclass=_OperationType):
    """The base of all operators. Write ``forward(data)``; calling ``super().__init__()`` is optional.

    Your operator is never copied. If it has ``state_dict`` and ``load_state_dict`` it is in every checkpoint;
    if not, the modules, optimizers and random generators among its attributes are. For state that belongs to one
    position in a chain, subclass :class:`Stateful`. To declare more about it, set :class:`Traits`.

    A chain can be called as ``chain(module, batch)``, or as ``chain(value)`` if it has no Step. That returns the last
    operator's output, or ``tp.SKIP`` if an accumulator took the value. The state then lives on the chain, there is no
    run to stop, and ``Log(writer, name)`` waits for the device in each call.

    Example::

        class Scale(tp.Operation):
            def __init__(self, factor):
                self.factor = factor

            def forward(self, data):
                return data * self.factor

        assert (Scale(2) ** Scale(3))(1) == 6
    """

    def forward(self, data: Any) -> Any:
        """Return what the next operator gets, or ``tp.SKIP`` to end this branch for this value."""
        raise PipelineError(f"{type(self).__name__} does nothing yet.", "Give it a method forward(self, data).")

    def __pow__(self, other: Operand) -> "Pipeline":
        return Pipeline(self, other)

    def __rpow__(self, other: Operand) -> "Pipeline":
        return Pipeline(other, self)

    def __call__(self, *args: Any) -> Any:
        """Run without an Epoch: ``chain(module, sample)``, or ``chain(data)`` where the chain holds no Step."""
        return _direct_calls(self).call(*args)

    def finish(self) -> dict[str, Any]:
        """End a pass of direct calls: step on accumulated gradients, empty the accumulators, return the summary."""
        return _direct_calls(self).finish()

    @overload
    def find(self, target: type[T]) -> list[T]: ...  # type: ignore[overload-overlap]

    @overload
    def find(self, target: Operand) -> "list[Operation]": ...

    def find(self, target: Any) -> list[Any]:
        """The operators that are ``target``, a class or one instance, at any depth and in running order."""
        return list(Editor(target, Pipeline).find(self))

    def replace(self, target: Operand, new: Operand) -> Self:
        """A new value, with blank state, that has ``new`` wherever this has ``target``. ``new`` may hold the target.

        ``target`` may also be a part of a chain, or a function in it. No match is a :class:`PipelineError`.
        """
        editor = Editor(target, Pipeline)
        edited = editor.replace(self, as_operator(new))
        editor.require_match(self)
        return cast(Self, edited)

    def without(self, target: Operand) -> Self:
        """A new value, with blank state, that lacks ``target``."""
        return Operation.replace(self, target, Pipeline())

    def __parts__(self) -> "tuple[Operation, ...]":
        return (self,)

    def __make_node__(self) -> Node[Any]:
        return Node(self)

    def __edited__(self) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in (pickles.RUNNER, pickles.NODE)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.upgraded(type(self), state))

    def __repr__(self) -> str:
        return str(vars(self).get(pickles.WRITTEN, f"{type(self).__name__}()"))

    def __str__(self) -> str:
        nodes = outline(self)
        return text_tree([nodes]) if len(nodes) > 1 or any(node.branches for node in nodes) else repr(self)

    def _repr_html_(self) -> str:
        return diagram([outline(self)])


class Pipeline(Operation):
    """What ``a ** b`` returns: a flat, immutable sequence of operators, which is itself an operator.

    Every bracketing runs and saves alike. ``repr`` gives the chain as it was written, and ``print`` draws a tree.
    Chains of built-in operators can be pickled and deep-copied, and the copy starts blank.
    """

    def __init__(self, *operators: Operand) -> None:
        self._operators = tuple(part for op in operators for part in as_operator(op).__parts__())
        vars(self)[pickles.WRITTEN] = ""  # the repr is made on demand, which keeps a long chain cheap to build

    def forward(self, data: Any) -> Any:
        return self(data)

    def __parts__(self) -> tuple[Operation, ...]:
        return self._operators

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
    """Apply a function. A plain callable next to an operator is wrapped in a Lambda automatically."""

    traits = Traits(required_in_checkpoint=False)

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise PipelineError(f"Lambda needs a function, not {short_repr(fn)}.")
        self.fn = fn

    def forward(self, data: Any) -> Any:
        return self.fn(data)

    def __make_node__(self) -> Node[Any]:
        node = Node(self)
        node.label = short_repr(self.fn) if type(self) is Lambda else None
        return node


def _direct_calls(op: Operation) -> DirectCalls:
    calls = vars(op).get(pickles.RUNNER)
    if not isinstance(calls, DirectCalls):
        calls = vars(op)[pickles.RUNNER] = DirectCalls(op)
    return calls


def as_operator(value: Any) -> Operation:
    """``value`` as an operator, or an error that says what to write instead."""
    if isinstance(value, Operation):
        return value
    if isinstance(value, type) and issubclass(value, Operation):
        name = value.__name__
        raise PipelineError(
            f"{name} is a class, and a chain needs an instance.", f"Write {name}(...), with parentheses."
        )
    if is_torchmetric(value):
        raise PipelineError(
            f"A bare torchmetrics object ({type(value).__name__}) cannot stand in a chain: it has its own **.",
            "Wrap it: tp.Metric(metric).",
        )
    if not callable(value):
        raise PipelineError(f"A chain holds operators and functions, and {short_repr(value)} is neither.")
    return Lambda(value)


def is_torchmetric(value: Any) -> bool:
    """Recognise a torchmetrics object without importing that package."""
    return any(base.__module__.startswith("torchmetrics.") for base in type(value).__mro__)
