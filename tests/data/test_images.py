import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

import torchpipe as tp
from tests.data.helpers import take
from torchpipe.data import ImageFolder, Images

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = COLOUR[..., 0]


def saved(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def palette():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(COLOUR.tobytes())
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "options", "clean"),
    [
        ("été à la mer.PNG", COLOUR, {}, COLOUR),
        ("grey.png", GREY, {}, GREY),
        ("grey-alpha.png", np.dstack([GREY, GREY]), {}, GREY),
        ("bits.png", GREY > 99, {}, (GREY > 99) * 255),
        ("palette.png", palette(), {}, COLOUR),
        ("palette.gif", palette(), {}, COLOUR),
        ("see-through.png", palette(), {"transparency": bytes(range(48))}, COLOUR),
        ("alpha.png", np.dstack([COLOUR, GREY]), {}, COLOUR),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), {}, COLOUR),
        ("deep.png", GREY.astype(np.uint16) * 257, {}, GREY),
        ("deep.pgm", GREY.astype(np.uint16) * 257, {}, GREY),
        ("big-endian.tif", (GREY.astype(np.uint16) * 257).astype(">u2"), {}, GREY),
        ("float.tif", GREY.astype(np.float32) / 255, {}, GREY),
        ("turned.png", np.rot90(COLOUR), {"exif": exif(6)}, COLOUR),
        ("turned.tif", np.rot90(COLOUR), {"exif": exif(6)}, COLOUR),
    ],
)
def test_every_kind_of_file_gives_the_clean_rgb_image(name, image, options, clean, tmp_path):
    files = [saved(tmp_path / name, image, **options), tmp_path / "clean.png"]
    clean = np.broadcast_to(np.atleast_3d(clean), (6, 8, 3)).astype(np.uint8)
    saved(files[1], clean)
    sample = Images(files)[0]
    assert sample.dtype == torch.uint8 and sample.is_contiguous()
    assert sample.tolist() == clean.transpose(2, 0, 1).tolist()
    assert torch.equal(*next(iter(tp.Feed(Images(files, size=(3, 5)), 2))))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillow(orientation, tmp_path):
    path = saved(tmp_path / "photo.jpg", COLOUR, exif=exif(orientation))
    with Image.open(path) as image:
        assert Images([path])[0].permute(1, 2, 0).tolist() == np.asarray(ImageOps.exif_transpose(image)).tolist()


def test_a_large_jpeg_is_resized_as_if_decoded_in_full(tmp_path):
    path = saved(tmp_path / "large.jpg", Image.fromarray(COLOUR).resize((800, 600), Image.BICUBIC))
    with Image.open(path) as image:
        expected = np.asarray(image.resize((48, 32), Image.BILINEAR)).transpose(2, 0, 1).astype(int)
    assert np.abs(Images([path], size=(32, 48))[0].numpy() - expected).mean() < 1.5


def test_a_folder_has_no_clutter_in_it(tmp_path):
    for name in ["dog/b.JPG", "dog/more/a.png", "çat/1.jpeg", ".cache/x.png", "dog/.hidden/x.png", "__MACOSX/x.png"]:
        saved(tmp_path / name, COLOUR)
    for name in ["dog/._b.JPG", "dog/Thumbs.db", "dog/notes.txt", "stray.png"]:
        (tmp_path / name).write_bytes(b"not an image")
    (tmp_path / "dog/loop").symlink_to(tmp_path / "dog")
    data = ImageFolder(tmp_path, 4)
    assert data.classes == ["dog", "çat"] and len(data) == 3
    images, labels = next(iter(tp.Feed(data, 3)))
    assert images.shape == (3, 3, 4, 4) and labels.tolist() == [0, 0, 1]
    for options in ({"threads": 2}, {"workers": 2}, {"transform": tuple}, {"preload": True}):
        assert take(tp.Feed(data, 2, **options)) == take(tp.Feed(data, 2))
    with pytest.raises(tp.PipelineError, match=r"Images\(paths\)"):
        ImageFolder(tmp_path / "çat")


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_bad_files_are_named(suffix, tmp_path, monkeypatch):
    path = saved(tmp_path / f"whole.{suffix}", np.tile(COLOUR, (9, 9, 1)) + np.arange(72, dtype=np.uint8)[:, None])
    (cut := tmp_path / f"cut.{suffix}").write_bytes(path.read_bytes()[:-200])
    with pytest.raises(OSError, match=rf"(?s)cut\.{suffix} is damaged.*sample 1"):
        take(tp.Feed(Images([path, cut]), 2))
    with pytest.raises(FileNotFoundError, match="missing"):
        Images([tmp_path / "missing.png"])[0]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 54 * 72 - 1)  # where Pillow itself only warns
    with pytest.warns(Image.DecompressionBombWarning), pytest.raises(OSError, match=r"whole\..* has more pixels"):
        Images([path])[0]


