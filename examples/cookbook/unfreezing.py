"""Gradual unfreezing, with several learning rates.

The head trains first, then the upper layers join, and last the lower ones. The optimizer holds all of them from the
start, and skips those that are frozen. `Unfreeze(upper, 1)` lets one epoch pass, and acts after the next.

The digits come with scikit-learn.
"""


import torch
from sklearn.datasets import load_digits
from torch import nn

import torchpipe as tp

torch.manual_seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


lower, upper, head = mlp(64, 64), mlp(64, 64), nn.Linear(64, 10)  # the first two stand for a pretrained body
net = nn.Sequential(lower, upper, head)
net[:2].requires_grad_(False)
rates = {head: 0.02, upper: 0.01, lower: 0.005}
opt = torch.optim.AdamW([{"params": part.parameters(), "lr": rate} for part, rate in rates.items()])

history = tp.fit(
    net, tp.Feed((x[:1500], y[:1500]), 64, shuffle=True), (x[1500:], y[1500:]),
    optimizer=opt, criterion=nn.CrossEntropyLoss(), metrics={"accuracy": tp.Accuracy()}, epochs=8,
    scheduler=lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(opt, total),
    after=[tp.Unfreeze(upper, 1), tp.Unfreeze(lower, 3)],
)
