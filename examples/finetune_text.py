"""Fine-tune DistilBERT to classify the texts in a CSV file, and export it to ONNX.

pip install transformers onnx onnxruntime onnxscript
python examples/finetune_text.py reviews.csv --text review --label stars
"""

import argparse
import codecs
import contextlib
import csv
import io
import unicodedata
from pathlib import Path

import torch
import transformers

import torchpipe as tp


def read_rows(path, text_column, label_column, encoding=None):
    """The (text, label) pairs below the first row that names both columns."""
    raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        content = raw.decode(encoding or ("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not {error.encoding} text. Name its encoding, as in --encoding cp1252.") from None
    content = unicodedata.normalize("NFKC", content)  # or one accented label could make two classes
    wanted = [text_column.strip().casefold(), label_column.strip().casefold()]
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        with contextlib.suppress(csv.Error):  # quotes make no sense under the wrong delimiter
            headers = ([cell.strip().casefold() for cell in row] for row in rows)
            if header := next((names for names in headers if set(wanted) <= set(names)), None):
                break
    else:
        raise SystemExit(f"{path} has no header with {text_column!r} and {label_column!r}. Use --text and --label.")
    pairs, spellings, line = [], {}, rows.line_num + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            text, label = (cells[header.index(name)] for name in wanted)
            if any(cells) and [text.casefold(), label.casefold()] != wanted:
                if not text or not label or any(cells[len(header) :]):
                    raise csv.Error(f"{row} lacks a text or a label, or has more cells than the header")
                if (first := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
                    raise SystemExit(f"{path}, line {line}: {label!r} was {first!r} before. Spell a class one way.")
                pairs.append((text, label))
            line = rows.line_num + 1
    except csv.Error as error:
        raise SystemExit(f"{path}, line {line}: {error}. Check its quotes, or remove it.") from None
    return pairs


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path, help="a file with a header row")
    parser.add_argument("--text", default="text", help="the column of texts")
    parser.add_argument("--label", default="label", help="the column of class names")
    parser.add_argument("--encoding", help="if it is neither UTF-8 nor UTF-16")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a Hugging Face name or a folder")
    parser.add_argument("--out", default="runs", help="where each run gets a folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--max-tokens", type=int, default=128, help="longer texts are cut")
    args = parser.parse_args(argv)

    if not args.csv.is_file():
        parser.error(f"there is no file {args.csv}")
    rows = read_rows(args.csv, args.text, args.label, args.encoding)
    classes = sorted({label for _, label in rows})
    if len(classes) < 2 or len(rows) < 5:
        parser.error(f"training needs 5 rows and 2 classes, and there are {len(rows)} and {len(classes)}")
    print(f"{len(rows)} texts in {len(classes)} classes: {', '.join(classes)}")

    tp.seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
    )

    def collate(pairs):
        texts, labels = zip(*pairs)
        batch = tokenizer(list(texts), padding=True, truncation=True, max_length=args.max_tokens, return_tensors="pt")
        labels = torch.tensor([classes.index(label) for label in labels])
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}

    train, valid = tp.data.split(rows, [0.8, 0.2], seed=0)
    optimizer = torch.optim.AdamW(tp.models.decay_groups(model, 0.01), args.lr)
    run_dir = tp.RunDir.new(args.out)
    history = tp.fit(
        model,
        tp.Feed(train, args.batch_size, shuffle=True, collate=collate),
        tp.Feed(valid, args.batch_size, collate=collate),
        optimizer=optimizer,
        scheduler=lambda total: transformers.get_linear_schedule_with_warmup(optimizer, total // 10, total),
        metrics={"accuracy": tp.Accuracy()},
        epochs=args.epochs,
        clip=1.0,
        patience=2,
        run_dir=run_dir,
    )

    if tp.distributed.rank() == 0:
        folder = run_dir / "export"
        dynamic = {0: "batch", 1: "tokens"}
        tp.export.bundle(model, collate(rows[:4]), folder, classes=classes, formats=["onnx"], dynamic=dynamic)
        tokenizer.save_pretrained(folder)
        best, _ = history.best("valid/loss", "min")
        print(f"Validation accuracy {history['valid/accuracy'][best]:.3f}. The model is {folder / 'model.onnx'}")


if __name__ == "__main__":
    main()
