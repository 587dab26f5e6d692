"""Tasks with the environment that srun gives them."""

import contextlib
import os
import socket
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import torchpipe as tp
from tests.helpers import ROOT, assert_same_weights, code_blocks, learn, plain_net, run, samples, sgd, step
from tests.processes import run_script
from torchpipe.distributed import launch, rank, world_size
from torchpipe.utils import launcher
from torchpipe.utils.devices import resolve_device

TASK = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8"}
ADDRESS = {"MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


def trained():
    net = plain_net(rank())
    run(tp.Epoch(step() ** learn(sgd(net)), net, tp.Feed(samples(24), 6 // world_size())))
    return net.state_dict()


def job_with_a_free_port(environment):
    for job in range(os.getpid(), os.getpid() + 100):
        environment({**ADDRESS, "SLURM_JOB_ID": str(job)})
        port = int(launcher.rendezvous_url().rpartition(":")[2])
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return
    pytest.fail("no port is free")


def test_tasks_that_have_an_address_train_as_one(environment):
    def as_a_task():
        number = str(rank())
        dist.barrier()
        dist.destroy_process_group()
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
            del os.environ[name]
        os.environ.update(SLURM_PROCID=number, SLURM_LOCALID=number, SLURM_STEP_NUM_TASKS="2", SLURM_NTASKS="8")
        assert (rank(), world_size()) == (int(number), 2)
        return trained()

    job_with_a_free_port(environment)
    assert_same_weights(launch(as_a_task, 2), trained(), 1e-6)


@pytest.mark.parametrize("variables", [TASK, {"SLURM_PROCID": "3", "SLURM_NTASKS": "8"}])
def test_tasks_without_one_are_refused(environment, variables):
    environment(variables)
    with pytest.raises(tp.PipelineError, match=r"8 tasks, and each would work alone.*MASTER_ADDR.*WORLD_SIZE=1"):
        trained()


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, id="a batch script"),
        pytest.param({**TASK, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}, id="a shell"),
        pytest.param({**TASK, "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, id="one task of many"),
        pytest.param({**TASK, "WORLD_SIZE": "1"}, id="a sweep"),
    ],
)
def test_a_task_that_is_meant_to_be_alone_neither_waits_nor_warns(environment, variables):
    for more in (variables, ADDRESS):
        environment(more)
        assert (rank(), world_size()) == (0, 1)
        with warnings.catch_warnings(action="error", category=tp.TorchpipeWarning):
            trained()


PREEMPTED = """
import signal, sys, torch, torchpipe as tp
warn = lambda _: tp.context().step == 1 and signal.raise_signal(signal.SIGUSR1)
train = tp.Epoch(tp.Lambda(warn), torch.nn.Identity(), [torch.ones(1)] * 4, train=True)
tp.Loop(train, epochs=1, run_dir=tp.RunDir(sys.argv[1], resume=True, source=False), progress=False).run()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the exit code depends on the signal's number")
def test_the_manuals_job_script_requeues_after_the_signal_and_not_after_the_end_or_an_error(tmp_path):
    def job(exit_code):
        commands = f'srun() {{ return {exit_code}; }}; scontrol() {{ echo "$@"; }}; SLURM_JOB_ID=7\n'
        script = code_blocks(ROOT / "docs/distributed.rst", "bash")[0]
        result = subprocess.run(["bash", "-c", commands + script], capture_output=True, text=True)
        return result.stdout.strip(), result.returncode

    exit_codes = [run_script("-c", PREEMPTED, str(tmp_path)).returncode for _ in range(2)]
    assert list(map(job, [*exit_codes, 1])) == [("requeue 7", 0), ("", 0), ("", 1)]


def test_a_task_takes_its_own_card_and_torchrun_inside_it_decides(environment, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    environment(TASK | ADDRESS | {"WORLD_SIZE": "1"})  # a sweep
    assert (rank(), world_size(), resolve_device("auto").index) == (0, 1, 1)
    monkeypatch.delenv("WORLD_SIZE")
    assert (rank(), world_size(), resolve_device("auto").index) == (3, 8, 1)
    environment({"RANK": "14", "WORLD_SIZE": "32", "LOCAL_RANK": "2"})
    assert (rank(), world_size(), resolve_device("auto").index) == (14, 32, 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)  # as after the script's own set_device
    assert resolve_device("auto").index == 3
