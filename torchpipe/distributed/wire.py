"""A fast all-reduce of a few numbers, which gives their sum, minimum and maximum over the ranks, or of a small tensor.

The ranks exchange item counts and flags in each batch. A gloo all-reduce takes about a millisecond however
small it is, as long as a small model's whole step. Plain sockets to rank 0 take a fiftieth of that.
"""

import contextlib
import functools
import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchpipe.distributed import ranks, sockets

ROW_LENGTH = 10
MOST_BYTES = 1 << 20  # that rank 0 receives to sum a tensor. Beyond that, gloo's ring is faster.
_ROW = struct.Struct(f"<{ROW_LENGTH}d")
_REPLY = struct.Struct(f"<{3 * ROW_LENGTH}d")


class Column(NamedTuple):
    """The sum, minimum and maximum of one number over all ranks."""

    total: float
    least: float
    most: float


class Wire:
    """Each rank sends a row of numbers to rank 0, which replies with the reduced columns. Traffic grows linearly.

    If the sockets cannot be opened, the process group carries the same messages.
    """

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        self._rank = ranks.rank()
        self._world = ranks.world_size()
        self._timeout = ranks.timeout()
        self._peers = sockets.connect()
        for peer in self._peers.values():
            peer.settimeout(self._timeout.total_seconds())
            weakref.finalize(self, peer.close)

    def columns(self, values: Sequence[float]) -> list[Column]:
        """All-reduce each of ``values``. All ranks must call this. A shorter row is padded with zeros."""
        row = [*values, *[0.0] * (ROW_LENGTH - len(values))]
        reply = self._by_socket(row) if self._peers else self._by_group(row)
        return [Column(*reply[start : start + 3]) for start in range(0, 3 * len(values), 3)]

    @property
    def has_sockets(self) -> bool:
        return bool(self._peers)

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        """For messages to ranks that may be waiting elsewhere. After a TimeoutError the Wire is spoiled."""
        try:
            for peer in self._peers.values():
                peer.settimeout(seconds)
            yield
        finally:
            for peer in self._peers.values():
                peer.settimeout(self._timeout.total_seconds())

    def can_sum(self, vector: torch.Tensor) -> bool:
        return self.has_sockets and vector.is_cpu and vector.nbytes * (self._world - 1) <= MOST_BYTES

    def sum(self, vector: torch.Tensor) -> None:
        """All-reduce a small vector in place, in rank order."""
        content = vector.view(torch.uint8).numpy().data
        if self._rank != 0:
            self._send(0, content)
            self._receive_into(0, content)
            return
        theirs = torch.empty_like(vector)
        for other in self._peers:
            self._receive_into(other, theirs.view(torch.uint8).numpy().data)
            vector += theirs
        for other in self._peers:
            self._send(other, content)

    def _by_socket(self, row: list[float]) -> Sequence[float]:
        if self._rank != 0:
            self._send(0, _ROW.pack(*row))
            return _REPLY.unpack(self._receive(0, _REPLY.size))
        reply = _reply([row, *(_ROW.unpack(self._receive(other, _ROW.size)) for other in self._peers)])
        packed = _REPLY.pack(*reply)
        for other in self._peers:
            self._send(other, packed)
        return _REPLY.unpack(packed)  # the same floats that the other ranks get

    def _by_group(self, row: list[float]) -> Sequence[float]:
        own = torch.tensor(row, dtype=torch.float64, device="cpu")
        table = own.new_empty(self._world, ROW_LENGTH) if self._rank == 0 else None
        dist.gather(own, None if table is None else list(table), dst=0, group=self._group())
        reply = own.new_empty(3 * ROW_LENGTH) if table is None else own.new_tensor(_reply(table.tolist()))
        dist.broadcast(reply, src=0, group=self._group())
        return reply.tolist()

    def _send(self, other: int, message: bytes | memoryview) -> None:
        try:
            self._peers[other].sendall(message)
        except ConnectionError:
            raise _ended(other) from None

    def _receive(self, other: int, size: int) -> bytearray:
        self._receive_into(other, memoryview(received := bytearray(size)))
        return received

    def _receive_into(self, other: int, rest: memoryview) -> None:
        while rest:
            try:
                count = self._peers[other].recv_into(rest)
            except TimeoutError:
                raise TimeoutError(
                    f"Rank {other} has not answered within the process group's timeout of {self._timeout}. A rank "
                    "hangs, or the network is down. If one only needs longer, start the group yourself, with "
                    "torch.distributed.init_process_group(timeout=...)."
                ) from None
            except ConnectionError:
                count = 0
            if not count:
                raise _ended(other)
            rest = rest[count:]


def _reply(rows: Iterable[Sequence[float]]) -> list[float]:
    """Reduce the rows. They are in rank order, so the sums are deterministic."""
    return [number for column in zip(*rows) for number in (sum(column), min(column), max(column))]


def _ended(other: int) -> ConnectionError:
    return ConnectionError(f"Rank {other} has ended. Its own output has the cause.")


_wire_of = functools.lru_cache(maxsize=1)(Wire)


def wire() -> Wire:
    """The Wire of the default process group. All ranks must make their first call together."""
    return _wire_of(ranks.connect())
