import base64
import collections
import dataclasses
import functools
import io
import os
import socket
import sqlite3
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import torchpipe as tp
from tests.data.helpers import Noisy, plain, resources, take
from tests.processes import run_script
from torchpipe.data import cache, opened_files, store
from torchpipe.data.cache_key import stable_hash

Pair = collections.namedtuple("Pair", "first second")
SETTINGS = {"scale": 1}


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


numbers = st.integers(-(2**63), 2**63 - 1) | st.floats() | st.booleans()
any_array = arrays.arrays(
    st.sampled_from(["?", "u1", "<i2", ">i4", "f2", "f8", "c8", "U2"]), arrays.array_shapes(min_dims=0, min_side=0)
)
tensors = st.builds(
    lambda shape, dtype: (torch.rand(shape) * 9).to(dtype),
    arrays.array_shapes(min_dims=0, min_side=0),
    st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64]),
)
samples = st.recursive(
    numbers | st.none() | st.text() | st.binary() | any_array | tensors | st.just(np.float32(2)) | st.just(Path("é")),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=2)
        | st.builds(Pair, inner, inner)
        | st.builds(Frozen, inner)
    ),
    max_leaves=5,
)


@given(st.lists(samples, min_size=1, max_size=6))
def test_samples_come_back_as_they_went_in(originals):
    stored = store.in_memory(map(store.encode, originals))
    assert repr([stored[row] for row in range(len(stored))]) == repr(originals)


@pytest.mark.parametrize("mode", [("preload",), ("cache",), ("preload", "cache")])
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"threads": 2}, {"collate": tp.data.pad_collate}])
def test_stored_samples_are_made_once_and_give_the_same_batches(mode, options, tmp_path):
    def transform(index):
        with open(log, "a") as file:
            file.write("x")
        length = index % 3 if "collate" in options else 2
        return {"x": torch.full((length, 3), index / 2), "y": (index, 0.5, np.int8(index), [index, 1])}

    log = tmp_path / "log"
    stored = {name: {"preload": True, "cache": tmp_path / "cache"}[name] for name in mode}
    with tp.Feed(range(70), 8, shuffle=True, seed=0, transform=transform, **stored, **options) as feed:
        assert len(feed) == 9 and not log.exists()
        passes = [list(feed), list(feed)]
    assert len(log.read_text()) == 70
    oracle = tp.Feed(range(70), 8, shuffle=True, seed=0, transform=transform, collate=options.get("collate"))
    assert repr(passes) == repr([list(oracle), list(oracle)])


def test_preload_freezes_the_transform_but_not_the_batch_transform():
    feed = tp.Feed(Noisy(4), 4, preload=True, batch_transform=lambda batch: (batch[1], torch.rand(1)))
    (first,), (second,) = take(feed), take(feed)
    assert first[0] == second[0] == take(tp.Feed(Noisy(4), 4, preload=True))[0][1] and first[1] != second[1]


def test_only_preload_takes_any_object(tmp_path):
    assert take(tp.Feed([1, 2], 2, transform=range, preload=True)) == [[range(1), range(2)]]
    with pytest.raises(TypeError, match="cannot hold a range"):
        take(tp.Feed([1, 2], 2, transform=range, cache=tmp_path))
    assert not list(tmp_path.iterdir())


def test_preload_shows_a_bar_in_a_terminal(capsys, monkeypatch):
    take(tp.Feed(range(3), 2, preload=True))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    take(tp.Feed(range(3), 2, preload=True))
    assert "preloading" in capsys.readouterr().err


def test_a_cache_is_reused_until_a_file_or_the_transform_changes(tmp_path, monkeypatch):
    paths, calls = [tmp_path / name for name in "ab"], []
    for path in paths:
        path.write_text("1")

    def build(offset, paths=paths):
        def transform(path):
            calls.append(path)
            return int(path.read_text()) * SETTINGS["scale"] + offset

        before = len(calls)
        return take(tp.Feed(paths, 2, transform=transform, cache=tmp_path / "cache")), len(calls) - before

    assert [build(0), build(0)] == [([[1, 1]], 2), ([[1, 1]], 0)]
    assert build(1) == ([[2, 2]], 2)
    monkeypatch.setitem(SETTINGS, "scale", 2)
    assert build(1) == ([[3, 3]], 2)
    paths[0].write_text("5")
    os.utime(paths[0], ns=(0, 0))
    assert build(1) == ([[11, 3]], 2)
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert build(1, paths[::-1]) == ([[3, 11]], 2)


