import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.capture.two_processes import train


def test_two_compiled_processes_equal_one_eager_process(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*torchrun, *meeting, "-m", "tests.capture.two_processes", str(tmp_path)]
    subprocess.run(
        command, cwd=Path(__file__).parents[2], env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=200
    )
    for rank in range(2):
        result = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        torch.testing.assert_close(result, train(False, 8), atol=1e-5, rtol=1e-5)
