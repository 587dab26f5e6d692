"""Run folders and data positions of format 2."""

import shutil

import pytest
import torch

import torchpipe as tp
from tests.stored import feeds
from tests.stored.format_2 import FEEDS, FOLDER, run_changing
from tests.stored.loops import assert_carried_on, files_of, run_everything


def copy_of(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / name)


def test_an_evaluation_that_broke_off_starts_over(tmp_path):
    resumed = run_everything(folder := copy_of("evaluation", tmp_path), phase=1)
    unbroken = run_everything(tmp_path / "unbroken")
    assert_carried_on(resumed, unbroken, after=("train", 2, 6))
    torch.testing.assert_close(files_of(folder), files_of(tmp_path / "unbroken"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name, left", [("loading", 145), ("saving", 140)])
def test_a_run_that_changed_itself_carries_on_from_its_error(name, left, tmp_path):
    resumed, batches = run_changing(copy_of(name, tmp_path), phase=1)
    unbroken, all_batches = run_changing(tmp_path / "unbroken")
    assert batches == all_batches[-left:]
    torch.testing.assert_close(resumed, unbroken, rtol=1e-3, atol=1e-3)
    names = [sorted(path.name for path in tmp_path.glob(f"{folder}/*best*.pt")) for folder in (name, "unbroken")]
    assert names[0] == names[1] and len(names[0]) == 2


def test_an_edit_is_seen_against_what_the_script_said(tmp_path):
    with pytest.warns(tp.TorchpipeWarning, match=r"optimizer has lr=0.01 \(was 0.05\)"):
        result, _ = run_changing(copy_of("saving", tmp_path), lr=0.01, allow_changes=True)
    assert result["lr"] == 0.01


@pytest.mark.parametrize("kind", FEEDS)
def test_a_position_resumes(kind):
    positions = torch.load(FOLDER / "positions.pt", weights_only=True)
    if positions["draws"] != feeds.draws():
        pytest.skip("this release of torch or NumPy draws other numbers")
    feed = FEEDS[kind]()
    feed.load_state_dict(positions[kind]["state"])
    assert feeds.read(iter(feed), 4) == positions[kind]["rest"] != feeds.read(iter(FEEDS[kind]()), 4)
