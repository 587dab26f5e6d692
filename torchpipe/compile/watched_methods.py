"""Notice when a method that a trace has inlined is replaced on its class. Dynamo has no guard for that."""

import operator
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

_code_of = operator.attrgetter("__code__")


class WatchedMethods:
    """The methods that the traces of one Step have inlined. ``%autoreload`` and ``mock.patch`` replace methods."""

    def __init__(self) -> None:
        self._methods: dict[tuple[type, str], Any] = {}
        self._classes: tuple[type, ...] = ()
        self._names: tuple[str, ...] = ()
        self._values: list[Any] = []
        self._functions: list[FunctionType] = []
        self._codes: list[CodeType] = []

    def add(self, classes: Iterable[type], traced_code: Iterable[CodeType]) -> None:
        """Watch each attribute of ``classes`` whose code is among ``traced_code``."""
        traced = set(map(id, traced_code))
        for kind in set(classes):
            for base in kind.__mro__:
                for name, value in vars(base).items():
                    if (function := _function_in(value)) is not None and id(function.__code__) in traced:
                        self._methods[kind, name] = function
        if self._methods:
            self._classes, self._names = zip(*self._methods)
        self._values = self._read()
        self._functions = list(set(self._methods.values()))
        self._codes = list(map(_code_of, self._functions))

    def have_changed(self) -> bool:
        try:
            return self._read() != self._values or list(map(_code_of, self._functions)) != self._codes
        except AttributeError:  # a method was deleted
            return True

    def _read(self) -> list[Any]:
        return list(map(getattr, self._classes, self._names))


def _function_in(attribute: Any) -> FunctionType | None:
    if isinstance(attribute, property):
        attribute = attribute.fget
    elif isinstance(attribute, (staticmethod, classmethod)):
        attribute = attribute.__func__
    return attribute if isinstance(attribute, FunctionType) else None
