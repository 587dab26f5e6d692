"""WGAN-GP.

Each branch has its own Step and its own update, and `Every` gives the generator one turn for five of the critic's.
The count runs on across epochs. The generator's Backward computes no gradients for the critic's weights.
"""


import torch
from torch import nn

import torchpipe as tp

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def update(opt):
    return tp.ZeroGrad(opt) ** tp.Backward() ** tp.Optimize(opt)


def critic_loss(nets, real):
    with torch.no_grad():
        fake = nets["generator"](torch.randn(len(real), 4))
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(nets["critic"](between).sum(), between, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return nets["critic"](fake).mean() - nets["critic"](real).mean() + 0.1 * penalty


def generator_loss(nets, real):
    return -nets["critic"](nets["generator"](torch.randn(len(real), 4))).mean()


points = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(2000, 2)
nets = {"generator": mlp(4, 2), "critic": mlp(2, 1)}
opts = {name: torch.optim.Adam(net.parameters(), lr=0.003, betas=(0.0, 0.9)) for name, net in nets.items()}

critic = tp.Step(forward=critic_loss) ** update(opts["critic"]) ** tp.Mean() ** tp.Log("critic")
generator = tp.Step(forward=generator_loss) ** update(opts["generator"]) ** tp.Mean() ** tp.Log("generator")

train = tp.Epoch(tp.Split(critic, tp.Every(5, generator)), nets, tp.Feed(points, 64, shuffle=True))
history = tp.Loop(train, epochs=15).run()
