"""The Steps that fit, evaluate and predict can use."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from torchpipe.losses import Distillation, Weighted
from torchpipe.losses.combined import sum_terms
from torchpipe.ops.steps import Step, default_forward, watched
from torchpipe.utils.batches import why_no_targets
from torchpipe.utils.errors import PipelineError


class Scored(NamedTuple):
    """The output of the Steps in this file. ``losses`` holds the named terms of the loss."""

    loss: Any
    predictions: Any
    targets: Any
    losses: Mapping[str, Any]
    metrics: Mapping[str, Any]


def _scored(loss: Any, predictions: Any, targets: Any, metrics: Mapping[str, Any] | None = None) -> Scored:
    if isinstance(loss, Mapping):
        return Scored(sum_terms(loss.values()), predictions, targets, loss, metrics or {})
    return Scored(loss, predictions, targets, {}, metrics or {})


class Supervised(Step):
    """The default Step of :func:`recipe`. It returns ``(loss, predictions, targets, losses, metrics)``.

    It works like :class:`torchpipe.Step`, and also keeps the named terms of the loss in ``losses``. The terms come from
    :class:`~torchpipe.losses.Weighted`, :class:`~torchpipe.losses.Distillation`, or a criterion that returns a
    mapping, whose values are summed.
    """

    traits = Step.traits

    def forward(self, module: Any, sample: Any) -> Scored:  # type: ignore[override]
        criterion = self.criterion
        has_parts = isinstance(criterion, (Weighted, Distillation))
        compute_loss = criterion.parts if has_parts else criterion
        loss, predictions, targets = default_forward(module, sample, criterion, compute_loss)
        if loss is None and targets is None and criterion is not None:
            raise _no_targets_error(sample)
        if has_parts:
            return Scored(watched(criterion, criterion.total, loss), predictions, targets, loss, {})
        if isinstance(loss, Mapping):
            return cast(Scored, watched(None, _scored, loss, predictions, targets))
        return _scored(loss, predictions, targets)


def _no_targets_error(sample: Any) -> PipelineError:
    if isinstance(sample, Mapping):
        return PipelineError("The criterion needs targets.", why_no_targets(sample))
    length = f" of {len(sample)}" if isinstance(sample, (tuple, list)) else ""
    return PipelineError(
        f'The criterion needs a batch (inputs, targets) or a mapping with "labels", and this batch is a '
        f"{type(sample).__name__}{length}.",
        "Give tensors as one tuple, as in tp.fit(module, (x, y)). To reconstruct the inputs, pass "
        "step=tp.recipes.Autoencoder; for anything else, step=lambda module, sample: (loss, predictions, targets).",
    )


class Autoencoder(Supervised):
    """A :class:`Supervised` step whose targets are its inputs. Labels in the batch are ignored."""

    traits = Step.traits

    def forward(self, module: Any, sample: Any) -> Scored:  # type: ignore[override]
        if isinstance(sample, Mapping):
            raise PipelineError("Autoencoder takes a batch of inputs, or (inputs, labels), and not a mapping.")
        inputs = sample[0] if isinstance(sample, (tuple, list)) else sample
        return super().forward(module, (inputs, inputs))


class SelfScoring(Step):
    """The Step for a model whose forward returns ``(output, loss, metrics)``, as in tez.

    It calls ``module(**batch)`` for a mapping and ``module(*batch)`` for a tuple, and returns the same fields as
    :class:`Supervised`. ``loss`` may be a mapping, whose values are summed. ``metrics`` maps names to batch means.
    The targets are the batch's ``targets`` or ``labels``, or the last element of a tuple.
    """

    traits = Step.traits

    def forward(self, module: Any, sample: Any) -> Scored:  # type: ignore[override]
        if self.criterion is not None:
            raise PipelineError("SelfScoring takes the loss from the model. Leave the criterion out.")
        if isinstance(sample, Mapping):
            returned, targets = module(**sample), sample.get("targets", sample.get("labels"))
        else:
            parts = sample if isinstance(sample, (tuple, list)) else (sample,)
            returned, targets = module(*parts), parts[-1] if len(parts) > 1 else None
        if not isinstance(returned, (tuple, list)) or len(returned) != 3:
            raise PipelineError("SelfScoring needs a model whose forward returns (output, loss, metrics).")
        output, loss, metrics = returned
        return _scored(loss, output, targets, metrics)
