import functools
import gzip
import itertools
import struct

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import torchpipe as tp
from tests.data.helpers import Noisy, plain, take
from torchpipe.data import Normalize, RandomFlip, Windows, pad_collate, split
from torchpipe.data.idx import read_idx


@given(st.lists(st.integers(0, 12), min_size=1, max_size=3), st.integers(1, 5), st.integers(1, 3))
def test_windows_are_those_of_unfold_and_never_cross(lengths, size, stride):
    series = [torch.arange(length) + 100 * number for number, length in enumerate(lengths)]
    expected = [w for each in series if len(each) >= size for w in each.unfold(0, size, stride).tolist()]
    windows = Windows(series, size, stride)
    assert take(windows) == expected
    assert [window for batch in take(tp.Feed(windows, 3)) for window in batch] == expected


def test_windows_cut_inputs_and_labels_alike():
    x, y = np.arange(8.0, dtype=np.float32).reshape(4, 2), pd.Series([5, 6, 7, 8])
    last = (x[1:].tolist(), [6, 7, 8])
    for series in ((x, y), [(x, y)] * 2, ([x, x], [y, y])):
        windows = Windows(series, 3)
        assert plain(windows[-1]) == last and windows[0][0].dtype == torch.float32
        assert take(tp.Feed(windows, 1))[-1] == ([last[0]], [last[1]])
    assert take(Windows([1, 2, 3], 2)) == take(Windows([[1, 2], [2, 3]], 2)) == [[1, 2], [2, 3]]
    Windows(x, 2)[0].zero_()
    assert x.any(1).all()
    with pytest.raises(ValueError, match="4 and 3"):
        Windows((x, y[:3]), 2)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5))
def test_padding_is_that_of_pad_sequence(lengths):
    rows = [torch.rand(length, 2) for length in lengths]
    (padded, labels), found = pad_collate([(row, 1) for row in rows], -1, lengths=True)
    assert torch.equal(padded, pad_sequence(rows, batch_first=True, padding_value=-1))
    assert (labels.tolist(), found.tolist()) == ([1] * len(rows), lengths)


def test_padding_by_key_and_of_lists():
    samples = [{"ids": [], "labels": np.array([1]), "text": "a"}, {"ids": [4, 5], "labels": [2, 3], "text": "b"}]
    (batch,) = tp.Feed(samples, 2, collate=functools.partial(pad_collate, value={"labels": -100}))
    assert plain(batch) == {"ids": [[0, 0], [4, 5]], "labels": [[1, -100], [2, 3]], "text": ["a", "b"]}
    assert batch["ids"].dtype == torch.int64
    assert pad_collate([torch.ones(1, 3), torch.ones(2, 1)]).tolist() == [[[1, 1, 1], [0] * 3], [[1, 0, 0]] * 2]


@given(st.integers(0, 50), st.sampled_from([[0.8, 0.2], [1 / 3] * 3, [0.7, 0.1, 0.2]]))
def test_split_parts_cover_the_source_once(count, fractions):
    parts = split((torch.arange(count), {"y": np.arange(count), "names": list(map(str, range(count)))}), fractions)
    assert sorted(index for x, _ in parts for index in x.tolist()) == list(range(count))
    for (x, rest), fraction in zip(parts, fractions):
        assert x.tolist() == rest["y"].tolist() == list(map(int, rest["names"]))
        assert abs(len(x) - fraction * count) <= 1


@given(st.lists(st.sampled_from(["a", "b", "b", 3, None]), max_size=60), st.sampled_from([[0.8, 0.2], [0.7, 0.1, 0.2]]))
def test_a_stratified_split_keeps_each_class_share(labels, fractions):
    parts = split(range(len(labels)), fractions, stratify=labels)
    assert sorted(itertools.chain(*parts)) == list(range(len(labels)))
    for part, unstratified in zip(parts, split(labels, fractions), strict=True):
        assert len(part) == len(unstratified)
        for label in set(labels):
            share = labels.count(label) * len(part) / len(labels)
            assert abs(sum(labels[row] == label for row in part) - share) <= len(fractions) - 1


