"""Sharpness-aware minimization, which steps with the gradient from a little way uphill.

`closure=True` hands the optimizer a function that runs the chain's Step, ZeroGrad and Backward again on the same
batch. The accuracy is taken once per batch, before the climb.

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


class SAM(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure, radius=0.05):
        weights = [weight for group in self.param_groups for weight in group["params"]]
        start = [weight.clone() for weight in weights]
        scale = radius / (nn.utils.get_total_norm([weight.grad for weight in weights]) + 1e-12)
        for weight in weights:
            weight += scale * weight.grad
        with torch.enable_grad():
            closure()
        for weight, value in zip(weights, start):
            weight.copy_(value)
        super().step()


net = mlp(64, 10)
opt = SAM(net.parameters(), lr=0.1, momentum=0.9)

step = tp.Step(nn.CrossEntropyLoss())
learn = tp.Select("loss") ** tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt, closure=True)
report = tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy")

train = tp.Epoch(step ** tp.Split(learn, report), net, tp.Feed((x[:1500], y[:1500]), 64, shuffle=True))
valid = tp.Epoch(step ** report, net, tp.Feed((x[1500:], y[1500:]), 512))
history = tp.Loop(train, valid, epochs=6).run()
