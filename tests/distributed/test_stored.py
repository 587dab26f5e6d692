"""What two ranks of each release stored: a run that was interrupted inside a window, and data positions."""

import pytest
import torch

import torchpipe as tp
from tests.stored import feeds
from tests.stored.loops import assert_carried_on, copy_of, files_of, run_everything

pytestmark = pytest.mark.timeout(150)


@pytest.mark.parametrize("processes", [2, 1])
def test_the_run_resumes_with_every_kind_of_state(release, processes, tmp_path):
    def on_each():
        resumed, unbroken = run_everything(folder, phase=1), run_everything(tmp_path / "unbroken")
        # From 0.2.0 on, several ranks finish an accumulation before they checkpoint.
        assert_carried_on(resumed, unbroken, after=("train", 2, 2 if release.name.endswith("0.1.0") else 3))
        if processes == 2:  # one process takes over the first rank's tally, and so lacks the second's
            assert resumed.tally == pytest.approx(unbroken.tally, abs=1e-4)

    folder = copy_of(release / "two-ranks", tmp_path)
    tp.distributed.launch(on_each, processes)
    torch.testing.assert_close(files_of(folder), files_of(tmp_path / "unbroken"), rtol=1e-4, atol=1e-4)


def assert_mapping_goes_on(stored):
    """Those releases left out the last batch of the short member, so only the long one has today's order."""
    feed = feeds.FEEDS["mapping"]()
    whole_pass = [batch["long"] for batch in feeds.read(feed)]
    feed.load_state_dict(stored["state"])
    rest = feeds.read(iter(feed))
    assert rest and [batch["long"] for batch in stored["before"][-feeds.TAKEN :] + rest] == whole_pass


def test_each_ranks_positions_resume(release):
    def on_each():
        positions = feeds.stored_positions(release, f"positions-rank-{tp.distributed.rank()}")
        for kind in feeds.ON_TWO_RANKS:
            if kind == "mapping":
                assert_mapping_goes_on(positions[kind])
            elif kind in feeds.FIXED or positions["draws"] == feeds.draws():
                feeds.assert_resumes(kind, positions)

    tp.distributed.launch(on_each, 2)
