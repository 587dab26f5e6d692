"""A run with ragged data and every accumulator. As a script for torchrun: ``-m tests.distributed.scenario FOLDER``."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp
from tests.helpers import cosine, learn, report, samples
from torchpipe.distributed import rank, world_size

GLOBAL_BATCH = 6


class Branched(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        extras = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if noisy else []
        self.body, self.head = nn.Sequential(nn.Linear(6, 8), *extras, nn.Tanh()), nn.Linear(8, 3)
        self.rare, self.unused = nn.Linear(8, 3), nn.Linear(1, 1)

    def forward(self, inputs):
        features = self.body(inputs)
        special = inputs[:, :1] > 1.2  # some ranks' batches never reach this layer
        return self.head(features) + (self.rare(features) * special if special.any() else 0)


def data(kind, count, **options):
    inputs, targets = samples(count)
    targets[3:6] = -100
    if kind == "feed":
        return tp.Feed((inputs, targets), GLOBAL_BATCH // world_size(), **options)
    return DataLoader(TensorDataset(inputs, targets), GLOBAL_BATCH // world_size(), **options)


def measures():
    import torchmetrics
    from sklearn.metrics import f1_score

    def labelled(pair):
        return pair[0][pair[1] >= 0], pair[1][pair[1] >= 0]

    def f1(logits, targets):
        return f1_score(targets, logits.argmax(1), average="macro")

    auc = torchmetrics.AUROC("multiclass", num_classes=3, ignore_index=-100)
    collection = torchmetrics.MetricCollection({"auc": auc, "k": torchmetrics.CohenKappa("multiclass", num_classes=3)})
    statistics = [kind() ** tp.Log(kind.__name__) for kind in (tp.Sum, tp.Min, tp.Max, tp.Std)]
    order = tp.Collect() ** (lambda logits: logits[:, 0] @ torch.arange(len(logits)).float()) ** tp.Log("order")
    return tp.Split(
        report(),
        tp.Select("predictions") ** tp.Split(order),
        tp.Select("predictions", "targets") ** labelled ** tp.Split(tp.Select(0) ** tp.Split(*statistics)),
        tp.Select("predictions", "targets") ** labelled ** tp.Metric(f1) ** tp.Log("f1"),
        tp.Select("predictions", "targets")
        ** labelled
        ** tp.If(lambda p: len(p[1]), tp.Metric(collection) ** tp.Log("tm")),
    )


def build(kind="feed", probe=None, noisy=False, batches=None, seed=0, measures=measures, **options):
    torch.manual_seed(seed + rank())  # rank 0's weights and seed must win
    net = Branched(noisy)
    opt = torch.optim.AdamW(net.parameters(), 0.02, eps=1e-3)
    ema, step, after = tp.EMA(net, 0.5), tp.Step(nn.CrossEntropyLoss()), tp.Lambda(probe or (lambda _: None))
    learning = learn(opt, tp.GradNorm(), tp.ClipGrad(0.5), accumulate=2) ** cosine(opt) ** ema
    chain = step ** tp.Split(learning ** tp.Mean(every=2) ** tp.Log("pairs"), measures(), after)

    def size(batch):
        return (batch[1] >= 0).sum()

    # The last global batch holds 2 samples, so one or two ranks have none.
    train = tp.Epoch(chain, net, data(kind, 26, shuffle=True), size=size, batches=batches)
    valid = tp.Epoch(step ** measures(), ema.module, data(kind, 19), size=size)
    tiny = tp.Epoch(step ** report(), net, data(kind, 2), name="tiny")
    return tp.Loop(train, valid, tiny, epochs=3, progress=False, **options), nn.ModuleList([net, ema.module])


def outcome(loop, modules):
    history = loop.run()
    return modules.state_dict(), dict(history)


def main(folder):
    def die_once(_):
        if rank() == 1 and tp.context().step == 7 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    seed = 1 if (folder / "died").exists() else 0  # so that a restart that begins afresh ends elsewhere
    run_dir = tp.RunDir(folder / "run", resume=True, every=3)
    result = outcome(*build(probe=die_once, noisy=True, seed=seed, measures=report, run_dir=run_dir))  # it imports less
    torch.save(result, folder / f"result-{rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
