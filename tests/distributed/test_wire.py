"""The messages between ranks: their values, their size, their sockets and their timeout."""

import datetime
import math
import os
import socket
import struct
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.helpers import batches, learn, plain_net, run, sgd, step
from torchpipe import Epoch
from torchpipe.distributed import launch, rank, ranks, sockets
from torchpipe.distributed.wire import Wire, wire

EXPECTED = [(3, 0, 2), (math.inf, math.inf, math.inf), (0.1 + 0.2 + 0.3, 0.1, 0.3)]


def on_all(fn, processes=2):
    return launch(lambda: ranks.gather(fn()), processes)


def exchanged():
    """Whether it went by socket, and the answer."""
    return bool(wire()._peers), wire().columns((rank(), math.inf, (0.1, 0.2, 0.3)[rank()]))


def assert_exchanged(results, by_socket):
    for result in results:
        assert result[0] is by_socket
        torch.testing.assert_close(result[1], EXPECTED, rtol=0, atol=1e-15, check_dtype=False)


@pytest.mark.parametrize("machines, address", [(1, "127.0.0.1"), (2, "127.0.0.2")])
def test_rank_zero_listens_at_one_address_and_outlasts_strays(machines, address):
    def visited():
        strays, listened, create = [], [], socket.create_server

        def create_and_visit(*arguments, **options):
            server = create(*arguments, **options)
            listened.append(server.getsockname())
            for words in (b"", b"GET", b"GET / HTTP/1.1\r\n" * 9, struct.pack("<16sI", b"not the secret", 1), None):
                strays.append(stray := socket.create_connection(listened[0]))
                stray.close() if words is None else stray.sendall(words)
            return server

        os.environ.update(MASTER_ADDR="127.0.0.2", LOCAL_WORLD_SIZE="3" if machines == 1 else "2")
        with mock.patch.object(socket, "create_server", create_and_visit):
            result = exchanged()
        if rank() == 0:
            assert [host for host, _ in listened] == [address]
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(listened[0])
        return result

    assert_exchanged(on_all(visited, 3), by_socket=True)


@pytest.mark.parametrize("trouble", ["no address", "one rank cannot call"])
def test_without_sockets_the_process_group_carries_the_messages(trouble):
    def troubled():
        sockets.PATIENCE_SECONDS = 0.3
        if trouble == "no address":
            del os.environ["LOCAL_WORLD_SIZE"], os.environ["MASTER_ADDR"]
        elif rank() == 1:
            socket.create_connection = mock.Mock(side_effect=ConnectionRefusedError)
        return exchanged()

    assert_exchanged(on_all(troubled, 3), by_socket=False)


def test_an_update_sends_each_rank_the_same_bytes_however_many_there_are():
    def sent():
        wire().can_sum = lambda _: False  # as for a model of any size worth several processes
        net = plain_net()
        net.register_parameter("unused", torch.nn.Parameter(torch.zeros(1)))
        counts = []
        with (
            mock.patch.object(Wire, "_send", autospec=True, side_effect=Wire._send) as send,
            mock.patch.object(dist, "all_gather_object", side_effect=dist.all_gather_object) as gather,
        ):

            def count(_):
                counts.append((sum(len(call.args[2]) for call in send.call_args_list), gather.call_count))

            run(Epoch(step() ** learn(sgd(net)) ** count, net, batches(12)))
        return [after - before for before, after in zip(*counts[1:3])]

    messages = 2  # the second, because `count` might stop the run
    for processes in (2, 4):
        others = processes - 1
        assert on_all(sent, processes) == [[others * messages * 240, 0]] + [[messages * 80, 0]] * others


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_small_vector_is_summed_in_rank_order_and_a_large_one_is_left_to_the_group(dtype):
    def vector(number):
        return torch.randn(60_000, generator=torch.Generator().manual_seed(number)).to(dtype)

    def summed():
        wire().sum(own := vector(rank()))
        return own, wire().can_sum(own), wire().can_sum(own.repeat(9))

    for total, *can_sum in on_all(summed, 3):
        assert total.equal(vector(0) + vector(1) + vector(2)) and can_sum == [True, False]


def start_own_group(folder, backend, seconds):
    number = rank()
    dist.barrier()
    dist.destroy_process_group()
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=2, rank=number)


def test_a_long_timeout_holds_for_the_side_group_and_the_wire(tmp_path):
    def timeouts():
        start_own_group(tmp_path, "gloo", 3 * 3600)
        with mock.patch.object(dist, "get_backend", return_value="nccl"):
            side = ranks.connect()
        assert side is not dist.group.WORLD
        (peer,) = wire()._peers.values()
        return side._get_backend(torch.device("cpu")).options._timeout.total_seconds(), peer.gettimeout()

    assert on_all(timeouts) == [(3 * 3600, 3 * 3600)] * 2


@pytest.mark.timeout(100)
def test_a_rank_that_hangs_fails_the_others_after_the_groups_timeout(tmp_path):
    def hanging():
        net = plain_net()
        chain = step() ** learn(sgd(net)) ** (lambda _: time.sleep(600 * rank()))
        start_own_group(tmp_path, "gloo", 4)
        run(Epoch(chain, net, batches()))

    with pytest.raises(TimeoutError, match=r"Rank 1 has not answered .* 0:00:04"):
        launch(hanging, 2)
