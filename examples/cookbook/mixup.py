"""Mixup, with timm's scheduler. It needs `pip install timm`.

Training mixes images and labels, and validation does not, so each has its own step. Mixup pairs the images of a
batch, hence `drop_last`. For a scheduler with `t_in_epochs=False`, write `schedule_on="update"`.

The digits come with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.scheduler import CosineLRScheduler
from torch import nn

import torchpipe as tp

tp.seed(0)
digits = load_digits()  # 1,797 images of 8 x 8 pixels (Alpaydin and Kaynak, 1998)
x, y = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)


def mlp(inputs, width, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


mixup, soft_loss = Mixup(mixup_alpha=0.2, label_smoothing=0.1, num_classes=10), SoftTargetCrossEntropy()


def mixed(net, batch):
    images, shares = mixup(*batch)
    logits = net(images)
    return soft_loss(logits, shares), logits, shares


net = mlp(64, 64, 10)
opt = torch.optim.AdamW(net.parameters(), 0.02)
cosine = CosineLRScheduler(opt, t_initial=6, warmup_t=1, warmup_lr_init=0.002)

history = tp.fit(
    net, (x[:1500], y[:1500]), (x[1500:], y[1500:]), batch_size=64, drop_last=True, epochs=6,
    optimizer=opt, scheduler=cosine, schedule_on="epoch", step=mixed,
    valid_step=tp.recipes.Supervised, criterion=nn.CrossEntropyLoss(), valid_metrics={"accuracy": tp.Accuracy()},
)
