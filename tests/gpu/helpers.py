"""Small runs on a real GPU. Each test file here is a part of ``python -m benchmarks.gpu``, with four minutes."""

import contextlib
import os
import subprocess
import sys
import tempfile
import warnings

import torch
from torch import nn

import torchpipe as tp
from tests.helpers import ROOT, assert_same_weights, free_port, learn, run, samples

CHILD_SECONDS = 100


class Reader(nn.Module):
    """A classifier of sequences. On a GPU, its LSTM's weights are views of one block."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 12, num_layers=2, batch_first=True), nn.Linear(12, 3)

    def forward(self, sequences):
        return self.head(self.lstm(sequences)[0].mean(1))


def sequences(count=48):
    inputs, labels = samples(4 * count)
    return inputs.view(count, 4, 6), labels[:count]


def training(
    net, optimizer, data, *, criterion=nn.functional.cross_entropy, precision=None, compile=False, accumulate=1
):
    """An Epoch on the GPU that logs each batch's loss."""
    step = tp.Step(criterion, device="cuda", precision=precision)
    return tp.Epoch(step ** learn(optimizer, accumulate=accumulate) ** tp.Log("loss"), net, data, compile=compile)


def losses(epoch, epochs=1):
    return torch.tensor(list(run(epoch, epochs=epochs)["train/loss"]))


def folder(path, **options):
    return tp.RunDir(path, resume=True, source=False, **options)


def assert_resumes_exactly(build, path):
    """``build()`` gives a net and its Epoch. One run stops in the middle of a pass, and goes on in new objects."""
    nets = {}
    for name, updates in [("parts", 5), ("parts", 11), ("whole", 11)]:
        torch.manual_seed(0)
        nets[name], epoch = build()
        run(epoch, epochs=None, updates=updates, run_dir=folder(path / name))
    assert_same_weights(nets["parts"], nets["whole"])


def forbid_host_syncs(forbidden):
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


@contextlib.contextmanager
def no_host_sync():
    forbid_host_syncs(True)
    try:
        yield
    finally:
        forbid_host_syncs(False)


def in_new_process(function, *arguments, ranks=0):
    """Call a top-level function in a new interpreter, or in each of ``ranks`` that can meet on the loopback."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment.pop("CUBLAS_WORKSPACE_CONFIG", None)  # an earlier test's tp.seed may have set it
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)] or [{}]
    code = (
        f"import warnings, torchpipe, {function.__module__} as tests\n"
        "warnings.simplefilter('error', torchpipe.TorchpipeWarning)\n"
        f"tests.{function.__name__}(*{arguments!r})"
    )
    with tempfile.TemporaryFile("w+") as output:
        options = {"cwd": ROOT, "stdout": output, "stderr": output}
        children = [
            subprocess.Popen(
                [sys.executable, "-c", code], env=environment | {k: str(v) for k, v in place.items()}, **options
            )
            for place in places
        ]
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in children:
                child.wait(CHILD_SECONDS)
        for child in children:
            child.kill()
        codes = [child.wait() for child in children]
        output.seek(0)
        assert not any(codes), f"The exit codes are {codes}.\n{output.read()[-6000:]}"


def assert_recorded_and_as_eager(build, precision, monkeypatch):
    """``build()`` gives a net, its batches and its criterion."""

    def trained(compile):
        torch.manual_seed(0)
        net, batches, criterion = build()
        optimizer = torch.optim.AdamW([parameter for parameter in net.parameters() if parameter.requires_grad])
        return losses(
            training(net, optimizer, batches, criterion=criterion, precision=precision, compile=compile, accumulate=2)
        )

    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(None) or replay(graph))
    torch.testing.assert_close(trained(True), trained(False), rtol=0.03, atol=0.03)
    assert replayed, "No CUDA graph was replayed, and no warning said so."
