"""Fine-tune DistilBERT to classify the texts in a CSV file, and export it to ONNX.

pip install transformers onnx onnxruntime onnxscript
python examples/finetune_text.py reviews.csv --text review --label stars

The table has a header row, which a title may precede, and commas, semicolons, tabs or bars between its cells. It is
read as UTF-8 unless --encoding names another. In a TSV file whose quotes do not fit a spreadsheet's rules, they are
part of the text.
"""

import argparse
import csv
import io
import sys
import unicodedata
from pathlib import Path

import torch
import transformers

import torchpipe as tp


def read_rows(path, text_column, label_column, encoding="utf-8-sig"):
    """The (text, label) pairs below the first row that names both columns."""
    try:
        lines = io.StringIO(path.read_text(encoding=encoding)).readlines()
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"{path}: {error}. Name its encoding, as in --encoding utf-16 or cp1252.") from None
    csv.field_size_limit(2**31 - 1)
    wanted = names([text_column, label_column])
    start, separator, header = find_header(path, lines, wanted)
    pairs, spellings = [], {}
    for line, row in read_table(path, lines, start, separator):
        cells = [cell.strip() for cell in row] + [""] * len(header)
        text, label = (cells[header.index(name)] for name in wanted)
        if not any(cells) or names([text, label]) == wanted:
            continue
        if any(cells[len(header) :]):
            raise SystemExit(f"{path}, line {line} has more cells than the header. Quote a text with {separator!r}.")
        if not text or not label:
            raise SystemExit(f"{path}, line {line} has no {'label' if text else 'text'}. Fill it in, or remove it.")
        label = " ".join(unicodedata.normalize("NFKC", label).split())  # or one accented label could make two classes
        if (first := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise SystemExit(f"{path}, line {line}: {label!r} was {first!r} before. Spell a class one way.")
        pairs.append((text, label))
    return pairs


def names(cells):
    return [cell.strip().casefold() for cell in cells]


def find_header(path, lines, wanted):
    """The header's line number, separator and names."""
    for number, line in enumerate(lines[:100], 1):
        for separator in ",;\t|":
            header = names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            if repeated := [name for name in wanted if header.count(name) > 1]:
                raise SystemExit(f"{path}, line {number} has two columns called {repeated[0]!r}. Rename one.")
            if set(wanted) <= set(header):
                return number, separator, header
    first = next((line.strip()[:80] for line in lines if line.strip()), None)
    if first is None:
        raise SystemExit(f"{path} is empty.")
    raise SystemExit(
        f"{path} has no header with the columns {wanted[0]!r} and {wanted[1]!r}. It begins with {first!r}. "
        "If its columns have no names, add a first line that names them. If they have others, give those with --text "
        "and --label. Columns are separated by a comma, a semicolon, a tab or a bar."
    )


def read_table(path, lines, start, separator):
    """The rows below line ``start``, each with its line number."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], start + 1
    try:
        for row in reader:
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                raise csv.Error("a quote takes in the next rows")
            rows.append((line, row))
            line = start + reader.line_num + 1
    except csv.Error as error:
        if separator != "\t":
            raise SystemExit(f"{path}, line {line}: {error}. Close its quotes, and double those in a text.") from None
        # Spreadsheets quote the cells of a TSV file. Most programs do not, and then a quote is part of the text.
        return enumerate(csv.reader(lines[start:], delimiter="\t", quoting=csv.QUOTE_NONE), start + 1)
    return rows


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path, help="a CSV or TSV file with a header row")
    parser.add_argument("--text", default="text", help="the column of texts")
    parser.add_argument("--label", default="label", help="the column of class names")
    parser.add_argument("--encoding", default="utf-8-sig", help="if it is not UTF-8")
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
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack some of the text's characters
    main()
