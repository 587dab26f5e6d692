"""One pass that does not train."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from torch import nn

from torchpipe.core.context import current
from torchpipe.core.operation import Operation
from torchpipe.data.cursor import Cursor
from torchpipe.data.order import in_dataset_order
from torchpipe.distributed import ranks
from torchpipe.loop.epoch import Epoch
from torchpipe.ops.collect import Collect
from torchpipe.ops.flow import Split, To
from torchpipe.ops.steps import Precision
from torchpipe.recipes.parts import (
    AnyStep,
    Collate,
    Criteria,
    Metrics,
    Size,
    batched,
    built_step,
    check_used,
    predictions_of,
    reports,
)
from torchpipe.recipes.steps import Supervised
from torchpipe.utils.devices import Device
from torchpipe.utils.modules import evaluating
from torchpipe.utils.tracebacks import short_traceback


@short_traceback
def evaluate(
    module: nn.Module,
    data: Any,
    *,
    criterion: Criteria = None,
    metrics: Metrics = None,
    batch_size: int | None = None,
    step: AnyStep = Supervised,
    precision: Precision | None = None,
    device: Device | None = None,
    compile: bool = False,
    collate: Collate = None,
    workers: int = 0,
    size: Size = None,
) -> dict[str, Any]:
    """Return the loss and the metrics over ``data``, by name. The arguments are those of :func:`recipe`.

    With metrics, the loss is left out if neither a criterion nor the model gives one. The module keeps its modes, and
    its device unless one is given.
    """
    forward = built_step(step, criterion, device, precision)
    report = Split(*reports(forward, metrics, needs_loss=False))
    batches = _batched(data, batch_size, collate=collate, workers=workers)
    return _run(forward**report, module, batches, size=size, compile=compile)


def _run(chain: Operation, module: nn.Module, batches: Any, **options: Any) -> dict[str, Any]:
    """One evaluation pass. It draws random numbers as a plain loop does, unless a Loop is running around it."""
    epoch, outer = Epoch(chain, module, batches, train=False, **options), current.get()
    epoch.__draws_freely__ = True
    with contextlib.nullcontext() if outer is None else outer.run.own_rng():
        return epoch.run()


def _batched(data: Any, batch_size: int | None, **options: Any) -> Any:
    batches = batched(data, batch_size, **options)
    check_used(batches is not data, **options)
    return batches


@short_traceback
def predict(
    module: nn.Module,
    data: Any,
    *,
    batch_size: int | None = None,
    stream: bool = False,
    step: AnyStep = Supervised,
    precision: Precision | None = None,
    device: Device | None = None,
    collate: Collate = None,
    workers: int = 0,
    pad: float | None = None,
) -> Any:
    """Return the module's outputs for ``data``, on the CPU and in the data's order. Targets are passed over.

    Batches are joined part by part, and an output that has ``logits`` gives those. Several processes share the work,
    and each gets the whole result. ``pad`` fills ragged batches up to one shape; without it they are an error.
    The other arguments are those of :func:`evaluate`.

    With ``stream=True`` it returns an iterator over each batch's outputs, which holds one batch at a time. All
    processes must read it equally far.
    """
    forward = built_step(step, None, device, precision)
    batches = in_dataset_order(_batched(data, batch_size, collate=collate, workers=workers))
    chain = forward ** predictions_of(forward)
    if stream:
        cursor = Cursor(batches, training=False, in_loop=False)
        return _undisturbed(_streamed(chain ** To("cpu"), module, cursor), module)
    collected: list[Any] = []
    _run(chain ** Collect(pad) ** collected.append, module, batches, name="predict")
    return collected[0]


def _streamed(chain: Operation, module: nn.Module, cursor: Cursor) -> Generator[Any, None, None]:
    """Batches are dealt to the processes in turn, so one from each, in the order of ranks, is the data's order."""
    try:
        batches = cursor.open()
        while True:
            own = [chain(module, batch) for batch, _ in itertools.islice(batches, 1)]
            outputs = [output for share in ranks.gather(own) for output in share]
            if not outputs:
                return
            yield from outputs
    finally:
        cursor.release()


def _undisturbed(outputs: Generator[Any, None, None], module: nn.Module) -> Iterator[Any]:
    """The caller runs between batches, and finds its own modes there."""
    with contextlib.closing(outputs):
        while True:
            outer = current.get()
            numbers = contextlib.nullcontext() if outer is None else outer.run.own_rng()
            with numbers, evaluating([module]):
                taken = list(itertools.islice(outputs, 1))
            if not taken:
                return
            yield taken[0]
