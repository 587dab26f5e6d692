"""Running a method of a ``capturable`` operator on memory that stays in place, so that it can be replayed."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core.node import Node, Role
from torchpipe.utils.gradients import gradients_of
from torchpipe.utils.nested import leaves, map_tensors

_CONSTANTS = frozenset({bool, int, float, str, type(None)})


class OperatorCall:
    """One call. Two calls are equal if the operator's attributes and the input differ only in their tensors.

    Args:
        node: The operator's node.
        live: The object that runs.
        method: An accumulator's ``forward``, or a PerUpdate's ``op``.
        data: The method's input.
        make_resident: Moves a tensor to the memory that a key has always had.

    Attributes:
        resident: The tensors in the attributes, and the parameters with their gradients.
        inputs: The tensors in an accumulator's input.
    """

    __slots__ = ("_data", "_key", "_live", "_method", "_slots", "inputs", "resident")

    def __init__(
        self, node: Node[Any], live: Any, method: str, data: Any, make_resident: Callable[[Hashable, Any], Tensor]
    ) -> None:
        self._live, self._method, self._data = live, method, data
        self._slots: list[tuple[Any, Any]] = []
        self.resident: list[Tensor] = []
        self.inputs: list[Tensor] = []
        key = [node.number, *self._describe(vars(live), self._slots, self.resident)]
        if node.role is Role.ACCUMULATOR:  # each pass begins with new state
            given = vars(node.op)
            for index, (holder, name) in enumerate(self._slots):
                if given.get(name) is not holder[name]:
                    holder[name] = make_resident((node.number, index), holder[name])
            self.resident[: len(self._slots)] = [holder[name] for holder, name in self._slots]
            parts = data if type(data) is tuple and all(type(part) is Tensor for part in data) else leaves(data)
            self.inputs = [part for part in parts if isinstance(part, Tensor)]
            key += type(data), *(Tensor if isinstance(part, Tensor) else _identity(part) for part in parts)
            key += data if isinstance(data, dict) else ()
        else:
            self.resident += data + gradients_of(data)
            key += [parameter.grad is None for parameter in data]
        self._key = tuple(key)

    def _describe(self, holder: Any, slots: list[tuple[Any, Any]], resident: list[Tensor]) -> list[Any]:
        """The constants in a dict or list. Its tensors join ``slots``, and come first in ``resident``."""
        key: list[Any] = []
        for name, value in holder.items() if type(holder) is dict else enumerate(holder):
            if type(value) in _CONSTANTS:
                key += name, value
            elif isinstance(value, Tensor):
                resident.insert(len(slots), value)
                slots.append((holder, name))
                key += name, Tensor
            elif type(value) in (dict, list):
                key += name, len(value), *self._describe(value, slots, resident)
            elif isinstance(value, nn.Module):
                resident += *value.parameters(), *value.buffers()
                key += name, id(value), value.training
            else:
                key += name, *map(_identity, leaves(value) if isinstance(value, tuple) else [value])
        return key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OperatorCall) and self._key == other._key

    def run(self, resident: list[Tensor], unless: Tensor | None, *inputs: Tensor) -> bool:
        """Call the method. Returns False if it has changed more than the values of tensors."""
        given: Iterator[Tensor] = iter(inputs)
        data = map_tensors(lambda _: next(given), self._data) if inputs else self._data
        described = self._describe(vars(self._live), [], [])
        state = [holder[name] for holder, name in self._slots]
        gradients = [] if inputs or type(data) is not list else [(each, each.grad) for each in data]
        before = [] if unless is None else [(each, each.clone()) for each in resident]
        getattr(self._live, self._method)(data)
        stays = self._describe(vars(self._live), [], []) == described
        if stays:
            stays &= _copy_back(state, [holder[name] for holder, name in self._slots])
            stays &= _copy_back([own for _, own in gradients], [parameter.grad for parameter, _ in gradients])
        for (holder, name), tensor in zip(self._slots, state if stays else ()):
            holder[name] = tensor
        for parameter, gradient in gradients if stays else ():
            parameter.grad = gradient
        for tensor, earlier in before:
            assert unless is not None
            torch.where(unless > 0, earlier, tensor, out=tensor.detach())
        return stays


def _identity(value: Any) -> Any:
    return value if type(value) in _CONSTANTS else id(value)


def _copy_back(homes: list[Any], values: list[Any]) -> bool:
    """Copy the tensors that were assigned anew into the old ones, if all fit."""
    pairs = [(home, value) for home, value in zip(homes, values) if value is not home]
    if not all(_layout(home) == _layout(value) for home, value in pairs):
        return False
    # `self.previous, self.latest = self.latest, new` assigns one old tensor in place of another.
    pairs = [(home, value.clone() if any(value is each for each in homes) else value) for home, value in pairs]
    for home, value in pairs:
        home.copy_(value)
    return True


def _layout(value: Any) -> Any:
    return None if value is None else (value.shape, value.dtype, value.device)
