"""Stochastic weight averaging.

From the fifth epoch on, each epoch's weights join an average, and the learning rate follows SWALR. At the end, the
average gets batch statistics of its own and is tested. Checkpoints hold it, because an Epoch does.

The digits come with scikit-learn.
"""


import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.optim import swa_utils

import torchpipe as tp

torch.manual_seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)


def update(opt):
    return tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)


net = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
averaged = swa_utils.AveragedModel(net)
early, late = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 8), swa_utils.SWALR(opt, 0.05, anneal_epochs=2)


def is_late(_):
    return tp.context().epoch >= 4


def average(_):
    averaged.update_parameters(net)


def measure_statistics(_):
    swa_utils.update_bn(x[:1500].split(100), averaged)


step = tp.Step(nn.CrossEntropyLoss())
score = step ** tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy")
train = tp.Epoch(step ** tp.Select("loss") ** update(opt), net, tp.Feed((x[:1500], y[:1500]), 64, shuffle=True))
test = tp.Epoch(score, averaged, tp.Feed((x[1500:], y[1500:]), 512))

schedule = tp.If(is_late, average ** tp.Schedule(late), tp.Schedule(early))
history = tp.Loop(train, schedule, tp.AtEnd(measure_statistics), tp.AtEnd(test), epochs=8).run()
