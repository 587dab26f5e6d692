"""Finding the samples and the layer that have made a gradient non-finite, or far too large."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchpipe.core.journal import Journal, MicroBatch
from torchpipe.core.process_group import ProcessGroup
from torchpipe.core.saved_buffers import SavedBuffers
from torchpipe.distributed import ranks
from torchpipe.state.rollback import Rollback
from torchpipe.utils import rng_state
from torchpipe.utils.batch_slices import parts_of, rows_of
from torchpipe.utils.gradients import gradients_of, local_values, total_norm
from torchpipe.utils.modules import eagerly, has_collectives_in_forward, hooked, layer_paths, parameters_of
from torchpipe.utils.nested import map_tensors, tensors
from torchpipe.utils.nonfinite import NonFiniteTracer, first_non_finite, is_finite
from torchpipe.utils.torch_private import own_parameters

MOST_CULPRITS = 8
_OUTSIDE = "(outside the model)"
_NOT_COMPUTED = ("empty", "empty_like", "new_empty", "empty_strided", "get", "set")


class Culprits(NamedTuple):
    """What one process has found.

    Attributes:
        rows: The samples at fault, each as its micro-batch's number and its row there.
        indices: Their indices in the data, or None if it has none.
        are_some_fine: The gradient of other samples is in order.
        detail: What happens to the first of them, as a clause.
        sample: That one as a batch, on the CPU.
    """

    is_repeated: bool = False
    rows: tuple[tuple[int, int], ...] = ()
    indices: list[int] | None = None
    are_some_fine: bool = False
    layer: str | None = None
    detail: str = ""
    sample: Any = None


def find_culprits(journal: Journal) -> Culprits | None:
    """Halve the micro-batches of an update, on the present weights. None if they cannot run again in one process."""
    scope = journal.update.scope
    if has_collectives_in_forward(scope.module) or not any(each.inputs for each in journal.micro_batches):
        return None
    search = _Search(journal)
    with search.without_a_trace():
        return search.run()


class _Search:
    def __init__(self, journal: Journal) -> None:
        self._update = journal.update
        self._scope = journal.update.scope
        self._micro_batches = [each for each in journal.micro_batches if each.inputs and each.samples]
        self._parameters = [each for each in self._update.parameters() if each.requires_grad]
        self._buffers = SavedBuffers(self._scope.run.modules)
        self._threshold = math.inf
        self._are_some_fine = False

    @contextlib.contextmanager
    def without_a_trace(self) -> Iterator[None]:
        scope = self._scope
        with rng_state.preserved(), Rollback() as rollback, ranks.alone(), eagerly():
            rollback.snapshot_attributes(scope)
            rollback.callback(vars(scope).update, dict(vars(scope)))
            for layer in layer_paths(scope.module):
                rollback.snapshot_attributes(layer)
            for parameter in parameters_of(*scope.run.modules, *self._update.optimizers()):
                rollback.callback(setattr, parameter, "grad", parameter.grad)
            scope.process_group, scope.item_counts = ProcessGroup(), {}
            scope.in_closure = scope.in_batch = scope.wants_plain_steps = True
            self._buffers.save()
            with scope.entered(), torch.enable_grad():
                yield

    def run(self) -> Culprits:
        groups = [(each, rows) for each in self._micro_batches for rows in self._slices(each)]
        sizes = [self._size(*group) for group in groups]
        if all(map(math.isfinite, sizes)):  # a spike, or a NaN that does not come again
            self._threshold = 0.4 * max(sizes, default=0)
        found: list[tuple[MicroBatch, list[int]]] = []
        for (micro_batch, rows), size in zip(groups, sizes):
            if self._is_bad(size):
                self._halve(micro_batch, rows, found)
        if not found:
            return Culprits(is_repeated=math.isinf(self._threshold) and bool(groups))
        singles = [(micro_batch, rows[0]) for micro_batch, rows in found if len(rows) == 1]
        has_indices = all(micro_batch.indices is not None for micro_batch in self._micro_batches)
        micro_batch, rows = min(found, key=lambda each: len(each[1]))
        sample = map_tensors(lambda each: each.detach().cpu(), next(iter(self._inputs(micro_batch, rows).values())))
        layer, detail = self._trace(micro_batch, rows)
        return Culprits(
            is_repeated=math.isinf(self._threshold),
            rows=tuple((micro_batch.batch, row) for micro_batch, row in singles),
            indices=[int(micro_batch.indices[row]) for micro_batch, row in singles] if has_indices else None,
            are_some_fine=self._are_some_fine or not all(map(is_finite, tensors(sample))),
            layer=layer,
            detail=", and ".join([*_non_finite_values(sample if len(rows) == 1 else None), detail]),
            sample=sample if len(rows) == 1 else None,
        )

    def _slices(self, micro_batch: MicroBatch) -> list[list[int]]:
        """With ``micro_batch=``, the whole batch may not fit into memory."""
        steps = [step for backward in self._update.backwards for step in backward.path.steps]
        size = min((step.slices.size for step in steps if step.slices is not None), default=micro_batch.samples)
        return [list(range(micro_batch.samples))[start : start + size] for start in range(0, micro_batch.samples, size)]

    def _is_bad(self, size: float) -> bool:
        is_bad = not size < self._threshold
        self._are_some_fine |= not is_bad
        return is_bad

    def _halve(self, micro_batch: MicroBatch, rows: list[int], found: list[tuple[MicroBatch, list[int]]]) -> None:
        before, middle = len(found), len(rows) // 2
        can_be_cut = all(
            new is not old for new, old in zip(self._rows(micro_batch, rows[:1]), micro_batch.inputs.values())
        )
        for half in (rows[:middle], rows[middle:]) if middle and can_be_cut else ():
            if len(found) < MOST_CULPRITS and self._is_bad(self._size(micro_batch, half)):
                self._halve(micro_batch, half, found)
        if len(found) == before:
            found.append((micro_batch, rows))

    def _rows(self, micro_batch: MicroBatch, rows: list[int]) -> list[Any]:
        return [rows_of(data, rows, micro_batch.samples) for data in micro_batch.inputs.values()]

    def _inputs(self, micro_batch: MicroBatch, rows: list[int]) -> dict[Any, Any]:
        return dict(zip(micro_batch.inputs, self._rows(micro_batch, rows)))

    def _losses(self, micro_batch: MicroBatch, rows: list[int]) -> list[Tensor]:
        scope, indices = self._scope, micro_batch.indices
        self._buffers.restore()
        micro_batch.rng()
        scope.batch, scope.samples, scope.size = micro_batch.batch, len(rows), len(rows)
        scope.rows = lambda: None if indices is None else [indices[row] for row in rows]
        try:
            return list(self._update.grads.losses(self._inputs(micro_batch, rows)))
        except ValueError:  # BatchNorm needs two samples
            if len(rows) > 1:
                raise
            return self._losses(micro_batch, rows * 2)

    def _differentiate(self, losses: list[Tensor]) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        torch.autograd.backward([loss.sum() for loss in losses if loss.requires_grad])
        self._buffers.restore()

    def _size(self, micro_batch: MicroBatch, rows: list[int]) -> float:
        """The norm of these samples' share of the gradient."""
        self._differentiate(self._losses(micro_batch, rows))
        gradients = local_values(gradients_of(self._parameters))
        # The norm of the whole gradient would overflow where that of a mean over more samples would not.
        return total_norm(gradients).item() * len(rows) if gradients else 0.0

    def _trace(self, micro_batch: MicroBatch, rows: list[int]) -> tuple[str | None, str]:
        """The layer at fault, and what happens there."""
        paths = layer_paths(self._scope.module)
        calls = _Calls(paths)
        with hooked(paths, calls.enter, calls.leave), calls:
            losses = self._losses(micro_batch, rows)
        with contextlib.ExitStack() as stack:
            for handle in (handle for loss in losses for handle in calls.tracer.watch_backward(loss)):
                stack.enter_context(handle)
            self._differentiate(losses)
        origin = next(filter(None, map(calls.tracer.origin, losses)), None)
        if origin is not None:
            part, what = origin.part, origin.call
        elif calls.tracer.first_site is not None:
            part, what = calls.tracer.first_site[0], f"the gradient of {calls.tracer.first_site[1]} is not finite"
        else:
            norms = {path: _largest_gradient(layer) for layer, path in paths.items()}
            part = max(norms, key=norms.__getitem__)
            what = f"the gradient is largest, {norms[part]:.3g},"
        layer = part if part in paths.values() else None
        where = "in the loss" if layer is None else f"in layer {layer!r}" if layer else "in the model's forward"
        return layer, f"{what} {where}"


