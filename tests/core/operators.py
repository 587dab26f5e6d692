"""Operators as a user would write them, and a way to interrupt a run."""

import contextlib
import math
import signal

import torchpipe as tp


class Patience(tp.Stateful):
    def __init__(self, limit):
        self.limit = limit

    def reset(self):
        self.best, self.misses = math.inf, 0

    def forward(self, loss):
        self.best, self.misses = (loss, 0) if loss < self.best else (self.best, self.misses + 1)
        if self.misses == self.limit:
            tp.context().stop("no gain")
        return loss


class Doubling(tp.Stateful):
    def __init__(self, op):
        self.op = op

    def reset(self):
        self.seen = 0

    def forward(self, data):
        if self.seen & (self.seen + 1) == 0:
            self.op(data)
        self.seen += 1
        return data


class Through(tp.Stateful):
    def __init__(self, op):
        self.op = op

    def forward(self, data):
        return self.op(data)


class Tripwire(tp.Operation):
    """Counts its values, and presses Ctrl-C at one of them."""

    def __init__(self):
        self.at, self.calls = None, 0

    def forward(self, data):
        self.calls += 1
        if self.calls == self.at:
            signal.raise_signal(signal.SIGINT)
        return data


def broken_and_unbroken(build, folder, at):
    """``build(seed, tripwire, run_dir)`` gives a Loop and its model. Returns both runs' Histories and models."""
    whole, first, second = Tripwire(), Tripwire(), Tripwire()
    first.at = at  # as an argument, it would count as an edit of the script
    unbroken, expected = build(0, whole, None)
    unbroken.run()
    with contextlib.suppress(KeyboardInterrupt):
        build(0, first, tp.RunDir(folder, resume=True, source=False))[0].run()
        raise AssertionError("it was not interrupted")
    resumed, net = build(1, second, tp.RunDir(folder, resume=True, source=False))
    resumed.run()
    assert second.calls == whole.calls  # its count is restored, so no value came twice or never
    assert dict(resumed.history) == dict(unbroken.history)
    return net, expected