def test_a_stratified_split_takes_any_column_and_follows_its_seed():
    labels = torch.arange(100) // 90
    for column in (labels, labels.numpy(), pd.Series(labels, range(100, 0, -1)).astype("category")):
        assert [part.sum() for part in split(labels, [0.8, 0.2], stratify=column)] == [8, 2]
    assert split(range(100), [80, 20], stratify=labels) != split(range(100), [80, 20], stratify=labels, seed=1)
    for bad in (True, "label", labels[1:], torch.eye(100)):
        with pytest.raises(tp.PipelineError, match="one class for each of 100"):
            split(labels, [0.8, 0.2], stratify=bad)


def test_split_is_seeded_and_keeps_kinds():
    before = torch.get_rng_state()
    rows, _ = split(range(20), [5, 15], seed=1)
    assert rows == split(Noisy(20), [0.25, 0.75], seed=1)[0].indices != split(range(20), [5, 15], seed=2)[0]
    assert split(pd.Series(range(20), index=range(20, 0, -1)), [5, 15], seed=1)[0].tolist() == rows
    assert torch.equal(torch.get_rng_state(), before)
    for sizes in (0.2, [0.5, 0.2], [5, 5]):
        with pytest.raises(tp.PipelineError, match="split"):
            split(range(20), sizes)


@pytest.mark.parametrize("vertical", [False, True])
def test_flip_takes_masks_along(vertical):
    images, labels = torch.rand(400, 3, 4, 5), torch.arange(400)
    flipped, masks, same = RandomFlip(0.25, vertical=vertical)((images, images[:, 0], labels))
    changed = (flipped != images).flatten(1).any(1)
    assert torch.equal(flipped[changed], images[changed].flip(-2 if vertical else -1))
    assert torch.equal(masks, flipped[:, 0]) and same is labels and 70 < changed.sum() < 130


def test_batch_operators_left_of_a_step_flip_only_in_training():
    images, seen = torch.randint(256, (4, 1, 2, 2), dtype=torch.uint8), []
    step = tp.Step(forward=lambda module, batch: seen.append(batch[0]))
    chain = RandomFlip(1) ** Normalize(0.5, 0.5) ** step
    for train in (True, False):
        tp.Loop(tp.Epoch(chain, torch.nn.Linear(1, 1), [(images,)], train=train), epochs=1, progress=False).run()
    torch.testing.assert_close(seen, [images.flip(-1) / 127.5 - 1, images / 127.5 - 1])


def test_flip_as_a_batch_transform_follows_the_feeds_seed():
    first, second = (tp.Feed(torch.arange(128).view(64, 1, 2), 64, seed=0, batch_transform=RandomFlip()) for _ in "ab")
    assert take(first) == take(second) != take(first)


def test_normalize_by_channel():
    x, mean, std = torch.rand(2, 3, 4, 3, dtype=torch.float64), torch.tensor([1.0, 2, 3]), [4, 5, 6]
    result = Normalize(mean, std)({"id": torch.arange(2), "x": x, "y": x})
    torch.testing.assert_close(result["x"], (x - mean.view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1))
    assert result["y"] is x
    torch.testing.assert_close(Normalize(mean, dim=-1)(x), x - mean)
    for bad in (lambda: Normalize([1, 2])(x), lambda: Normalize(0, 0), lambda: Normalize()(torch.arange(2))):
        with pytest.raises(tp.PipelineError, match="Normalize"):
            bad()


def test_idx_files(tmp_path):
    content = b"\0\0\x0b\x02" + struct.pack(">II2h", 1, 2, -3, 300)
    (tmp_path / "a.gz").write_bytes(gzip.compress(content))
    assert read_idx(tmp_path / "a").tolist() == [[-3, 300]]
    for damaged in (content[:-1], gzip.compress(content)[:-5], b"text"):
        (tmp_path / "b").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"b is (damaged|not an IDX)"):
            read_idx(tmp_path / "b")


