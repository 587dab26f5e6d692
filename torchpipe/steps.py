"""Step: the operator that runs the model."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from torchpipe.base.devices import Device, resolve_device
from torchpipe.base.errors import PipelineError, one_of
from torchpipe.base.modules import unwrap
from torchpipe.base.state import objects_in
from torchpipe.core.context import running_scope
from torchpipe.core.operation import Operation
from torchpipe.core.place import Place, StepPlace
from torchpipe.core.seams import Call

__all__ = ["Eval", "Step", "StepOutput", "Train"]

Precision = Literal["bf16", "fp16"]

_AUTOCAST = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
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
            )
        loss = None
        if isinstance(sample, (tuple, list)):
            if len(sample) not in (1, 2):
                raise PipelineError(
                    f"The default Step takes a batch (inputs, targets), and this one has {len(sample)} parts.",
                    "Say how to use them: tp.Step(forward=lambda module, sample: ...).",
                )
            output, targets = module(sample[0]), sample[1] if len(sample) == 2 else None
        elif isinstance(sample, Mapping):
            targets = sample.get("labels")
            if "labels" in sample and not _takes_labels(module):
                sample = {key: value for key, value in sample.items() if key != "labels"}
            output = module(**sample)
            loss = field_of(output, "loss", None)
        else:
            output, targets = module(sample), None
        predictions = output if type(output) is torch.Tensor else field_of(output, "logits", output)
        if loss is None and targets is not None and self.criterion is not None:
            # A criterion of the user's own may want all of an output, such as Inception's auxiliary heads.
            whole = predictions is not output and isinstance(sample, (tuple, list)) and not _is_torchs(self.criterion)
            loss = self.criterion(output if whole else predictions, targets)
        return StepOutput(loss, predictions, targets)

    def __make_place__(self) -> Place[Any]:
        return RunningStep(self, self.__device)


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
    """A Step at one place: sets autograd and autocast around the user's own object."""

    def __init__(self, step: Step, device: Device | None) -> None:
        super().__init__(step)
        self.criterion = step.criterion
        self.gradient = step.gradient
        self.device = device
        self.precision = one_of("precision", step.precision, *_AUTOCAST)
        self.autocast = _AUTOCAST[step.precision]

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
        if self._is_plain and torch.is_grad_enabled() == self.wants_graph:
            return self.op.forward(scope.module, data)  # nearly every call, which is spared one more
        return self._run(data)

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


def _is_torchs(criterion: Any) -> bool:
    return str(getattr(criterion, "__module__", "")).startswith("torch.")


def _takes_labels(module: Any) -> bool:
    # The tracer of compile=True warns of any cache that it meets.
    names_labels = _names_labels.__wrapped__ if torch.compiler.is_compiling() else _names_labels
    return not isinstance(module, torch.nn.Module) or names_labels(type(unwrap(module)).forward)


@functools.lru_cache(maxsize=64)
def _names_labels(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(p.name == "labels" or p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters)
