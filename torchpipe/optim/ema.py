"""The exponential moving average of a module's weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchpipe.core.node import Node, Role
from torchpipe.core.traits import Traits
from torchpipe.optim.per_update import PerUpdate, PerUpdateNode
from torchpipe.utils.devices import device_of, widest_float
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import multiply
from torchpipe.utils.modules import (
    Members,
    deep_copy,
    load_plain_weights,
    plain_name,
    plain_weights,
    reshape_like,
    unwrap,
)
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.sharding import copy_of_sharded, local_shard, reshard, sharded_like
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import foreach

_Pairs = list[tuple[Tensor, Tensor]]


class _Tensors(NamedTuple):
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]

    @classmethod
    def of(cls, module: nn.Module) -> "_Tensors":
        return cls(dict(module.named_parameters()), dict(module.named_buffers()))

    def match(self, other: "_Tensors") -> bool:
        if list(self.parameters) != list(other.parameters) or list(self.buffers) != list(other.buffers):
            return False
        return all(buffer.shape == other.buffers[name].shape for name, buffer in self.buffers.items())


class EMA(PerUpdate):
    """Keep an exponential moving average of a module's weights, updated after each optimizer step.

    Args:
        module: The module that is trained.
        decay: The fraction that the average keeps, or for a warm-up a function of the number of averaging steps so far.

    Attributes:
        module: The averaged copy, in eval mode. It follows the trained module's device, and copies its buffers.

    16-bit weights are averaged in float32.

    Example::

        ema = tp.EMA(net, 0.99)
        tp.Epoch(step ** learn ** ema, net, feed).run()
        predictions = ema.module(x)
    """

    traits = Traits(is_opaque=False)

    def __init__(self, module: nn.Module, decay: float | Callable[[int], float]) -> None:
        if not isinstance(module, nn.Module):
            raise PipelineError(f"EMA needs the module that is trained, not {short_repr(module)}.")
        if not callable(decay) and not 0 <= decay <= 1:
            raise PipelineError(f"EMA's decay must lie between 0 and 1, such as 0.999, not {decay!r}.")
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise PipelineError("EMA cannot copy a lazy module yet.", "Run one batch through it first.")
        self.decay = decay
        self._subject = unwrap(module)
        self.module = copy_of_sharded(self._subject, deep_copy)
        self.module.eval()  # an override of train() may return nothing
        self.module.requires_grad_(False)
        # This belongs to the average, which all nodes share. `wide` has float32 averages of 16-bit parameters, in
        # which a small step would round to nothing.
        self._shared: dict[str, Any] = {"count": 0, "wide": {}}
        self._copied = _first_values(self.module)

    def reset(self) -> None:
        # The source may have been loaded or trained since it was copied. An average that the user has set stays.
        if not self._shared["count"] and _first_values(self.module) == self._copied != _first_values(self._subject):
            load_plain_weights(self.module, plain_weights(self._subject))
            self._copied = _first_values(self.module)
        self._follow_device()

    def _follow_device(self) -> None:
        device = device_of(self._subject)
        if device != device_of(self.module):
            self.module.to(device)

    def _find_pairs(self) -> tuple[_Pairs, _Pairs]:
        """The average's parameters and its buffers, each with its source. The source may be pruned or resized."""
        own, theirs = _Tensors.of(self.module), _Tensors.of(self._subject)
        if not own.match(theirs):
            before = list(own.parameters.values())
            self._follow_shape()
            own = _Tensors.of(self.module)
            numbers = {parameter: number for number, parameter in enumerate(own.parameters.values())}
            self._shared["wide"] = {numbers[before[number]]: wide for number, wide in self._shared["wide"].items()}
        parameters = zip(own.parameters.values(), theirs.parameters.values(), strict=True)
        buffers = zip(own.buffers.values(), theirs.buffers.values(), strict=True)
        return list(parameters), list(buffers)

    def _follow_shape(self) -> None:
        # A buffer that is not persistent is among no weights, and is copied all the same.
        buffers = {plain_name(self._subject, name): buffer for name, buffer in self._subject.named_buffers()}
        weights = plain_weights(self._subject)
        reshape_like(self.module, buffers | weights, added=weights.keys() & buffers.keys())

    def op(self, parameters: list[Tensor]) -> None:
        """Update the average of the whole module, whichever ``parameters`` were stepped."""
        node, shared = getattr(self, "__node__", None), self._shared
        update = node.updates[0] if node is not None and node.launches and node.updates else None
        decay = self.decay(shared["count"]) if callable(self.decay) else self.decay
        pairs, buffers = self._pairs(node)
        averages: list[Tensor] = []
        sources: list[Tensor] = []
        copies, originals = [], []
        for index, (average, source) in enumerate(pairs):
            if average.dtype in (torch.float16, torch.bfloat16):
                exact = sharded_like(shared["wide"].get(index, average), average)
                exact = shared["wide"][index] = exact.to(average.device, torch.float32)
                copies.append(average)
                originals.append(exact)
                average = exact
            is_averaged = average.is_floating_point() or average.is_complex()
            (averages if is_averaged else copies).append(average)
            (sources if is_averaged else originals).append(source)
        copies += [own for own, _ in buffers]
        originals += [theirs for _, theirs in buffers]
        if any(map(is_sharded, averages)):
            for each in (averages, sources, copies, originals):
                each[:] = map(local_shard, each)
        lists = averages, sources, copies, originals
        if update is None:
            _average(*lists, None, 1 - decay)
            self._count_step()
        else:
            update.scope.launch(_average, *lists, update.found_inf, numbers=[1 - decay])
            update.after_step(self._count_step)

    def _count_step(self) -> None:
        self._shared["count"] += 1

    def _pairs(self, node: Any) -> tuple[_Pairs, _Pairs]:
        """Finding the pairs takes longer than a small model's average, so the node keeps them while they hold."""
        members, pairs, buffers = getattr(node, "found", (None, [], []))
        is_stale = members is None or members.have_changed() or any(a.shape != b.shape for a, b in buffers)
        if is_stale or any(average.device != source.device for average, source in pairs[:1]):
            reshard([self.module, self._subject])
            self._follow_device()
            pairs, buffers = self._find_pairs()
            if node is not None:
                node.found = Members(self.module, self._subject), pairs, buffers
        return pairs, buffers

    def state_dict(self) -> dict[str, Any]:
        return dict(self._shared)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shared.update(state)

    def __make_node__(self) -> Node[Any]:
        node = PerUpdateNode(self, Role.POST_STEP)
        node.launches = not node.traits.is_opaque
        node.subject = self._subject  # it follows the optimizer that steps this module
        node.holds = {"source": self._subject, "ema": self.module}
        node.not_searched = ("_subject", "module")
        return node


