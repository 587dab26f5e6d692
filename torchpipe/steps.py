"""Step: the operator that runs the model."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from torchpipe.base.batches import targets_of
from torchpipe.base.devices import Device, resolve_device
from torchpipe.base.errors import PipelineError, one_of, warn
from torchpipe.base.modules import unwrap
from torchpipe.base.state import objects_in
from torchpipe.base.user_code import is_built_in
from torchpipe.core.context import running_scope
from torchpipe.core.operation import Operation
from torchpipe.core.place import SKIP, Place, StepPlace
from torchpipe.core.seams import Call
from torchpipe.core.window import Weight
from torchpipe.weighing import Criterion, OwnLoss, Unsure, has_class_indices, labels_that_count

__all__ = ["Eval", "Step", "StepOutput", "Train"]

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
    ``module(inputs)``. A mapping goes to ``module(**batch)``: the loss is the output's ``loss`` or else the
    criterion's, the predictions its ``logits``, the targets the batch's ``labels``. An unlabelled batch gives None
    for loss and targets.

    Args:
        criterion: Called as ``criterion(predictions, targets)``.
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
        if not callable(module):
            raise PipelineError(
                f"The default Step calls one module, and got a {type(module).__name__}.",
                "Say how to use it: tp.Step(forward=lambda modules, sample: ...).",
                in_recipe=f"The model is a {type(module).__name__}, and not one module. {_PASS_A_STEP}",
            )
        loss = None
        if isinstance(sample, (tuple, list)):
            if len(sample) not in (1, 2):
                raise PipelineError(
                    f"The default Step takes a batch (inputs, targets), and this one has {len(sample)} parts.",
                    "Say how to use them: tp.Step(forward=lambda module, sample: ...).",
                    in_recipe=f"A batch is (inputs, targets), and this one has {len(sample)} parts. {_PASS_A_STEP}",
                )
            output, targets = module(sample[0]), sample[1] if len(sample) == 2 else None
        elif isinstance(sample, Mapping):
            targets = sample.get("labels")
            # A column "label" is passed over too, so that the missing targets are what gets reported.
            if unwanted := [key for key in ("labels", "label") if key in sample and not _takes(module, key)]:
                sample = {key: value for key, value in sample.items() if key not in unwanted}
            output = module(**sample)
            loss = field_of(output, "loss", None)
        else:
            output, targets = module(sample), None
        predictions = output if type(output) is torch.Tensor else field_of(output, "logits", output)
        if loss is None and targets is not None and self.criterion is not None:
            # A criterion of the user's own may want all of an output, such as Inception's auxiliary heads.
            whole = predictions is not output and isinstance(sample, (tuple, list)) and not _is_torchs(self.criterion)
            if type(predictions) is not torch.Tensor:
                check_predictions(self.criterion, predictions)
            loss = self.criterion(output if whole else predictions, targets)
        return StepOutput(loss, predictions, targets)

    def __make_place__(self) -> Place[Any]:
        return RunningStep(self, self.__device, self.__forward is None and is_built_in(type(self).forward))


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


class RunningStep(StepPlace[Step]):
    """A Step at one place: sets autograd and autocast around the user's own object, and weighs its loss.

    Args:
        step: The Step.
        device: The device that it names.
        is_default: Its forward is ours, so its output is known to be ``(loss, predictions, targets)``.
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
        self._weight: Weight | None = None

    def objects(self) -> dict[str, Any]:
        return objects_in({"criterion": self.criterion}) | super().objects()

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
        return output

    def _weigh(self, batch: Any, loss: Any, predictions: Any, targets: Any) -> None:
        self._loss = self._weight = None
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            return
        self._loss = weakref.ref(loss)
        if self._has_own_loss(batch):
            self._weight = self._model().weight(loss, predictions, targets, batch)
        elif self.scope.weighs_losses:
            self._weight = self._criterion.weight(predictions, targets)
        if self._weight is not None and self._weight.is_tokens and self.scope.weighs_losses and self.scope.samples:
            self.scope.tokens = self._weight.counted

    def _model(self) -> OwnLoss:
        if self._own_loss is None or self._own_loss.module() is not self.scope.module:
            self._own_loss = OwnLoss(self.scope.module)
        return self._own_loss

    def _has_own_loss(self, batch: Any) -> bool:
        """Step's own forward prefers the model's loss, and that of a recipe the criterion's."""
        if self.criterion is None:
            return True
        return type(self.op).forward is Step.forward and isinstance(batch, Mapping) and self._model().is_known

    def weight_of(self, value: Any, is_loss: bool) -> Weight | None:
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
        return self.is_default and self._criterion.is_by_target and not self._has_own_loss(self.scope.sample)

    def labels(self) -> tuple[int, bool]:
        """The label that its loss ignores, and whether that compares each position with the next one's label."""
        if self._has_own_loss(self.scope.sample):
            model = self._model()
            return model.ignore_index, model.is_causal if model.shifts is None else model.shifts
        # A causal model with a criterion of the user's own leaves the shifting to that.
        return self._criterion.ignore_index, not self._criterion.is_by_target and self._model().is_causal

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


def field_of(output: Any, name: str, default: Any) -> Any:
    return output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)


def check_predictions(criterion: Any, predictions: Any) -> None:
    """torch's criteria take one tensor, and torchvision's segmentation models give ``{"out": ...}``."""
    if isinstance(predictions, Mapping) and _is_torchs(criterion):
        key = "out" if "out" in predictions else next(iter(predictions), "")
        raise PipelineError(
            f"The model gives a mapping with the keys {list(predictions)}, and the criterion takes one tensor.",
            f"Pick it in the criterion, as lambda output, targets: criterion(output[{key!r}], targets), or train all "
            "heads with tp.losses.Auxiliary(criterion).",
        )


def _is_torchs(criterion: Any) -> bool:
    return str(getattr(criterion, "__module__", "")).startswith("torch.")


def _takes(module: Any, name: str) -> bool:
    # The tracer of compile=True warns of any cache that it meets.
    names = _names.__wrapped__ if torch.compiler.is_compiling() else _names
    return not isinstance(module, torch.nn.Module) or names(type(unwrap(module)).forward, name)


@functools.lru_cache(maxsize=64)
def _names(forward: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(p.name == name or p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters)
