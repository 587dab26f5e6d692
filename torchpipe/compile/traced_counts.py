"""Item counts as further outputs of a traced graph, whose compiled form has no autograd graph to read them from."""

import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule

from torchpipe.compile.torch_private.dynamo import example_value
from torchpipe.compile.verify import Kernel
from torchpipe.core.context import Scope, current
from torchpipe.core.item_counts import ItemCount, is_scalar, item_count
from torchpipe.core.reduction_watch import ReductionWatch

_FIELDS = 5
_UNKNOWN, _KNOWN, _OF_LABELS, _SUM, _SCALED = 0, 1, 2, 4, 8  # the bits of a count's kind
_watch: ContextVar[ReductionWatch | None] = ContextVar("torchpipe_reductions", default=None)


def add_counts(module: GraphModule) -> list[int]:
    """Edit a graph to return the item count of each scalar after all its outputs. Returns the scalars' indices."""
    graph = module.graph
    output: Any = graph.find_nodes(op="output")[0]
    results = output.args[0]
    scalars = [i for i, node in enumerate(results) if isinstance(node, fx.Node) and is_scalar(example_value(node))]
    with graph.inserting_before(output):
        counts = [graph.call_function(counted_fields, (results[index],)) for index in scalars]
        fields = [graph.call_function(operator.getitem, (count, field)) for count in counts for field in range(_FIELDS)]
    output.args = ((*results, *fields),)
    module.recompile()
    return scalars


def counted_fields(scalar: Tensor) -> tuple[Any, ...]:
    """The kind of count, and its other fields. A graph can return only tensors and whole numbers."""
    watch = _watch.get()
    count = item_count(scalar if watch is None else watch.twin_of(scalar), getattr(current.get(), "samples", 0))
    if count is None:
        return _UNKNOWN, 0, None, None, None

    def returnable(number: Any) -> Any:
        is_fraction = isinstance(number, float | torch.SymFloat)
        return torch.full((), number, dtype=torch.float64, device=scalar.device) if is_fraction else number

    kind = _KNOWN + _OF_LABELS * count.are_labels + _SUM * count.is_sum + _SCALED * count.is_scaled
    terms, counted = count[:2] if isinstance(count.terms, int | torch.SymInt) else (1, returnable(count.total))
    return kind, terms, counted, returnable(count.divisor), count.weights


def watched(forward: Kernel) -> Kernel:
    """``forward`` of a graph that runs without autograd."""

    def run(*inputs: Any) -> Any:
        with ReductionWatch() as watch:
            token = _watch.set(watch)
            try:
                return forward(*inputs)
            finally:
                _watch.reset(token)

    return run


def note_counts(scope: Scope, scalars: list[int], results: Sequence[Any]) -> Sequence[Any]:
    """Note the counts among a graph's results, and return the other results."""
    end = len(results) - _FIELDS * len(scalars)
    outputs = list(results[:end])
    for start, index in zip(range(end, len(results), _FIELDS), scalars):
        kind, terms, counted, *of_sum = results[start : start + _FIELDS]
        flags = kind & _OF_LABELS > 0, kind & _SUM > 0, kind & _SCALED > 0
        count = ItemCount(terms, counted, *flags, *of_sum) if kind else None
        if outputs[index].requires_grad:  # the count is noted on an autograd node, and all outputs may share one
            with torch.enable_grad():
                outputs[index] = outputs[index].clone()
        scope.note_item_count(outputs[index], count)
    return outputs
