"""What is stored as pickles. Each has a function that builds it, and one that uses it and returns the results."""

import functools
from pathlib import Path

import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import lr_scheduler

import torchpipe as tp
from tests.stored.loops import Drift, Histogram, Reporting, Tightening, filled, margin, network, points


def batches():
    return list(zip(*(part.split(4) for part in points(18))))


def is_positive(tensor):
    return tensor.sum() > 0


def warm_up(count):
    return (1 + count) / (5 + count)


def own_forward(module, sample):
    return (module(sample[0]).square().mean(),)


def flow():
    choices = tp.Split(
        tp.If(is_positive, torch.neg, torch.exp),
        tp.If(is_positive, torch.square),
        tp.If(True, torch.sin, torch.cos),
        tp.If(False, torch.sin, torch.cos),
        tp.If(False, torch.sin),
        tp.Split(torch.tanh, tp.Pipeline(), return_modified=True),
        return_modified=True,
    )
    sides = tp.Split(tp.Every(2, tp.Lambda(torch.sum) ** tp.Log("some")), tp.Lambda(torch.max) ** tp.Log("most"))
    inputs = tp.Select(a=0, b=1) ** tp.Select("a") ** tp.Detach() ** tp.To("cpu") ** tp.To(torch.float64)
    return Drift() ** inputs**sides**choices ** tp.Flatten() ** tp.ToAll(torch.mean) ** tp.Select(0, 1, 2, 3, 4, 5, 6)


def accumulators():
    kinds = tp.Mean, tp.Sum, tp.Min, tp.Max, tp.Std
    return tp.Split(
        tp.Select(0) ** tp.Split(*(kind() ** tp.Log(kind.__name__) for kind in kinds)),
        tp.Select(0) ** tp.Mean(every=2) ** tp.Log("pairs", kind="scalar"),
        tp.Select(0) ** tp.Collect() ** torch.std ** tp.Log("spread"),
        tp.Select(1) ** Histogram() ** tp.Log("histogram"),
        tp.Accuracy(topk=2) ** tp.Log("accuracy"),
        tp.Metric(margin) ** tp.Log("margin"),
    )


def torchmetric():
    return tp.Metric(torchmetrics.HingeLoss("multiclass", num_classes=3)) ** tp.Log("hinge")


def call(chain):
    outputs = [chain(batch) for batch in batches()]
    return [None if output is tp.SKIP else output for output in outputs], chain.finish()


def augmentation():
    chain = tp.data.RandomFlip(1.0) ** tp.data.RandomFlip(1.0, vertical=True) ** tp.data.Normalize([0.1, 0.2], 0.5)
    augment(chain)  # Normalize keeps tensors from its first call
    return chain


def augment(chain):
    return chain(torch.arange(24, dtype=torch.uint8).reshape(2, 2, 2, 3))


class Scoring(nn.Linear):
    def forward(self, inputs, targets):
        output = super().forward(inputs)
        return output, cross_entropy(output, targets), {"spread": output.std()}


def steps():
    plain = [
        tp.Step(nn.CrossEntropyLoss(), device="cpu"),
        tp.Step(cross_entropy, precision="bf16"),
        tp.Step(forward=own_forward, gradient=True),
        tp.steps.Train(cross_entropy),
        tp.steps.Eval(cross_entropy),
        tp.recipes.Supervised(cross_entropy),
        tp.recipes.Autoencoder(mse_loss),
    ]
    return [*plain, tp.recipes.SelfScoring()]


def take_steps(steps):
    modules = [network()] * (len(steps) - 1) + [filled(Scoring(3, 3), 0)]
    outputs = [step(module, batches()[0]) for step, module in zip(steps, modules)]
    return outputs, [output[0].requires_grad for output in outputs]


def update():
    """A chain that has already made some updates, with its module and its EMA."""
    net = network()
    opt, ema, scaler = torch.optim.Adam(net.parameters(), 0.05), tp.EMA(net, warm_up), torch.amp.GradScaler("cpu")
    chain = tp.Pipeline(
        tp.Step(cross_entropy) ** tp.Select("loss") ** tp.StopOnNan(),
        tp.ZeroGrad(opt) ** tp.Backward(scaler),
        tp.GradNorm("norm") ** tp.If(True, tp.ClipGrad(0.5, 0.2)),
        tp.Optimize(opt, 2) ** tp.UpdateGradScaler(scaler),
        tp.Schedule(lr_scheduler.StepLR(opt, 2, 0.5)),
        ema,
    )
    train_by_hand((chain, net, ema))
    return chain, net, ema


def train_by_hand(parts):
    chain, net, ema = parts
    losses = [chain(net, batch) for batch in batches()]
    return losses, chain.finish(), net.state_dict(), ema.module.state_dict(), ema.state_dict()["count"]


def closure():
    net = network()
    opt = torch.optim.SGD(net.parameters(), 0.1)
    learn = tp.ZeroGrad(net) ** tp.Backward() ** tp.Optimize(opt, closure=True)
    return tp.Epoch(tp.Step(cross_entropy) ** tp.Select(0) ** learn ** tp.Mean() ** tp.Log("loss"), net, batches()[:2])