def test_an_idx_file_is_unpacked_no_further_than_its_header_and_the_limit_allow(tmp_path):
    zeros = gzip.compress(bytes(1 << 24)) * 256  # 4 GiB
    for rows, message in ((4, "does not fit its shape"), (2**32 - 1, "limit is 1 GiB")):
        (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"\0\0\x08\x01" + rows.to_bytes(4)) + zeros)
        with pytest.raises(ValueError, match=message):
            read_idx(tmp_path / "bomb")


@pytest.mark.parametrize(
    ("dtype", "value", "widened"),
    [
        (torch.uint8, -100, torch.int64),
        (torch.uint16, -100, torch.int64),
        (torch.bool, -100, torch.int64),
        (torch.int32, 0.5, torch.float32),
        (torch.uint8, 255, torch.uint8),
        (torch.int8, -100.0, torch.int8),
    ],
)
def test_padding_keeps_its_value(dtype, value, widened):
    rows = [torch.ones(length, dtype=dtype) for length in (2, 1)]
    predicted = tp.predict(torch.nn.Identity(), [row[None] for row in rows], pad=value)
    for padded in (pad_collate(rows, value), predicted):
        assert padded.tolist() == [[1, 1], [1, value]] and padded.dtype == widened
    assert pad_collate([rows[1], [300, 2]]).tolist() == [[1, 0], [300, 2]]


def test_a_frame_of_any_dtypes_splits_and_the_repair_batches_it():
    frame = pd.DataFrame({"x": [0.0, 1, 2, 3], "c": pd.Categorical(list("abab"))}, index=[7, 5, 3, 1])
    for part, rows in zip(split(frame, [3, 1]), split(range(4), [3, 1]), strict=True):
        pd.testing.assert_frame_equal(part, frame.iloc[rows])
    with pytest.raises(tp.PipelineError, match=r'get_dummies\(frame\).astype\("float32"\)'):
        tp.Feed(frame, 2)
    assert tp.Feed(pd.get_dummies(frame).astype("float32"), 2).peek().tolist() == [[0, 1, 0], [1, 0, 1]]


def test_windows_over_a_stream_name_a_repair_that_works():
    rows = tp.data.pack([torch.arange(6)], 3)
    with pytest.raises(tp.PipelineError, match=r"Windows\(list\(source\).*Windows\(torch.cat\(documents\)"):
        Windows(rows, 2)
    assert take(Windows(list(rows), 2)) == [[0, 1], [1, 2], [3, 4], [4, 5]]


@pytest.mark.parametrize(
    ("is_stream", "options"), [(False, {"threads": 2}), (True, {"threads": 2}), (True, {"workers": 1})]
)
def test_a_flip_in_threads_or_workers_knows_its_pass(is_stream, options):
    def samples():
        yield from images

    images, seen = torch.rand(4, 3, 2, 2), {True: [], False: []}
    feed = tp.Feed(samples if is_stream else images, 1, transform=RandomFlip(1.0), **options)
    note = tp.Step() ** (lambda _: seen[tp.context().training].append(tp.context().sample))
    epochs = [tp.Epoch(note, torch.nn.Identity(), feed, train=train) for train in (True, False)]
    tp.Loop(*epochs, epochs=1, progress=False).run()
    assert torch.equal(torch.cat(seen[True]), images.flip(-1)) and torch.equal(torch.cat(seen[False]), images)


def test_a_streamed_prediction_flips_nothing():
    feed = tp.Feed(images := torch.rand(4, 3, 2, 2), 2, batch_transform=RandomFlip(1.0))
    assert torch.equal(torch.cat(list(tp.predict(torch.nn.Identity(), feed, stream=True))), images)


def test_a_flip_of_one_sample_takes_all_channels_and_the_mask_along():
    masks = torch.arange(2).expand(40, 2, 2)
    images, moved = tp.Feed((masks[:, None].expand(40, 3, 2, 2), masks), 40, transform=RandomFlip(), seed=0).peek()
    assert (images == moved[:, None]).all() and 0 < moved[:, 0, 0].sum() < 40
