"""What a Cursor says of its data, for a resume to compare."""

import random
import shutil
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import torchpipe as tp
from tests.data.helpers import whole_pass
from tests.processes import run_script
from torchpipe.data.cursor import Cursor
from torchpipe.utils import rng_state

X = torch.arange(600.0).reshape(200, 3)
Y = torch.arange(200) % 2


def described(source):
    return Cursor(source, training=True).describe().checksums


def differences(first, second):
    return [key for key in first if second.get(key, first[key]) != first[key]]


class Own(data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.rand(()), self.y[index]


class Framed(data.Dataset):
    def __init__(self, y):
        self.frame = pytest.importorskip("pandas").DataFrame({"name": [f"a{n}" for n in range(200)], "y": y.numpy()})

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return self.frame.iloc[index]["y"]


class Counted(Own):
    served = 0

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def hugging_face(y):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"y": y.tolist()})
    return tp.Feed(rows.with_transform(lambda _: pytest.fail("a transform was called")), 8)


FORMS = {
    "samples[1]": lambda y: tp.Feed((X, y), 8, shuffle=True),
    "samples['y']": lambda y: tp.Feed({"x": X.numpy(), "y": y.tolist()}, 8),
    "tensors[1]": lambda y: data.DataLoader(data.TensorDataset(X, y), 8),
    "y": lambda y: data.DataLoader(Own(X, y), 8, shuffle=True),
    "dataset.y": lambda y: tp.Feed(data.Subset(Counted(X, y), range(50)), 8),
    "datasets[1].y": lambda y: tp.Feed(data.ConcatDataset([Own(X, Y.clone()), Own(X, y.tolist())]), 8),
    "a.y": lambda y: {"a": tp.Feed(Own(X, dict(enumerate(y.tolist()))), 8), "b": [X]},
    "a.samples": lambda y: {"a": list(zip(X.split(8), y.split(8)))},
    "frame": lambda y: tp.Feed(Framed(y), 8),
    "samples": hugging_face,
    "indices": lambda y: tp.Feed(data.Subset(Own(X, Y), y.nonzero().flatten().tolist()), 8),
    "sampler": lambda y: tp.Feed(X, 8, sampler=y.nonzero().flatten().tolist()),
    "sampler.indices": lambda y: data.DataLoader(X, 8, sampler=data.SubsetRandomSampler(y.nonzero().flatten())),
    "sources": lambda y: tp.Feed(tp.data.pack(list(y.split(8)), 4), 2),
}


@pytest.mark.parametrize("key", FORMS)
def test_other_labels_or_indices_are_named_and_nothing_is_drawn(key):
    sources = [FORMS[key](y) for y in (Y.clone(), Y.clone(), 1 - Y)]
    before = rng_state.get_state()
    first, same, other = map(described, sources)
    assert first == same
    assert differences(first, other) == [key]
    assert torch.equal(before["torch"], torch.get_rng_state())


def test_the_layout_in_memory_is_no_difference():
    wide = torch.arange(400.0 * 3000).reshape(400, 3, 1000)
    turned = wide.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    first, *others = (described(tp.Feed(x, 8)) for x in (wide, turned, wide.numpy().astype(">f4")))
    assert others == [first, first]
    assert differences(first, described(tp.Feed(wide.flip(0), 8)))


@pytest.mark.parametrize("library", ["torchpipe", "torchvision"])
def test_a_moved_folder_is_no_difference_and_a_renamed_file_is(library, tmp_path):
    kind = tp.data.ImageFolder if library == "torchpipe" else pytest.importorskip("torchvision").datasets.ImageFolder
    for name in ("cat/1.png", "cat/2.png", "dog/1.png"):
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).touch()
    first = described(tp.Feed(kind(tmp_path / "a"), 2))
    moved = shutil.move(tmp_path / "a", tmp_path / "elsewhere")
    assert described(tp.Feed(kind(moved), 2)) == first
    (moved / "cat/2.png").rename(moved / "cat/3.png")
    assert differences(first, described(tp.Feed(kind(moved), 2)))


class Busy(Own):
    """Changes all but its samples as it is read."""

    def __init__(self, epochs):
        super().__init__(X, Y)
        self.cache, self.visits, self.log = [None] * 200, np.zeros(200), [0]
        self.scratch, self.unused, self.order = torch.rand(200, 3), torch.rand(200), list(range(200))
        self.config = {"epochs": epochs, "milestones": [epochs], "scale": 2}

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.order)

    def _load(self, index):
        self.cache[index] = self.scratch[index].copy_(self.x[index]) * self.config["scale"]
        self.scratch.add_(1)

    def __getitem__(self, index):
        self.visits[index] += 1
        self.log.append(self.y[index])
        self._load(self.order[index])
        return self.cache[self.order[index]], self.y[index]


def test_what_loading_changes_is_no_difference():
    used = Busy(1)
    list(tp.Feed(used, 50))
    assert described(tp.Feed(used, 50)) == described(tp.Feed(Busy(2), 50))
    assert list(described(tp.Feed(used, 50))) == ["x", "y"]


def test_what_the_run_changes_is_no_difference_and_a_later_edit_is():
    buffer, labels = torch.rand(200, 3), Y.clone()
    cursor = Cursor(tp.Feed((buffer, labels), 50), training=True)
    first = cursor.describe().unchanged()
    buffer[:5] = 1
    whole_pass(cursor)
    stored = cursor.describe().unchanged()
    assert list(stored) == ["samples[1]"]
    buffer[5:9] = 1
    cursor.release()
    assert not differences(first, described(tp.Feed((buffer, labels), 50)))
    labels[7] += 1
    assert differences(stored, described(tp.Feed((buffer, labels), 50))) == ["samples[1]"]


def test_a_stream_is_not_read():
    batches = iter([X, X])
    assert described(batches) == {}
    assert len(list(batches)) == 2


def test_it_is_the_same_in_another_process():
    rows = "[{key: (key, object(), {'x', 'y'}, 0.5) for key in {'a', 'b', 'c'}}] * 3"
    script = f"from torchpipe.data.digest import describe; print(describe({rows}))"
    assert run_script("-c", script).stdout.strip() == str(described(eval(rows)))


def test_ten_million_rows_are_not_read(tmp_path):
    count = 10_000_000
    mapped = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(count, 4))
    for source in (torch.zeros(1, 4).expand(count, 4), mapped, [("a", 1)] * count, data.Subset(mapped, [7] * count)):
        described(data.DataLoader(source, 8))  # the system reads the file's pages
        start = time.process_time()
        assert described(data.DataLoader(source, 8))
        assert time.process_time() - start < 0.1


def test_rows_that_answer_to_any_attribute_are_described():
    class Row(dict):
        __getattr__ = dict.__getitem__

    assert differences(described([Row(y=1)]), described([Row(y=2)])) == ["samples"]
