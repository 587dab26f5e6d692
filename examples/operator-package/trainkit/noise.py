import torch

import torchpipe as tp


class GradientNoise(tp.PerUpdate):
    """Add noise of variance ``eta / (1 + updates) ** gamma``."""

    works_on = "gradients"

    def __init__(self, eta=0.01, gamma=0.55):
        self.eta = eta
        self.gamma = gamma

    def op(self, parameters):
        variance = self.eta / (1 + tp.context().updates) ** self.gamma
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.add_(torch.randn_like(parameter), alpha=variance**0.5)
