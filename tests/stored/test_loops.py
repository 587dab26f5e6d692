"""A stored run that was interrupted in the middle of an evaluation pass."""

import pytest
import torch

from tests.stored.loops import assert_carried_on, copy_of, files_of, run_everything


def test_it_resumes_with_every_kind_of_state(release, tmp_path):
    resumed = run_everything(folder := copy_of(release / "evaluation", tmp_path), phase=1)
    unbroken = run_everything(tmp_path / "unbroken")
    assert_carried_on(resumed, unbroken, after=("valid", 2, 2))
    assert resumed.tally == pytest.approx(unbroken.tally, abs=1e-4)
    torch.testing.assert_close(files_of(folder), files_of(tmp_path / "unbroken"), rtol=1e-4, atol=1e-4)


def test_the_hour_that_it_had_run_counts_for_stop_after(release, tmp_path):
    resumed = run_everything(copy_of(release / "evaluation", tmp_path), seconds=3000)
    assert resumed.stop_reason.startswith("StopAfter")
    assert resumed.batches == [("valid", 2, 3)]
