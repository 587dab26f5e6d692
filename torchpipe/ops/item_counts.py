"""What a Step's loss is a mean over, and which of its labels count."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchpipe.core.loss_path import ItemCount
from torchpipe.utils.batches import IGNORED, are_tokens
from torchpipe.utils.devices import named_roots, widest_float

_BY_TARGET = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)
_BY_ELEMENT = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.PoissonNLLLoss),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits, functional.poisson_nll_loss),
)
# Of Hugging Face's causal models, these take labels that are shifted already, as do the decoders of BART's family.
_NOT_SHIFTING = ("XLNetLMHeadModel", "XLMWithLMHeadModel", "FlaubertWithLMHeadModel", "TrOCRForCausalLM")


class Criterion:
    """Inspects a criterion: a module, a function, or a ``functools.partial`` of one."""

    def __init__(self, criterion: Any) -> None:
        # A loss of tp.losses may declare that it is a mean over the same items as another criterion.
        while (inner := getattr(criterion, "__weighs_like__", None)) is not None and not isinstance(inner, type):
            criterion = inner
        self._given = criterion
        kind = criterion.func if isinstance(criterion, functools.partial) else criterion
        if isinstance(kind, nn.Module):
            # A subclass that only changes the defaults is its base.
            kind = inner or next(base for base in type(kind).__mro__ if "forward" in vars(base))
        self.kind = kind
        self.is_by_target = any(kind is known for known in _BY_TARGET)
        self.is_by_element = any(kind is known for known in _BY_ELEMENT)

    def option(self, name: str, default: Any) -> Any:
        if isinstance(self._given, functools.partial):
            return self._given.keywords.get(name, default)
        return getattr(self._given, name, default)

    @property
    def ignore_index(self) -> int:
        index = self.option("ignore_index", IGNORED)
        return index if isinstance(index, int) else IGNORED

    def item_count(self, predictions: Any, targets: Any) -> ItemCount | None:
        """None unless the criterion is a mean whose terms can be counted."""
        if self.option("reduction", "mean") != "mean" or not isinstance(targets, Tensor):
            return None
        if self.is_by_element and isinstance(predictions, Tensor):
            return ItemCount(max(predictions.numel(), targets.numel()))
        if not self.is_by_target:
            return None
        if targets.is_floating_point():  # class probabilities
            return ItemCount(targets.numel() // targets.shape[targets.ndim > 1])
        class_weights = self.option("weight", None)
        if class_weights is None:
            return labels_that_count(targets, self.ignore_index)
        counts = is_counted(targets, self.ignore_index)
        counted = (class_weights[(targets * counts).long()] * counts).sum(dtype=widest_float(targets.device))
        if isinstance(predictions, Tensor) and predictions.grad_fn is not None:
            # Targets that all have weight 0 give the gradient 0 / 0, which would spoil the whole update.
            predictions.register_hook(lambda gradient: gradient if gradient is None else gradient.where(counted > 0, 0))
        return ItemCount(targets.numel(), counted)


class OwnLoss:
    """Inspects a model that takes ``labels`` and returns its own loss.

    Attributes:
        shifts: Whether it compares each position's logits with the next position's label. None until that is known.
    """

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module) if isinstance(module, nn.Module) else lambda: module
        model = hugging_face_model(module)
        self.is_known = model is not None
        self.is_causal = is_causal(model)
        self.shifts: bool | None = None
        self.ignore_index = int(getattr(getattr(model, "config", None), "semantic_loss_ignore_index", IGNORED))

    def item_count(self, loss: Tensor, logits: Any, labels: Any, batch: Any) -> ItemCount | None:
        """None unless the loss is a mean over labels that can be counted."""
        if not (isinstance(logits, Tensor) and has_class_indices(labels)):
            return None
        if self.is_known and isinstance(batch, Mapping) and batch.get("shift_labels") is not None:
            return labels_that_count(batch["shift_labels"], IGNORED)
        if logits.shape[:-1] == labels.shape:
            self.look_at(loss, logits, labels)
            return labels_that_count(labels[..., 1:] if self.shifts else labels, IGNORED) if self.is_known else None
        # Logits at a lower resolution than their masks, or for prompt tuning's virtual tokens too.
        counts_each = self.ignore_index != IGNORED or self.is_causal
        return labels_that_count(labels, self.ignore_index) if counts_each else None

    def look_at(self, loss: Any, logits: Tensor, labels: Tensor) -> None:
        """Find out from the first loss whether the model shifts the labels. This is one host sync per run."""
        if self.shifts is not None:
            return
        self.shifts = labels.ndim > 1 and self.is_causal
        if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.is_meta or logits.shape[-1] == 1:
            return
        with torch.no_grad():
            plain = _is_cross_entropy(loss, logits, labels)
            shifted = labels.ndim > 1 and _is_cross_entropy(loss, logits[..., :-1, :], labels[..., 1:])
        if plain != shifted:
            self.shifts = shifted
            self.is_known = True


def _is_cross_entropy(loss: Tensor, logits: Tensor, labels: Tensor) -> bool:
    labels = labels.long().to(logits.device)
    labels = labels.where((labels >= 0) & (labels < logits.shape[-1]), IGNORED)
    if labels.ndim == 1:
        logits, labels = logits[None], labels[None]
    # CUDA's autocast rounds the log-probabilities to 16 bits, and the CPU's does not.
    for dtype in {torch.promote_types(logits.dtype, torch.float32), logits.dtype}:
        # Row by row, since a language model's logits may be its largest tensor.
        rows = (row.flatten(0, -2).log_softmax(-1, dtype=dtype).float() for row in logits)
        total = sum(functional.nll_loss(row, wanted.flatten(), reduction="sum") for row, wanted in zip(rows, labels))
        if (total / (labels != IGNORED).sum() - loss).abs() <= 1e-5 * loss.abs():
            return True
    return False


def hugging_face_model(module: Any) -> nn.Module | None:
    """The outermost Hugging Face model in a module, or in a tuple or mapping of them."""
    for root in named_roots(module).values():
        for part in root.modules():
            if "PreTrainedModel" in _class_names(part):
                return part
    return None


def is_causal(module: Any) -> bool:
    """Whether a module holds a Hugging Face model whose logits predict the next label, going by its class."""
    model = hugging_face_model(module)
    names, config = _class_names(model), getattr(model, "config", None)
    has_head = any(name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in names)
    is_decoder_half = hasattr(config, "decoder_layers") or getattr(config, "is_encoder_decoder", False)
    return has_head and not is_decoder_half and not any(name in _NOT_SHIFTING for name in names)


def _class_names(value: Any) -> list[str]:
    return [base.__name__ for base in type(value).__mro__]


def has_class_indices(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not (targets.is_floating_point() or targets.dtype is torch.bool)


def is_counted(labels: Tensor, ignore_index: int) -> Tensor:
    """Where labels are not ``ignore_index``. An unsigned type would wrap a negative one round."""
    return (labels if labels.is_signed() else labels.long()) != ignore_index


def labels_that_count(labels: Tensor, ignore_index: int) -> ItemCount:
    counted = is_counted(labels, ignore_index).sum(dtype=widest_float(labels.device))
    return ItemCount(labels.numel(), counted, are_tokens(labels) and not labels.is_meta)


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
