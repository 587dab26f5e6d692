"""What test_processes.py runs on two ranks. Each rank saves its result in the folder that it is given."""

import sys
import warnings

import torch
from torch.nn import functional

import torchpipe as tp
from tests.compile.runs import batches, network, sgd
from torchpipe.compile import compiled_step
from torchpipe.compile.torch_private import inductor


def train(compile, batch_size):
    torch.manual_seed(0)
    net = network()
    optimizer = sgd(net)
    update = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.ClipGrad(0.5) ** tp.Optimize(optimizer, accumulate=2)
    chain = tp.Step(functional.cross_entropy) ** tp.Select("loss") ** update ** tp.Mean() ** tp.Log("loss")
    # The last batch is one sample, so one rank has none.
    epoch = tp.Epoch(chain, net, tp.Feed(batches(33)[0], batch_size, shuffle=True, seed=0), compile=compile)
    return tp.Loop(epoch, epochs=2, progress=False).run()["train/loss"], net.state_dict()


if __name__ == "__main__":
    warnings.simplefilter("error", tp.TorchpipeWarning)
    compiled = []
    compiled_step.PATIENCE = 0
    inductor.generate_kernels = lambda graph, *_: compiled.append(graph) or torch.no_grad()(graph.forward)
    result = train(True, 4)
    assert compiled
    torch.save(result, f"{sys.argv[1]}/{tp.distributed.rank()}.pt")