def _average(
    averages: list[Tensor],
    sources: list[Tensor],
    copies: list[Tensor],
    originals: list[Tensor],
    found_inf: Tensor | None,
    weight: float | Tensor,
) -> None:
    """Move the averages towards their sources, and then copy the originals, unless ``found_inf`` is set."""
    sources = [each if each.dtype is own.dtype else each.to(own.dtype) for own, each in zip(averages, sources)]
    if averages and found_inf is None and not isinstance(weight, Tensor):
        foreach("lerp_", averages, sources, weight)
    elif averages:
        share = weight if found_inf is None else weight * (1 - found_inf.to(widest_float(found_inf.device)))
        steps = foreach("sub", sources, averages)
        multiply(steps, share)
        foreach("add_", averages, steps)
    if copies and found_inf is None:
        foreach("copy_", copies, originals)
    elif copies and found_inf is not None:
        is_held_back = found_inf > 0
        for copy, original in zip(copies, originals):
            torch.where(is_held_back.to(copy.device), copy, original.to(copy.dtype), out=copy)


def _first_values(module: nn.Module) -> list[Any]:
    """A few values of each parameter: enough to see that the weights have changed."""
    reshard([module])
    return [local_shard(each).detach().flatten()[:4].tolist() for each in module.parameters() if not each.is_meta]