def defined(text):
    names = {"__name__": "__main__"}
    exec(text, names)
    return names["f"]


@pytest.mark.parametrize(
    "text",
    [
        "f = lambda x: x + {}",
        "def f(x, k={}): return x * k",
        "def g(x): return x * {}\ndef f(x): return [g(y) for y in x]",
        "class C:\n def __call__(self, x): return x * {}\nf = C()",
        "import functools\nf = functools.partial(round, ndigits={})",
        "import torch\nW = torch.full((3,), {})\nf = lambda x: x @ W",
        "import torchpipe as tp\nf = tp.data.Normalize({}) ** abs",
    ],
)
def test_the_fingerprint_sees_code_and_settings_but_not_line_numbers(text):
    first, moved, changed = (
        stable_hash(defined(code)) for code in (text.format(1), "\n" + text.format(1), text.format(2))
    )
    assert first == moved != changed


def scaled(sample, names=frozenset("abcdef"), step=functools.partial(abs)):  # noqa: B008
    return {name: step(sample) * SETTINGS["scale"] for name in names if name in {"a", "b", "c"}}


def test_the_fingerprint_is_the_same_in_another_process():
    code = "from tests.data.test_cache import *; print(stable_hash([Noisy(3), scaled, Frozen(np.arange(3))]))"
    other = run_script("-c", code)
    assert other.stdout.strip() == stable_hash([Noisy(3), scaled, Frozen(np.arange(3))]), other.stderr


def test_any_damage_rebuilds_the_cache(tmp_path):
    def batches():
        with tp.Feed(range(3), 3, transform=float, cache=tmp_path) as feed:
            return take(feed)

    expected, (path,) = batches(), tmp_path.iterdir()
    good = path.read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(0, len(good), 7))
    for content in [b"", good[:5], good[:-1], *flipped]:
        path.write_bytes(content)
        with pytest.warns(tp.TorchpipeWarning, match="damaged"):
            assert batches() == expected
        assert path.read_bytes() == good


def test_a_failed_build_leaves_nothing_and_close_frees_the_file(tmp_path):
    with pytest.raises(ZeroDivisionError, match="sample 40"):
        take(tp.Feed(range(50), 2, transform=lambda index: 1 / (index - 40), cache=tmp_path))
    assert not list(tmp_path.iterdir())
    before, feed = resources(), tp.Feed(range(5), 2, cache=tmp_path)
    expected = take(feed)
    feed.close()
    assert resources()[2] <= before[2] and take(feed) == expected


def test_an_empty_source_can_be_stored(tmp_path):
    assert take(tp.Feed([], 2, preload=True)) == take(tp.Feed([], 2, cache=tmp_path)) == []


FORMAT_1 = (
    "eJxdj00KwjAQhXXrCVyGWUo3rRsRwVu4abKIMaXFtAntBAwqeDbBw3gL84eLDoS89/HewKAeRWs6I4ngopWrxWz4X72O4S2zO8+DedYzf4dGjz"
    "1H2JOyIHCVbvKyDgKYBxPvjZKBVd4p7rTFlKgpXDqBFAri5S38FBwNrdoDlMOkx0QbpTluqxitGIsFtH5vIINVKlWMw1YPqXLodjGe0xPmVQ9b"
    "Rl6yOMCe73zJ5vT5/gAAeUUD"
)


def test_format_1_still_opens(tmp_path):
    (path := tmp_path / "old.feed").write_bytes(zlib.decompress(base64.b64decode(FORMAT_1)))
    assert plain(cache._open(path, "key", verify=True)[1]) == {"x": [1.0, 1.0], "y": (1, "b")}


class Joined(torch.utils.data.Dataset):
    """Puts its paths together as it loads."""

    def __init__(self, stem, read):
        self.stem, self.read = stem, read

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.read(f"{self.stem}{index}.txt")


def in_python(path):
    return int(Path(path).read_text())


def unobserved(path):
    with io.FileIO(path) as file:  # as a library in C would
        return int(file.read())


