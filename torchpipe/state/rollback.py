"""Snapshots in memory, which undo a dry run, a failed evaluation, or the loading of a checkpoint that is refused."""

import collections
import contextlib
import copy
import itertools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchpipe.core.operation import Operation
from torchpipe.core.traits import traits_of
from torchpipe.state import reach
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import decode, encode, has_state, is_same, read_state, write_state
from torchpipe.utils.torch_private import own_buffers, own_parameters
from torchpipe.utils.user_code import is_users

# A larger tensor that is no part of a model or an optimizer is taken to be data, which a run only reads.
LARGEST_COPY = 256 << 20


class Rollback(contextlib.ExitStack):
    """Takes snapshots of objects. ``restore``, or leaving the block, puts them back, the last snapshot first.

    Args:
        parameters: Tensors that a state may refer to, and that are not copied with it.
        ignore: Errors that only cost the snapshot of one state.

    Attributes:
        objects: Everything that ``snapshot_reachable`` has found.
        copied_bytes: The main memory that the copies of tensors take.
    """

    restore = contextlib.ExitStack.close

    def __init__(self, parameters: Sequence[Tensor] = (), ignore: tuple[type[Exception], ...] = ()) -> None:
        super().__init__()
        self.objects: list[Any] = []
        self.copied_bytes = 0
        self._parameters = parameters
        self._numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self._ignore = ignore
        self._copies: dict[int, Tensor] = {}
        self._learned: set[int] = set()

    def snapshot_state(self, holder: Any, name: str = "", any_type: bool = False) -> None:
        """Copy a ``state_dict`` or an RNG state as a checkpoint would, or with ``any_type`` by ``copy.deepcopy``."""
        with contextlib.suppress(*self._ignore):
            state = read_state(holder)
            if any_type:
                state = copy.deepcopy(state, {id(parameter): parameter for parameter in self._parameters})
            else:
                state = encode(state, name, Tensor.clone, self._numbers)
            if state is not None:
                self.callback(_restore_state, holder, state, None if any_type else self._parameters, self._ignore)

    def snapshot(self, *values: Any) -> None:
        """Record each object's items, attributes or tensor values, to put them back in place. This goes no deeper."""
        for value in values:
            if isinstance(value, Tensor):
                self._snapshot_tensor(value)
            elif isinstance(value, np.ndarray):
                if value.flags.writeable and value.nbytes <= LARGEST_COPY and not isinstance(value, np.memmap):
                    self.callback(np.copyto, value, value.copy())
            elif is_generator(value):
                self.snapshot_state(value)
            elif isinstance(value, (dict, list, set, collections.deque)):
                self.callback(refill, value, dict(value.items()) if isinstance(value, dict) else list(value))
            elif isinstance(value, types.FunctionType) and is_users(value):
                self.callback(reach.set_variables, value, reach.variables(value))
            elif isinstance(value, type) and is_users(value):
                self.callback(_restore_class, value, dict(vars(value)))
            if reach.is_transparent(value):
                self.snapshot_attributes(value)

    def snapshot_attributes(self, value: Any) -> None:
        """Record which object each attribute refers to."""
        own, slots = reach.attributes(value), reach.slots(type(value))
        if isinstance(getattr(value, "__dict__", None), dict):
            self.callback(refill, vars(value), dict(vars(value)))
        for name in slots.keys() & own.keys():
            self.callback(slots[name].__set__, value, own[name])
        if isinstance(value, nn.Module):
            self.callback(_restore_type, value, type(value))  # a lazy layer changes its class at its first call
            self.callback(setattr, value, "training", value.training)  # a scripted module keeps it elsewhere

    def snapshot_reachable(self, roots: Iterable[Any], skip: Iterable[Any] = (), is_quick: bool = False) -> None:
        """Record all that can be reached from ``roots`` without passing through ``skip``.

        Unlike a checkpoint, this covers gradients, devices and objects without a ``state_dict``. With ``is_quick``, it
        leaves out the items of long containers, and copies only the smallest tensors, up to ``LARGEST_COPY`` in all.
        """
        named, follow = (("", root) for root in roots), _parts_unless_long if is_quick else None
        self.objects = [found for _, found in reach.reachable(named, set(map(id, skip)), follow)]
        self._learned = {id(tensor) for found in self.objects for tensor in _learned_tensors(found)}
        by_size = sorted(filter(_nbytes, self.objects), key=_nbytes) if is_quick else []
        totals = itertools.accumulate(map(_nbytes, by_size))
        left_out = {id(each) for each, total in zip(by_size, totals) if total > LARGEST_COPY}
        self.snapshot(*(found for found in self.objects if id(found) not in left_out))
        # An operator's state may lie in objects that cannot be searched.
        # It is restored first, so that the attributes which loading replaces get their own objects back.
        operators: list[Any] = [found for found in self.objects if isinstance(found, Operation) and has_state(found)]
        for op in operators:
            if traits_of(op).is_opaque or not op.__make_node__().runs_copy:
                self.snapshot_state(op, any_type=True)

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether a tensor's values differ from its snapshot."""
        return id(tensor) in self._copies and not is_same(tensor.data, self._copies[id(tensor)])

    def _snapshot_tensor(self, tensor: Tensor) -> None:
        if not is_lazy(tensor) and (not tensor.is_leaf or tensor.is_inference()):
            if not (tensor.is_leaf or tensor.ndim):  # a total to which the run adds its losses in place
                self.callback(tensor.data.copy_, tensor.data.clone())
            return
        data, values = tensor.data, None
        has_values = not (is_lazy(tensor) or tensor.is_meta)
        if has_values and (id(tensor) in self._learned or data.numel() * data.element_size() <= LARGEST_COPY):
            # In main memory, since the GPU may have no room for a second model.
            values = self._copies[id(tensor)] = data.to("cpu", copy=True) if type(data) is Tensor else data.clone()
            self.copied_bytes += values.numel() * values.element_size()
        self.callback(_restore_tensor, tensor, data, values, type(tensor), tensor.requires_grad, tensor.grad)


