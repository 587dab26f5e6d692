"""Reading from a loss's autograd graph what the loss is a mean over."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.utils.batches import is_counted
from torchpipe.utils.devices import widest_float
from torchpipe.utils.torch_private import are_same_elements, python_number, saved_by

NOTED = "torchpipe item count"  # the key, in an autograd node's `metadata`, of a count that is known already
FACTORS = "torchpipe factors"  # and that of the factors of what a sum adds up, where their product had no graph
_NONE, _MEAN, _SUM = range(3)  # torch's numbers for `reduction`
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Stack", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias"}
_PICKING = {"Slice", "Select"}
_OF_PENALTIES = {
    *(_LINEAR | _PICKING),
    *("Pow", "Abs", "Sqrt", "Exp", "Log", "Softmax", "Reciprocal", "Mul", "Div", "Cat"),
    *("Sum", "Mean", "Norm", "LinalgVectorNorm", "MseLoss"),
}
_OVER_ROWS = {"MultiMarginLoss", "MultilabelMarginLoss"}


class ItemCount(NamedTuple):
    """What a loss is a mean over.

    Attributes:
        terms: The number of items, going by shapes.
        counted: Their total weight, where some are ignored or weighted. It stays on its device.
        are_labels: ``counted`` is a number of labels.
        is_sum: The loss is no mean, but a sum over the batch.
        is_scaled: The loss is a sum with factors, which may make it look like a mean, or not, by chance. The earlier
            batches of an update then say whether it is one.
        divisor: One over the factor of a sum, or the 2 that halves it. It may hold a count, or be a constant.
        weights: For a sum of products, what ``_normalised_weights`` gives.
    """

    terms: float
    counted: Tensor | None = None
    are_labels: bool = False
    is_sum: bool = False
    is_scaled: bool = False
    divisor: float | Tensor | None = None
    weights: Tensor | None = None

    @property
    def total(self) -> Any:
        """The total weight: a number, or a tensor on the device."""
        return self.terms if self.counted is None else self.counted


class Reduction(NamedTuple):
    """One of the sums and means that a loss adds up.

    Attributes:
        node: The autograd node that gives it.
        is_half: It is a sum over 2, and nothing has that size.
        factor: The tensor by which a sum is multiplied.
        one_of: It is one of so many means that are averaged: of heads, or of samples.
    """

    node: Any
    items: ItemCount
    is_division: bool = False
    is_half: bool = False
    factor: Tensor | None = None
    one_of: int = 0


def is_scalar(value: Any) -> bool:
    """Whether ``value`` has the form of a loss."""
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()


def item_count(loss: Tensor, samples: int) -> ItemCount | None:
    """The item count of a loss before its backward pass, or None if its graph shows nothing. This is no host sync."""
    found = reductions(loss.grad_fn)
    if len(found) > 1:
        found = [each for each in found if not _is_penalty(each.node)] or found
        are_two_heads = len({each.items.terms for each in found if type(each.items.terms) is int}) == 1 and samples == 2
        found = [each for each in found if not each.one_of or each.one_of != samples or are_two_heads]
    elif found and (factor := found[0].factor) is not None:  # as in `errors.sum() * (1 / mask.sum())`
        divisor = (1 / factor.detach().abs().to(widest_float(factor.device))).nan_to_num(0, 0)
        return ItemCount(found[0].items.terms, divisor, divisor=divisor)
    means = [each for each in found if not (each.items.is_sum or (each.is_half and samples != 2))]
    if not means:
        if len(found) == 1 and (normalised := _normalised_weights(found[0].node)) is not None:
            return found[0].items._replace(is_scaled=True, weights=normalised)
        return found[0].items._replace(is_sum=True) if found else None
    # The others are most often penalties on all positions.
    main = min(means, key=lambda each: (each.items.counted is None, _kind(each.node) == "Mean"))
    count = main.items if all(each.items.is_scaled for each in means) else main.items._replace(divisor=None)
    if main.is_division and count.counted is not None:  # `clamp(min=1)` gives a batch without items the divisor 1
        count = count._replace(counted=count.counted.where((count.counted > 1) | (loss.detach().abs() > 0), 0))
    return count


def _normalised_weights(node: Any) -> Tensor | None:
    """For ``(errors * weights).sum()``: how many weights are not 0. It is negative unless they add up to 1."""
    if _kind(node) != "Sum" or NOTED in node.metadata:
        return None
    factors, shape = node.metadata.get(FACTORS, ()), _input_shape(node)
    if _kind(product := _first_input(node)) == "Mul":
        factors = [
            saved_by(product, name) for name, edge in zip(("self", "other"), product.next_functions) if not edge[0]
        ]
    factors = [each for each in factors if isinstance(each, Tensor) and each.is_floating_point()]
    counts = []
    for each in (each for each in factors if 0 < each.ndim == len(shape) and each.shape[0] == shape[0]):
        add_up = (each.sum(dtype=torch.float32) - 1).abs() < max(1e-4, torch.finfo(each.dtype).eps)
        counts.append(each.count_nonzero() * (2 * add_up - 1))
    return torch.stack(counts).max().to(widest_float(counts[0].device)) if counts else None


def _is_penalty(node: Any) -> bool:
    """Whether an autograd node gives a function of the weights alone."""
    waiting = [node]
    while waiting:
        if hasattr(node := waiting.pop(), "variable"):
            continue
        if _kind(node) not in _OF_PENALTIES:
            return False
        inputs = [earlier for earlier, _ in node.next_functions]
        other = saved_by(node, "other" if inputs[0] else "self")
        if None in inputs and (_kind(node) in ("Sub", "Cat") or (isinstance(other, Tensor) and other.ndim)):
            return False  # data may enter here
        waiting += filter(None, inputs)
    return True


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
            if kind in ("Add", "Mul", "Div"):  # as with learned weights for several losses
                of_data = [each for each in inputs if not _is_penalty(each)]
                waiting += of_data if len(of_data) == 1 else []
            continue  # anything else leads into the model
        if NOTED in node.metadata:
            found += [Reduction(node, count) for count in [node.metadata[NOTED]] if count is not None]
        elif kind in _LINEAR or (kind == "Mul" and len(inputs) > 1) or (is_summed and kind in _PICKING):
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
    is_sum, kind = saved_by(node, "reduction") == _SUM, _kind(node)
    if is_sum or not kind.startswith("NllLoss"):
        shape = saved_by(node, "self").shape
        return Reduction(node, ItemCount(math.prod(shape[:-1] if kind in _OVER_ROWS else shape), is_sum=is_sum))
    labels, weights, total = saved_by(node, "target"), saved_by(node, "weight"), saved_by(node, "total_weight")
    if type(total) is Tensor and total.itemsize >= 4 and labels.numel() <= 2**24:  # the kernel's own count is exact
        count = ItemCount(labels.numel(), total.to(widest_float(total.device)), weights is None)
    else:
        count = count_of_labels(labels, saved_by(node, "ignore_index"), weights)
    if not count.are_labels:
        _give_no_gradient_if_empty(node, count.total)
    return Reduction(node, count)


def _of_sum(node: Any, is_summed: bool) -> list[Reduction]:
    """A sum of means, as in ``errors.mean(0).sum()``, is a mean."""
    inner = reductions(_first_input(node), is_summed=True)
    means = [each for each in inner if not each.items.is_sum]
    divisor = inner[0].items.divisor if len(inner) == 1 else None
    return means or [Reduction(node, ItemCount(math.prod(_input_shape(node)), is_sum=True, divisor=divisor))]


def _input_shape(node: Any) -> Any:
    shape = saved_by(node, "self_sym_sizes")
    return getattr(saved_by(node, "self"), "shape", ()) if shape is None else shape


def _are_heads(found: list[Reduction]) -> bool:
    """Whether several losses have the same targets, which those of several samples do not."""
    targets = [saved_by(each.node, "target") for each in found]
    return len(found) > 1 and all(each is not None and are_same_elements(each, targets[0]) for each in targets)


def _of_mean(node: Any, is_summed: bool) -> list[Reduction]:
    shape, axes = saved_by(node, "self_sym_sizes"), saved_by(node, "dim")
    if not shape:
        return reductions(_first_input(node))
    if _kind(_first_input(node)) == "Stack" and len(shape) == 1:
        stacked = reductions(_first_input(node))
        return stacked if _are_heads(stacked) else []
    axes = [axis % len(shape) for axis in axes] if axes else range(len(shape))
    if is_summed and 0 not in axes:
        return []
    earlier = reductions(_first_input(node), is_summed=True)  # as in `errors.mean(0).mean()`
    rows = next((each.items.terms for each in earlier if _kind(each.node) == "Mean"), 1)
    return [Reduction(node, ItemCount(rows * math.prod(shape[axis] for axis in axes)))]


def _of_product(node: Any, is_summed: bool) -> list[Reduction]:
    is_first = _first_input(node) is not None
    factor = python_number(saved := saved_by(node, "other" if is_first else "self"))
    if type(factor) in (int, float) and factor == 0:
        return []  # such as the stand-in for the loss of a batch without targets
    found = reductions(node.next_functions[0 if is_first else 1][0], is_summed)
    if is_summed and not found and factor is not None:  # as in `(errors * (1 / n)).sum()`
        found = [Reduction(node, ItemCount(1, is_sum=True))]
    if len(found) > 1 and all(each.items.is_sum for each in found) and (factor is not None or not saved.ndim):
        scale = saved.detach().to(widest_float(saved.device)) if factor is None else factor
        return [each._replace(items=_times(each.items, scale)) for each in found]
    if len(found) != 1 or found[0].is_division or not (found[0].items.is_sum or found[0].items.divisor is not None):
        return found
    (total,), count = found, found[0].items
    if factor is None:
        return [total._replace(factor=saved)] if count.is_sum and not saved.ndim else found
    scaled = _times(count, factor)
    if not count.is_sum or (size := _size_under(factor, total)) is None:
        return [total._replace(items=scaled)]
    return [Reduction(node, ItemCount(size, is_scaled=True, divisor=scaled.divisor))]


def _times(count: ItemCount, factor: Any) -> ItemCount:
    return count._replace(is_scaled=True, divisor=(1 if count.divisor is None else count.divisor) / abs(factor))


def _sizes(total: Reduction) -> list[Any]:
    """The numbers of rows and of terms in a sum."""
    return [*_input_shape(total.node)[:1], total.items.terms]


def _size_under(factor: Any, total: Reduction) -> Any:
    """The n of a factor ``1 / n`` or ``1 / (2 * n)`` that makes a mean of a sum. None unless n is over 2."""
    if type(factor) is not float:
        return total.items.terms if isinstance(factor, torch.SymFloat) else None
    sizes = [size for size in _sizes(total) if type(size) is int and size > 2]
    return next((size for size in sizes if abs(factor) in (1 / size, 0.5 / size)), None)


def _of_division(node: Any, is_summed: bool) -> list[Reduction]:
    found = reductions(_first_input(node), is_summed)
    divisor = saved_by(node, "other")
    number = python_number(divisor)
    if number is None and divisor.ndim:
        return [] if is_summed else found
    if number is not None and _are_heads(found) and not any(each.items.is_sum for each in found):
        return found
    if type(number) in (int, float) and number == len(found) and not any(each.items.is_sum for each in found):
        return [each._replace(one_of=number) for each in found] if number > 1 else []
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
        is_two = [type(each) in (int, float) and each == 2 for each in (number, *_sizes(reduction))]
        is_half = is_two[0] and not any(is_two[1:])
        count = ItemCount(abs(number), is_scaled=is_two[0], divisor=2 if is_half else None)
        return Reduction(node, count, True, is_half)
    if reduction.is_division and reduction.items.counted is None:  # as in `errors.sum() / 2 / len(errors)`
        return Reduction(node, ItemCount(reduction.items.terms * abs(number)), True)
    return reduction


def _give_no_gradient_if_empty(node: Any, total: Tensor) -> None:
    """A mean over no items has the gradient 0 / 0, which would spoil the whole update."""

    def mended(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else each.where(total > 0, 0) for each in gradients)

    node.register_hook(mended)


_READERS = {"Sum": _of_sum, "Nansum": _of_sum, "Mean": _of_mean, "Mul": _of_product, "Div": _of_division}
