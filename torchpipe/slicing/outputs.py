"""Joining the outputs of slices into that of the whole batch. A comparison of the two shows how each part joins."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpipe.core.item_counts import ItemCount
from torchpipe.utils.nested import parts_of, rebuild

Path = tuple[Any, ...]
Rule = str | int  # an int is the axis along which the slices' values follow each other
BY_COUNT, BY_SAMPLES, SUM, SAME = "by count", "by samples", "sum", "same"


class Scalar(NamedTuple):
    """A scalar in a slice's output, with its item count."""

    value: Tensor
    items: ItemCount | None


class Terms(NamedTuple):
    """A scalar that adds several reductions up, each over its own items. ``rest`` is what they leave of it."""

    whole: Scalar
    terms: tuple[Scalar, ...]
    rest: Scalar


class Logged(NamedTuple):
    """A value that a slice has logged, with its own item count and with that of the slice's loss."""

    value: Any
    items: ItemCount | None
    samples: int
    loss_items: ItemCount | None


class CannotJoin(Exception):
    """The slices' values at a path do not give the whole batch's."""

    def __init__(self, path: Path) -> None:
        super().__init__("the Step's output" + "".join(f"[{key!r}]" for key in path))


class Joiner:
    """Joins outputs whose scalars are Scalars or Terms.

    Attributes:
        has_terms: Some scalar has several terms that depend on the batch.
    """

    def __init__(self) -> None:
        self._rules: dict[Path, Rule] = {}
        self.has_terms = False

    def learn(self, whole: Any, parts: Sequence[Any], sizes: Sequence[int], tolerance: float, path: Path = ()) -> None:
        """Find the rule for each value. With an infinite ``tolerance``, only the shapes are compared."""
        if isinstance(whole, Terms) and _have_same_terms([whole, *parts]):
            for index, term in enumerate(whole.terms):
                self.learn(term, [part.terms[index] for part in parts], sizes, tolerance, (*path, "term", index))
            varying = [
                rule for rule in (self._rules[*path, "term", i] for i in range(len(whole.terms))) if rule != SAME
            ]
            self.has_terms |= len(varying) > 1 or varying == [SUM]  # slices would repeat a sum's penalty
            if not _is_close(self.join(parts, sizes, lambda *_: None, path), whole.whole.value, tolerance):
                raise CannotJoin(path)
            return
        whole, parts = _without_terms(whole), list(map(_without_terms, parts))
        if (value := _tensor_in(whole)) is not None and all(_tensor_in(part) is not None for part in parts):
            for rule in _candidates(whole, parts):
                if _is_close(_joined(rule, parts, sizes), value, tolerance):
                    are_added = rule == BY_COUNT and any(weight_of(rule, part, 1) is None for part in parts)
                    self._rules[path] = SUM if are_added else rule
                    return
            raise CannotJoin(path)
        own, theirs = parts_of(whole), [parts_of(part) or {} for part in parts]
        if own is None:
            if not all(part is whole or (type(part) is str and part == whole) for part in parts):
                raise CannotJoin(path)
        elif all(each.keys() == own.keys() for each in theirs):
            for key, value in own.items():
                self.learn(value, [each[key] for each in theirs], sizes, tolerance, (*path, key))
        elif isinstance(whole, (list, tuple)) and len(own) == sum(map(len, theirs)):
            self._rules[path] = 0
        else:
            raise CannotJoin(path)

    def rule(self, path: Path, first: Any) -> Rule:
        if path in self._rules:
            return self._rules[path]
        return BY_COUNT if isinstance(first, Scalar) else 0 if getattr(first, "ndim", 0) else SUM

    def join(self, parts: Sequence[Any], sizes: Sequence[int], note: Callable[..., None], path: Path = ()) -> Any:
        """The whole batch's output. ``note`` gets each scalar with its item count."""
        first = parts[0]
        if isinstance(first, Terms) and _have_same_terms(parts):
            total = _joined(BY_COUNT, [part.rest for part in parts], sizes).nan_to_num(0)
            for index in range(len(first.terms)):
                terms = [part.terms[index] for part in parts]
                total = total + _joined(self.rule((*path, "term", index), terms[0]), terms, sizes)
            note(total, _total_count([part.whole.items for part in parts]))
            return total
        parts = list(map(_without_terms, parts))
        if _tensor_in(first := parts[0]) is not None:
            joined = _joined(self.rule(path, first), parts, sizes)
            if isinstance(first, Scalar):
                count = _total_count([part.items for part in parts])
                if count is not None and len(parts) > 1 and self._rules.get(path) in (SUM, BY_SAMPLES):
                    is_sum = self._rules[path] == SUM
                    count = ItemCount(sum(sizes), is_sum=is_sum, divisor=None if is_sum else count.divisor)
                note(joined, count)
            return joined if isinstance(first, (Tensor, Scalar)) else type(first)(joined.item())
        if (own := parts_of(first)) is None:
            return first
        if isinstance(first, (list, tuple)) and self._rules.get(path) == 0:
            return type(first)(unwrapped(item) for part in parts for item in part)
        theirs = [parts_of(part) or {} for part in parts]
        if any(each.keys() != own.keys() for each in theirs):
            raise CannotJoin(path)
        return rebuild(first, [self.join([each[key] for each in theirs], sizes, note, (*path, key)) for key in own])


