"""Train a small GPT from scratch, on a weighted mix of text files.

    python examples/pretrain_gpt.py books.txt code.txt --weights 3 1
    torchrun --nproc-per-node 4 examples/pretrain_gpt.py books.txt code.txt --weights 3 1

Its tokens are the bytes of UTF-8, so it needs no tokenizer. Stop the run at any moment, and the same command resumes
exactly. The best weights are in best.pt in --out.

The files are held in memory, and the weights are shares of the tokens. The mix has no end, so the run is planned in
updates. The last twentieth of each file is held out. Under torchrun the processes share the one stream: two with
--batch-size 8 give the losses of one with 16, to rounding.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchpipe as tp

PIECE = 4096  # the bytes that are read from a file at a time


class GPT(nn.Module):
    def __init__(self, context, width, layers):
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 32, 4 * width, **options) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, ids):
        """Logits as (rows, classes, positions), which is how CrossEntropyLoss takes them."""
        length = ids.shape[1]
        future = nn.Transformer.generate_square_subsequent_mask(length, ids.device)
        hidden = self.tokens(ids) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        return self.head(hidden).transpose(1, 2)

    def write(self, prompt, count=80):
        ids = torch.tensor([list(prompt.encode())], device=self.tokens.weight.device)
        for _ in range(count):
            following = self(ids[:, -self.context :])[:, :, -1].softmax(1).multinomial(1)
            ids = torch.cat([ids, following], dim=1)
        return bytes(ids[0].tolist()).decode(errors="replace")


def read_tokens(path, encoding):
    try:
        content = path.read_text(encoding=encoding)
    except OSError as error:
        raise SystemExit(f"{path} cannot be read: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"{path}: {error}. Name its encoding, as in --encoding utf-16 or cp1252.") from None
    if "\0" in content:
        raise SystemExit(f"{path} holds NUL characters. If it is UTF-16, write --encoding utf-16-le or utf-16-be.")
    return torch.from_numpy(np.frombuffer(content.encode(), np.uint8).copy())


def next_tokens(rows):
    rows = rows.long()
    return rows[:, :-1], rows[:, 1:]


def feeds(args):
    """An endless stream for training, and the last twentieth of each file for validation."""
    length = args.context + 1
    streams, held_out = [], []
    for path in args.files:
        tokens = read_tokens(path, args.encoding)
        if len(tokens) < 2 * length:
            raise SystemExit(f"{path} has {len(tokens)} bytes, and needs {2 * length}. Add text, or lower --context.")
        cut = len(tokens) - max(len(tokens) // 20, length)
        streams.append(tp.data.pack(tokens[:cut].split(PIECE), length))
        held_out.append(tokens[cut:].unfold(0, length, length))
    # Each file is packed before the mix, so the weights are shares of tokens.
    mixed = tp.data.mix(streams, args.weights)
    return (
        tp.Feed(mixed, args.batch_size, shuffle=True, buffer=args.buffer, seed=0, batch_transform=next_tokens),
        tp.Feed(torch.cat(held_out), args.batch_size, batch_transform=next_tokens),
    )


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="text files")
    parser.add_argument("--weights", type=float, nargs="+", help="each file's share of the tokens; equal by default")
    parser.add_argument("--encoding", default="utf-8-sig", help="if they are not UTF-8")
    parser.add_argument("--out", type=Path, default=Path("runs/gpt"), help="the run folder")
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--validate-every", type=int, default=200, help="in updates")
    parser.add_argument("--batch-size", type=int, default=16, help="rows, in each process")
    parser.add_argument("--buffer", type=int, default=10_000, help="the rows that are shuffled among")
    parser.add_argument("--context", type=int, default=128, help="the tokens in a row")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    parser.add_argument("--prompt", default="The ", help="what the samples begin with")
    args = parser.parse_args(argv)
    args.weights = args.weights or [1.0] * len(args.files)
    if len(args.weights) != len(args.files):
        parser.error(f"there are {len(args.files)} files and {len(args.weights)} --weights")
    if args.width < 32 or args.width % 32 or args.context < 1 or not args.prompt:
        parser.error("--width must be a multiple of 32, --context at least 1, and --prompt not empty")
    return args


def main(argv=None):
    args = parse(argv)
    train, valid = feeds(args)
    tp.seed(0)
    model = GPT(args.context, args.width, args.layers)
    optimizer = torch.optim.AdamW(tp.models.decay_groups(model, 0.1), args.lr, betas=(0.9, 0.95))

    def warm_up_and_cosine(total):
        def factor(update):
            return min(1, (update + 1) / (0.05 * total)) * (1 + math.cos(math.pi * update / total)) / 2

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    return tp.fit(
        model,
        train,
        valid,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        updates=args.updates,
        validate_every=args.validate_every,
        scheduler=warm_up_and_cosine,
        clip=1.0,
        precision=args.precision,
        save=args.out / "best.pt",
        after=[
            tp.Select("valid/loss") ** (lambda loss: loss / math.log(2)) ** tp.Log("valid/bits_per_byte"),
            tp.Evaluating(lambda _: [model.write(args.prompt)]) ** tp.Log("sample") ** tp.OnMain(print),
        ],
        run_dir=tp.RunDir(args.out, resume=True),
        hparams=args,
    )


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack some of the text's characters
    main()
