"""The check for non-finite gradients is part of the recorded step."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import batches, network
from tests.compile.stand_in import HostReads
from tests.helpers import learn


def training(data):
    torch.manual_seed(0)
    net = network(nn.BatchNorm1d(8))
    optimizer, ema = torch.optim.AdamW(net.parameters(), 0.05), tp.EMA(net, 0.5)
    chain = tp.Step(functional.cross_entropy) ** learn(optimizer) ** ema

    def state():
        return copy.deepcopy((net.state_dict(), optimizer.state_dict()["state"], ema.module.state_dict()))

    return tp.Epoch(chain, net, data, compile=True), state


class Counted:
    """Batches that note how often the host has read a tensor when each is fetched."""

    def __init__(self, batches, reads):
        self.batches, self.reads, self.counts = batches, reads, []

    def __iter__(self):
        for batch in self.batches:
            self.counts.append(self.reads.count)
            yield batch


def test_a_batch_makes_no_host_sync_and_its_graph_has_the_check(graphs):
    reads = HostReads()
    data = Counted(batches(*[8] * 10), reads)
    epoch, _ = training(data)
    with reads:
        epoch.run()
        first, data.counts = graphs.replays, []
        epoch.run()
    assert len(data.counts) == 10 and data.counts[0] == data.counts[-1] < reads.count
    steps = [graphs.graphs[each] for each in graphs.replayed[first:] if "_fused_adamw_" in graphs.graphs[each]]
    assert len(steps) == 10
    for operators in steps:
        assert operators.index("_foreach_norm") < operators.index("masked_fill_") < operators.index("_fused_adamw_")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_in_a_replay_reaches_no_weight_buffer_moment_or_average(graphs, value):
    data = batches(*[8] * 14)
    epoch, state = training(data[:10])
    epoch.run()
    expected = state()
    data[10][0][5, 2] = value
    epoch, state = training(data)
    first = graphs.replays
    with pytest.raises(tp.NonFiniteError, match=r"Update 10 .*Row 5 of batch 10 .*in layer '0'"):
        epoch.run()
    assert graphs.replays - first >= 2 * 8  # the later batches have run, and have been held back
    torch.testing.assert_close(state(), expected, rtol=0, atol=0)
