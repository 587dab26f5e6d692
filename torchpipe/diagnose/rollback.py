"""Noting objects as they are, and putting them back in place.

A checkpoint would not do: it leaves out gradients, devices and whatever has no ``state_dict``, and a broken run may
not be able to make one.
"""

import collections
import contextlib
import copy
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.core.operation import Operation
from torchpipe.data.seeding import Generators
from torchpipe.state import reach
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_built_in, is_users

# A larger tensor that is no part of a model or an optimizer is taken to be data, which a run only reads.
LARGEST_COPY = 256 << 20


class Rollback(contextlib.ExitStack):
    """Notes all that can be reached from ``roots`` without passing through ``spared``. Leaving the block restores it.

    Attributes:
        objects: Everything that was found.
        copied_bytes: The main memory that the copies take.
    """

    def __init__(self, roots: Iterable[Any], spared: Iterable[Any] = ()) -> None:
        super().__init__()
        self.copied_bytes = 0
        self._copies: dict[int, Tensor] = {}
        self.objects = [found for _, found in reach.reachable((("", root) for root in roots), set(map(id, spared)))]
        self._learned = {id(tensor) for found in self.objects for tensor in _learned_tensors(found)}
        for found in self.objects:
            self._note(found)
        # Last in, so first out: what loading rebinds is then replaced by the objects that were there.
        for found in self.objects:
            if isinstance(found, Operation) and has_state(found) and not is_built_in(type(found)):
                self.note_state(found)

    def note_state(self, holder: Any) -> None:
        """Note what ``state_dict`` gives, which may come from objects that cannot be looked into."""
        with contextlib.suppress(Exception):  # a faulty one must not end the check that is to find faults
            self.callback(_try, holder.load_state_dict, copy.deepcopy(holder.state_dict()))

    def note_surface(self, value: Any) -> None:
        """Note an object's attributes and generators, but nothing deeper: a dataset may hold all its samples."""
        self._note_attributes(value)
        for generator in Generators.stored_on(value).members:
            self._note(generator)

    def changed(self, tensor: Tensor) -> bool:
        """Whether a tensor's values are no longer those that were noted."""
        return id(tensor) in self._copies and not _equal(tensor.data, self._copies[id(tensor)])

    def _note(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._note_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= LARGEST_COPY and not isinstance(value, np.memmap):
                self.callback(np.copyto, value, value.copy())
        elif is_generator(value):
            self.enter_context(Generators([value]).borrowed())
        elif isinstance(value, dict):
            self.callback(_refill_mapping, value, list(value.items()))
        elif isinstance(value, (list, set, collections.deque)):
            self.callback(_refill, value, list(value))
        elif isinstance(value, types.FunctionType) and is_users(value):
            self._note_variables(value)
        elif isinstance(value, type) and is_users(value):
            self.callback(_reset_class, value, dict(vars(value)))
        if reach.is_plain(value):
            self._note_attributes(value)

    def _note_attributes(self, value: Any) -> None:
        own, slots = reach.attributes(value), reach.slots(type(value))
        if isinstance(getattr(value, "__dict__", None), dict):
            self.callback(_refill_mapping, vars(value), list(vars(value).items()))
        for name in slots.keys() & own.keys():
            self.callback(slots[name].__set__, value, own[name])
        if isinstance(value, nn.Module):
            self.callback(_reset_type, value, type(value))  # a lazy layer changes its class at its first call
            self.callback(setattr, value, "training", value.training)  # a scripted module keeps it elsewhere

    def _note_variables(self, function: types.FunctionType) -> None:
        self.callback(
            function.__globals__.update, {name: function.__globals__[name] for name in reach.global_names(function)}
        )
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a cell that is still empty
                self.callback(setattr, cell, "cell_contents", cell.cell_contents)

    def _note_tensor(self, tensor: Tensor) -> None:
        if not is_lazy(tensor) and (not tensor.is_leaf or tensor.is_inference()):
            return
        data = tensor.data
        is_kept = not (is_lazy(tensor) or tensor.is_meta)
        if is_kept and (id(tensor) in self._learned or data.numel() * data.element_size() <= LARGEST_COPY):
            # In main memory, as a GPU that is full for the run has no room for a second model.
            kept = self._copies[id(tensor)] = data.to("cpu", copy=True) if type(data) is Tensor else data.clone()
            self.copied_bytes += kept.numel() * kept.element_size()
        flags = (type(tensor), tensor.requires_grad, tensor.grad)
        self.callback(_reset_tensor, tensor, data, self._copies.get(id(tensor)), *flags)


def _learned_tensors(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return [*value._parameters.values(), *value._buffers.values()]
    if isinstance(value, torch.optim.Optimizer):
        states = [state.values() for state in value.state.values() if isinstance(state, dict)]
        return [part for parts in (*states, *(group["params"] for group in value.param_groups)) for part in parts]
    return [value.grad] if isinstance(value, Tensor) and value.is_leaf else []


def _try(function: Callable[[Any], Any], argument: Any) -> None:
    with contextlib.suppress(Exception):
        function(argument)


def _equal(tensor: Tensor, kept: Tensor) -> bool:
    try:
        return torch.equal(tensor.to(kept.device), kept)
    except (RuntimeError, NotImplementedError):  # sparse tensors cannot be compared
        return False


def _reset_tensor(tensor: Tensor, data: Tensor, kept: Tensor | None, kind: type, learns: bool, grad: Any) -> None:
    if kept is not None and not _equal(data, kept):
        with contextlib.suppress(RuntimeError):  # an expanded tensor that holds a NaN: nobody can have written to it
            data.copy_(kept)
    if not tensor.is_leaf:
        tensor.detach_()  # an in-place operation has drawn it into a graph
    if kind in (Tensor, nn.Parameter) or type(tensor) is not kind:
        tensor.data = data
    _reset_type(tensor, kind)
    tensor.requires_grad = learns
    if grad is not None and (grad.device, grad.dtype) != (tensor.device, tensor.dtype):
        grad.data = grad.data.to(tensor)  # it moved with its module, and may not have been put back yet
    tensor.grad = grad


def _reset_type(value: Any, kind: type) -> None:
    if type(value) is not kind:
        value.__class__ = kind


def _same(now: Iterable[Any], before: list[Any]) -> bool:
    now = list(now)
    return len(now) == len(before) and all(a is b for a, b in zip(now, before))


def _refill(collection: Any, items: list[Any]) -> None:
    if not _same(collection, items):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(items)


def _refill_mapping(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if not (_same(mapping, [key for key, _ in items]) and _same(mapping.values(), [item for _, item in items])):
        mapping.clear()
        for key, item in items:
            mapping[key] = item


def _reset_class(kind: type, members: dict[str, Any]) -> None:
    for name in vars(kind).keys() - members.keys():
        delattr(kind, name)
    for name, member in members.items():
        if vars(kind).get(name) is not member:
            setattr(kind, name, member)
