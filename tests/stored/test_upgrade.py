"""The parts of the upgrade that resuming a stored run unedited does not reach."""

import shutil

import pytest
import torch

import torchpipe as tp
from tests.stored import format_2, test_format_1
from torchpipe.state.packed_list import Blocks
from torchpipe.upgrade.checkpoints import upgraded


@pytest.fixture
def of_format_2():
    return torch.load(next(format_2.FOLDER.glob("saving/checkpoints/*.pt")), weights_only=True)


def test_an_edited_learning_rate_is_seen_against_format_1(tmp_path, monkeypatch):
    real = torch.optim.SGD
    monkeypatch.setattr(torch.optim, "SGD", lambda parameters, _, **options: real(parameters, 0.2, **options))
    folder = shutil.copytree(test_format_1.STORED, tmp_path / "run")
    with pytest.raises(tp.CheckpointError, match=r"optimizer has lr=0.2 \(was 0.1\)"):
        test_format_1.build(tp.RunDir(folder, resume=True))[0].run()
    with pytest.warns(tp.TorchpipeWarning, match="lr=0.2"):
        test_format_1.build(tp.RunDir(folder, resume=True, allow_changes=True))[0].run()


def test_the_reason_tells_which_operator_stopped_a_run_of_format_2(of_format_2):
    of_format_2["position"]["stop_reason"] = "EarlyStop: no gain"
    of_format_2["script"]["arguments"]["valid/EarlyStop"] = [{"patience": 1}]
    assert "valid/EarlyStop" in upgraded(of_format_2, {})["ranks"][0]["stopped by"]


def test_batches_that_were_collected_in_format_1_get_a_sample_count(of_format_2):
    blocks, rest = Blocks((batch, 0, torch.tensor([batch])) for batch in range(200)).packed("")
    of_format_2["ranks"][0]["operators"] = [{"batches": rest, "blocks": blocks, "on_cpu": 0, "device_bytes": 0}]
    (state,) = upgraded(of_format_2, {})["ranks"][0]["operators"]
    assert Blocks.unpacked(state["blocks"], state["batches"]) == [(batch, 0, None, batch) for batch in range(200)]
