"""Stored data positions and caches."""

import os
import shutil
import sys

import pytest

import torchpipe as tp
from tests.stored import feeds


@pytest.fixture(scope="module")
def positions(release):
    return feeds.stored_positions(release, "positions")


@pytest.mark.parametrize("kind", feeds.FEEDS)
def test_a_position_resumes(kind, positions):
    if kind in feeds.DRAWN and positions["draws"] != feeds.draws():
        pytest.skip("this release of torch or NumPy draws other numbers")
    feeds.assert_resumes(kind, positions)


@pytest.mark.parametrize("kind", feeds.CACHED)
def test_a_cache_is_served_and_not_built_again(release, kind, tmp_path, monkeypatch):
    if kind == "function" and sys.version_info[:2] != (3, 11):
        pytest.skip("this cache's key holds the bytecode of another Python")
    monkeypatch.setattr(tp, "__version__", "99")
    folder = shutil.copytree(release / "caches" / kind, tmp_path / "cache")
    (file,) = folder.iterdir()
    os.utime(file, (0, 0))
    with feeds.CACHED[kind](cache=folder) as feed:
        assert feeds.read(feed) == feeds.read(feeds.CACHED[kind]())
    assert {path: path.stat().st_mtime for path in folder.iterdir()} == {file: 0}
    # A Feed that paid no heed to the folder would have come this far too.
    file.write_bytes(file.read_bytes()[:-1])
    with feeds.CACHED[kind](cache=folder) as feed, pytest.warns(tp.TorchpipeWarning, match="is damaged"):
        feeds.read(feed)
