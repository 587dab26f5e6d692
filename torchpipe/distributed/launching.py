"""Starting several processes on this machine, without torchrun."""

import contextlib
import functools
import math
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch

from torchpipe.distributed import ranks
from torchpipe.distributed.ranks import world_size
from torchpipe.utils.errors import PipelineError, require, whole_number
from torchpipe.utils.signals import PREEMPTION_SIGNALS, Signals

T = TypeVar("T")

_GRACE_SECONDS = 30.0  # the same as torchrun's
_IS_WINDOWS = os.name == "nt"
_STOPPING = (signal.SIGTERM, *PREEMPTION_SIGNALS)


def launch(fn: Callable[[], T], processes: int) -> T:
    """Run ``fn()`` in several processes on this machine, as ``torchrun`` would a script. Returns rank 0's result.

    The first exception of any rank is raised here, and ends the others. Ctrl-C, SIGTERM and SIGUSR1 are passed on to
    them, and they get SIGTERM if this process dies. After SIGTERM or SIGUSR1 they have 30 seconds to checkpoint.

    The processes are forked where that is safe. Elsewhere, as on any machine with a GPU, they are spawned: a script
    then needs ``if __name__ == "__main__":``, and a lambda or a function from a notebook cell needs the extra
    ``launch``.
    """
    processes = whole_number("processes", processes)
    if world_size() > 1:
        raise PipelineError("This script already runs as several processes. Call the function itself, without launch.")
    forks = _can_fork()
    task = fn if forks else _spawnable(fn)
    starter: Any = multiprocessing.get_context("fork" if forks else "spawn")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children: dict[Any, Any] = {}
    try:
        for number in range(processes):
            receiver, sender = starter.Pipe(duplex=False)
            arguments = task, number, processes, port, sender
            child = starter.Process(target=_run_rank, args=arguments, name=str(number))
            child.start()
            sender.close()
            children[receiver] = child
        signals = Signals()
        with signals.deferred():
            result: T = _wait_for_ranks(children, signals)
        return result
    finally:
        for receiver, child in children.items():
            _kill_group(child.pid)
            child.kill()
            child.join()
            receiver.close()


def _kill_group(leader: int) -> None:
    """Kill a rank's OS process group, which includes its DataLoader workers."""
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the latter on macOS, for a group of zombies
            os.killpg(leader, signal.SIGKILL)


def _can_fork() -> bool:
    """Whether a forked child could train. Neither CUDA nor autograd's threads survive a fork."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return False
    # torch cannot be asked whether those threads have started, and torch.compile may start them even with no GPU.
    probe = multiprocessing.get_context("fork").Process(target=_try_backward)
    probe.start()
    probe.join()
    return probe.exitcode == 0


def _try_backward() -> None:
    try:
        torch.zeros((), device="cpu", requires_grad=True).backward()
    except RuntimeError:
        sys.exit(1)


def _spawnable(fn: Callable[[], T]) -> Callable[[], T]:
    """``fn`` in a form that a new interpreter can load."""
    if getattr(fn, "__module__", None) != "__main__" or hasattr(sys.modules["__main__"], "__file__"):
        with contextlib.suppress(pickle.PicklingError, AttributeError):
            pickle.dumps(fn)
            return fn
    cloudpickle = require("cloudpickle", "launch", "Launching a lambda, or a function from a notebook cell, here")
    return functools.partial(_call_pickled, cloudpickle.dumps(fn))


def _call_pickled(content: bytes) -> Any:
    return pickle.loads(content)()  # the bytes come from the parent process


def _wait_for_ranks(children: dict[Any, Any], signals: Signals) -> Any:
    """Wait for the ranks, and forward signals to them. Returns rank 0's result, or raises the earliest error.

    If a signal has stopped a rank, the signal is left in ``signals.caught``.
    """
    waiting, outcomes = dict(children), {}
    forwarded, deadline = 0, math.inf
    while waiting and time.monotonic() < deadline:
        if signals.caught != forwarded:
            forwarded = signals.caught
            deadline = time.monotonic() + _GRACE_SECONDS if forwarded in _STOPPING else math.inf
            # On Windows this would terminate them at once, and the console's Ctrl-C has reached them already.
            for child in () if _IS_WINDOWS else waiting.values():
                os.kill(child.pid, forwarded)
        ready = wait([*waiting, *(child.sentinel for child in waiting.values())], timeout=0.1)
        failures = []
        for receiver, child in list(waiting.items()):
            if receiver in ready or not child.is_alive():
                del waiting[receiver]
                when, outcomes[child.name], error = _receive_outcome(receiver, child)
                if stopped_by := _signal_behind(error):
                    signals.caught = forwarded = max(signals.caught, stopped_by)
                elif error is not None:
                    failures.append((when, error))
        if failures:
            raise min(failures, key=lambda failure: failure[0])[1]
    if not waiting:
        for child in children.values():
            child.join(10)  # it may still be flushing what it printed
    return outcomes.get("0")


def _receive_outcome(receiver: Any, child: Any) -> tuple[float, Any, BaseException | None]:
    """What a finished rank has sent: the time of its error, its result, and its error."""
    try:
        when, result, error = pickle.loads(receiver.recv_bytes() if receiver.poll() else b"")
    except EOFError:
        child.join()
        if -child.exitcode in _STOPPING:  # the signal arrived outside a run
            return 0.0, None, SystemExit(128 - child.exitcode)
        return 0.0, None, RuntimeError(f"Rank {child.name} died with exit code {child.exitcode}.")
    return when, result, error


def _signal_behind(error: BaseException | None) -> int:
    """The signal that a KeyboardInterrupt or SystemExit stands for, or 0."""
    if isinstance(error, KeyboardInterrupt):
        return signal.SIGINT
    code = error.code if isinstance(error, SystemExit) else None
    return next((number for number in _STOPPING if code == 128 + number), 0)


def _end_with_parent() -> None:
    """Wait for the parent process to die. Then let this rank checkpoint, and kill it."""
    parent: Any = multiprocessing.parent_process()
    while os.getppid() == parent.pid and parent.is_alive():
        time.sleep(0.2)
    if _IS_WINDOWS:
        signal.raise_signal(signal.SIGTERM)  # there os.kill would run no handler
    else:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    _kill_group(os.getpid())
    os._exit(128 + signal.SIGTERM)


def _run_rank(fn: Callable[[], Any], number: int, processes: int, port: int, sender: Any) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # a terminal's Ctrl-C would otherwise arrive twice, and the second one aborts
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sizes = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    variables = {**sizes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)  # as torchrun does; the parent's OpenMP threads do not survive a fork
    try:
        if processes > 1:
            ranks.connect()
        result = fn()
        message = pickle.dumps((0.0, result if number == 0 else None, None))
        ranks.gather(None)  # a barrier: no rank exits while another may still need it
    except BaseException as error:
        when, trace = time.time(), f"On rank {number}:\n{traceback.format_exc()}"
        message = pickle.dumps((when, None, RuntimeError(trace)))
        with contextlib.suppress(Exception):  # not every exception survives pickling
            error.add_note(trace)
            pickle.loads(whole := pickle.dumps((when, None, error)))
            message = whole
    sys.stdout.flush()
    with contextlib.suppress(BrokenPipeError):  # the parent has died
        sender.send_bytes(message)
