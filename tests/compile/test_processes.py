import torch

from tests.compile.two_processes import train
from tests.processes import run_on_two_ranks


def test_two_compiled_processes_equal_one_eager_process(tmp_path):
    run_on_two_ranks("-m", "tests.compile.two_processes", tmp_path)
    for rank in range(2):
        result = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        torch.testing.assert_close(result, train(False, 8), atol=1e-5, rtol=1e-5)
