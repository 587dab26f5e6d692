"""What holds for a model in eval mode: two calls agree, and half a batch gives the rows that the whole batch gives.

The model is called again with the arguments that a Step gave it, so the Step's own noise and loss play no part.
"""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from torchpipe.core.context import Scope
from torchpipe.diagnose.findings import Finding, shape_of
from torchpipe.utils import rng_state
from torchpipe.utils.modules import evaluating, has_collectives_in_forward, hooked
from torchpipe.utils.nested import leaves, map_leaves, snapshot, tensors
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import all_keywords

_DRAW_FOR_DROPOUT = ("dropout", "attention", "lstm", "gru", "rnn")  # parts of the names of torch's functions
_PLAIN = (Tensor, np.ndarray, numbers.Number, str, type(None))


class ModelCall(NamedTuple):
    """A call that a Step made. ``knows_samples`` says that the data has counted them, and not a look at the shapes."""

    layer: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    scope: Scope
    samples: int
    knows_samples: bool


class _Event(NamedTuple):
    """The tensors that a layer has made so far: those that it passes to ``callee``, or else its outputs."""

    layer: nn.Module
    callee: nn.Module | None
    values: list[Tensor]


class _Half(NamedTuple):
    """The ``rows`` of ``size`` samples, which lie along the first of ``axes`` that has this size."""

    rows: slice
    size: int
    axes: tuple[int, int]

    def axis_in(self, array: Any) -> int | None:
        return next((axis for axis in self.axes if array.shape[axis : axis + 1] == (self.size,)), None)

    def of(self, value: Any) -> Any:
        if isinstance(value, (Tensor, np.ndarray)):
            axis = self.axis_in(value)
            return value if axis is None else value[(*[slice(None)] * axis, self.rows)]
        if type(value) in (list, tuple):
            is_column = len(value) == self.size and not tensors(value)  # such as the lengths of sequences
            return value[self.rows] if is_column else type(value)(map(self.of, value))
        if type(value) is dict:
            return {key: self.of(item) for key, item in value.items()}
        return map_leaves(lambda leaf: self.of(leaf) if hasattr(leaf, "shape") else leaf, value)

    def agreement(self, whole: list[Tensor], part: list[Tensor]) -> bool | None:
        """Whether ``part`` has these rows of ``whole``. None if no tensor has a row for each sample."""
        verdicts = []
        for full, half in zip(whole, part):
            fits = full.ndim == half.ndim and all(a in (b, self.size) for a, b in zip(full.shape, half.shape))
            if fits and full.shape != half.shape:
                expected = full[tuple(slice(None) if a == b else self.rows for a, b in zip(full.shape, half.shape))]
                verdicts += [_is_close(half, expected)] if expected.shape == half.shape else []
        return all(verdicts) if verdicts else None


class Invariants:
    """Records each model's first call, and tests the model on it once the dry run is over.

    Attributes:
        notes: What may be on purpose, or could not be tested.
    """

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self.notes: list[str] = []
        self._names = names
        self._calls: dict[nn.Module, ModelCall] = {}

    @contextlib.contextmanager
    def recording(self, scope: Scope, layers: list[nn.Module]) -> Iterator[None]:
        """Record the outermost calls of ``layers`` in a block that runs a Step."""
        running: list[ModelCall | None] = []

        def enter(layer: nn.Module, args: Any, kwargs: Any) -> None:
            is_new = not running and layer not in self._calls
            counts = scope.samples, scope.indices is not None
            running.append(ModelCall(layer, snapshot((args, kwargs)), scope, *counts) if is_new else None)

        def leave(layer: nn.Module, output: Any) -> None:
            if (call := running.pop()) is not None and output is not None:
                self._calls[layer] = call

        # Other processes do not join a second call.
        is_shared = has_collectives_in_forward(scope.module) or any(
            is_sharded(p) for each in layers for p in each.parameters(recurse=False)
        )
        with hooked([] if is_shared else layers, enter, leave):
            yield

    def findings(self) -> list[Finding]:
        found = []
        for call in self._calls.values():
            try:
                with evaluating([call.layer]), torch.no_grad(), call.scope.entered(), call.scope.closure():
                    found.append(self._test(call))
            except Exception as error:
                text = f"A further call in eval mode raised {type(error).__name__}, so mixing of samples is untested."
                self._note(call.layer, text)
        return [each for each in found if each is not None]

    def _note(self, layer: nn.Module, text: str) -> None:
        self.notes.append(f"{self._names[layer]}: {text}")

    def _test(self, call: ModelCall) -> Finding | None:
        first = _outputs(call)
        rng_state.branch(0)
        whole = _outputs(call)
        if not _agree(first, whole):
            return self._why_calls_differ(call)
        half = _half_that_differs(call, whole)
        return None if half is None else self._why_samples_mix(call, half)

    def _traced(self, call: ModelCall, half: _Half | None = None) -> "_Trace":
        trace = _Trace(call.layer)
        with hooked([layer for layer in call.layer.modules() if layer in self._names], trace.enter, trace.leave), trace:
            _outputs(call, half)
        return trace

    def _why_calls_differ(self, call: ModelCall) -> Finding | None:
        first, second = self._traced(call), self._traced(call)
        problem = "so two calls in eval mode give different outputs."
        for parameter, layer in second.parameters.items():
            if parameter not in first.parameters:
                return Finding(
                    "built-in-forward",
                    self._names[layer],
                    f"Each call builds a new parameter, {shape_of(parameter)}, that is never trained, {problem}",
                    "Build its layer in __init__. If a size is not known there, use a lazy layer, such as LazyLinear.",
                )
        for layer, name in second.draws:
            # A layer that eval() leaves in train mode was left so by the model's own train().
            if any(part in name for part in _DRAW_FOR_DROPOUT) and not layer.training:
                return Finding(
                    "dropout",
                    self._names[layer],
                    f"Dropout stays on in its call of {name}, {problem}",
                    "Build nn.Dropout in __init__, pass training=self.training to F.dropout, and give attention "
                    "dropout_p=0 unless self.training.",
                )
        layer, name = second.draws[0] if second.draws else (call.layer, "")
        cause = f"It draws random numbers in {name}" if name else "It keeps state, or draws with NumPy or Python"
        self._note(layer, f"{cause}, {problem} The model was not tested for mixing samples.")
        return None

    def _why_samples_mix(self, call: ModelCall, half: _Half) -> Finding | None:
        whole, part = self._traced(call), self._traced(call, half)
        pairs = (pair for pair in zip(whole.events, part.events) if pair[0][:2] == pair[1][:2])
        differing = (full for full, own in pairs if half.agreement(full.values, own.values) is False)
        layer, callee, _ = next(differing, _Event(call.layer, None, []))
        if getattr(layer, "track_running_stats", None) is False and not layer.training and callee is None:
            self._note(layer, "It has no running statistics, so even in eval mode an output depends on its batch.")
            return None
        where = "" if callee is None else f" before it calls {self._names[callee]}"
        repair = (
            "Swap axes with transpose or permute, never with view or reshape, and see that no softmax, mean or index "
            "runs along the axis of the samples."
        )
        if getattr(layer, "batch_first", None) is False:
            repair = "It takes the first axis for time: pass batch_first=True, or swap the axes with transpose(0, 1)."
        problem = f"It mixes the samples of a batch{where}: in eval mode, half a batch gives other rows than the whole."
        return Finding("mixed-samples", self._names[layer], problem, repair)