def epoch():
    """An Epoch that has run a pass, over a Feed."""
    net = network()
    opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)
    chain = tp.Step(cross_entropy) ** tp.Select(0) ** learn ** tp.Mean() ** tp.Log("loss")
    feed = tp.Feed(points(16), 4, batch_transform=tp.data.Normalize(0.1, 2.0))
    made = tp.Epoch(chain, net, feed, name="fit", batches=4, size=len)
    made.run()
    return made


def run_pass(epoch):
    return epoch.run(), epoch.module.state_dict()


def stages():
    net = network()
    net[0].requires_grad_(False)
    opt = torch.optim.SGD(net.parameters(), 0.1)
    cosine = tp.Schedule(functools.partial(lr_scheduler.CosineAnnealingLR, opt))
    learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** Tightening(1.0) ** tp.Optimize(opt) ** cosine
    report = tp.Select("loss") ** tp.Mean() ** tp.Log("loss")
    train = tp.Epoch(tp.Step(cross_entropy) ** tp.Split(learn, report), net, tp.Feed(points(18), 4))
    valid = tp.Epoch(tp.steps.Eval(cross_entropy) ** report, net, batches())
    plateau = lr_scheduler.ReduceLROnPlateau(opt, patience=0, threshold=0.5)
    watch = tp.Pipeline(
        tp.Select("loss") ** tp.Schedule(plateau, use_data=True),
        tp.Save(net, "best.pt", keep=2) ** tp.StopAfter(3600),
        Reporting(9) ** tp.EarlyStop(3, delta=10, restore=net),
    )
    return train ** tp.Unfreeze(net[0], 1), tp.Every(1, valid**watch), tp.Log("round")


def run_loop(stages):
    history = tp.Loop(*stages, epochs=6, progress=False).run()
    return (
        dict(history),
        stages[0][0].module.state_dict(),
        {path.name: torch.load(path) for path in Path().glob("*.pt")},
    )


def detection():
    report = tp.Split(
        tp.detection.MeanAveragePrecision(0.1, per_class=True) ** tp.Log("boxes"),
        tp.detection.DrawBoxes(1, score_threshold=0.1) ** torch.sum ** tp.Log("drawn"),
    )
    ssd = tp.detection.SSDDecode(tp.detection.DefaultBoxes(16, [2], [0.3, 0.6], [[2]]), max_detections=5)
    yolo = tp.detection.YoloDecode(tp.detection.YoloAnchors([[(8, 8)]], [8]), max_detections=5)
    return [tp.Step() ** tp.Select("predictions", "targets") ** decode**report for decode in (ssd, yolo)]


def detect(chains):
    heads = [
        tp.detection.SSDHead(tp.detection.DefaultBoxes(16, [2], [0.3, 0.6], [[2]]), [3], 3),
        tp.detection.YoloHead(tp.detection.YoloAnchors([[(8, 8)]], [8]), [3], 3),
    ]
    images = torch.arange(768.0).sin().abs().reshape(1, 3, 16, 16)
    targets = [{"boxes": torch.tensor([[2.0, 2.0, 10.0, 10.0]]), "labels": torch.tensor([1])}]
    nets = [nn.Sequential(nn.AvgPool2d(8), filled(head, 0)) for head in heads]
    return [(chain(net, (images, targets)), chain.finish()) for chain, net in zip(chains, nets)]


def results():
    scored = tp.recipes.Supervised(cross_entropy)(network(), batches()[0])
    return tp.SKIP, tp.Select(a=0, b=1)((1, 2)), tp.Step(cross_entropy)(network(), batches()[0]), scored


def read_results(results):
    skip, selected, output, scored = results
    assert skip is tp.SKIP
    assert type(output) is tp.steps.StepOutput
    return selected.a, selected.b, output._asdict(), scored._asdict()


def history():
    chain = tp.Lambda(lambda batch: batch / (1 + tp.context().epoch)) ** tp.Log("value")
    stage = tp.Epoch(chain, nn.Identity(), [1.0, 2.0], train=True) ** tp.Select("value") ** tp.EarlyStop(2, "min", 10)
    return tp.Loop(stage, epochs=5, progress=False).run()


def read_history(history):
    name = "train/value"
    assert history.stop_reason.startswith("EarlyStop")
    return dict(history), history.epochs(name), history.steps(name), history.best(name, "min")


def run_dir():
    return tp.RunDir("folder", resume=True, every=2, keep=3, source=False)


def run_in(run_dir):
    tp.Loop(
        tp.Epoch(tp.Pipeline(), nn.Identity(), [0] * 9, train=True), epochs=1, run_dir=run_dir, progress=False
    ).run()
    written = {path.name: path.exists() for path in (run_dir / "checkpoints").iterdir()}
    return written, run_dir.resume, (run_dir / "source").exists()


PICKLED = {
    build.__name__: (build, use)
    for build, use in [
        (flow, call),
        (accumulators, call),
        (torchmetric, call),
        (augmentation, augment),
        (steps, take_steps),
        (update, train_by_hand),
        (closure, run_pass),
        (epoch, run_pass),
        (stages, run_loop),
        (detection, detect),
        (results, read_results),
        (history, read_history),
        (run_dir, run_in),
    ]
}
