"""``compile=True`` on a sharded model. A module for two processes: ``-m tests.compile.test_sharded``."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, plain_net, run, samples, sgd, step
from tests.processes import run_script
from torchpipe.utils.sharding import whole


def on_each_rank():
    from torch._dynamo.utils import counters

    inputs, targets = samples(16)
    targets[1:4] = -100  # so that the micro-batches' weights depend on the counts from the compiled graph
    expected = plain_net()
    optimizer = sgd(expected)
    for part in zip(inputs.split(8), targets.split(8)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(part[0]), part[1]).backward()
        optimizer.step()
    mesh = init_device_mesh("cpu", (2,))
    split = parallelize_module(plain_net(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for net, batch_size in [(split, 4), (fully_shard(plain_net(), mesh=mesh), 2)]:
        counters.clear()
        run(
            tp.Epoch(step() ** learn(sgd(net), accumulate=2), net, tp.Feed((inputs, targets), batch_size), compile=True)
        )
        assert counters["aot_autograd"]["ok"]
        assert_same_weights({name: whole(each) for name, each in net.state_dict().items()}, expected, 1e-6)


def test_a_sharded_model_is_compiled_and_equals_the_plain_loop(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = run_script("-m", __name__)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    import warnings

    import torch._inductor.compile_fx  # noqa: F401 (once, for both ranks)

    warnings.simplefilter("error", tp.TorchpipeWarning)
    tp.distributed.launch(on_each_rank, 2)
