"""Small models, data and chains that many tests share."""

import os
import re
import socket
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp

ROOT = Path(__file__).parents[1]


def samples(count=50, seed=1):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, generator=generator)
    return inputs, (inputs[:, :3] + 0.5 * torch.randn(count, 3, generator=generator)).argmax(1)


def loader(count=50, batch_size=8, **options):
    return DataLoader(TensorDataset(*samples(count)), batch_size, **options)


def batches(count=5, size=4):
    inputs, targets = samples(count * size)
    return list(zip(inputs.split(size), targets.split(size)))


def noisy_net(seed=0):
    """A model whose result depends on the generators and on its mode."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def plain_net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(module, lr=0.1, **options):
    return torch.optim.SGD(module.parameters(), lr, **options)


def step(**options):
    return tp.Step(nn.CrossEntropyLoss(), **options)


def update(optimizer, *on_gradients, **options):
    return tp.Pipeline(tp.ZeroGrad(optimizer), tp.Backward(), *on_gradients, tp.Optimize(optimizer, **options))


def learn(optimizer, *on_gradients, **options):
    return tp.Select("loss") ** update(optimizer, *on_gradients, **options)


def cosine(optimizer):
    return tp.Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total))


def mean_loss():
    return tp.Select("loss") ** tp.Mean() ** tp.Log("loss")


def report():
    return tp.Split(mean_loss(), tp.Select("predictions", "targets") ** tp.Accuracy() ** tp.Log("accuracy"))


def run(*stages, epochs=1, **options):
    return tp.Loop(*stages, epochs=epochs, progress=False, **options).run()


def assert_same_weights(first, second, tolerance=0.0):
    first, second = (each.state_dict() if isinstance(each, nn.Module) else each for each in (first, second))
    torch.testing.assert_close(dict(first), dict(second), rtol=tolerance, atol=tolerance)


def as_traced(graph, inputs, graph_pass):
    """Stands in for the generation of kernels, which takes seconds."""
    return graph if any(getattr(each, "requires_grad", False) for each in inputs) else torch.no_grad()(graph.forward)


def without_generated_kernels():
    return mock.patch("torchpipe.compile.torch_private.inductor.generate_kernels", as_traced)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_torchrun(*arguments, processes=2, port=0, **options):
    """One agent on the loopback. Several meet at the same ``port``."""
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *meeting, *arguments]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), **os.environ}
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **options)


def torchrun(*arguments):
    """What two processes write to stdout and to stderr. They must succeed."""
    agent = start_torchrun(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        output, errors = agent.communicate(timeout=200)
    finally:
        agent.terminate()  # unlike a kill, it takes the ranks along
    assert agent.returncode == 0, errors
    return output, errors


def code_blocks(page, language="python"):
    """The examples on a reStructuredText page."""
    pattern = rf"^( *)\.\. code-block:: {language}\n((?:\n|\1 +.*\n)+)"
    return [textwrap.dedent(block) for _, block in re.findall(pattern, page.read_text("utf-8"), re.MULTILINE)]


def executed(source):
    """The names that running ``source`` defines, as attributes."""
    names = {"__name__": "recipe"}
    exec(source, names)
    return types.SimpleNamespace(**names)


class Spy(tp.Operation):
    """Notes what passes, or what ``see`` makes of it."""

    def __init__(self, see=lambda data: data):
        self.see, self.seen = see, []

    def forward(self, data):
        self.seen.append(self.see(data))
        return data


class Cost(tp.Accumulator):
    """Gives its last value, and says that a lower one is better."""

    higher_is_better = False

    def reset(self):
        self.last = None

    def forward(self, data):
        self.last = data

    def merge(self, other):
        pass

    def calculate(self):
        return self.last


def values(*numbers, **options):
    """An evaluation Epoch whose summary holds the next of ``numbers`` as ``value`` in each round."""
    chain = tp.Lambda(lambda _: numbers[tp.context().epoch]) ** Cost() ** tp.Log("value")
    return tp.Epoch(chain, nn.Linear(1, 1), [torch.zeros(1)], **options)
