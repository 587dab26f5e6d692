"""A DCGAN that reuses its fakes.

One Step draws the fakes, and both updates use them. The discriminator gets them detached. The generator's branch
comes second, so it is judged by the discriminator that has just stepped. `Evaluating` restores the RNG state, so
looking at fakes does not change training.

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


def update(opt):
    return tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)


def judged(images, label):
    logits = nets["discriminator"](images)
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def discriminate(nets, real):
    fake = nets["generator"](torch.randn(len(real), 16, 1, 1))
    return {"loss": judged(real, 1) + judged(fake.detach(), 0), "fake": fake}


def fool(fake):
    return judged(fake, 1)


def draw(_):
    return nets["generator"](torch.randn(16, 16, 1, 1))


nets = nn.ModuleDict({
    "generator": nn.Sequential(
        nn.ConvTranspose2d(16, 16, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Sigmoid()
    ),
    "discriminator": nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 4)),
})
opts = {name: torch.optim.Adam(net.parameters(), lr=0.005, betas=(0.5, 0.999)) for name, net in nets.items()}

chain = tp.Step(forward=discriminate) ** tp.Split(
    tp.Select("loss") ** update(opts["discriminator"]) ** tp.Mean() ** tp.Log("discriminator"),
    tp.Select("fake") ** fool ** update(opts["generator"]) ** tp.Mean() ** tp.Log("generator"),
)
train = tp.Epoch(chain, nets, tp.Feed(x.view(-1, 1, 8, 8), 64, shuffle=True))
history = tp.Loop(train, tp.Evaluating(draw) ** tp.Log("fakes", kind="image"), epochs=4).run()
