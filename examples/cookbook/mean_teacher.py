"""Mean teacher.

A mapping of Feeds gives a batch of each, and the short labelled one restarts until the long one ends. The first
Feed's batch gives the size. The teacher is the EMA's copy of the student: it sets the targets, and it is the model
that is validated.

The digits come with scikit-learn.
"""


import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import torchpipe as tp

torch.manual_seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def update(opt):
    return tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)


student = nn.Sequential(nn.Dropout(0.2), mlp(64, 10))
opt = torch.optim.Adam(student.parameters(), lr=0.01)
ema = tp.EMA(student, 0.9)


def loss(student, batch):
    (images, labels), unlabelled = batch["labelled"], batch["unlabelled"]
    with torch.no_grad():
        targets = ema.module(unlabelled).softmax(1)
    return F.cross_entropy(student(images), labels) + 10 * F.mse_loss(student(unlabelled).softmax(1), targets)


feeds = {
    "labelled": tp.Feed((x[:100], y[:100]), 20, shuffle=True),
    "unlabelled": tp.Feed(x[100:1500], 64, shuffle=True),
}
accuracy = tp.Step() ** tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy")

train = tp.Epoch(tp.Step(forward=loss) ** update(opt) ** ema, student, feeds)
valid = tp.Epoch(accuracy, ema.module, tp.Feed((x[1500:], y[1500:]), 512))
history = tp.Loop(train, valid, epochs=8).run()
