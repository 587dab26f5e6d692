"""Throughput on two processes, against a hand-written DistributedDataParallel loop."""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchpipe as tp
from benchmarks import fashion
from benchmarks.contenders import cnn, mlp

ROUNDS = 11


def loader_of(data):
    dataset = TensorDataset(*data)
    return DataLoader(dataset, 64, sampler=DistributedSampler(dataset))


def by_hand(net, data):
    net, loader, criterion = nn.parallel.DistributedDataParallel(net), loader_of(data), nn.CrossEntropyLoss()
    opt = torch.optim.Adam(net.parameters())

    def epoch():
        loader.sampler.set_epoch(loader.sampler.epoch + 1)
        for inputs, targets in loader:
            opt.zero_grad()
            criterion(net(inputs), targets).backward()
            opt.step()

    return epoch


def with_torchpipe(net, source):
    opt = torch.optim.Adam(net.parameters())
    chain = tp.Step(nn.CrossEntropyLoss()) ** tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)
    return tp.Epoch(chain, net, source).run


def compare():
    (inputs, targets), _ = fashion.load()
    for model, steps in ((mlp, 300), (cnn, 40)):
        data = inputs[: 128 * steps], targets[: 128 * steps]
        runs = {
            "by hand": by_hand(model(), data),
            "torchpipe, Feed": with_torchpipe(model(), tp.Feed(data, 64, shuffle=True)),
            "torchpipe, the same DataLoader": with_torchpipe(model(), loader_of(data)),
        }
        times = {name: [] for name in runs}
        for _ in range(ROUNDS + 1):
            for name, run in runs.items():
                dist.barrier()
                started = time.perf_counter()
                run()
                times[name].append((time.perf_counter() - started) / steps)
        for name, each in times.items() if tp.distributed.rank() == 0 else ():
            ratio = statistics.median(theirs / ours for theirs, ours in zip(times["by hand"][1:], each[1:]))
            print(f"{model.__name__}  {name:31} {statistics.median(each[1:]) * 1e3:6.2f} ms per update  {ratio:.2f}x")


if __name__ == "__main__":
    tp.distributed.launch(compare, 2)
    print("Target: at least 0.95x the hand-written loop.")
