"""The examples, on tiny models of the classes that they fine-tune."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image

import torchpipe as tp

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(ROOT / "examples" / f"finetune_{name}.py")


def exported(runs):
    (folder,) = runs.glob("*/export")
    classes = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["classes"]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return folder, lambda inputs: tp.models.class_names(session.run(None, inputs)[0].argmax(1), classes)


def test_text_is_learnt_and_exported(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very"]
    config = transformers.DistilBertConfig(vocab_size=len(words), dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "tiny")
    transformers.DistilBertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(tmp_path / "tiny")
    rows = [f"{'very ' * (n % 4)}{word},{label}" for n in range(20) for word, label in [("good", "yes"), ("bad", "no")]]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    options = ["--lr", 0.02, "--epochs", 8, "--batch-size", 4, "--model", tmp_path / "tiny", "--out", tmp_path / "runs"]
    example("text")["main"](list(map(str, [tmp_path / "texts.csv", *options])))

    folder, classify = exported(tmp_path / "runs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(["good", "very very bad", "very good"], padding=True, return_tensors="np")
    assert classify({name: batch[name] for name in ("input_ids", "attention_mask")}) == ["yes", "no", "yes"]


def rows_of(folder, content, *encoding):
    (folder / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return example("text")["read_rows"](folder / "a.csv", "text", "label", *encoding)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ('label,text\nyes,"é, good"\nno,bad\n', "utf-8"),
        ("Reviews;;\r\n\r\n Text ;id;LABEL\r\né, good;1;yes\r\n;;\r\nbad;2;no\r\n", "utf-8-sig"),
        ('The 15" reviews\r"text"| "label"\ré, good| yes\rtext|label\rbad|no', "utf-8"),
        ('text\tlabel\n"é, good"\tyes\nbad\tno', "utf-16"),
    ],
)
def test_a_csv_file_is_read_as_spreadsheets_save_it(tmp_path, content, encoding):
    option = ["utf-16"] if encoding == "utf-16" else []
    assert rows_of(tmp_path, content.encode(encoding), *option) == [("é, good", "yes"), ("bad", "no")]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "text", ["很好，再来；＂好＂", "m² ﬁne…", "two\u2028lines", 'a 15" screen', "long " * 40_000 + "end"], ids=range(5)
)
def test_a_text_stays_as_it_is_and_labels_are_normalised(tmp_path, separator, text):
    content = f"label{separator}text\ncafe\u0301{separator}{text}\ncaf\xe9{separator}b\n"
    assert rows_of(tmp_path, content) == [(text, "café"), ("b", "café")]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (['"Fine, they said', "slow", "dull"], None),
        (['"Fine, they said', "slow", 'a 15"'], None),
        (['"Fine" they said', '"slow"', "dull"], None),
        (['"""Fine"" they said"', '"two\nlines"', "dull"], ['"Fine" they said', "two\nlines", "dull"]),
    ],
)
def test_quotes_in_a_tsv_file_are_text_unless_a_spreadsheet_put_them_there(tmp_path, written, meant):
    for header, row in ("label\ttext\n", "a\t{}\n"), ("text\tlabel\n", "{}\ta\n"):
        assert rows_of(tmp_path, header + "".join(map(row.format, written))) == [(t, "a") for t in meant or written]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "is empty"),
        (b"a,b\n1,2", "begins with 'a,b'.*--text"),
        (b"good film,yes\nslow,no", "add a first line that names them"),
        (b"text,label,Label\na,b,c", "two columns called 'label'"),
        (b"text,label\n\xe9,a", "--encoding"),
        ("text,label\na,b".encode("utf-16"), "--encoding utf-16"),
        (b"text,label\nwell, yes,a", "line 2 has more cells"),
        (b'text,label\n"a\nb",c\nd', "line 4 has no label"),
        (b'label,text\na,b\na,"open\nb,c', "line 3"),
        (b"text,label\na,yes\nb,Yes.", "one way"),
    ],
)
def test_a_doubtful_csv_file_is_refused(tmp_path, content, message):
    with pytest.raises(SystemExit, match=message):
        rows_of(tmp_path, content)


def test_images_are_learnt_and_exported(tmp_path):
    def pixels(channel):
        array = np.random.default_rng(int(torch.randint(2**31, ()))).integers(100, size=(16, 16, 3), dtype=np.uint8)
        array[..., channel] += 150
        return array

    for name, channel in (("red", 0), ("blue", 2)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(25):
            Image.fromarray(pixels(channel)).save(tmp_path / "photos" / name / f"{number}.png")
    shape = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
    timm.models.save_for_hf(timm.create_model("resnet18", **shape), tmp_path / "tiny", model_args=shape)
    options = ["--size", 16, "--lr", 0.01, "--batch-size", 8, "--model", f"local-dir:{tmp_path / 'tiny'}"]
    example("images")["main"](list(map(str, [tmp_path / "photos", "--out", tmp_path / "runs", *options])))

    _, classify = exported(tmp_path / "runs")
    assert classify({"input": np.stack([pixels(0), pixels(2), pixels(2)]).transpose(0, 3, 1, 2)}) == [
        "red",
        "blue",
        "blue",
    ]


def test_embeddings_learn_to_find_the_code_of_a_description(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh", *"stuvwxyz"]
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    names = dict(zip("abcdefgh", "stuvwxyz"))
    functions = [f'def f():\n "{a} {b}"\n return {names[a]}, {names[b]}\n' for a in names for b in names]
    (tmp_path / "code.py").write_text("".join(functions))
    script = example("embeddings")
    pairs = script["pairs_in"](tmp_path)
    assert pairs[1] == ("a b", "def f():\n    return (s, t)")
    before, after = script["main"](pairs, tmp_path, tmp_path / "tuned", size=48, updates=20, lr=0.01)
    assert before < 0.5 < after
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").tokenize("a s") == ["a", "s"]
