"""Step: the operator that runs the model."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from torchpipe.core.accumulation import ItemCount
from torchpipe.core.context import running_scope
from torchpipe.core.directions import Directions
from torchpipe.core.node import SKIP, Node, StepNode
from torchpipe.core.operation import Operation
from torchpipe.core.process_group import Call
from torchpipe.ops.criteria import Scores, are_token_logits, call_criterion, call_module, field_of, scores_of
from torchpipe.ops.item_counts import Criterion, OwnLoss, Unsure, has_class_indices, labels_that_count
from torchpipe.utils.batches import targets_of
from torchpipe.utils.devices import Device, resolve_device
from torchpipe.utils.errors import PipelineError, one_of, warn
from torchpipe.utils.nested import tensors
from torchpipe.utils.state_dicts import objects_in
from torchpipe.utils.user_code import is_built_in

Precision = Literal["bf16", "fp16"]

_AUTOCAST = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_PASS_A_STEP = "Say how to use it: step=lambda module, sample: (loss, predictions, targets)."
_NAMES_OF_MODULES = {("module",), ("model",), ("net",), ("network",)}


class StepOutput(NamedTuple):
    """What the default forward of a Step gives."""

    loss: Any
    predictions: Any
    targets: Any


class Step(Operation):
    """Run the module on a batch. Subclass it and write ``forward(module, sample)``, or pass ``forward=``.

    The default forward gives ``(loss, predictions, targets)``. A batch ``(inputs, targets)`` goes to
    ``module(inputs)``. A mapping goes to ``module(**batch)``, and its ``labels`` are the targets. The predictions are
    the output's ``logits`` if it has them. The loss is the criterion's, or without one the output's ``loss``. An
    unlabelled batch gives None for loss and targets.

    Args:
        criterion: Called as ``criterion(predictions, targets)``. torch's elementwise criteria get targets ``(N,)`` in
            the shape of predictions ``(N, 1)``. Its cross-entropy gets a mapping batch's logits ``(N, T, C)`` token by
            token, with the labels shifted for a causal Hugging Face model.
        gradient: Whether autograd is on. None means on exactly when the chain holds a Backward.
        device: Where the module and each batch are moved. None is the module's device, ``"auto"`` the best there is.
        forward: A function ``forward(module, sample)`` to use in place of the default.
        precision: ``"bf16"`` or ``"fp16"`` autocast, around forward only. fp16 brings a scaler unless one is given.

    Example::

        step = tp.Step(torch.nn.CrossEntropyLoss())
        loss, predictions, targets = step(net, (x, y))

        energy = tp.Step(forward=lambda module, batch: module(batch[0]).square().mean())
    """

    criterion: Any = None
    gradient: bool | None = None
    precision: Precision | None = None
    # Subclasses often have a `_forward` or `_device` of their own.
    __device: Device | None = None
    __forward: Callable[[Any, Any], Any] | None = None

    def __init__(
        self,
        criterion: Callable[..., Any] | None = None,
        gradient: bool | None = None,
        device: Device | None = None,
        *,
        forward: Callable[[Any, Any], Any] | None = None,
        precision: Precision | None = None,
    ) -> None:
        if isinstance(criterion, type):
            raise PipelineError(f"The criterion {criterion.__name__} is a class.", f"Write {criterion.__name__}().")
        if isinstance(gradient, (str, torch.device)):
            raise PipelineError("Step's second argument is gradient.", f"Write device={gradient!r}.")
        is_default = forward is None and type(self).forward is Step.forward
        if is_default and inspect.isfunction(criterion) and criterion.__code__.co_varnames[:1] in _NAMES_OF_MODULES:
            raise PipelineError("Step's first argument is the criterion.", "Write tp.Step(forward=...).")
        self.criterion = criterion
        self.gradient = one_of("gradient", gradient, None, True, False)
        self.precision = one_of("precision", precision, *_AUTOCAST)
        self.__device = device
        self.__forward = forward

    @property
    def device(self) -> Any:
        """The device that this Step runs on. Outside a run, None if it follows its module."""
        running = running_scope()
        if running is not None:
            return running.device
        return None if self.__device is None else resolve_device(self.__device)

    @device.setter
    def device(self, device: Device | None) -> None:
        self.__device = device

    def forward(self, module: Any, sample: Any) -> Any:  # type: ignore[override]
        """Return what the operators on the right get."""
        if self.__forward is not None:
            return self.__forward(module, sample)
        return StepOutput(*default_forward(module, sample, self.criterion, self.criterion))

    def __make_node__(self) -> Node[Any]:
        return RunningStep(self, self.__device, self.__forward is None and is_built_in(type(self).forward))


def default_forward(module: Any, sample: Any, criterion: Any, compute: Any) -> tuple[Any, Any, Any]:
    """The loss, predictions and targets of a batch. ``compute`` is the criterion, or its method that gives parts."""
    if not callable(module):
        raise PipelineError(
            f"The default Step calls one module, and got a {type(module).__name__}.",
            "Say how to use it: tp.Step(forward=lambda modules, sample: ...).",
        )
    if isinstance(sample, (tuple, list)) and len(sample) not in (1, 2):
        raise PipelineError(
            f"The default Step takes a batch (inputs, targets), and this one has {len(sample)} parts.",
            "Say how to use them: tp.Step(forward=lambda module, sample: ...).",
        )
    targets = targets_of(sample)
    output = call_module(module, sample, own_loss=criterion is None)
    predictions = output if type(output) is torch.Tensor else field_of(output, "logits", output)
    if criterion is None:
        return field_of(output, "loss", None) if isinstance(sample, Mapping) else None, predictions, targets
    if targets is None and not getattr(type(criterion), "__needs_no_targets__", False):
        return None, predictions, None
    if getattr(type(criterion), "__takes_all_heads__", False):
        return compute(output, targets), tensors(output)[0], targets
    return call_criterion(compute, predictions, targets), predictions, targets


class _FixedGradient(Step):
    def __init__(
        self,
        criterion: Callable[..., Any] | None = None,
        device: Device | None = None,
        *,
        forward: Callable[[Any, Any], Any] | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(criterion, type(self).gradient, device, forward=forward, precision=precision)


class Train(_FixedGradient):
    """A Step with ``gradient=True``."""

    gradient = True


class Eval(_FixedGradient):
    """A Step with ``gradient=False``."""

    gradient = False


class RunningStep(StepNode[Step]):
    """A Step at one place: sets autograd and autocast around the user's own object, and weighs its loss.

    Args:
        step: The Step.
        device: The device that it names.
        is_default: Its forward is ours, so its output is known to be ``(loss, predictions, targets)``.

    Attributes:
        wants_scores: A metric asks what the predictions are, and no batch has shown that yet.
        scores: What they are, if that is known.
    """

    def __init__(self, step: Step, device: Device | None, is_default: bool) -> None:
        super().__init__(step)
        self.criterion = step.criterion
        self.gradient = step.gradient
        self.device = device
        self.precision = one_of("precision", step.precision, *_AUTOCAST)
        self.autocast = _AUTOCAST[step.precision]
        self.is_default = is_default
        self._criterion = Criterion(step.criterion)
        self.adds = self._criterion.option("reduction", None) == "sum"
        self._own_loss: OwnLoss | None = None
        self._unsure = Unsure()
        self._loss: Callable[[], Any] | None = None
        self._weight: ItemCount | None = None
        self._has_tokens_last = False
        self.wants_scores = False
        self.scores: Scores | None = None

    def objects(self) -> dict[str, Any]:
        return objects_in({"criterion": self.criterion}) | super().objects()

    def directions(self, incoming: Directions) -> Directions:
        return {"0": "min"} if self.is_default else {}

    def bind(self) -> None:
        self._run = self.scope.backend.forward(self.number, self.run_eagerly)
        self._is_plain = self.autocast is None and self._run == self.run_eagerly

    def forward(self) -> Call:
        return self._forward

    def _forward(self, data: Any) -> Any:
        scope = self.scope
        scope.sample = data
        try:
            if self._is_plain and torch.is_grad_enabled() == self.wants_graph:
                output = self.op.forward(scope.module, data)  # nearly every call, which is spared one more
            else:
                output = self._run(data)
        except ValueError as error:
            if scope.samples == 1 and "more than 1 value per channel" in str(error):
                error.add_note(
                    "BatchNorm cannot train on a batch of one sample. If it is the last, pass drop_last=True."
                )
            raise
        if self.is_default and self.is_weighed and not scope.replaying:
            self._weigh(data, *output[:3])
        if self.wants_scores and isinstance(output, tuple) and len(output) >= 3:
            self.wants_scores = False
            self.scores = scores_of(self.criterion, *output[:3])
        return output

    def _weigh(self, batch: Any, loss: Any, predictions: Any, targets: Any) -> None:
        self._loss = self._weight = None
        self._has_tokens_last = self._criterion.is_by_target and are_token_logits(self.scope, predictions, targets)
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            return
        self._loss = weakref.ref(loss)
        if self.criterion is None:
            self._weight = self._model().weight(loss, predictions, targets, batch)
        elif self.scope.weighs_losses:
            is_shifted = self._has_tokens_last and self._model().is_causal
            self._weight = self._criterion.weight(predictions, targets[:, 1:] if is_shifted else targets)
        if self._weight is not None and self._weight.is_tokens and self.scope.weighs_losses and self.scope.samples:
            self.scope.tokens = self._weight.counted

    def _model(self) -> OwnLoss:
        if self._own_loss is None or self._own_loss.module() is not self.scope.module:
            self._own_loss = OwnLoss(self.scope.module)
        return self._own_loss

    def weight_of(self, value: Any, is_loss: bool) -> ItemCount | None:
        scope = self.scope
        if not scope.weighs_losses:
            return None
        if self._weight is not None and self._loss is not None and (is_loss or value is self._loss()):
            return self._weight
        if self._unsure.is_watching and not self.adds:
            targets = targets_of(scope.sample)
            weight = self._weight
            if weight is None and has_class_indices(targets) and targets.ndim > 1:
                weight = labels_that_count(targets, self._criterion.ignore_index)
            self._unsure.note(scope.batch, weight, scope.size)
        return None

    @property
    def has_classes_second(self) -> bool:
        """Whether its predictions went into one of torch's criteria, which take ``(N, C, ...)``."""
        return self.is_default and self._criterion.is_by_target and not self._has_tokens_last

    def labels(self) -> tuple[int, bool]:
        """The label that its loss ignores, and whether that compares each position with the next one's label."""
        if self.criterion is None:
            model = self._model()
            return model.ignore_index, model.is_causal if model.shifts is None else model.shifts
        # A causal model with a criterion of the user's own leaves the shifting to that.
        may_shift = self._has_tokens_last or not self._criterion.is_by_target
        return self._criterion.ignore_index, may_shift and self._model().is_causal

    def end_pass(self) -> Any:
        if self._unsure.end_pass():
            warn(
                f"The batches of {self.scope.name!r} differ in how many of their labels count, and it cannot be seen "
                "what the averaged value is a mean over, so each is weighted by its samples. Say which is right "
                "with size=, such as size=lambda batch: (batch[1] != -100).sum() or "
                "size=lambda batch: len(batch[1])."
            )
        return SKIP

    def run_eagerly(self, data: Any) -> Any:
        scope = self.scope
        if self.autocast is None and torch.is_grad_enabled() == self.wants_graph:
            return self.op.forward(scope.module, data)
        with torch.set_grad_enabled(self.wants_graph):
            if self.autocast is None:
                return self.op.forward(scope.module, data)
            # Entered for each forward: held open, autocast would keep its copies of weights that have since changed.
            with torch.autocast(scope.device.type, self.autocast):
                return self.op.forward(scope.module, data)