def test_mixed_sizes_name_the_argument(tmp_path):
    data = Images([saved(tmp_path / "a.png", COLOUR), saved(tmp_path / "b.png", COLOUR[:3])])
    for options in ({}, {"transform": torch.clone}, {"preload": True}):
        with pytest.raises(ValueError, match="size="):
            take(tp.Feed(data, 2, **options))


def test_masks_keep_their_class_numbers(tmp_path):
    classes, photo = np.arange(48).reshape(6, 8), saved(tmp_path / "photo.png", COLOUR)
    small = classes.astype(np.uint8)
    files = {"p.png": palette(), "l.png": small, "rgb.png": np.dstack([small] * 3), "16.png": classes.astype(np.uint16)}
    masks = [*(saved(tmp_path / name, mask) for name, mask in files.items()), classes, torch.from_numpy(classes)]
    shrunk = np.asarray(Image.fromarray(small).resize((3, 2), Image.NEAREST))
    for size, expected in ((None, classes), ((2, 3), shrunk)):
        _, batch = next(iter(tp.Feed(Images([photo] * 6, masks, size), 6)))
        assert batch.dtype == torch.int64 and batch.tolist() == [expected.tolist()] * 6
    turned = saved(tmp_path / "turned.png", np.rot90(COLOUR), exif=exif(6))
    for mask in (small, np.rot90(small)):
        assert Images([turned], [saved(tmp_path / "mask.png", mask)])[0][1].tolist() == classes.tolist()
    with pytest.raises(ValueError, match=r"mask\.png"):
        Images([photo], [saved(tmp_path / "mask.png", small[:2])])[0]


def test_targets_are_taken_by_position(tmp_path):
    frame = pd.DataFrame({"path": [saved(tmp_path / "a.png", COLOUR)] * 2, "y": [0.5, 1.5]}, index=[1, 0])
    assert next(iter(tp.Feed(Images(frame["path"], frame["y"].astype("float32"), 2), 2)))[1].tolist() == [0.5, 1.5]
    assert Images(frame["path"], ["cat", "dog"])[1][1] == "dog"
    with pytest.raises(ValueError, match="2 paths and 1 targets"):
        Images(frame["path"], [0])


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / name)
    return root


def test_classes_fix_the_numbering_and_a_run_refuses_folders_that_disagree(tmp_path):
    train = tp.data.ImageFolder(folder_of(tmp_path / "train", "cat/1.png", "dog/1.png", "fox/1.png"))
    root = folder_of(tmp_path / "valid", "cat/1.png", "fox/1.png")
    valid = tp.data.ImageFolder(root, classes=train.classes)
    assert valid.targets == [0, 2] and valid.classes == train.classes

    def run(other, **options):
        loader = torch.utils.data.DataLoader(other, **options)
        data = {"train": tp.Feed(tp.data.split(train, [2, 1])[0], 2), "valid": loader}
        epochs = [tp.Epoch(len, torch.nn.Linear(1, 1), each, name=name) for name, each in data.items()]
        tp.Loop(*epochs, epochs=1, progress=False).run()

    run(valid)
    own = tp.data.ImageFolder(root)
    for wrong in (own, torch.utils.data.Subset(own, [0])):
        with pytest.raises(tp.PipelineError, match=r"'fox' is number 2.*number 1.*classes="):
            run(wrong)
    run(own, collate_fn=lambda samples: [samples[0][0], torch.tensor(2 * samples[0][1])])
    run(tp.data.ImageFolder(folder_of(tmp_path / "other", "ant/1.png", "bee/1.png", "cat/1.png")))
    own.classes = None
    run(own)
    for classes, message in ((["cat"], "under 'fox'"), (["cat", "cat"], "different"), ("cat", "list")):
        with pytest.raises(tp.PipelineError, match=message):
            tp.data.ImageFolder(root, classes=classes)


