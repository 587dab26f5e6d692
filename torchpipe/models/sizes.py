"""Measure a model's size and a device's memory, and format byte counts."""

import contextlib
import dataclasses
import os
import re
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from torchpipe.utils.devices import Device, resolve_device
from torchpipe.utils.errors import require
from torchpipe.utils.modules import plain_name
from torchpipe.utils.text import text_table

_PREFIXES = "KMGTPE"
_SIZE = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(i?))?B?\s*", re.IGNORECASE)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def format_size(size: float) -> str:
    """Format a number of bytes in binary units: ``format_size(1536) == "1.50 KiB"``."""
    if abs(size) < 1024:
        return f"{size:.0f} B"
    power = 1
    while abs(round(size / 1024**power, 2)) >= 1024 and power < len(_PREFIXES):
        power += 1
    return f"{size / 1024**power:.2f} {_PREFIXES[power - 1]}iB"


def parse_size(text: str) -> int:
    """Parse ``"1.5 GiB"`` (powers of 1024), ``"200MB"`` or ``"200M"`` (powers of 1000), or ``"512"`` into bytes."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f'{text!r} is not a size. Write a number, with a point and no commas, and a unit: "1.5 GiB".')
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    unit: int = (1024 if binary else 1000) ** power
    return round(Fraction(number) * unit)


class Memory(NamedTuple):
    """Bytes of memory: ``used`` and ``total``. It prints in readable units."""

    used: int
    total: int

    def __repr__(self) -> str:
        return f"{format_size(self.used)} of {format_size(self.total)}"


def memory(device: Device = "cpu") -> Memory:
    """Return a device's used and total memory.

    On the CPU these are this process's resident memory and the machine's or container's limit. Outside Linux that
    needs psutil. On CUDA they cover the whole GPU, including other processes.
    """
    chosen = resolve_device(device)
    if chosen.type == "cuda":
        free, total = torch.cuda.mem_get_info(chosen)
        return Memory(total - free, total)
    if chosen.type == "mps":
        return Memory(torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory())
    if chosen.type != "cpu":
        raise ValueError(f"Memory can be read on cpu, cuda and mps, not on {chosen}.")
    pages = Path("/proc/self/statm")
    if not pages.exists():
        psutil = require("psutil", "bench", "Reading the memory in use outside Linux")
        return Memory(psutil.Process().memory_info().rss, psutil.virtual_memory().total)
    page = os.sysconf("SC_PAGE_SIZE")
    total = os.sysconf("SC_PHYS_PAGES") * page
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            total = min(total, int(Path(limit).read_text()))
    return Memory(int(pages.read_text().split()[1]) * page, total)


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    numel: int
    bytes: int
    role: str


@dataclasses.dataclass(frozen=True)
class Summary:
    """The result of :func:`summary`. It prints as a table.

    Attributes:
        rows: A named tuple for each tensor: ``name``, ``shape``, ``dtype``, ``numel``, ``bytes`` and ``role``, which is
            ``"trainable"``, ``"frozen"`` or ``"buffer"``.
        parameters: The number of elements in all parameters.
        trainable: The number of elements in the parameters that require a gradient.
        bytes: The size of parameters and buffers together.
    """

    rows: list[Row]
    parameters: int
    trainable: int
    bytes: int

    def __repr__(self) -> str:
        rows = [
            (name, str(shape), str(dtype).removeprefix("torch."), f"{count:,}", format_size(size), role)
            for name, shape, dtype, count, size, role in self.rows
        ]
        totals = f"{self.parameters:,} parameters, {self.trainable:,} trainable, {format_size(self.bytes)} with buffers"
        return text_table(("name", "shape", "dtype", "count", "size", "role"), rows, left=3) + f"\n{totals}"


def summary(module: nn.Module) -> Summary:
    """List a model's parameters and buffers without running it. A tied weight counts once."""
    rows = []
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")
        role = "buffer" if not isinstance(tensor, nn.Parameter) else "trainable" if tensor.requires_grad else "frozen"
        count = tensor.numel()
        size = count * tensor.element_size()
        rows.append(Row(plain_name(module, name), tuple(tensor.shape), tensor.dtype, count, size, role))
    return Summary(
        rows,
        parameters=sum(row.numel for row in rows if row.role != "buffer"),
        trainable=sum(row.numel for row in rows if row.role == "trainable"),
        bytes=sum(row.bytes for row in rows),
    )
