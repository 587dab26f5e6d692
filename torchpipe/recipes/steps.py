"""The Steps that recipes use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchpipe.base.batches import why_no_targets
from torchpipe.base.errors import PipelineError
from torchpipe.base.nested import tensors
from torchpipe.losses import Auxiliary, Distillation, Weighted
from torchpipe.losses.combined import added
from torchpipe.models.calling import batch_arguments, logits_of
from torchpipe.steps import Step, check_predictions


class Scored(NamedTuple):
    loss: Any
    predictions: Any
    targets: Any
    losses: Mapping[str, Any]
    metrics: Mapping[str, Any]


def _scored(loss: Any, predictions: Any, targets: Any, metrics: Mapping[str, Any] | None = None) -> Scored:
    if isinstance(loss, Mapping):
        return Scored(added(loss.values()), predictions, targets, loss, metrics or {})
    return Scored(loss, predictions, targets, {}, metrics or {})


class Supervised(Step):
    """The Step of :func:`recipe`. It gives ``(loss, predictions, targets, losses, metrics)``.

    It reads a batch as :class:`torchpipe.Step` does, and differs in three ways. A criterion is used even on a model
    that has a loss of its own. The parts of a loss are kept in ``losses``, whether they come from a
    :class:`~torchpipe.losses.Weighted`, a :class:`~torchpipe.losses.Distillation` or a criterion that returns a
    mapping, which is summed. And :class:`~torchpipe.losses.Auxiliary` gets all heads, while ``predictions`` is the
    main one.
    """

    def forward(self, module: Any, sample: Any) -> Scored:  # type: ignore[override]
        if self.criterion is None:
            return _scored(*super().forward(module, sample))
        targets = self._targets(sample)
        args, kwargs = batch_arguments(sample)
        output, criterion = module(*args, **kwargs), self.criterion
        if isinstance(criterion, Auxiliary):
            return _scored(criterion(output, targets), tensors(output)[0], targets)
        predictions = logits_of(output)
        if isinstance(criterion, (Weighted, Distillation)):
            parts = criterion.parts(predictions, targets)
            return Scored(criterion.total(parts), predictions, targets, parts, {})
        check_predictions(criterion, predictions)
        return _scored(criterion(predictions, targets), predictions, targets)

    def _targets(self, sample: Any) -> Any:
        is_sequence = isinstance(sample, (tuple, list))
        if is_sequence and len(sample) == 2:
            return sample[1]
        if isinstance(sample, Mapping) and "labels" in sample:
            return sample["labels"]
        if isinstance(self.criterion, Distillation) and not (is_sequence and len(sample) > 2):
            return None
        if isinstance(sample, Mapping):
            raise PipelineError("The criterion needs targets.", why_no_targets(sample))
        raise PipelineError(
            'The criterion needs a batch (inputs, targets) or a mapping with "labels", and this one is a '
            f"{type(sample).__name__}{f' of {len(sample)}' if is_sequence else ''}. Give tensors as one "
            "tuple, as in tp.fit(module, (x, y)). To reconstruct the inputs, pass step=tp.recipes.Autoencoder; "
            "for anything else, step=lambda module, sample: (loss, predictions, targets)."
        )


class Autoencoder(Supervised):
    """A :class:`Supervised` step whose targets are its inputs. Labels in the batch are passed over."""

    def forward(self, module: Any, sample: Any) -> Scored:  # type: ignore[override]
        args, _ = batch_arguments(sample)
        if not args:
            raise PipelineError("Autoencoder takes a batch of inputs, or (inputs, labels), and not a mapping.")
        return super().forward(module, (args[0], args[0]))


class SelfScoring(Step):
    """The Step for a model whose forward returns ``(output, loss, metrics)``, as in tez.

    A mapping batch goes to ``module(**batch)`` and a tuple to ``module(*batch)``. It gives what :class:`Supervised`
    gives. ``loss`` may be a mapping, which is summed, and ``metrics`` maps names to the batch's means. The targets are
    the batch's ``targets`` or ``labels``, or a tuple's last part.
    """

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
