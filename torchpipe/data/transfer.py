"""Copying batches to a Feed's device. On CUDA they are pinned, and large ones are prefetched on a side stream."""

import contextlib
import itertools
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch import Tensor

from torchpipe.data.executors import in_threads
from torchpipe.data.fetcher import Batch
from torchpipe.data.table import Table
from torchpipe.utils import nested
from torchpipe.utils.devices import ASYNC_COPY_DEVICES, upload

_FRACTION_OF_FREE_MEMORY = 0.25  # the model's activations and optimizer state are still to come
MIN_PREFETCHED_BYTES = 1 << 20  # a smaller batch is copied in less time than it takes to hand it to a thread


class Transfer:
    """Copies to one device. Every call to the device's runtime goes through ``torch.get_device_module``."""

    def __init__(self, device: torch.device, prefetch: int) -> None:
        self.device = device
        self.is_async = device.type in ASYNC_COPY_DEVICES
        self._prefetch = prefetch
        # One stream for the Feed's whole life, since the caching allocator has a separate pool for each stream.
        self._stream: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Transfer, (self.device, self._prefetch)

    def has_room_for(self, table: Table) -> bool:
        """Whether the whole table is small enough to keep on the device."""
        if not self.is_async or (size := table.numeric_bytes()) is None:
            return False
        free, _ = torch.get_device_module(self.device).mem_get_info(self.device)
        return bool(size <= free * _FRACTION_OF_FREE_MEMORY)

    def __call__(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        if not self.is_async:
            yield from ((nested.to_device(batch, self.device), size) for batch, size in batches)
            return
        waiting, move = iter(batches), nested.mover(self.device)
        send = nested.for_moving(lambda leaf: upload(leaf, self.device) if _is_uploaded(leaf) else move(leaf))
        for batch, size in waiting:
            if sum(leaf.nbytes for leaf in nested.leaves(batch) if _is_uploaded(leaf)) < MIN_PREFETCHED_BYTES:
                yield nested.map_leaves(send, batch), size
            else:
                yield from self._prefetched(itertools.chain([(batch, size)], waiting))

    def _prefetched(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        runtime = torch.get_device_module(self.device)
        if self._stream is None:
            self._stream = runtime.Stream(self.device)
        with contextlib.closing(in_threads(self._begin_copy, batches, 1, self._prefetch)) as started:
            for batch, size, copies, arrived in started:
                consumer = runtime.current_stream(self.device)
                consumer.wait_event(arrived)  # waiting for the stream would also wait for later batches
                for tensor in copies:
                    tensor.record_stream(consumer)  # otherwise a later batch could reuse its memory too early
                # The remaining leaves have their own `to`, or are on another device. They use the consumer's stream.
                yield nested.to_device(batch, self.device), size

    def _begin_copy(self, item: Batch) -> tuple[Any, int | None, list[Tensor], Any]:
        runtime, copies = torch.get_device_module(self.device), []

        @nested.for_moving
        def send(tensor: Any) -> Any:
            if not _is_uploaded(tensor):
                return tensor
            copies.append(upload(tensor, self.device))
            return copies[-1]

        with runtime.device(self.device), runtime.stream(self._stream):
            batch = nested.map_leaves(send, item[0])
            return batch, item[1], copies, self._stream.record_event()


def _is_uploaded(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cpu and leaf.layout == torch.strided and not leaf.requires_grad
