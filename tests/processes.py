"""Scripts in processes of their own, without the seconds that importing torch takes.

A script is forked from an interpreter that has imported torch and torchpipe, and has trained nothing. It has its own
session, environment, output and random state, and exits as any script does. Use ``subprocess`` where importing is the
point, or for a variable that torch reads on import.
"""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from tests.helpers import ROOT, free_port

_ENVIRONMENT = dict(os.environ)  # before any test has changed it
_busy_servers = set()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"It has not happened in {seconds} seconds."
        time.sleep(0.01)


def has_ended(pid):
    import psutil  # the cuda tests import this file, and run without it

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Script:
    """``python -c CODE ...`` or ``python -m MODULE ...`` in the repository's root, with more environment variables.

    A variable that is None is removed. Leaving the block kills what is left of the script's process group.
    """

    def __init__(self, *arguments, **variables):
        self.returncode = None
        self._folder = tempfile.TemporaryDirectory()
        self._number = next(number for number in itertools.count() if number not in _busy_servers)
        self._server = _server(self._number)[1]
        _busy_servers.add(self._number)
        environment = {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}
        self._server.send((list(map(str, arguments)), environment, self._folder.name))

    @functools.cached_property
    def pid(self):
        return self._server.recv()

    def poll(self, seconds=0):
        if self.pid and self.returncode is None and self._server.poll(seconds):
            self.returncode = self._server.recv()
        return self.returncode

    def wait(self, seconds=200):
        assert self.poll(seconds) is not None, f"The script still runs after {seconds} seconds."
        return self.returncode

    def __enter__(self):
        return self

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def __exit__(self, kind, error, traceback):
        self.kill()
        self.wait()
        _busy_servers.remove(self._number)
        with self._folder as folder:
            self.stdout, self.stderr = (Path(folder, name).read_text() for name in "12")
        if error is not None:
            error.add_note(self.stderr)

    def output(self):
        """What it has printed so far."""
        return Path(self._folder.name, "1").read_text()


def run_script(*arguments, **variables):
    """The Script when it has ended, with its ``returncode``, ``stdout`` and ``stderr``."""
    with Script(*arguments, **variables) as script:
        script.wait()
    return script


def run_on_two_ranks(*arguments):
    """Run a script twice at once, with a launcher's variables. Both must succeed."""
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    with Script("-c", ""), Script("-c", ""):  # start both servers first: a free port may not stay so for seconds
        pass
    start = functools.partial(Script, *arguments, MASTER_PORT=free_port(), **shared)
    with start(RANK=0, LOCAL_RANK=0) as first, start(RANK=1, LOCAL_RANK=1) as second:
        until(lambda: first.poll() or second.poll() or first.returncode == second.returncode == 0, 200)
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr


def forget_torchpipe():
    """In a script: make the next import of torchpipe run its code again."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchpipe"]:
        del sys.modules[name]


@functools.cache
def _server(number):
    """It runs one script at a time, and ends with this process. Each has a hash seed of its own, as ranks do."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-c", f"__import__('{__name__}').processes._serve({theirs.fileno()})"]
        options = {"stdin": subprocess.DEVNULL, "pass_fds": [theirs.fileno()], "start_new_session": True}
        environment = {**_ENVIRONMENT, "PYTHONHASHSEED": str(1000 + number), "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, cwd=ROOT, env=environment, **options), ours


def _serve(descriptor):
    gc.disable()
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer takes seconds of imports
    gc.freeze()
    gc.enable()
    tests = Connection(descriptor)
    while True:
        try:
            request = tests.recv()
        except EOFError:
            os._exit(0)
        if not (pid := os.fork()):
            return _become_script(tests, *request)
        tests.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become_script(tests, arguments, environment, folder):
    os.setsid()
    for descriptor in (1, 2):
        with open(Path(folder, str(descriptor)), "ab") as file:
            os.dup2(file.fileno(), descriptor)
    with tests:
        tests.send(os.getpid())
    os.environ.clear()
    os.environ.update(environment)
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    torch.seed()
    np.random.seed()
    option, target, *rest = arguments
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        assert option == "-c"
        exec(target, vars(sys.modules["__main__"]))