class _Trace(TorchFunctionMode):
    """What happens in one call of a model.

    Attributes:
        events: The inputs and outputs of its layers, in order.
        parameters: The parameters that it uses, each with the layer that does.
        draws: The layers and functions that draw random numbers.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.events: list[_Event] = []
        self.parameters: dict[Tensor, nn.Module] = {}
        self.draws: list[tuple[nn.Module, str]] = []
        self._running = [model]
        self._random_state = _torch_rng()

    def enter(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.events.append(_Event(self._running[-1], layer, _floats((args, kwargs))))
        self._running.append(layer)

    def leave(self, layer: nn.Module, output: Any) -> None:
        self.events.append(_Event(self._running.pop(), None, _floats(output)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **all_keywords(func, kwargs))
        for tensor in tensors((args, kwargs)):
            if isinstance(tensor, nn.Parameter):
                self.parameters.setdefault(tensor, self._running[-1])
        before, self._random_state = self._random_state, _torch_rng()
        if not all(map(torch.equal, before, self._random_state)):
            self.draws.append((self._running[-1], getattr(func, "__name__", "call").strip("_")))
        return result


def _torch_rng() -> list[Tensor]:
    return [generator.get_state() for generator in (torch.default_generator, *rng_state.cuda_generators())]


def _outputs(call: ModelCall, half: _Half | None = None) -> list[Tensor]:
    """The RNG state stays, so that a coin which the model tosses falls alike for the whole batch and its halves."""
    args, kwargs = call.arguments
    if half is not None:
        args, kwargs = tuple(map(half.of, args)), half.of(kwargs)
    with rng_state.preserved():
        return _floats(call.layer(*snapshot(args), **snapshot(kwargs)))


def _floats(value: Any) -> list[Tensor]:
    """Copies of the floating-point tensors. A rounding error may change any other, such as an argmax."""
    dense = (each for each in tensors(value) if each.layout is torch.strided and not (each.is_nested or each.is_meta))
    return [each.clone() for each in dense if each.is_floating_point()]


def _half_that_differs(call: ModelCall, whole: list[Tensor]) -> _Half | None:
    """Half of the samples, whose outputs are not their rows of ``whole``. None also where samples cannot be told."""
    args, kwargs = call.arguments
    first = next(iter(tensors(call.arguments)), None)
    is_plain = all(isinstance(leaf, _PLAIN) for leaf in leaves(call.arguments))
    is_packed = any(isinstance(each, PackedSequence) for each in (*args, *kwargs.values()))
    halves = _halves(call.samples, (0, 1))
    if first is None or call.samples < 2 or not is_plain or is_packed or halves[0].axis_in(first) is None:
        return None
    differing = next((half for half in halves if half.agreement(whole, _outputs(call, half)) is False), None)
    if differing is not None and first.ndim > 1 and (first.shape[1] == call.samples or not call.knows_samples):
        with contextlib.suppress(Exception):  # the first axis may be time
            if all(half.agreement(whole, _outputs(call, half)) for half in _halves(first.shape[1], (1, 0))):
                return None
    return differing


def _halves(size: int, axes: tuple[int, int]) -> list[_Half]:
    """Both halves, since a recurrent layer that runs along the samples is right for the first."""
    return [_Half(slice(size // 2, size), size, axes), _Half(slice(size // 2), size, axes)]


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(one.shape == other.shape and _is_close(one, other) for one, other in zip(first, second))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding, which depends on the batch size. A GPU may multiply float32 with ten bits."""
    tolerance = max(3 * torch.finfo(expected.dtype).eps ** 0.5, 1e-3 if expected.is_cpu else 2e-2)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
