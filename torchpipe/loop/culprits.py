"""Finding the samples and the layer that have made a gradient non-finite, or far too large."""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchpipe.core.journal import Journal, MicroBatch
from torchpipe.core.saved_buffers import SavedBuffers
from torchpipe.state.rehearsal import can_run_alone, rehearsal
from torchpipe.utils.batch_slices import rows_of
from torchpipe.utils.gradients import gradients_of, local_values, parameters_of, total_norm
from torchpipe.utils.modules import hooked, layer_paths
from torchpipe.utils.nested import map_tensors, parts_of, tensors
from torchpipe.utils.nonfinite import NonFiniteTracer, first_non_finite, is_finite
from torchpipe.utils.torch_private import all_keywords, own_parameters

MOST_CULPRITS = 8
GAP = 3  # without the samples that make a spike, the gradient is at least so many times smaller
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
        norm: That of the largest gradient of a micro-batch.
    """

    is_repeated: bool = False
    rows: tuple[tuple[int, int], ...] = ()
    indices: list[int] | None = None
    are_some_fine: bool = False
    layer: str | None = None
    detail: str = ""
    sample: Any = None
    norm: float = 0.0


def find_culprits(journal: Journal, is_spike: bool) -> Culprits | None:
    """Halve the micro-batches of an update, on the present weights. None if they cannot run again in one process."""
    scope = journal.update.scope
    if not can_run_alone(scope) or not any(each.inputs for each in journal.micro_batches):
        return None
    nodes = [node for backward in journal.update.backwards for node in backward.path.nodes]
    with rehearsal(scope, nodes) as rollback, torch.enable_grad():
        for parameter in parameters_of(*scope.run.modules, *journal.update.optimizers()):
            rollback.callback(setattr, parameter, "grad", parameter.grad)
        return _Search(journal).run(is_spike)


class _Search:
    def __init__(self, journal: Journal) -> None:
        self._update = journal.update
        self._scope = journal.update.scope
        self._micro_batches = [each for each in journal.micro_batches if each.inputs and each.samples]
        self._parameters = [each for each in self._update.parameters() if each.requires_grad]
        self._buffers = SavedBuffers(self._scope.run.modules)
        self._buffers.save()
        self._are_some_fine = False

    def run(self, is_spike: bool) -> Culprits:
        groups = [(each, rows) for each in self._micro_batches for rows in self._slices(each)]
        norms = [self._norm(*group) for group in groups]
        threshold = max(norms, default=0) / GAP if is_spike else math.inf
        bad = [(group, norm) for group, norm in zip(groups, norms) if not norm < threshold]
        if not bad:
            return Culprits()
        self._are_some_fine = len(bad) < len(groups)
        found: list[tuple[MicroBatch, list[int]]] = []
        for (micro_batch, rows), norm in bad:
            if is_spike:
                found += [(micro_batch, each) for each in self._outliers(micro_batch, rows, norm)]
            elif len(found) < MOST_CULPRITS:
                self._halve(micro_batch, rows, found)
        singles = [(micro_batch, rows[0]) for micro_batch, rows in found if len(rows) == 1][:MOST_CULPRITS]
        has_indices = all(micro_batch.indices is not None for micro_batch in self._micro_batches)
        micro_batch, rows = min(found, key=lambda each: len(each[1]))
        sample = map_tensors(lambda each: each.detach().cpu(), next(iter(self._inputs(micro_batch, rows).values())))
        layer, detail = self._trace(*groups[norms.index(max(norms))]) if is_spike else self._trace(micro_batch, rows)
        return Culprits(
            is_repeated=not is_spike,
            rows=tuple((micro_batch.batch, row) for micro_batch, row in singles),
            indices=[index for each, row in singles for index in each.indices_of([row])] if has_indices else None,
            are_some_fine=self._are_some_fine or not all(map(is_finite, tensors(sample))),
            layer=layer,
            detail=", and ".join([*_non_finite_values(sample if len(rows) == 1 else None), detail]),
            sample=sample if len(rows) == 1 else None,
            norm=max(norms),
        )

    def _slices(self, micro_batch: MicroBatch) -> list[list[int]]:
        """With ``micro_batch=``, the whole batch may not fit into memory."""
        steps = [step for backward in self._update.backwards for step in backward.path.steps]
        size = min((step.slices.size for step in steps if step.slices is not None), default=micro_batch.samples)
        return [list(range(micro_batch.samples))[start : start + size] for start in range(0, micro_batch.samples, size)]

    def _halves(self, micro_batch: MicroBatch, rows: list[int]) -> list[list[int]]:
        """There are none of one sample, or of a batch that has no row for each sample."""
        middle = len(rows) // 2
        can_be_cut = all(map(operator.is_not, self._rows(micro_batch, rows[:1]), micro_batch.inputs.values()))
        return [rows[:middle], rows[middle:]] if middle and can_be_cut else []

    def _halve(self, micro_batch: MicroBatch, rows: list[int], found: list[tuple[MicroBatch, list[int]]]) -> None:
        """Add the smallest groups of these rows whose gradient is not finite."""
        before = len(found)
        for half in self._halves(micro_batch, rows):
            if len(found) >= MOST_CULPRITS:
                break
            if math.isfinite(self._norm(micro_batch, half)):
                self._are_some_fine = True
            else:
                self._halve(micro_batch, half, found)
        if len(found) == before:
            found.append((micro_batch, rows))

    def _outliers(self, micro_batch: MicroBatch, rows: list[int], norm: float) -> list[list[int]]:
        """Take out the worst sample, again and again, and blame those up to the norm's steepest fall. Or else all."""
        taken: list[int] = []
        blamed, steepest, now = [rows], float(GAP), norm
        for _ in range(min(MOST_CULPRITS, len(rows) // 2) if self._halves(micro_batch, rows) else 0):
            row, rest = self._worst(micro_batch, [each for each in rows if each not in taken])
            taken.append(row)
            if now > steepest * rest:
                blamed, steepest = [[each] for each in taken], now / max(rest, 1e-30)
                self._are_some_fine = True
            elif now < norm / GAP:
                break
            now = rest
        return blamed

    def _worst(self, micro_batch: MicroBatch, rows: list[int]) -> tuple[int, float]:
        """The row without which the gradient is smallest, and that gradient's norm.

        It leaves each half out in turn. A few samples on their own would tell nothing: BatchNorm distorts them.
        """
        suspects, norm = rows, math.inf
        while halves := self._halves(micro_batch, suspects):
            others = ([row for row in rows if row not in half] for half in map(set, halves))
            norm, suspects = min(zip((self._norm(micro_batch, each) for each in others), halves))
        return suspects[0], norm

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

    def _norm(self, micro_batch: MicroBatch, rows: list[int]) -> float:
        """The norm of these samples' gradient."""
        self._differentiate(self._losses(micro_batch, rows))
        gradients = local_values(gradients_of(self._parameters))
        return total_norm(gradients).item() if gradients else 0.0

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
        result = func(*args, **all_keywords(func, kwargs))
        name, given = getattr(func, "__name__", "call").strip("_"), tensors((args, kwargs))
        made = given[:1] if name == "setitem" else tensors(result)
        # Taking rows out of the batch, or changing their shape, makes no NaN.
        computes = self._running[-1] is not _OUTSIDE or any(each.requires_grad for each in made)
        if name not in _NOT_COMPUTED and computes:
            self.tracer.follow(self._running[-1], name, given, made)
        return result