def test_float32_keeps_all_bits_and_uint8_is_refused_where_it_loses_most(tmp_path):
    scan = np.linspace(300, 4000, 64).astype(np.uint16).reshape(8, 8)
    for name, values in (("scan", scan), ("full", scan * 16), ("flat", scan * 0), ("bytes", (scan >> 4).astype("u1"))):
        Image.fromarray(values).save(tmp_path / f"{name}.png")
    paths = [tmp_path / f"{name}.png" for name in ("scan", "bytes")]
    (batch,) = tp.Feed(images := tp.data.Images(paths, dtype=torch.float32), 2)
    assert batch.dtype == torch.float32 and torch.equal(batch[0], images[0])
    assert (batch[0] * 65535).round().tolist() == [scan.tolist()] * 3
    assert torch.equal(batch[1], tp.data.Images(paths)[1] / 255)
    assert len(tp.data.Images(paths, size=6, dtype=torch.float32)[0].unique()) == 36
    with pytest.raises(tp.PipelineError, match=r"dtype=torch\.float32"):
        tp.data.Images(paths)[0]
    list(tp.Feed(tp.data.Images([tmp_path / "full.png", tmp_path / "flat.png"]), 2))
    with pytest.raises(tp.PipelineError, match="dtype"):
        tp.data.Images(paths, dtype=torch.int16)


def test_all_of_pillows_formats_count_and_other_images_are_left_out_only_on_request(tmp_path):
    root = folder_of(tmp_path, "cat/1.mpo", "cat/2.j2k", "cat/3.PCX", "cat/4.sgi", "cat/notes.pdf")
    assert len(list(tp.Feed(tp.data.ImageFolder(root), 1))) == 4
    for name in ("a.heic", "b.HEIC", "c.cr3", "labels.h5", "notes.txt"):
        (root / "cat" / name).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(tp.PipelineError, match=r"3 image files.*1 \.cr3, 2 \.heic.*skip_unreadable"):
        tp.data.ImageFolder(root)
    (root / "cat/empty.png").touch()
    assert len(list(tp.Feed(tp.data.ImageFolder(root, skip_unreadable=True), 1))) == 4
    paths = [root / "cat" / name for name in ("a.heic", "4.sgi", "empty.png")]
    for targets in ([5, 6, 7], torch.tensor([5, 6, 7])):
        assert [target for _, target in tp.data.Images(paths, targets, skip_unreadable=True)] == [6]


def test_deep_colour_that_pillow_would_flatten_is_refused(tmp_path):
    def written(top):
        rows = b"\0" + np.array([0, 1, 2, top, top, top], ">u2").tobytes()
        chunks = (b"IHDR" + struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
        content = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
        return tp.data.Images([tmp_path / "a.png"])

    assert written(65535)[0].max() == 255
    with pytest.raises(tp.PipelineError, match="8 of the 16 bits"):
        written(4095)[0]


def test_a_format_that_pillow_lacks_is_not_called_damaged(tmp_path):
    for name, content, kind in (("renamed.jpg", b"\0\0\0\x18ftypheic", "HEIF"), ("drawing.png", b"\xff\x0a", "JXL")):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(OSError, match=f"format {kind}") as caught:
            tp.data.Images([tmp_path / name])[0]
        assert "is damaged" not in str(caught.value)


@pytest.mark.parametrize("where", ["transform", "batch_transform"])
@pytest.mark.parametrize("kind", ["file", "array", "label"])
def test_torchvision_moves_a_mask_with_its_image_and_no_other_target(where, kind, tmp_path):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    target = {"file": saved(tmp_path / "mask.png", GREY), "array": GREY, "label": GREY[:2]}[kind]
    images = Images([saved(tmp_path / "photo.png", COLOUR)], [target])
    flip = v2.RandomHorizontalFlip(1.0)
    image, moved = tp.Feed(images, 1, preload=where != "transform", **{where: lambda data: flip(data)}).peek()
    assert image[0, 0].tolist() == GREY[:, ::-1].tolist() and type(moved) is torch.Tensor
    assert moved[0].tolist() == (target if kind == "label" else GREY[:, ::-1]).tolist()
