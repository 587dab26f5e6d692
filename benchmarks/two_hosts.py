"""Four ranks in two network namespaces, as two hosts: ``python -m benchmarks.two_hosts``. It needs root and ``ip``.

They train, lose their link twice, and resume. The script makes the namespaces and the veth link, and removes them.
"""

import argparse
import contextlib
import ctypes
import datetime
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import torchpipe as tp
from benchmarks import fashion
from torchpipe.distributed.wire import wire

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # they exist only inside the namespaces
LINK = "veth0"
RANKS = 4
GRACE_SECONDS = 5  # to raise the error and leave the interpreter
CLONE_NEWNET = 0x40000000
fork = multiprocessing.get_context("fork")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_hosts():
    """The names of two namespaces that a link joins. Removing them removes the link."""
    hosts = [f"torchpipe-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES):
            ip("-n", host, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", host, "link", "set", link, "up")
        yield hosts


def enter(host):
    with open(f"/run/netns/{host}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"Could not enter {host}")


def trained(folder, seed=0, between_batches=lambda: None, in_backward=lambda: None):
    torch.manual_seed(seed + tp.distributed.rank())
    train, valid = fashion.generated((1000, 150))
    net = nn.Sequential(nn.Linear(784, 32), nn.Tanh(), nn.Linear(32, 10))
    net[2].weight.register_hook(lambda _: in_backward())
    optimizer = torch.optim.SGD(net.parameters(), 0.02, momentum=0.9)
    loss = tp.Step(nn.CrossEntropyLoss()) ** tp.Select("loss")
    learn = tp.ZeroGrad(optimizer) ** tp.Backward() ** tp.Optimize(optimizer)
    report = tp.Mean() ** tp.Log("loss")
    size = 64 // tp.distributed.world_size()
    history = tp.Loop(
        tp.Epoch(loss ** tp.Split(learn, report, lambda _: between_batches()), net, tp.Feed(train, size, shuffle=True)),
        tp.Epoch(loss**report, net, tp.Feed(valid, size)),
        epochs=3,
        run_dir=tp.RunDir(folder, resume=True, every=5),
        progress=False,
    ).run()
    return net.state_dict(), dict(history)


def run_rank(rank, hosts, folder, timeout, options):
    """With a timeout it starts the group itself, as a user would. Without one it is a task of srun."""
    enter(hosts[rank // 2])
    os.environ.update(MASTER_ADDR=ADDRESSES[0], MASTER_PORT="29500", GLOO_SOCKET_IFNAME=LINK)
    if timeout is None:
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank % 2), SLURM_STEP_NUM_TASKS=str(RANKS))
    else:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout), world_size=RANKS, rank=rank)
    try:
        result = trained(folder / "run", **options)
    except Exception as error:
        (folder / f"error-{rank}").write_text(f"{type(error).__name__}: {error}")
        sys.exit(1)
    assert wire()._peers, "The messages went through gloo."
    torch.save(result, folder / f"result-{rank}.pt")
    dist.barrier()


def launch(hosts, folder, timeout=None, **options):
    """Run all ranks to their end, with nothing to stop one for another. Gives their exit codes."""
    folder.mkdir(exist_ok=True)
    processes = [fork.Process(target=run_rank, args=(n, hosts, folder, timeout, options)) for n in range(RANKS)]
    deadline = time.monotonic() + 120 + 3 * (timeout or 0)
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def results_of(hosts, folder, **options):
    codes = launch(hosts, folder, **options)
    assert codes == [0] * RANKS, (codes, [path.read_text() for path in folder.glob("error-*")])
    return [torch.load(folder / f"result-{rank}.pt", weights_only=True) for rank in range(RANKS)]


def lose_the_link(hosts, folder, timeout, where, step, seed):
    cut_at = fork.Value("d", 0.0)

    def cut():
        if tp.distributed.rank() == 0 and tp.context().step == step:
            ip("link", "set", LINK, "down")  # no packet tells the other side, as with a pulled cable
            cut_at.value = time.monotonic()

    codes = launch(hosts, folder, timeout, seed=seed, **{where: cut})
    seconds = time.monotonic() - cut_at.value
    ip("-n", hosts[0], "link", "set", LINK, "up")
    assert cut_at.value and codes == [1] * RANKS, f"The ranks ended with {codes}."
    print(f"Cut {where.replace('_', ' ')}: all had ended {seconds:.1f} s later, with a timeout of {timeout} s.")
    for rank in range(RANKS):
        print(f"  rank {rank}: {(folder / f'error-{rank}').read_text()[:150]}")
    assert seconds <= timeout + GRACE_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=int, default=15, help="the process group's, in seconds")
    timeout = parser.parse_args().timeout
    if sys.platform != "linux" or os.geteuid() != 0 or shutil.which("ip") is None:
        parser.error("network namespaces need Linux, root, and the command ip from iproute2")
    torch.set_num_threads(1)
    torch.optim.SGD([nn.Parameter(torch.zeros(1))])  # does the slow imports once, before the forks
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as root:
        unbroken = results_of(hosts, Path(root, "unbroken"))
        broken = Path(root, "broken")
        # Each launch has another seed, so that one which started afresh would end elsewhere.
        lose_the_link(hosts, broken, timeout, "between_batches", step=12, seed=0)
        lose_the_link(hosts, broken, timeout, "in_backward", step=27, seed=10)
        torch.testing.assert_close(results_of(hosts, broken, seed=20), [unbroken[0]] * RANKS, rtol=0, atol=0)
        torch.testing.assert_close(unbroken, [trained(Path(root, "alone"))] * RANKS, rtol=1e-5, atol=1e-5)
    print("After both cuts, every rank has the unbroken run's weights and History, bit for bit.")
    print("They equal those of one process with four times the batch, to rounding.")


if __name__ == "__main__":
    main()
