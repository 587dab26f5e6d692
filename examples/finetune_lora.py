"""Fine-tune a causal language model with LoRA, on a text or JSON Lines file.

    pip install transformers peft datasets
    python examples/finetune_lora.py stories.jsonl --out runs/stories

Each line of the file is one text. Stop the run at any moment, and the same command resumes exactly. The best adapter
is in the folder "adapter" of --out, and peft.AutoPeftModelForCausalLM.from_pretrained loads it.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import datasets
import peft
import torch
import transformers

import torchpipe as tp


def finetune(model, train, valid, sample, args):
    """Each update weighs all its tokens alike, however they fall into batches, and so does the validation loss."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr, weight_decay=0)
    return tp.fit(
        model, train, valid, optimizer=optimizer, updates=args.updates, accumulate=args.accumulate, clip=1.0,
        scheduler=lambda total: transformers.get_cosine_schedule_with_warmup(optimizer, total // 10, total),
        validate_every=args.validate_every * args.accumulate, precision=args.precision,
        after=[tp.Select("valid/loss") ** math.exp ** tp.Log("valid/perplexity"),
               tp.Select("valid/loss") ** tp.OnBest(tp.OnMain(lambda _: model.save_pretrained(args.out / "adapter"))),
               tp.Evaluating(lambda _: sample(args.prompt)) ** tp.Log("samples") ** tp.OnMain(print)],
        run_dir=tp.RunDir(args.out, resume=True, keep=1, save_frozen=False), hparams=args)


def read_texts(path, field, encoding):
    """One text for each line that is not empty."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if not is_json and path.suffix.lower() not in (".txt", ".md", ""):
        raise SystemExit(f"{path} is neither a .txt nor a .jsonl file. Save its texts as one of those, one to a line.")
    try:
        content = path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"{path}: {error}. Name its encoding, as in --encoding utf-16 or cp1252.") from None
    if "\0" in content:
        raise SystemExit(f"{path} holds NUL characters. If it is UTF-16, write --encoding utf-16-le or utf-16-be.")
    lines = {f"{path}, line {number}": line for number, line in enumerate(content.split("\n"), 1) if line.strip()}
    return [text_in(line, field, where) if is_json else line.strip() for where, line in lines.items()]


def text_in(line, field, where):
    try:
        record = json.loads(line)
    except ValueError as error:
        raise SystemExit(f"{where} is not JSON: {error.msg}. JSON Lines has one whole object on each line.") from None
    if not isinstance(record, dict):
        raise SystemExit(f'{where} is no object. JSON Lines has one on each line, such as {{"{field}": "..."}}.')
    if not isinstance(record.get(field), str):
        raise SystemExit(f"{where} has no text in {field!r}. Its keys are {list(record)}: name one with --field.")
    return record[field]


def tokenized(texts, tokenizer, longest):
    """Each text ends with the end-of-text token. A long one goes on in further rows, which overlap by one token."""

    def rows(batch):
        whole = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(batch["text"], verbose=False)["input_ids"]]
        return {"input_ids": [ids[at : at + longest] for ids in whole for at in range(0, len(ids) - 1, longest - 1)]}

    return texts.map(rows, batched=True, remove_columns="text")


def pad(rows):
    """Padding is masked and has no label, so its id does not matter, and a real end-of-text token is still learnt."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    fields = [{"input_ids": each, "attention_mask": torch.ones_like(each), "labels": each} for each in ids]
    return tp.data.pad_collate(fields, value={"labels": -100})


def batches(rows, tokens):
    lengths = [len(ids) for ids in rows["input_ids"]]
    return tp.Feed(rows, batch_sampler=tp.data.by_length(lengths, tokens=tokens), collate=pad, seed=0)


def with_lora(name, rank):
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    is_transposed = any(isinstance(layer, transformers.Conv1D) for layer in base.modules())  # as in GPT-2
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed
    )
    return peft.get_peft_model(base, config)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a .txt or .jsonl file")
    parser.add_argument("--field", default="text", help="the key of the text in JSON Lines")
    parser.add_argument("--encoding", default="utf-8-sig", help="if it is not UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/lora"), help="the run folder")
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--validate-every", type=int, default=50, help="in updates")
    parser.add_argument("--tokens", type=int, default=1024, help="the most in a batch, padding included")
    parser.add_argument("--accumulate", type=int, default=4, help="the batches in an update")
    parser.add_argument("--longest", type=int, default=512, help="the most tokens in a row")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--rank", type=int, default=8, help="LoRA's")
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    parser.add_argument("--prompt", nargs="+", default=["The"], help="what the samples begin with")
    args = parser.parse_args(argv)
    if not args.file.is_file():
        parser.error(f"there is no file {args.file}")
    if min(args.tokens, args.longest) < 2 or not all(args.prompt):
        parser.error("--tokens and --longest must be at least 2, and no --prompt may be empty")
    return args


def main(argv=None):
    args = parse(argv)
    texts = [text for text in read_texts(args.file, args.field, args.encoding) if text.strip()]
    if len(texts) < 2:
        raise SystemExit(f"Training and validation need a text each, one to a line, and {args.file} has {len(texts)}.")

    tp.seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = with_lora(args.model, args.rank)
    longest = min(args.longest, args.tokens, getattr(model.config, "max_position_embeddings", math.inf))
    parts = datasets.Dataset.from_dict({"text": texts}).train_test_split(test_size=0.1, seed=0)
    train, valid = (batches(tokenized(parts[name], tokenizer, longest), args.tokens) for name in ("train", "test"))

    def sample(prompts):
        inputs = [tokenizer(prompt, return_tensors="pt").to(model.device) for prompt in prompts]
        options = {"max_new_tokens": 24, "do_sample": True, "use_cache": True, "pad_token_id": tokenizer.eos_token_id}
        return [tokenizer.decode(model.generate(**each, **options)[0], skip_special_tokens=True) for each in inputs]

    history = finetune(model, train, valid, sample, args)
    if tp.distributed.rank() == 0:
        print(f"The best perplexity is {history.best('valid/perplexity', 'min')[1]:.2f}, in {args.out / 'adapter'}")
    return history


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack some of the text's characters
    main()
