"""Mistakes in a model's setup: unregistered layers, parameters that are not trained, and autograd graphs that leak."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from torchpipe.core.node import Node
from torchpipe.diagnose.findings import Finding, listing, variable_in
from torchpipe.state import reach
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import autograd_nodes
from torchpipe.utils.nested import leaves
from torchpipe.utils.torch_private import is_dropout, own_buffers, own_parameters, view_base

_CONTAINERS = (list, tuple, dict, set)


def unregistered(names: dict[nn.Module, str]) -> Iterator[Finding]:
    """Layers and parameters that sit in a plain container of one of the layers in ``names``."""
    known = {id(part) for layer in names for part in (layer, *own_parameters(layer).values())}
    for part, attribute, value, items in _attributes(names):
        if type(value) in _CONTAINERS and (hidden := [item for item in items if _is_missed(item, known)]):
            kind = "Parameter" if isinstance(hidden[0], Tensor) else "Module"
            yield Finding(
                "unregistered",
                part,
                f"Its attribute {attribute!r} keeps {listing(type(item).__name__ for item in hidden)} in a plain "
                f"{type(value).__name__}, where they are never trained, moved, saved or put in eval mode.",
                f"Write self.{attribute} = torch.nn.{kind}{'Dict' if type(value) is dict else 'List'}(...).",
            )


def _attributes(names: dict[nn.Module, str]) -> Iterator[tuple[str, str, Any, list[Any]]]:
    """For each attribute and buffer: its layer's name, its own, its value, and that value or what it contains."""
    for layer, part in names.items():
        for attribute, value in (*vars(layer).items(), *own_buffers(layer).items()):
            with contextlib.suppress(PipelineError):  # it contains itself
                items = leaves(list(value) if type(value) is set else value) if type(value) in _CONTAINERS else [value]
                yield part, attribute, value, items


def _is_missed(item: Any, known: set[int]) -> bool:
    """A frozen layer is left unregistered on purpose, and a layer with no state or mode needs no registering."""
    if id(item) in known or not isinstance(item, (nn.Module, nn.Parameter)):
        return False
    if parameters := [item] if isinstance(item, Tensor) else list(item.parameters()):
        return any(parameter.requires_grad and id(parameter) not in known for parameter in parameters)
    parts = [part for part in item.modules() if id(part) not in known]  # type: ignore[union-attr]
    return any(is_dropout(part) or own_buffers(part) for part in parts)


class LooseTensors:
    """The tensors that require gradients, and that layers hold before a run as anything but parameters."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self._held = {
            tensor: (part, attribute)
            for part, attribute, _, items in _attributes(names)
            for tensor in items
            if isinstance(tensor, Tensor) and tensor.requires_grad and not isinstance(tensor, nn.Parameter)
        }
        self._in_graph: set[Tensor] = set()

    def note_graph(self, nodes: set[Any]) -> None:
        """Note the autograd nodes of a loss."""
        self._in_graph.update(tensor for tensor in self._held if tensor.grad_fn in nodes)

    def findings(self, trained: set[Tensor], inputs: set[Tensor]) -> Iterator[Finding]:
        """Those that a loss depends on and that never learn. Forward differentiates by ``inputs``, which should not."""
        for tensor, (part, attribute) in self._held.items():
            sources = {node.variable for node in autograd_nodes([tensor]) if hasattr(node, "variable")}
            if tensor.is_leaf and tensor.grad is not None and tensor not in trained and tensor not in inputs:
                yield Finding(
                    "unregistered",
                    part,
                    f"Its tensor {attribute!r} gets gradients, but is no parameter, so it is never trained.",
                    "Wrap it in torch.nn.Parameter. If it is a constant, leave requires_grad=True out.",
                )
            elif tensor in self._in_graph and view_base(tensor) not in trained and sources.isdisjoint(inputs):
                yield Finding(
                    "no-leaf",
                    part,
                    f"Its tensor {attribute!r} is the result of an operation, such as .to() or a product, on a "
                    "trainable tensor. It was computed once, so training never changes it.",
                    "Do that operation inside torch.nn.Parameter(...), or in forward. If it is a constant, detach it.",
                )


def untrained(
    names: dict[Tensor, str], optimizers: dict[Any, Node[Any]], with_gradient: set[Tensor], left_out: set[Tensor]
) -> Iterator[Finding]:
    """Optimizers whose parameters get no gradient, and parameters that no optimizer steps.

    Args:
        names: The models' parameters.
        optimizers: The optimizers whose Backward has run, each with the node of its Optimize.
        with_gradient: The parameters that got a gradient.
        left_out: The parameters on which a loss depends, and which nothing changes.
    """
    has_foreign_optimizer = False
    for optimizer, node in optimizers.items():
        held = parameters_of(optimizer)
        idle = [p for p in held if p.requires_grad and p not in with_gradient]
        if not any(p in names or p in with_gradient for p in held):
            has_foreign_optimizer = True
            yield Finding(
                "foreign-optimizer",
                str(node),
                f"Its {type(optimizer).__name__} was built for another model: none of its parameters is in this one.",
                "Build the optimizer from this model's parameters(), after the model is copied or built again.",
            )
            continue
        if foreign := [p for p in idle if p not in names]:
            yield Finding(
                "foreign-optimizer",
                str(node),
                f"Its {type(optimizer).__name__} holds parameters that are not in this model and get no gradient, of "
                f"shape {listing(str(list(p.shape)) for p in foreign)}.",
                "Build the optimizer after replacing any layer.",
            )
        if own := [names[p] for p in idle if p in names]:
            yield Finding(
                "no-gradient",
                f"parameter{'s' * (len(own) > 1)} {listing(map(repr, own))}",
                f"No gradient arrives there, so {type(optimizer).__name__} never moves them.",
                "Use their layers in forward, with no detach(), no_grad or NumPy on the way to the loss. "
                "If that is on purpose, remove them, or freeze them with requires_grad_(False).",
            )
    if (forgotten := [name for p, name in names.items() if p in left_out]) and not has_foreign_optimizer:
        yield Finding(
            "no-optimizer",
            f"parameter{'s' * (len(forgotten) > 1)} {listing(map(repr, forgotten))}",
            "The loss depends on them, but they are in no optimizer, so they never learn.",
            "Give them to the optimizer of a tp.Optimize, or freeze them with requires_grad_(False).",
        )


class LeakDetector:
    """Finds the object that keeps an earlier batch's autograd graph. Keeping only the latest graph is no leak."""

    def __init__(self, owners: Iterable[tuple[str, Any]], skip: Iterable[Any]) -> None:
        self._owners, self._skip = list(owners), set(map(id, skip))
        self._from_before = set(autograd_nodes(tensor for *_, tensor in self._held()))
        self._earlier: set[Any] = set()

    def _held(self) -> Iterator[tuple[str, str, Tensor]]:
        seen = set(self._skip)
        for part, owner in self._owners:
            for path, found in reach.reachable([("", owner)], seen):
                if isinstance(found, Tensor) and found.grad_fn is not None:
                    yield part, path, found

    def after_batch(self) -> Iterator[Finding]:
        held = list(self._held())
        for part, path, tensor in held:
            if self._earlier and not self._earlier.isdisjoint(autograd_nodes([tensor])):
                where = f" in {name!r}" if (name := variable_in(path)) else ""
                yield Finding(
                    "leak",
                    part,
                    f"It keeps tensors with their graph{where} from batch to batch, so memory grows without end.",
                    "Keep tensor.detach() instead, put tp.Detach() before it, or gather with a tp.Accumulator.",
                )
        self._earlier = {tensor.grad_fn for *_, tensor in held} - self._from_before
