"""Worst, against sorting all values."""

import math

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import Spy


def worst(k, data):
    spy = Spy()
    tp.Epoch(tp.Worst(k) ** spy, nn.Identity(), data).run()
    return {name: value.tolist() for name, value in spy.seen[0].items()}


@pytest.mark.parametrize(("k", "batch_size"), [(1, 64), (7, 1), (400, 32)])
def test_it_gives_the_largest_of_a_shuffled_pass(k, batch_size):
    values = torch.randn(300)
    expected = values.topk(min(k, 300))
    found = worst(k, tp.Feed(values[:, None], batch_size, shuffle=True))
    assert found == {"indices": expected.indices.tolist(), "values": expected.values.tolist()}


def test_nan_comes_first_ties_go_by_index_and_no_sample_comes_twice():
    values = torch.tensor([1, 5, math.nan, 5, math.inf, 0])
    assert worst(4, tp.Feed(values, 3, sampler=[3, 4, 3, 0, 2, 2, 1, 4]))["indices"] == [2, 4, 1, 3]


def test_a_resumed_pass_remembers_the_earlier_batches(tmp_path):
    values, spy = torch.randn(40), Spy()

    def loop():
        epoch = tp.Epoch(tp.Worst(20) ** spy, nn.Identity(), tp.Feed(values, 4, shuffle=True, seed=0), train=True)
        return tp.Loop(epoch, epochs=1, progress=False, run_dir=tp.RunDir(tmp_path, every=7, keep=5, resume=True))

    loop().run()
    for later in sorted((tmp_path / "checkpoints").glob("*.pt"))[1:]:
        later.unlink()
    loop().run()
    assert [found["indices"].tolist() for found in spy.seen] == [values.topk(20).indices.tolist()] * 2


def test_it_refuses_a_mean_and_data_without_indices():
    with pytest.raises(tp.PipelineError, match=r'shape \(\) for 4 samples.*\s.*reduction="none"'):
        tp.Epoch(torch.mean ** tp.Worst(2) ** tp.Log("worst"), nn.Identity(), tp.Feed(torch.ones(8), 4)).run()
    with pytest.raises(tp.PipelineError, match="have no indices"):
        worst(2, [torch.ones(4)])