def _largest_gradient(layer: nn.Module) -> float:
    gradients = local_values(gradients_of(each for each in own_parameters(layer).values() if each is not None))
    return max((each.abs().max().item() for each in gradients if each.numel()), default=0)


def _non_finite_values(value: Any, name: str = "batch") -> Iterator[str]:
    """The first such element of a batch of one sample, as a clause."""
    if isinstance(value, Tensor) and value.layout is torch.strided and not is_finite(value):
        index = first_non_finite(value)
        yield f"its {name}{list(index[1:]) if index[1:] else ''} is {value[index].item()}"
    parts = parts_of(value) or {}
    is_pair = name == "batch" and list(parts) == [0, 1]
    for key, part in parts.items():
        own = ("inputs", "targets")[key] if is_pair else key if isinstance(key, str) else f"{name}[{key}]"
        if (clause := next(_non_finite_values(part, own), None)) is not None:
            yield clause
            return


class _Calls(TorchFunctionMode):
    """Gives each call of torch to the tracer, with the path of the layer that makes it."""

    def __init__(self, paths: dict[nn.Module, str]) -> None:
        super().__init__()
        self.tracer = NonFiniteTracer()
        self._paths = paths
        self._running = [_OUTSIDE]

    def enter(self, layer: nn.Module, *_: Any) -> None:
        self._running.append(self._paths[layer])

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, given = getattr(func, "__name__", "call").strip("_"), tensors((args, kwargs))
        made = given[:1] if name == "setitem" else tensors(result)
        # Taking rows out of the batch, or changing their shape, makes no NaN.
        computes = self._running[-1] is not _OUTSIDE or any(each.requires_grad for each in made)
        if name not in _NOT_COMPUTED and computes:
            self.tracer.follow(self._running[-1], name, given, made)
        return result
