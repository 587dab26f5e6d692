"""Reading from a loss's autograd graph what the loss is a mean over."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.utils.batches import is_counted
from torchpipe.utils.devices import widest_float
from torchpipe.utils.torch_private import python_number, saved_by

NOTED = "torchpipe item count"  # the key, in an autograd node's `metadata`, of a count that is known already
_NONE, _MEAN, _SUM = range(3)  # torch's numbers for `reduction`
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Stack", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias"}
_OVER_ROWS = {"MultiMarginLoss", "MultilabelMarginLoss"}


class ItemCount(NamedTuple):
    """What a loss is a mean over.

    Attributes:
        terms: The number of items, going by shapes.
        counted: Their total weight, where some are ignored or weighted. It stays on its device.
        are_labels: ``counted`` is a number of labels.
        is_sum: The loss is no mean, but a sum over the batch.
    """

    terms: float
    counted: Tensor | None = None
    are_labels: bool = False
    is_sum: bool = False

    @property
    def total(self) -> Any:
        """The total weight: a number, or a tensor on the device."""
        return self.terms if self.counted is None else self.counted


class Reduction(NamedTuple):
    """One of the sums and means that a loss adds up. ``node`` is the autograd node that gives it."""

    node: Any
    items: ItemCount
    is_division: bool = False


def item_count(loss: Tensor) -> ItemCount | None:
    """The item count of a loss before its backward pass, or None if its graph shows nothing. This is no host sync."""
    found = reductions(loss.grad_fn)
    means = [each for each in found if not each.items.is_sum]
    if not means:
        return found[0].items if found else None
    # The others are most often penalties, on the weights or on all positions.
    main = min(means, key=lambda each: (each.items.counted is None, _kind(each.node) == "Mean"))
    count = main.items
    if main.is_division and count.counted is not None:  # `clamp(min=1)` gives a batch without items the divisor 1
        count = count._replace(counted=count.counted.where((count.counted > 1) | (loss.detach() != 0), 0))
    return count


def count_of_labels(labels: Tensor, ignore_index: int, class_weights: Tensor | None = None) -> ItemCount:
    """The item count of a cross entropy."""
    counts = is_counted(labels, ignore_index)
    weights = counts if class_weights is None else class_weights[(labels * counts).long()] * counts
    return ItemCount(labels.numel(), weights.sum(dtype=widest_float(labels.device)), class_weights is None)


def reductions(node: Any, is_summed: bool = False) -> list[Reduction]:
    """The reductions that an autograd node adds up, in the order of the code. ``is_summed``: a sum follows the node."""
    found: list[Reduction] = []
    waiting, seen = [node], {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        kind, inputs = _kind(node), [earlier for earlier, _ in node.next_functions if earlier is not None]
        if is_summed and len(inputs) > 1 and kind != "Stack":
            continue  # this leads into the model
        if NOTED in node.metadata:
            found += [Reduction(node, count) for count in [node.metadata[NOTED]] if count is not None]
        elif kind in _LINEAR or (kind == "Mul" and len(inputs) > 1):
            waiting += reversed(inputs)
        elif kind in _READERS:
            found += _READERS[kind](node, is_summed)
        elif saved_by(node, "reduction") in (_MEAN, _SUM):
            found.append(_of_loss_function(node))
    return found


def _kind(node: Any) -> str:
    return str(node.name().partition("Backward")[0])


def _first_input(node: Any) -> Any:
    return node.next_functions[0][0]


def _of_loss_function(node: Any) -> Reduction:
    shape = saved_by(node, "self").shape
    if saved_by(node, "reduction") == _SUM:
        return Reduction(node, ItemCount(math.prod(shape), is_sum=True))
    if not _kind(node).startswith("NllLoss"):
        return Reduction(node, ItemCount(math.prod(shape[:-1] if _kind(node) in _OVER_ROWS else shape)))
    count = count_of_labels(*(saved_by(node, name) for name in ("target", "ignore_index", "weight")))
    if not count.are_labels:
        _give_no_gradient_if_empty(node, count.total)
    return Reduction(node, count)


def _of_sum(node: Any, is_summed: bool) -> list[Reduction]:
    """A sum of means, as in ``errors.mean(0).sum()``, is a mean."""
    means = [each for each in reductions(_first_input(node), is_summed=True) if not each.items.is_sum]
    shape = saved_by(node, "self_sym_sizes")
    size = math.prod(saved_by(node, "self").shape if shape is None else shape)
    return means or [Reduction(node, ItemCount(size, is_sum=True))]


def _of_mean(node: Any, is_summed: bool) -> list[Reduction]:
    shape, axes = saved_by(node, "self_sym_sizes"), saved_by(node, "dim")
    if not shape:
        return reductions(_first_input(node))
    if _kind(_first_input(node)) == "Stack" and len(shape) == 1:
        return []  # of heads, or of samples
    axes = [axis % len(shape) for axis in axes] if axes else range(len(shape))
    if is_summed and 0 not in axes:
        return []
    return [Reduction(node, ItemCount(math.prod(shape[axis] for axis in axes)))]


def _of_product(node: Any, is_summed: bool) -> list[Reduction]:
    is_first = _first_input(node) is not None
    factor = python_number(saved_by(node, "other" if is_first else "self"))
    if type(factor) in (int, float) and factor == 0:
        return []  # such as the stand-in for the loss of a batch without targets
    found = reductions(node.next_functions[0 if is_first else 1][0], is_summed)
    if len(found) == 1 and found[0].items.is_sum and _is_one_over_size(factor, found[0]):
        return [Reduction(node, ItemCount(found[0].items.terms))]
    return found


def _is_one_over_size(factor: Any, total: Reduction) -> bool:
    """Whether a factor makes a mean of a sum. That of ``0.5 * errors.sum()`` does not, even for two errors."""
    if type(factor) is not float:
        return isinstance(factor, torch.SymFloat)
    sizes = [total.items.terms, *(saved_by(total.node, "self_sym_sizes") or ())[:1]]
    return any(type(size) is int and size > 2 and abs(factor) == 1 / size for size in sizes)


def _of_division(node: Any, is_summed: bool) -> list[Reduction]:
    found = reductions(_first_input(node), is_summed)
    divisor = saved_by(node, "other")
    number = python_number(divisor)
    if number is None and divisor.ndim:
        return [] if is_summed else found
    if type(number) in (int, float) and number == len(found) and not any(each.items.is_sum for each in found):
        return []  # the mean of some means: of heads, or of samples
    if is_summed and not found:
        found = [Reduction(node, ItemCount(1, is_sum=True))]
    if number is not None:
        return [_divided_by_number(node, each, number) for each in found]
    weight = divisor.detach().abs().to(widest_float(divisor.device))
    if found:
        _give_no_gradient_if_empty(node, weight)
    totals = [weight if each.items.is_sum else weight * each.items.total for each in found]
    return [Reduction(node, ItemCount(each.items.terms, total), True) for each, total in zip(found, totals)]


def _divided_by_number(node: Any, reduction: Reduction, number: Any) -> Reduction:
    if reduction.items.is_sum:
        return Reduction(node, ItemCount(abs(number)), True)
    if reduction.is_division and reduction.items.counted is None:  # as in `errors.sum() / 2 / len(errors)`
        return Reduction(node, ItemCount(reduction.items.terms * abs(number)), True)
    return reduction


def _give_no_gradient_if_empty(node: Any, total: Tensor) -> None:
    """A mean over no items has the gradient 0 / 0, which would spoil the whole update."""

    def mended(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else each.where(total > 0, 0) for each in gradients)

    node.register_hook(mended)


_READERS = {"Sum": _of_sum, "Nansum": _of_sum, "Mean": _of_mean, "Mul": _of_product, "Div": _of_division}
