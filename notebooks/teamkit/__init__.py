"""An example of a package of operators, as a team might share one. ``operators.ipynb`` uses it."""

import torch

import torchpipe as tp

__all__ = ["WorstRecall", "learn", "report"]


class WorstRecall(tp.Accumulator):
    """The share of right predictions in the class where that share is least."""

    def __init__(self, classes):
        self.classes = classes

    def reset(self):
        self.right, self.seen = 0, 0

    def forward(self, data):
        predictions, targets = data
        members = torch.nn.functional.one_hot(targets, self.classes)
        self.right = self.right + (members * (predictions.argmax(1) == targets)[:, None]).sum(0)
        self.seen = self.seen + members.sum(0)

    def merge(self, other):
        self.right, self.seen = self.right + other.right, self.seen + other.seen

    def calculate(self):
        return (self.right / self.seen)[self.seen > 0].min()


def learn(optimizer):
    """One clipped update from a Step's loss."""
    return tp.Select("loss") ** tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.ClipGrad(1.0) ** tp.Optimize(optimizer)


def report(classes):
    """What the team logs for every classifier."""
    return tp.Split(
        tp.Select("loss") ** tp.Mean() ** tp.Log("loss"),
        tp.Select("predictions", "targets") ** WorstRecall(classes) ** tp.Log("worst recall"),
    )