def written(folder):
    folder.mkdir()
    for index in range(40):
        (folder / f"{index}.txt").write_text("1")
        (folder / f"row{index}.txt").write_text("1")
    return folder


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"threads": 2}])
@pytest.mark.parametrize(("stem", "read"), [("row", in_python), ("", unobserved)])
def test_a_cache_follows_one_file_that_loading_reads(stem, read, options, tmp_path):
    def total():
        with tp.Feed(Joined(f"{rows}/{stem}", read), 40, cache=rows / "cache", **options) as feed:
            return sum(take(feed)[0]), next((rows / "cache").iterdir()).stat().st_ino

    rows, functions = written(tmp_path / "rows"), (open, io.open, os.listdir, socket.socket.connect)
    first = total()
    assert first[0] == 40 and total() == first
    (rows / f"{stem}37.txt").write_text("11")
    assert total()[0] == 50
    assert functions == (open, io.open, os.listdir, socket.socket.connect)


def test_builds_that_overlap_leave_no_wrapper_behind(tmp_path):
    functions, first_paths, second_paths = (open, os.listdir, socket.socket.connect), set(), set()
    first, second = opened_files.recording(first_paths), opened_files.recording(second_paths)
    first.__enter__()
    with second:
        kept = os.listdir
        first.__exit__(None, None, None)
        os.listdir(path=tmp_path)
    kept(tmp_path.parent)
    assert (first_paths, second_paths) == (set(), {str(tmp_path)})
    assert functions == (open, os.listdir, socket.socket.connect)


@pytest.mark.parametrize("reads_files", [False, True])
def test_a_header_without_files_is_trusted_only_if_loading_opens_none(reads_files, tmp_path, monkeypatch):
    def inode():
        take(tp.Feed(Joined(f"{rows}/row", in_python if reads_files else len), 40, cache=tmp_path / "cache"))
        return next((tmp_path / "cache").iterdir()).stat().st_ino

    rows, write = written(tmp_path / "rows"), cache._write
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_write", lambda path, made, about: write(path, made, lambda: {"keys": about()["keys"]}))
        first = inode()
    assert (inode() != first) == reads_files


def test_a_source_that_connects_as_it_loads_needs_a_cache_key(tmp_path):
    class Lazy(Joined):
        def __getitem__(self, index):
            self.table = sqlite3.connect(":memory:")
            self.table.close()
            return index

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()

        def fetch(index):
            socket.create_connection(address).close()
            return index

        for source, transform in ((Lazy("", None), None), ([0], fetch)):
            with pytest.raises(tp.PipelineError, match="cache_key="):
                take(tp.Feed(source, 40, transform=transform, cache=tmp_path))
            assert not list(tmp_path.iterdir())
        assert take(tp.Feed([0], 1, transform=fetch, cache=tmp_path, cache_key="v1")) == [[0]]


def test_a_new_cache_key_rebuilds(tmp_path, monkeypatch):
    def read(value, key):
        monkeypatch.setenv("ROW", value)
        return take(tp.Feed(["ROW"], 1, transform=lambda name: os.environ[name], cache=tmp_path, cache_key=key))

    assert [read("a", 1), read("b", 1), read("b", 2)] == [[["a"]], [["a"]], [["b"]]]
    with pytest.raises(tp.PipelineError, match="cache_key"):
        tp.Feed([0], 1, cache_key=1)


@pytest.mark.parametrize(
    "script",
    [
        "import own.deep.text\ndef f(v): return own.deep.text.clean(v)",
        "def f(v):\n    from own.deep.text import clean\n    return clean(v)",
        "def f(v):\n    import own.deep.text as t\n    return t.clean(v)",
        "def make():\n    from own.deep import text\n    return lambda v: text.clean(v)\nf = make()",
        "from own.relative import f",
        "def f(v):\n    if v < 0:\n        import own.broken, no_such_package, this\n    import own.relative\n"
        "    return own.relative.f(v)",
    ],
)
def test_a_cache_follows_a_helper_however_it_is_imported(script, tmp_path, monkeypatch):
    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "own"]:
            del sys.modules[name]

    def cached(factor, unused):
        (tmp_path / "own/deep/text.py").write_text(f"def clean(v): return v * {factor}\ndef other(): return {unused}")
        exec(script, variables := {"__name__": "script"})
        try:
            batch = tp.Feed([1, 2], 2, transform=variables["f"], cache=tmp_path / "cache").peek()
        finally:
            forget()
        return batch.tolist(), [path.stat().st_ino for path in (tmp_path / "cache").iterdir()]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own/deep").mkdir(parents=True)
    (tmp_path / "own/broken.py").write_text("raise SystemExit")
    (tmp_path / "own/relative.py").write_text("def f(v):\n    from .deep import text\n    return text.clean(v)")
    assert cached(2, 0) == cached(2, 1)
    assert cached(3, 1)[0] == [3, 6] and "this" not in sys.modules
