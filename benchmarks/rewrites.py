"""What each decomposition in ``torchpipe.compile.cpu`` gains, on a layer of the kind that it is for.

Run ``python -m benchmarks.rewrites``. Forward and backward are compiled twice, with all decompositions and without the
one in question, and take turns on one thread.
"""

import argparse
import functools
import operator
import statistics
import time

import torch
from torch import nn
from torch.nn import functional

from torchpipe.compile import cpu
from torchpipe.compile.torch_private import inductor


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(*x)


def convolution(before, after, side=3, **options):
    return nn.Conv2d(before, after, side, padding=side // 2, bias=False, **options)


def after_convolution(*layers):
    """Where these layers are found. It also settles their layout."""
    return [convolution(16, 64, 1), *layers, convolution(64, 16, 1)]


# For each: a part of the names of the operators that are left alone, the input's shape, and the layers.
IMAGES = (16, 16, 32, 32)
CASES = {
    "3x3 convolutions": ("convolution", IMAGES, lambda: [convolution(16, 16), nn.SiLU(), convolution(16, 16)]),
    "1x1 convolutions": ("convolution", IMAGES, lambda: after_convolution(nn.ReLU())),
    "depthwise convolution": ("convolution", IMAGES, lambda: after_convolution(convolution(64, 64, groups=64))),
    "one input channel": ("convolution", (64, 1, 28, 28), lambda: [convolution(1, 16), nn.ReLU()]),
    "few pixels": ("convolution", (16, 256, 2, 2), lambda: [convolution(256, 256)]),
    "many weights": ("convolution", (8, 512, 7, 7), lambda: [convolution(512, 512)]),
    "BatchNorm": ("batch_norm", IMAGES, lambda: after_convolution(nn.BatchNorm2d(64), nn.ReLU())),
    "GroupNorm": ("group_norm", IMAGES, lambda: after_convolution(nn.GroupNorm(8, 64), nn.ReLU())),
    "max-pool": ("max_pool", IMAGES, lambda: after_convolution(nn.MaxPool2d(2))),
    "dropout": ("bernoulli", (512, 128), lambda: [nn.Dropout(0.1)]),
    "short attention": ("attention", (3, 64, 4, 16, 16), lambda: [Attention()]),
    "attention of 128 tokens": ("attention", (3, 8, 4, 128, 32), lambda: [Attention()]),
    "signals": ("convolution", (32, 32, 128), lambda: [nn.Conv1d(32, 32, 5), nn.BatchNorm1d(32), nn.Conv1d(32, 32, 5)]),
    "tanh": ("tanh", (512, 512), lambda: [nn.Tanh()]),
    "small products": ("mm.", (512, 128), lambda: [nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128)]),
    "large products": ("mm.", (1024, 768), lambda: [nn.Linear(768, 3072)]),
}


def compiled(net, x, decompositions):
    """What runs forward and backward."""
    state = net.state_dict()
    learned = dict(net.named_parameters())

    def joint(x, *values):
        given = {name: value.detach().requires_grad_(name in learned) for name, value in zip(state, values)}
        # An image's own pixels need no gradient.
        leaves = [x.detach().requires_grad_(x.shape[1] > 1), *given.values()]
        loss = torch.func.functional_call(net, given, leaves[0]).square().sum()
        return loss.detach(), *torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad])

    inputs = [x, *state.values()]
    kernel = inductor.generate_kernels(inductor.lower(joint, inputs, decompositions), inputs, None)
    return functools.partial(kernel, *inputs)


def timed(run):
    started = time.process_time()
    run()
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    torch.set_num_threads(1)
    torch.empty(31 << 20, dtype=torch.uint8)  # as in benchmarks.suite
    for name in parser.parse_args().cases:
        part, shape, layers = CASES[name]
        net, x = nn.Sequential(*layers()), torch.randn(shape)
        others = {
            each: function for each, function in cpu.plugin().make_decompositions().items() if part not in str(each)
        }
        runs = compiled(net, x, others), compiled(net, x, cpu.plugin().make_decompositions())
        without, with_it = zip(*([timed(run) for run in runs] for _ in range(101)))
        gain = statistics.median(map(operator.truediv, without, with_it))
        print(f"{name:24}{shape!s:22}{statistics.median(with_it) * 1e3:8.2f} ms{gain:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
