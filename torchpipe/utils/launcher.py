"""This process's rank and world size, from the environment variables that torchrun or Slurm's srun sets."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from torch import distributed as dist

from torchpipe.utils.errors import PipelineError

_LOWEST_PORT = 20_000
_PORTS = 10_000  # the range ends below Linux's ephemeral ports

_alone = _hides_size = False


class Launch(NamedTuple):
    """What the launcher's environment variables say about this process."""

    rank: int
    world_size: int
    is_on_one_machine: bool
    by_srun: bool = False


def launch() -> Launch | None:
    """Read the environment. None if this process is not part of a distributed job."""
    if "MASTER_ADDR" not in os.environ:
        return None
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        return Launch(int(os.environ["RANK"]), size, os.environ.get("LOCAL_WORLD_SIZE") == str(size))
    if (tasks := _srun_tasks()) > 1:
        return Launch(int(os.environ["SLURM_PROCID"]), tasks, os.environ.get("SLURM_STEP_NUM_NODES") == "1", True)
    return None


def local_rank() -> int | None:
    """This process's rank on its machine, or None if no launcher has set one."""
    started = launch()
    by_srun = started.by_srun if started else "LOCAL_RANK" not in os.environ
    number = os.environ.get("SLURM_LOCALID" if by_srun else "LOCAL_RANK")
    return None if number is None else int(number)


def _srun_tasks() -> int:
    """How many tasks srun has started with this script. 1 if ``WORLD_SIZE=1`` marks them as independent."""
    if "SLURM_PROCID" not in os.environ or "SLURM_PTY_PORT" in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return 1  # with a terminal, the task is a shell, and only this process runs the script
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])
    # A batch script is task 0 and has the job's number of tasks too, though it runs only once.
    return 1 if os.environ["SLURM_PROCID"] == "0" else int(os.environ.get("SLURM_NTASKS", 1))


def rendezvous_url() -> str:
    """The rendezvous URL, as for ``init_process_group(init_method=...)``."""
    if "MASTER_PORT" in os.environ or "SLURM_JOB_ID" not in os.environ:
        return "env://"
    # Jobs and steps that share a node must use different ports.
    step = int(os.environ["SLURM_JOB_ID"]) * 101 + int(os.environ.get("SLURM_STEP_ID", 0))
    host = os.environ["MASTER_ADDR"]
    return f"tcp://{f'[{host}]' if ':' in host else host}:{_LOWEST_PORT + step % _PORTS}"


def check_tasks_are_joined() -> None:
    """Raise if srun has started several tasks, and nothing says whether they are one run or a sweep."""
    if launch() is None and (tasks := _srun_tasks()) > 1:
        raise PipelineError(
            f"srun has started {tasks} tasks, and each would work alone.",
            'To join them in one run, put `export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | '
            "head -n 1)` before srun. If they are meant to work apart, put `export WORLD_SIZE=1` there.",
        )


def is_connected() -> bool:
    """Whether the default process group is initialized."""
    return dist.is_available() and dist.is_initialized()


def _rank_and_size() -> tuple[int, int]:
    if is_connected():
        return dist.get_rank(), dist.get_world_size()
    started = launch()
    return (0, 1) if started is None else (started.rank, started.world_size)


def rank() -> int:
    """The rank from the process group, or else from the environment."""
    return 0 if _alone else _rank_and_size()[0]


def world_size() -> int:
    """The world size from the process group, or else from the environment."""
    return 1 if _alone else _rank_and_size()[1]


def size_for_users() -> int:
    """The number of processes that run this script. It is correct even before the process group is initialized."""
    return 1 if _hides_size else _rank_and_size()[1]


@contextlib.contextmanager
def alone(is_seen: bool = True) -> Iterator[None]:
    """Report rank 0 and a world size of 1 during the block, so that no collective runs.

    With ``is_seen=False`` the user's code still gets the true world size.
    """
    global _alone, _hides_size
    before, _alone, _hides_size = (_alone, _hides_size), True, is_seen or _hides_size
    try:
        yield
    finally:
        _alone, _hides_size = before
