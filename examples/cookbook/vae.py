"""A VAE with an annealed KL weight.

The Step returns both terms, and each branch combines them as it needs. The weight is a function of
`tp.context().step`, so there is no counter to save. Validation draws noise too, yet leaves training's random numbers
as they were.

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


def terms(vae, images):
    mean, log_variance = vae["encoder"](images).chunk(2, dim=1)
    code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    error = F.binary_cross_entropy_with_logits(vae["decoder"](code), images, reduction="none")
    kl = (mean.square() + log_variance.exp() - 1 - log_variance) / 2
    return {"error": error.sum(1).mean(), "kl": kl.sum(1).mean()}


def annealed(terms):
    return terms["error"] + min(1.0, tp.context().step / 200) * terms["kl"]


vae = nn.ModuleDict({"encoder": mlp(64, 16), "decoder": mlp(8, 64)})
opt = torch.optim.Adam(vae.parameters(), lr=0.005)

step = tp.Step(forward=terms)
report = tp.Mean() ** tp.Log("elbo")  # logs elbo/error and elbo/kl
train = tp.Epoch(step ** tp.Split(annealed ** update(opt), report), vae, tp.Feed(x[:1500], 64, shuffle=True))
valid = tp.Epoch(step ** report, vae, tp.Feed(x[1500:], 512))
history = tp.Loop(train, valid, epochs=12).run()
