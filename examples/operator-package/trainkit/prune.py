import torch

import torchpipe as tp


class Prune(tp.PerUpdate):
    """Zero a share of each weight matrix that rises to ``sparsity`` over the run.

    The smallest weights are chosen every so many updates, and at the last one.
    """

    works_on = "weights"

    def __init__(self, sparsity, every=100):
        self.sparsity = sparsity
        self.every = every

    def reset(self):
        self.seen = 0
        self.masks = []

    def op(self, parameters):
        planned = tp.context().planned
        if planned is None:
            raise ValueError("Prune needs the length of the run. Give the Loop updates=.")
        weights = [parameter for parameter in parameters if parameter.dim() > 1]
        self.apply_masks(weights)  # the step has moved the pruned weights too
        self.seen += 1
        if self.seen % self.every == 0 or self.seen == planned:
            share = self.sparsity * min(self.seen, planned) / planned
            self.masks = [smallest(weight, share) for weight in weights]
            self.apply_masks(weights)

    def apply_masks(self, weights):
        for weight, mask in zip(weights, self.masks):
            weight.masked_fill_(mask, 0)


def smallest(weight, share):
    """A mask of the given share of the entries, those of least magnitude."""
    order = weight.abs().flatten().argsort(stable=True)
    mask = torch.zeros_like(order, dtype=torch.bool)
    mask[order[: round(share * len(order))]] = True
    return mask.view(weight.shape)
