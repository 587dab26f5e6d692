import math

import torchpipe as tp


class Patience(tp.Stateful):
    """Stop the run when ``limit`` losses in a row bring no new best. It passes its input on."""

    def __init__(self, limit):
        self.limit = limit

    def reset(self):
        self.best = math.inf
        self.misses = 0

    def forward(self, loss):
        mean = tp.context().mean_over_ranks(loss)
        if mean is None:  # a process did not come here, so there is nothing that all could agree on
            return loss
        if mean < self.best:
            self.best = mean
            self.misses = 0
        else:
            self.misses += 1
        if self.misses >= self.limit:
            tp.context().stop(f"no gain on {self.best:.3f}")
        return loss
