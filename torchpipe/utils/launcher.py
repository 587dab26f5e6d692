"""What torchrun or Slurm's srun has told this process, through its environment."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from torch import distributed as dist

from torchpipe.utils.errors import warn

_LOWEST_PORT = 20_000
_PORTS = 10_000  # they end below those that Linux hands out by itself

_alone = False


class Launch(NamedTuple):
    """This process's place among those that were started together."""

    rank: int
    world_size: int
    is_on_one_machine: bool
    by_srun: bool = False


def launch() -> Launch | None:
    """None for a process that is to work alone."""
    if "MASTER_ADDR" not in os.environ:
        return None
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        return Launch(int(os.environ["RANK"]), size, os.environ.get("LOCAL_WORLD_SIZE") == str(size))
    if (tasks := _srun_tasks()) > 1:
        return Launch(int(os.environ["SLURM_PROCID"]), tasks, os.environ.get("SLURM_STEP_NUM_NODES") == "1", True)
    return None


def local_rank() -> int | None:
    """This process's number on its machine, if it is one of several."""
    started = launch()
    number = os.environ.get("SLURM_LOCALID" if started and started.by_srun else "LOCAL_RANK")
    return None if number is None else int(number)


def _srun_tasks() -> int:
    """How many tasks srun has started with this script, unless they were told to work apart."""
    if "SLURM_PROCID" not in os.environ or "SLURM_PTY_PORT" in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return 1  # with a terminal, the task is a shell, and only this one runs the script
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])
    # A batch script is task 0 and has the job's number of tasks too, though it runs only once.
    return 1 if os.environ["SLURM_PROCID"] == "0" else int(os.environ.get("SLURM_NTASKS", 1))


def meeting_point() -> str:
    """The URL at which the processes find each other."""
    if "MASTER_PORT" in os.environ or "SLURM_JOB_ID" not in os.environ:
        return "env://"
    # Jobs and steps that share a node must not meet each other.
    step = int(os.environ["SLURM_JOB_ID"]) * 101 + int(os.environ.get("SLURM_STEP_ID", 0))
    host = os.environ["MASTER_ADDR"]
    return f"tcp://{f'[{host}]' if ':' in host else host}:{_LOWEST_PORT + step % _PORTS}"


def warn_of_lone_tasks() -> None:
    """Several tasks may be meant as one run or as a sweep, and joining those of a sweep would spoil it."""
    if launch() is None and (tasks := _srun_tasks()) > 1:
        _warn_once(tasks)


@functools.cache
def _warn_once(tasks: int) -> None:
    warn(
        f"srun has started {tasks} tasks, and each works alone. To join them in one run, put "
        '`export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)` before srun. '
        "If they are meant to work apart, put `export WORLD_SIZE=1` there."
    )


def is_connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def _rank_and_size() -> tuple[int, int]:
    if _alone:
        return 0, 1
    if is_connected():
        return dist.get_rank(), dist.get_world_size()
    started = launch()
    return (0, 1) if started is None else (started.rank, started.world_size)


def rank() -> int:
    """This process's number, from 0. It is right before any process group exists."""
    return _rank_and_size()[0]


def world_size() -> int:
    """How many processes run this script. It is right before any process group exists."""
    return _rank_and_size()[1]


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Act for the block as if this were the only process."""
    global _alone
    before, _alone = _alone, True
    try:
        yield
    finally:
        _alone = before
