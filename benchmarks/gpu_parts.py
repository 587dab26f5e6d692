"""The parts of ``benchmarks.gpu`` that are no command of their own. A line that starts with ``=`` goes to its table."""

import argparse
import importlib.util
import multiprocessing
import os
import platform
import signal
import socket
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import torchpipe as tp
from benchmarks import fashion, feeds
from tests.helpers import code_blocks
from torchpipe.distributed.mesh import Mesh
from torchpipe.distributed.multi_process import MultiProcess
from torchpipe.loop.runner import Runner

KILLED_AT = 23


def card(device, small):
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU here. --device cpu runs the same code without one.")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, and no GPU"
    print(f"= {name}; torch {torch.__version__}, Python {platform.python_version()}")
    if importlib.util.find_spec("tensorboardX") is None:
        print("= tensorboardX is missing. Give --wheels a folder with its wheel and protobuf's.")


def readme(device, small):
    names = {}
    first, *others = code_blocks(Path(__file__).parents[1] / "README.rst")
    exec(first, names)
    loss = names["history"].last("train/loss")
    for block in others:
        exec(block, names)
    assert next(names["net"].parameters()).device.type == device.type
    assert loss < 0.2, f"The example's loss fell only to {loss}."
    print(f"= loss {loss:.3f}")


def trained(device, seed=0, killed_at=None, **options):
    """The weights and the History of a run with dropout, batch statistics, accumulation and an EMA."""
    torch.manual_seed(seed)
    train, valid = fashion.generated((500, 100))
    net = nn.Sequential(nn.Linear(784, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
    optimizer, ema = torch.optim.AdamW(net.parameters()), tp.EMA(net, 0.9)
    loss = tp.Step(nn.CrossEntropyLoss(), device=device) ** tp.Select("loss")
    learn = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer, accumulate=2) ** ema
    kill = tp.If(lambda _: tp.context().step == killed_at, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    report = tp.Mean() ** tp.Log("loss")
    history = tp.Loop(
        tp.Epoch(loss ** tp.Split(learn, report, kill), net, tp.Feed(train, 32, shuffle=True, device=device)),
        tp.Epoch(loss**report, ema.module, tp.Feed(valid, 50, device=device)),
        epochs=3,
        progress=False,
        **options,
    ).run()
    return net.state_dict(), ema.module.state_dict(), dict(history)


def in_a_folder(device, **options):
    tp.seed(0, deterministic=True)
    return trained(device, run_dir=tp.RunDir("run", resume=True, every=5), **options)


def resume(device, small):
    spawn = multiprocessing.get_context("spawn")
    killed = spawn.Process(target=in_a_folder, args=(device,), kwargs={"killed_at": KILLED_AT})
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL, f"The first launch ended by itself, with {killed.exitcode}."
    resumed = in_a_folder(device, seed=1)  # another seed, so that a fresh start would show
    torch.testing.assert_close(resumed, trained(device), rtol=0, atol=0)
    print(f"= bit for bit after SIGKILL at step {KILLED_AT}")


def one_rank(device, small):
    """One process would not start a group, so it is given the process group of several."""

    def join(runner):
        runner.run.mesh = mesh = Mesh(((0,),))
        for plan in runner.plans:
            group = MultiProcess(plan, mesh, plan.modules())
            group.size = 2  # so that no message is left out
            plan.join(group)

    expected = trained(device)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with (
        mock.patch.object(Runner, "_join_processes", join),
        mock.patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as all_reduce,
    ):
        torch.testing.assert_close(trained(device), expected, rtol=1e-4, atol=1e-4)
    reductions = [call.args[0].device.type for call in all_reduce.call_args_list if call.kwargs.get("async_op")]
    backend = "nccl" if device.type == "cuda" else "gloo"
    assert f"{device.type}:{backend}" in dist.get_backend_config() and set(reductions) == {device.type}
    print(f"= {len(reductions)} all-reduces over {backend}, and the weights of a run without a group")


def feeding(device, small):
    torch.set_num_threads(1)
    (x, y), _ = fashion.generated((640 if small else 20_000, 0))
    ratios = feeds.onto_device(x, y, device, rounds=1 if small else 3)
    print(f"= over DataLoader: {'; '.join(f'{name} {ratio:.1f}x' for name, ratio in ratios.items())}")


def main(arguments=None):
    parts = {part.__name__: part for part in (card, readme, resume, one_rank, feeding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args(arguments)
    with warnings.catch_warnings(action="error", category=tp.TorchpipeWarning):  # a fall-back must not pass
        parts[options.part](options.device, options.small)


if __name__ == "__main__":
    main()
