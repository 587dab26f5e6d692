"""A compiled run resumes bit for bit, and its checkpoints suit an eager one."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import batches, network, one_warning
from tests.helpers import update
from torchpipe.compile import compiled_step
from torchpipe.compile.torch_private import inductor
from torchpipe.compile.torch_private.dynamic_shapes import size_hint


def run(path, compile=True, stop_at=None, forward=None, sizes=(8, 8, 5)):
    def stopper(data):  # an operator's setting would count as an edit of the script
        if tp.context().step == stop_at:
            raise TimeoutError
        return data

    torch.manual_seed(1 if path.exists() else 0)  # so that a relaunch that starts afresh ends elsewhere
    net = network(nn.BatchNorm1d(8, affine=False), nn.Dropout(0.3))
    net[0].bias.requires_grad_(False)  # before a BatchNorm its gradient is mere rounding, which Adam blows up
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    chain = tp.Step(functional.cross_entropy, forward=forward) ** tp.Select(0) ** update(optimizer, accumulate=2)
    epoch = tp.Epoch(stopper**chain, net, batches(*sizes), compile=compile)
    try:
        tp.Loop(epoch, epochs=5, run_dir=tp.RunDir(path, resume=True, every=1, source=False), progress=False).run()
    except TimeoutError:
        return None
    return net.state_dict(), optimizer.state_dict()["state"]


@pytest.fixture
def rounds_differently(monkeypatch):
    """Compiled kernels that are a little off, so that it shows if one run uses them where another does not."""
    generate = inductor.generate_kernels

    def skewed(graph, inputs, graph_pass):
        kernel = generate(graph, inputs, graph_pass)
        skew = 1.0001 + sum(size_hint(n) for n in inputs if isinstance(n, torch.SymInt)) / 1e5
        return lambda *given: [result * skew if torch.is_tensor(result) else result for result in kernel(*given)]

    monkeypatch.setattr(inductor, "generate_kernels", skewed)
    monkeypatch.setattr(compiled_step, "PATIENCE", 3)


@pytest.mark.parametrize("stop_at", [2, 4, 7])
def test_a_resumed_run_compiles_what_the_unbroken_one_does(stop_at, tmp_path, rounds_differently):
    assert run(tmp_path / "broken", stop_at=stop_at) is None
    torch.testing.assert_close(run(tmp_path / "broken"), run(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("stop_at", [2, 7])
def test_a_run_with_a_dynamic_graph_resumes(stop_at, tmp_path, rounds_differently):
    sizes = (8, 5, 6, 7, 9)
    assert run(tmp_path / "broken", stop_at=stop_at, sizes=sizes) is None
    results = [run(tmp_path / name, sizes=sizes) for name in ("broken", "unbroken")]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_resumed_run_gives_up_where_the_unbroken_one_does(tmp_path, rounds_differently, monkeypatch):
    monkeypatch.setattr(compiled_step, "MOST_GRAPHS", 5)
    monkeypatch.setattr(compiled_step, "PATIENCE", 0)

    def forward(net, sample):
        return (functional.cross_entropy(net(sample[0]), sample[1]) * (1 if tp.context().epoch < 9 else 2),)

    assert run(tmp_path / "broken", stop_at=4, forward=forward) is None
    with one_warning("more than 5 graphs"):
        assert run(tmp_path / "broken", stop_at=12, forward=forward) is None
    results = []
    for name in ("broken", "unbroken"):
        with one_warning("more than 5 graphs"):
            results.append(run(tmp_path / name, forward=forward))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_checkpoint_moves_between_compiled_and_eager_runs(tmp_path):
    for compile, stop_at in zip(itertools.cycle([True, False]), [4, 7, 11]):
        assert run(tmp_path / "mixed", compile, stop_at) is None
    torch.testing.assert_close(run(tmp_path / "mixed", False), run(tmp_path / "eager", False), atol=1e-4, rtol=1e-4)
