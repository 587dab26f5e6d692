"""Measure inference latency and throughput."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.models.calling import args_and_kwargs, copy_to
from torchpipe.ops.steps import Precision
from torchpipe.utils import nested, rng_state
from torchpipe.utils.batches import samples_in
from torchpipe.utils.devices import Device, device_of, resolve_device
from torchpipe.utils.errors import one_of, whole_number
from torchpipe.utils.modules import evaluating

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass(frozen=True)
class Timing:
    """The duration of each measured batch, in ``seconds``, and its number of samples, in ``sizes``."""

    seconds: list[float]
    sizes: list[int]

    @property
    def per_batch(self) -> float:
        """The mean seconds per batch."""
        return sum(self.seconds) / len(self.seconds)

    @property
    def per_item(self) -> float:
        """The total seconds divided by the total number of samples."""
        return sum(self.seconds) / sum(self.sizes)

    def percentile(self, percent: float, *, per_item: bool = False) -> float:
        """A percentile of the seconds per batch, or with ``per_item`` of the seconds per sample."""
        return float(np.percentile(np.divide(self.seconds, self.sizes if per_item else 1), percent))

    def __repr__(self) -> str:
        spread = ", ".join(f"p{percent} {1e3 * self.percentile(percent):.3f}" for percent in (50, 90, 99))
        return (
            f"{1e3 * self.per_batch:.3f} ms/batch ({spread}), "
            f"{1e3 * self.per_item:.4f} ms/item, {1 / self.per_item:,.1f} items/s"
        )


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """The result of :func:`benchmark`. It prints as a short report.

    Attributes:
        model: The forward pass alone.
        end_to_end: Copying the inputs to the device, the forward pass, and copying the outputs to the CPU.
        device: The device that ran the model.
    """

    model: Timing
    end_to_end: Timing
    device: torch.device

    def __repr__(self) -> str:
        heading = f"{len(self.model.seconds)} batches on {self.device}"
        return f"{heading}\nmodel:      {self.model}\nend to end: {self.end_to_end}"


def benchmark(
    module: nn.Module,
    batches: Iterable[Any],
    *,
    device: Device | None = None,
    precision: Precision | None = None,
    warmup: int = 10,
    runs: int = 100,
) -> Benchmark:
    """Time inference, in eval mode and without gradients. The module is not changed.

    Args:
        module: The model.
        batches: A list of batches, a Feed or a DataLoader. A batch is a tensor, ``(inputs, targets)`` or a mapping.
            The batches are repeated if there are too few. Data loading is not timed.
        device: Where to run. If the module is on another device, a copy is timed.
        precision: ``"bf16"`` or ``"fp16"`` for autocast.
        warmup: How many batches run before the clock starts.
        runs: How many batches are timed.
    """
    if isinstance(batches, (Tensor, Mapping)):
        raise TypeError("batches is an iterable of batches. To time one batch, pass [batch].")
    dtype = _PRECISIONS[one_of("precision", precision, *_PRECISIONS)]
    count = whole_number("warmup", warmup, 0) + whole_number("runs", runs)
    cpu = torch.device("cpu")
    current = device_of(module) or cpu
    target = current if device is None else resolve_device(device)
    if target != current:
        module = copy_to(module, target)

    def clock() -> float:
        if target.type != "cpu":
            torch.accelerator.synchronize(target)  # kernel launches are asynchronous
        return time.perf_counter()

    rows = []
    with rng_state.preserved(), evaluating([module]), torch.no_grad():
        for batch in itertools.islice(itertools.cycle(batches), count):
            inputs = args_and_kwargs((batch[0],) if isinstance(batch, (tuple, list)) else batch)
            start = clock()
            args, kwargs = nested.to_device(inputs, target)
            with torch.autocast(target.type, dtype, enabled=dtype is not None):
                forward_start = clock()
                outputs = module(*args, **kwargs)
                forward_end = clock()
            nested.to_device(outputs, cpu)
            rows.append((forward_end - forward_start, clock() - start, samples_in(batch)))
    if not rows:
        raise ValueError("batches is empty.")
    model, end_to_end, sizes = map(list, zip(*rows[warmup:]))
    return Benchmark(Timing(model, sizes), Timing(end_to_end, sizes), target)
