"""Stored pickles read and behave as what is built afresh."""

import contextlib
import pickle

import pytest
import torch

from tests.stored.pickles import PICKLED

# torch's schedulers patch their optimizer, and miss that patch once it has been pickled.
pytestmark = pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")


def texts(value):
    return [(repr(part), str(part)) for part in (value if type(value) in (tuple, list) else [value])]


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_loads_reads_and_runs(release, name, tmp_path):
    build, use = PICKLED[name]
    stored = (release / "pickles" / f"{name}.pickle").read_bytes()
    versions = {
        "fresh": build(),
        "loaded": pickle.loads(stored),
        "again": pickle.loads(pickle.dumps(pickle.loads(stored))),
    }
    assert texts(versions["loaded"]) == texts(versions["again"]) == texts(versions["fresh"])
    outcomes = {}
    for label, value in versions.items():
        (tmp_path / label).mkdir()
        with contextlib.chdir(tmp_path / label):  # the stored paths are relative
            outcomes[label] = use(value)
    torch.testing.assert_close(outcomes["loaded"], outcomes["fresh"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(outcomes["again"], outcomes["fresh"], rtol=1e-4, atol=1e-4)
