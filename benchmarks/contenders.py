"""The models of the training benchmark, and the ways to train them.

A contender takes ``(model, x, y)`` and gives its optimizer and a function that trains for one pass. That function
may return the seconds that the pass took, to leave out a set-up that a real run pays only once.
"""

import logging
import time
import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp

BATCH = 64


def mlp():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn():
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(1568, 10))


class Transformer(nn.Module):
    """Two layers of width 64 over an image's 16 patches."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Linear(49, 64), nn.Linear(64, 10)
        self.position = nn.Parameter(0.02 * torch.randn(16, 64))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, dropout, batch_first=True), 2)

    def forward(self, x):
        patches = x.view(-1, 4, 7, 4, 7).transpose(2, 3).reshape(-1, 16, 49)
        return self.head(self.encoder(self.embed(patches) + self.position).mean(1))


def _loader(model, x, y):
    return DataLoader(TensorDataset(x, y), BATCH, shuffle=True, pin_memory=_device(model).type == "cuda")


def _device(model):
    return next(model.parameters()).device


def plain(model, x, y):
    optimizer, loader, device = torch.optim.Adam(model.parameters()), _loader(model, x, y), _device(model)

    def one_pass():
        for inputs, targets in loader:
            optimizer.zero_grad()
            outputs = model(inputs.to(device, non_blocking=True))
            functional.cross_entropy(outputs, targets.to(device, non_blocking=True)).backward()
            optimizer.step()

    return optimizer, one_pass


def hand_tuned(model, x, y, compile=False, mode=None, kind=torch.optim.Adam):
    optimizer = kind(model.parameters(), fused=True)
    x, y = x.to(_device(model)), y.to(_device(model))

    def loss_of(inputs, targets):
        return functional.cross_entropy(model(inputs), targets)

    loss_of = torch.compile(loss_of, dynamic=False, mode=mode) if compile else loss_of

    def one_pass():
        for rows in torch.randperm(len(x), device=x.device).split(BATCH):
            optimizer.zero_grad()
            loss_of(x.index_select(0, rows), y.index_select(0, rows)).backward()
            optimizer.step()

    return optimizer, one_pass


def ignite(model, x, y):
    from ignite.engine import create_supervised_trainer

    optimizer, loader = torch.optim.Adam(model.parameters()), _loader(model, x, y)
    trainer = create_supervised_trainer(model, optimizer, functional.cross_entropy, _device(model), non_blocking=True)

    def one_pass():
        trainer.run(loader, max_epochs=1)

    return optimizer, one_pass


def accelerate(model, x, y):
    from accelerate import Accelerator

    accelerator, optimizer = Accelerator(cpu=_device(model).type == "cpu"), torch.optim.Adam(model.parameters())
    model, prepared, loader = accelerator.prepare(model, optimizer, _loader(model, x, y))

    def one_pass():
        for inputs, targets in loader:
            prepared.zero_grad()
            accelerator.backward(functional.cross_entropy(model(inputs), targets))
            prepared.step()

    return optimizer, one_pass


def lightning(model, x, y):
    import lightning.pytorch as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    optimizer, loader, device = torch.optim.Adam(model.parameters()), _loader(model, x, y), _device(model)

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            return functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

        def on_train_epoch_start(self):
            self.started = now(device)

        def on_train_epoch_end(self):
            self.seconds = now(device) - self.started

    classifier = Classifier()

    def one_pass():
        pl.Trainer(accelerator=device.type, devices=1, max_epochs=1, barebones=True).fit(classifier, loader)
        model.to(device)  # fit leaves it on the CPU
        return classifier.seconds

    return optimizer, one_pass


def torchpipe(model, x, y, compile=False):
    optimizer = torch.optim.Adam(model.parameters())
    learn = tp.Select("loss") ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer)
    feed = tp.Feed((x.to(_device(model)), y.to(_device(model))), BATCH, shuffle=True)
    epoch = tp.Epoch(tp.Step(functional.cross_entropy) ** learn, model, feed, compile=compile)

    def one_pass():
        epoch.run()

    return optimizer, one_pass


def now(device):
    """The time, once the device has done its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
