"""Running the members of a sweep in the workers of an executor."""

import multiprocessing.context
import pickle
import secrets
import time
import traceback
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from typing import Any

import torch

from torchpipe.distributed import ranks
from torchpipe.sweeps.member import Build, Member, Result
from torchpipe.utils.errors import PipelineError, require
from torchpipe.utils.reprs import short_repr

Outcomes = Generator[tuple[Member, Result | Exception], None, None]
"""Each member as it ends, with its result or its error."""

_POLL_SECONDS = 0.02


def in_workers(build: Build, members: list[Member], executor: Any, tick: Callable[[], None]) -> Outcomes:
    """Submit all members, and call ``tick`` while they run. Closing the generator cancels those that wait."""
    if isinstance(executor, type) or not hasattr(executor, "submit"):
        raise PipelineError(f"executor= takes one such as ProcessPoolExecutor(2), not {short_repr(executor)}.")
    if ranks.world_size() > 1:
        raise PipelineError("This script runs as several processes, and each would submit every member.", "Start one.")
    # Plain pickle would send only the name of a function from a script or a notebook, which a worker cannot import.
    dumps = require("cloudpickle", "launch", "A sweep's executor=").dumps
    try:
        pickled_build, tasks = dumps(build), list(map(dumps, members))
    except (pickle.PicklingError, TypeError) as error:
        raise PipelineError(
            f"build, or a value that it or the grid holds, cannot be sent to a worker: {error}.",
            "Make that object inside build.",
        ) from error
    pending: dict[int, Any] = {}
    try:
        for member, task in zip(members, tasks):
            try:
                # Dask would answer the same arguments with what it remembers of an earlier sweep.
                pending[member.number] = executor.submit(_work, pickled_build, task, secrets.token_hex(8))
            except Exception as error:  # a worker has died, or the queue is full
                yield member, error
        while pending:
            # submitit's jobs are no Futures, so `concurrent.futures.wait` would refuse them.
            for number in [number for number, future in pending.items() if future.done()]:
                yield members[number], _outcome(pending.pop(number))
            tick()
            time.sleep(_POLL_SECONDS if pending else 0)
    finally:
        for future in pending.values():
            future.cancel()


def _outcome(future: Any) -> Result | Exception:
    try:
        outcome: Result | Exception = pickle.loads(future.result())  # the bytes come from `_work`
    except SystemExit as error:
        return RuntimeError(f"Its worker was told to stop, and gave the exit code {error.code}.")
    except (Exception, CancelledError) as error:
        return error
    return outcome


def _work(pickled_build: bytes, task: bytes, _unique: str) -> bytes:
    """Run one member. The answer is bytes too, since a process pool would keep a file open for each tensor."""
    if isinstance(multiprocessing.current_process(), getattr(multiprocessing.context, "ForkProcess", ())):
        torch.set_num_threads(1)  # the parent's OpenMP threads do not survive a fork, and waiting for them would hang
    dumps: Callable[[Any], bytes] = require("cloudpickle", "launch", "A sweep's worker").dumps
    try:
        return dumps(pickle.loads(task).run(pickle.loads(pickled_build)))
    except Exception as error:
        trace = f"In the worker:\n{traceback.format_exc()}"
        error.add_note(trace)
        try:
            pickle.loads(answer := dumps(error))
        except Exception:  # not every exception survives pickling
            return dumps(RuntimeError(trace))
        return answer
