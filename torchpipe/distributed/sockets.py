"""Opening a TCP socket from each rank to rank 0, for the fast all-reduce in ``wire.py``."""

import contextlib
import os
import secrets
import selectors
import socket
import struct
import time

from torchpipe.distributed import ranks
from torchpipe.utils import launcher

_HANDSHAKE = struct.Struct("<16sI")  # a secret that was broadcast through the process group, and the rank
PATIENCE_SECONDS = 10.0


def connect() -> dict[int, socket.socket]:
    """This rank's sockets, by the rank at their other end. All ranks call this. If any fails, all get ``{}``."""
    host = _host()
    peers: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as listening:
        server = None
        if ranks.rank() == 0 and host is not None:
            with contextlib.suppress(OSError):
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                server = listening.enter_context(socket.create_server((host, 0), family=family, backlog=4096))
        own_port = None if server is None else server.getsockname()[1]
        port, secret = ranks.share((own_port, secrets.token_bytes(16)))
        with contextlib.suppress(OSError):
            if server is not None:
                peers = _accept(server, secret, ranks.world_size() - 1)
            elif port is not None:
                peers[0] = socket.create_connection((host, port), PATIENCE_SECONDS)
                peers[0].sendall(_HANDSHAKE.pack(secret, ranks.rank()))
    # Only rank 0 knows that every handshake has arrived.
    if not ranks.share(len(peers) == ranks.world_size() - 1):
        for peer in peers.values():
            peer.close()
        return {}
    for peer in peers.values():
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return dict(sorted(peers.items()))


def _host() -> str | None:
    """The address at which rank 0 listens, as the last rank resolves it.

    Rank 0's own machine may resolve its host name to a loopback address, as Debian does.
    """
    launch = launcher.launch()
    address = None
    if launch is not None and launch.is_on_one_machine:
        address = "127.0.0.1"
    elif "MASTER_ADDR" in os.environ:
        with contextlib.suppress(OSError):
            address = str(socket.getaddrinfo(os.environ["MASTER_ADDR"], None, type=socket.SOCK_STREAM)[0][4][0])
    return ranks.share(address, source=ranks.world_size() - 1)


def _accept(server: socket.socket, secret: bytes, count: int) -> dict[int, socket.socket]:
    """Accept the clients that send the secret. All are read concurrently, so a silent stranger delays no rank."""
    found: dict[int, socket.socket] = {}
    received: dict[socket.socket, bytes] = {}
    deadline = time.monotonic() + PATIENCE_SECONDS
    server.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ, server)
        try:
            while len(found) < count and (left := deadline - time.monotonic()) > 0:
                for client in [key.data for key, _ in selector.select(left)]:
                    if client is server:
                        with contextlib.suppress(
                            ConnectionError, BlockingIOError
                        ):  # the client has disconnected already
                            client, _ = server.accept()
                            received[client] = b""
                            selector.register(client, selectors.EVENT_READ, client)
                        continue
                    part = _read(client, _HANDSHAKE.size - len(received[client]))
                    received[client] += part
                    if part and len(received[client]) < _HANDSHAKE.size:
                        continue
                    selector.unregister(client)
                    if (rank := _rank_in(received.pop(client), secret)) is None:
                        client.close()
                    else:
                        found[rank] = client
                        deadline = time.monotonic() + PATIENCE_SECONDS
        finally:
            for client in received:
                client.close()
    return found


def _read(client: socket.socket, most: int) -> bytes:
    try:
        return client.recv(most)
    except OSError:
        return b""


def _rank_in(handshake: bytes, secret: bytes) -> int | None:
    if len(handshake) != _HANDSHAKE.size:
        return None
    given, rank = _HANDSHAKE.unpack(handshake)
    return int(rank) if secrets.compare_digest(given, secret) else None
