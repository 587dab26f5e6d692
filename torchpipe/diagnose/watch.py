"""Watching each torch call and each layer while an operator runs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from torchpipe.core.context import current
from torchpipe.diagnose import call_checks
from torchpipe.diagnose.findings import Diagnosed, Finding, shape_of
from torchpipe.utils.nested import tensors
from torchpipe.utils.nonfinite import NonFiniteTracer, Origin
from torchpipe.utils.torch_private import all_keywords, own_modules, own_parameters, view_base

_SUBTRACTIONS = ("sub", "subtract", "rsub")
_SOFTMAXES = ("softmax", "sigmoid")
# Calls that return uninitialized memory, and the access to attributes such as `.grad`.
_IGNORED = ("empty", "empty_like", "new_empty", "empty_strided", "get", "set")


class CallWatcher(TorchFunctionMode):
    """Intercepts the torch calls inside :meth:`over`, and gives each finding to ``report``.

    Attributes:
        failed: The last exception that a call raised, the layer it was in, and the findings that would explain it.
        needs_two_samples: For an Epoch's name, a layer whose statistics have only one value from each sample.
        differentiated: The tensors by which forward itself takes derivatives, with ``torch.autograd.grad``.
    """

    def __init__(self, report: Callable[[Finding], None], names: dict[nn.Module, str]) -> None:
        super().__init__()
        self.tracer = NonFiniteTracer()
        self.failed: tuple[Exception, str, list[Finding]] | None = None
        self.needs_two_samples: dict[str, str] = {}
        self.differentiated: set[Tensor] = set()
        self._report, self._names = report, names
        self._parts: list[str] = []
        self._batch: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._last_softmax = "the model's output"
        self._awaits_first_layer = False

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Follow which layer is running, for the block."""
        with contextlib.ExitStack() as stack:
            for layer in self._names:
                if not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(self._enter))
                    stack.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            yield

    def begin_batch(self, batch: Any, parameters: dict[Tensor, str]) -> None:
        self._batch, self._outputs, self._awaits_first_layer = tensors(batch), [], True
        for tensor in self._batch:
            repair = "Drop or fill in those samples, and check any division in the preprocessing."
            self.tracer.suspect(tensor, Origin("the data", f"Its {shape_of(tensor)} holds NaN or infinity", repair))
        for parameter, name in parameters.items():
            if not is_lazy(parameter):
                repair = "Start from finite weights. If an update did this, lower the learning rate or add tp.ClipGrad."
                self.tracer.suspect(parameter, Origin(f"parameter {name!r}", "It holds NaN or infinity", repair))

    @contextlib.contextmanager
    def over(self, operator: str) -> Iterator[None]:
        """Watch a block in which ``operator`` runs."""
        self._parts = [operator]
        try:
            with self:
                yield
        finally:
            self._parts = []

    def _enter(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._parts:
            return
        self._parts.append(self._names[layer])
        if self._awaits_first_layer and own_parameters(layer) and not own_modules(layer):
            self._awaits_first_layer = False
            # A model may feed its first layer single samples on purpose, from a loop of its own.
            if args and isinstance(args[0], Tensor) and any(args[0].numel() == t.numel() for t in self._batch):
                self._report_all(call_checks.in_first_layer(self._parts[-1], layer, args[0]))

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        if len(self._parts) > 1 and self._parts[-1] is self._names[layer]:
            self._parts.pop()
            if len(self._parts) == 1:
                self._outputs += tensors(output)

    def _report_all(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._report(finding)
            if finding.kind == "label-range":
                raise Diagnosed  # on a GPU the call would fail an assertion, and leave the device unusable

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = all_keywords(func, kwargs)
        name, part = getattr(func, "__name__", "call").strip("_"), self._parts[-1]
        if name in _IGNORED:
            return func(*args, **kwargs)
        given = [tensor for tensor in tensors((args, kwargs)) if not is_lazy(tensor)]
        if name in call_checks.LOSSES and len(given) >= 2:
            self._report_all(call_checks.in_loss(name, given[0], given[1], kwargs, self._last_softmax))
        elif name in _SUBTRACTIONS and len(given) == 2:
            for output, target in (given, given[::-1]):
                if _views(output, self._outputs) and _views(target, self._batch) and output.ndim != target.ndim:
                    self._report_all(call_checks.broadcast(f"the subtraction in {part}", output, target))
        elif func is torch.autograd.grad:
            self.differentiated.update(tensor for tensor in given if tensor.is_leaf)
        elif name in _SOFTMAXES:
            self._last_softmax = part
        elif name == "batch_norm" and kwargs.get("training") and (scope := current.get()) is not None:
            has_one_value_each = given[0].numel() == scope.samples * given[0].shape[1]
            if has_one_value_each:
                self.needs_two_samples.setdefault(scope.name, part)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            site = f"{part}, in {name} of {', '.join(map(shape_of, given[:4]))}" if given else part
            self.failed = error, site, list(call_checks.in_failure(part, name, given))
            raise
        self.tracer.follow(part, name, given, given[:1] if name == "setitem" else tensors(result))
        return result


def _views(tensor: Tensor, others: list[Tensor]) -> bool:
    """Whether a tensor is one of ``others``, perhaps in another shape."""

    def base(of: Tensor) -> Tensor:
        return of if (viewed := view_base(of)) is None else viewed

    return any(base(tensor) is base(other) and tensor.numel() == other.numel() for other in others)
