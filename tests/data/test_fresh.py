"""A pass sees the data as it is when the pass starts."""

import collections
import datetime
import decimal
import enum
import importlib
import logging
import multiprocessing
import os
import signal
import sqlite3
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset

import torchpipe as tp
from tests.data.helpers import take
from torchpipe.data.cache_key import WalkReport, stable_hash

SCALE = {"by": 1}


class Changing(Dataset):
    shift = 0

    def __init__(self):
        self.side, self.tensor, self.array, self.nested = 1, torch.zeros(4), np.zeros(4), {"rows": [0] * 4}
        self.frame, self.lock = pd.DataFrame({"x": [0] * 4}), threading.Lock()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, row):
        parts = self.side, self.shift, self.tensor[row], self.array[row], self.nested["rows"][row], self.frame.x[row]
        return float(sum(map(float, parts))) * SCALE["by"], os.getpid()


EDITS = {
    "attribute": lambda data, patch: setattr(data, "side", 2),
    "class attribute": lambda data, patch: patch.setattr(Changing, "shift", 1),
    "tensor in place": lambda data, patch: data.tensor.add_(1),
    "other tensor": lambda data, patch: setattr(data, "tensor", torch.ones(4)),
    "array in place": lambda data, patch: data.array.fill(1),
    "list in a dict": lambda data, patch: data.nested["rows"].__setitem__(slice(None), [1] * 4),
    "frame": lambda data, patch: data.frame.__setitem__("x", 1),
    "global": lambda data, patch: patch.setitem(SCALE, "by", 2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_workers_are_kept_until_the_dataset_changes(edit, monkeypatch):
    with tp.Feed(data := Changing(), 4, workers=1) as feed:
        first = take(feed)
        assert take(feed) == first and first[0][0] == [1] * 4
        EDITS[edit](data, monkeypatch)
        assert take(feed)[0][0] == [2] * 4


def test_workers_follow_a_stream_and_a_closure():
    rows, scale = [1, 2], 1

    def stream():
        yield from rows

    with tp.Feed(stream, 3, transform=lambda value: value * scale, workers=1) as feed:
        assert take(feed) == [[1, 2]]
        rows.append(3)
        assert take(feed) == [[1, 2, 3]]
        scale = 2
        assert take(feed) == [[2, 4, 6]]


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"threads": 1}, {"preload": True}, {"cache": "cache"}])
def test_a_subset_is_followed(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tp.Feed(subset := Subset(torch.arange(10), [0, 1]), 8, **options) as feed:
        assert take(feed) == [[0, 1]]
        subset.indices = [7, 8, 9]
        assert take(feed) == [[7, 8, 9]]
        subset.indices[0] = 3
        assert take(feed) == [[3, 8, 9]]


def test_workers_follow_indices_that_set_epoch_changes():
    class Moving(Subset):
        def set_epoch(self, epoch):
            self.indices = [epoch]

    with tp.Feed(Moving(torch.arange(3), [0]), 1, workers=1) as feed:
        assert [take(feed) for _ in range(3)] == [[[0]], [[1]], [[2]]]


def test_columns_are_followed():
    labels, data = [0, 0], TensorDataset(torch.zeros(2))
    columns = {"y": labels, "frame": pd.DataFrame({"a": [0, 0], "b": [0.0, 0.0]})}
    feeds = tp.Feed(columns, 2), tp.Feed(data, 2)
    for feed in feeds:
        take(feed)
    labels[0], columns["frame"]["a"], data.tensors = 5, 1, (torch.ones(3),)
    assert take(feeds[0]) == [{"y": [5, 0], "frame": [[1, 0], [1, 0]]}]
    assert len(feeds[1]) == 2 and take(feeds[1]) == [([1, 1],), ([1],)]


class Listed(list):
    def __init__(self, scale):
        self.scale = scale


def palette(colour):
    image = Image.new("P", (2, 2))
    image.putpalette([colour] * 3)
    return image


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Image.new("L", (2, 2), n),
        palette,
        lambda n: datetime.date(2020, 1, n),
        lambda n: datetime.timedelta(n),
        lambda n: pd.Timestamp(2020, 1, n),
        lambda n: pd.Series([1], index=[n]),
        decimal.Decimal,
        lambda n: collections.deque([n]),
        lambda n: {n: 0}.keys(),
        Listed,
    ],
)
def test_the_fingerprint_sees_what_is_not_in_an_objects_attributes(make):
    found = WalkReport()
    assert stable_hash(make(1), found=found) == stable_hash(make(1)) != stable_hash(make(2)) and not found.unreadable


def test_an_image_file_that_is_open_counts_by_its_file_and_stays_undecoded(tmp_path):
    digests = []
    for grey in (1, 2):
        Image.new("L", (2, 2), grey).save(tmp_path / "a.png")
        os.utime(tmp_path / "a.png", (grey, grey))
        with Image.open(tmp_path / "a.png") as image:
            digests.append(stable_hash(image))
            assert image.tile
    assert digests[0] != digests[1]


def test_what_a_cache_cannot_see_is_refused_and_nothing_else(tmp_path):
    class Source(Changing):
        def __init__(self, extra):
            super().__init__()
            self.extra = extra

    harmless = [
        logging.getLogger("test"),
        np.random.default_rng(),
        torch.nn.Linear(1, 1),
        tp.data.Normalize(),
        object(),
    ]
    take(tp.Feed(Source(harmless), 4, cache=tmp_path))
    deep = []
    for _ in range(40):
        deep = [deep]
    connection = sqlite3.connect(":memory:")
    for extra, words in ((connection, "sqlite3.Connection"), (deep, "32 deep")):
        with pytest.raises(tp.PipelineError, match=f"{words}.*cache_key="):
            tp.Feed(Source(extra), 4, cache=tmp_path)
        take(tp.Feed(Source(extra), 4, cache=tmp_path, cache_key="v1"))
    connection.close()


def test_a_cache_sees_an_edit_under_any_folder_of_the_users(tmp_path, monkeypatch):
    (folder := tmp_path / "team-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for shift in (1, 20):
        (folder / "shifting.py").write_text(f"def shift(x): return x + {shift}\n")
        importlib.invalidate_caches()
        transform = importlib.import_module("shifting").shift
        assert take(tp.Feed([0], 1, transform=transform, cache=tmp_path / "cache")) == [[shift]]
        del sys.modules["shifting"]


def test_a_string_enum_is_stored_by_its_value(tmp_path):
    kinds = enum.Enum("Kind", {"CAT": "cat"}, type=str)
    assert take(tp.Feed([kinds.CAT], 1, preload=True)) == take(tp.Feed([kinds.CAT], 1, cache=tmp_path)) == [["cat"]]


def test_a_killed_build_is_cleared_away_and_a_running_one_is_not(tmp_path):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe()

    def build():
        def hang(index):
            writer.send(None)
            signal.pause()

        take(tp.Feed(range(4), 2, transform=hang, cache=tmp_path, cache_key="v1"))

    (process := context.Process(target=build)).start()
    try:
        assert reader.poll(60)
        take(tp.Feed(range(3), 2, cache=tmp_path))
        assert len(list(tmp_path.iterdir())) == 2
    finally:
        process.kill()
        process.join()
    take(tp.Feed(range(3), 2, cache=tmp_path))
    assert len(list(tmp_path.iterdir())) == 1
