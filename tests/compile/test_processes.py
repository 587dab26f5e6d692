import torch

from tests.compile.two_processes import train
from tests.helpers import torchrun


def test_two_compiled_processes_equal_one_eager_process(tmp_path):
    torchrun("-m", "tests.compile.two_processes", tmp_path)
    for rank in range(2):
        result = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        torch.testing.assert_close(result, train(False, 8), atol=1e-5, rtol=1e-5)
