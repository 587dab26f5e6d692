"""A few numbers from every rank to every rank, quickly.

The ranks compare notes twice a batch. A gloo all-reduce takes about a millisecond however small it is, which is as
long as a small model's whole step; a message through rank 0 takes a fiftieth of that.
"""

import contextlib
import functools
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchpipe.base import ranks

ROW_LENGTH = 6
_ROW = struct.Struct(f"<{ROW_LENGTH}d")
_GREETING = struct.Struct("<16sI")
_CONNECT_SECONDS = 5.0


class Wire:
    """Sockets from each rank to rank 0. Where those cannot be had, the process group carries the rows."""

    def __init__(self, group: Any) -> None:
        self._group, self._rank, self._world = weakref.ref(group), ranks.rank(), ranks.world_size()
        self._peers = self._connect()
        for peer in self._peers:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.settimeout(dist.constants.default_pg_timeout.total_seconds())
            weakref.finalize(self, peer.close)

    def _connect(self) -> list[socket.socket]:
        one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(self._world)
        host = "127.0.0.1" if one_machine else os.environ.get("MASTER_ADDR")  # where rank 0 is
        server = own = None
        with contextlib.suppress(OSError):
            if self._rank == 0 and host:
                server = socket.create_server((host if one_machine else "", 0), backlog=self._world)
        port, secret = ranks.share((server and server.getsockname()[1], secrets.token_bytes(16)))
        with contextlib.suppress(OSError):
            if self._rank != 0 and host and port:
                own = socket.create_connection((host, port), _CONNECT_SECONDS)
                own.sendall(_GREETING.pack(secret, self._rank))
        peers = [] if own is None else [own]
        all_called = all(ranks.gather(bool(server or own)))
        if server is not None:
            with server, contextlib.suppress(OSError):
                peers = self._accept(server, secret) if all_called else []
        if all(ranks.gather(bool(peers))):
            return peers
        for peer in peers:
            peer.close()
        return []

    def _accept(self, server: socket.socket, secret: bytes) -> list[socket.socket]:
        server.settimeout(_CONNECT_SECONDS)
        found: dict[int, socket.socket] = {}
        while len(found) < self._world - 1:
            peer, _ = server.accept()
            peer.settimeout(_CONNECT_SECONDS)
            given, rank = _GREETING.unpack(_receive(peer, _GREETING.size))
            if secrets.compare_digest(given, secret):
                found[rank] = peer
            else:
                peer.close()
        return [found[rank] for rank in sorted(found)]

    def rows(self, values: Sequence[float]) -> list[Sequence[float]]:
        """Every rank's ``values``, filled up with zeros. All ranks must call it."""
        row = [*values, *[0.0] * (ROW_LENGTH - len(values))]
        if not self._peers:
            table = torch.zeros(self._world, ROW_LENGTH, dtype=torch.float64, device="cpu")
            table[self._rank] = torch.tensor(row, dtype=torch.float64, device="cpu")
            dist.all_reduce(table, group=self._group())
            return list(table.tolist())
        if self._rank == 0:
            whole = b"".join([_ROW.pack(*row), *(_receive(peer, _ROW.size) for peer in self._peers)])
            for peer in self._peers:
                peer.sendall(whole)
        else:
            self._peers[0].sendall(_ROW.pack(*row))
            whole = _receive(self._peers[0], _ROW.size * self._world)
        return list(_ROW.iter_unpack(whole))


def _receive(peer: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (part := peer.recv(size - len(received))):
            raise ConnectionError("Another rank has ended. Its own output has the cause.")
        received += part
    return received


_wire_of = functools.lru_cache(maxsize=1)(Wire)


def wire() -> Wire:
    """The one wire of this process group. All ranks must make their first call together."""
    return _wire_of(ranks.connect())
