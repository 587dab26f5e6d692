"""Joining a pass's outputs."""

import numpy as np
import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.hugging_face import reported


class Calls(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.forward = fn


@pytest.mark.parametrize("count, size", [(12, 4), (10, 4), (5, 2), (7, 7)])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_state_is_joined_along_its_samples(kind, count, size):
    net, x = kind(4, 3, num_layers=2, batch_first=True).requires_grad_(False), torch.randn(count, 5, 4)
    torch.testing.assert_close(tp.predict(net, x, batch_size=size), net(x))


@pytest.mark.parametrize("count, size", [(6, 3), (5, 2)])
def test_a_list_of_heads_stays_heads_and_a_list_of_samples_samples(count, size):
    x = torch.randn(count, 4)
    torch.testing.assert_close(tp.predict(Calls(lambda x: [x + 1, x - 1]), x, batch_size=size), (x + 1, x - 1))
    torch.testing.assert_close(tp.predict(Calls(list), x, batch_size=size), list(x))


def test_where_both_readings_fit_it_refuses():
    with pytest.raises(tp.PipelineError, match=r"samples, or several outputs.*as a tuple"):
        tp.predict(Calls(lambda x: [x + 1, x - 1]), torch.randn(6, 4), batch_size=2)
    with pytest.raises(tp.PipelineError, match="either of its first two dimensions"):
        tp.predict(nn.GRU(4, 3, num_layers=4, batch_first=True), torch.randn(6, 5, 4), batch_size=2)
    heads = tp.Lambda(lambda x: [x, x]) ** tp.Collect() ** tp.Log("all")
    assert "several outputs" in reported(tp.Epoch(heads, nn.Identity(), tp.Feed(torch.randn(6, 4), 2)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("step", [lambda net, x: net(x), lambda net, x: (net(x), net(x))], ids=["one", "two"])
def test_a_step_that_gives_only_predictions_is_refused(step, stream):
    with pytest.raises(tp.PipelineError, match=r"return \(None, predictions, None\)"):
        list(tp.predict(nn.Linear(4, 3), torch.randn(8, 4), batch_size=4, step=step, stream=stream))


def collected(op, batches):
    results = []
    tp.Epoch(op**results.append, nn.Identity(), batches).run()
    return results[0]


def test_collect_pads_only_when_asked():
    ragged = [torch.ones(2, 1), torch.ones(1, 3)]
    assert collected(tp.Collect(pad=-1), ragged).tolist() == [[1, -1, -1], [1, -1, -1], [1, 1, 1]]
    with pytest.raises(tp.PipelineError, match="pad=0"):
        collected(tp.Collect(), ragged)
    with pytest.raises(tp.PipelineError, match="stream=True"):
        tp.predict(nn.Identity(), ragged)


def test_collect_keeps_what_a_reused_array_held():
    reused = np.zeros(2)
    chain = tp.Lambda(lambda x: np.add(x.numpy(), 1, out=reused)) ** tp.Collect()
    assert collected(chain, list(torch.arange(6.0).split(2))).tolist() == [1, 2, 3, 4, 5, 6]