def unwrapped(output: Any) -> Any:
    """A slice's output, with plain tensors for its scalars."""
    if isinstance(output := _without_terms(output), Scalar):
        return output.value
    parts = parts_of(output)
    return output if parts is None else rebuild(output, list(map(unwrapped, parts.values())))


def weight_of(rule: Rule, scalar: Any, size: int) -> Any:
    """A slice's weight in a mean, as a number or a tensor. None if the slices' values are summed."""
    items = scalar.items if rule == BY_COUNT and isinstance(scalar, Scalar) else None
    if rule == SUM or (items is not None and items.is_sum):
        return None
    return size if items is None else items.total


def log_joinings(logged: Sequence[Logged]) -> Iterator[Any]:
    """Each way to make one value of what the slices have logged under one name, the likeliest first."""
    values: list[Any] = [_tensor_in(each.value) for each in logged]
    if len(values) == 1 or any(each is None or each.ndim for each in values):
        yield logged[0].value
        return
    sizes = [each.samples for each in logged]
    yield _joined(BY_COUNT, [Scalar(value, each.items) for value, each in zip(values, logged)], sizes)
    yield _joined(BY_COUNT, [Scalar(value, each.loss_items) for value, each in zip(values, logged)], sizes)
    yield from (reduce(torch.stack(values)) for reduce in (torch.sum, torch.max, torch.min))


def log_rule(whole: Logged, parts: Sequence[Logged], tolerance: float) -> int | None:
    """The index of the first of ``log_joinings`` that gives the whole batch's value, or None."""
    if (value := _tensor_in(whole.value)) is None or value.ndim:
        return 0
    joinings = enumerate(map(_tensor_in, log_joinings(parts)))
    return next((index for index, each in joinings if each is not None and _is_close(each, value, tolerance)), None)


def _joined(rule: Rule, parts: Sequence[Any], sizes: Sequence[int]) -> Tensor:
    values: list[Any] = list(map(_tensor_in, parts))
    if len(values) == 1:
        return values[0]  # type: ignore[no-any-return]
    if isinstance(rule, int):
        return torch.cat(values, rule)
    if rule == SAME and not values[0].is_floating_point():
        return values[0]  # type: ignore[no-any-return]
    weights = [weight_of(rule, part, size) for part, size in zip(parts, sizes)]
    if any(weight is None for weight in weights):
        return functools.reduce(operator.add, values)  # type: ignore[no-any-return]
    dtype = values[0].dtype if values[0].is_floating_point() else torch.float64
    wide = torch.promote_types(dtype, torch.float32)
    shares = torch.stack([_filled(weight, values[0].device, wide) for weight in weights])
    stacked = torch.stack(values).to(wide).movedim(0, -1)
    return (stacked.where(shares > 0, 0) * (shares / shares.sum())).sum(-1).to(dtype)  # a mean over no items is NaN


def _filled(number: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    return (
        number.to(device, dtype) if isinstance(number, Tensor) else torch.full((), number, dtype=dtype, device=device)
    )


def _candidates(whole: Any, parts: Sequence[Any]) -> Iterator[Rule]:
    """The rules that fit the shapes, the likeliest first."""
    value: Any = _tensor_in(whole)
    values: list[Any] = list(map(_tensor_in, parts))
    if all(each.shape == value.shape for each in values):
        if value.any() and all(torch.equal(each, value) for each in values) and not _is_proportional(whole, parts):
            yield SAME
        yield from (BY_COUNT, BY_SAMPLES, SUM) if value.is_floating_point() else (SUM, SAME)
    for axis in range(value.ndim):
        others = {(each.shape[:axis], each.shape[axis + 1 :]) for each in (value, *values)}
        if len(others) == 1 and sum(each.shape[axis] for each in values) == value.shape[axis]:
            yield axis


def _is_proportional(whole: Any, parts: Sequence[Any]) -> bool:
    """Whether a scalar is over the batch's items, even if its value happens to be the same, as for blank logits."""
    if not isinstance(whole, Scalar) or whole.items is None or parts[0].items is None:
        return False
    return bool(whole.items.terms != parts[0].items.terms)


def _tensor_in(value: Any) -> Tensor | None:
    if isinstance(value, Scalar):
        return value.value
    if type(value) in (int, float):
        return torch.tensor(value, dtype=torch.int64 if type(value) is int else torch.float64, device="cpu")
    return value if isinstance(value, Tensor) else None


def _without_terms(value: Any) -> Any:
    return value.whole if isinstance(value, Terms) else value


def _have_same_terms(values: Sequence[Any]) -> bool:
    return all(isinstance(each, Terms) and len(each.terms) == len(values[0].terms) for each in values)


def _total_count(counts: Sequence[ItemCount | None]) -> ItemCount | None:
    known = [count for count in counts if count is not None]
    if len(known) < len(counts):
        return None
    counted: Any = None if all(count.counted is None for count in known) else sum(count.total for count in known)
    divisors: list[Any] = [count.divisor for count in known]
    divisor = None if any(each is None for each in divisors) else sum(divisors)
    return known[0]._replace(terms=sum(count.terms for count in known), counted=counted, divisor=divisor)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Rounding may change any row of a tensor that is no float, such as an argmax."""
    if tolerance == torch.inf or not expected.numel() or (expected.ndim and not expected.is_floating_point()):
        return True
    if expected.is_floating_point():
        tolerance = max(tolerance, 4 * torch.finfo(expected.dtype).eps)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual.double(), expected.double(), 0, tolerance * scale + 1e-12, equal_nan=True)