def refill(container: Any, content: Mapping[Any, Any] | list[Any]) -> None:
    """Give a dict, list, deque or set this content, in place. A container that has it already is not written to."""

    def ids(items: Any) -> list[int]:
        return list(map(id, [*items, *items.values()] if isinstance(items, Mapping) else items))

    if ids(container) == ids(content):
        return
    container.clear()
    if isinstance(content, Mapping):
        for key, item in content.items():  # a Counter's `update` would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(content)


def _parts_unless_long(value: Any) -> reach.Parts:
    is_long = isinstance(value, (dict, *reach.COLLECTIONS)) and len(value) > reach.LONGEST_CONTAINER
    return () if is_long else reach.parts(value)


def _nbytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return 0 if is_lazy(value) else value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _learned_tensors(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return [*own_parameters(value).values(), *own_buffers(value).values()]
    if isinstance(value, torch.optim.Optimizer):
        states = [state.values() for state in value.state.values() if isinstance(state, dict)]
        return [part for parts in (*states, *(group["params"] for group in value.param_groups)) for part in parts]
    return [value.grad] if isinstance(value, Tensor) and value.is_leaf else []


def _restore_state(holder: Any, state: Any, parameters: Sequence[Tensor] | None, ignore: tuple[Any, ...]) -> None:
    with contextlib.suppress(*ignore):
        write_state(holder, state if parameters is None else decode(state, numbered=parameters))


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor | None, kind: type, learns: bool, grad: Any) -> None:
    if values is not None and not is_same(data, values):
        with contextlib.suppress(RuntimeError):  # a tensor that cannot be written to has not changed
            data.copy_(values)
    if not tensor.is_leaf:
        tensor.detach_()  # an in-place operation has drawn it into a graph
    if kind in (Tensor, nn.Parameter) or type(tensor) is not kind:
        tensor.data = data
    _restore_type(tensor, kind)
    tensor.requires_grad = learns
    if grad is not None and (grad.device, grad.dtype) != (tensor.device, tensor.dtype):
        grad.data = grad.data.to(tensor)  # it moved with its module, and may not have been restored yet
    tensor.grad = grad


def _restore_type(value: Any, kind: type) -> None:
    if type(value) is not kind:
        value.__class__ = kind


def _restore_class(kind: type, members: dict[str, Any]) -> None:
    for name in vars(kind).keys() - members.keys():
        delattr(kind, name)
    for name, member in members.items():
        if vars(kind).get(name) is not member:
            setattr(kind, name, member)
