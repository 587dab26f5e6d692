"""Run a model over data once, without training: evaluate and predict."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import nn

from torchpipe.accumulators import Collect
from torchpipe.core.context import current
from torchpipe.core.direct import DirectCalls
from torchpipe.core.operation import Operation
from torchpipe.data.cursor import Cursor
from torchpipe.data.order import in_dataset_order
from torchpipe.distributed import ranks
from torchpipe.flow import Split, To
from torchpipe.loop.epoch import Epoch
from torchpipe.ops.steps import Precision
from torchpipe.recipes import option_checks, parts
from torchpipe.recipes.parts import AnyStep, Collate, Criteria, Metrics, Size
from torchpipe.recipes.steps import Supervised
from torchpipe.slicing.sliced_step import checked_micro_batch, slice_steps
from torchpipe.utils.devices import Device, named_roots
from torchpipe.utils.modules import evaluating, has_collectives_in_forward
from torchpipe.utils.nested import map_tensors, to_device
from torchpipe.utils.sharding import on_cpu, reshard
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
    micro_batch: int | Literal["auto"] | None = None,
) -> dict[str, Any]:
    """Return the loss and the metrics over ``data``, by name. The arguments are those of :func:`recipe`.

    With metrics, the loss is left out if neither a criterion nor the model gives one. The module's train and eval modes
    are restored afterwards. The module stays on its device unless ``device`` is given.
    """
    option_checks.check_model(module, step)
    forward = parts.build_step(step, criterion, device, precision)
    report = parts.logging_branches(forward, option_checks.checked_metrics("metrics", metrics), needs_loss=False)
    batches = _as_batches(data, batch_size, collate=collate, workers=workers)
    return _run_epoch(forward ** Split(*report), module, batches, size=size, compile=compile, micro_batch=micro_batch)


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
    micro_batch: int | Literal["auto"] | None = None,
) -> Any:
    """Return the module's outputs for ``data``, on the CPU and in the data's order. Targets are ignored.

    The batches' outputs are concatenated field by field. An output that has ``logits`` is reduced to its logits.
    With several processes, the ranks share the batches and every rank gets the whole result. ``pad`` is the value that
    pads batches of different shapes; without ``pad`` they are an error. The other arguments are as in :func:`evaluate`.

    ``stream=True`` returns an iterator over each batch's outputs, which keeps one batch in memory at a time.
    Every rank must take the same number of batches from the iterator.

    It reads a copy of a Feed or DataLoader:

    - All samples in order, despite ``shuffle``, ``drop_last``, ``by_length``, or torch's random, weighted or
      distributed samplers.
    - A SubsetRandomSampler's indices as they are listed, a fixed sampler's in its order, and sorted those of any other
      that shuffles. A stream is read in one worker.
    - It refuses any other sampler that picks new samples in each pass, a shuffled Hugging Face stream, and a mapping of
      Feeds of different lengths.
    """
    option_checks.check_model(module, step)
    forward = parts.build_step(step, None, device, precision)
    batches = in_dataset_order(_as_batches(data, batch_size, collate=collate, workers=workers))
    chain = forward ** parts.select_fields(forward, "predictions")
    if stream:
        cursor = Cursor(batches, training=False, in_loop=False)
        calls = DirectCalls(chain ** To("cpu"))
        slice_steps(calls.plan, checked_micro_batch(micro_batch), None)
        return _stream_outputs(calls, module, cursor)
    collected: list[Any] = []
    _run_epoch(chain ** Collect(pad) ** collected.append, module, batches, name="predict", micro_batch=micro_batch)
    return collected[0]


def _as_batches(data: Any, batch_size: int | None, **feed_options: Any) -> Any:
    batches = parts.as_batches(data, batch_size, **feed_options)
    option_checks.check_batching_options(batches is not data, **feed_options)
    return batches


def _protect_training_rng() -> contextlib.AbstractContextManager[None]:
    """Inside a running Loop, keep training's RNG state. Outside a Loop, use the global RNG as a plain loop does."""
    outer = current.get()
    return contextlib.nullcontext() if outer is None else outer.run.own_rng()


def _run_epoch(chain: Operation, module: nn.Module, batches: Any, **options: Any) -> dict[str, Any]:
    epoch = Epoch(chain, module, batches, train=False, **options)
    epoch.__draws_freely__ = True
    with _protect_training_rng():
        return epoch.run()


def _stream_outputs(calls: DirectCalls, module: nn.Module, cursor: Cursor) -> Iterator[Any]:
    """Yield each batch's outputs. Batches are sharded round-robin, so gathering one per rank keeps the data's order."""
    mesh = parts.mesh_of(module)
    cursor.join(mesh)
    needs_all_ranks = mesh is not None and has_collectives_in_forward(module)
    calls.scope.module = module
    batches = None
    try:
        while True:
            # The modes are restored before the caller gets an output.
            with _protect_training_rng(), evaluating(named_roots(module).values()):
                with calls.scope.entered():  # so that the data's transforms see an evaluation
                    batches = cursor.open() if batches is None else batches
                    own = [batch for batch, _ in itertools.islice(batches, 1)]
                padding = _padding(own) if needs_all_ranks else []
                local = [calls.call(module, batch) for batch in own or padding][: len(own)]
            of_ranks = ranks.gather(map_tensors(on_cpu, local) if needs_all_ranks else local)
            outputs = [output for rank in (mesh.leaders if mesh else [0]) for output in of_ranks[rank]]
            if not outputs:
                return
            yield from outputs
    finally:
        cursor.release()
        reshard(named_roots(module).values() if needs_all_ranks else ())


def _padding(own: list[Any]) -> list[Any]:
    """Another rank's batch, in a list, if only some ranks have one."""
    counts = ranks.gather(len(own))
    return ranks.share(to_device(own, torch.device("cpu")), counts.index(1)) if 0 < sum(counts) < len(counts) else []
