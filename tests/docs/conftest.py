import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

KILL = """
import itertools, signal
from torch.optim.optimizer import register_optimizer_step_post_hook
_steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(_steps) == {} and signal.raise_signal(signal.SIGKILL))
"""


class Python:
    """Runs code in fresh processes, in the present working folder, and returns what it prints.

    A warning of torchpipe's is a failure, unless it has the text ``warning``.
    """

    def __init__(self, folder):
        self.folder, self.server = folder, None

    def file(self, path, *arguments, status=0, warning=None):
        if self.server is None:
            command = [sys.executable, Path(__file__).with_name("forking.py")]
            environment = {**os.environ, "PYTHONPATH": str(ROOT)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.server = subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)
        try:
            request = [str(each) for each in (self.folder, Path.cwd(), path, *arguments)]
            print(json.dumps(request), file=self.server.stdin, flush=True)
            answer = int(self.server.stdout.readline())
        except BaseException:  # a timeout: the next script must not get this one's answer
            self.close()
            raise
        output, errors = ((self.folder / name).read_text("utf-8") for name in "12")
        assert answer == status, errors
        warned = [line for line in errors.splitlines() if "TorchpipeWarning" in line]
        assert [line for line in warned if warning is None or warning not in line] == []
        return output

    def code(self, source, *arguments, killed_at=None, warning=None):
        """Run ``source``. With ``killed_at``, it gets SIGKILL after that many optimizer steps."""
        script = self.folder / "script.py"
        script.write_text(source if killed_at is None else KILL.format(killed_at) + source, "utf-8")
        return self.file(script, *arguments, status=0 if killed_at is None else -signal.SIGKILL, warning=warning)

    def close(self):
        if self.server is not None:
            with self.server:
                os.killpg(self.server.pid, signal.SIGKILL)
            self.server = None


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    runner = Python(tmp_path_factory.mktemp("python"))
    yield runner
    runner.close()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
