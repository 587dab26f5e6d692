"""How a model's own loss uses its labels: which of them it ignores, and whether it shifts them."""

import contextlib
import inspect
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchpipe.core.item_counts import ItemCount, count_of_labels, reductions
from torchpipe.core.reduction_watch import ReductionWatch
from torchpipe.utils import rng_state
from torchpipe.utils.batches import IGNORED
from torchpipe.utils.devices import named_roots
from torchpipe.utils.modules import evaluating, unwrap
from torchpipe.utils.torch_private import saved_by

_PROBE = [[0, 1, 1, 0, 1, 0, 0, 1]]  # labels that any model has, and that differ from themselves shifted


class LabelUse(NamedTuple):
    """What a loss has shown.

    Attributes:
        shifts: It compares each position's logits with the next position's label.
        is_over_labels: It is a cross entropy over the labels that count.
    """

    shifts: bool = False
    is_over_labels: bool = False
    ignore_index: int = IGNORED

    def item_count(self, labels: Tensor, batch: Any) -> ItemCount:
        if isinstance(batch, Mapping) and batch.get("shift_labels") is not None:
            return count_of_labels(batch["shift_labels"], self.ignore_index)
        return count_of_labels(labels[..., 1:] if self.shifts else labels, self.ignore_index)


def has_class_indices(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not (targets.is_floating_point() or targets.dtype is torch.bool)


def label_use(loss: Tensor, logits: Any, labels: Tensor) -> LabelUse | None:
    """What one loss shows, by its autograd graph or else by its value. None if nothing. This is a host sync."""
    if loss.is_meta:
        return None
    for reduction in reductions(loss.grad_fn):
        targets, ignored = (saved_by(reduction.node, name) for name in ("target", "ignore_index"))
        if reduction.items.are_labels and targets is not None:  # a compiled graph notes its count, and saves no labels
            used, own = targets[targets != ignored], labels.to(targets)
            plain = torch.equal(used, own[own != ignored])
            shifted = own.ndim > 1 and torch.equal(used, own[..., 1:][own[..., 1:] != ignored])
            if plain and shifted:  # the first position is ignored, so only the order of all positions tells
                plain = targets.numel() == own.numel() and torch.equal(targets.flatten(), own.flatten())
            if plain or shifted:
                return LabelUse(not plain, True, ignored)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape or logits.shape[-1] == 1:
        return None
    with torch.no_grad():
        errors = [_distance_from_cross_entropy(loss, logits, labels)]
        errors += [_distance_from_cross_entropy(loss, logits[..., :-1, :], labels[..., 1:])] if labels.ndim > 1 else []
    tolerance = max(1e-5, 2 * torch.finfo(loss.dtype).eps, 2 * torch.finfo(logits.dtype).eps)
    if min(errors) <= tolerance and errors.count(min(errors)) == 1:
        return LabelUse(errors[0] != min(errors), True)
    return None


def _distance_from_cross_entropy(loss: Tensor, logits: Tensor, labels: Tensor) -> float:
    labels = labels.long().to(logits.device)
    labels = labels.where((labels >= 0) & (labels < logits.shape[-1]), IGNORED)
    if labels.ndim == 1:
        logits, labels = logits[None], labels[None]
    # Row by row, since a language model's logits may be its largest tensor.
    rows = (row.flatten(0, -2).to(torch.promote_types(row.dtype, torch.float32)) for row in logits)
    total = sum(functional.cross_entropy(row, wanted.flatten(), reduction="sum") for row, wanted in zip(rows, labels))
    return float((total / (labels != IGNORED).sum() / loss - 1).abs().nan_to_num(torch.inf))


def hugging_face_model(module: Any) -> nn.Module | None:
    """The outermost Hugging Face model in a module, or in a tuple or mapping of them."""
    for root in named_roots(module).values():
        for part in root.modules():
            if any(base.__name__ == "PreTrainedModel" for base in type(part).__mro__):
                return part
    return None


def probed_label_use(module: Any, device: torch.device) -> LabelUse | None:
    """Give a Hugging Face model a few tokens, to see how its loss uses labels, even where a criterion replaces it."""
    model: Any = hugging_face_model(module)
    if model is None:
        return None
    unknown = LabelUse(ignore_index=getattr(model.config, "semantic_loss_ignore_index", IGNORED))
    takes_tokens = {"input_ids", "labels"} <= inspect.signature(type(model).forward).parameters.keys()
    if not takes_tokens or getattr(model.config, "is_encoder_decoder", False):
        return unknown
    is_sharded_outside = isinstance(module, nn.Module) and hasattr(module, "unshard")
    model = unwrap(module) if is_sharded_outside else model
    tokens, watch = torch.tensor(_PROBE, device=device), ReductionWatch()
    with (
        rng_state.preserved(),
        evaluating([model]),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(Exception),  # it needs more inputs than tokens
    ):
        # With labels, a classifier of whole texts would take them for its `problem_type`.
        if model(input_ids=tokens + 4).logits.ndim == 3:
            with watch:
                output = model(input_ids=tokens + 4, labels=tokens)
            return label_use(watch.twin_of(output.loss), output.logits, tokens) or unknown
    return unknown


class UnknownCountWatch:
    """Watches the first batches of a pass for a loss that is weighted by samples, and might be a mean over labels."""

    BATCHES = 64

    def __init__(self) -> None:
        self.is_watching = True
        self._has_warned = False
        self._seen: dict[int, tuple[ItemCount | None, float]] = {}

    def note(self, batch: int, count: ItemCount | None, size: float) -> None:
        if size:
            self._seen[batch] = count, size
            self.is_watching = len(self._seen) < self.BATCHES

    def end_pass(self) -> bool:
        """Whether weighting by labels would have differed from weighting by samples. It returns True only once."""
        seen = [
            (count.counted, count.terms, size)
            for count, size in self._seen.values()
            if count is not None and count.counted is not None and not count.counted.is_meta
        ]
        self._seen = {}
        if len(seen) < 2:
            self.is_watching = not self._has_warned
            return False
        on_device, terms, sizes = zip(*seen)
        counted = torch.stack(on_device).tolist()
        per_sample = [count / size for count, size in zip(counted, sizes)]
        self._has_warned = counted != list(terms) and max(per_sample) > 1.001 * min(per_sample)
        self.is_watching = not self._has_warned
        return self._has_warned
